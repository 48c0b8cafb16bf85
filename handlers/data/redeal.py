"""Deals the rest of an epoch out again when the number of ranks has changed.

A `DistributedSampler` gives rank r every W-th sample of one order, from the r-th on. So after the same number of
batches on each rank, the samples seen are a head of that order, and one number says what is left.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler


@dataclass(frozen=True)
class Sharing:
    """How the ranks share a loader's one order."""

    ranks: int
    rank: int
    global_batch: int
    samples: int
    drop_last: bool
    order: Callable[[], list[int]]  # draws the whole epoch's


def sharing_of(loader: Any) -> Sharing | None:
    """None unless the loader has a `DistributedSampler` and a batch size."""
    sampler = loader.sampler
    if type(loader.batch_sampler) is not BatchSampler or type(sampler).__iter__ is not DistributedSampler.__iter__:
        return None

    def order() -> list[int]:
        whole = copy.copy(sampler)
        whole.num_replicas, whole.rank = 1, 0
        whole.num_samples = whole.total_size = len(sampler.dataset)
        return list(whole)

    ranks = sampler.num_replicas
    return Sharing(ranks, sampler.rank, int(loader.batch_size * ranks), len(sampler.dataset), loader.drop_last, order)


@dataclass(frozen=True)
class Deal:
    seen: int  # samples of the epoch that were used before this deal
    sizes: tuple[int, ...]  # of each remaining batch, over all ranks
    first: int  # the index of the first of them, such that the last is the epoch's usual last

    @classmethod
    def of(cls, sharing: Sharing | None, seen: int | None, length: int) -> Deal:
        """`seen` is None if the epoch has no sample left. `length` is a whole epoch's, in batches."""
        if seen is None or sharing is None:
            return cls(0, (), length)
        ranks = sharing.ranks
        full, rest = divmod(max(0, sharing.samples - seen), sharing.global_batch)
        sizes = [sharing.global_batch] * full + ([rest] if rest and not sharing.drop_last else [])
        # Every rank needs a batch in every step, so a last one that is too small borrows from the one before.
        if len(sizes) > 1 and sizes[-1] < ranks and sum(sizes[-2:]) >= 2 * ranks:
            sizes[-2:] = [sum(sizes[-2:]) - ranks, ranks]
        return cls(seen, tuple(sizes), length - len(sizes))

    def batches(self, sharing: Sharing | None) -> list[list[int]]:
        return list(self._deal(sharing)) if self.sizes and sharing is not None else []

    def _deal(self, sharing: Sharing) -> Iterator[list[int]]:
        order, position, ranks = sharing.order(), self.seen, sharing.ranks
        for size in self.sizes:
            batch = order[position : position + size]
            position += size
            # With fewer samples than ranks some must be seen twice, as in any epoch that the sampler pads.
            yield (batch * math.ceil(ranks / size))[: max(size, ranks)][sharing.rank :: ranks]


def measure(loader: DataLoader[Any], sharing: Sharing | None) -> tuple[float, int | None]:
    """An epoch's length in batches, and the global batch size if the epoch could be dealt out again."""
    try:
        length: float = len(loader)
    except TypeError:  # a sampler with no length
        length = math.inf
    return length, None if sharing is None else sharing.global_batch


def progress(measured: tuple[float, int | None], taken: int, deal: Deal | None) -> tuple[int | None, bool, bool]:
    """The samples seen by all ranks, if known; whether the epoch was dealt again; and whether it has no batch left."""
    if deal is not None:
        return deal.seen + sum(deal.sizes[: taken - deal.first]), True, taken - deal.first >= len(deal.sizes)
    return measured[1] and taken * measured[1], False, taken >= measured[0]


def announcement(name: str, sharing: Sharing | None, saved: tuple[int | None, bool, bool]) -> str:
    left = "" if saved[2] else f", and the rest of the epoch is dealt out again from sample {saved[0]}"
    size = " follows the number of ranks" if sharing is None else f" is now {sharing.global_batch}"
    return f"the global batch size of `{name}`{size}{left}"
