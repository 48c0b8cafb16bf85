"""The plain attributes that training has changed, as a callback does that sets `args.max_grad_norm` or a dropout."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable
from enum import Enum
from typing import Any

import torch

from safelaunch.checkpoint import plain_key

from ...slots.filling import ATOMS, fill_if_alike

_DEEPEST = 4


class ChangedAttributes:
    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self._owner = owner
        built = {name: value for name in names if _plain(value := vars(owner).get(name, ...)) is not ...}
        self.as_built = copy.deepcopy(built)

    def capture(self) -> dict[str, Any]:
        present = vars(self._owner)
        changed = (name for name, built in self.as_built.items() if _differs(present.get(name, built), built))
        return {name: value for name in changed if (value := _plain(present[name])) is not ...}

    def apply(self, changes: dict[str, Any]) -> None:
        present = vars(self._owner)
        for name, built in self.as_built.items():
            value = changes.get(name, built)
            if isinstance(built, Enum) and value in [member.value for member in type(built)]:
                value = type(built)(value)
            if _differs(present.get(name, ...), value):
                present[name] = fill_if_alike(present.get(name), copy.deepcopy(value))


class ChangedModules:
    """The public numbers, flags and strings of a model's modules.

    A module that has also made something that is not plain has probably filled a cache, which a resume lacks. Its flags
    and lengths must then stay as they were built, and only its floats are taken for settings.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._modules = {plain_key(path): (vars(module), dict(vars(module))) for path, module in model.named_modules()}
        self._places = [
            (path, name)
            for path, (_, built) in self._modules.items()
            for name, value in built.items()
            if type(value) in ATOMS and name != "training" and not name.startswith("_")
        ]
        self._owners = [self._modules[path][0] for path, _ in self._places]
        self._names = [name for _, name in self._places]
        self._as_built = self._values()

    def _values(self) -> list[Any]:
        return list(map(dict.get, self._owners, self._names))

    def capture(self) -> dict[str, Any]:
        values = self._values()
        if all(map(operator.is_, values, self._as_built)):
            return {}
        return {
            f"{path}:{name}": value
            for (path, name), value, built in zip(self._places, values, self._as_built, strict=True)
            if value is not built and type(value) in ATOMS and _differs(value, built)
            if float in (type(value), type(built)) or not self._has_cache(path)
        }

    def _has_cache(self, path: str) -> bool:
        present, built = self._modules[path]
        return any(value is not built.get(name) and _plain(value) is ... for name, value in present.items())

    def apply(self, changes: dict[str, Any]) -> None:
        for key in self.capture().keys() | changes.keys():
            path, _, name = key.rpartition(":")
            present, built = self._modules.get(path, ({}, {}))
            if name in built:
                present[name] = changes.get(key, built[name])


def _differs(value: Any, built: Any) -> bool:
    try:
        return value is not built and (type(value) is not type(built) or bool(value != built))
    except (ValueError, RuntimeError):  # a list has got an array or a tensor
        return True


def _plain(value: Any, depth: int = 0) -> Any:
    """`...` for a value that is not plain."""
    if type(value) in (list, tuple, dict):
        items = [*value, *value.values()] if type(value) is dict else value
        return value if depth < _DEEPEST and all(_plain(item, depth + 1) is not ... for item in items) else ...
    value = value.value if isinstance(value, Enum) and not depth else value
    return value if type(value) in ATOMS else ...
