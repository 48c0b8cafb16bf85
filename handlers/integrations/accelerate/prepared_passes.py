"""The place in a prepared loader: that of the plain loader inside it, and what Accelerate keeps on top."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safelaunch.errors import MisfitError

from ...control.remarks import remark
from ...data.pass_kinds import StreamPasses
from ...data.passes import Pass, Passes
from . import loaders_adapter as adapter
from .base_passes import ShardedPasses, passes_over_base
from .prepared_iteration import InHand, PreparedIteration

_SHARED = InHand._fields.index("random")
_OWN = 8  # the items in the base's `capture_own`


def passes_over(loader: Any, seed_batches: bool) -> Passes:
    if adapter.skips_batches(loader):
        raise ValueError(
            "a loader from skip_first_batches() cannot be resumed; protect the loader that it was made from, which "
            "goes back to its place by itself"
        )
    return (PreparedPasses if adapter.lacks(loader) is None else UnknownPasses)(loader, seed_batches)


class PreparedPasses(Passes):
    def adopt(self, loader: Any) -> None:
        self.loader, self._base = loader, passes_over_base(loader, self.seed_batches)
        self.random, self.attributes = self._base.random, self._base.attributes
        self._restored_epoch: int | None = None

    def open(self, this: Pass, *, replay: bool, beside: bool = False) -> Iterator[Any]:
        # Only what all ranks share may decide this, since a new iteration begins with a collective.
        replay = replay and (this.taken > 0 or this.deal is not None)
        return PreparedIteration(self.loader, self._base, this, replay, beside)

    @contextmanager
    def unnoticed(self) -> Iterator[None]:
        epoch = adapter.next_epoch(self.loader)
        try:
            with self._base.unnoticed():
                yield
        finally:
            adapter.set_next_epoch(self.loader, epoch)

    def set_epoch(self, this: Pass, *, replay: bool) -> None:
        """The loader counts its epochs, and tells its sampler."""

    def move_scripts_epoch_on(self) -> bool:
        return False

    def caveat(self, name: str) -> str | None:
        return self._base.caveat(name)

    def tie(self) -> int:
        return self._base.tie()

    def _in_hand(self, at: Pass) -> InHand:
        if at.over or at.wrapper is None:
            epoch = adapter.next_epoch(self.loader)
            return InHand(epoch, epoch, primed=adapter.is_primed(self._base.loader))
        hand: InHand = at.wrapper
        return hand

    def capture(self, at: Pass) -> Any:
        return self._base.capture(at), self._in_hand(at)[:_SHARED]

    def capture_own(self, at: Pass) -> Any:
        # After an epoch a stateful base is asked where it is now, which is beyond the batch that was in hand.
        place = dataclasses.replace(at, state=None) if at.over and at.wrapper is not None else at
        return *self._base.capture_own(place), self._in_hand(at)[_SHARED:]

    def drawn_from(self, at: Pass) -> Any:
        if isinstance(self._base, ShardedPasses):
            return self.random.of_sources() or at.start or at.opened
        return self._base.drawn_from(at)

    def restore(self, name: str, shared: Any, own: Any, resized: bool) -> Pass:
        hand = InHand(*shared[1])
        if not hand.primed:
            adapter.drop_primed(self._base.loader)
        at = self._base.restore(name, shared[0], own and own[:_OWN], resized)
        if own is not None and own[0] == at.epoch:
            random, first_state = own[_OWN]
            is_here = own[1] == shared[0][1] and not resized
            hand = hand._replace(random=random if is_here else None, first_state=first_state)
        by_generator = adapter.order_generator(self._base.loader) is not None
        if at.deal is not None and at.deal.sizes and by_generator != (hand.shuffle is not None):
            raise MisfitError(f"`{name}` was in mid-epoch, and its sampler no longer draws its order as it did")
        at.wrapper, self._restored_epoch = None if at.over else hand, hand.next_epoch
        adapter.set_next_epoch(self.loader, hand.next_epoch)
        return at

    def reapply(self, own: Any) -> None:
        self._base.reapply(own)
        if self._restored_epoch is not None:  # a pass in the script's set-up has counted as an epoch once already
            adapter.set_next_epoch(self.loader, self._restored_epoch)


class UnknownPasses(StreamPasses):
    """A loader of a version that we do not know. All ranks read the head of its epoch again."""

    def adopt(self, loader: Any) -> None:
        super().adopt(loader)
        self._warning = (
            f"this version of accelerate has no {adapter.lacks(loader)}, so a resume may see other batches than the "
            "run would have"
        )
        remark(self._warning)

    def caveat(self, name: str) -> str:
        return self._warning
