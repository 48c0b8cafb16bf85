"""Chooses how the plain loader inside a prepared one gets back to its place."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from ...data import loader_adapter, redeal
from ...data.indexed_passes import IndexedPasses
from ...data.loader_state import parts_of
from ...data.pass_kinds import StreamPasses
from ...data.passes import Pass, Passes
from ...data.stateful_passes import SkippingPasses, StatefulPasses, keeps_state
from . import loaders_adapter as adapter


class ShardedPasses(IndexedPasses):
    dealable = (
        "a prepared loader with a batch size, whose sampler is sequential, is seedable (use_seedable_sampler=True), "
        "or has a generator both then and now,"
    )

    def sharing(self) -> redeal.Sharing | None:
        return adapter.sharing_of(self.loader)


class PrimedPasses(SkippingPasses):
    """torchdata's loader. Its first iterator is made in `prepare`, on a sampler that we could not lend it."""

    def _iterate_again(self, this: Pass, beside: bool) -> Iterator[Any]:
        if not adapter.is_primed(self.loader):
            return super()._iterate_again(this, beside)
        iteration = self._iterate(this, beside)
        iteration.pass_over(this.taken)
        return iteration


def passes_over_base(loader: Any, seed_batches: bool) -> Passes:
    base = adapter.base_of(loader)
    is_stateful = loader_adapter.is_torchdata(base)
    kind: type[Passes] = PrimedPasses if is_stateful else ShardedPasses
    # torchdata cannot see the state of a sampler or a stream that lies inside one of Accelerate's shards.
    if is_stateful and keeps_state(base.dataset) and not any(map(loader_adapter.has_shuffle_buffer, parts_of(base))):
        kind = StatefulPasses
    elif isinstance(base.dataset, IterableDataset) or adapter.dispatches(loader):
        kind = StreamPasses
    if seed_batches and kind is not ShardedPasses:
        raise ValueError("seed_batches needs a map-style dataset, with no dispatch_batches or use_stateful_dataloader")
    return kind(base, seed_batches)
