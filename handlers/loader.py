"""`ResumableLoader`: a map-style `DataLoader` that knows its place."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from safelaunch.seeds import derive_seed

from . import callsite, generators
from .batches import Cursor, EpochSetter, Feed, RandomnessWatch
from .link import remark
from .slots import Saved, Slot
from .torch_adapter import loader_with

T = TypeVar("T")


@dataclass(eq=False)
class _Pass:
    """One iteration over the loader."""

    epoch: int
    taken: int = 0  # batches of the epoch that the script has had
    order: int = 0  # a digest of their indices
    start: Any = None  # the random state that the sampler began with
    sampler_epoch: int | None = None
    over: bool = False
    aside: bool = False  # a known peek
    committed: int = 0  # `taken` at the last commit
    iterator: Callable[[], object] = lambda: None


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


class _Batches(Generic[T]):
    def __init__(self, tracker: _Tracker, this: _Pass, cursor: Cursor, inner: Iterator[Any], tagged: bool) -> None:
        self._tracker, self._pass, self._cursor, self._inner, self._tagged = tracker, this, cursor, inner, tagged

    def __iter__(self) -> _Batches[T]:
        return self

    def __len__(self) -> int:
        return len(self._tracker.loader)

    def __next__(self) -> T:
        this = self._pass
        if this.over:
            raise StopIteration
        if self._tracker.resuming and self._tracker.broken_off and not this.aside:
            self._tracker.exhaust(this)
            raise StopIteration
        try:
            batch = next(self._inner)
        except StopIteration:
            self._tracker.exhaust(this)
            raise
        except Exception:
            self._take()  # a script may catch a bad batch's error and go on with the next
            raise
        self._take()
        if self._tagged:
            drew, batch = batch
            self._tracker.workers_drew |= drew
        return batch  # type: ignore[no-any-return]

    def _take(self) -> None:
        if self._cursor.orders:
            self._pass.taken += 1
            self._pass.order, self._pass.start = self._cursor.orders.popleft(), self._cursor.start
            self._tracker.touch(self._pass)

    def __del__(self) -> None:
        if not self._pass.over and callsite.is_break(sys._getframe().f_back):
            self._tracker.left(self._pass)


class _Tracker:
    """The loader's position. It follows the iteration that fed the last commit, so a peek changes nothing."""

    def __init__(self, loader: DataLoader[Any], seed_batches: bool) -> None:
        if not isinstance(loader, DataLoader):
            raise TypeError(f"ResumableLoader needs a torch DataLoader, not a {type(loader).__name__}")
        if isinstance(loader.dataset, IterableDataset):
            raise TypeError("ResumableLoader needs a map-style dataset; an IterableDataset cannot be positioned")
        self.loader = loader
        self.seed_batches = seed_batches
        self.seed: int | None = None
        self.position = _Pass(0)
        self.resuming = False  # from a restore until the next commit or the epoch's end
        self.had_workers = False
        self.workers_drew = False
        self.epoch_was_read = False
        self.on_resume: Callable[[], None] = lambda: None
        self.on_break: Callable[[], None] = lambda: None
        self.broken_off = False  # the script had left the restored epoch
        self.peeks: list[str] | None = None  # where the run's first start iterated before it began to train
        self._places: list[str] = []  # where this process has iterated, until its first commit
        self._touched: list[_Pass] = []  # the passes that have yielded since the last commit, the latest last
        self._kept: tuple[DataLoader[Any], Feed] | None = None
        self._kept_for: Callable[[], object] = lambda: None

        self._batched = loader.batch_sampler is not None
        self._sampler = loader.batch_sampler if self._batched else loader.sampler
        found = (self._sampler, getattr(self._sampler, "sampler", None), loader.sampler)
        samplers = list({id(sampler): sampler for sampler in found}.values())
        sources = [getattr(owner, "generator", None) for owner in (loader, *samplers)]
        self.sources = list({id(source): source for source in sources if isinstance(source, torch.Generator)}.values())
        self._setters = []
        for sampler in samplers:
            if hasattr(type(sampler), "set_epoch") and hasattr(sampler, "__dict__"):
                self._setters.append(vars(sampler).setdefault("set_epoch", EpochSetter(sampler)))

    def current(self) -> _Pass:
        """The latest pass to have yielded that the script still holds, or else the position."""
        return next((this for this in reversed(self._touched) if this.iterator() is not None), self.position)

    def epoch(self) -> int:
        this = self.current()
        return this.epoch + this.over

    def touch(self, this: _Pass) -> None:
        if not this.aside and (not self._touched or self._touched[-1] is not this):
            self._touched = [other for other in self._touched if other is not this and other.iterator()] + [this]

    def exhaust(self, this: _Pass) -> None:
        this.over = True
        if not this.aside:
            self.position, self.resuming, self._touched = this, False, []

    def left(self, this: _Pass) -> None:
        """The script has left `this` with `break`. If it fed no step it was a peek, which changes nothing.

        A resumed pass is no peek, though: its loop may stop at the first batch because it had reached its limit.
        """
        if this is self.position or (self.resuming and this.committed):
            self.position.over = True
            self.resuming, self._touched = False, []
            self.on_break()

    def commit(self) -> int:
        """Adopt the pass that fed this step, and return how many batches the step took."""
        if self.peeks is None and self._touched:
            self.peeks = self._places[:-1]
        if self._touched:
            this = self.current()
            self.position = this if this is not self.position or this in self._touched else self._touched[-1]
            self.resuming, self._touched = False, []
        taken, self.position.committed = self.position.taken - self.position.committed, self.position.taken
        return taken

    def _is_known_peek(self, frame: FrameType) -> bool:
        """On a resume the rest of the epoch may be empty, and a look at the data must neither fail nor use it up."""
        if self.peeks is not None and not self.resuming:
            return False
        self._places.append(place := callsite.place(frame))
        return self.peeks is not None and self._places.count(place) <= self.peeks.count(place)

    def iterate(self, frame: FrameType) -> Iterator[Any]:
        position, aside = self.position, self._is_known_peek(frame)
        replay = self.resuming and position.taken > 0 and not position.over and not aside
        if replay and callsite.opens_epoch_loop(frame, self.epoch_was_read):
            self.on_resume()
        if aside:
            this = _Pass(position.epoch, aside=True)
        elif replay:
            this = _Pass(position.epoch, position.taken, position.order, position.start, committed=position.taken)
        else:
            this = _Pass(position.epoch + (position.over or position.taken > 0))
            if position.taken > 0 and not position.over and position.iterator() is None:
                self.left(position)
        this.sampler_epoch = self._set_epoch(this.epoch, position.sampler_epoch if replay else None)

        workers = self.loader.num_workers > 0
        if self.seed is None:
            self.seed = torch.initial_seed()
        seed = (
            derive_seed(self.seed, os.environ.get("RANK", "0"), this.epoch) if self.seed_batches and workers else None
        )
        cursor = Cursor(self._sampler, self.sources, seed)
        inner, feed, fresh = self._inner(tagged=workers and seed is None)
        feed.cursor = cursor
        before = cursor.random_state() if replay else None
        if replay:
            cursor.start, cursor.skip = this.start, this.taken
        elif fresh and self.had_workers and self.loader.persistent_workers:
            # Starting workers draws a seed. The run that was not disturbed kept its workers, and drew none here.
            cursor.start = cursor.random_state()
        batches: _Batches[Any] = _Batches(self, this, cursor, iter(inner), workers and seed is None)
        if replay:
            cursor.begin()
            cursor.set_random_state(before)
            self._check_order(cursor.order_at_skip, position.order)
        self.had_workers |= workers
        this.iterator = weakref.ref(batches)
        if self._kept is not None and inner is self._kept[0]:
            self._kept_for = weakref.ref(batches)
        return batches

    def _inner(self, tagged: bool) -> tuple[DataLoader[Any], Feed, bool]:
        """Our copy of the loader, its sampler, and whether it is new."""
        # A peek must not reset the persistent workers under the iteration that the training loop is in.
        busy = self._kept_for() is not None and self._kept_for() is self.position.iterator() and not self.position.over
        if self._kept is not None and not busy:
            return *self._kept, False
        feed = Feed(self._sampler)
        attributes: dict[str, Any] = {"batch_sampler" if self._batched else "sampler": feed}
        if tagged:
            watch = RandomnessWatch(self.loader.collate_fn, self.loader.worker_init_fn)
            attributes.update(collate_fn=watch, worker_init_fn=watch.initialize)
        if busy:
            attributes["persistent_workers"] = False
        inner = loader_with(self.loader, **attributes)
        if inner.persistent_workers:
            self._kept = inner, feed
        return inner, feed, True

    def _set_epoch(self, epoch: int, saved: int | None) -> int | None:
        chosen = next((setter.by_script for setter in self._setters if setter.by_script is not None), None)
        if saved is not None and chosen is not None and chosen != saved:
            remark(
                f"the script called set_epoch({chosen}) for an epoch that began with set_epoch({saved}); "
                "take the epoch from loader.epoch, or later epochs will be shuffled differently"
            )
        if saved is not None or chosen is None:
            chosen = epoch if saved is None else saved
            for setter in self._setters:
                setter.set(chosen)
        return chosen

    def _check_order(self, now: int, then: int) -> None:
        if then and now != then:
            remark(
                "the sampler did not repeat its order after the resume, so this epoch may see a sample twice or not "
                "at all; has the data or the batch size changed, or does the sampler keep random state of its own?"
            )


class LoaderSlot(Slot):
    def __init__(self, name: str, loader: ResumableLoader[Any]) -> None:
        super().__init__(name)
        self._tracker = loader._tracker
        self._first_steps: list[int] = []

    def connect(self, on_resume: Callable[[], None], on_break: Callable[[], None]) -> None:
        self._tracker.on_resume, self._tracker.on_break = on_resume, on_break

    def break_off(self) -> None:
        """The script had left this epoch when it failed: it resumes as one that is exhausted."""
        self._tracker.broken_off = not self._tracker.position.over

    def commit(self) -> None:
        taken = self._tracker.commit()
        if len(self._first_steps) < 3:
            self._first_steps.append(taken)
            if self._reads_ahead():
                remark(f"the script reads from `{self.name}` ahead of its commits; a resume will skip those batches")

    def _reads_ahead(self) -> bool:
        steps = self._first_steps
        return len(steps) == 3 and steps[0] > steps[1] == steps[2] and (steps[1] > 0 or steps[0] > 1)

    def caveat(self) -> str | None:
        tracker = self._tracker
        if tracker.workers_drew:
            return f"the workers of `{self.name}` draw random numbers; ResumableLoader(seed_batches=True) resumes them"
        if tracker.loader.num_workers and not getattr(tracker.loader, "in_order", True):
            return f"`{self.name}` has in_order=False, so the batches that it had handed out are not known"
        if self._reads_ahead():
            return f"the script reads from `{self.name}` ahead of its commits"
        return None

    def capture(self) -> Any:
        at = self._tracker.position
        return at.epoch, at.taken, at.over, at.sampler_epoch, self._tracker.had_workers, self._tracker.peeks

    def capture_own(self) -> Any:
        tracker, at = self._tracker, self._tracker.position
        sources = [generators.generator_state(source) for source in tracker.sources]
        return at.epoch, at.taken, at.order, at.start, tracker.seed, sources

    def restore(self, saved: Saved) -> None:
        tracker = self._tracker
        epoch, taken, over, sampler_epoch, tracker.had_workers, tracker.peeks = saved.shared[self.name]
        own_epoch, own_taken, order, start, tracker.seed, _ = saved.own[self.name]
        # A rank with no record of this step has the position of another, and its own shuffle if the epoch is the same.
        order = order if (own_epoch, own_taken) == (epoch, taken) else 0
        start = start if own_epoch == epoch else None
        tracker.position = _Pass(epoch, taken, order, start, sampler_epoch, over, committed=taken)
        tracker.resuming = True
        self.reapply(saved)

    def reapply(self, saved: Saved) -> None:
        for source, state in zip(self._tracker.sources, saved.own[self.name][-1], strict=False):
            generators.set_generator_state(source, state)
