"""Finds the objects that protected data began with, has let go of, and that the script still uses.

With `state = {"stage": STAGES[0]}`, and later `state["stage"] = STAGES[1]`, a restore must not fill `STAGES[0]`. With
`mean = mean * 0.9` and `state["mean"] = mean` it must fill the first `mean`, which nothing else refers to by then.
"""

from __future__ import annotations

import itertools
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from ..state.large import is_raw
from ..torch_adapter import is_dtensor
from .filling import ATOMS, children

_MOST = 256  # objects that each commit looks at
_WIDEST = 1024  # items of one container that are searched


def _at(parent: Any, key: Any) -> Any:
    if isinstance(parent, Mapping):
        return parent.get(key)
    if isinstance(parent, list | tuple | deque):
        return parent[key] if key < len(parent) else None
    return getattr(parent, key, None) if isinstance(key, str) else None


def _is_slice(value: Any) -> bool:
    """Whether it lies in the memory of something else, as a batch may in its dataset's."""
    if isinstance(value, torch.Tensor):
        return is_raw(value) and not is_dtensor(value) and value.untyped_storage().nbytes() > value.nbytes
    return type(value).__name__ == "ndarray" and getattr(value.base, "nbytes", 0) > value.nbytes


class Originals:
    def __init__(self, data: object, has_slot: Callable[[object], object]) -> None:
        self._data, self._has_slot = data, has_slot
        found = list(itertools.islice(self._walk(), _MOST))
        self._objects = {path: value for path, _, _, value in found}
        self._homes = [(parent, key, value) for _, parent, key, value in found]
        self._outside: list[str] = []

    def _walk(self) -> Iterator[tuple[str, Any, Any, Any]]:
        seen, queue = {id(self._data)}, deque([("", self._data)])
        while queue:
            path, parent = queue.popleft()
            items = enumerate(parent) if isinstance(parent, list | tuple | deque) else children(parent).items()
            for key, value in itertools.islice(items, _WIDEST):
                if type(value) in ATOMS or id(value) in seen or type(key) not in ATOMS or self._has_slot(value):
                    continue
                if _at(parent, key) is value:  # or else `__getstate__` has made it up
                    seen.add(id(value))
                    queue.append((f"{path}.{key}", value))
                    yield f"{path}.{key}", parent, key, value

    def spared(self) -> list[str]:
        """The first places of the objects that a restore from this commit must leave alone."""
        if not all(_at(parent, key) is value for parent, key, value in self._homes):
            self._look_again()
        for path in list(self._outside):  # outer ones first, since dropping one lets go of what it holds
            # Two references: this table's, and the argument.
            if sys.getrefcount(self._objects[path]) <= 2 and not _is_slice(self._objects[path]):
                self._outside.remove(path)
                del self._objects[path]
        return self._outside

    def _look_again(self) -> None:
        wanted = set(map(id, self._objects.values()))
        self._homes = [found[1:] for found in itertools.islice(self._walk(), 4 * _MOST) if id(found[3]) in wanted]
        inside = {id(value) for _, _, value in self._homes}
        self._outside = [path for path, value in self._objects.items() if id(value) not in inside]

    def ids(self, paths: Collection[str]) -> set[int]:
        return {id(self._objects[path]) for path in paths if path in self._objects}
