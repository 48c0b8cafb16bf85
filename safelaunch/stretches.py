"""Parameters that a checkpoint has only as stretches of flat tensors, as when a framework partitions a module."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .reader import Reader


class Stretches(NamedTuple):
    """A parameter's elements lie in the tensor `key`: `length` from `start`, and as many after each `stride`.

    The last stretch may end in padding. Checkpoints store the fields, so they are part of the format.
    """

    key: str
    shape: tuple[int, ...]
    start: int
    length: int
    stride: int = 0

    def parts(self, reader: Reader, nbytes: int) -> Iterator[torch.Tensor]:
        """Joined, they are the flattened parameter."""
        start, left = self.start, math.prod(self.shape)
        if len(reader.require(self.key).shape) != 1:  # a copy of this parameter alone
            yield from (slab.flatten() for slab in reader.slabs(self.key, nbytes))
            return
        while left:
            length = min(left, self.length)
            yield from reader.slabs(self.key, nbytes, range(start, start + length))
            start, left = start + self.stride, left - length

    def read(self, reader: Reader) -> torch.Tensor:
        parts = list(self.parts(reader, 1 << 62))
        return torch.cat(parts).view(self.shape) if parts else torch.empty(self.shape)


def stretches_of(captured: Any) -> dict[str, Stretches]:
    """From the small state of a module's slot, by the keys of its state dict. Empty for an ordinary module."""
    found = json.loads(captured[5]) if len(captured) > 5 else {}
    return {name: Stretches(key, tuple(shape), *numbers) for name, (key, shape, *numbers) in found.items()}
