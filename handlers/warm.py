"""Imports the heavy libraries into the template, and audits whether a fork of it is as good as a fresh process."""

from __future__ import annotations

import builtins
import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from safelaunch import codec
from safelaunch.checkpoint import Index, Manifest
from safelaunch.messages import Message, Prepare

from .lightning_adapter import PACKAGES
from .scan import HEAVY, Findings, scan, shadowed
from .torch_adapter import COMPILER_IMPORTS, LAZY_IMPORTS

# Read at import where we cannot watch: by native code, or by a loop over the whole environment.
_UNSEEN = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "BLIS_", "NUMEXPR_", "NPY_", "DNNL_", "ONEDNN_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "C10_", "GLOG_", "KINETO_", "TQDM_", "FSSPEC_"),
)
_READ_LATER = ("TORCH_NCCL_", "TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TORCH_CUDA_ARCH_LIST")

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "JSM_NAMESPACE_RANK")
# Modules that keep the rank in `rank_zero_only.rank` at import, and the variables that they take it from.
_RANK_ZERO_MODULES = {
    "torchmetrics.utilities.prints": ("LOCAL_RANK",),
    "lightning.fabric.utilities.rank_zero": _RANK_VARIABLES,
    "lightning_fabric.utilities.rank_zero": _RANK_VARIABLES,
}
_OF_A_WORKER = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "RUN_ID", "RESTART_COUNT", "MAX_RESTARTS")
_OURS = ("safelaunch.handlers.guard", "safelaunch.handlers.errorhandler")
_FOR_LIGHTNING = (
    "safelaunch.handlers.lightning_callback",
    "safelaunch.handlers.lightning_entry",
    "fsspec.implementations.chained",
)


class NotWarmError(Exception):
    """Why workers must start cold."""


@dataclass(frozen=True)
class Reading:
    value: str | None
    module: str
    library: str | None  # the import of the script's that leads to it; None for what torch imports on first use


class Warmth:
    """What the template has imported, and which variables those imports depended on."""

    def __init__(self) -> None:
        self._start = dict(os.environ)
        self._readings: dict[str, Reading] = {}
        self._exported: dict[str, str] = {}
        self._roots: set[str] = set()

    def prepare(self, order: Prepare) -> None:
        """Raises NotWarmError."""
        gc.disable()  # the imports make little garbage, and looking for it takes a fifth of their time
        found = scan(order.program)
        if found.libraries or found.foreign or order.preload:
            for name in ("torch", *found.libraries):
                self._load(name, name.partition(".")[0], required=name == "torch")
            for name in order.preload:
                self._load(name, name.partition(".")[0], required=True)
            for name in _FOR_LIGHTNING if any(package in sys.modules for package in PACKAGES) else ():
                self._load(name, None, required=False)
            for name in (*LAZY_IMPORTS, "numpy.random", *_OURS):
                self._load(name, None, required=False)
        if (own := shadowed(order.program)) is not None:
            raise NotWarmError(f"the script's folder has its own `{own}`, and another is already imported")
        self._audit_script(found)
        _audit_process()
        if found.compiles and order.compiler:
            self._load_compiler(found)
        _fill_caches()
        gc.freeze()  # or each worker's first collection would copy every page of the template
        gc.enable()

    def _load_compiler(self, found: Findings) -> None:
        """It is not worth a cold start, so if it spoils this template, the agent starts another without it."""
        known = set(self._readings)
        try:
            for name in COMPILER_IMPORTS:
                self._load(name, None, required=False)
            self._audit_script(found)
            _audit_process()
        except NotWarmError:
            os._exit(1)
        if any(variable.endswith(_OF_A_WORKER) for variable in self._readings.keys() - known):
            os._exit(1)

    def _load(self, name: str, library: str | None, *, required: bool) -> None:
        before = dict(os.environ)
        parent = sys.modules.get(name.rpartition(".")[0])
        if name not in sys.modules and (parent is None or hasattr(parent, "__path__")):
            try:
                with self._watching(library):
                    importlib.import_module(name)
            except Exception as error:
                # `from a import b` need not name a module, and a script may do without an optional library.
                if required or not isinstance(error, ImportError):
                    raise NotWarmError(f"importing {name} failed ({type(error).__name__}: {error})") from error
        if library is not None:
            self._roots.add(library)
            self._exported.update({key: value for key, value in os.environ.items() if before.get(key) != value})

    @contextlib.contextmanager
    def _watching(self, library: str | None) -> Iterator[None]:
        kind: Any = type(os.environ)
        get, iterate = kind.__getitem__, kind.__iter__
        copiers: set[CodeType] = set()  # code that goes through all variables, which says nothing of what it uses

        def watched_iterate(environ: Any) -> Any:
            copiers.add(_caller().f_code)
            return iterate(environ)

        def watched_get(environ: Any, key: Any) -> Any:
            frame, variable = _caller(), os.fsdecode(key)
            module = frame.f_globals.get("__name__", "?")
            copied = frame.f_code in copiers and variable in self._start
            if not copied and variable not in _RANK_ZERO_MODULES.get(module, ()):
                self._readings.setdefault(variable, Reading(self._start.get(variable), module, library))
            return get(environ, key)

        kind.__getitem__, kind.__iter__ = watched_get, watched_iterate
        try:
            yield
        finally:
            kind.__getitem__, kind.__iter__ = get, iterate

    def _reading(self, variable: str) -> Reading | None:
        if variable in self._readings:
            return self._readings[variable]
        if "torch" in self._roots and variable.startswith(_UNSEEN) and not variable.startswith(_READ_LATER):
            return Reading(self._start.get(variable), "torch", "torch")
        return None

    def _audit_script(self, found: Findings) -> None:
        for variable, (imported, value) in found.variables.items():
            reading = self._reading(variable)
            if reading is None or (value is not None and value == reading.value):
                continue
            if reading.library not in imported:
                raise NotWarmError(f"the script sets {variable}, which {reading.module} reads when it is imported")

    def conflict(self, environment: Mapping[str, str]) -> str | None:
        """Why a process with these variables would have imported the libraries differently."""
        for variable in {*environment, *self._start} - {"PYTHONHASHSEED"}:
            reading, value = self._reading(variable), environment.get(variable)
            if (
                reading is not None
                and value != reading.value
                and (value is None or value != self._exported.get(variable))
            ):
                return f"{reading.module} reads {variable} when it is imported, and a worker has another value for it"
        return None

    def become_worker(self, environment: Mapping[str, str], start_again: Callable[[str], None]) -> None:
        """In a fresh fork: take on the worker's variables, and repair what was read from the template's."""
        os.environ.clear()
        os.environ.update({**environment, **self._exported})
        _repair_ranks()
        if self._roots:
            self._check_at_first_import(start_again)

    def _check_at_first_import(self, start_again: Callable[[str], None]) -> None:
        """The scan misses variables that are set by computed names, or by `load_dotenv`. This does not."""
        original, watched, armed = builtins.__import__, self._roots | HEAVY, True

        def importing(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
            nonlocal armed
            importer = (globals or {}).get("__name__", "").partition(".")[0]
            by_script = importer not in watched and importer != "safelaunch"
            if armed and not level and by_script and name.partition(".")[0] in watched:
                armed = False
                if builtins.__import__ is importing:
                    builtins.__import__ = original
                if (reason := self.conflict(os.environ)) is not None:
                    start_again(reason)
                _repair_ranks()
            return original(name, globals, locals, fromlist, level)

        builtins.__import__ = importing


def _fill_caches() -> None:
    """What every worker would otherwise work out for itself."""
    codec.prepare(*Message.kinds.values(), Manifest, Index)
    if (torch := sys.modules.get("torch")) is not None:
        torch.manual_seed(torch.seed())  # it reads source files, for a stack that it keeps. Each worker seeds again


def _caller() -> FrameType:
    """Whoever is using `os.environ`."""
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return frame


def _repair_ranks() -> None:
    for name, variables in _RANK_ZERO_MODULES.items():
        if (module := sys.modules.get(name)) is not None:
            module.rank_zero_only.rank = next((int(os.environ[v]) for v in variables if v in os.environ), 0)


def _audit_process() -> None:
    # OpenBLAS ends its threads at a fork and starts them again when needed. Threads that outlast one are the danger.
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    names = []
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/stat") as stat:
            name, _, fields = stat.read().partition("(")[2].rpartition(")")
            exiting = int(fields.split()[6]) & 0x4  # PF_EXITING: joined already, but still listed
            if int(task) != os.getpid() and not exiting and not name.startswith("jemalloc"):
                names.append(name)
    if names:
        raise NotWarmError(f"an import started a thread ({names[0]}), which a fork would lose")
    torch = sys.modules.get("torch")
    if (torch is not None and (torch.cuda.is_initialized() or torch.xpu.is_initialized())) or _holds_gpu_driver():
        raise NotWarmError("an import initialized the GPU, which a fork cannot use")


def _holds_gpu_driver() -> bool:
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith(("/dev/nvidia-uvm", "/dev/kfd")):
                return True
    return False
