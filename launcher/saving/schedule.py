"""When the next snapshot and the next periodic checkpoint are due. Pure: the caller supplies the time."""

from __future__ import annotations

import math
from dataclasses import dataclass

AUTO_SHARE = 0.01  # of training time
AUTO_LEAST_SECONDS = 1.0
PEER_COPY_SHARE = 0.02  # of training time, even if training stood still for as long as each copy takes
_FAILED_COPY_SHARE = 0.2  # of the time, for copies that fail: no snapshot is taken while one is tried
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
        self._snapshot_at = self._checkpoint_at = self._peer_copy_at = now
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

    def note_copy(self, began: float, seconds: float, failed: bool) -> None:
        """A snapshot has been copied to other nodes, or that was tried."""
        share = _FAILED_COPY_SHARE if failed else PEER_COPY_SHARE if self.snapshots.auto else math.inf
        self._peer_copy_at = began + seconds / share

    def copy_is_due(self, now: float) -> bool:
        """Whether a snapshot that is whole now goes to other nodes too."""
        return now >= self._peer_copy_at

    def next_snapshot(self) -> float:
        """At `auto`, it waits a little for its copy to be due. But a slow network does not make snapshots rare."""
        if self.snapshots.auto:
            seconds = max(AUTO_LEAST_SECONDS, (self._copy_seconds or 0.0) / AUTO_SHARE)
            due = self._snapshot_at + seconds
            return self._peer_copy_at if due < self._peer_copy_at < due + seconds else due
        return self._snapshot_at + (self.snapshots.seconds or math.inf)

    def next_checkpoint(self) -> float:
        return self._checkpoint_at + (self.checkpoints.seconds or math.inf)
