"""Deals the rest of an epoch out again when the number of ranks has changed.

A `DistributedSampler` gives rank r every W-th sample of one order, from the r-th on. So after the same number of
batches on each rank, the samples seen are a head of that order, and one number says what is left.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler


def can_deal(loader: DataLoader[Any]) -> bool:
    return type(loader.batch_sampler) is BatchSampler and type(loader.sampler).__iter__ is DistributedSampler.__iter__


def _global_batch(loader: Any) -> int:
    return int(loader.batch_size * loader.sampler.num_replicas)


@dataclass(frozen=True)
class Deal:
    seen: int  # samples of the epoch that were used before this deal
    sizes: tuple[int, ...]  # of each remaining batch, over all ranks
    first: int  # the index of the first of them, such that the last is the epoch's usual last

    @classmethod
    def of(cls, loader: Any, seen: int | None) -> Deal:
        """`seen` is None if the epoch has no sample left."""
        if seen is None:
            return cls(0, (), len(loader))
        ranks = loader.sampler.num_replicas
        full, rest = divmod(max(0, len(loader.sampler.dataset) - seen), _global_batch(loader))
        sizes = [_global_batch(loader)] * full + ([rest] if rest and not loader.drop_last else [])
        # Every rank needs a batch in every step, so a last one that is too small borrows from the one before.
        if len(sizes) > 1 and sizes[-1] < ranks and sum(sizes[-2:]) >= 2 * ranks:
            sizes[-2:] = [sum(sizes[-2:]) - ranks, ranks]
        return cls(seen, tuple(sizes), len(loader) - len(sizes))

    def batches(self, loader: Any) -> Iterator[list[int]]:
        if not self.sizes:
            return
        sampler, whole = loader.sampler, copy.copy(loader.sampler)
        whole.num_replicas, whole.rank = 1, 0
        whole.num_samples = whole.total_size = len(sampler.dataset)
        order, position = list(whole), self.seen
        for size in self.sizes:
            batch = order[position : position + size]
            position += size
            # With fewer samples than ranks some must be seen twice, as in any epoch that the sampler pads.
            yield (batch * math.ceil(sampler.num_replicas / size))[: max(size, sampler.num_replicas)][
                sampler.rank :: sampler.num_replicas
            ]


def measure(loader: DataLoader[Any]) -> tuple[float, int | None]:
    """An epoch's length in batches, and the global batch size if the epoch could be dealt out again."""
    try:
        length: float = len(loader)
    except TypeError:  # a sampler with no length
        length = math.inf
    return length, _global_batch(loader) if can_deal(loader) else None


def progress(measured: tuple[float, int | None], taken: int, deal: Deal | None) -> tuple[int | None, bool, bool]:
    """The samples seen by all ranks, if known; whether the epoch was dealt again; and whether it has no batch left."""
    if deal is not None:
        return deal.seen + sum(deal.sizes[: taken - deal.first]), True, taken - deal.first >= len(deal.sizes)
    return measured[1] and taken * measured[1], False, taken >= measured[0]


def announcement(name: str, loader: DataLoader[Any], saved: tuple[int | None, bool, bool]) -> str:
    left = "" if saved[2] else f", and the rest of the epoch is dealt out again from sample {saved[0]}"
    size = f" is now {_global_batch(loader)}" if can_deal(loader) else " follows the number of ranks"
    return f"the global batch size of `{name}`{size}{left}"
