"""The script's own frames on a stack, and the loops that they are in."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Any

from safelaunch.frameworks import framework_packages

LIBRARIES = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib"))
_OUR_REFERENCES = 3  # the frame's, our variable's and the argument's. One more is the script's, from `locals()`
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)

Loop = ast.For | ast.While | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def script_frames(frame: FrameType) -> list[FrameType]:
    """Innermost first. The script may be an installed package: then it is the one that called us."""
    not_the_script = {"safelaunch", *framework_packages()}
    frames = [found for found, _ in traceback.walk_stack(frame) if _package(found) not in not_the_script]
    frames = [found for found in frames if not found.f_code.co_filename.startswith("<")]
    return [f for f in frames if _package(f) == _package(frames[0]) or not f.f_code.co_filename.startswith(LIBRARIES)]


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def values_in(frame: FrameType, names: Sequence[str]) -> dict[str, Any]:
    if not names:
        return {}
    own = frame.f_locals
    found = {name: own.get(name, frame.f_globals.get(name)) for name in names}
    # Before Python 3.13 a function's frame keeps this copy, and with it all that the function deletes later.
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(own) is dict and sys.getrefcount(own) <= _OUR_REFERENCES:
        own.clear()
    return found


def source_of(file: str) -> str:
    return "".join(linecache.getlines(file))


@functools.cache
def _tree(file: str) -> ast.AST:
    try:
        return ast.parse(source_of(file))
    except (SyntaxError, ValueError, RecursionError):  # it has been edited since it was loaded
        return ast.Module([], [])


def loops_around(file: str, line: int) -> list[Loop]:
    """Those of the function that the line is in, outermost first."""
    found: list[Loop] = []
    node: ast.AST | None = _tree(file)
    while node is not None:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            found = []
        elif isinstance(node, (ast.For, ast.While, *_COMPREHENSIONS)):
            found.append(node)
        node = next((child for child in ast.iter_child_nodes(node) if spans(child, line)), None)
    return found


def spans(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", line + 1) <= line <= (getattr(node, "end_lineno", None) or 0)


def variables_of(loop: Loop) -> tuple[list[str], list[str]]:
    """The names that say which round the loop is in, and those of what it goes through."""
    if isinstance(loop, ast.While):
        return _names([loop.test]), []
    heads = [loop] if isinstance(loop, ast.For) else loop.generators
    return _names([head.target for head in heads]), _names([head.iter for head in heads])


def _names(expressions: list[ast.expr]) -> list[str]:
    return [node.id for expression in expressions for node in ast.walk(expression) if isinstance(node, ast.Name)]
