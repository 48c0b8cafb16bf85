"""The parts that `ResumableLoader` puts into its copy of the user's loader."""

from __future__ import annotations

import array
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
import xxhash

from safelaunch.seeds import derive_seed

from . import generators


class RandomState:
    """What a sampler may draw from: the host's global generators, and the loader's own."""

    def __init__(self, sources: list[torch.Generator]) -> None:
        self._sources = sources

    def of_sources(self) -> list[bytes]:
        return [generators.generator_state(source) for source in self._sources]

    def set_sources(self, states: list[bytes]) -> None:
        for source, state in zip(self._sources, states, strict=False):
            generators.set_generator_state(source, state)

    def get(self) -> Any:
        return generators.host_state(), self.of_sources()

    def set(self, state: Any) -> None:
        generators.set_state(state[0])
        self.set_sources(state[1])


class Cursor:
    """One epoch's batches of indices. A resumed epoch is drawn again from the same random state, and its head dropped.

    Like torch's samplers, it draws nothing until the first batch is asked for.
    """

    def __init__(self, sampler: Any, random: RandomState, seed: int | None) -> None:
        self.start: Any = None  # the random state that the sampler began with
        self.skip = 0
        self.order = 0  # a digest of the indices drawn so far
        self.orders: deque[int] = deque()  # its value after each batch that the script has not taken yet
        self.order_at_skip = 0
        self._sampler, self._random, self._seed = sampler, random, seed
        self._indices: Iterator[Any] | None = None
        self._drawn = 0

    def begin(self) -> Iterator[Any]:
        if self._indices is None:
            if self.start is None:
                self.start = self._random.get()
            else:
                self._random.set(self.start)
            self._indices = iter(self._sampler)
            for _, indices in zip(range(self.skip), self._indices, strict=False):
                self._count(indices)
            self.order_at_skip = self.order
        return self._indices

    def __iter__(self) -> Cursor:
        return self

    def __next__(self) -> Any:
        indices = next(self.begin())
        self._count(indices)
        self.orders.append(self.order)
        return indices if self._seed is None else _Seeded(derive_seed(self._seed, self._drawn), indices)

    def _count(self, indices: Any) -> None:
        self._drawn += 1
        try:
            data = array.array("q", [indices] if isinstance(indices, int) else indices).tobytes()
        except (TypeError, OverflowError):  # keys of another kind: only their number is checked
            data = b""
        self.order = xxhash.xxh3_64_intdigest(data, self.order)


class Feed:
    """The sampler of the inner loader, which persistent workers keep from epoch to epoch."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.cursor: Cursor | None = None

    def __iter__(self) -> Cursor:
        assert self.cursor is not None
        return self.cursor

    def __len__(self) -> int:
        return len(self._sampler)


class _Seeded:
    """Indices that seed the loader worker as it unpickles them, just before it loads them.

    So the dataset needs no wrapper, and `get_worker_info().dataset` stays the user's own.
    """

    def __init__(self, seed: int, indices: Any) -> None:
        self._arguments = seed, indices

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, self._arguments


def _seed_worker(seed: int, indices: Any) -> Any:
    torch.default_generator.manual_seed(seed)
    random.seed(derive_seed(seed, "python"))
    if (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.seed(divmod(derive_seed(seed, "numpy"), 1 << 32))
    return indices


class RandomnessWatch:
    """Runs in each loader worker, and tags a batch with whether the worker has drawn random numbers."""

    def __init__(self, collate: Callable[[Any], Any], initialize: Callable[[int], None] | None) -> None:
        self._collate, self._initialize = collate, initialize
        self._start: generators.State | None = None

    def initialize(self, worker: int) -> None:
        if self._initialize is not None:
            self._initialize(worker)
        self._start = generators.host_state()

    def __call__(self, samples: Any) -> tuple[bool, Any]:
        batch = self._collate(samples)
        if self._start is not None and generators.host_state() != self._start:
            self._start = None
        return self._start is None, batch


class EpochSetter:
    """Stands in for a sampler's `set_epoch`, to learn whether the script calls it."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.by_script: int | None = None

    def __call__(self, epoch: int) -> Any:
        self.by_script = epoch
        return self.set(epoch)

    def set(self, epoch: int) -> Any:
        return type(self._sampler).set_epoch(self._sampler, epoch)
