"""Large state: held by reference, watched for changes, and written out on request."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
import xxhash

from safelaunch.errors import NotFiniteError
from safelaunch.messages import Piece, Stored, Written
from safelaunch.tensorfile import FileWriter, aligned, contiguous_strides
from safelaunch.tensors import byte_view, dtype_name, host_memory, is_dense, is_finite

from .devices import BLOCK_BYTES, Devices
from .torch_adapter import is_dtensor, local_offsets, local_part, version_of

SAMPLE_BYTES = 16
SMALL_BYTES = 1 << 16
_THREADED_COPY_BYTES = 1 << 24  # torch uses all the rank's threads, but takes longer to start

_OPTIMIZER_STRIDE = 31  # a prime, so that it meets each kind of tensor that an optimizer keeps for a parameter

_address_of = torch.Tensor.data_ptr


class ChangedError(Exception):
    """The tensor of this key is not what was committed."""


def _window_start(tensor: torch.Tensor, length: int) -> int:
    return (tensor.nbytes - length) // 32 * 16 if is_dense(tensor) else 0


@dataclass(frozen=True)
class Held:
    key: str
    tensor: torch.Tensor
    # Weights and optimizer tensors must be finite. A buffer may be a mask, and DDP rewrites it with the same values.
    kind: Literal["weight", "optimizer", "buffer", "other"]


def is_raw(tensor: torch.Tensor) -> bool:
    """Whether the tensor is simply a stretch of memory. Sparse, quantized and wrapper tensors are pickled instead."""
    tensor = local_part(tensor)
    return (
        tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_meta or torch.nn.parameter.is_lazy(tensor))
        and not hasattr(tensor, "__tensor_flatten__")
    )


def is_large(tensor: torch.Tensor) -> bool:
    return is_raw(tensor) and (is_dtensor(tensor) or tensor.nbytes > SMALL_BYTES)


class Windows:
    """Reads one stretch of bytes from each of many tensors, in a time that does not depend on their sizes.

    The tensors of each device must be together in the list.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], devices: Devices, most: int | None) -> None:
        self._tensors, self._devices, self._most = list(tensors), devices, most
        self.aim()

    def length(self, tensor: torch.Tensor) -> int:
        if self._most is None:
            return tensor.nbytes
        return min(self._most, tensor.nbytes) if is_dense(tensor) else min(tensor.element_size(), tensor.nbytes)

    def moved(self) -> bool:
        """Whether any tensor's memory is elsewhere than at the last `aim`, as after `tensor.data = other`."""
        return list(map(_address_of, self._tensors)) != self._addresses

    def read(self) -> bytes:
        """For the training thread, if the tensors have not moved."""
        return b"".join([self._devices.gather(remote) if remote else b"".join(host) for host, remote in self._groups])

    def read_aside(self) -> bytes:
        """For a rescue, once `moved` has said no."""
        gather = self._devices.gather_aside
        return b"".join([gather(remote) if remote else b"".join(host) for host, remote in self._groups])

    def aim(self) -> None:
        self._addresses = list(map(_address_of, self._tensors))
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]  # or a view could outlive its memory
        self._devices.prepare(self._tensors)
        self._groups: list[tuple[list[memoryview], list[torch.Tensor]]] = []
        for _, group in itertools.groupby(self._tensors, key=lambda tensor: tensor.device):
            host, remote = [], []
            for tensor in group:
                dense, length = is_dense(tensor), self.length(tensor)
                start = _window_start(tensor, length)
                if self._devices.is_remote(tensor):
                    remote.append(byte_view(tensor)[start : start + length])
                else:
                    host.append(host_memory(tensor if dense else byte_view(tensor))[start : start + length])
            self._groups.append((host, remote))


class LargeState:
    def __init__(self, held: Sequence[Held], devices: Devices) -> None:
        self._devices = devices
        first: dict[int, Held] = {}
        aliases: dict[str, list[str]] = {}
        for item in sorted(held, key=lambda item: str(item.tensor.device)):
            aliases.setdefault(first.setdefault(id(item.tensor), item).key, []).append(item.key)
        self._held = {item.key: item for item in first.values()}
        self._local = {key: local_part(item.tensor) for key, item in self._held.items()}
        # An optimizer's scalars count steps, and cannot part from the tensors beside them.
        self._sampled = {key for key, item in self._held.items() if item.kind != "optimizer" or item.tensor.dim()}
        self._windows = Windows([t for key, t in self._local.items() if key in self._sampled], devices, SAMPLE_BYTES)
        devices.prepare(self._local.values())
        self._sharded = [(item.tensor, self._local[key]) for key, item in self._held.items() if is_dtensor(item.tensor)]
        # An update changes an optimizer's tensors throughout, which a sample shows. Inference mode counts no versions.
        self._versioned = {
            key: item.tensor
            for key, item in self._held.items()
            if item.kind != "optimizer" and not item.tensor.is_inference()
        }
        # Each look at a tensor is a cache miss or two. Weights are swapped through `.data` one by one, so a commit
        # looks at all their addresses. An optimizer's tensors move together if at all, so a few of them will do.
        few = [key for key, item in self._held.items() if item.kind == "optimizer"][::_OPTIMIZER_STRIDE]
        others = [key for key, item in self._held.items() if item.kind != "optimizer"]
        self._watched = [self._local[key] for key in (*others, *few)]
        self._addresses = list(map(_address_of, self._watched))
        self._versioned_tensors = list(self._versioned.values())
        self._versions: list[int] = []
        self._samples = b""
        self.digests: dict[str, str] = {}
        self.pieces = tuple(self._describe(key, tuple(aliases[key][1:])) for key in self._held)
        self._pieces = {piece.key: piece for piece in self.pieces}
        starts = itertools.accumulate((piece.sampled for piece in self.pieces), initial=0)
        self._sample_at = dict(zip(self._pieces, starts, strict=False))
        self._elsewhere: tuple[dict[str, torch.Tensor], Windows] | None = None

    def _describe(self, key: str, aliases: tuple[str, ...]) -> Piece:
        whole, local = self._held[key].tensor, self._local[key]
        return Piece(
            key,
            dtype_name(local.dtype),
            tuple(whole.shape),
            local_offsets(whole),
            tuple(local.shape),
            local.nbytes,
            self._windows.length(local) if key in self._sampled else 0,
            self._held[key].kind in ("weight", "optimizer") and (local.is_floating_point() or local.is_complex()),
            aliases,
        )

    def stamp(self) -> bytes | None:
        """Note the present state as the committed one and return its samples. None if `pieces` is out of date."""
        if self._sharded and any(local_part(whole) is not local for whole, local in self._sharded):
            return None
        if (addresses := list(map(_address_of, self._watched))) != self._addresses:
            self._addresses = addresses
            if any(
                (piece.sizes, piece.dtype) != (local.shape, dtype_name(local.dtype))
                for piece, local in zip(self.pieces, self._local.values(), strict=True)
            ):
                return None
            self._windows.aim()
        self._versions = list(map(version_of, self._versioned_tensors))
        self._samples = self._windows.read()
        return self._samples

    def changed(self, *, values_only: bool = False) -> str | None:
        """The key of a tensor that is no longer what `stamp` saw. Safe while the training stream is stuck."""
        windows = self._windows if self._elsewhere is None else self._elsewhere[1]
        if windows.moved():
            return None if values_only else "a tensor's memory"
        samples, position = windows.read_aside(), 0
        for piece in self.pieces if samples != self._samples else ():
            if samples[position : position + piece.sampled] != self._samples[position : position + piece.sampled]:
                return piece.key
            position += piece.sampled
        if values_only:
            return None
        for (key, tensor), version in zip(self._versioned.items(), self._versions, strict=True):
            if version_of(tensor) != version and not self._is_constant_buffer(key):
                return key
        return None

    def _is_constant_buffer(self, key: str) -> bool:
        return self._held[key].kind == "buffer" and self.digests.get(key) == self.digest(key)

    def digest(self, key: str) -> str:
        digest = xxhash.xxh3_64()
        for block in self._devices.blocks(self._source(key)):
            digest.update(host_memory(block))
        return digest.hexdigest()

    def write(self, path: Path, keys: Sequence[str]) -> Written:
        scratch = torch.empty(BLOCK_BYTES, dtype=torch.uint8, device="cpu")
        with FileWriter(path) as file:
            for key in keys:
                piece = self._pieces[key]
                with contextlib.closing(self._checked_blocks(piece, scratch)) as blocks:
                    file.add_tensor(key, piece.dtype, piece.sizes, self.strides(key), piece.nbytes, blocks)
            return file.finish()

    def copy_into(self, memory: memoryview, keys: Sequence[str]) -> tuple[Stored, ...] | None:
        """For a snapshot, on the training thread. None if these are no longer the pieces, or do not fit."""
        if any(key not in self._pieces for key in keys):
            return None
        starts = list(itertools.accumulate((aligned(self._pieces[key].nbytes) for key in keys), initial=0))
        if starts[-1] > len(memory):
            return None
        for key, start in zip(keys, starts, strict=False):
            tensor = self._source(key)
            tensor, target = tensor if is_dense(tensor) else tensor.contiguous(), memory[start : start + tensor.nbytes]
            if tensor.is_cpu and tensor.nbytes < _THREADED_COPY_BYTES:
                target[:] = host_memory(tensor)
            else:
                torch.frombuffer(target, dtype=torch.uint8).copy_(byte_view(tensor))
        return tuple(Stored(key, self.strides(key), start, start) for key, start in zip(keys, starts, strict=False))

    def strides(self, key: str) -> tuple[int, ...]:
        tensor = self._local[key]
        return tensor.stride() if is_dense(tensor) else contiguous_strides(tensor.shape)

    def _checked_blocks(self, piece: Piece, scratch: torch.Tensor) -> Generator[memoryview, None, None]:
        """The main thread runs on, and may swap weights in and out again. So what is checked is what is written."""
        tensor, memory = self._source(piece.key), host_memory(scratch)
        start, position, sample = _window_start(tensor, piece.sampled), 0, b""
        for block in self._devices.blocks(tensor):
            data = memory[: len(block)]
            data[:] = host_memory(block)
            sample += data[max(0, start - position) : max(0, start + piece.sampled - position)]
            position += len(data)
            if piece.finite and not is_finite(scratch[: len(data)].view(tensor.dtype)):
                raise NotFiniteError(piece.key)
            yield data
        at = self._sample_at[piece.key]
        if sample != self._samples[at : at + piece.sampled]:
            raise ChangedError(piece.key)

    def _source(self, key: str) -> torch.Tensor:
        return self._local[key] if self._elsewhere is None else self._elsewhere[0][key]

    def redirect(self, places: Mapping[int, torch.Tensor] | None) -> None:
        """The committed values of the tensors with these ids are, for now, in other tensors. None undoes it."""
        if places is None:
            self._elsewhere = None
        else:
            sources = {key: places.get(id(item.tensor), self._local[key]) for key, item in self._held.items()}
            sampled = [tensor for key, tensor in sources.items() if key in self._sampled]
            self._elsewhere = sources, Windows(sampled, self._devices, SAMPLE_BYTES)
