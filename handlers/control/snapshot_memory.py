"""Where in the agent's memory a rank puts its pieces of a snapshot.

A piece has the same place in the buffer of either side and in a third, common one, and only the pages in use exist.
A piece that is not changing lies in the common buffer, where both sides' snapshots find it. It is never written to
there while either refers to it.
"""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Protocol

import xxhash

from safelaunch.messages import Stored
from safelaunch.pages import POPULATE_WRITE, advise
from safelaunch.tensorfile import aligned

LEAST_COMMON_BYTES = 4 * mmap.PAGESIZE  # a smaller piece would free few pages, and take no longer to copy


class Source(Protocol):
    """The large state as of the last commit."""

    def sizes(self, keys: Sequence[str]) -> dict[str, int] | None:
        """The bytes of each of these pieces. None if one is gone."""

    def strides(self, key: str) -> tuple[int, ...]: ...

    def still(self) -> frozenset[str]:
        """The keys of the pieces that seem not to have changed since the last save or snapshot."""

    def guess_still(self) -> frozenset[str]:
        """What `still` will probably say. For any thread."""

    def note_moved(self, keys: Sequence[str]) -> None: ...

    def checksums(self, keys: Sequence[str]) -> list[str]:
        """For each piece, the XXH3-128 of all that `copy` would copy."""

    def checksum_of_copy(self, key: str, copy: memoryview) -> str:
        """The same of what it has copied, for a piece that `checksums` will be asked about."""

    def announce(self, keys: Sequence[str]) -> None:
        """Send the agent the digests of these pieces."""

    def copy(self, key: str, target: memoryview) -> None: ...

    def aside(self, is_clean: Callable[[], bool]) -> Source:
        """The same state, for a thread other than the training's."""


class Mapped:
    """One of the agent's buffers."""

    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, os.fstat(descriptor).st_size)
        self.memory.madvise(mmap.MADV_DONTFORK)  # loader workers would keep it alive, and take longer to start
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self._used: tuple[dict[str, int], Collection[str]] | None = None

    def use_for(self, sizes: dict[str, int], keys: Collection[str]) -> None:
        """Of pieces that lie end to end, make the pages of those with these keys, and free the others'."""
        if (sizes, keys) == self._used:
            return
        self._used, runs = (sizes, keys), list(_runs(sizes, keys))
        for start, end in ((_page_up(start), _page_down(end)) for used, start, end in runs if not used):
            advise(self._address + start, max(0, end - start), mmap.MADV_REMOVE)
        for start, end in ((_page_down(start), end) for used, start, end in runs if used):
            advise(self._address + start, end - start, POPULATE_WRITE)


def _page_down(position: int) -> int:
    return position - position % mmap.PAGESIZE


def _page_up(position: int) -> int:
    return _page_down(position + mmap.PAGESIZE - 1)


def _runs(sizes: dict[str, int], keys: Collection[str]) -> Iterator[tuple[bool, int, int]]:
    end = 0
    for used, run in itertools.groupby(sizes, keys.__contains__):
        start, end = end, end + sum(aligned(sizes[key]) for key in run)
        yield used, start, end


class CommonMemory:
    """The common buffer, and what it holds for whom. The agent gives a new one when the rank's share changes."""

    def __init__(self, descriptor: int) -> None:
        self._mapped = Mapped(descriptor)
        self._places: list[tuple[str, int]] | None = None
        self._digests: dict[int, dict[str, str]] = {}  # by side, of the pieces that its snapshot has here

    def prepare(self, own: Mapped, sizes: dict[str, int], still: Collection[str]) -> None:
        """Make the pages that the next copy will probably need."""
        common = {key for key, nbytes in sizes.items() if key in still and nbytes >= LEAST_COMMON_BYTES}
        own.use_for(sizes, sizes.keys() - common)
        if self._places is None:
            self._mapped.use_for(sizes, common)

    def copy(self, side: int, own: Mapped, sizes: dict[str, int], source: Source) -> tuple[Stored, ...]:
        """Take a snapshot of these pieces in place of that side's last."""
        places, still = list(sizes.items()), source.still()
        self._places = places if self._places is None else self._places
        held = {key: digest for digests in self._digests.values() for key, digest in digests.items()}
        # If a piece has another size than it had, the places here are not those that the other side goes by.
        fitting = sizes if places == self._places else {}
        wanted = [key for key, nbytes in fitting.items() if key in still and nbytes >= LEAST_COMMON_BYTES]
        kept = [key for key in wanted if key in held]
        moved = [key for key, found in zip(kept, source.checksums(kept), strict=True) if found != held[key]]
        source.note_moved(moved)
        common, still = set(wanted).difference(moved), still.difference(moved)

        self._digests[side] = digests = {}
        own.use_for(sizes, sizes.keys() - common)
        self._mapped.use_for(dict(self._places), common.union(*self._digests.values()))
        memories, stored, start = (memoryview(own.memory), memoryview(self._mapped.memory)), [], 0
        for key, nbytes in places:
            if (is_common := key in common) and key in held:
                digest = held[key]
            else:
                source.copy(key, target := memories[is_common][start : start + nbytes])
                if is_common:
                    digest = source.checksum_of_copy(key, target)
                else:
                    digest = xxhash.xxh3_128_hexdigest(target) if key in still else ""
            if is_common:
                digests[key] = digest
            stored.append(Stored(key, source.strides(key), start, start, int(is_common), digest))
            start += aligned(nbytes)
        return tuple(stored)
