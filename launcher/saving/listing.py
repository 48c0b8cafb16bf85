"""A rank's inventory in compact form, and the texts in which it and its samples and digests travel.

The pieces that have one dtype, shape and box form a group. The table of groups is then the same on all ranks that run
the same model, and a rank differs from the next only in one box for each group.
"""

from __future__ import annotations

import json
import zlib
from array import array
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from safelaunch.journal import Record
from safelaunch.messages import Inventory, Piece, Stored

from ..protocol.summaries import Stamp

_DIGEST_LENGTH = 16


class Listing(NamedTuple):
    """What a `Piece` and a `Layout` say of one key, apart from its dtype, shape and box."""

    key: str
    finite: bool
    aliases: tuple[str, ...]
    counted: bool
    family: str
    broadcast: bool


class Box(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    nbytes: int
    sampled: int
    replicated: str  # as in `Layout`, or empty


@dataclass(frozen=True, eq=False)
class KeyGroup:
    dtype: str
    shape: tuple[int, ...]
    members: tuple[Listing, ...]
    keys: tuple[str, ...]

    def pieces(self, box: Box) -> Iterator[Piece]:
        for key, finite, aliases, counted, family, _ in self.members:
            yield Piece(key, self.dtype, self.shape, *box[:4], finite, aliases, counted, family)


@dataclass(frozen=True, eq=False)
class Table:
    groups: tuple[KeyGroup, ...]

    @classmethod
    def parse(cls, packed: bytes) -> Table:
        groups = []
        for dtype, shape, rows in json.loads(zlib.decompress(packed)):
            members = tuple(Listing(key, finite, tuple(aliases), *rest) for key, finite, aliases, *rest in rows)
            groups.append(KeyGroup(dtype, tuple(shape), members, tuple(member.key for member in members)))
        return cls(tuple(groups))


@dataclass(frozen=True, eq=False)
class HeldBoxes:
    """The large state of one rank: a box for each group of its table."""

    name: str  # as in `Listed`
    table: Table
    boxes: tuple[Box, ...]

    @classmethod
    def parse(cls, name: str, table: Table, text: str) -> HeldBoxes:
        boxes = (Box(tuple(offsets), tuple(sizes), *rest) for offsets, sizes, *rest in json.loads(text))
        return cls(name, table, tuple(boxes))


class PieceDigest(NamedTuple):
    """One piece of one rank, as read in full at some commit."""

    value: str
    writes: int  # how often it had been written to
    changed: bool  # whether an earlier digest was another


class Grouping:
    """A node's side: one whole inventory sorted into groups, which makes the texts."""

    def __init__(self, inventory: Inventory) -> None:
        self.pieces, self.layout = inventory.pieces, inventory.layout
        groups: dict[tuple[str, tuple[int, ...], Box], list[Piece]] = {}
        for p in self.pieces:
            box = Box(p.offsets, p.sizes, p.nbytes, p.sampled, self.layout.replicated.get(p.key, ""))
            groups.setdefault((p.dtype, p.shape, box), []).append(p)
        self.groups, broadcast = list(groups.values()), set(self.layout.broadcast)
        table = [
            (dtype, shape, [(p.key, p.finite, p.aliases, p.counted, p.family, p.key in broadcast) for p in pieces])
            for (dtype, shape, _), pieces in groups.items()
        ]
        text, self.boxes = _compact(table).encode(), _compact([box for _, _, box in groups])
        self.table, self.name = zlib.compress(text, 1), xxhash.xxh3_128_hexdigest(text + self.boxes.encode())
        self._sample_at: dict[str, slice] = {}
        self._sampled = 0
        for piece in self.pieces:
            self._sample_at[piece.key] = slice(self._sampled, self._sampled + piece.sampled)
            self._sampled += piece.sampled
        self._counted = [piece.key for piece in self.pieces if piece.counted]

    def select(self, groups: Collection[int], keys: Sequence[str]) -> list[Piece]:
        """The pieces of an `Allotment`. Whole groups come first, so they lie alike in the files of all ranks."""
        whole = {piece.key for number in groups for piece in self.groups[number] if piece.nbytes}
        by_key = {piece.key: piece for piece in self.pieces}
        return [*(piece for piece in self.pieces if piece.key in whole), *(by_key[key] for key in keys)]

    def spots(self, groups: Collection[int], stored: Sequence[Stored]) -> tuple[str, tuple[Stored, ...]]:
        """Where these groups lie in a file, as the text that `parse_spots` reads, and where its other pieces do."""
        rest = {found.key: found for found in stored}
        whole = [
            (number, [(at.strides, at.start, at.data, p.nbytes, at.file) for p in pieces for at in [rest.pop(p.key)]])
            for number in groups
            if (pieces := self.groups[number])[0].nbytes
        ]
        return _compact(whole), tuple(rest.values())

    def digests(self, inventory: Inventory, left_out: Collection[int]) -> dict[int, str]:
        """For `Digested.groups`. `inventory` is the one that was grouped, or a partial one that follows it."""
        texts, changed = {}, set(inventory.changed)
        for number, pieces in enumerate(self.groups):
            if places := [place for place, piece in enumerate(pieces) if piece.key in inventory.digests]:
                keys = [pieces[place].key for place in places if number not in left_out]
                columns = (
                    map(str, places if len(places) < len(pieces) else ()),
                    (inventory.digests[key] for key in keys),
                    (str(inventory.writes.get(key, 0)) for key in keys),
                    ("1" * (key in changed) for key in keys),
                )
                texts[number] = "|".join(map(",".join, columns)) if keys else ""
        return texts

    def stamp(self, record: Record, left_out: Collection[int]) -> Stamp:
        """Takes `Record.samples` apart."""
        data, layout, length = record.samples, self.layout, 8 * (len(self._counted) + len(self.layout.groups))
        numbers = array("q", data[self._sampled : self._sampled + length].ljust(length, b"\0"))
        text = data[self._sampled + length :].decode()
        watched = {key: text[n * _DIGEST_LENGTH :][:_DIGEST_LENGTH] for n, key in enumerate(layout.watched)}
        writes = dict(zip(self._counted, map(str, numbers), strict=False))

        def samples(pieces: Sequence[Piece]) -> str:
            columns = (
                [data[self._sample_at[piece.key]].hex() for piece in pieces],
                [writes.get(piece.key, "") for piece in pieces],
                [watched.get(piece.key, "") for piece in pieces],
            )
            return "|".join(map(",".join, columns))

        return Stamp(
            *record[:4],
            record.caveats.decode(),
            xxhash.xxh3_64_hexdigest(record.table),
            _compact(dict(zip(layout.groups, numbers[len(self._counted) :], strict=True))),
            tuple("" if number in left_out else samples(pieces) for number, pieces in enumerate(self.groups)),
            record.seconds,
        )


def digested_keys(group: KeyGroup, text: str) -> tuple[str, ...]:
    """The keys that one text of `Digested.groups` has digests of."""
    places = text[: text.index("|")]
    return tuple(group.keys[int(place)] for place in places.split(",")) if places else group.keys


def parse_digests(text: str) -> Iterator[PieceDigest]:
    _, values, writes, changed = (column.split(",") for column in text.split("|"))
    return map(PieceDigest, values, map(int, writes), map(bool, changed))


def parse_samples(text: str) -> Iterator[tuple[str, str, str]]:
    """For each key of a group: its sample, its count of writes, and its digest if it is watched."""
    samples, writes, digests = (column.split(",") for column in text.split("|"))
    return zip(samples, writes, digests, strict=True)


def parse_spots(text: str) -> list[tuple[int, list[tuple[list[int], int, int, int, int]]]]:
    """For each group: its number, and for each of its keys the last four fields of a `Spot`, and `Stored.file`."""
    spots: list[tuple[int, list[tuple[list[int], int, int, int, int]]]] = json.loads(text)
    return spots


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
