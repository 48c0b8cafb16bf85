"""Which of a guard's loaders feed its training, and how many of their batches the commits have used."""

from __future__ import annotations

from collections.abc import Sequence

from .position import Tracker
from .visit import Role


class Feeders:
    def __init__(self, trackers: Sequence[Tracker]) -> None:
        self.used = 0  # in this attempt. Batches that several loaders give to one step count once
        self._counts = {tracker: tracker.place.used for tracker in trackers}

    @property
    def role(self) -> Role:
        """That of the loaders which feed the training: the highest that any has shown."""
        return max((tracker.role for tracker in self._counts), default=Role.UNKNOWN)

    def commit(self) -> list[Tracker]:
        """Once the loaders have committed. Returns those that have fed the step."""
        role, most, fed = self.role, 0, []
        for tracker, before in self._counts.items():
            self._counts[tracker] = used = tracker.place.used
            if tracker.role == role and used > before:
                fed.append(tracker)
                most = max(most, used - before)
        self.used += most
        return fed
