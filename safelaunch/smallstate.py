"""Pickling of small state. Large tensors are left out and referred to by number.

Checkpoints name the `_load` functions of this module, so they are part of the format.
"""

from __future__ import annotations

import io
import marshal
import pickle
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

import torch

from .tensors import dtype_name, from_bytes, host_memory

Resolve = Callable[[int, str], torch.Tensor]
Read = Callable[[torch.Tensor], "bytes | None"]
Link = tuple[str, bool]  # the key of a weight or buffer, and whether a tensor is that very object or a view of it

_PARAMETER, _TRAINED = 1, 2  # the bits of a tensor's role

# Is given each tensor whose memory is about to be pickled, also through a NumPy view. A queued copy may write to it.
before_read: ContextVar[Callable[[torch.Tensor], None] | None] = ContextVar("before_read", default=None)


class Neighbours(Protocol):
    """The other protected objects. A pickle names them, and holds no copy."""

    def name_of(self, value: object) -> str | None: ...

    def link_of(self, tensor: torch.Tensor) -> Link | None: ...


def _in_role(tensor: torch.Tensor, role: int) -> torch.Tensor:
    if role & _PARAMETER:
        return torch.nn.Parameter(tensor.detach(), requires_grad=bool(role & _TRAINED))
    return tensor.detach().requires_grad_() if role else tensor


def _load_small(
    data: bytes, dtype: str, shape: tuple[int, ...], device: str, role: int = 0, link: Link | None = None
) -> torch.Tensor:
    return _in_role(from_bytes(data, dtype, shape).to(device), role)


def _load_large(number: int, device: str, role: int = 0, link: Link | None = None) -> torch.Tensor:
    raise pickle.UnpicklingError("this state refers to a checkpoint's tensors; read it with smallstate.loads")


def _load_protected(name: str) -> object:
    raise pickle.UnpicklingError("this state refers to another protected object; read it with smallstate.loads")


def _tensor_under(value: object) -> torch.Tensor | None:
    numpy = sys.modules.get("numpy")
    while numpy is not None and isinstance(value, numpy.ndarray):
        value = value.base
    return value if isinstance(value, torch.Tensor) else None


def _is_built_in(state: Any) -> bool:
    """The quickest way to learn it. NumPy's arrays pass too."""
    try:
        marshal.dumps(state)
    except ValueError:
        return False
    return True


class _Pickler(pickle.Pickler):
    def __init__(
        self, file: io.BytesIO, is_large: Callable[[torch.Tensor], bool], neighbours: Neighbours | None, read: Read
    ) -> None:
        super().__init__(file, protocol=5)
        self._is_large, self._neighbours, self._read = is_large, neighbours, read
        self._ready = before_read.get()
        self.large: list[torch.Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            if self._ready is not None and (owner := _tensor_under(value)) is not None:
                self._ready(owner)
            name = self._neighbours and self._neighbours.name_of(value)
            return (_load_protected, (name,)) if name else NotImplemented
        if value.is_nested or value.is_meta:
            return NotImplemented
        if self._is_large(value):
            self.large.append(value)
            return _load_large, (len(self.large) - 1, value.device.type, *self._ties(value))
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided or value.is_quantized:
            return NotImplemented
        if (data := self._read(value)) is None:
            if self._ready is not None:
                self._ready(value)
            host = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
            data = bytes(host_memory(host))
        return _load_small, (data, dtype_name(value.dtype), tuple(value.shape), value.device.type, *self._ties(value))

    def _ties(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        role = _PARAMETER * isinstance(tensor, torch.nn.Parameter) + _TRAINED * (
            tensor.requires_grad and tensor.is_leaf
        )
        link = self._neighbours and self._neighbours.link_of(tensor)
        return (role, link) if role or link else ()


class _Unpickler(pickle.Unpickler):
    def __init__(
        self,
        data: bytes,
        resolve: Resolve,
        on_host: bool,
        named: Callable[[str], object] | None,
        linked: Callable[[Link], torch.Tensor | None] | None,
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._resolve, self._on_host, self._named, self._linked = resolve, on_host, named, linked

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name == _load_large.__name__:
            return self._large
        if module == __name__ and name == _load_small.__name__:
            return self._small
        if module == __name__ and name == _load_protected.__name__ and self._named is not None:
            return self._named
        return super().find_class(module, name)

    def _live(self, link: Link | None) -> torch.Tensor | None:
        return self._linked(link) if link is not None and self._linked is not None else None

    def _large(self, number: int, device: str, role: int = 0, link: Link | None = None) -> torch.Tensor:
        live = self._live(link)
        return _in_role(self._resolve(number, self._available(device)), role) if live is None else live

    def _small(
        self, data: bytes, dtype: str, shape: tuple[int, ...], device: str, role: int = 0, link: Link | None = None
    ) -> torch.Tensor:
        live = self._live(link)
        return _load_small(data, dtype, shape, self._available(device), role) if live is None else live

    def _available(self, device: str) -> str:
        return "cpu" if self._on_host or not torch.get_device_module(device).is_available() else device


def dumps(
    state: Any,
    is_large: Callable[[torch.Tensor], bool],
    neighbours: Neighbours | None = None,
    read: Read = lambda _: None,
) -> tuple[bytes, list[torch.Tensor]]:
    """`read` may supply what is pickled for a small tensor's bytes."""
    if before_read.get() is None and _is_built_in(state):
        return pickle.dumps(state, 5), []
    file = io.BytesIO()
    pickler = _Pickler(file, is_large, neighbours, read)
    pickler.dump(state)
    return file.getvalue(), pickler.large


def loads(
    data: bytes,
    resolve: Resolve,
    *,
    on_host: bool = False,
    named: Callable[[str], object] | None = None,
    linked: Callable[[Link], torch.Tensor | None] | None = None,
) -> Any:
    """`resolve(number, device type)` supplies each large tensor, and `named` each other protected object.

    `linked` may supply the live weight or buffer that a tensor was. Without it the tensor comes back as a copy.
    """
    return _Unpickler(data, resolve, on_host, named, linked).load()
