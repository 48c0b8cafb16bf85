"""What a checkpoint hook of the script's does, read from its code, since calling it to find out would be too late."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

_READERS = frozenset(
    "abs all any bool dict enumerate float getattr hasattr int isinstance len list max min range repr round set "  # noqa: SIM905
    "sorted str sum super tuple type vars zip OrderedDict asdict copy deepcopy "
    "state_dict named_parameters named_buffers named_modules parameters buffers items keys values get "
    "getstate get_state get_rng_state get_rng_state_all initial_seed is_available "
    "item tolist numpy clone cpu detach to half contiguous mean numel tensor as_tensor stack cat array asarray "
    "startswith endswith replace removeprefix split join format".split()
)
_CONVERTERS = ("cpu", "to", "half", "float")
_WRITERS = frozenset(("pop", "update", "setdefault", "append", "extend", "add", "clear"))
_EFFECTS = (ast.Global, ast.Nonlocal, ast.With, ast.AsyncWith, ast.Await, ast.Yield, ast.YieldFrom)


def _definitions(owner: Any, name: str) -> list[Any]:
    """The script's own, in the order that `super` finds them."""
    places = [getattr(owner, "__dict__", {}), *(vars(kind) for kind in type(owner).__mro__ if not _is_library(kind))]
    return [inspect.unwrap(getattr(place[name], "fget", place[name])) for place in places if name in place]


def _is_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("builtins", "torch", "lightning", "pytorch_lightning")


def only_fills_checkpoint(owner: Any, name: str) -> bool:
    """Whether a call of this method can change nothing but its last argument, so that extra calls go unnoticed."""
    found = _definitions(owner, name)
    return bool(found) and all(_is_harmless(owner, function, {name}, fills=True) for function in found)


def _is_harmless(owner: Any, function: Any, entered: set[str], fills: bool) -> bool:
    try:
        (tree,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, TypeError, SyntaxError, ValueError):
        return False
    if not isinstance(tree, ast.FunctionDef):
        return False
    nodes = [node for statement in tree.body for node in ast.walk(statement)]
    ours = _own_names(nodes, {argument.arg for argument in tree.args.args[-1:] if fills})

    theirs = {argument.arg for argument in tree.args.args} - ours

    def is_harmless(node: ast.AST) -> bool:
        if isinstance(node, ast.Subscript | ast.Attribute) and not isinstance(node.ctx, ast.Load):
            return _root(node) in ours
        if isinstance(node, ast.AugAssign):
            return _root(node.target) in ours
        if not isinstance(node, ast.Call):
            return not isinstance(node, _EFFECTS)
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        receiver = getattr(node.func, "value", None)
        if name in entered or (name in _WRITERS and _root(node.func) in ours):
            return True
        if isinstance(receiver, ast.Name) and receiver.id == "self" and (helpers := _definitions(owner, name)):
            return all(_is_harmless(owner, helper, {*entered, name}, fills=False) for helper in helpers)
        # These give a tensor's copy, but change a module in place.
        return name in _READERS and not (
            name in _CONVERTERS and isinstance(receiver, ast.Attribute | ast.Name) and _root(receiver) in theirs
        )

    return all(map(is_harmless, nodes))


def _own_names(nodes: list[ast.AST], given: set[str]) -> set[str | None]:
    """The variables that hold a part of the checkpoint or a new object, and never something of the script's."""
    ours: set[str | None] = set(given)
    for node in nodes:
        if isinstance(node, ast.Assign):
            names = {target.id for target in node.targets if isinstance(target, ast.Name)}
            is_new = isinstance(node.value, ast.Constant | ast.Dict | ast.List | ast.DictComp | ast.ListComp)
            ours = ours | names if is_new or _root(node.value) in ours else ours - names
    return ours


def _root(node: ast.AST) -> str | None:
    while isinstance(node, ast.Subscript | ast.Attribute | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def names_used(owner: Any, name: str) -> tuple[set[str], set[str]]:
    """All names in this method and in the owner's methods that it names, and those of them that are global state."""
    todo, shared = [name], set[str]()
    for method in todo:
        for function in (found for found in _definitions(owner, method) if isinstance(found, FunctionType)):
            names = set(_names_in(function.__code__))
            todo += sorted(names.difference(todo))
            outer = {**function.__globals__, **dict.fromkeys(function.__code__.co_freevars, object())}
            loaded = _variables_in(function)
            shared |= {found for found in loaded if found in outer and _is_state(outer[found])} - {"__class__"}
    return set(todo), shared


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # as for `setattr`
            yield constant


def _variables_in(function: FunctionType) -> set[str]:
    """The global and enclosing variables that it assigns to, or reaches into."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    except (OSError, TypeError, SyntaxError, ValueError):
        return set(function.__code__.co_names)
    changed = [n for n in nodes if isinstance(n, ast.Subscript | ast.Attribute) and not isinstance(n.ctx, ast.Load)]
    called = [n.func for n in nodes if isinstance(n, ast.Call) and _may_load(getattr(n.func, "attr", ""))]
    declared = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    return (
        {root for node in (*changed, *called) if (root := _root(node))} - {*function.__code__.co_varnames}
    ) | declared


def _may_load(method: str) -> bool:
    return method in _WRITERS or method.startswith(("load", "set", "copy_"))


def _is_state(value: Any) -> bool:
    return not inspect.ismodule(value)
