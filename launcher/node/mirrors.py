"""The bytes of peer copies: offering this node's snapshot buffers, and mirroring those of other nodes' ranks.

A mirror has each piece at the same place as its original, so it becomes a checkpoint's files in the same way.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import mmap
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TypeVar

import xxhash

from safelaunch import codec
from safelaunch.transfer import Transfer, note_moved

from ..bulk.interfaces import Blob, BulkChannel, Span
from ..clock import Clock
from ..protocol.orders import Flush, Flushed
from ..protocol.peer_copies import Extent, FetchShares, RankShare, SharesLabel
from ..saving.shares import cause
from .buffers import Buffer, SnapshotBuffers

T = TypeVar("T")

_LABEL = "label"
_BLOCK_BYTES = 1 << 20
_COMMON = 1  # as in `Stored.file`


@dataclass(eq=False)
class _Common:
    """The mirror of a rank's common buffer. Both sides use it, so a piece that is not changing is fetched once."""

    buffer: Buffer
    extents: dict[Extent, bool] = field(default_factory=dict)  # that may have pages, and whether each is whole


@dataclass(eq=False)
class _Mirror:
    """One side of another node's rank."""

    own: Buffer
    common: _Common
    extents: tuple[Extent, ...]
    checked: tuple[Extent, ...] | None = None  # the same with their checksums, for as long as the copy is whole

    @property
    def buffers(self) -> tuple[Buffer, Buffer]:
        return self.own, self.common.buffer


class SnapshotMirrors:
    """A `ShareStore`."""

    def __init__(self, clock: Clock, channel: BulkChannel, buffers: SnapshotBuffers, attempt: int) -> None:
        self._clock, self._channel, self._buffers, self._attempt = clock, channel, buffers, attempt
        self._offers: dict[int, tuple[str, dict[str, Blob]]] = {}  # by side: the shelf, and its blobs
        self._mirrors: dict[tuple[int, int], _Mirror] = {}  # by side and rank
        self._fetches: dict[str, tuple[int, Transfer]] = {}  # by the id of their source, with their side

    def _shelf(self, number: int) -> str:
        return f"snapshot-{self._attempt}-{number}"

    def offer(self, label: SharesLabel) -> int:
        text = codec.dumps(label).encode()
        blobs: dict[str, Blob] = {_LABEL: Buffer(len(text), _LABEL)}
        with open(blobs[_LABEL].descriptor, "wb", closefd=False) as file:
            file.write(text)
        for share in label.shares:
            blobs |= {f"{share.rank}-{n}": blob for n, blob in enumerate(self._buffers.pair(label.side, share.rank))}
        self._offers = {**self._offers, label.side: (self._shelf(label.number), blobs)}
        return len(text)

    def find(self, shelf: str, name: str) -> Blob | None:
        """For the channel's threads. `_offers` is replaced and never changed, so they need no lock."""
        return next((blobs.get(name) for found, blobs in self._offers.values() if found == shelf), None)

    def withdraw(self, side: int) -> None:
        self._offers = {other: offer for other, offer in self._offers.items() if other != side}
        for transfer in (transfer for into, transfer in self._fetches.values() if into == side):
            transfer.give_up()
        for mirror in (mirror for (of, _), mirror in self._mirrors.items() if of == side):
            mirror.checked = None

    def clear(self) -> None:
        for side in (0, 1):
            self.withdraw(side)
        while self._mirrors:
            self._buffers.put(*self._mirrors.popitem()[0], None)

    def is_sound(self, side: int, rank: int) -> bool:
        return (mirror := self._mirrors.get((side, rank))) is not None and mirror.checked is not None

    def fetch(self, order: FetchShares, then: Callable[[SharesLabel | str], None]) -> None:
        if order.source.id in self._fetches:  # its thread may still write to the buffers
            then("an earlier copy has not ended")
            return
        transfer, shelf = Transfer(), self._shelf(order.number)
        self._fetches[order.source.id] = order.side, transfer

        def get_label() -> SharesLabel:
            blob = Buffer(order.label_bytes, _LABEL)
            self._channel.fetch(order.source, shelf, [Span(_LABEL, 0, blob.nbytes, blob, 0)])
            return codec.decode(SharesLabel, json.loads(os.pread(blob.descriptor, blob.nbytes, 0)))

        def get_shares(label: Future[SharesLabel]) -> None:
            transfer.note(0)
            mirrors = {share.rank: self._prepare(order.side, share) for share in label.result().shares}
            missing = [(r, e) for r, m in mirrors.items() for e in m.extents if not m.common.extents.get(e)]
            spans = [
                Span(f"{rank}-{e.file}", e.start, e.nbytes, mirrors[rank].buffers[e.file], e.start, e.digest or None)
                for rank, e in missing
            ]

            def keep(fetched: Future[Sequence[str]]) -> None:
                transfer.note(0)
                checksums = dict(zip(missing, fetched.result(), strict=True))
                for rank, mirror in mirrors.items():
                    mirror.common.extents.update(dict.fromkeys(_common(mirror.extents), True))
                    mirror.checked = tuple(
                        e if e.digest else dataclasses.replace(e, digest=checksums[rank, e]) for e in mirror.extents
                    )
                end(label.result())

            start(functools.partial(self._channel.fetch, order.source, shelf, spans), keep)

        def start(work: Callable[[], T], go_on: Callable[[Future[T]], None]) -> None:
            def go_on_or_end(done: Future[T]) -> None:
                try:
                    go_on(done)
                except OSError as error:
                    end(cause(error))

            self._clock.then(lambda: transfer.run(work), go_on_or_end)

        def end(result: SharesLabel | str) -> None:
            del self._fetches[order.source.id]
            then(result)

        start(get_label, get_shares)

    def _prepare(self, side: int, share: RankShare) -> _Mirror:
        """Buffers for the share, in which no page is left that neither side uses."""
        before, other = (self._mirrors.get((found, share.rank)) for found in (side, 1 - side))
        nbytes = max((extent.start + extent.nbytes for extent in share.extents), default=1)
        needed = _common(other.extents) if other is not None and other.checked is not None else set()
        wanted, common = _common(share.extents), next((m.common for m in (other, before) if m is not None), None)
        if common is None or common.buffer.nbytes < nbytes or _overlap(needed | wanted):
            common, needed = _Common(Buffer(nbytes, "common-mirror")), set()
        _free(common.buffer, common.extents.keys() - needed - wanted)
        common.extents = {extent: common.extents.get(extent, False) for extent in needed | wanted}
        alike = before is not None and {*before.extents} - _common(before.extents) == {*share.extents} - wanted
        own = before.own if before is not None and alike else Buffer(nbytes, "mirror")
        mirror = self._mirrors[side, share.rank] = _Mirror(own, common, share.extents)
        self._buffers.put(side, share.rank, mirror.buffers)
        return mirror

    def checking(self, order: Flush, work: Callable[[], Flushed]) -> Callable[[], Flushed]:
        """`work`, and then a check that the mirrors from which it wrote still are what was fetched."""
        ranks = (portion.rank for portion in order.portions)
        mirrors = {rank: found for rank in ranks if (found := self._mirrors.get((order.side, rank))) is not None}

        def checked() -> Flushed:
            flushed = work()
            for rank, mirror in mirrors.items():
                extents = mirror.checked
                if extents is None or any(_digest(mirror.buffers[e.file], e) != e.digest for e in extents):
                    mirror.checked = None
                    return Flushed((), f"the copy of rank {rank}'s share does not match its checksum")
            return flushed

        return checked


def _common(extents: Iterable[Extent]) -> set[Extent]:
    return {extent for extent in extents if extent.file == _COMMON}


def _overlap(extents: Iterable[Extent]) -> bool:
    ordered = sorted(extents, key=lambda extent: extent.start)
    return any(first.start + first.nbytes > second.start for first, second in itertools.pairwise(ordered))


def _free(buffer: Buffer, extents: Collection[Extent]) -> None:
    if extents:
        with mmap.mmap(buffer.descriptor, buffer.nbytes) as memory:
            for extent in extents:
                start, end = extent.start + -extent.start % mmap.PAGESIZE, extent.start + extent.nbytes
                if (length := end - end % mmap.PAGESIZE - start) > 0:
                    memory.madvise(mmap.MADV_REMOVE, start, length)


def _digest(buffer: Buffer, extent: Extent) -> str:
    state, end = xxhash.xxh3_128(), extent.start + extent.nbytes
    for start in range(extent.start, end, _BLOCK_BYTES):
        state.update(block := os.pread(buffer.descriptor, min(_BLOCK_BYTES, end - start), start))
        note_moved(len(block))
    return state.hexdigest()
