"""Finds what imports change in other modules: in their namespaces, their classes, and the tables that those hold."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from .likeness import PLAIN, namespace_of

Path = tuple[str, ...]  # a module's name, and the keys that lead from it to a table
ABSENT = object()
_LEAVES = PLAIN | {FunctionType, BuiltinFunctionType, ModuleType, tuple, frozenset, property}
_DEPTH = 4
_IMMUTABLE_TYPE = 1 << 8
_SKIPPED = frozenset(
    {"__builtins__", "__spec__", "__loader__", "__warningregistry__", "__annotations__", "__dataclass_fields__"}
)


@dataclass(frozen=True)
class Edit:
    path: Path
    key: object  # in a list or a set, the item
    old: object
    new: object


class LiveTable:
    """A live namespace or table, and what it held when it was last looked at."""

    def __init__(self, path: Path, live: Any) -> None:
        self.path, self._live = path, live
        self._keys, self._values = self._read()

    def _read(self) -> tuple[list[object], list[object]]:
        live = self._live
        for kind in (list, set):
            if issubclass(type(live), kind):
                return (items := list(kind.__iter__(live))), items
        mapping: Any = dict if issubclass(type(live), dict) else type(live)
        return list(mapping.keys(live)), list(mapping.values(live))

    def entries(self) -> Iterator[tuple[object, object]]:
        return zip(self._keys, self._values, strict=True)

    def edits(self) -> list[Edit]:
        """Those since the last look."""
        keys, values = self._read()
        if len(values) == len(self._values) and all(map(operator.is_, values, self._values)):
            return []
        before = {_identity(key): (key, value) for key, value in self.entries()}
        self._keys, self._values = keys, values
        edits = []
        for key, value in self.entries():
            if (old := before.pop(_identity(key), (key, ABSENT))[1]) is not value and _identity(old) != _identity(
                value
            ):
                edits.append(Edit(self.path, key, old, value))
        return edits + [Edit(self.path, key, old, ABSENT) for key, old in before.values()]


def _identity(value: object) -> object:
    return (type(value), value) if type(value) in PLAIN else id(value)


class Tables:
    def __init__(self) -> None:
        self.all: list[LiveTable] = []
        self._seen: dict[int, object] = {id(sys.modules): sys.modules}

    def add(self, names: Iterable[str]) -> list[LiveTable]:
        """Take in what these modules hold and no earlier one did. Each table is known by its shortest path."""
        first = len(self.all)
        level: list[tuple[Path, Any]] = [((name,), namespace_of(sys.modules.get(name))) for name in names]
        for _ in range(_DEPTH):
            found, level = level, []
            for path, value in found:
                for live in self._found_in(path, value):
                    self.all.append(table := LiveTable(path, live))
                    level += [
                        ((*path, key if type(key) is str else "*"), item)
                        for key, item in table.entries()
                        if type(item) not in _LEAVES and not (type(key) is str and key in _SKIPPED)
                    ]
        return self.all[first:]

    def _found_in(self, path: Path, value: Any) -> list[Any]:
        kind = type(value)
        if id(value) in self._seen or issubclass(kind, ModuleType):
            return []
        self._seen[id(value)] = value
        if issubclass(kind, type):
            return [] if value.__flags__ & _IMMUTABLE_TYPE else [vars(value)]
        tables = [value] if issubclass(kind, dict | list | set) else []
        if (namespace := namespace_of(value)) and id(namespace) not in self._seen:
            self._seen[id(namespace)] = namespace
            tables.append(namespace)
        return tables
