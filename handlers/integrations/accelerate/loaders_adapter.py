"""Every private name of Accelerate's prepared loaders.

Such a loader iterates a plain one, its *base*. A shard does so on every rank. A dispatcher does so on rank 0, which
sends the others their parts. Both load one batch ahead, to know which is the last.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, SequentialSampler

from ...data.redeal import Sharing
from .accelerate_adapter import is_a

_OF_BOTH = ("base_dataloader", "iteration", "skip_batches", "set_epoch", "begin", "end", "end_of_dataloader")
_OF_SHARDS, _OF_DISPATCHERS = ("rng_types", "synchronized_generator"), ("state", "split_batches")


def _module() -> Any:
    return sys.modules["accelerate.data_loader"]


def dispatches(loader: Any) -> bool:
    return is_a(loader, "DataLoaderDispatcher")


def lacks(loader: Any) -> str | None:
    """A name that we need, and that this version does not have."""
    names = (*_OF_BOTH, *(_OF_DISPATCHERS if dispatches(loader) else _OF_SHARDS))
    missing = [f"{type(loader).__name__}.{name}" for name in names if not hasattr(loader, name)]
    return next(iter(missing), None if hasattr(_module(), "synchronize_rng_states") else "synchronize_rng_states")


def skips_batches(loader: Any) -> bool:
    """Whether `skip_first_batches` has made it."""
    samplers = (getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None))
    return bool(getattr(loader, "skip_batches", 0)) or any(is_a(found, "SkipBatchSampler") for found in samplers)


def base_of(loader: Any) -> Any:
    return loader.base_dataloader


def stride(loader: Any) -> int:
    """How many batches of its base this rank loads for each that it gives."""
    if not dispatches(loader):
        return 1
    if loader.state.process_index != 0:
        return 0
    return 1 if loader.split_batches or getattr(loader, "submesh_tp", None) else int(loader.state.num_processes)


def next_epoch(loader: Any) -> int:
    """The epoch that the loader gives its sampler as an iteration begins."""
    return int(loader.iteration)


def set_next_epoch(loader: Any, epoch: int) -> None:
    loader.iteration = epoch


def synchronise(loader: Any) -> None:
    """Give every rank the generators of rank 0, as an iteration does first. It is a collective."""
    if not dispatches(loader) and loader.rng_types is not None:
        _module().synchronize_rng_states(loader.rng_types, loader.synchronized_generator)


class _FedBase:
    """Stands in for the base while the loader makes its iterator."""

    def __init__(self, base: Any, batches: Iterator[Any]) -> None:
        self._base, self._batches = base, batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches

    def __len__(self) -> int:
        return len(self._base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)


def start(loader: Any, batches: Iterator[Any]) -> tuple[Any, Iterator[Any]]:
    """The first batch and the iterator of the loader's own iteration, over `batches` in place of its base's.

    The caller has synchronised the generators and set the epoch, or is resuming an iteration that had.
    """
    own = vars(loader)
    lent = {"base_dataloader": _FedBase(base_of(loader), batches), "rng_types": None, "set_epoch": lambda epoch: None}
    before = {name: own[name] for name in lent if name in own}
    own.update(lent)
    try:
        iterator = iter(loader)
        return next(iterator), iterator
    finally:
        for name in lent:
            del own[name]
        own.update(before)


def finish(loader: Any) -> None:
    """Leave the loader as an iteration does that has given its last batch, and is asked for another."""
    loader.begin()
    loader.end_of_dataloader = True
    loader.iteration += 1
    loader.end()


def is_primed(base: Any) -> bool:
    """Whether torchdata holds an iterator for the next iteration, as it does once `prepare` has asked for its state."""
    return bool(vars(base).get("_initial_iter_for_state_dict"))


def drop_primed(base: Any) -> None:
    if is_primed(base):
        base._iterator, base._initial_iter_for_state_dict = None, False


def _whole_batches(base: Any) -> Any:
    """The batch sampler from which all ranks take their shares. With one rank, Accelerate leaves it as it is."""
    found = base.batch_sampler
    found = found.batch_sampler if is_a(found, "BatchSamplerShard") else found
    return found if type(found) is BatchSampler else None


def order_generator(base: Any) -> torch.Generator | None:
    """The generator whose state at an epoch's start decides the order, unless the epoch's number does."""
    sampler = getattr(_whole_batches(base), "sampler", None)
    found = getattr(sampler, "generator", None)
    return found if isinstance(found, torch.Generator) and not is_a(sampler, "SeedableRandomSampler") else None


def sharing_of(base: Any) -> Sharing | None:
    """None unless any rank can draw the order of all: from the epoch's number, or from `order_generator`."""
    if (whole := _whole_batches(base)) is None:
        return None
    sampler, shard = whole.sampler, base.batch_sampler
    by_epoch = type(sampler) is SequentialSampler or is_a(sampler, "SeedableRandomSampler")
    if not (by_epoch or order_generator(base) is not None) or not hasattr(sampler, "__len__"):
        return None
    ranks, rank = getattr(shard, "num_processes", 1), getattr(shard, "process_index", 0)
    size = whole.batch_size * (1 if getattr(shard, "split_batches", False) else ranks)
    return Sharing(ranks, rank, size, len(sampler), whole.drop_last, lambda: list(sampler))
