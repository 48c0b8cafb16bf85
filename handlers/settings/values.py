"""Settings as plain values, each under its path in an object's state."""

from __future__ import annotations

import math
import os
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import is_dataclass
from numbers import Real
from types import SimpleNamespace
from typing import Any

import torch
import xxhash

from safelaunch.errors import UsageError

from ..slots.filling import children
from ..torch_adapter import is_dtensor

Place = tuple[str | int, ...]
Values = dict[Place, Any]

ABSENT: Any = ...  # no plain value, and it pickles as itself
_MOST_ITEMS, _MOST_CHARACTERS, _DEEPEST = 256, 1024, 6


def plain(value: Any, depth: int = 2) -> Any:
    """`value` in built-in types, or ABSENT if it is no number, text or short sequence of these."""
    if isinstance(value, torch.Tensor) or type(value).__module__ == "numpy":
        try:
            return plain(value.item()) if math.prod(value.shape) == 1 and not is_dtensor(value) else ABSENT
        except (AttributeError, RuntimeError, TypeError):  # a type or a function of NumPy's, or a tensor with no data
            return ABSENT
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, Counter):  # the milestones of a scheduler
        value = sorted(value.elements()) if _counts_steps(value) else ABSENT
    if isinstance(value, list | tuple):
        items = tuple(plain(item, depth - 1) for item in value) if depth and len(value) <= _MOST_ITEMS else (ABSENT,)
        return ABSENT if ABSENT in items else items
    if type(value) is str:
        return value if len(value) <= _MOST_CHARACTERS else ABSENT
    return value if value is None or type(value) in (bool, int, float) else ABSENT


def _counts_steps(counter: Counter[Any]) -> bool:
    return (
        all(type(n) is int for n in counter.values())
        and counter.total() <= _MOST_ITEMS
        and all(isinstance(key, Real) for key in counter)
    )


def is_record(value: object) -> bool:
    """Whether it holds values by name, as a configuration does."""
    named = isinstance(value, Mapping | Namespace | SimpleNamespace) and not isinstance(value, Counter)
    return named or (is_dataclass(value) and not isinstance(value, type))


def leaves(tree: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """All that records, and lists of records, hold. A table of many entries is data, and is one leaf."""
    nested = is_record(tree) or (isinstance(tree, list | tuple) and any(map(is_record, tree[:_MOST_ITEMS])))
    if not nested or len(place) > _DEEPEST or (hasattr(type(tree), "__len__") and len(tree) > _MOST_ITEMS):
        yield place, tree
        return
    for key, child in children(tree).items():
        if type(key) in (str, int):
            yield from leaves(child, (*place, key))


def look_up(tree: Any, place: Place) -> Any:
    for key in place:
        if (tree := children(tree).get(key, ABSENT)) is ABSENT:
            break
    return tree


def assign(tree: Any, place: Place, value: Any) -> None:
    parent, key = look_up(tree, place[:-1]), place[-1]
    if isinstance(present := look_up(parent, (key,)), list) and isinstance(value, list):
        present[:] = value  # the script may have another name for it
    elif isinstance(parent, MutableMapping | list):
        parent[key] = value  # type: ignore[index]
    else:
        object.__setattr__(parent, str(key), value)


def same(first: Any, second: Any) -> bool:
    """Whether two plain values are equal, but for the last bits in which two machines' cosines may differ."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-12) or (math.isnan(first) and math.isnan(second))
    return bool(first == second)


def digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode(errors="backslashreplace"))


def label(owner: str, place: Place) -> str:
    return ".".join((owner, *map(str, place)))


def show(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(show, value))}]"
    return "absent" if value is ABSENT else repr(float(f"{value:.12g}") if isinstance(value, float) else value)


def refusal(owner: str, why: str) -> UsageError:
    return UsageError(
        f"--take-new-settings cannot be applied to `{owner}`: {why}. Nothing has been changed. "
        "Put that setting back, or launch without the flag."
    )
