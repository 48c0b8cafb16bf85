"""The plain attributes of a module that lies within protected data. Its `state_dict` leaves them out."""

from __future__ import annotations

from collections import Counter, OrderedDict, deque
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

from .base import is_script_code
from .filling import ATOMS

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_DEEPEST = 4


def _is_plain(value: Any, depth: int = 0) -> bool:
    if type(value) in (dict, OrderedDict, Counter):
        value = [*value, *value.values()]
    if type(value) in (list, tuple, set, deque):
        return depth < _DEEPEST and all(_is_plain(item, depth + 1) for item in value)
    return type(value) in ATOMS or isinstance(value, torch.Tensor) or type(value).__module__ == "numpy"


class ModuleAttributes(MutableMapping[str, Any]):
    """A view of the counters, sums and the like of a module and its children. A metric has all its state there."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.owners = {path: child for path, child in module.named_modules() if is_script_code(type(child))}

    def __iter__(self) -> Iterator[str]:
        for path, owner in self.owners.items():
            own = vars(owner).items()
            yield from [f"{path}:{name}" for name, value in own if name not in _OF_EVERY_MODULE and _is_plain(value)]

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, key: str) -> Any:
        path, _, name = key.rpartition(":")
        return vars(self.owners[path])[name]

    def __setitem__(self, key: str, value: Any) -> None:
        path, _, name = key.rpartition(":")
        if path in self.owners:
            vars(self.owners[path])[name] = value

    def __delitem__(self, key: str) -> None:
        """The attribute stays: a checkpoint also lacks one that held something other than plain data."""
