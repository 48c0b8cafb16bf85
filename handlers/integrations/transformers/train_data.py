"""The position of a `Trainer` in its training data."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from safelaunch.saved import Saved

from ...control.remarks import remark
from ...data.loader import ResumableLoader
from ...data.loader_state import generators_of
from ...data.pass_kinds import passes_over
from ...data.passes import Pass, in_lockstep, leave_out
from ...data.skipping import Stretch, warn_of_rest
from ...slots.base import Slot
from . import trainer_adapter as adapter

TRAIN_DATA = "data"  # the slot's name
_SHOWN_AS = "train_dataloader"


class TrainerData(Slot):
    """The loop says which epoch it is in, and takes a step's batches at once, so it never reads ahead of a commit."""

    kind = "trainer data"

    def __init__(self, loader: Any, collators: Sequence[Any], owed: int) -> None:
        super().__init__(TRAIN_DATA)
        self.loader, seeded = loader, False
        if isinstance(loader, ResumableLoader):
            self.loader, seeded = loader._loader, loader._tracker.passes.seed_batches
        self.owed = owed  # batches to pass over
        self.used = 0  # batches that this process has handed to the loop
        self.handed = 0  # the loop's count of this epoch's batches
        self.is_exhausted = False
        self.has_begun = False  # before that, the loop asks for the length only to plan
        self._passes = passes_over(self.loader, seeded)
        self._passes.random.add(generators_of(collators))
        self._at = Pass(0)
        self._is_over = False
        self._replays = False
        self._head = 0  # the batches that Trainer's own resume leaves out
        self._batches: Iterator[Any] | None = None
        self._stretch = Stretch()
        try:
            self.length: int | None = len(self.loader)
        except (TypeError, NotImplementedError):
            self.length = None

    @property
    def epoch(self) -> int:
        return self._at.epoch

    @property
    def taken(self) -> int:
        return self._at.taken

    @property
    def has_more(self) -> bool:
        return not self.is_exhausted and (self.length is None or self._at.taken < self.length)

    @property
    def is_resumed(self) -> bool:
        """Whether this epoch was begun by an earlier process."""
        return self._replays

    @property
    def has_left_out(self) -> bool:
        return bool(self._at.passed)

    def epoch_length(self) -> int:
        """The loop's count at this epoch's last batch. Version 4 ends a short accumulation window only there."""
        if self.length is None:
            return len(self.loader)  # raises
        return max(1, self.handed + max(0, self.length - self._at.taken - self.owed)) if self.has_begun else self.length

    def set_epoch(self, epoch: int) -> None:
        adapter.set_epoch(self.loader, epoch)
        if epoch != self._at.epoch:
            self._at, self._batches, self.handed = Pass(epoch), None, 0
            self._is_over = self._replays = self.is_exhausted = False

    def leave_out_head(self, batches: int) -> None:
        """For a resume from one of Trainer's own checkpoints."""
        self._head = self.handed = batches

    def batches(self, tell: Callable[[str], None]) -> Iterator[Any]:
        """The rest of the epoch."""
        if self._batches is None:
            self._batches = self._passes.open(self._at, replay=self._replays)
            leave_out(self._at, self._batches, self._head)
            self._head, self._at.passed = 0, 0
        if self.owed:
            index, gone = self._at.taken, leave_out(self._at, self._batches, self.owed)
            self.owed -= gone
            self._stretch.add(self._at.epoch, index, gone)
            if not self.owed:
                tell(self._stretch.describe("the training data"))
        return map(self._next, itertools.repeat(self._batches))

    def _next(self, batches: Iterator[Any]) -> Any:
        try:
            batch = next(batches)
        except StopIteration:
            self.is_exhausted = True
            raise
        self.handed, self.used = self.handed + 1, self.used + 1
        return batch

    def end_epoch(self, may_go_on: bool) -> None:
        """With `may_go_on`, a launch with more steps would take the rest of this epoch."""
        self._is_over = not (may_go_on and self.has_more)

    def close(self, tell: Callable[[str], None]) -> None:
        if self.owed:
            if self._stretch.batches:
                tell(self._stretch.describe("the training data"))
            warn_of_rest(self.owed)
        self._batches = None

    def _place(self) -> Pass:
        return dataclasses.replace(self._at, over=True) if self._is_over else self._at

    def caveat(self) -> str | None:
        if isinstance(self.loader, Iterator) and not hasattr(self.loader, "state_dict"):
            return "the training data is an iterator that can be read only once, so it cannot be positioned"
        if (caveat := self._passes.caveat(_SHOWN_AS)) is None:
            return None
        caveat = caveat.replace(", which only seed_batches=True can resume", "")
        remark(f"{caveat}; after a resume the rest of the epoch gets other random numbers")
        return caveat if not self._is_over or getattr(self.loader, "persistent_workers", False) else None

    def tie(self) -> int:
        return self._passes.tie()

    def capture(self) -> Any:
        is_open = self._replays or self._batches is not None
        return self._passes.capture(self._place()), self.handed, self.owed, self.is_exhausted, is_open

    def capture_own(self) -> Any:
        return self._passes.capture_own(self._place())

    def drawn_from(self) -> Any:
        return self._passes.drawn_from(self._place())

    def comparable(self) -> Any:
        return self._at.outline()

    def position(self, saved: Saved, window: int, skip: int) -> None:
        """Go to the saved place. `window` is the number of batches in a step, and `skip` that of more to pass over."""
        shared, handed, owed, self.is_exhausted, self._replays = saved.shared[self.name]
        at = self._passes.restore(_SHOWN_AS, shared, self._own(saved), saved.resized)
        self._at, self._is_over, self.owed = at.again(), at.over, owed + skip
        # The loop can start only at the edge of a window.
        self.handed = max(0, at.taken if saved.resized else handed) // window * window

    def _own(self, saved: Saved) -> Any:
        return in_lockstep(saved.own.get(self.name), saved.borrowed.get(self.name))

    def reapply(self, saved: Saved) -> None:
        self._passes.reapply(self._own(saved))


class IteratorStandIn:
    """Marks the loop's calls of `get_batch_samples`. Other code that reads it gets the batches, unprotected."""

    def __init__(self, data: TrainerData) -> None:
        self._data = data

    def __iter__(self) -> IteratorStandIn:
        return self

    def __next__(self) -> Any:
        return next(self._data.batches(remark))


class LoaderStandIn:
    """What the loop has in place of the loader. Its batches come through `get_batch_samples`."""

    def __init__(self, data: TrainerData) -> None:
        self._data = data

    def __len__(self) -> int:
        return self._data.epoch_length()

    def __iter__(self) -> Iterator[Any]:
        # Before the training has begun, the loop may count the tokens.
        return IteratorStandIn(self._data) if self._data.has_begun else iter(self._data.loader)

    def set_epoch(self, epoch: int) -> None:
        self._data.set_epoch(epoch)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._data.loader, name)
