"""Reads tensors and records out of a checkpoint."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from .catalog import CatalogEntry, CatalogReader
from .checkpoint import Chunk, rank_key, record_key
from .errors import DamagedError
from .folder_storage import FILE_SYSTEM
from .journal import Record
from .pages import prefer_huge_pages
from .storage import Storage
from .tensors import dtype_named, host_memory, is_view_with_sign
from .tiers import CheckpointFiles, StorageTier

Storages = Callable[[Path], Storage]  # gives the storage that a location is on


def only_folders(path: Path) -> Storage:
    return FILE_SYSTEM


class Reader:
    """The checkpoint as `rank` sees it: its own copy of a tensor comes before the common one."""

    def __init__(self, source: Path | CheckpointFiles, rank: int, storages: Storages = only_folders) -> None:
        """`storages` also leads to what a framework keeps beside the checkpoint, in its run directory."""
        if isinstance(source, Path):
            source = CheckpointFiles(source, [StorageTier(source, storages(source))])
        self.files = files = source
        self.storages = storages
        self.folder, self.manifest, self.rank = files.folder, files.manifest, rank
        self.catalog = CatalogReader(self.folder, self.manifest, files)
        self.facts = self.catalog.facts
        self._differing = frozenset(self.facts.differing)

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.files.close()

    @property
    def bytes_read(self) -> int:
        return self.files.bytes_read

    def entry(self, key: str) -> CatalogEntry | None:
        return self.catalog.entry(self._own(key))

    def _own(self, key: str) -> str:
        if key not in self._differing:
            return key
        return own if self.catalog.entry(own := rank_key(self.rank, key)) else key

    def chunks(self, key: str) -> Iterator[Chunk]:
        shape = self.require(key).shape
        return self.catalog.chunks(self._own(key), (0,) * len(shape), shape)

    def record(self, rank: int) -> Record:
        packed = self.read(record_key(rank))
        return Record.unpack(bytes(host_memory(packed)))

    def read(self, key: str) -> torch.Tensor:
        """The whole tensor, on the host, in the memory format that it was saved in."""
        entry = self.require(key)
        dtype = dtype_named(entry.dtype)
        if len(first := list(itertools.islice(self.chunks(key), 2))) == 1:
            tensor = torch.empty_strided(entry.shape, first[0].strides, dtype=dtype, device="cpu")
            if first[0].sizes == entry.shape:
                self._fill(tensor, first[0])
                return tensor
        else:
            tensor = torch.empty(entry.shape, dtype=dtype, device="cpu")
        self.read_into(key, tensor, (0,) * tensor.dim())
        return tensor

    def read_into(self, key: str, target: torch.Tensor, offsets: Sequence[int]) -> None:
        """Fill `target` with the box of the saved tensor that starts at `offsets`."""
        self.require(key)
        target = target.detach()
        chunks = self.catalog.chunks(self._own(key), offsets, target.shape)
        filled = sum(self._copy_overlap(target, offsets, chunk) for chunk in chunks)
        if filled != target.numel():
            raise DamagedError(f"{self.folder} holds {filled} of the {target.numel()} elements of {key}")

    def slabs(self, key: str, nbytes: int, rows: range | None = None) -> Iterator[torch.Tensor]:
        """The tensor, or these of its rows, in parts of about that size. One that was saved transposed is one part."""
        entry, chunks = self.require(key), list(self.chunks(key))
        dtype, shape = dtype_named(entry.dtype), entry.shape
        if not shape or not all(map(_lies_in_rows, chunks)):
            yield self.read(key) if rows is None else self.read(key)[rows.start : rows.stop]
            return
        rows = range(shape[0]) if rows is None else rows
        height = max(1, nbytes // max(1, math.prod(shape[1:]) * dtype.itemsize))
        for top in rows[::height]:
            bottom = min(top + height, rows.stop)
            slab = torch.empty((bottom - top, *shape[1:]), dtype=dtype, device="cpu")
            self.read_into(key, slab, (top, *[0] * len(shape[1:])))
            yield slab

    def _copy_overlap(self, target: torch.Tensor, offsets: Sequence[int], chunk: Chunk) -> int:
        """Returns how many elements of `target`, a box that begins at `offsets`, the chunk has filled."""
        direct = target.is_cpu and not is_view_with_sign(target)
        if direct and (chunk.offsets, chunk.sizes, chunk.strides) == (tuple(offsets), target.shape, target.stride()):
            self._fill(target, chunk)
            return target.numel()
        if chunk.sizes and _lies_in_rows(chunk):  # under another sharding, the other rows are other ranks'
            chunk = _rows_of(chunk, offsets[0], offsets[0] + target.shape[0])
        inside_target, inside_chunk = [], []
        for offset, length, chunk_offset, chunk_length in zip(
            offsets, target.shape, chunk.offsets, chunk.sizes, strict=True
        ):
            low, high = max(offset, chunk_offset), min(offset + length, chunk_offset + chunk_length)
            inside_target.append(slice(low - offset, high - offset))
            inside_chunk.append(slice(low - chunk_offset, high - chunk_offset))
        with torch.inference_mode(target.is_inference()):
            part = target[tuple(inside_target)]
            if direct and (part.shape, part.stride()) == (chunk.sizes, chunk.strides):
                self._fill(part, chunk)
            else:
                source = torch.empty_strided(chunk.sizes, chunk.strides, dtype=target.dtype, device="cpu")
                self._fill(source, chunk)
                part.copy_(source[tuple(inside_chunk)])
        return part.numel()

    def _fill(self, tensor: torch.Tensor, chunk: Chunk) -> None:
        if len(memory := host_memory(tensor)) != chunk.nbytes:
            raise DamagedError(f"a chunk of {chunk.nbytes} bytes in {self.folder} cannot fill {len(memory)} bytes")
        prefer_huge_pages(tensor.data_ptr(), chunk.nbytes)
        self.files.read_into(chunk.file, chunk.data, memory)

    def require(self, key: str) -> CatalogEntry:
        if (entry := self.entry(key)) is None:
            raise DamagedError(f"{self.folder} has no tensor {key}")
        return entry


def _lies_in_rows(chunk: Chunk) -> bool:
    """Whether its rows lie one after the other."""
    return chunk.sizes[0] <= 1 or chunk.strides[0] == math.prod(chunk.sizes[1:])


def _rows_of(chunk: Chunk, top: int, bottom: int) -> Chunk:
    """What a chunk that lies in rows has of these rows of its tensor, which it overlaps."""
    first, row_bytes = chunk.offsets[0], chunk.nbytes // chunk.sizes[0]
    top, bottom = max(top, first), min(bottom, first + chunk.sizes[0])
    offsets, sizes = (top, *chunk.offsets[1:]), (bottom - top, *chunk.sizes[1:])
    data, nbytes = chunk.data + (top - first) * row_bytes, (bottom - top) * row_bytes
    return dataclasses.replace(chunk, offsets=offsets, sizes=sizes, data=data, nbytes=nbytes)
