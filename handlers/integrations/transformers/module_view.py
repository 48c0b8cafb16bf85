"""Tells which attributes of a module have changed. It goes by identity: a tensor there may have lost its memory."""

from __future__ import annotations

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from ...slots.base import same_objects
from ...torch_adapter import module_tables, version_of

_OF_EVERY_MODULE = vars(torch.nn.Module())
TABLES = {name for name, value in _OF_EVERY_MODULE.items() if isinstance(value, dict)}  # of hooks and of children
_CONTAINERS = {dict, OrderedDict, defaultdict, list, set}


def members(container: Any) -> Iterable[Any]:
    """For a dictionary, a live view of its values."""
    return dict.values(container) if isinstance(container, dict) else container


class ModuleView:
    """It looks one level into containers. Parameters and buffers are left out, since the module's slot has them."""

    def __init__(self, module: torch.nn.Module) -> None:
        own, protected = vars(module), set(map(id, module_tables(module)[:2]))
        watched = {
            n: v for n, v in own.items() if (n in TABLES or n not in _OF_EVERY_MODULE) and id(v) not in protected
        }
        self._own, self._then = own, dict(own)
        self._copies = {name: value.copy() for name, value in watched.items() if type(value) in _CONTAINERS}
        self._live = [members(own), *(members(own[name]) for name in self._copies)]
        self._seen = list(itertools.chain.from_iterable(self._live))
        self._tensors = {n: v for n, v in watched.items() if isinstance(v, torch.Tensor) and not v.is_inference()}
        self._versions = list(map(version_of, self._tensors.values()))

    def is_stale(self) -> bool:
        if self._tensors and list(map(version_of, self._tensors.values())) != self._versions:
            return True
        return not same_objects(list(itertools.chain.from_iterable(self._live)), self._seen)

    def changes(self) -> dict[str, tuple[Any, bool]]:
        """For each name, its earlier value or else `...`, and whether it has been given another object."""
        now, then = self._own, self._then
        versions = zip(self._tensors.items(), self._versions, strict=True)
        found: dict[str, tuple[Any, bool]] = {
            name: (..., False) for (name, tensor), version in versions if version_of(tensor) != version
        }
        for name, copy in self._copies.items():
            if not same_objects(list(members(then[name])), list(members(copy))):
                found[name] = copy, False
        for name in (now.keys() | then.keys()) - _OF_EVERY_MODULE.keys():
            if now.get(name, ...) is not then.get(name, ...):
                found[name] = then.get(name, ...), True
        return found
