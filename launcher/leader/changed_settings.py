"""Tells the user, once in a launch, which settings differ from the checkpoint's."""

from __future__ import annotations

import dataclasses

from safelaunch.settings import Change, SettingsChanged, Verdict
from safelaunch.text import some

from .context import LeaderContext

_MOST_LINES = 12  # under each heading. The event has all
_HEADINGS: dict[Verdict, str] = {
    "kept": "the old values stay in force; add --take-new-settings to train on with the new ones",
    "taken": "the new values are in force, by --take-new-settings",
    "script": "the new values are in force, since a checkpoint does not restore them; to undo that, change them back",
    "progress": "training has moved on from these, and its values stay in force, also with --take-new-settings",
}


def describe(step: int, changes: list[Change]) -> str:
    lines = [f"settings differ from those that step {step} was trained with"]
    for verdict, heading in _HEADINGS.items():
        if told := [f"    {change}" for change in changes if change.verdict == verdict]:
            lines += [f"  {heading}:", some(told, _MOST_LINES, "\n").replace("\nand ", "\n    and ")]
    return "\n".join(lines)


class ChangedSettings:
    """Every rank finds the same differences, and finds those that were kept again after each restart."""

    def __init__(self, context: LeaderContext) -> None:
        self._context = context
        self._told: dict[tuple[int, str], tuple[int, Change]] = {}  # by call and name, with the attempt

    def hear(self, message: SettingsChanged) -> None:
        attempt = self._context.ledger.attempt
        if not (news := [change for change in message.changes if self._is_news(message.call, change, attempt)]):
            return
        self._told.update(((message.call, change.name), (attempt, change)) for change in news)
        ignored = any(change.verdict in ("kept", "progress") for change in news)
        self._context.console.announce("warning: " * ignored + describe(message.step, news))
        changes = list(map(dataclasses.asdict, news))
        reason = some([change.name for change in news], 5)
        self._context.run.event("settings_changed", attempt, reason, step=message.step, changes=changes)

    def _is_news(self, call: int, change: Change, attempt: int) -> bool:
        when, told = self._told.get((call, change.name), (None, None))
        return told is None or (when != attempt and dataclasses.replace(told, note=change.note) != change)
