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
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import xxhash

from safelaunch.messages import Stored
from safelaunch.pages import POPULATE_WRITE, advise
from safelaunch.tensorfile import aligned

LEAST_COMMON_BYTES = 4 * mmap.PAGESIZE  # a smaller piece would free few pages, and take no longer to copy


# Mappings that could not be unpinned. Memory that took their addresses would get none of a device's copies.
_stranded: list[mmap.mmap] = []


class Pinner(Protocol):
    """Both raise OSError."""

    def pin(self, address: int, nbytes: int) -> None: ...

    def unpin(self, address: int) -> None: ...


class Landing(NamedTuple):
    """How a copy from a device has ended."""

    changed: str  # the key of a piece that did not arrive as it was committed, if there is one
    ready_at: float  # when the training stream had done its own part
    held_up: float  # the seconds for which the next update waited


class Flight(Protocol):
    """A copy from a device that has begun."""

    def fence(self) -> None:
        """Make the work that this thread queues from now on wait for the copy."""

    def land(self, waited_for: bool) -> Landing: ...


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

    def on_device(self) -> frozenset[str]:
        """The keys of the pieces that `begin_copy` can take."""

    def begin_copy(self, side: int, own: Mapped, starts: Mapping[str, int]) -> Flight:
        """Begin to copy these pieces to these places."""

    def aside(self, is_clean: Callable[[], bool]) -> Source:
        """The same state, for a thread other than the training's."""


class Mapped:
    """One of the agent's buffers."""

    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, os.fstat(descriptor).st_size)
        self.memory.madvise(mmap.MADV_DONTFORK)  # loader workers would keep it alive, and take longer to start
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self._used: tuple[dict[str, int], Collection[str]] | None = None
        self.pins: tuple[object, ...] | None = None  # what was pinned, for as long as those are the buffer's pages
        self._pinned: list[tuple[Pinner, int]] = []

    def pin(self, stretches: Sequence[tuple[int, int]], pinner: Pinner) -> None:
        """Pin the pages from each start to its end. They must be in order. No copy may span two pinned ranges."""
        if self.pins == (stretches,):
            return
        self.unpin()
        ranges: list[list[int]] = []
        for start, end in stretches:
            if not ranges or _page_down(start) > ranges[-1][1]:
                ranges.append([_page_down(start), 0])
            ranges[-1][1] = _page_up(end)
        for start, end in ranges:
            pinner.pin(self._address + start, end - start)
            self._pinned.append((pinner, self._address + start))
        self.pins = (stretches,)

    def unpin(self) -> None:
        """It must be called before the buffer is dropped."""
        pinned, self._pinned, self.pins = self._pinned, [], None
        try:
            for pinner, address in pinned:
                pinner.unpin(address)
        except BaseException:
            _stranded.append(self.memory)
            raise

    def use_for(self, sizes: dict[str, int], keys: Collection[str]) -> None:
        """Of pieces that lie end to end, make the pages of those with these keys, and free the others'."""
        if (sizes, keys) == self._used:
            return
        self.pins = None  # a device would go on writing to pages that the file no longer has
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


@dataclass
class Placed:
    """A snapshot's pieces, of which some may be left to copy."""

    pieces: list[tuple[str, tuple[int, ...], int, int, str]] = field(default_factory=list)
    left: dict[str, int] = field(default_factory=dict)  # with their starts in the side's own buffer
    undigested: dict[str, memoryview] = field(default_factory=dict)  # those of them that are not changing

    def stored(self) -> tuple[Stored, ...]:
        """Once all are there."""
        digests = {key: xxhash.xxh3_128_hexdigest(memory) for key, memory in self.undigested.items()}
        return tuple(
            Stored(key, strides, start, start, file, digests.get(key, digest))
            for key, strides, start, file, digest in self.pieces
        )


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

    def copy(self, side: int, own: Mapped, sizes: dict[str, int], source: Source, later: Collection[str]) -> Placed:
        """Take a snapshot of these pieces in place of that side's last. Those in `later` may be left to the caller."""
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
        memories, placed, start = (memoryview(own.memory), memoryview(self._mapped.memory)), Placed(), 0
        for key, nbytes in places:
            if (is_common := key in common) and key in held:
                digest = held[key]
            elif key in later and not is_common:
                placed.left[key], digest = start, ""
                if key in still:
                    placed.undigested[key] = memories[0][start : start + nbytes]
            else:
                source.copy(key, target := memories[is_common][start : start + nbytes])
                if is_common:
                    digest = source.checksum_of_copy(key, target)
                else:
                    digest = xxhash.xxh3_128_hexdigest(target) if key in still else ""
            if is_common:
                digests[key] = digest
            placed.pieces.append((key, source.strides(key), start, int(is_common), digest))
            start += aligned(nbytes)
        return placed
