"""The result of a save, for the report."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    """What became of the steps that had been finished."""

    finished_step: int  # by any rank
    saved_step: int  # the newest checkpoint's, or 0
    summary: str | None  # of a checkpoint that was written just now
    problem: str | None  # why a newer one was not
    held: bool = False  # whether the one of `summary` went into memory

    @property
    def steps_lost(self) -> int:
        return max(0, self.finished_step - self.saved_step)
