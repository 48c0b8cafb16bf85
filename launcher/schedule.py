"""When the next snapshot and the next periodic checkpoint are due. Pure: the caller supplies the time."""

from __future__ import annotations

import math
from dataclasses import dataclass

AUTO_SHARE = 0.01  # of training time
AUTO_LEAST_SECONDS = 1.0
_GUESSED_BYTES_PER_SECOND = 5e9  # until a copy has been timed


@dataclass(frozen=True)
class Interval:
    """At most one of its fields is set. With none, it is off."""

    steps: int | None = None
    seconds: float | None = None
    auto: bool = False

    def __bool__(self) -> bool:
        return bool(self.steps or self.seconds or self.auto)

    def falls_on(self, step: int) -> bool:
        return self.steps is not None and step % self.steps == 0


class Schedule:
    def __init__(self, snapshots: Interval, checkpoints: Interval, now: float) -> None:
        self.snapshots, self.checkpoints = snapshots, checkpoints
        self._snapshot_at = self._checkpoint_at = now
        self._copy_seconds: float | None = None

    def note_size(self, largest_share: int) -> None:
        if self._copy_seconds is None:
            self._copy_seconds = largest_share / _GUESSED_BYTES_PER_SECOND

    def note_snapshot(self, now: float, stall_seconds: float | None) -> None:
        self._snapshot_at = now
        if stall_seconds is not None:
            self._copy_seconds = stall_seconds

    def note_checkpoint(self, now: float) -> None:
        self._checkpoint_at = now

    def next_snapshot(self) -> float:
        if self.snapshots.auto:
            return self._snapshot_at + max(AUTO_LEAST_SECONDS, (self._copy_seconds or 0.0) / AUTO_SHARE)
        return self._snapshot_at + (self.snapshots.seconds or math.inf)

    def next_checkpoint(self) -> float:
        return self._checkpoint_at + (self.checkpoints.seconds or math.inf)
