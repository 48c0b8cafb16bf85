"""Chooses how a loader gets back to its place."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from safelaunch import frameworks

from . import loader_adapter as adapter
from .indexed_passes import IndexedPasses
from .loader_state import parts_of
from .passes import Pass, Passes, refuse_resize
from .stateful_passes import SkippingPasses, StatefulPasses, keeps_state


def passes_over(loader: Any, seed_batches: bool) -> Passes:
    for framework in frameworks.frameworks():
        if isinstance(passes := framework.passes_over(loader, seed_batches), Passes):
            return passes
    dataset = getattr(loader, "dataset", loader)
    indexed = isinstance(loader, DataLoader) and not isinstance(dataset, IterableDataset)
    kind: type[Passes] = IndexedPasses if indexed else StreamPasses
    if adapter.is_torchdata(loader) and not keeps_state(loader, 1) and not any(map(keeps_state, parts_of(loader)[1:])):
        # torchdata would read such a stream again just as we do, and then count its batches twice.
        kind = SkippingPasses if indexed else StreamPasses
    elif keeps_state(loader) and not any(map(adapter.has_shuffle_buffer, parts_of(loader))):
        kind = StatefulPasses
    if seed_batches and kind is not IndexedPasses:
        raise ValueError("seed_batches needs a plain DataLoader over a map-style dataset")
    return kind(loader, seed_batches)


class StreamPasses(Passes):
    """A stream whose state cannot be asked for: it is read again from the epoch's start, with the same seeds."""

    def _watches_workers(self) -> bool:
        """Workers that start anew are seeded anew, so only persistent ones carry random state from earlier epochs."""
        return adapter.keeps_workers(self.loader)

    def _iterate_again(self, this: Pass, beside: bool) -> Iterator[Any]:
        iteration = self._iterate(this, beside)
        iteration.pass_over(this.taken)
        return iteration

    def _random_workers(self, name: str) -> str:
        return f"the persistent workers of `{name}` draw random numbers, which cannot be resumed"

    def restore(self, name: str, shared: Any, own: Any, resized: bool) -> Pass:
        refuse_resize(name, resized)
        return super().restore(name, shared, own, resized)
