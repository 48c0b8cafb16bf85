"""Tensors as raw bytes."""

from __future__ import annotations

import ctypes
import math
import sys

import torch


def _address_space() -> memoryview:
    """A view of all memory from address 1 on. Slicing it is many times faster than a call through ctypes."""
    from_memory = ctypes.pythonapi["PyMemoryView_FromMemory"]
    from_memory.argtypes = (ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)
    from_memory.restype = ctypes.py_object
    view: memoryview = from_memory(1, sys.maxsize, 0x200)  # PyBUF_WRITE
    return view


_MEMORY = _address_space()
_FEW_BYTES = 1 << 10  # Python sums this many sooner than torch can be called


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def span(tensor: torch.Tensor) -> int:
    """How many elements of storage lie from the tensor's first to its last."""
    if not tensor.numel():
        return 0
    return 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill their stretch of memory, in whatever order."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride != expected:
            return False
        expected *= length
    return True


def is_view_with_sign(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are its memory's conjugated or negated."""
    return tensor.is_conj() or tensor.is_neg()


def is_expanded(tensor: torch.Tensor) -> bool:
    """Whether several of the tensor's elements are one place in memory, so that torch refuses to write to it."""
    if tensor.layout != torch.strided:
        return False
    return any(length > 1 and not stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))


def overwrite(target: torch.Tensor, source: torch.Tensor) -> None:
    """Give `target` the values, shape and type of `source`. It keeps its memory if they fit."""
    fits = (target.shape, target.dtype) == (source.shape, source.dtype)
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        if fits and not is_expanded(target):
            target.copy_(source)
        elif not fits or not torch.equal(target, source.to(target.device)):
            target.data = source.detach().to(target.device, copy=True)


def byte_view(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's stretch of memory as bytes. Nothing is copied and no kernel runs."""
    return tensor.detach().as_strided((span(tensor),), (1,)).view(torch.uint8)


def host_memory(tensor: torch.Tensor) -> memoryview:
    """A dense host tensor's memory. The caller keeps the tensor alive.

    `Tensor.numpy` would need NumPy, and would forbid resizing the storage for good, which FSDP does.
    """
    if not (address := tensor.data_ptr()):
        if tensor.numel():
            raise RuntimeError("a tensor's memory has been freed")
        return memoryview(bytearray())
    return memory_at(address, tensor.nbytes)


def memory_at(address: int, nbytes: int) -> memoryview:
    return _MEMORY[address - 1 : address - 1 + nbytes]


def from_bytes(data: bytes | memoryview, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype_named(dtype), device="cpu")
    host_memory(tensor)[:] = data
    return tensor


def is_finite(values: torch.Tensor) -> bool:
    if values.is_complex():
        values = torch.view_as_real(values)
    elif values.element_size() == 1:
        values = values.float()
    # A sum is the fastest pass. It can overflow, so only a finite one settles the matter.
    return math.isfinite(values.sum().item()) or bool(values.isfinite().all())


def is_finite_memory(block: memoryview, dtype: str) -> bool:
    """`is_finite` of some bytes, which must be writable and not empty."""
    if dtype == "float32" and len(block) <= _FEW_BYTES:
        return math.isfinite(sum(block.cast("f")))
    return is_finite(torch.frombuffer(block, dtype=dtype_named(dtype)))
