"""The parts that `ResumableLoader` gives to torch's iterator over the user's loader."""

from __future__ import annotations

import array
import itertools
import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import xxhash

from safelaunch.seeds import derive_seed

from .loader_state import RandomState, generators_of, parts_of


class IndexCursor:
    """One epoch's batches of indices. A resumed epoch is drawn again from the same random state, and its head dropped.

    It calls the sampler exactly when torch would, so the sampler draws the numbers that it does without us.
    """

    def __init__(self, sampler: Any, random: RandomState, seed: int | None) -> None:
        self.start: Any = None  # the random state that the first batch was drawn with
        self._skip = 0
        self.order = 0  # a digest of the indices drawn so far
        self.orders: deque[int] = deque()  # its value after each batch that the script has not taken yet
        self.order_at_skip = 0
        self._sampler, self._random, self._seed = sampler, random, seed
        self._indices: Iterator[Any] | None = None
        self._begun = False
        self._drawn = 0

    def replay(self, start: Any, skip: int) -> None:
        """Draw the epoch from the random state `start`, and drop its first `skip` batches."""
        self.start, self._skip = start, skip

    def drop_loaded(self, batches: int) -> None:
        """The epoch's first batches have been loaded again, and thrown away."""
        for _ in range(min(batches, len(self.orders))):
            self.order_at_skip = self.orders.popleft()

    def rewind(self) -> IndexCursor:
        """Start from the first index. torch asks for an iterator twice as it starts workers, and drops the first."""
        self._indices, self._begun, self._drawn, self.order = iter(self._sampler), False, 0, 0
        self.orders.clear()
        return self

    def begin(self) -> None:
        if not self._begun and self._indices is not None:
            self._begun = True
            if self.start is None:
                self.start = self._random.get()
            else:
                self._random.set(self.start)
            for indices in itertools.islice(self._indices, self._skip):
                self._count(indices)
            self.order_at_skip = self.order

    def drop_one(self) -> bool:
        """Draw the next batch's indices, and hand them to no one. False at the epoch's end."""
        self.begin()
        for indices in itertools.islice(self._indices or (), 1):
            self._count(indices)
            return True
        return False

    def __iter__(self) -> IndexCursor:
        return self

    def __next__(self) -> Any:
        self.begin()
        assert self._indices is not None
        indices = next(self._indices)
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


class StatefulCursor(IndexCursor):
    """Lets the script go on saving the state of torchdata's loader."""

    def state_dict(self) -> Any:
        indices: Any = self._indices
        return indices.state_dict() if hasattr(indices, "state_dict") else None

    def load_state_dict(self, state: Any) -> None:
        raise NotImplementedError("torchdata makes a new iterator to load a state")


class Feed:
    """The sampler that torch's iterator gets. Persistent workers keep it from epoch to epoch."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self._cursor: IndexCursor | None = None  # None if the script iterates the loader itself

    @contextmanager
    def serving(self, cursor: IndexCursor) -> Iterator[None]:
        """An iterator that torch makes inside gets its indices from `cursor`."""
        self._cursor = cursor
        try:
            yield
        finally:
            self._cursor = None

    def attributes(self, loader: Any) -> dict[str, Any]:
        return {"sampler" if loader.batch_sampler is None else "batch_sampler": self}

    def __iter__(self) -> Iterator[Any]:
        return iter(self._sampler) if self._cursor is None else self._cursor.rewind()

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
    """Runs in each loader worker, and sets the shared flag `drew` once the worker has drawn random numbers."""

    def __init__(self, loader: Any, drew: Any, dataset_too: bool) -> None:
        self._collate, self._initialize = loader.collate_fn, loader.worker_init_fn
        self._drew, self._dataset_too = drew, dataset_too
        self._random = RandomState([])
        self._start: Any = None

    @property
    def has_drawn(self) -> bool:
        return bool(self._drew.value)

    def initialize(self, worker: int) -> None:
        if self._initialize is not None:
            self._initialize(worker)
        if self._dataset_too and (info := torch.utils.data.get_worker_info()) is not None:
            self._random = RandomState(generators_of(parts_of(info.dataset)))
        self._start = self._random.get()

    def __call__(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if self._start is not None and self._random.get() != self._start:
            self._drew.value, self._start = 1, None
        return batch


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
