"""Copies of the global generators' states, cheap enough to take at every step."""

from __future__ import annotations

import array
import random
import sys
from typing import Any

import torch

from safelaunch.tensors import from_bytes, host_memory, memory_at

State = dict[str, Any]

_TWISTER_BYTES = 625 * 4  # 624 words and a position
_OBJECT_HEADER = object.__basicsize__
_ACCELERATORS = {"cuda": torch.cuda, "xpu": torch.xpu}


def generator_state(generator: torch.Generator) -> bytes:
    state = generator.get_state()
    return host_memory(state).tobytes()


def set_generator_state(generator: torch.Generator, state: bytes) -> None:
    generator.set_state(from_bytes(state, "uint8", (len(state),)))


def _fields_of(instance: object) -> memoryview:
    return memory_at(id(instance) + _OBJECT_HEADER, instance.__sizeof__() - _OBJECT_HEADER)


class _Python:
    """`random.getstate` builds 625 integers. Reading the generator's memory is 30 times faster."""

    def __init__(self) -> None:
        self._generator: Any = random.getstate.__self__  # type: ignore[attr-defined]
        fields = _fields_of(self._generator)
        self._parts = fields[4:_TWISTER_BYTES], fields[:4]  # in memory the position comes first
        self._direct = b"".join(self._parts) == self._ask()

    def _ask(self) -> bytes:
        return array.array("I", random.getstate()[1]).tobytes()

    def get(self) -> tuple[bytes, float | None]:
        return b"".join(self._parts) if self._direct else self._ask(), self._generator.gauss_next

    def set(self, state: tuple[bytes, float | None]) -> None:
        random.setstate((random.Random.VERSION, tuple(array.array("I", state[0])), state[1]))


class _NumPy:
    """`get_state` takes 0.1 ms. It is needed only when the spare normal deviate or the bit generator has changed."""

    def __init__(self, module: Any) -> None:
        self._module, self._generator = module, module.get_state.__self__
        self._seen: bytes | None = None
        self._bits: Any = None
        self._words = memoryview(b"")
        # The spare deviate and the pointer to the bit generator lie in the object itself.
        self._fields = _fields_of(self._generator)
        self._spare = (0, 0.0)

    def get(self) -> Any:
        fields = self._fields.tobytes()
        if fields == self._seen:
            return self._words.tobytes(), *self._spare
        self._seen = None
        state = self._generator.get_state(legacy=False)
        if state["bit_generator"] != "MT19937":
            return state
        words = state["state"]["key"].tobytes() + array.array("i", [state["state"]["pos"]]).tobytes()
        self._spare = (state["has_gauss"], state["gauss"])
        if hasattr(self._module, "get_bit_generator"):
            self._bits = self._module.get_bit_generator()
            self._words = memory_at(self._bits.ctypes.state_address, _TWISTER_BYTES)
            if self._words.tobytes() == words:
                self._seen = fields
        return words, *self._spare

    def set(self, state: Any) -> None:
        if not isinstance(state, dict):
            *key, position = array.array("I", state[0])
            state = ("MT19937", key, position, *state[1:])
        self._generator.set_state(state)


_python = _Python()
_numpy: _NumPy | None = None


def _numpy_generator() -> _NumPy:
    global _numpy
    if _numpy is None:
        import numpy.random

        _numpy = _NumPy(numpy.random)
    return _numpy


def host_state() -> State:
    state: State = {"torch": generator_state(torch.default_generator), "python": _python.get()}
    if "numpy.random" in sys.modules:
        state["numpy"] = _numpy_generator().get()
    return state


def global_state() -> State:
    state = host_state()
    for name, runtime in _ACCELERATORS.items():
        # Empty until the runtime starts. A script may use any device without making it the current one.
        if generators := runtime.default_generators:
            state[name] = [generator_state(generator) for generator in generators]
    return state


def set_state(state: State) -> None:
    set_generator_state(torch.default_generator, state["torch"])
    _python.set(state["python"])
    if "numpy" in state:
        _numpy_generator().set(state["numpy"])
    for name, runtime in _ACCELERATORS.items():
        if name in state and runtime.is_available():
            runtime.init()  # or a queued `manual_seed` would run after us
            for generator, saved in zip(runtime.default_generators, state[name], strict=False):
                set_generator_state(generator, saved)
