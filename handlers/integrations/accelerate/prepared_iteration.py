"""One iteration over a prepared loader. Its place is that of the base before the batch that it holds in hand."""

from __future__ import annotations

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from ...control.remarks import not_exact
from ...data.passes import Iteration, Pass, Passes, leave_out
from ...data.stateful_passes import StatefulPasses
from ...state.generators import generator_state, set_generator_state
from . import loaders_adapter as adapter

_OF_THE_BASE = ("order", "start", "measured", "opened", "attributes", "had_workers", "state")


class InHand(NamedTuple):
    """What a prepared loader holds at a place. Checkpoints store its fields."""

    # The same on all ranks:
    epoch: int = 0  # that it gave its sampler
    next_epoch: int = 0
    ended: bool = False  # it has given its last batch
    primed: bool = False  # the iteration uses the iterator that `prepare` had torchdata make
    shuffle: bytes | None = None  # the state of the sampler's generator as the iteration began
    # A rank's own:
    random: Any = None  # the state with which the batch in hand was loaded
    first_state: bytes | None = None  # of a dispatcher's stateful base, before the epoch's first batch


class BaseBatches:
    """The batches of the base, as Accelerate takes them: `stride` at a time."""

    def __init__(self, passes: Passes, at: Pass, batches: Iterator[Any], stride: int) -> None:
        self.at, self.batches = at, batches
        self.before, self.random = passes.freeze(at), None  # as they were before the latest stride
        self.waiting: deque[Any] = deque()
        self._passes, self._stride = passes, stride
        self._loaded, self._ended = 0, False

    def __iter__(self) -> BaseBatches:
        return self

    def __next__(self) -> Any:
        return self.waiting.popleft() if self.waiting else self._load()

    def _load(self) -> Any:
        if self._ended:
            raise StopIteration
        if self._loaded % self._stride == 0:
            self.before, self.random = self._passes.freeze(self.at), self._passes.random.get()
        self._loaded += 1
        return next(self.batches)

    def load_ahead(self) -> None:
        try:
            for _ in range(self._stride):
                self.waiting.append(self._load())
        except StopIteration:
            self._ended = True


class PreparedIteration(Iteration):
    """Like Accelerate's own iterator, it enters no collective until it is asked for a batch."""

    def __init__(self, loader: Any, passes: Passes, this: Pass, replay: bool, beside: bool) -> None:
        self._loader, self._passes, self._this, self._beside = loader, passes, this, beside
        self._dispatches, self._stride = adapter.dispatches(loader), adapter.stride(loader)
        self._hand: InHand = (this.wrapper if replay else None) or InHand()
        self._base = self._reopen() if replay else None
        self._repeats_first = replay and self._dispatches
        self._outer: Iterator[Any] | None = None

    def _open(self) -> BaseBatches:
        loader, base, epoch = self._loader, self._passes.loader, adapter.next_epoch(self._loader)
        adapter.synchronise(loader)
        loader.set_epoch(epoch)
        generator, primed = adapter.order_generator(base), adapter.is_primed(base)
        shuffle = None if generator is None or self._dispatches else generator_state(generator)
        at = Pass(self._this.epoch)
        batches = BaseBatches(self._passes, at, self._passes.open(at, replay=False, beside=self._beside), self._stride)
        first_state = batches.before.state if self._dispatches and self._stride else None
        self._hand = InHand(epoch, epoch, False, primed, shuffle, None, first_state)
        return batches

    def _reopen(self) -> BaseBatches:
        """Bring the base to the saved place. Each rank does that by itself."""
        loader, passes, hand, at = self._loader, self._passes, self._hand, dataclasses.replace(self._this)
        loader.set_epoch(hand.epoch)
        adapter.set_next_epoch(loader, hand.next_epoch)
        if not hand.primed:
            adapter.drop_primed(passes.loader)
        with passes.random.lent():
            if self._dispatches:
                return self._reopen_dispatched(at)
            if at.deal is not None:  # a rank that is new has only what all ranks share
                at.opened = at.start = None
                if hand.shuffle is not None and (generator := adapter.order_generator(passes.loader)) is not None:
                    set_generator_state(generator, hand.shuffle)
            return BaseBatches(passes, at, passes.open(at, replay=True), self._stride)

    def _reopen_dispatched(self, at: Pass) -> BaseBatches:
        """A dispatcher pads the epoch's last batch from its first, so it is given that one again."""
        passes, stride, used = self._passes, self._stride, at.taken * self._stride
        start = dataclasses.replace(at, taken=0, state=self._hand.first_state or at.state)
        batches = passes.open(start, replay=True)
        first = list(itertools.islice(batches, stride))
        if isinstance(passes, StatefulPasses) and stride:
            batches = passes.open(at, replay=True)
        else:
            at = start
            if leave_out(at, batches, used - stride) < used - stride and not self._hand.ended:
                not_exact(f"the data ended before the {used} batches that it had given in this epoch")
        base = BaseBatches(passes, at, batches, stride)
        base.waiting += first
        return base

    def _as_loaded_before(self) -> AbstractContextManager[None]:
        """Inside, the batch that was in hand gets the numbers that it drew then."""
        return nullcontext() if self._hand.random is None else self._passes.random.lent(self._hand.random)

    def _begin(self) -> Any:
        self._outer = iter(())  # as Accelerate's iterator is, after an error
        base = self._base = self._base or self._open()
        if not self._dispatches or self._repeats_first:
            with self._as_loaded_before():
                base.load_ahead()
            if self._hand.ended if self._dispatches else not base.waiting:
                self._finish()
                raise StopIteration
        batch, self._outer = adapter.start(self._loader, base)
        return next(self._outer) if self._repeats_first else batch

    def _finish(self) -> None:
        self._outer = iter(())
        if self._this.taken:  # Accelerate does not count an empty epoch
            adapter.finish(self._loader)

    def __next__(self) -> Any:
        batch = self._begin() if self._outer is None else next(self._outer)
        assert self._base is not None
        self._reach(self._base.before, self._base.random, 1, bool(self._loader.end_of_dataloader))
        return batch

    def _reach(self, place: Pass, random: Any, batches: int, ended: bool) -> None:
        this = self._this
        for name in _OF_THE_BASE:
            setattr(this, name, getattr(place, name))
        this.taken += batches
        this.wrapper = self._hand = self._hand._replace(
            next_epoch=adapter.next_epoch(self._loader), ended=ended, random=random
        )

    def pass_over(self, batches: int) -> None:
        self.leave_out(batches)

    def leave_out(self, batches: int) -> None:
        """Until its first batch, a shard leaves out its base's, which need not load them."""
        if self._dispatches or self._outer is not None or not batches:
            return super().leave_out(batches)
        base = self._base = self._base or self._open()
        with self._as_loaded_before():
            gone = leave_out(base.at, base.batches, 1)
        gone += leave_out(base.at, base.batches, batches - 1) if gone else 0
        self._reach(self._passes.freeze(base.at), None, gone, ended=False)
        if gone < batches:
            self._finish()
        return None
