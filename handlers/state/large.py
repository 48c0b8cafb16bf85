"""Large state: held by reference, watched for changes, and written out on request."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import xxhash

from safelaunch.errors import NotFiniteError
from safelaunch.messages import Piece
from safelaunch.tensorfile import contiguous_strides
from safelaunch.tensors import byte_view, dtype_name, host_memory, is_dense, is_finite_memory
from safelaunch.transfer import note_moved

from ..torch_adapter import is_dtensor, local_offsets, local_part, version_of
from .devices import Devices
from .digests import Digests
from .late import LateReads
from .shard_offsets import plain_offsets
from .windows import Windows, window_start

SAMPLE_BYTES = 16
SMALL_BYTES = 1 << 16
_THREADED_COPY_BYTES = 1 << 24  # torch uses all the rank's threads, but takes longer to start

_OPTIMIZER_STRIDE = 31  # a prime, so that it meets each kind of tensor that an optimizer keeps for a parameter

_FAMILY = re.compile(r".*?\.state\.\d+(?=\.)|.*(?=\.)|")

_address_of = torch.Tensor.data_ptr


class ChangedError(Exception):
    """The tensor of this key is not what was committed."""


class FlatShare(NamedTuple):
    """Says that a plain, flat tensor is this one of so many equal parts of a whole, as a DTensor would know itself."""

    number: int
    parts: int


def box_of(tensor: torch.Tensor, share: FlatShare | None = None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape of the whole tensor, and where in it this rank's part begins."""
    if share is None:
        return tuple(tensor.shape), plain_offsets(tensor) or local_offsets(tensor)
    return (len(tensor) * share.parts,), (len(tensor) * share.number,)


@dataclass(frozen=True)
class Held:
    key: str
    tensor: torch.Tensor
    # Weights and optimizer tensors must be finite. A buffer may be a mask, and DDP rewrites it with the same values.
    kind: Literal["weight", "optimizer", "buffer", "other"]
    share: FlatShare | None = None


def _parts(item: Held) -> int:
    """Into how many different pieces the tensor is cut, if each rank that has a piece has another."""
    tensor: Any = item.tensor
    if not is_dtensor(tensor):
        return item.share.parts if item.share is not None else 1
    cuts = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(ranks for ranks, placement in cuts if not (placement.is_replicate() or placement.is_partial()))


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


class LargeState:
    def __init__(self, held: Sequence[Held], devices: Devices, digests: Digests) -> None:
        self._devices, self._digester = devices, digests
        first: dict[int, Held] = {}
        aliases: dict[str, list[str]] = {}
        for item in sorted(held, key=lambda item: str(item.tensor.device)):
            aliases.setdefault(first.setdefault(id(item.tensor), item).key, []).append(item.key)
        self._held = {item.key: item for item in first.values()}
        self._local = {key: local_part(item.tensor) for key, item in self._held.items()}
        self._windows = Windows(list(self._local.values()), devices, SAMPLE_BYTES)
        devices.prepare(self._local.values())
        self._sharded = [(item.tensor, self._local[key]) for key, item in self._held.items() if is_dtensor(item.tensor)]
        # An update changes an optimizer's tensors throughout, which a sample shows. Inference mode counts no versions.
        self._versioned = {
            key: item.tensor
            for key, item in self._held.items()
            if item.kind != "optimizer" and not item.tensor.is_inference()
        }
        # Each look at a tensor is a cache miss or two. Weights are swapped through `.data` one by one, so a commit
        # looks at all their addresses. An optimizer's tensors move together if at all, so a few of them will do,
        # but not on a device: a read by a stale address can be an illegal access.
        few = [key for key, item in self._held.items() if item.kind == "optimizer"][::_OPTIMIZER_STRIDE]
        others = [k for k, item in self._held.items() if item.kind != "optimizer" or devices.is_remote(self._local[k])]
        self._watched = [self._local[key] for key in (*others, *few)]
        self._addresses = list(map(_address_of, self._watched))
        self._versioned_tensors = list(self._versioned.values())
        self.versions: list[int] = []  # of the counted pieces, at the last `stamp`
        self.moves = 0  # how many stamps have found a tensor's memory elsewhere
        self._samples = b""
        self.digests: dict[str, str] = {}
        self.pieces = tuple(self._describe(key, tuple(aliases[key][1:])) for key in self._held)
        self.by_key = {piece.key: piece for piece in self.pieces}
        starts = itertools.accumulate((piece.sampled for piece in self.pieces), initial=0)
        self._sample_at = dict(zip(self.by_key, starts, strict=False))
        self._elsewhere: tuple[dict[str, torch.Tensor], Windows] | None = None

    def _describe(self, key: str, aliases: tuple[str, ...]) -> Piece:
        local, (shape, offsets) = self._local[key], box_of(self._held[key].tensor, self._held[key].share)
        return Piece(
            key,
            dtype_name(local.dtype),
            shape,
            offsets,
            tuple(local.shape),
            local.nbytes,
            self._windows.length(local),
            self._held[key].kind in ("weight", "optimizer") and (local.is_floating_point() or local.is_complex()),
            aliases,
            key in self._versioned,
            _FAMILY.findall(key)[0] if self._held[key].kind == "optimizer" else "",
        )

    def tensors(self) -> dict[str, torch.Tensor]:
        return {key: item.tensor for key, item in self._held.items()}

    def places(self) -> dict[str, tuple[int, int]]:
        """The identity and the address of each counted piece's tensor."""
        return {key: (id(tensor), _address_of(self._local[key])) for key, tensor in self._versioned.items()}

    def untrained(self) -> list[Piece]:
        """The pieces on the host that get no gradient and are not an optimizer's. Frozen weights come last."""
        found = [
            key
            for key, item in self._held.items()
            if item.kind != "optimizer" and not item.tensor.requires_grad and not self._devices.is_remote(item.tensor)
        ]
        found.sort(key=lambda key: isinstance(self._held[key].tensor, torch.nn.Parameter))
        return [self.by_key[key] for key in found]

    def stamp(self) -> bool:
        """Note the present state as the committed one, but for its samples. False if `pieces` is out of date."""
        if self._sharded and any(local_part(whole) is not local for whole, local in self._sharded):
            return False
        if (addresses := list(map(_address_of, self._watched))) != self._addresses:
            self._addresses = addresses
            if any(
                (piece.sizes, piece.dtype) != (local.shape, dtype_name(local.dtype))
                for piece, local in zip(self.pieces, self._local.values(), strict=True)
            ):
                return False
            self._windows.aim()
            self.moves += 1
        self.versions = list(map(version_of, self._versioned_tensors))
        return True

    def sample(self) -> bytes:
        """Complete a `stamp`, and return its samples."""
        self._samples = self._windows.read()
        return self._samples

    def sample_late(self, reads: LateReads) -> Callable[[], bytes]:
        """Returns what does the work of `sample` once `reads` have arrived."""
        samples = self._windows.read_late(reads)

        def sample() -> bytes:
            self._samples = samples()
            return self._samples

        return sample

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
        for (key, tensor), version in zip(self._versioned.items(), self.versions, strict=True):
            if version_of(tensor) != version and not self._is_constant_buffer(key):
                return key
        return None

    def _is_constant_buffer(self, key: str) -> bool:
        return self._held[key].kind == "buffer" and self.digests.get(key) == self.digest(key)

    def digest(self, key: str) -> str:
        """For any thread: it launches no kernel."""
        if not self._by_leaves():
            return self.checksum(key)
        item = self._held[key]
        may_be_still = item.kind != "optimizer" and not item.tensor.requires_grad  # then a writer wants its checksum
        return self._digester.on_host(key, self._devices.memories(self.source(key)), may_be_still)[0]

    def device_digests(self, keys: Iterable[str]) -> dict[str, str]:
        """The `digest` of those pieces that need not come to the host for it. For the training thread."""
        return self._digester.on_devices({key: self.source(key) for key in keys}) if self._by_leaves() else {}

    def checksum(self, key: str, copy: memoryview | None = None) -> str:
        """The XXH3-128 of a piece, or of a copy of it."""
        if self._by_leaves():
            blocks = self._devices.memories(self.source(key)) if copy is None else (copy,)
            return self._digester.on_host(key, blocks, with_checksum=True)[1]
        return self._devices.digest(self.source(key), wide=True) if copy is None else xxhash.xxh3_128_hexdigest(copy)

    def checksum_for(self, key: str, digest: str) -> str | None:
        return self._digester.checksum_for(key, digest)

    def _by_leaves(self) -> bool:
        return self._digester.by_leaves(self._local.values())

    def unshared(self, world_size: int) -> frozenset[str]:
        """The pieces whose digests nothing compares. A buffer's tells whether it was rewritten with the same values."""
        held = (item for item in self._held.values() if item.kind != "buffer")
        return frozenset(item.key for item in held if _parts(item) >= world_size)

    def marks(self) -> dict[str, object]:
        """For each piece, its sample at the last `stamp`, with a weight's version. DDP moves those of buffers."""
        samples, at, versions = self._samples, self._sample_at, dict(zip(self._versioned, self.versions, strict=False))
        return {
            key: (samples[at[key] : at[key] + piece.sampled], self._held[key].kind == "weight" and versions.get(key))
            for key, piece in self.by_key.items()
        }

    def copy(self, key: str, target: memoryview) -> None:
        """Copy a piece into a snapshot, on the training thread."""
        tensor, position = self.source(key), 0
        if self._devices.is_remote(tensor):  # not directly: the target may be pinned in part, or by pages now gone
            for block in self._devices.memories(tensor):
                target[position : (position := position + len(block))] = block
            return
        tensor = tensor if is_dense(tensor) else tensor.contiguous()
        if tensor.nbytes < _THREADED_COPY_BYTES:
            target[:] = host_memory(tensor)
        else:
            torch.frombuffer(target, dtype=torch.uint8).copy_(byte_view(tensor))

    def on_main_device(self) -> frozenset[str]:
        """The dense pieces on the device that holds the most."""
        sources = {key: self.source(key) for key in self._held}
        dense = {key: t for key, t in sources.items() if self._devices.is_remote(t) and t.nbytes and is_dense(t)}
        held = Counter[torch.device]()
        for tensor in dense.values():
            held[tensor.device] += tensor.nbytes
        main = max(held, key=held.__getitem__, default=None)
        return frozenset(key for key, tensor in dense.items() if tensor.device == main)

    def source_addresses(self) -> list[int]:
        return list(map(_address_of, (self._local if self._elsewhere is None else self._elsewhere[0]).values()))

    def buffers(self) -> frozenset[str]:
        return frozenset(key for key, item in self._held.items() if item.kind == "buffer")

    def counted(self, keys: Iterable[str]) -> dict[str, torch.Tensor]:
        """Those of these pieces whose versions count, each with the tensor that has the version."""
        return {key: self._versioned[key] for key in keys if key in self._versioned}

    @property
    def samples(self) -> bytes:
        """Those of the last commit."""
        return self._samples

    def sample_place(self, key: str) -> tuple[int, slice]:
        """Where in a piece's bytes its sample begins, and where it is in `samples`."""
        at, length = self._sample_at[key], self.by_key[key].sampled
        return window_start(self.source(key), length), slice(at, at + length)

    def strides(self, key: str) -> tuple[int, ...]:
        tensor = self._local[key]
        return tensor.stride() if is_dense(tensor) else contiguous_strides(tensor.shape)

    def checked_blocks(
        self, piece: Piece, scratch: memoryview, to_write: bool = True
    ) -> Generator[memoryview, None, None]:
        """The piece's bytes, each block checked in a copy: the main thread runs on, and may swap weights meanwhile.

        Unless they are to be written, they need not be finite, and only a block with some of the sample is copied.
        """
        tensor = self.source(piece.key)
        start, position, sample = window_start(tensor, piece.sampled), 0, b""
        for data in self._devices.memories(tensor):
            window = slice(max(0, start - position), max(0, start + piece.sampled - position))
            if to_write or data[window]:
                scratch[: len(data)] = data
                data = scratch[: len(data)]
            sample += data[window]
            position += len(data)
            if to_write and piece.finite and not is_finite_memory(data, piece.dtype):
                raise NotFiniteError(piece.key)
            yield data
        at = self._sample_at[piece.key]
        if sample != self._samples[at : at + piece.sampled]:
            raise ChangedError(piece.key)

    def checked_checksum(self, piece: Piece, scratch: memoryview) -> str:
        """`checksum`, for a writer."""
        digest = xxhash.xxh3_128()
        with contextlib.closing(self.checked_blocks(piece, scratch, to_write=False)) as blocks:
            for block in blocks:
                digest.update(block)
                note_moved(len(block))
        return digest.hexdigest()

    def source(self, key: str) -> torch.Tensor:
        return self._local[key] if self._elsewhere is None else self._elsewhere[0][key]

    def redirect(self, places: Mapping[int, torch.Tensor] | None) -> None:
        """The committed values of the tensors with these ids are, for now, in other tensors. None undoes it."""
        if places is None:
            self._elsewhere = None
        else:
            sources = {key: places.get(id(item.tensor), self._local[key]) for key, item in self._held.items()}
            self._elsewhere = sources, Windows(list(sources.values()), self._devices, SAMPLE_BYTES)
