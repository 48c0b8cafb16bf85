"""Writes the safetensors format: the length of a JSON header, the header, and the tensors' bytes with no gaps."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Mapping
from typing import BinaryIO

import torch

from .errors import DamagedError, UsageError
from .tensors import dtype_name, host_memory
from .weights import LazyTensor

_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_INSTEAD = "give OUT another ending, and add --model-only, for a torch file"


def write(file: BinaryIO, tensors: Mapping[str, LazyTensor | torch.Tensor], metadata: Mapping[str, str]) -> None:
    """The format has no aliases, so tied weights are written once for each key. Raises UsageError before it writes."""
    lazy = {key: _as_lazy(key, tensor) for key, tensor in tensors.items()}
    keys = sorted(lazy, key=lambda key: -lazy[key].dtype.itemsize)  # so that each is aligned for a reader that maps it
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    ends = [0]
    for key in keys:
        dtype, shape, _ = lazy[key]
        if (code := _DTYPES.get(dtype_name(dtype))) is None:
            raise UsageError(f"{key} is of type {dtype_name(dtype)}, which safetensors cannot hold; {_INSTEAD}")
        ends.append(ends[-1] + math.prod(shape) * dtype.itemsize)
        header[key] = {"dtype": code, "shape": shape, "data_offsets": ends[-2:]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    position = 0
    for key, end in zip(keys, ends[1:], strict=True):
        for part in lazy[key].parts():
            if (part := part.contiguous()).numel():
                position += file.write(host_memory(part))
        if position != end:
            raise DamagedError(f"its parts of {key} do not add up to that tensor")


def _as_lazy(key: str, tensor: LazyTensor | torch.Tensor) -> LazyTensor:
    if isinstance(tensor, LazyTensor):
        return tensor
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or hasattr(tensor, "__tensor_flatten__"):
        raise UsageError(f"{key} is not a plain dense tensor, so safetensors cannot hold it; {_INSTEAD}")
    return LazyTensor(tensor.dtype, tuple(tensor.shape), lambda: iter([tensor.detach().resolve_conj().resolve_neg()]))
