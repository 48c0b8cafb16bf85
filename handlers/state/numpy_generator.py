"""Copies the state of NumPy's global generator from its memory, where that is seen to agree with `get_state`.

From a cold cache `get_state` takes 0.1 ms, and reading the memory 0.005 ms. A step needs two copies, one for its
commit and one for its witness, and the whole witness may cost 0.1 ms. Nothing is ever written to that memory.
"""

from __future__ import annotations

import array
import functools
from typing import Any

from safelaunch.tensors import memory_at

_TWISTER_BYTES = 625 * 4  # 624 words and a position
_OBJECT_HEADER = object.__basicsize__


class NumPyGenerator:
    """NumPy's global generator. `get_state` is called only when its spare deviate or bit generator has changed."""

    def __init__(self, module: Any) -> None:
        self._module, self._generator = module, module.get_state.__self__
        # The spare deviate and the pointer to the bit generator lie in the object itself. Only a change is looked for.
        self._fields = memory_at(id(self._generator) + _OBJECT_HEADER, self._generator.__sizeof__() - _OBJECT_HEADER)
        # The fields as they were, the words' memory, the spare deviate, and the bit generator that keeps that memory.
        # One tuple, since a thread that prefetches batches reads the state too.
        self._known: tuple[bytes, memoryview, tuple[int, float], object] | None = None

    def get(self) -> Any:
        fields, known = self._fields.tobytes(), self._known
        if known is not None and known[0] == fields:
            return known[1].tobytes(), *known[2]
        state = self._generator.get_state(legacy=False)
        if state["bit_generator"] != "MT19937":
            return state
        words = state["state"]["key"].tobytes() + array.array("i", [state["state"]["pos"]]).tobytes()
        spare, self._known = (state["has_gauss"], state["gauss"]), None
        if hasattr(self._module, "get_bit_generator"):
            bits = self._module.get_bit_generator()
            memory = memory_at(bits.ctypes.state_address, _TWISTER_BYTES)
            if memory.tobytes() == words and self._fields.tobytes() == fields:
                self._known = fields, memory, spare, bits
        return words, *spare

    def set(self, state: Any) -> None:
        if not isinstance(state, dict):
            *key, position = array.array("I", state[0])
            state = ("MT19937", key, position, *state[1:])
        self._generator.set_state(state)


@functools.cache
def global_numpy_generator() -> NumPyGenerator:
    import numpy.random

    return NumPyGenerator(numpy.random)
