"""Runs the user's program in a worker, as `python` would have run it."""

from __future__ import annotations

import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from typing import Any

from safelaunch.frameworks import frameworks
from safelaunch.messages import Program
from safelaunch.seeds import derive_seed

from ..failure import capture
from .seeding import seed_generators

# Set with PYTHONHASHSEED when we chose that seed, which is for this interpreter and not for the script's children.
OUR_HASH_SEED = "SAFELAUNCH_HASH_SEED"


def main() -> None:
    """A cold start: the arguments are the mode, the target and the target's arguments."""
    if os.environ.pop(OUR_HASH_SEED, None):
        del os.environ["PYTHONHASHSEED"]
    mode: Any = sys.argv[1]
    run(Program(mode, sys.argv[2], tuple(sys.argv[3:])))


def run(program: Program) -> None:
    if (agent := capture.connect()) is None:
        sys.exit("safelaunch: this worker could not reach its agent")
    seed_generators(derive_seed(agent.welcome.seed, agent.rank))
    capture.install()
    for framework in frameworks():
        if framework.name not in agent.welcome.frameworks_off:
            framework.install(agent.welcome.nodes)
    sys.argv = [program.target, *program.arguments]
    if (directory := first_path_entry(program)) is not None:
        sys.path.insert(0, directory)
    capture.run(lambda: _execute(program))


def first_path_entry(program: Program) -> str | None:
    if program.mode == "script" and _is_application(program.target):
        return os.path.abspath(program.target)
    if program.mode == "run_path" or getattr(sys.flags, "safe_path", False):
        return None
    return os.getcwd() if program.mode == "module" else os.path.dirname(os.path.realpath(program.target))


def _is_application(path: str) -> bool:
    """A folder or a zip file, with a `__main__.py`."""
    return pkgutil.get_importer(os.path.abspath(path)) is not None


def _execute(program: Program) -> None:
    # The module object stays, since multiprocessing already knows it as `__mp_main__`.
    namespace = vars(sys.modules["__main__"])
    namespace.pop("sys", None)
    run_module_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    if program.mode == "module":
        run_module_as_main(program.target)
    elif program.mode == "run_path":
        runpy.run_path(program.target, run_name="__main__")
    elif _is_application(program.target):
        run_module_as_main("__main__", alter_argv=False)
    else:
        path = os.path.join(os.getcwd(), program.target)
        with open(path, "rb") as file:
            compiled = pkgutil.read_code(file) if path.endswith(".pyc") else None
            code = compiled or compile(file.read(), path, "exec", dont_inherit=True)
        loader = SourceFileLoader("__main__", path)
        namespace.update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
        exec(code, namespace)
