"""The modules that a template has learned. They are out of sight until a worker imports them.

So `sys.modules`, a package's attributes, the warning filters and our own import hooks see each at the moment, and on
the ranks, at which a fresh process would have imported it. Python's own finders still say which file that is.
"""

from __future__ import annotations

import importlib
import os
import random
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from importlib.machinery import ExtensionFileLoader, ModuleSpec

from ..startup import importhooks
from .installed import place_of
from .likeness import PLAIN, namespace_of
from .python_adapter import around_each_load


@dataclass
class Kept:
    """A module, what its import depended on, and what that import would have done by now."""

    spec: ModuleSpec
    file: tuple[int, int] | None  # its size and time
    module: object = None
    steps: list[str | Callable[[], object]] = field(default_factory=list)  # its imports and its put-off effects
    variables: dict[str, str | None] = field(default_factory=dict)
    settings: list[tuple[dict[str, object], str, object]] = field(default_factory=list)  # of the modules it imports

    @property
    def imports(self) -> list[str]:
        return [step for step in self.steps if isinstance(step, str)]

    def is_current(self) -> bool:
        return (
            self.file == size_and_time(self.spec)
            and all(os.environ.get(variable) == value for variable, value in self.variables.items())
            and all(_same(namespace.get(name), value) for namespace, name, value in self.settings)
        )


def size_and_time(spec: ModuleSpec) -> tuple[int, int] | None:
    try:
        found = os.stat(spec.origin) if spec.has_location and spec.origin else None
    except OSError:
        return None
    return found and (found.st_size, found.st_mtime_ns)


def _same(found: object, value: object) -> bool:
    return found is value or (type(value) in PLAIN and type(found) is type(value) and found == value)


def reachable(starts: Iterable[str], edges: Callable[[str], Iterable[str]]) -> set[str]:
    found, waiting = set(starts), list(starts)
    while waiting:
        new = set(edges(waiting.pop())) - found
        found |= new
        waiting += new
    return found


def with_importers(names: Iterable[str], modules: Mapping[str, Kept]) -> set[str]:
    """These modules, and all whose import leads to one of them."""
    importers: dict[str, list[str]] = {}
    for name, kept in modules.items():
        for imported in kept.imports:
            importers.setdefault(imported, []).append(name)
    return reachable(list(names), lambda name: importers.get(name, ()))


class Reserve:
    def __init__(
        self, modules: dict[str, Kept], unseeded: list[random.Random], successors: dict[str, list[object]]
    ) -> None:
        self._waiting, self._unseeded = modules, unseeded
        self.successors = successors  # what learned imports put in the place of a learned or a preloaded package
        self._all = dict(modules)
        self._checked: set[str] = set()  # for the import that is going on

    def open(self) -> None:
        """In a worker. The hook that was set last is asked first."""
        for generator in self._unseeded:
            generator.seed()
        around_each_load(self._give, lambda *_: None)

    def _give(self, spec: ModuleSpec) -> object:
        """None if the module has to be imported after all."""
        if (kept := self._waiting.get(spec.name)) is None:
            return None
        loader = importhooks.real_loader(spec)
        if place_of(spec) != place_of(kept.spec) or (spec.has_location and type(loader) is not type(kept.spec.loader)):
            self._drop([spec.name])
        checked = self._check(spec.name)
        try:
            return self._bring_out(kept) if self._waiting.pop(spec.name, None) else None
        finally:
            self._checked -= checked

    def _check(self, name: str) -> set[str]:
        """Before anything is handed out: a module must not keep one that the worker will import anew."""
        if name in self._checked:
            return set()
        names = reachable([name], lambda name: kept.imports if (kept := self._waiting.get(name)) else ())
        spoilt = []
        for found in names & self._all.keys():
            kept = self._all[found]
            if found not in self._waiting:
                ours = (kept.module, *self.successors.get(found, ()))
                spoilt += [found] * (id(sys.modules.get(found)) not in map(id, ours))
            elif found in sys.modules or not kept.is_current():
                spoilt.append(found)
        self._drop(spoilt)
        self._checked |= names
        return names

    def _drop(self, names: list[str]) -> None:
        for name in with_importers(names, dict(self._waiting)) if names else ():
            # Native code is loaded once for a process, and many such modules refuse to start a second time.
            if name in names or not isinstance(self._all[name].spec.loader, ExtensionFileLoader):
                self._waiting.pop(name, None)

    def _bring_out(self, kept: Kept) -> object:
        name, namespace = kept.spec.name, namespace_of(kept.module)
        sys.modules[name] = kept.module  # type: ignore[assignment]
        # Python binds each submodule to its name, which the package may since have given to something else.
        bound = dict(namespace) if "__path__" in namespace else {}
        for step in kept.steps:
            if not isinstance(step, str):
                step()
            elif step in self._waiting:
                importlib.import_module(step)
        namespace.update(bound)
        importhooks.run_hooks(name, kept.module)
        return kept.module
