"""Where the template found each module, and whether a fresh process would have found the same one for the script."""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from importlib.machinery import PathFinder
from typing import Any

from ..torch_adapter import hide_from_compiler


class _Misses:
    """The last finder. A library that did not find an optional module has made up its mind about it."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if "." not in name:
            self.names.add(name)


class Origins:
    """All names here are of top-level modules, except for the imports that the template was asked to make."""

    def __init__(self) -> None:
        self._path: list[str] = []
        self._files: dict[str, str | None] = {}  # None: it was looked for and not found
        self._modules: dict[str, object] = {}
        self._successors: Mapping[str, Sequence[object]] = {}
        self._brought: dict[str, set[str]] = {}  # what each of the template's imports was the first to look for
        self._unclaimed: set[str] = set()  # what a fresh process might not have looked for yet
        self._record(())

    @contextlib.contextmanager
    def recording(self, name: str) -> Iterator[None]:
        """Around the template's import of `name`."""
        misses = _Misses()
        sys.meta_path.append(misses)
        try:
            yield
        finally:
            sys.meta_path.remove(misses)
            self._brought[name] = self._record(misses.names)

    def _record(self, missed: Iterable[str]) -> set[str]:
        found: dict[str, str | None] = {name: None for name in missed if name not in sys.modules}
        for name in [name for name in sys.modules if "." not in name and name not in self._files]:
            spec = getattr(sys.modules[name], "__spec__", None)
            if spec is not None and spec.has_location and name not in ("safelaunch", "__main__"):
                found[name] = spec.origin
        new = found.keys() - self._files.keys()
        self._path = list(dict.fromkeys(sys.path))
        self._files.update(found)
        self._unclaimed |= new
        self._modules = {name: sys.modules.get(name) for name in self._files}
        return new

    def has_settled(self, name: str) -> bool:
        """Whether the template has imported this module, or gone on without it."""
        return name in self._files or (name in sys.modules and name.partition(".")[0] in self._files)

    def shadowed(self, path: Sequence[str], names: Collection[str] | None = None) -> dict[str, str]:
        """Those of `names`, or of all, for which `path` leads to another file than the template's, with that file."""
        names = self._files if names is None else names
        # Searching for every name would take a tenth of a restart, so the new folders are listed first.
        if [entry for entry in dict.fromkeys(path) if entry in self._path] == self._path:
            added = [entry or "." for entry in path if isinstance(entry, str) and entry not in self._path]
            names = {name for entry in added for name in _offered(entry, names)}
        files = {name: _file_of(name, path) for name in sorted(names)}
        return {name: file for name, file in files.items() if file and file != _file_of(name, self._path)}

    def claim(self, name: str, importer: str) -> dict[str, str]:
        """`importer` imports `name`. Returns the modules that a fresh process would get elsewhere, and from where."""
        root = name.partition(".")[0]
        if root not in self._unclaimed and name not in self._brought:
            return {}
        if importer == "safelaunch" or importer in self._unclaimed:  # not at the script's bidding
            return {}
        # A library may need any module that an earlier one brought into the template.
        names = self._unclaimed & {root} if root in sys.stdlib_module_names else set(self._unclaimed)
        own = {found: "sys.modules" for found in names if self._is_replaced(found)}
        own |= self.shadowed(sys.path, names - own.keys())
        self._unclaimed -= {root, *own}
        while name:
            self._unclaimed -= self._brought.pop(name, set())
            name = name.rpartition(".")[0]
        return own

    def expect(self, successors: Mapping[str, Sequence[object]]) -> None:
        """A library's own import may put one of these in the place of its package. That is not the script's doing."""
        self._successors = successors

    def _is_the_templates(self, name: str) -> bool:
        return any(sys.modules.get(name) is module for module in (self._modules[name], *self._successors.get(name, ())))

    def _is_replaced(self, name: str) -> bool:
        # One that the template missed may since have been imported in the ordinary way, which `shadowed` judges.
        return not self._is_the_templates(name) and not (self._files[name] is None and _has_spec(sys.modules.get(name)))

    def evict(self, name: str) -> None:
        """Make the next import of `name` search for it."""
        if self._is_the_templates(name):
            for loaded in [loaded for loaded in list(sys.modules) if loaded.partition(".")[0] == name]:
                del sys.modules[loaded]


def _file_of(name: str, path: Sequence[str]) -> str | None:
    spec = PathFinder.find_spec(name, list(path))
    return os.path.realpath(spec.origin) if spec and spec.origin else None


def _has_spec(module: object) -> bool:
    return getattr(module, "__spec__", None) is not None


def _offered(entry: str, names: Collection[str]) -> Collection[str]:
    try:
        return {name for file in os.listdir(entry) if (name := file.partition(".")[0]) in names}
    except NotADirectoryError:  # a zip file
        return names
    except (OSError, ValueError):
        return ()


def before_each_import(callback: Callable[[str, Sequence[str], str], None]) -> None:
    """Call back with the module, the names taken from it and the importer's top-level package, even if it is loaded."""
    statement, function = builtins.__import__, importlib.import_module

    @functools.wraps(statement)
    def importing(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if not level and isinstance(name, str):
            callback(name, fromlist or (), _package_of(globals))
        return statement(name, globals, locals, fromlist, level)

    @functools.wraps(function)
    def import_module(name: str, package: str | None = None) -> Any:
        callback(name, (), _package_of(sys._getframe(1).f_globals))
        return function(name, package)

    hide_from_compiler(importing, import_module, _package_of)
    builtins.__import__, importlib.import_module = importing, import_module


@contextlib.contextmanager
def following_imports(callback: Callable[[str, Sequence[str], int, Any], None]) -> Iterator[None]:
    """Call back with the arguments of each import, relative or not. A module may keep the hook, which then is mute."""
    statement, function, following = builtins.__import__, importlib.import_module, True

    @functools.wraps(statement)
    def importing(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if following:
            callback(name, fromlist or (), level, globals)
        return statement(name, globals, locals, fromlist, level)

    @functools.wraps(function)
    def import_module(name: str, package: str | None = None) -> Any:
        if following:
            callback(name.lstrip("."), (), len(name) - len(name.lstrip(".")), {"__package__": package})
        return function(name, package)

    builtins.__import__, importlib.import_module = importing, import_module
    try:
        yield
    finally:
        builtins.__import__, importlib.import_module, following = statement, function, False


def _package_of(namespace: object) -> str:
    return str(namespace.get("__name__", "")).partition(".")[0] if isinstance(namespace, dict) else ""
