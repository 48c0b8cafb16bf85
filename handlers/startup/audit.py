"""What an import must not do to a process that will be forked, and the watches that show whether it did."""

from __future__ import annotations

import contextlib
import os
import random
import sys
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FrameType
from typing import Any

# Libraries ask at import whether there is a GPU. With this set, torch answers without initializing the driver.
_ASKS_FOR_A_GPU = ("torch.cuda", "PYTORCH_NVML_BASED_CUDA_CHECK")


class NotWarmError(Exception):
    """Why workers must start cold."""


@contextlib.contextmanager
def watching_variables(present: Collection[str], note: Callable[[str, str], None]) -> Iterator[None]:
    """Calls `note` with each variable that is read, and the module that reads it. `present` are those that are set."""
    kind: Any = type(os.environ)
    get, iterate = kind.__getitem__, kind.__iter__
    copiers: set[CodeType] = set()  # code that goes through all variables, which says nothing of what it uses

    def watched_iterate(environ: Any) -> Any:
        copiers.add(_caller().f_code)
        return iterate(environ)

    def watched_get(environ: Any, key: Any) -> Any:
        frame, variable = _caller(), os.fsdecode(key)
        module = frame.f_globals.get("__name__", "?")
        if (module, variable) == _ASKS_FOR_A_GPU and variable not in present:
            return "1"
        if frame.f_code not in copiers or variable not in present:
            note(variable, module)
        return get(environ, key)

    kind.__getitem__, kind.__iter__ = watched_get, watched_iterate
    try:
        yield
    finally:
        kind.__getitem__, kind.__iter__ = get, iterate


def _caller() -> FrameType:
    """Whoever is using `os.environ`."""
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return frame


@contextlib.contextmanager
def noting_generators(unseeded: list[random.Random]) -> Iterator[None]:
    """A library's own `random.Random()` would give every rank and attempt the same numbers, as names of files."""
    kind: Any = random.Random
    initialize = kind.__init__

    def noting(generator: random.Random, x: Any = None) -> None:
        initialize(generator, x)
        if x is None and type(generator) is kind:
            made.append((generator, generator.getstate()))

    made: list[tuple[random.Random, object]] = []
    kind.__init__ = noting
    try:
        yield
    finally:
        kind.__init__ = initialize
        unseeded += [generator for generator, state in made if generator.getstate() == state]


def audit_process() -> None:
    # OpenBLAS ends its threads at a fork and starts them again when needed. Threads that outlast one are the danger.
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    if names := other_threads():
        raise NotWarmError(f"an import started a thread ({names[0]}), which a fork would lose")
    if has_gpu():
        raise NotWarmError("an import initialized the GPU, which a fork cannot use")


def other_threads() -> list[str]:
    names = []
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/stat") as stat:
            name, _, fields = stat.read().partition("(")[2].rpartition(")")
            exiting = int(fields.split()[6]) & 0x4  # PF_EXITING: joined already, but still listed
            if int(task) != os.getpid() and not exiting and not name.startswith("jemalloc"):
                names.append(name)
    return names


def has_gpu() -> bool:
    torch = sys.modules.get("torch")
    return (torch is not None and (torch.cuda.is_initialized() or torch.xpu.is_initialized())) or _holds_gpu_driver()


def _holds_gpu_driver() -> bool:
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith(("/dev/nvidia-uvm", "/dev/kfd")):
                return True
    return False
