"""Describes the functions that a scheduler holds. Its state leaves them out, so the script's are always in force.

It only looks, and calls none of them.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

import torch

from ..slots.base import is_script_code
from .values import ABSENT, digest, plain, show

_DEEPEST = 4
# Another Python compiles the same source to other code, which is then not compared.
_CODE = f"code (Python {sys.version_info.major}.{sys.version_info.minor})"


def parts_of(scheduler: Any) -> list[Any]:
    """The scheduler, and all that it is made of."""
    return [scheduler, *(part for inner in getattr(scheduler, "_schedulers", ()) for part in parts_of(inner))]


def functions_of(name: str, scheduler: Any) -> dict[str, str]:
    found: dict[str, str] = {}
    for number, part in enumerate(parts_of(scheduler)):
        for key, value in vars(part).items():
            items = value if isinstance(value, list | tuple) else [value]
            # One function mostly serves all groups.
            functions = {id(item): item for item in items if callable(item) and not isinstance(item, torch.nn.Module)}
            for count, function in enumerate(functions.values() if key != "_scale_fn_ref" else ()):
                path = ".".join([name, *[str(number)] * (number > 0), key, *[str(count)] * (len(functions) > 1)])
                with contextlib.suppress(Exception):
                    found.update(_describe(path, function, (), _DEEPEST))
    return found


def _describe(path: str, value: Any, names: Collection[str], depth: int) -> Iterator[tuple[str, str]]:
    """Of an object's attributes and a dictionary's items, only the `names` that the code mentions count."""
    if isinstance(value, torch.Tensor | torch.optim.Optimizer | types.ModuleType | type) or depth < 0:
        return
    if plain(value) is not ABSENT:
        yield path, show(plain(value))
    elif isinstance(value, functools.partial):
        yield from _describe(path, value.func, (), depth)
        for key, argument in (*enumerate(value.args), *value.keywords.items()):
            yield from _describe(f"{path}.{key}", argument, _mentioned(value.func), depth - 1)
    elif isinstance(value, types.MethodType):
        yield from _describe(path, value.__func__, (), depth)
        yield from _describe(f"{path}.self", value.__self__, _mentioned(value.__func__), depth - 1)
    elif isinstance(value, types.FunctionType):
        if is_script_code(value):
            yield from _function(path, value, depth)
    elif depth == _DEEPEST:  # a callable object, whose attributes are in the scheduler's state
        yield from _describe(path, type(value).__call__, (), depth)
    else:
        held = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for key in names:
            for stored in (key, f"_{key}"):  # the second is what a property mostly returns
                if stored in held:
                    yield from _describe(f"{path}.{key}", held[stored], names, depth - 1)


def _function(path: str, function: types.FunctionType, depth: int) -> Iterator[tuple[str, str]]:
    code, names = function.__code__, _mentioned(function)
    yield f"the {_CODE} of {path}", digest(_outline(code))
    used = {name: function.__globals__[name] for name in names if name in function.__globals__}
    used.update(
        zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    )
    used.update(function.__kwdefaults__ or {})
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not bound yet
            used[name] = cell.cell_contents
    for name, value in used.items():
        yield from _describe(f"{path}.{name}", value, names, depth - 1)


def _mentioned(function: Any) -> list[str]:
    def within(code: types.CodeType) -> Iterator[str]:
        yield from code.co_names
        for constant in code.co_consts:
            yield from (
                within(constant) if isinstance(constant, types.CodeType) else [constant] * (type(constant) is str)
            )

    return list(dict.fromkeys(within(function.__code__))) if hasattr(function, "__code__") else []


def _outline(code: types.CodeType) -> Any:
    """What the code does, wherever in its file it stands."""
    constants = [
        _outline(c) if isinstance(c, types.CodeType) else sorted(map(repr, c)) if isinstance(c, frozenset) else c
        for c in code.co_consts
    ]
    return code.co_code, code.co_names, constants
