"""Copies of the global generators' states, cheap enough to take at every step."""

from __future__ import annotations

import random
import struct
import sys
from typing import Any

import torch

from safelaunch.tensors import from_bytes, memory_at

from ..gc_pause import without_gc
from .numpy_generator import global_numpy_generator

State = dict[str, Any]

_TWISTER = struct.Struct("625I")  # 624 words and a position
_ACCELERATORS = {"cuda": torch.cuda, "xpu": torch.xpu}


def generator_state(generator: torch.Generator) -> bytes:
    state = without_gc(generator.get_state)  # torch makes the tensor while it holds the generator's lock
    return memory_at(state.data_ptr(), state.numel()).tobytes()


def set_generator_state(generator: torch.Generator, state: bytes) -> None:
    generator.set_state(from_bytes(state, "uint8", (len(state),)))


def _python_state() -> tuple[bytes, float | None]:
    _, words, spare_deviate = random.getstate()
    return _TWISTER.pack(*words), spare_deviate


def _set_python_state(state: tuple[bytes, float | None]) -> None:
    random.setstate((random.Random.VERSION, _TWISTER.unpack(state[0]), state[1]))


def host_state() -> State:
    state: State = {"torch": generator_state(torch.default_generator), "python": _python_state()}
    if "numpy.random" in sys.modules:
        state["numpy"] = global_numpy_generator().get()
    return state


def global_state() -> State:
    state = host_state()
    for name, runtime in _ACCELERATORS.items():
        # Empty until the runtime starts. A script may use any device without making it the current one.
        if generators := runtime.default_generators:
            state[name] = [generator_state(generator) for generator in generators]
    return state


def moved(before: State, now: State | None = None) -> bool:
    """Whether any of the global generators in `before` has drawn since."""
    now = global_state() if now is None else now
    # NumPy's other bit generators give dictionaries of arrays, which `!=` cannot compare.
    return any(
        repr(state) != repr(now[name]) if isinstance(state, dict) else state != now[name]
        for name, state in before.items()
    )


def set_state(state: State) -> None:
    set_generator_state(torch.default_generator, state["torch"])
    _set_python_state(state["python"])
    if "numpy" in state:
        global_numpy_generator().set(state["numpy"])
    for name, runtime in _ACCELERATORS.items():
        if name in state and runtime.is_available():
            runtime.init()  # or a queued `manual_seed` would run after us
            for generator, saved in zip(runtime.default_generators, state[name], strict=False):
                set_generator_state(generator, saved)
