"""The private names through which imports are followed."""

from __future__ import annotations

import atexit
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any, TypeVar

T = TypeVar("T")

_MACHINERY: Any = sys.modules["_frozen_importlib"]


def around_each_load(
    before: Callable[[ModuleSpec], object], after: Callable[[ModuleSpec, object], None]
) -> Callable[[], None]:
    """Follow each module that has been found and is about to run. Returns the function that ends this.

    If `before` returns something, that is the module. Otherwise `after` gets the module, or None if it raised.
    """
    original = _MACHINERY._load_unlocked

    def _load_unlocked(spec: ModuleSpec) -> object:
        if (module := before(spec)) is None:
            try:
                module = original(spec)
            finally:
                after(spec, module)
        return module

    # Python leaves frames of this file out of tracebacks, and out of a warning's `stacklevel`.
    _load_unlocked.__code__ = _load_unlocked.__code__.replace(co_filename=original.__code__.co_filename)
    _MACHINERY._load_unlocked = _load_unlocked
    return lambda: setattr(_MACHINERY, "_load_unlocked", original)


def uncompiled(work: Callable[[], T]) -> T:
    """An import may fall between two graphs of `torch.compile`, which would try to compile our work on it."""
    if "torch._dynamo" not in sys.modules:
        return work()
    switch = sys.modules["torch"]._C._dynamo.eval_frame.set_eval_frame
    callback = switch(None)
    try:
        return work()
    finally:
        switch(callback)


def raw_environment() -> dict[bytes, bytes]:
    """The live table behind `os.environ`, which can be compared in a microsecond."""
    return getattr(sys.modules["os"].environ, "_data", {})


def note_filters_changed() -> None:
    warnings._filters_mutated()  # type: ignore[attr-defined]


def exit_handlers() -> int:
    return atexit._ncallbacks()


def process_groups() -> dict[str, Any] | None:
    """The namespace of the functions that know this process's rank."""
    module = sys.modules.get("torch.distributed.distributed_c10d")
    return vars(module) if module is not None else None
