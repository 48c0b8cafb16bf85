"""How `safelaunch save` and a job's leader talk: through three small objects in the run directory for each request.

Each side rewrites its object with a count for as long as it waits, and the other believes in it only while it sees
that change. So neither needs a lock or the other's clock, and what a dead process left behind has no effect.
"""

from __future__ import annotations

import contextlib
import json
import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from safelaunch import codec
from safelaunch.storage import Storage, names_in

_NAME = re.compile(r"(save-[0-9a-f]{16})\.(asked|seen|answered)")


@dataclass(frozen=True)
class SaveRequest:
    beat: int
    keep: bool
    format_version: int = 1


@dataclass(frozen=True)
class SaveReceipt:
    beat: str
    note: str  # why the checkpoint is not there yet, if something is in its way
    format_version: int = 1


@dataclass(frozen=True)
class SaveAnswer:
    checkpoint: str | None  # its name
    problem: str = ""
    format_version: int = 1


T = TypeVar("T", SaveRequest, SaveReceipt, SaveAnswer)

_SUFFIXES = {SaveRequest: "asked", SaveReceipt: "seen", SaveAnswer: "answered"}


def new_name() -> str:
    return f"save-{secrets.token_hex(8)}"


class Requests:
    def __init__(self, run_dir: Path, storage: Storage) -> None:
        self.directory, self._storage = run_dir / "requests", storage

    def prepare(self) -> None:
        """Before the first look. NFS would remember for a minute that there was no such folder."""
        self._storage.make_folder(self.directory)

    def put(self, name: str, what: SaveRequest | SaveReceipt | SaveAnswer) -> None:
        self._storage.put(self.directory / f"{name}.{_SUFFIXES[type(what)]}", codec.dumps(what).encode())

    def listing(self) -> dict[str, set[type]]:
        """By request, the kinds of object that it has. A listing shows what a look-up by name might not yet."""
        kinds, found = {suffix: kind for kind, suffix in _SUFFIXES.items()}, dict[str, set[type]]()
        for match in filter(None, map(_NAME.fullmatch, names_in(self._storage, self.directory))):
            found.setdefault(match[1], set()).add(kinds[match[2]])
        return found

    def get(self, name: str, kind: type[T]) -> T | None:
        """None if it cannot be read just now."""
        try:
            return codec.decode(kind, json.loads(self._storage.get(self.directory / f"{name}.{_SUFFIXES[kind]}")))
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def remove(self, names: Collection[str]) -> None:
        for name in names:
            for suffix in _SUFFIXES.values():
                with contextlib.suppress(OSError):  # the other side tries too
                    self._storage.delete(self.directory / f"{name}.{suffix}")
