"""Makes the iterations over the user's loader, from the start of an epoch or from a saved place in it."""

from __future__ import annotations

import dataclasses
import itertools
import math
import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from safelaunch.errors import MisfitError
from safelaunch.messages import IRREPLACEABLE, SAME_SIZE

from ..control import pulse
from ..control.remarks import not_exact
from . import loader_adapter as adapter
from . import redeal
from .batches import EpochSetter, RandomnessWatch
from .loader_state import Changes, LoaderAttributes, RandomState, generators_of, parts_of

Setting = Callable[[], AbstractContextManager[None]]


@dataclass(eq=False)
class Pass:
    """A place in one iteration over the loader, with all that it takes to get there again."""

    epoch: int
    taken: int = 0  # batches of the epoch that the loader has handed out
    order: int = 0  # a digest of their indices
    start: Any = None  # the random state that the first batch was drawn with
    sampler_epoch: int | None = None
    over: bool = False
    deal: redeal.Deal | None = None  # the rest of an epoch that another world size began
    measured: tuple[float, int | None] = (math.inf, None)  # by `redeal.measure`, once, since each commit needs it
    opened: Any = None  # the random state that `iter` was called with
    attributes: Changes | None = None  # of the loader's parts, at that time
    had_workers: bool = False  # whether persistent ones were running by then
    state: bytes | None = None  # of a loader that keeps its own place. None: it is there now, and can be asked
    ahead: tuple[Any, ...] = ()  # for each call that the script made beyond this place, the random state it drew from
    offset: int = 0  # by which `taken` exceeds `used`
    passed: int = 0  # the batches that this process has passed over up to this place, over all epochs
    wrapper: Any = None  # what a framework's wrapper around the loader holds at this place

    @property
    def used(self) -> int:
        """The batches that this process has given to the training up to this place, over all epochs."""
        return self.taken - self.offset

    def take(self) -> None:
        self.taken, self.state = self.taken + 1, None

    def outline(self) -> dict[str, int]:
        return {"epoch": self.epoch, "batches": self.taken, "order": self.order}

    def again(self) -> Pass:
        return dataclasses.replace(self, over=False)


class Iteration:
    """Calls the user's loader. A subclass's `__iter__` may be a generator, which gets to torch's at the first batch."""

    def __init__(self, loader: Any, setting: Setting, took: Callable[[], None]):
        self._setting: Setting | None = setting
        self._took = took
        with setting():
            self._inner: Iterator[Any] = iter(loader)

    def __iter__(self) -> Iteration:
        return self

    def __next__(self) -> Any:
        try:
            batch = self.fetch()
        except StopIteration:
            raise
        except Exception:
            self._took()  # a script may catch a bad batch's error and go on with the next
            raise
        self._took()
        return batch

    def fetch(self) -> Any:
        if self._setting is None:
            return next(self._inner)
        setting, self._setting = self._setting, None
        with setting():
            return next(self._inner)

    def pass_over(self, batches: int) -> None:
        try:
            for _ in range(batches):
                self.fetch()
                pulse.note_move()
        except StopIteration:
            not_exact(f"the data ended before the {batches} batches that it had given in this epoch")

    def leave_out(self, batches: int) -> None:
        """Go on by as many batches, or to the end."""
        for _ in itertools.islice(self, batches):
            pulse.note_move()


def leave_out(at: Pass, inner: Iterator[Any], batches: int) -> int:
    """Pass over the next batches of the iteration that keeps `at` up to date. Returns how many it still had."""
    before = at.taken
    if isinstance(inner, Iteration):  # any other is empty
        inner.leave_out(batches)
    gone = at.taken - before
    at.offset, at.passed = at.offset + gone, at.passed + gone
    return gone


class Passes:
    def __init__(self, loader: Any, seed_batches: bool) -> None:
        self.seed_batches = seed_batches
        self._seed: int | None = None
        self._drew: Any = None  # a flag that the loader's workers share with us
        self._owes_workers = False  # the undisturbed run's persistent workers are running by now
        self.adopt(loader)

    def adopt(self, loader: Any) -> None:
        """Go on with another loader, as a framework does when it reloads."""
        self.loader, self._owes_workers, samplers = loader, False, []
        if isinstance(loader, DataLoader):
            self._sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
            found = (self._sampler, getattr(self._sampler, "sampler", None), loader.sampler)
            samplers = list({id(sampler): sampler for sampler in found}.values())
        parts = parts_of(loader)
        # Checkpoints list the generators' states in this order.
        first = [getattr(owner, "generator", None) for owner in (loader, *samplers)]
        self.random = RandomState([*(s for s in first if isinstance(s, torch.Generator)), *generators_of(parts)])
        self._setters = [
            vars(sampler).setdefault("set_epoch", EpochSetter(sampler))
            for sampler in samplers
            if hasattr(type(sampler), "set_epoch") and hasattr(sampler, "__dict__")
        ]
        self.attributes = LoaderAttributes([part for part in parts if self._remembers(part)])

    def _remembers(self, part: Any) -> bool:
        """Whether the attributes of this part of the loader decide an epoch's order."""
        return isinstance(part, IterableDataset) or not isinstance(part, Dataset)

    def open(self, this: Pass, *, replay: bool, beside: bool = False) -> Iterator[Any]:
        """An iterator that keeps `this` up to date. With `beside`, another one is in use."""
        if not replay:
            if self._owes_workers and not beside:
                self._prepare_workers(True)
            this.opened, this.attributes = self.random.get(), self.attributes.changes()
            this.had_workers = adapter.has_workers(self.loader)
            return self._iterate(this, beside)
        if not beside:
            self._prepare_workers(this.had_workers)
        if this.attributes is not None:
            self.attributes.set(this.attributes)
        with self.random.lent(this.opened or this.start):
            return self._iterate_again(this, beside)

    def _iterate(self, this: Pass, beside: bool) -> Iteration:
        @contextmanager
        def setting() -> Iterator[None]:
            if opened and this.start is None:  # the script may draw numbers between `iter` and the first batch
                this.start = self.random.get()
            elif opened:
                self.random.set(this.start)
            with self._setting(beside):
                yield

        opened = False
        iteration = Iteration(self.loader, setting, this.take)
        opened = this.opened is not None
        return iteration

    def _iterate_again(self, this: Pass, beside: bool) -> Iterator[Any]:
        raise NotImplementedError

    def _prepare_workers(self, running: bool) -> None:
        """Start or stop persistent workers as in the undisturbed run, since starting them draws a seed."""
        self._owes_workers = False
        if adapter.has_workers(self.loader) and not running:
            adapter.stop_workers(self.loader)
        elif adapter.keeps_workers(self.loader) and running and not adapter.has_workers(self.loader):
            with self.unnoticed(), self._setting(False):
                adapter.start_workers(self.loader)

    @contextmanager
    def unnoticed(self) -> Iterator[None]:
        """What the loader does inside leaves no trace in the generators or in its own attributes."""
        changes = self.attributes.changes()
        try:
            with self.random.lent():
                yield
        finally:
            self.attributes.set(changes)

    def _setting(self, beside: bool, around: Setting = nullcontext, **attributes: Any) -> AbstractContextManager[None]:
        if self._watches_workers():
            self._drew = multiprocessing.RawValue("b") if self._drew is None else self._drew
            watch = RandomnessWatch(self.loader, self._drew, dataset_too=self.tie() != IRREPLACEABLE)
            attributes.update(collate_fn=watch, worker_init_fn=watch.initialize)
        return adapter.starting_with(self.loader, attributes, beside, around)

    def _watches_workers(self) -> bool:
        """Whether the numbers that its workers draw would be others after a resume."""
        return isinstance(self.loader, DataLoader) and self.loader.num_workers > 0

    def set_epoch(self, this: Pass, *, replay: bool) -> None:
        chosen = next((setter.by_script for setter in self._setters if setter.by_script is not None), None)
        saved = this.sampler_epoch if replay else None
        if saved is not None and chosen is not None and chosen != saved:
            not_exact(
                f"the script called set_epoch({chosen}) for an epoch that began with set_epoch({saved}); "
                "take the epoch from loader.epoch, or later epochs will be shuffled differently"
            )
        if saved is not None or chosen is None:
            chosen = this.epoch if saved is None else saved
            for setter in self._setters:
                setter.set(chosen)
        this.sampler_epoch = chosen

    def move_scripts_epoch_on(self) -> bool:
        """Stand in for the script's call of `set_epoch` for an epoch that it does not see. False if it makes none."""
        for setter in self._setters:
            if setter.by_script is not None:
                setter(setter.by_script + 1)
        return any(setter.by_script is not None for setter in self._setters)

    def freeze(self, this: Pass) -> Pass:
        """The place that `this` is at now, for when the loader has gone on."""
        return dataclasses.replace(this)

    def caveat(self, name: str) -> str | None:
        if self._drew is not None and self._drew.value:
            return self._random_workers(name)
        if getattr(self.loader, "num_workers", 0) and not getattr(self.loader, "in_order", True):
            return f"`{name}` has in_order=False, so the batches that it had handed out are not known"
        return None

    def _random_workers(self, name: str) -> str:
        raise NotImplementedError

    def tie(self) -> int:
        return SAME_SIZE

    def capture(self, at: Pass) -> Any:
        return at.epoch, at.taken, at.over, at.sampler_epoch, self._workers_run(), None

    def _workers_run(self) -> bool:
        return self._owes_workers or adapter.has_workers(self.loader)

    def capture_own(self, at: Pass) -> Any:
        # After an epoch it is the next one that needs the attributes, as they are now.
        attributes = self.attributes.changes() if at.over else at.attributes
        more = at.opened, attributes, at.had_workers, at.ahead
        return at.epoch, at.taken, at.order, at.start, self._seed, self.random.of_sources(), self._state(at), more

    def _state(self, at: Pass) -> bytes | None:
        return None

    def drawn_from(self, at: Pass) -> Any:
        return None if self.tie() != SAME_SIZE else self.random.of_sources() or at.start or at.opened

    def restore(self, name: str, shared: Any, own: Any, resized: bool) -> Pass:
        epoch, taken, over, sampler_epoch, had_workers, _ = shared
        self._owes_workers = had_workers and adapter.keeps_workers(self.loader)
        at = Pass(epoch, taken, sampler_epoch=sampler_epoch, over=over)
        if own is not None:
            # A rank with no record of this step has another's position, and its own shuffle if the epoch is the same.
            own_epoch, own_taken, order, start, self._seed, *_ = own
            opened, attributes, at.had_workers, ahead = own[7] if len(own) > 7 else (None, None, False, ())
            if own_epoch == epoch:
                at.start, at.opened, at.attributes = start, opened, None if resized else attributes
            if (own_epoch, own_taken) == (epoch, taken):
                at.order, at.ahead = order, () if resized else ahead
            if over and at.attributes is not None:
                self.attributes.set(at.attributes)
            self.reapply(own)
        return at

    def reapply(self, own: Any) -> None:
        if own is not None:
            self.random.set_sources(own[5])


def in_lockstep(own: Any, other: Any) -> Any:
    """A rank's old `capture_own`, brought up to date from that of a rank whose loader draws the same numbers."""
    if other is None:
        return own
    if own is not None and own[0] == other[0]:
        return *own[:5], other[5], *own[6:]
    return *other[:2], 0, *other[3:]  # with no digest of the order, of which this rank may take another slice


def refuse_resize(name: str, resized: bool) -> None:
    if resized:
        raise MisfitError(
            f"`{name}` reads an iterable dataset or keeps its own state, so it resumes only at the same world size"
        )
