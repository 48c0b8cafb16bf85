"""Reads the user's code, without running it, for what it imports and what it changes that imports depend on."""

from __future__ import annotations

import ast
import itertools
import os
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path

from safelaunch.frameworks import framework_packages
from safelaunch.messages import Program

from .bootstrap import first_path_entry

# Slow to import, and known to do nothing at import that a fork would spoil, or that we do not repair.
HEAVY = framework_packages().union(
    ("torch", "torchvision", "torchaudio", "torchmetrics", "torchdata", "timm"),
    ("numpy", "scipy", "pandas", "sklearn", "PIL", "datasets"),
)
_ALSO_OF_PROJECTS = ("datasets",)  # many have a module of this name, and their code is never preloaded
_LAZY = framework_packages()  # the use of an attribute of these may be an import
_MOST_FILES = 400
_MOST_STRINGS = 8
_MOST_LEVELS = 4  # of folders above a file, in which an entry of `sys.path` that it computes is looked for
_MAKERS = ("makedirs", "mkdir", "mkdtemp", "TemporaryDirectory", "copytree", "extractall", "unpack_archive")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib"))


@dataclass
class Findings:
    libraries: list[str] = field(default_factory=list)  # dotted names under HEAVY, in the order of their first use
    foreign: bool = False  # whether anything else is imported from outside the standard library
    compiles: bool = False  # whether it names `torch.compile`
    # For each variable that the code sets: the libraries it has imported by then, and the value if it is a literal.
    variables: dict[str, tuple[frozenset[str], str | None]] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)  # all that it might put ahead of the libraries on `sys.path`
    builds_folder: bool = False  # whether one of those may be of its own making, and so cannot be looked into yet
    seeded: list[str] = field(default_factory=list)  # the names that it sets in `sys.modules`


def scan(program: Program) -> Findings:
    directory = first_path_entry(program)
    scanner = _Scanner([directory, *sys.path] if directory else list(sys.path))
    if program.mode == "module":
        scanner.follow(f"{program.target}.__main__", anywhere=True)
    elif os.path.isdir(program.target):
        scanner.read(os.path.join(program.target, "__main__.py"), "")
    else:
        scanner.read(program.target, "")
    return scanner.findings


def with_parents(name: str) -> list[str]:
    """What an import of `name` imports, in that order."""
    return list(itertools.accumulate(name.split("."), "{}.{}".format))


class _Scanner:
    def __init__(self, path: list[str]) -> None:
        self.findings = Findings()
        self._path = path
        self._read: set[str] = set()
        self._values: dict[str, list[str]] = {}  # the strings that went into each variable, in any file
        self._has_made_folder = False

    def read(self, file: str, package: str) -> None:
        if file in self._read or len(self._read) >= _MOST_FILES:
            return
        self._read.add(file)
        try:
            with open(file, "rb") as source:
                nodes = list(_in_order(ast.parse(text := source.read())))
        except (OSError, SyntaxError, ValueError, RecursionError):
            self.findings.foreign = True  # running it will show the user what is wrong
            return
        self.findings.compiles |= b"torch.compile(" in text or b"@torch.compile" in text
        packages: dict[str, str] = {}  # by the names that this file knows them by
        for node in nodes:
            for name in _imported(node, package):
                self.follow(name)
            if isinstance(node, ast.Import):
                packages |= {alias.asname or alias.name: alias.name for alias in node.names if alias.name in _LAZY}
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in packages:
                self.follow(f"{packages[node.value.id]}.{node.attr}")
            self._note_path(node, file)
            self.findings.seeded += [name for name, _ in _assigned(node, "modules")]
            for variable, value in _assigned(node, "environ"):
                imported = frozenset(step for name in self.findings.libraries for step in with_parents(name))
                self.findings.variables.setdefault(variable, (imported, value))

    def _note_path(self, node: ast.AST, file: str) -> None:
        """An entry is not computed. Its strings are tried under each folder that it could start from."""
        if isinstance(node, ast.Call):
            self._has_made_folder |= any(_is_named(node.func, name) for name in _MAKERS)
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.For):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name) and (value := node.iter if isinstance(node, ast.For) else node.value):
                self._values[target.id] = self._strings(value)[:_MOST_STRINGS]
        if (entry := _put_on_path(node)) is None:
            return
        strings = self._strings(entry)
        tails = [os.path.join("", *strings), *strings, os.path.join("", *(part.strip("/") for part in strings))]
        starts = [os.getcwd(), *map(str, list(Path(file).absolute().parents)[:_MOST_LEVELS])]
        places = dict.fromkeys(os.path.join(start, os.path.expanduser(tail)) for tail in tails for start in starts)
        found = [os.path.normpath(place) for place in places if os.path.exists(place)]
        self.findings.folders += [place for place in found if place not in self.findings.folders]
        self.findings.builds_folder |= self._has_made_folder and not found

    def _strings(self, expression: ast.expr) -> list[str]:
        strings: list[str] = []
        for node in _in_order(expression):
            if isinstance(node, ast.Name):
                strings += self._values.get(node.id, ())
            elif isinstance(node, ast.expr) and (text := _literal(node)):
                strings.append(os.environ.get(text, text) if text.isidentifier() else text)
        return strings

    def _is_heavy(self, root: str) -> bool:
        if root not in _ALSO_OF_PROJECTS:
            return root in HEAVY
        spec = PathFinder.find_spec(root, [*self.findings.folders, *self._path])
        return spec is not None and (spec.origin or "").startswith(_INSTALLED)

    def follow(self, name: str, anywhere: bool = False) -> None:
        """With `anywhere` it is the program, which is read and never preloaded, even if it is a library's."""
        parts = name.split(".")
        if heavy := self._is_heavy(parts[0]):
            if (library := parts[0] if anywhere else name) not in self.findings.libraries:
                self.findings.libraries.append(library)
            if not anywhere:
                return
        path = self._path
        for depth, part in enumerate(parts, 1):
            if parts[0] in sys.stdlib_module_names or not part:
                return
            spec = PathFinder.find_spec(part, path)
            if (
                parts[0] == "safelaunch"
                or spec is None
                or (not anywhere and (spec.origin or "").startswith(_INSTALLED))
            ):
                self.findings.foreign |= depth == 1
                return
            path = list(spec.submodule_search_locations or ())
            if spec.origin and spec.origin.endswith(".py") and not (heavy and path):
                self.read(spec.origin, ".".join(parts[: depth if path else depth - 1]))


def _in_order(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for child in ast.iter_child_nodes(node):
        yield from _in_order(child)


def _imported(node: ast.AST, package: str) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        base = package.rsplit(".", node.level - 1)[0] if node.level else ""
        module = ".".join(filter(None, (base, node.module)))
        return [module, *(f"{module}.{alias.name}" for alias in node.names if alias.name != "*")]
    return []


def _put_on_path(node: ast.AST) -> ast.expr | None:
    """What a statement puts into `sys.path`, unless at its end."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and len(node.args) == 2:
        return node.args[1] if node.func.attr == "insert" and _is_named(node.func.value, "path") else None
    if isinstance(node, ast.Assign):
        target = node.targets[0].value if isinstance(node.targets[0], ast.Subscript) else node.targets[0]
        if isinstance(target, ast.Attribute) and target.attr == "path" and _is_named(target.value, "sys"):
            return node.value
    return None


def _assigned(node: ast.AST, table: str) -> Iterator[tuple[str, str | None]]:
    """The literal keys that a statement sets in `os.environ` or `sys.modules`, with their values if literal."""
    pairs: list[tuple[ast.expr | None, ast.expr]] = []
    if isinstance(node, ast.Assign):
        targets = [target for target in node.targets if isinstance(target, ast.Subscript)]
        pairs = [(target.slice, node.value) for target in targets if _is_named(target.value, table)]
    elif isinstance(node, ast.Call) and len(node.args) == 2 and _is_named(node.func, "putenv") and table == "environ":
        pairs = [(node.args[0], node.args[1])]
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and _is_named(node.func.value, table):
        if node.func.attr == "setdefault" and len(node.args) == 2 and _literal(node.args[0]) not in os.environ:
            pairs = [(node.args[0], node.args[1])]
        elif node.func.attr == "update":
            pairs = [(ast.Constant(keyword.arg), keyword.value) for keyword in node.keywords]
            pairs += [p for d in node.args if isinstance(d, ast.Dict) for p in zip(d.keys, d.values, strict=True)]
    for key, value in pairs:
        if (variable := _literal(key)) is not None:
            yield variable, _literal(value)


def _is_named(node: ast.expr, name: str) -> bool:
    return getattr(node, "attr", None) == name or getattr(node, "id", None) == name


def _literal(node: ast.expr | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None
