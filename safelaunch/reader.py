"""Reads tensors and records out of a checkpoint that has been verified."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from .checkpoint import Chunk, TensorEntry, rank_key, read_index, read_manifest, record_key
from .errors import DamagedError
from .journal import Record
from .tensors import dtype_named, host_memory


class Reader:
    """The checkpoint as `rank` sees it: its own copy of a tensor comes before the common one."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self.index = read_index(folder)
        self.rank, self.bytes_read = rank, 0
        self._descriptors: dict[str, int] = {}

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def entry(self, key: str) -> TensorEntry | None:
        return self.index.tensors.get(rank_key(self.rank, key)) or self.index.tensors.get(key)

    def record(self, rank: int) -> Record:
        packed = self.read(record_key(rank))
        return Record.unpack(bytes(host_memory(packed)))

    def read(self, key: str) -> torch.Tensor:
        """The whole tensor, on the host, in the memory format that it was saved in."""
        entry = self._require(key)
        dtype = dtype_named(entry.dtype)
        if len(entry.chunks) == 1:
            tensor = torch.empty_strided(entry.shape, entry.chunks[0].strides, dtype=dtype, device="cpu")
        else:
            tensor = torch.empty(entry.shape, dtype=dtype, device="cpu")
        self.read_into(key, tensor, (0,) * tensor.dim())
        return tensor

    def read_into(self, key: str, target: torch.Tensor, offsets: Sequence[int]) -> None:
        """Fill `target` with the box of the saved tensor that starts at `offsets`."""
        target, filled = target.detach(), 0
        for chunk in self._require(key).chunks:
            if target.is_cpu and (chunk.offsets, chunk.sizes, chunk.strides) == (
                tuple(offsets),
                target.shape,
                target.stride(),
            ):
                self._fill(target, chunk)
                filled += target.numel()
            else:
                filled += self._copy_overlap(target, offsets, chunk)
        if filled != target.numel():
            raise DamagedError(f"{self.folder} holds {filled} of the {target.numel()} elements of {key}")

    def _copy_overlap(self, target: torch.Tensor, offsets: Sequence[int], chunk: Chunk) -> int:
        inside_target, inside_chunk = [], []
        for offset, length, chunk_offset, chunk_length in zip(
            offsets, target.shape, chunk.offsets, chunk.sizes, strict=True
        ):
            low, high = max(offset, chunk_offset), min(offset + length, chunk_offset + chunk_length)
            if low >= high:
                return 0
            inside_target.append(slice(low - offset, high - offset))
            inside_chunk.append(slice(low - chunk_offset, high - chunk_offset))
        source = torch.empty_strided(chunk.sizes, chunk.strides, dtype=target.dtype, device="cpu")
        self._fill(source, chunk)
        return target[tuple(inside_target)].copy_(source[tuple(inside_chunk)]).numel()

    def _fill(self, tensor: torch.Tensor, chunk: Chunk) -> None:
        if chunk.file not in self._descriptors:
            self._descriptors[chunk.file] = os.open(self.folder / chunk.file, os.O_RDONLY)
        memory, position = host_memory(tensor), chunk.data
        if len(memory) != chunk.nbytes:
            raise DamagedError(f"a chunk of {chunk.nbytes} bytes in {self.folder} cannot fill {len(memory)} bytes")
        while memory:
            length = os.preadv(self._descriptors[chunk.file], [memory], position)
            if not length:
                raise DamagedError(f"{self.folder / chunk.file} ends early")
            memory, position = memory[length:], position + length
            self.bytes_read += length

    def _require(self, key: str) -> TensorEntry:
        if (entry := self.entry(key)) is None:
            raise DamagedError(f"{self.folder} has no tensor {key}")
        return entry
