"""Pickling of small state. Large tensors are left out and referred to by number.

Checkpoints name the two `_load` functions of this module, so they are part of the format.
"""

from __future__ import annotations

import io
import marshal
import pickle
from collections.abc import Callable
from typing import Any

import torch

from .tensors import dtype_name, from_bytes, host_memory

Resolve = Callable[[int, str], torch.Tensor]


def _load_small(data: bytes, dtype: str, shape: tuple[int, ...], device: str) -> torch.Tensor:
    return from_bytes(data, dtype, shape).to(device)


def _load_large(number: int, device: str) -> torch.Tensor:
    raise pickle.UnpicklingError("this state refers to a checkpoint's tensors; read it with smallstate.loads")


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, is_large: Callable[[torch.Tensor], bool]) -> None:
        super().__init__(file, protocol=5)
        self._is_large = is_large
        self.large: list[torch.Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if self._is_large(value):
            self.large.append(value)
            return _load_large, (len(self.large) - 1, value.device.type)
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided or value.is_quantized:
            return NotImplemented
        host = value.detach().cpu().contiguous()
        return _load_small, (bytes(host_memory(host)), dtype_name(host.dtype), tuple(host.shape), value.device.type)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, resolve: Resolve, on_host: bool) -> None:
        super().__init__(io.BytesIO(data))
        self._resolve, self._on_host = resolve, on_host

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name == _load_large.__name__:
            return lambda number, device: self._resolve(number, self._available(device))
        if module == __name__ and name == _load_small.__name__:
            return lambda data, dtype, shape, device: _load_small(data, dtype, shape, self._available(device))
        return super().find_class(module, name)

    def _available(self, device: str) -> str:
        return "cpu" if self._on_host or not torch.get_device_module(device).is_available() else device


def dumps(state: Any, is_large: Callable[[torch.Tensor], bool]) -> tuple[bytes, list[torch.Tensor]]:
    try:
        marshal.dumps(state)  # the quickest way to learn that it holds built-in types only
    except ValueError:
        pass
    else:
        return pickle.dumps(state, 5), []
    file = io.BytesIO()
    pickler = _Pickler(file, is_large)
    pickler.dump(state)
    return file.getvalue(), pickler.large


def loads(data: bytes, resolve: Resolve, *, on_host: bool = False) -> Any:
    """`resolve(number, device type)` supplies each large tensor."""
    return _Unpickler(data, resolve, on_host).load()
