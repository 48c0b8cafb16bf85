"""Reads the user's code, without running it, for what it imports and which variables it sets first."""

from __future__ import annotations

import ast
import os
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.machinery import PathFinder

from safelaunch.messages import Program

from .bootstrap import first_path_entry

# Slow to import, and known to do nothing at import that a fork would spoil, or that we do not repair.
HEAVY = frozenset(
    "torch numpy scipy pandas sklearn PIL torchvision torchaudio torchmetrics torchdata timm transformers "  # noqa: SIM905
    "lightning pytorch_lightning lightning_fabric".split()
)
_MOST_FILES = 400
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib"))


@dataclass
class Findings:
    libraries: list[str] = field(default_factory=list)  # dotted names under HEAVY, in the order of import
    foreign: bool = False  # whether anything else is imported from outside the standard library
    compiles: bool = False  # whether it names `torch.compile`
    # For each variable that the code sets: the libraries it has imported by then, and the value if it is a literal.
    variables: dict[str, tuple[frozenset[str], str | None]] = field(default_factory=dict)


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


def shadowed(program: Program) -> str | None:
    """A module that is loaded here, though the script would get one of its own by that name."""
    if (directory := first_path_entry(program)) is None or directory in sys.path or not os.path.isdir(directory):
        return None
    for entry in os.listdir(directory):
        name = entry.removesuffix(".py")
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if spec is not None and spec.has_location and name != "safelaunch":
            own = PathFinder.find_spec(name, [directory])
            if own is not None and own.origin and os.path.realpath(own.origin) != os.path.realpath(spec.origin):
                return name
    return None


class _Scanner:
    def __init__(self, path: list[str]) -> None:
        self.findings = Findings()
        self._path = path
        self._read: set[str] = set()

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
        for node in nodes:
            for name in _imported(node, package):
                self.follow(name)
            for variable, value in _assigned(node):
                roots = frozenset(name.partition(".")[0] for name in self.findings.libraries)
                self.findings.variables.setdefault(variable, (roots, value))

    def follow(self, name: str, anywhere: bool = False) -> None:
        parts = name.split(".")
        if parts[0] in HEAVY:
            if name not in self.findings.libraries:
                self.findings.libraries.append(name)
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
            if spec.origin and spec.origin.endswith(".py"):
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


def _assigned(node: ast.AST) -> Iterator[tuple[str, str | None]]:
    pairs: list[tuple[ast.expr | None, ast.expr]] = []
    if isinstance(node, ast.Assign):
        targets = [target for target in node.targets if isinstance(target, ast.Subscript)]
        pairs = [(target.slice, node.value) for target in targets if _is_named(target.value, "environ")]
    elif isinstance(node, ast.Call) and len(node.args) == 2 and _is_named(node.func, "putenv"):
        pairs = [(node.args[0], node.args[1])]
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and _is_named(node.func.value, "environ"):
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
