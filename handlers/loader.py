"""`ResumableLoader`: a `DataLoader` that knows its place."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Generic, TypeVar

from torch.utils.data import DataLoader

from safelaunch.messages import IRREPLACEABLE
from safelaunch.saved import Saved

from . import callsite
from .lightning_adapter import unwrap_fabric_loader
from .link import remark
from .passes import Pass, in_lockstep, passes_over, refuse_resize
from .slots import Slot, StatefulSlot

T = TypeVar("T")


class ResumableLoader(Generic[T]):
    """Stands in for `loader`, with the same length and attributes, and resumes in the middle of an epoch.

    With `seed_batches`, loader workers are seeded for each batch, so random augmentation resumes exactly too.
    """

    def __init__(self, loader: DataLoader[T], *, seed_batches: bool = False) -> None:
        vars(self).update(_loader=loader, _tracker=_Tracker(loader, seed_batches))

    _loader: DataLoader[T]
    _tracker: _Tracker

    @property
    def epoch(self) -> int:
        """The epoch in progress. It moves on when an iteration is exhausted, or left after a step."""
        self._tracker.epoch_was_read = True
        return self._tracker.epoch()

    @property
    def index(self) -> int:
        """The current batch's place in its epoch, from 0. Unlike `enumerate`, it does not start again on a resume."""
        return self._tracker.current().taken - 1

    def __iter__(self) -> Iterator[T]:
        return self._tracker.iterate(sys._getframe(1))

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name in ("_loader", "_tracker"):  # while it is being unpickled or copied
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader, name, value)


class _Batches:
    def __init__(self, tracker: _Tracker, this: Pass, inner: Iterator[Any]) -> None:
        self._tracker, self._pass, self._inner = tracker, this, inner

    def __iter__(self) -> _Batches:
        return self

    def __len__(self) -> int:
        return len(self._tracker.passes.loader)

    def __next__(self) -> Any:
        this, tracker = self._pass, self._tracker
        if this.over:
            raise StopIteration
        taken = this.taken
        try:
            if tracker.resuming and tracker.broken_off and not this.aside:
                raise StopIteration
            return tracker.deliver(next(self._inner))
        except StopIteration:
            tracker.exhaust(this)
            raise
        finally:
            if this.taken != taken:
                tracker.touch(this)

    def __del__(self) -> None:
        if not self._pass.over and callsite.is_break(sys._getframe().f_back):
            self._tracker.left(self._pass)


class _Tracker:
    """The loader's position. It follows the iteration that fed the last commit, so a peek changes nothing."""

    def __init__(self, loader: DataLoader[Any], seed_batches: bool) -> None:
        loader, self.deliver = unwrap_fabric_loader(loader)
        self.passes = passes_over(loader, seed_batches)
        self.position = Pass(0)
        self.resuming = False  # from a restore until the next commit or the epoch's end
        self.epoch_was_read = False
        self.on_resume: Callable[[], None] = lambda: None
        self.on_break: Callable[[], None] = lambda: None
        self.broken_off = False  # the script had left the restored epoch
        self.peeks: list[str] | None = None  # where the run's first start iterated before it began to train
        self.protected = False
        self._replay: Pass | None = None
        self._places: list[str] = []  # where this process has iterated, until its first commit
        self._touched: list[Pass] = []  # the passes that have yielded since the last commit, the latest last

    def current(self) -> Pass:
        """The latest pass to have yielded that the script still holds, or else the position."""
        return next((this for this in reversed(self._touched) if this.iterator() is not None), self.position)

    def epoch(self) -> int:
        this = self.current()
        return this.epoch + this.over

    def touch(self, this: Pass) -> None:
        if not this.aside and (not self._touched or self._touched[-1] is not this):
            self._touched = [other for other in self._touched if other is not this and other.iterator()] + [this]

    def exhaust(self, this: Pass) -> None:
        """A pass that feeds no step, as one that evaluates on the training data, is no epoch."""
        this.over = True
        trains = this.place == self.position.place or this is self._replay or not self.protected
        if trains and not this.aside:
            self.position, self.resuming, self._touched = this, False, []

    def left(self, this: Pass) -> None:
        """The script has left `this` with `break`. If it fed no step it was a peek, which changes nothing.

        A resumed pass is no peek, though: its loop may stop at the first batch because it had reached its limit.
        """
        if this is self.position or (self.resuming and this is self._replay):
            self.position.over = True
            self.resuming, self._touched = False, []
            self.on_break()

    def commit(self) -> int:
        """Adopt the pass that fed this step, and return how many batches the step took."""
        if self._touched:
            this = self.current()
            if this not in self._touched:  # the script has dropped them all, so their epochs are over
                this = self._touched[-1]
                if this.over and self.position.place not in ("", this.place):
                    this = self.position
                this.over = True
            if self.peeks is None:
                self.peeks = list(self._places)
                if this.place in self.peeks:
                    self.peeks.remove(this.place)
            self.position, self.resuming, self._touched = this, False, []
        taken, self.position.committed = self.position.taken - self.position.committed, self.position.taken
        return taken

    def _is_known_peek(self, place: str) -> bool:
        """On a resume the rest of the epoch may be empty, and a look at the data must neither fail nor use it up."""
        if self.peeks is not None and not self.resuming:
            return False
        self._places.append(place)
        return self.peeks is not None and self._places.count(place) <= self.peeks.count(place)

    def iterate(self, frame: FrameType) -> Iterator[Any]:
        place = callsite.place(frame)
        position, aside = self.position, self._is_known_peek(place)
        if self.resuming and not aside and self._replay is not None and self._replay.place == place:
            self.left(self._replay)  # the loop came round without using it up, as `zip` does to all but the shortest
        begun = position.taken > 0 or position.deal is not None
        replay = self.resuming and begun and not position.over and not aside
        if replay and callsite.opens_epoch_loop(frame, self.epoch_was_read):
            self.on_resume()
        if aside:
            this = Pass(position.epoch, aside=True)
        elif replay:
            this = self._replay = position.again()
        else:
            this = Pass(position.epoch + (position.over or begun))
            if begun and not position.over and position.iterator() is None:
                self.left(position)
        this.place = place
        self.passes.set_epoch(this, replay=replay)
        beside = position.iterator() is not None and not position.over
        batches = _Batches(self, this, self.passes.open(this, replay=replay, beside=beside))
        this.iterator = weakref.ref(batches)
        return batches


class LoaderSlot(Slot):
    kind = "loader"

    def __init__(self, name: str, loader: ResumableLoader[Any]) -> None:
        super().__init__(name)
        self._tracker = tracker = loader._tracker
        if not tracker.protected:  # a pass before `protect`, as for the data's mean, was no epoch
            tracker.protected, tracker.position = True, Pass(0)
        self._first_steps: list[int] = []

    def connect(self, on_resume: Callable[[], None], on_break: Callable[[], None]) -> None:
        self._tracker.on_resume, self._tracker.on_break = on_resume, on_break

    def break_off(self) -> None:
        """The script had left this epoch when it failed: it resumes as one that is exhausted."""
        self._tracker.broken_off = not self._tracker.position.over

    def commit(self) -> None:
        taken = self._tracker.commit()
        if taken and self._tracker.position.over and self._tracker.position.taken > 1:
            remark(
                f"the script commits after its loop over `{self.name}`; a resume from such a commit starts the next "
                "epoch, so any change of state must come before it"
            )
        if len(self._first_steps) < 3:
            self._first_steps.append(taken)
            if self._reads_ahead():
                remark(f"the script reads from `{self.name}` ahead of its commits; a resume will skip those batches")

    def _reads_ahead(self) -> bool:
        steps = self._first_steps
        return len(steps) == 3 and steps[0] > steps[1] == steps[2] and (steps[1] > 0 or steps[0] > 1)

    def caveat(self) -> str | None:
        if self._reads_ahead():
            return f"the script reads from `{self.name}` ahead of its commits"
        return self._tracker.passes.caveat(self.name)

    def tie(self) -> int:
        return self._tracker.passes.tie()

    def capture(self) -> Any:
        return self._tracker.passes.capture(self._tracker.position), self._tracker.peeks

    def capture_own(self) -> Any:
        return self._tracker.passes.capture_own(self._tracker.position)

    def drawn_from(self) -> Any:
        return self._tracker.passes.drawn_from(self._tracker.position)

    def comparable(self) -> Any:
        return self._tracker.position.outline()

    def restore(self, saved: Saved) -> None:
        tracker = self._tracker
        shared, tracker.peeks = saved.shared[self.name]
        tracker.position = tracker.passes.restore(self.name, shared, self._own(saved), saved.resized)
        tracker.resuming = True

    def reapply(self, saved: Saved) -> None:
        self._tracker.passes.reapply(self._own(saved))

    def _own(self, saved: Saved) -> Any:
        return in_lockstep(saved.own.get(self.name), saved.borrowed.get(self.name))


class BareLoaderSlot(StatefulSlot):
    """A `StatefulDataLoader` that is protected as it is. Each rank's state describes its own share of the data."""

    def tie(self) -> int:
        return IRREPLACEABLE

    def restore(self, saved: Saved) -> None:
        refuse_resize(self.name, saved.resized)
        super().restore(saved)
