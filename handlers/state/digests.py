"""The digests by which a piece is compared with other ranks' pieces, and with itself at another commit.

With state on a device, a digest is the XXH3-128 of the XXH3-128s of the piece's leaves, which the device and the host
compute alike. With all state on the host it is the piece's *checksum*, the plain XXH3-128 that files are labelled with.
"""

from __future__ import annotations

import random
from collections.abc import Iterable, Mapping

import torch
import xxhash

from safelaunch.tensors import byte_view, is_dense

from ..control.remarks import remark
from .device_digest import DIGEST_BYTES, LEAF_BYTES, LeafHasher, leaves_in
from .devices import Devices


def _leaf_digests(block: memoryview) -> bytes:
    if short := -len(block) % LEAF_BYTES:
        block = memoryview(bytes(block) + bytes(short))
    return b"".join([xxhash.xxh3_128_digest(block[at : at + LEAF_BYTES]) for at in range(0, len(block), LEAF_BYTES)])


def _root(leaves: bytes, nbytes: int) -> str:
    return xxhash.xxh3_128_hexdigest(leaves + nbytes.to_bytes(8, "little"))


class Digests:
    """One guard's. The first digest settles their kind, so that a tensor which moves to the host keeps its digest."""

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._by_leaves: bool | None = None
        self._hashers: dict[torch.device, LeafHasher | None] = {}
        self._checksums: dict[str, tuple[str, str]] = {}  # by key: a digest, and the checksum of the same bytes

    def by_leaves(self, state: Iterable[torch.Tensor]) -> bool:
        if self._by_leaves is None:
            self._by_leaves = any(map(self._devices.is_remote, state))
        return self._by_leaves

    def checksum_for(self, key: str, digest: str) -> str | None:
        """The checksum of the piece's bytes that have this digest, if that is known."""
        if not self._by_leaves:
            return digest
        known = self._checksums.get(key)
        return known[1] if known is not None and known[0] == digest else None

    def on_host(self, key: str, blocks: Iterable[memoryview], with_checksum: bool) -> tuple[str, str]:
        """The digest by leaves, and the checksum or nothing."""
        leaves, plain, rest, nbytes = [], xxhash.xxh3_128(), b"", 0
        for block in blocks:
            nbytes += len(block)
            if with_checksum:
                plain.update(block)
            data = memoryview(rest + block) if rest else block
            whole = len(data) - len(data) % LEAF_BYTES
            leaves.append(_leaf_digests(data[:whole]))
            rest = bytes(data[whole:])
        digest = _root(b"".join(leaves) + _leaf_digests(memoryview(rest)), nbytes)
        if not with_checksum:
            return digest, ""
        self._checksums[key] = both = digest, plain.hexdigest()
        return both

    def on_devices(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
        """The digests by leaves of those tensors that their devices can do. For the training thread."""
        views: dict[torch.device, dict[str, torch.Tensor]] = {}
        for key, tensor in tensors.items():
            if self._devices.is_remote(tensor) and is_dense(tensor):
                views.setdefault(tensor.device, {})[key] = byte_view(tensor)
        found = {}
        if views:
            self._devices.drain()
        for device, some in views.items():
            if (leaves := self._try_on(device, list(some.values()))) is not None:
                end = 0
                for key, view in some.items():
                    start, end = end, end + leaves_in(view.numel()) * DIGEST_BYTES
                    found[key] = _root(leaves[start:end], view.numel())
        return found

    def _try_on(self, device: torch.device, views: list[torch.Tensor]) -> bytes | None:
        try:
            if device not in self._hashers:
                self._hashers[device] = _tested_hasher(device)
            hasher = self._hashers[device]
            return hasher.leaf_digests(views) if hasher is not None else None
        except torch.OutOfMemoryError:
            remark("the device had no memory to spare for digests, so the state was copied to the host for them")
        except (RuntimeError, TypeError) as error:
            self._devices.drain()  # raises again if it is the device that has failed, and not one operation
            self._hashers[device] = None
            remark(f"the state is copied to the host for its digests, which is slower: {str(error).splitlines()[0]}")
        return None


def _tested_hasher(device: torch.device) -> LeafHasher:
    data = bytearray(random.Random(0).randbytes(2 * LEAF_BYTES + 3))
    hasher, view = LeafHasher(device), torch.frombuffer(data, dtype=torch.uint8).to(device)
    if hasher.leaf_digests([view]) != _leaf_digests(memoryview(data)):
        raise RuntimeError("the device's digest of a test pattern is wrong")
    return hasher
