"""Makes the iterations over a `DataLoader`, from the start of an epoch or from a saved place in it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from safelaunch.errors import MisfitError
from safelaunch.messages import FREE, IRREPLACEABLE, SAME_SIZE
from safelaunch.seeds import derive_seed

from . import redeal
from .batches import Cursor, EpochSetter, Feed, RandomnessWatch, RandomState
from .link import remark
from .torch_adapter import loader_with


@dataclass(eq=False)
class Pass:
    """One iteration over the loader."""

    epoch: int
    taken: int = 0  # batches of the epoch that the script has had
    order: int = 0  # a digest of their indices
    start: Any = None  # the random state that the iteration began with
    sampler_epoch: int | None = None
    over: bool = False
    deal: redeal.Deal | None = None  # the rest of an epoch that another world size began
    measured: tuple[float, int | None] = (math.inf, None)  # by `redeal.measure`, once, since each commit needs it
    aside: bool = False  # a known peek
    place: str = ""  # the line of the script that began it
    committed: int = 0  # `taken` at the last commit
    iterator: Callable[[], object] = lambda: None
    source: Any = None  # the inner loader

    def take(self) -> None:
        self.taken += 1

    def outline(self) -> dict[str, int]:
        return {"epoch": self.epoch, "batches": self.taken, "order": self.order}

    def again(self) -> Pass:
        return Pass(
            self.epoch, self.taken, self.order, self.start, self.sampler_epoch, False, self.deal, committed=self.taken
        )


def passes_over(loader: DataLoader[Any], seed_batches: bool) -> Passes:
    if not isinstance(loader, DataLoader):
        raise TypeError(f"ResumableLoader needs a torch DataLoader, not a {type(loader).__name__}")
    if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
        kind: type[Passes] = StatefulPasses
    else:
        kind = StreamPasses if isinstance(loader.dataset, IterableDataset) else IndexedPasses
    if seed_batches and kind is not IndexedPasses:
        raise ValueError("seed_batches needs a plain DataLoader over a map-style dataset")
    return kind(loader, seed_batches)


class Passes:
    def __init__(self, loader: DataLoader[Any], seed_batches: bool) -> None:
        self.seed_batches = seed_batches
        self._seed: int | None = None
        self._had_workers = self._workers_drew = False
        self._kept: DataLoader[Any] | None = None
        self.adopt(loader)

    def adopt(self, loader: DataLoader[Any]) -> None:
        """Go on with another loader, as Lightning does when it reloads."""
        self.loader, self._kept, self._had_workers = loader, None, False
        self._batched = loader.batch_sampler is not None
        self._sampler = loader.batch_sampler if self._batched else loader.sampler
        found = (self._sampler, getattr(self._sampler, "sampler", None), loader.sampler)
        samplers = list({id(sampler): sampler for sampler in found}.values())
        sources = [getattr(owner, "generator", None) for owner in (loader, *samplers)]
        self._random = RandomState(list({id(s): s for s in sources if isinstance(s, torch.Generator)}.values()))
        self._setters = [
            vars(sampler).setdefault("set_epoch", EpochSetter(sampler))
            for sampler in samplers
            if hasattr(type(sampler), "set_epoch") and hasattr(sampler, "__dict__")
        ]

    def open(self, this: Pass, *, replay: bool, beside: bool = False) -> Iterator[Any]:
        """An iterator that keeps `this` up to date. With `beside`, the workers of another are in use."""
        raise NotImplementedError

    def set_epoch(self, this: Pass, *, replay: bool) -> None:
        chosen = next((setter.by_script for setter in self._setters if setter.by_script is not None), None)
        saved = this.sampler_epoch if replay else None
        if saved is not None and chosen is not None and chosen != saved:
            remark(
                f"the script called set_epoch({chosen}) for an epoch that began with set_epoch({saved}); "
                "take the epoch from loader.epoch, or later epochs will be shuffled differently"
            )
        if saved is not None or chosen is None:
            chosen = this.epoch if saved is None else saved
            for setter in self._setters:
                setter.set(chosen)
        this.sampler_epoch = chosen

    def _inner(self, this: Pass, beside: bool, watch: bool, **attributes: Any) -> bool:
        """Give `this` our copy of the loader. True if it starts workers where the undisturbed run had kept its own."""
        if self._kept is not None and not beside:
            this.source = self._kept
            return False
        if watch:
            watcher = RandomnessWatch(self.loader.collate_fn, self.loader.worker_init_fn)
            attributes.update(collate_fn=watcher, worker_init_fn=watcher.initialize)
        if self._kept is not None:
            attributes["persistent_workers"] = False
        this.source = loader_with(self.loader, **attributes)
        if this.source.persistent_workers:
            self._kept = this.source
        again, self._had_workers = self._had_workers and self.loader.persistent_workers, True
        return again

    def _untag(self, tagged: Any) -> Any:
        drew, batch = tagged
        self._workers_drew |= drew
        return batch

    def caveat(self, name: str) -> str | None:
        if self.loader.num_workers and not getattr(self.loader, "in_order", True):
            return f"`{name}` has in_order=False, so the batches that it had handed out are not known"
        return None

    def tie(self) -> int:
        return SAME_SIZE

    def capture(self, at: Pass) -> Any:
        return at.epoch, at.taken, at.over, at.sampler_epoch, self._had_workers, None

    def capture_own(self, at: Pass) -> Any:
        return at.epoch, at.taken, at.order, at.start, self._seed, self._random.of_sources()

    def drawn_from(self, at: Pass) -> Any:
        return None if self.tie() != SAME_SIZE else self._random.of_sources() or at.start

    def restore(self, name: str, shared: Any, own: Any, resized: bool) -> Pass:
        epoch, taken, over, sampler_epoch, self._had_workers, _ = shared
        at = Pass(epoch, taken, sampler_epoch=sampler_epoch, over=over, committed=taken)
        if own is not None:
            # A rank with no record of this step has another's position, and its own shuffle if the epoch is the same.
            own_epoch, own_taken, order, start, self._seed, *_ = own
            at.order = order if (own_epoch, own_taken) == (epoch, taken) else 0
            at.start = start if own_epoch == epoch else None
            self.reapply(own)
        return at

    def reapply(self, own: Any) -> None:
        if own is not None:
            self._random.set_sources(own[5])


def in_lockstep(own: Any, other: Any) -> Any:
    """A rank's old `capture_own`, brought up to date from that of a rank whose loader draws the same numbers."""
    if other is None:
        return own
    if own is not None and own[0] == other[0]:
        return *own[:5], other[5]
    return *other[:2], 0, *other[3:]  # with no digest of the order, of which this rank may take another slice


class _Counting:
    def __init__(self, inner: Iterator[Any], took: Callable[[], None], untag: Callable[[Any], Any] | None) -> None:
        self._inner, self._took, self._untag = inner, took, untag

    def __iter__(self) -> _Counting:
        return self

    def __next__(self) -> Any:
        try:
            batch = next(self._inner)
        except StopIteration:
            raise
        except Exception:
            self._took()  # a script may catch a bad batch's error and go on with the next
            raise
        self._took()
        return batch if self._untag is None else self._untag(batch)


class IndexedPasses(Passes):
    """A map-style dataset: consumed indices are drawn again and dropped, and their samples are never loaded."""

    def open(self, this: Pass, *, replay: bool, beside: bool = False) -> Iterator[Any]:
        workers = self.loader.num_workers > 0
        this.measured = redeal.measure(self.loader)
        if self._seed is None:
            self._seed = torch.initial_seed()
        seeded = workers and self.seed_batches
        seed = derive_seed(self._seed, os.environ.get("RANK", "0"), this.epoch) if seeded else None
        cursor = Cursor(self._sampler if this.deal is None else this.deal.batches(self.loader), self._random, seed)
        slot = "batch_sampler" if self._batched else "sampler"
        restarts_workers = self._inner(this, beside, workers and not seeded, **{slot: Feed(self._sampler)})
        getattr(this.source, slot).cursor = cursor
        before = self._random.get() if replay or restarts_workers else None
        if replay:
            cursor.start, cursor.skip = this.start, this.taken - (this.deal.first if this.deal else 0)
        elif restarts_workers:
            cursor.start = before  # starting workers draws a seed, which the undisturbed run did not draw here
        inner = iter(this.source)
        if replay:
            cursor.begin()
            self._random.set(before)
            if this.order and cursor.order_at_skip != this.order:
                remark(
                    "the sampler did not repeat its order after the resume, so this epoch may see a sample twice or "
                    "not at all; has the data or the batch size changed, or does the sampler keep random state?"
                )

        def took() -> None:
            if cursor.orders:
                this.taken, this.order, this.start = this.taken + 1, cursor.orders.popleft(), cursor.start

        return _Counting(inner, took, self._untag if workers and not seeded else None)

    def caveat(self, name: str) -> str | None:
        if self._workers_drew:
            return f"the workers of `{name}` draw random numbers, which only seed_batches=True can resume"
        return super().caveat(name)

    def tie(self) -> int:
        return FREE if redeal.can_deal(self.loader) else SAME_SIZE

    def capture(self, at: Pass) -> Any:
        return *super().capture(at)[:-1], redeal.progress(at.measured, at.taken, at.deal)

    def restore(self, name: str, shared: Any, own: Any, resized: bool) -> Pass:
        at, (seen, redealt, at_end) = super().restore(name, shared, own, resized), shared[-1]
        at.measured = redeal.measure(self.loader)
        if (resized or redealt) and at.taken and not at.over:
            if not at_end and (seen is None or not redeal.can_deal(self.loader)):
                raise MisfitError(
                    f"`{name}` was in mid-epoch, and only a loader with a DistributedSampler and a batch size "
                    "can be dealt out again to another number of ranks"
                )
            at.deal = redeal.Deal.of(self.loader, None if at_end else seen)
            at.taken = at.committed = at.deal.first
            at.order, at.start = 0, None
            if resized:
                remark(redeal.announcement(name, self.loader, shared[-1]))
        return at


class StreamPasses(Passes):
    """An iterable dataset with no state of its own: it is read again from the epoch's start, with the same seeds."""

    def open(self, this: Pass, *, replay: bool, beside: bool = False) -> Iterator[Any]:
        before = self._random.get()
        if replay and this.start is not None:
            self._random.set(this.start)
        this.start = self._random.get()
        # Workers that start anew are seeded anew, so only persistent ones carry random state from earlier epochs.
        watch = self.loader.persistent_workers
        restarts_workers = self._inner(this, beside, watch)
        inner = iter(this.source)
        if replay and sum(1 for _ in zip(range(this.taken), inner, strict=False)) < this.taken:
            remark(f"an iterable dataset ended before the {this.taken} batches that it gave before the resume")
        if replay or restarts_workers:
            self._random.set(before)
        return _Counting(inner, this.take, self._untag if watch else None)

    def caveat(self, name: str) -> str | None:
        if self._workers_drew:
            return f"the persistent workers of `{name}` draw random numbers, which cannot be resumed"
        return super().caveat(name)

    def restore(self, name: str, shared: Any, own: Any, resized: bool) -> Pass:
        refuse_resize(name, resized)
        return super().restore(name, shared, own, resized)


class StatefulPasses(Passes):
    """torchdata's `StatefulDataLoader`, which keeps its own place."""

    _pending: Any = None
    _opened = False

    def open(self, this: Pass, *, replay: bool, beside: bool = False) -> Iterator[Any]:
        before = self._random.get()
        watch = self.loader.num_workers > 0
        restarts_workers = self._inner(this, beside or this.aside, watch, next_iter_state=None)
        vars(this.source).pop("state_dict", None)
        if not this.aside:
            # The script, or Lightning, saves and loads the state of the loader that it knows.
            if self._pending is None and (given := vars(self.loader).get("next_iter_state")) is not None:
                this.source.load_state_dict(given)
            vars(self.loader).update(next_iter_state=None, state_dict=this.source.state_dict)
        if self._pending is not None and not this.aside and (replay or not self._opened):
            this.source.load_state_dict(self._pending)
        self._opened |= not this.aside
        inner = iter(this.source)
        if replay or restarts_workers:
            self._random.set(before)
        return _Counting(inner, this.take, self._untag if watch else None)

    def caveat(self, name: str) -> str | None:
        if self._workers_drew:
            return f"the workers of `{name}` draw from the global generators, which its state does not hold"
        return super().caveat(name)

    def tie(self) -> int:
        return IRREPLACEABLE

    def capture_own(self, at: Pass) -> Any:
        if at.source is not None:
            self._pending = None
        return *super().capture_own(at), self._pending if at.source is None else at.source.state_dict()

    def restore(self, name: str, shared: Any, own: Any, resized: bool) -> Pass:
        refuse_resize(name, resized)
        self._pending, self._opened = own[-1], False
        at = super().restore(name, shared, own, resized)
        if (own[0], own[1]) != (at.epoch, at.taken):
            at.epoch, at.taken, at.committed = own[0], own[1], own[1]
            remark(f"a rank had not recorded where `{name}` was, and will see one step's batches again")
        return at


def refuse_resize(name: str, resized: bool) -> None:
    if resized:
        raise MisfitError(
            f"`{name}` reads an iterable dataset or keeps its own state, so it resumes only at the same world size"
        )
