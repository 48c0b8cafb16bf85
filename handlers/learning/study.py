"""Imports a lesson's modules into this process, notes what each depends on, and puts them in reserve."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import operator
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import Any, Protocol

from safelaunch.lessons import Learn

from ..startup.audit import noting_generators, watching_variables
from ..startup.origins import following_imports
from ..startup.scan import HEAVY, with_parents
from .installed import Installation
from .likeness import PLAIN, likeness, namespace_of
from .python_adapter import around_each_load, note_filters_changed
from .reserve import Kept, Reserve, size_and_time, with_importers


class ImportBarred(BaseException):
    """Ends an import that must not go on. No `except Exception` of a library's hides it."""


class Examiner(Protocol):
    def turn(self, ending: str | None) -> None:
        """An import begins, or that of `ending` ends. All since the last call was the current module's doing."""


class Study:
    def __init__(self, lesson: Learn, installation: Installation, barred: set[str]) -> None:
        self._announce: Callable[[str | None], None] = lambda _: None
        self.kept: dict[str, Kept] = {}
        self.refused: dict[str, str] = {}
        self._lesson, self._installation, self._barred = lesson, installation, barred
        self._spoilt: set[str] = set()  # those whose import led to a barred module
        self._running: list[Kept] = []
        self._examiners: Sequence[Examiner] = ()
        self._unseeded: list[random.Random] = []
        self._successors: dict[str, list[object]] = {}
        self._before = dict(sys.modules)
        self._modules = set(sys.modules)
        self._finished: dict[str, object] = {}  # the modules whose import has ended
        self._attributes: list[tuple[str, object, set[str]]] = []  # what each had then
        for name, module in self._before.items():
            self._note_finished(name, module)
        self._environment = dict(os.environ)
        self._first_lists = [list(table()) for table in _PUT_OFF]
        self._lists = list(self._first_lists)

    @property
    def current(self) -> str | None:
        return self._running[-1].spec.name if self._running else None

    @property
    def for_heavy_library(self) -> bool:
        """Whether this is the import of a library that a script gets preloaded just by naming it, or one of its."""
        return any(kept.spec.name.partition(".")[0] in HEAVY for kept in self._running)

    def refuse(self, reason: str, name: str | None = None) -> None:
        if (name := name or self.current) is not None:
            self.refused.setdefault(name, reason)

    def failed(self) -> set[str]:
        return with_importers({*self.refused, *self._spoilt}, self.kept)

    def run(self, examiners: Sequence[Examiner], announce: Callable[[str | None], None]) -> None:
        """`announce` hears whose code is about to run."""
        self._examiners, self._announce = examiners, announce
        with contextlib.ExitStack() as watches:
            watches.callback(around_each_load(self._begin, self._end))
            watches.enter_context(watching_variables(self._environment, self._note_variable))
            watches.enter_context(noting_generators(self._unseeded))
            watches.enter_context(following_imports(self._note_import))
            for name, found in self._lesson.likenesses.items():
                if found and name not in sys.modules and not self._is_lost(name):
                    self._import(name)

    def _is_lost(self, name: str) -> bool:
        return any(step in self._barred or step in self._spoilt for step in with_parents(name))

    def _import(self, name: str) -> None:
        self._announce(name)
        try:
            importlib.import_module(name)
        except BaseException as error:
            if not self._is_lost(name):
                self.refuse(f"it could not be imported ({type(error).__name__}: {error})", name)
                self._spoilt.add(name)

    def bar(self, reason: str | None = None) -> ImportBarred:
        """The exception with which to end the running imports."""
        if reason is not None:
            self.refuse(reason)
        self._spoilt |= {kept.spec.name for kept in self._running}
        return ImportBarred()

    def _begin(self, spec: ModuleSpec) -> None:
        name = spec.name
        if self._is_lost(name) or name not in self._lesson.likenesses or not self._installation.holds(spec):
            if self._running and name not in self._lesson.likenesses:
                self.refuse(f"it imports {name}, which is not installed or which not all workers imported")
            self._spoilt.add(name)
            raise self.bar()
        self._turn(None)
        if self._running:
            self._running[-1].steps.append(name)
        self._modules.add(name)
        self._running.append(Kept(spec, size_and_time(spec), steps=[*with_parents(name)[:-1]]))
        self._announce(self.current)

    def _end(self, spec: ModuleSpec, module: object) -> None:
        name, kept = spec.name, self._running[-1]
        self._turn(name)
        found = likeness(spec, module) if module is not None else ""
        if name not in self._spoilt and (found != self._lesson.likenesses[name] or (module is not None and not found)):
            self.refuse("it did not come out as it did in the workers")
        if module is not None:
            kept.module, self.kept[name] = module, kept
            kept.steps += _origins_of_members(module)
            kept.settings = [] if self.for_heavy_library else list(_settings(kept))
            self._note_finished(name, module)
        self._running.pop()
        if module is None:
            self._modules.discard(name)
            self._spoilt |= {outer.spec.name for outer in self._running if name in self.refused}
            if self._running:  # whatever it did before it raised, its importer has to answer for
                self._running[-1].steps += kept.steps
                self._running[-1].variables |= kept.variables
        self._announce(self.current)

    def _turn(self, ending: str | None) -> None:
        for examiner in self._examiners:
            examiner.turn(ending)
        if not self._running:
            return
        if any(map(operator.is_not, map(sys.modules.get, self._finished), self._finished.values())):
            for name in [name for name, module in self._finished.items() if sys.modules.get(name) is not module]:
                self._note_replaced(name, sys.modules.get(name))
        steps = self._running[-1].steps
        for name in sys.modules.keys() - self._modules:  # an alias, or a module that was made up
            self._modules.add(name)
            steps.append(functools.partial(sys.modules.setdefault, name, sys.modules[name]))
        for index, table in enumerate(_PUT_OFF):
            if (now := list(table())) != self._lists[index]:
                steps.append(functools.partial(_change_list, table, self._lists[index], now))
                self._lists[index] = now

    def _note_finished(self, name: str, module: object) -> None:
        self._finished[name] = module
        self._attributes.append((name, module, set(namespace_of(module))))

    def _note_replaced(self, name: str, module: object) -> None:
        """A module may run its package's `__init__` again, which puts a second one in its place."""
        running = self._running[-1]
        if module is None or name not in HEAVY or name != running.spec.name.partition(".")[0]:
            self.refuse("it replaces another module")
        running.steps.append(functools.partial(sys.modules.update, {name: module}))
        self._successors.setdefault(name, []).append(module)
        self._note_finished(name, module)

    def _note_import(self, name: str, members: Sequence[str], level: int, namespace: Any) -> None:
        if self._running:
            with contextlib.suppress(ImportError, ValueError, TypeError, AttributeError):
                name = importlib.util.resolve_name("." * level + name, namespace.get("__package__")) if level else name
                names = [*with_parents(name), *(f"{name}.{member}" for member in members)]
                self._running[-1].steps += [found for found in names if found in sys.modules]

    def _note_variable(self, variable: str, reader: str) -> None:
        if self._running and not reader.startswith("safelaunch."):
            self._running[-1].variables[variable] = self._environment.get(variable)
            if variable in self._lesson.variables:
                self.refuse(f"it reads {variable}, which a worker has another value for")

    def put_away(self) -> Reserve:
        """Leave the process as it was, for all that an import does that can be put off."""
        for name, module, attributes in self._attributes:
            namespace = namespace_of(module)
            for key in namespace.keys() - attributes:
                if is_found_again(name, module, key):
                    del namespace[key]
        for name in sys.modules.keys() - self._before.keys():
            del sys.modules[name]
        sys.modules.update(self._before)
        for table, items in zip(_PUT_OFF, self._first_lists, strict=True):
            table()[:] = items
        note_filters_changed()
        return Reserve(self.kept, self._unseeded, self._successors)


_PUT_OFF: tuple[Callable[[], Any], ...] = (lambda: warnings.filters, lambda: sys.meta_path)


def _change_list(table: Callable[[], list[Any]], before: list[Any], after: list[Any]) -> None:
    """Do to the worker's list what took the template's from `before` to `after`."""
    old = [index for index, item in enumerate(after) if item in before]
    first = old[0] if old else len(after)
    ahead, behind = after[:first], [item for item in after[first:] if item not in before]
    others = [item for item in table() if item not in ahead and (item in after or item not in before)]
    table()[:] = [*ahead, *others, *(item for item in behind if item not in others)]
    note_filters_changed()


def is_found_again(name: str, module: object, key: object) -> bool:
    """Whether this attribute is a submodule, or what a lazy module remembers of an answer."""
    namespace = namespace_of(module)
    lazy = "__getattr__" in namespace or hasattr(type(module), "__getattr__")
    if not isinstance(key, str) or key not in namespace:
        return False
    value = namespace[key]
    return value is sys.modules.get(f"{name}.{key}", namespace) or (lazy and _origin(value) in sys.modules)


def is_ours(value: object) -> bool:
    return type(value) is FunctionType and value.__globals__.get("__name__", "").startswith("safelaunch.")


def _origin(value: object) -> str | None:
    if issubclass(type(value), ModuleType):
        return namespace_of(value).get("__name__")
    return getattr(value, "__module__", None) if issubclass(type(value), type | FunctionType) else None


def _origins_of_members(module: object) -> list[str]:
    """A lazy package imports a module only for the first who asks it for one of that module's members."""
    names = map(_origin, list(namespace_of(module).values()))
    return list(dict.fromkeys(name for name in names if isinstance(name, str) and name in sys.modules))


def _settings(kept: Kept) -> Iterator[tuple[dict[str, object], str, object]]:
    """Of the modules that it imports, the plain values that its code names and whatever else it has taken.

    A script may set those in any attempt, and we wrap some functions in each worker.
    """
    loader, name = kept.spec.loader, kept.spec.name
    codes = [loader.get_code(name)] if isinstance(loader, SourceFileLoader) else []
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)] if code else []
    named = {word for code in codes if code for word in code.co_names}
    taken = {id(value) for value in namespace_of(kept.module).values() if not is_ours(value)}
    for imported in set(kept.imports) - {name}:
        namespace = namespace_of(module := sys.modules.get(imported))
        for word in named & namespace.keys():
            value = namespace[word]
            counts = type(value) in PLAIN or (id(value) in taken and not is_found_again(imported, module, word))
            if counts and not word.startswith("__"):
                yield namespace, word, value
