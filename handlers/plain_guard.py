"""`Guard`: what a training loop calls, with or without an agent."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from .control.remarks import remark
from .data.loader import LoaderSlot
from .drill import rehearsal
from .resume.observer import watch_gradients
from .slots.base import Slot


class Guard:
    """Marks where steps end. Made by `protect`; this base class is what a script gets without the launcher."""

    def __init__(self, slots: list[Slot]) -> None:
        self._step = 0
        self._deferred = 0  # commits in the middle of an accumulation window, which count with the one that ends it
        self._resumed = False
        self._slots = slots
        self._gatherers = [slot for slot in slots if type(slot).holds_gradients is not Slot.holds_gradients]
        self._loaders = [slot for slot in slots if isinstance(slot, LoaderSlot)]
        for loader in self._loaders:
            loader.follow_gradients(watch_gradients(slots))

    @property
    def step(self) -> int:
        """The number of finished steps, in this attempt and all before it."""
        return self._step + self._deferred

    @property
    def resumed(self) -> bool:
        """Whether `protect` restored a checkpoint."""
        return self._resumed

    def commit(self) -> None:
        """End a step. Call it after the last change of state, and before any collective for logging."""
        if self.is_accumulating():
            self._deferred += 1
        else:
            step, self._deferred = self.step + 1, 0
            self._commit(step, goes_on=None)

    def is_accumulating(self) -> bool:
        """Whether an object holds gradients for an update that has not begun. A commit now would lose them."""
        return any(slot.holds_gradients() for slot in self._gatherers)

    def _commit(self, step: int, goes_on: bool | None) -> None:
        for loader in self._loaders:
            loader.commit()
        self._step = step
        if rehearsal.current is not None:
            rehearsal.current.committed(self._slots, self._step, by_hand=True)

    def save(self, keep: bool = False) -> None:
        """Have the last commit written as a checkpoint, in the background. `keep` makes it a milestone.

        Call it between a commit and the next update, on one rank or on all. It returns once the state is copied.
        """
        if isinstance(keep, str | bytes | os.PathLike):
            raise TypeError("save() takes no path: the checkpoint goes into the run directory. Try save(keep=True)")
        self._save(bool(keep))

    def _save(self, keep: bool) -> None:
        remark("save() saves nothing without the safelaunch launcher")

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Mark an update that no protected torch optimizer makes. The state is dirty until the next `commit`."""
        self._begin_update()
        yield

    def _begin_update(self) -> None:
        pass
