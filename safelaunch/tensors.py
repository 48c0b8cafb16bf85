"""Tensors as raw bytes."""

from __future__ import annotations

import ctypes

import torch

_view_of_address = ctypes.pythonapi["PyMemoryView_FromMemory"]
_view_of_address.argtypes = (ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)
_view_of_address.restype = ctypes.py_object
_WRITABLE = 0x200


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


def byte_view(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's stretch of memory as bytes. Nothing is copied and no kernel runs."""
    return tensor.detach().as_strided((span(tensor),), (1,)).view(torch.uint8)


def host_memory(tensor: torch.Tensor) -> memoryview:
    """A dense host tensor's memory. The caller keeps the tensor alive.

    `Tensor.numpy` would need NumPy, and would forbid resizing the storage for good, which FSDP does.
    """
    if not tensor.nbytes:
        return memoryview(bytearray())
    view: memoryview = _view_of_address(tensor.data_ptr(), tensor.nbytes, _WRITABLE)
    return view


def from_bytes(data: bytes | memoryview, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype_named(dtype), device="cpu")
    host_memory(tensor)[:] = data
    return tensor
