"""A saved module's state dict, with each tensor read only when it is wanted, and then a part at a time."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .checkpoint import plain_key, rank_key
from .reader import Reader
from .saved import Saved, flat_parts
from .stretches import stretches_of
from .tensors import dtype_named

MODULE_KINDS = ("module", "flat module")
PART_BYTES = 1 << 24


class LazyTensor(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    parts: Callable[[], Iterator[torch.Tensor]]  # flattened and joined, they are the flattened tensor


class ModelSource(NamedTuple):
    """A model that can be exported by itself."""

    name: str  # of its slot
    as_named: bool = False  # as in `Saved.host_state`
    prefix: str = ""  # that its keys have in the slot's state dict

    def state(self, saved: Saved) -> dict[str, Any]:
        return self._inner(saved.host_state(self.name, self.as_named))

    def lazy_state(self, saved: Saved) -> dict[str, Any]:
        """The same, with a `LazyTensor` for each tensor that is stored as one."""
        name, state = self.name, saved.shared[self.name]
        if saved.kinds[name] == "flat module":
            return self._inner(_unflattened(saved, name, json.loads(flat_parts(state)[0])))
        extras, keys = saved.extras(name), {key: plain_key(key) for key in json.loads(state[0])}
        for plain, found in stretches_of(state).items():
            dtype = dtype_named(saved.reader.require(found.key).dtype)
            extras[plain] = LazyTensor(dtype, found.shape, functools.partial(found.parts, saved.reader, PART_BYTES))
        return self._inner(
            {
                key if self.as_named else plain: extras[plain] if plain in extras else _lazy(saved, f"{name}.{plain}")
                for key, plain in keys.items()
            }
        )

    def _inner(self, state: dict[str, Any]) -> dict[str, Any]:
        return {key.removeprefix(self.prefix): value for key, value in state.items() if key.startswith(self.prefix)}


def _lazy(saved: Saved, key: str) -> LazyTensor | torch.Tensor:
    if key in saved.buffers:
        return saved.buffers[key]
    entry = saved.reader.require(key)
    parts = functools.partial(saved.reader.slabs, key, PART_BYTES)
    return LazyTensor(dtype_named(entry.dtype), tuple(entry.shape), parts)


def _unflattened(saved: Saved, name: str, layout: dict[str, Any]) -> dict[str, Any]:
    reader, state = saved.reader, dict[str, Any]()
    for number, flat in enumerate(layout["flat"]):
        key, position = f"{name}.flat.{number}", 0
        keys = [own if reader.catalog.entry(own := rank_key(rank, key)) else key for rank in flat["ranks"]]
        dtype = dtype_named(reader.require(keys[0]).dtype)
        for part, shape in flat["parts"]:
            start, position = position, position + math.prod(shape)
            if part is not None:  # else padding
                state[part] = LazyTensor(
                    dtype, tuple(shape), functools.partial(_stretch, reader, keys, start, position)
                )
        state.update((alias, state[original]) for alias, original in flat["tied"])
    return state | {key: _lazy(saved, f"{name}.{key}") for key in layout["others"]}


def _stretch(reader: Reader, keys: Sequence[str], start: int, end: int) -> Iterator[torch.Tensor]:
    """These elements of the flat tensors with these keys, taken end to end."""
    for key in keys:
        (length,) = reader.require(key).shape
        yield from reader.slabs(key, PART_BYTES, range(max(start, 0), min(end, length)))
        start, end = start - length, end - length
