"""Copies of the global generators' states, cheap enough to take at every step."""

from __future__ import annotations

import array
import ctypes
import random
import sys
from typing import Any

import torch

from safelaunch.tensors import from_bytes, host_memory

State = dict[str, Any]

_TWISTER_BYTES = 625 * 4  # 624 words and a position
_OBJECT_HEADER = object.__basicsize__
_ACCELERATORS = ("cuda", "xpu")


def generator_state(generator: torch.Generator) -> bytes:
    state = generator.get_state()
    return bytes(host_memory(state))


def set_generator_state(generator: torch.Generator, state: bytes) -> None:
    generator.set_state(from_bytes(state, "uint8", (len(state),)))


class _Python:
    """`random.getstate` builds 625 integers. Reading the generator's memory is 30 times faster."""

    def __init__(self) -> None:
        self._generator: Any = random.getstate.__self__  # type: ignore[attr-defined]
        self._direct = self._generator.__sizeof__() >= _OBJECT_HEADER + _TWISTER_BYTES and self._read() == self._ask()

    def _ask(self) -> bytes:
        return array.array("I", random.getstate()[1]).tobytes()

    def _read(self) -> bytes:
        memory = ctypes.string_at(id(self._generator) + _OBJECT_HEADER, _TWISTER_BYTES)
        return memory[4:] + memory[:4]

    def get(self) -> tuple[bytes, float | None]:
        return self._read() if self._direct else self._ask(), self._generator.gauss_next

    def set(self, state: tuple[bytes, float | None]) -> None:
        random.setstate((random.Random.VERSION, tuple(array.array("I", state[0])), state[1]))


class _NumPy:
    """`get_state` takes 0.1 ms. It is needed only when the spare normal deviate or the bit generator has changed."""

    def __init__(self, module: Any) -> None:
        self._module, self._generator = module, module.get_state.__self__
        self._seen: bytes | None = None
        self._bits: Any = None
        self._address = 0
        self._spare = (0, 0.0)

    def get(self) -> Any:
        # The spare deviate and the pointer to the bit generator lie in the object itself.
        fields = ctypes.string_at(id(self._generator) + _OBJECT_HEADER, self._generator.__sizeof__() - _OBJECT_HEADER)
        if fields == self._seen:
            return ctypes.string_at(self._address, _TWISTER_BYTES), *self._spare
        self._seen = None
        state = self._generator.get_state(legacy=False)
        if state["bit_generator"] != "MT19937":
            return state
        words = state["state"]["key"].tobytes() + array.array("i", [state["state"]["pos"]]).tobytes()
        self._spare = (state["has_gauss"], state["gauss"])
        if hasattr(self._module, "get_bit_generator"):
            self._bits = self._module.get_bit_generator()
            self._address = self._bits.ctypes.state_address
            if ctypes.string_at(self._address, _TWISTER_BYTES) == words:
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
    for name in _ACCELERATORS:
        # Empty until the runtime starts. A script may use any device without making it the current one.
        if generators := getattr(torch, name).default_generators:
            state[name] = [generator_state(generator) for generator in generators]
    return state


def set_state(state: State) -> None:
    set_generator_state(torch.default_generator, state["torch"])
    _python.set(state["python"])
    if "numpy" in state:
        _numpy_generator().set(state["numpy"])
    for name in _ACCELERATORS:
        if name in state and (runtime := getattr(torch, name)).is_available():
            runtime.init()  # or a queued `manual_seed` would run after us
            for generator, saved in zip(runtime.default_generators, state[name], strict=False):
                set_generator_state(generator, saved)
