"""Imports the heavy libraries into the template, and audits whether a fork of it is as good as a fresh process."""

from __future__ import annotations

import functools
import gc
import importlib
import os
import random
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from safelaunch import codec
from safelaunch.checkpoint import Index, Manifest
from safelaunch.frameworks import frameworks
from safelaunch.messages import Cold, Message, Prepare, Program

from ..control import link
from ..control.remarks import remark
from ..torch_adapter import COMPILER_IMPORTS, LAZY_IMPORTS
from .audit import NotWarmError, audit_process, noting_generators, watching_variables
from .bootstrap import first_path_entry
from .origins import Origins, before_each_import
from .scan import HEAVY, Findings, scan, with_parents

# Read at import where we cannot watch: by native code, or by a loop over the whole environment.
_UNSEEN = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "BLIS_", "NUMEXPR_", "NPY_", "DNNL_", "ONEDNN_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "C10_", "GLOG_", "KINETO_", "TQDM_", "FSSPEC_"),
)
_READ_LATER = ("TORCH_NCCL_", "TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TORCH_CUDA_ARCH_LIST")

# Modules that keep the rank in `rank_zero_only.rank` at import, and the variables that they take it from.
_RANK_ZERO_MODULES = {
    "torchmetrics.utilities.prints": ("LOCAL_RANK",),
    **{name: variables for framework in frameworks() for name, variables in framework.rank_keepers().items()},
}
_OF_A_WORKER = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "RUN_ID", "RESTART_COUNT", "MAX_RESTARTS")
_OURS = ("safelaunch.handlers.guard", "safelaunch.handlers.failure.errorhandler")


@dataclass(frozen=True)
class VariableReading:
    value: str | None
    module: str
    library: str | None  # the import of the script's that leads to it; None for what torch imports on first use


class Warmth:
    """What the template has imported, and which variables those imports depended on."""

    def __init__(self) -> None:
        self._start = dict(os.environ)
        self._readings: dict[str, VariableReading] = {}
        self._read_by: dict[str, dict[str, VariableReading]] = {}  # for each import of the script's, by variable
        self._unseeded: list[random.Random] = []
        self._exported: dict[str, str] = {}
        self._roots: set[str] = set()
        self._origins = Origins()

    def prepare(self, order: Prepare) -> None:
        """Raises NotWarmError."""
        gc.disable()  # the imports make little garbage, and looking for it takes a fifth of their time
        found = scan(order.program)
        if found.libraries or found.foreign or order.preload:
            for name in ("torch", *found.libraries):
                for step in with_parents(name):
                    self._load(step, step, required=step == "torch")
            for name in order.preload:
                self._load(name, name.partition(".")[0], required=True)
            for_frameworks = [name for framework in frameworks() for name in framework.preloads()]
            for name in (*for_frameworks, *LAZY_IMPORTS, "numpy.random", *_OURS):
                self._load(name, None, required=False)
        self._audit_path(order.program, found)
        self._audit_script(found)
        audit_process()
        on_use = [name for framework in frameworks() for name in framework.imported_on_use()]
        if (extras := [*(COMPILER_IMPORTS if found.compiles else ()), *on_use]) and order.compiler:
            self._load_extras(extras, order.program, found)
        _fill_caches()
        gc.freeze()  # or each worker's first collection would copy every page of the template
        gc.enable()

    def _load_extras(self, names: Sequence[str], program: Program, found: Findings) -> None:
        """If these spoil the template, exit: the agent starts one without them."""
        known = set(self._readings)
        try:
            for name in names:
                self._load(name, None, required=False)
            self._audit_path(program, found)
            self._audit_script(found)
            audit_process()
        except NotWarmError:
            os._exit(1)
        if any(variable.endswith(_OF_A_WORKER) for variable in self._readings.keys() - known):
            os._exit(1)

    def _load(self, name: str, library: str | None, *, required: bool) -> None:
        before = dict(os.environ)
        parent = sys.modules.get(name.rpartition(".")[0])
        if name not in sys.modules and (parent is None or hasattr(parent, "__path__")):
            try:
                watching = watching_variables(self._start, functools.partial(self._note, library))
                with watching, noting_generators(self._unseeded), self._origins.recording(name):
                    importlib.import_module(name) if required else _import_or_get(name)
            except Exception as error:
                # `from a import b` need not name a module, and a script may do without an optional library.
                if required or not isinstance(error, ImportError):
                    raise NotWarmError(f"importing {name} failed ({type(error).__name__}: {error})") from error
        if library is not None:
            self._roots.add(library.partition(".")[0])
            self._exported.update({key: value for key, value in os.environ.items() if before.get(key) != value})

    def _note(self, library: str | None, variable: str, module: str) -> None:
        if variable not in _RANK_ZERO_MODULES.get(module, ()):
            reading = VariableReading(self._start.get(variable), module, library)
            self._readings.setdefault(variable, reading)
            if library is not None:
                self._read_by.setdefault(library, {}).setdefault(variable, reading)

    def _reading(self, variable: str) -> VariableReading | None:
        if variable in self._readings:
            return self._readings[variable]
        if "torch" in self._roots and variable.startswith(_UNSEEN) and not variable.startswith(_READ_LATER):
            return VariableReading(self._start.get(variable), "torch", "torch")
        return None

    def _audit_path(self, program: Program, found: Findings) -> None:
        for folder in filter(None, (first_path_entry(program), *found.folders)):
            for module, file in self._origins.shadowed([folder, *sys.path]).items():
                raise NotWarmError(_has_its_own(module, file))
        for module in filter(self._origins.has_settled, found.seeded):
            raise NotWarmError(_has_its_own(module, "sys.modules"))
        if found.builds_folder and self._roots:
            raise NotWarmError(
                "the script makes a folder, and then puts one that we cannot look into first on sys.path"
            )

    def _audit_script(self, found: Findings) -> None:
        for variable, (imported, value) in found.variables.items():
            later = (readings.get(variable) for readings in self._read_by.values())
            for reading in filter(None, (self._reading(variable), *later)):
                if (value is None or value != reading.value) and reading.library not in imported:
                    raise NotWarmError(f"the script sets {variable}, which {reading.module} reads when it is imported")

    def conflict(self, environment: Mapping[str, str]) -> str | None:
        """Why a process with these variables would have imported the libraries differently."""
        variables = {*environment, *self._start}
        return self._conflict(environment, {variable: self._reading(variable) for variable in variables})

    def _conflict(self, environment: Mapping[str, str], readings: Mapping[str, VariableReading | None]) -> str | None:
        for variable, reading in readings.items():
            value = environment.get(variable)
            if (
                reading is not None
                and variable != "PYTHONHASHSEED"
                and value != reading.value
                and (value is None or value != self._exported.get(variable))
            ):
                return f"{reading.module} reads {variable} when it is imported, and a worker has another value for it"
        return None

    def expect(self, successors: Mapping[str, Sequence[object]]) -> None:
        """The template has learned modules, which put these in the place of preloaded packages."""
        self._origins.expect(successors)

    def become_worker(self, environment: Mapping[str, str], start_again: Callable[[str], None]) -> None:
        """In a fresh fork: take on the worker's variables, and repair what was read from the template's."""
        os.environ.clear()
        os.environ.update({**environment, **self._exported})
        _repair_ranks()
        for generator in self._unseeded:
            generator.seed()
        if self._roots:
            self._check_imports(start_again)

    def _check_imports(self, start_again: Callable[[str], None]) -> None:
        """Audit the script's imports as they run, since the scan misses variables and paths that are computed."""
        watched, first = self._roots | HEAVY, True

        def check(name: str, members: Sequence[str], importer: str) -> None:
            nonlocal first
            names = [name]
            if name.partition(".")[0] in watched and importer not in watched and importer != "safelaunch":
                if first:
                    first = False
                    if (reason := self.conflict(os.environ)) is not None:
                        start_again(reason)
                    _repair_ranks()
                    self._read_by.pop("torch", None)  # any library may have imported it
                names += [f"{name}.{member}" for member in members]
                for library in (*with_parents(name), *names[1:]):
                    self._check_variables(library, start_again)
            for imported in names:
                for module, place in self._origins.claim(imported, importer).items():
                    self._give_way(module, place, start_again)

        before_each_import(check)

    def _check_variables(self, library: str, start_again: Callable[[str], None]) -> None:
        """At the script's first import of `library`, before which it may have set more of them."""
        if (reason := self._conflict(os.environ, self._read_by.pop(library, {}))) is None:
            return
        if _may_start_again():
            start_again(reason)
        else:
            _warn(reason, "It keeps the value from the launch")

    def _give_way(self, module: str, place: str, start_again: Callable[[str], None]) -> None:
        reason = _has_its_own(module, place)
        if _may_start_again():
            start_again(reason)
        elif module != "torch" and module not in sys.stdlib_module_names:
            self._origins.evict(module)
            _warn(reason, "The script gets its own, but preloaded libraries keep the other")


def _may_start_again() -> bool:
    """Later, that would repeat steps, or leave the other ranks waiting."""
    agent = link.current()
    return agent is not None and not agent.has_begun and threading.current_thread() is threading.main_thread()


def _warn(reason: str, consequence: str) -> None:
    if (agent := link.current()) is not None:
        agent.send(Cold(reason))
        remark(f"{reason}. {consequence}; --no-warm-start avoids that")


def _import_or_get(name: str) -> None:
    """`from a import b` may name no module, but an attribute that a lazy package imports when it is asked for it."""
    package, _, member = name.rpartition(".")
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name or package not in sys.modules:
            raise
        getattr(sys.modules[package], member, None)


def _has_its_own(module: str, place: str) -> str:
    return f"the script has its own `{module}` ({place}), and the template's imports did not use it"


def _fill_caches() -> None:
    """Work out once what every worker would otherwise work out for itself."""
    codec.prepare(*Message.kinds.values(), Manifest, Index)
    for framework in frameworks():
        framework.fill_caches()
    if (torch := sys.modules.get("torch")) is not None:
        torch.manual_seed(torch.seed())  # it reads source files, for a stack that it keeps. Each worker seeds again


def _repair_ranks() -> None:
    for name, variables in _RANK_ZERO_MODULES.items():
        if (module := sys.modules.get(name)) is not None:
            module.rank_zero_only.rank = next((int(os.environ[v]) for v in variables if v in os.environ), 0)
