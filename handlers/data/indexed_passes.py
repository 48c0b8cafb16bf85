"""Iterations over a map-style dataset."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch

from safelaunch.errors import MisfitError
from safelaunch.messages import FREE, SAME_SIZE
from safelaunch.seeds import derive_seed

from ..control import pulse
from ..control.remarks import not_exact, remark
from . import loader_adapter as adapter
from . import redeal
from .batches import Feed, IndexCursor
from .passes import Iteration, Pass, Passes, Setting


class IndexedIteration(Iteration):
    """It leaves batches out without loading them, but for those that its workers have been sent already."""

    def __init__(self, loader: Any, setting: Setting, took: Callable[[], None], this: Pass, cursor: IndexCursor):
        super().__init__(loader, setting, took)
        self._this, self._cursor = this, cursor

    def leave_out(self, batches: int) -> None:
        this, cursor, dropped = self._this, self._cursor, 0
        sent = min(batches, len(cursor.orders))
        while sent + dropped < batches and cursor.drop_one():  # first, since each `next` sends the workers another
            dropped += 1
            pulse.note_move()
        order = cursor.order
        for _ in range(sent):
            with suppress(Exception):  # that it cannot be loaded may be why it is left out
                next(self)
            pulse.note_move()
        if dropped:
            this.taken, this.order, this.start = this.taken + dropped, order, cursor.start


class IndexedPasses(Passes):
    """A map-style dataset: consumed indices are drawn again and dropped, and their samples are never loaded.

    A subclass with its own `__iter__` may drop, repeat or count batches, so it reads the epoch's head again.
    """

    dealable = "a loader with a DistributedSampler and a batch size"

    def adopt(self, loader: Any) -> None:
        super().adopt(loader)
        self._feed = Feed(self._sampler)

    def sharing(self) -> redeal.Sharing | None:
        """None if the rest of an epoch cannot be dealt out again."""
        return redeal.sharing_of(self.loader)

    def _watches_workers(self) -> bool:
        return super()._watches_workers() and not self.seed_batches

    def _prepare_workers(self, running: bool) -> None:
        with self._feed.serving(IndexCursor((), self.random, None)):  # so that they load nothing yet
            super()._prepare_workers(running)

    def _setting(self, beside: bool, around: Setting = nullcontext, **attributes: Any) -> AbstractContextManager[None]:
        return super()._setting(beside, around, **self._feed.attributes(self.loader))

    def _iterate(self, this: Pass, beside: bool, cursor: IndexCursor | None = None) -> Iteration:
        cursor = cursor or self._cursor(this)

        @contextmanager
        def setting() -> Iterator[None]:
            with self._feed.serving(cursor), self._setting(beside):
                yield

        def took() -> None:
            if cursor.orders:
                this.taken, this.order, this.start = this.taken + 1, cursor.orders.popleft(), cursor.start
            elif adapter.iterates_in_its_own_way(self.loader):
                this.taken += 1

        if adapter.iterates_in_its_own_way(self.loader):
            return Iteration(self.loader, setting, took)
        return IndexedIteration(self.loader, setting, took, this, cursor)

    def _cursor(self, this: Pass) -> IndexCursor:
        this.measured = redeal.measure(self.loader, self.sharing())
        if self._seed is None:
            self._seed = torch.initial_seed()
        seeded = self.seed_batches and self.loader.num_workers > 0
        seed = derive_seed(self._seed, os.environ.get("RANK", "0"), this.epoch) if seeded else None
        batches = self._sampler if this.deal is None else this.deal.batches(self.sharing())
        return IndexCursor(batches, self.random, seed)

    def _iterate_again(self, this: Pass, beside: bool) -> Iterator[Any]:
        cursor, order = self._cursor(this), this.order
        head = this.taken - (this.deal.first if this.deal else 0)
        if adapter.iterates_in_its_own_way(self.loader):
            cursor.replay(this.start, skip=0)
            iteration = self._iterate(this, beside, cursor)
            iteration.pass_over(head)
            cursor.drop_loaded(head)
        else:
            cursor.replay(this.start, skip=head)
            iteration = self._iterate(this, beside, cursor)
            cursor.begin()
        if order and cursor.order_at_skip != order:
            not_exact(
                "the sampler did not repeat its order after the resume, so this epoch may see a sample twice or "
                "not at all; has the data or the batch size changed, or does the sampler keep random state?"
            )
        return iteration

    def _random_workers(self, name: str) -> str:
        return f"the workers of `{name}` draw random numbers, which only seed_batches=True can resume"

    def tie(self) -> int:
        return SAME_SIZE if self.sharing() is None else FREE

    def capture(self, at: Pass) -> Any:
        return *super().capture(at)[:-1], redeal.progress(at.measured, at.taken, at.deal)

    def restore(self, name: str, shared: Any, own: Any, resized: bool) -> Pass:
        at, (seen, redealt, at_end) = super().restore(name, shared, own, resized), shared[-1]
        at.measured = redeal.measure(self.loader, self.sharing())
        if (resized or redealt) and at.taken and not at.over:
            if not at_end and (seen is None or self.sharing() is None):
                raise MisfitError(
                    f"`{name}` was in mid-epoch, and only {self.dealable} "
                    "can be dealt out again to another number of ranks"
                )
            at.deal = redeal.Deal.of(self.sharing(), None if at_end else seen, len(self.loader))
            at.taken, at.order, at.start = at.deal.first, 0, None
            if resized:
                remark(redeal.announcement(name, self.sharing(), shared[-1]))
        return at
