"""What a worker tells its agent of settings that differ from its checkpoint's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from .command_line import HIDDEN, around_difference, names_a_secret, without_secrets
from .messages import Message

# kept: the checkpoint's value is in force. taken: the script's is, by --take-new-settings. script: the script's is,
# since no checkpoint restores it. progress: training has changed the value, and that one stays.
Verdict = Literal["kept", "taken", "script", "progress"]


@dataclass(frozen=True)
class Change:
    name: str
    old: str  # both are empty if only a digest is known
    new: str
    verdict: Verdict
    note: str = ""

    @classmethod
    def of(cls, name: str, old: str, new: str, verdict: Verdict, note: str = "") -> Change:
        """One that is fit to be printed and stored: short, and with no secret in it."""
        if names_a_secret(name):
            return cls(name, HIDDEN, HIDDEN, verdict)
        return cls(name, *around_difference(without_secrets(old), without_secrets(new)), verdict, without_secrets(note))

    def __str__(self) -> str:
        told = f"was {self.old} and is {self.new}" if self.old != self.new else "changed"
        return f"{self.name} {told}" + (f" ({self.note})" if self.note else "")


@dataclass(frozen=True)
class SettingsChanged(Message):
    """How this rank's settings differ from those with which call number `call` was trained up to `step`."""

    call: int
    step: int
    changes: tuple[Change, ...]
