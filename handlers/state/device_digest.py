"""XXH3-128 of each 16 KiB of some tensors, computed where they are, with torch's integer operations.

The results are the library's, bit for bit, so a rescue gets the same ones on the host with no kernel. The names follow
XXH3's specification: a leaf is 16 blocks, a block 16 stripes, and a stripe one 64-bit word for each of 8 accumulators.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence

import torch

from safelaunch.tensors import host_memory

LEAF_BYTES = 1 << 14
DIGEST_BYTES = 16
# Each of the three arrays takes 16 MiB at most. A batch ends with a wait, and with some 130 small kernels.
PASS_LEAVES = 1 << 10
BATCH_LEAVES = 1 << 14

_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578825ad07dccff7221"
    "b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364eac5ac8334d3ebc3c581a0fffa1363eb"
    "170ddd51b7f0da49d316552629d4689e2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_PRIMES_32 = 0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D
_PRIMES_64 = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5
_AVALANCHE = 0x165667919E3779F9
_LOW = (1 << 32) - 1


def leaves_in(nbytes: int) -> int:
    return -(-nbytes // LEAF_BYTES)


def _signed(number: int) -> int:
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


def _secret_at(start: int) -> tuple[int, ...]:
    return struct.unpack_from("<8q", _SECRET, start)


def _shifted(words: torch.Tensor, bits: int) -> torch.Tensor:
    """To the right, with zeros coming in. torch has no arithmetic for unsigned words, but signed ones wrap alike."""
    return (words >> bits).bitwise_and_((1 << 64 - bits) - 1)


def _folded_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """The two halves of the 128-bit product, xored."""
    a, b, c, d = left & _LOW, _shifted(left, 32), right & _LOW, _shifted(right, 32)
    cross = b * c
    middle = _shifted(a * c, 32) + (cross & _LOW) + a * d
    return (_shifted(cross, 32) + _shifted(middle, 32) + b * d) ^ (left * right)


class LeafHasher:
    """For one device, and for the training thread. Between calls it keeps only its constants there."""

    def __init__(self, device: torch.device) -> None:
        def constant(values: Sequence[object]) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.int64, device=device)

        stripes = [_secret_at(8 * stripe) for stripe in range(16)]
        first = _PRIMES_32[2], *_PRIMES_64[:4], _PRIMES_32[1], _PRIMES_64[4], _PRIMES_32[0]
        self._device = device
        self._keys = constant([*[stripes] * 15, [*stripes[:15], _secret_at(121)]])  # the last stripe has its own
        self._first, self._scramble = constant(list(map(_signed, first))), constant(_secret_at(128))
        # For the digest's high half, and for its low one.
        self._merge = constant([_secret_at(117), _secret_at(11)])
        self._merge_from = constant([_signed(~(LEAF_BYTES * _PRIMES_64[1])), _signed(LEAF_BYTES * _PRIMES_64[0])])

    def leaf_digests(self, views: Sequence[torch.Tensor]) -> bytes:
        """Of these flat byte tensors, one after another. The last leaf of each is filled up with zeros."""
        total = sum(leaves_in(view.numel()) for view in views)
        if not total:
            return b""
        sums = torch.empty(min(total, BATCH_LEAVES), 16, 8, dtype=torch.int64, device=self._device)
        work = torch.empty(2, min(total, PASS_LEAVES), 16, 16, 8, dtype=torch.int64, device=self._device)
        digests, used = [], 0
        for leaves in _fill(work[0].view(-1).view(torch.uint8), views):
            self._accumulate(work[0, :leaves], work[1, :leaves], sums[used : used + leaves])
            used, total = used + leaves, total - leaves
            if used == len(sums) or not total:
                host = self._finish(sums[:used]).view(torch.uint8).view(-1, 8).flip(1).cpu()  # big-endian
                digests.append(bytes(host_memory(host)))
                used = 0
        return b"".join(digests)

    def _accumulate(self, words: torch.Tensor, high: torch.Tensor, sums: torch.Tensor) -> None:
        """What each block adds to the accumulators, which does not depend on what they hold. `words` is used up."""
        crossed = words.sum(2).view(-1, 16, 4, 2).flip(3).view(-1, 16, 8)
        torch.bitwise_right_shift(words.bitwise_xor_(self._keys), 32, out=high)
        torch.sum(words.bitwise_and_(_LOW).mul_(high.bitwise_and_(_LOW)), 2, out=sums)
        sums.add_(crossed)

    def _finish(self, sums: torch.Tensor) -> torch.Tensor:
        state = sums[:, 0] + self._first
        for block in range(1, 16):
            state.bitwise_xor_(_shifted(state, 47)).bitwise_xor_(self._scramble)
            state.mul_(_PRIMES_32[0]).add_(sums[:, block])
        keyed = state[:, None] ^ self._merge
        halves = _folded_product(keyed[..., 0::2], keyed[..., 1::2]).sum(2) + self._merge_from
        halves = (halves ^ _shifted(halves, 37)) * _AVALANCHE
        return halves ^ _shifted(halves, 32)


def _fill(room: torch.Tensor, views: Sequence[torch.Tensor]) -> Iterator[int]:
    """Copy the views into `room`, each from the start of a leaf. Yields its number of leaves whenever it is full."""
    used, size = 0, room.numel()
    for view in views:
        done, nbytes = 0, view.numel()
        while done < nbytes:
            if not used:
                room.zero_()
            length = min(nbytes - done, size - used)
            room[used : used + length].copy_(view[done : done + length])
            done, used = done + length, used + leaves_in(length) * LEAF_BYTES
            if used == size:
                yield size // LEAF_BYTES
                used = 0
    if used:
        yield used // LEAF_BYTES
