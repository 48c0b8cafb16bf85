"""Reads of device memory that a commit queues and does not wait for, and their way into its pickles.

A pickle is made at once, since the objects in it change. Where a device's value belongs it gets a placeholder: a
unique byte string. Once the value has arrived, opcodes of the same length take its place, so that the frames of the
pickle stay valid, and so do those of any pickle around it. The result loads as if the value had been there all along.
"""

from __future__ import annotations

import itertools
import os
import pickle
import struct
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from safelaunch.smallstate import before_read
from safelaunch.tensors import byte_view, host_memory

from ..torch_adapter import scaler_state

T = TypeVar("T")
Fetch = Callable[[Callable[[], torch.Tensor]], torch.Tensor]  # queues a copy of some bytes, and returns its target

_PREFIX = os.urandom(8)
_NAME_BYTES = 16
_NUMBERS = {torch.float32: "f", torch.float64: "d", torch.int32: "i", torch.int64: "q"}
_names = itertools.count()


class _Thread(threading.local):
    reads: LateReads | None = None


_thread = _Thread()


class LateReads:
    def __init__(
        self,
        fetch: Fetch,
        takes: Callable[[torch.Tensor], bool],
        ready: Callable[[torch.Tensor], None] = lambda _: None,
    ) -> None:
        """`takes` says whether a tensor is one for `fetch`. `ready` is called before any other is read at once."""
        self._fetch, self._takes, self._ready = fetch, takes, ready
        self._targets: list[torch.Tensor] = []
        self._values: list[bytes] | None = None
        self._placeholders: dict[bytes, tuple[int, str]] = {}  # the read, and its format if it is a number

    @property
    def have_arrived(self) -> bool:
        return self._values is not None

    def during(self, capture: Callable[[], T]) -> T:
        """Call `capture`, in which this module's functions give placeholders."""
        before, _thread.reads = _thread.reads, self
        token = before_read.set(self._ready)
        try:
            return capture()
        finally:
            before_read.reset(token)
            _thread.reads = before

    def read(self, source: Callable[[], torch.Tensor]) -> int:
        """Queue a read of the bytes that `source` makes on the device. Returns its number."""
        self._targets.append(self._fetch(source))
        return len(self._targets) - 1

    def placeholder(self, tensor: torch.Tensor, number_format: str = "") -> bytes | None:
        if not tensor.numel() or not self._takes(tensor):
            self._ready(tensor)
            return None
        name = _PREFIX + next(_names).to_bytes(_NAME_BYTES - len(_PREFIX), "little")
        read = self.read(lambda: byte_view(tensor.detach().resolve_conj().resolve_neg().contiguous()))
        self._placeholders[name] = read, number_format
        return name + bytes(tensor.nbytes)

    def arrive(self) -> None:
        """The device has done the reads. Their memory is free for others afterwards."""
        self._values = [bytes(host_memory(target)) for target in self._targets]

    def value(self, read: int) -> bytes:
        assert self._values is not None
        return self._values[read]

    def fill(self, data: bytes) -> bytes:
        """A pickle with the values in it. Raises RuntimeError if it has a placeholder of other reads."""
        if (at := data.find(_PREFIX)) < 0:
            return data
        filled = bytearray(data)
        while at >= 0:
            if (found := self._placeholders.get(data[at : at + _NAME_BYTES])) is None:
                raise RuntimeError("the state has a stand-in for a device's value that belongs to another commit")
            value = self.value(found[0])
            head, end = _bytes_head(_NAME_BYTES + len(value)), at + _NAME_BYTES + len(value)
            if data[at - len(head) : at] != head:
                raise RuntimeError("the state has a stand-in for a device's value that is not in a pickle")
            opcodes = _number(struct.unpack(found[1], value)[0]) if found[1] else _bytes_head(len(value)) + value
            spare = end - at + len(head) - len(opcodes) - 3
            filled[at - len(head) : end] = opcodes + _bytes_head(spare) + bytes(spare) + pickle.POP
            at = data.find(_PREFIX, end)
        return bytes(filled)

    def fill_all(self, captured: Any) -> Any:
        """`fill` for each pickle in what a slot has captured."""
        if type(captured) is tuple:
            return tuple(map(self.fill_all, captured))
        return self.fill(captured) if type(captured) is bytes else captured


def _bytes_head(length: int) -> bytes:
    return pickle.SHORT_BINBYTES + bytes([length]) if length < 256 else pickle.BINBYTES + length.to_bytes(4, "little")


def _number(value: float) -> bytes:
    if isinstance(value, int):
        return pickle.LONG1 + b"\x08" + value.to_bytes(8, "little", signed=True)
    return pickle.BINFLOAT + struct.pack(">d", value)


def current() -> LateReads | None:
    """The reads of the commit that this thread is capturing, if it has a device."""
    return _thread.reads


def tensor_bytes(tensor: torch.Tensor) -> bytes | None:
    """For `smallstate.dumps`, where the pickle goes into this commit and is not kept for another."""
    return None if (reads := _thread.reads) is None else reads.placeholder(tensor)


def number(tensor: torch.Tensor) -> Any:
    """`tensor.item()`, for a value that goes into this commit's pickles and nowhere else."""
    if (reads := _thread.reads) is None:
        return tensor.item()
    if tensor.is_floating_point() and tensor.dtype not in _NUMBERS:
        tensor = tensor.float()
    is_known = tensor.numel() == 1 and tensor.dtype in _NUMBERS and type(tensor) is torch.Tensor
    return (is_known and reads.placeholder(tensor, _NUMBERS[tensor.dtype])) or tensor.item()


def state_of(owner: Any) -> Any:
    """`owner.state_dict()`, for this commit's pickles. That of a gradient scaler would wait for its device twice."""
    return (_thread.reads is not None and scaler_state(owner, number)) or owner.state_dict()


def as_committed(capture: Callable[[], T], takes: Callable[[torch.Tensor], bool] = lambda t: not t.is_cpu) -> T:
    """What a slot's `capture` gives, byte for byte as a commit on a device would record it. It waits for the device."""
    reads = LateReads(lambda source: source().cpu(), takes)
    captured = reads.during(capture)
    reads.arrive()
    filled: T = reads.fill_all(captured)
    return filled
