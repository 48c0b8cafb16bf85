"""Which keys need a proof of copies, and which the ranks merely divide among themselves. Boxes alone decide that.

A key is disjoint if its pieces are distinct parts of one tensor and each, unless it is empty, is on one rank only.
Such a piece is saved by its rank or not at all, so its samples and digests do not matter. Any other key is contested.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from safelaunch.messages import Piece

from ..protocol.orders import Allotment
from .listing import Box, HeldBoxes, Table

# A key's place in each table that has it: the table, the group, and which of the key's descriptions it has there.
_Pattern = tuple[tuple[Table, int, int], ...]


@dataclass(frozen=True, eq=False)
class Contested:
    """A rank's pieces outside its disjoint groups. Ranks that have the same share one of these."""

    table: Table
    boxes: dict[int, Box]  # by group

    @functools.cached_property
    def pieces(self) -> dict[str, Piece]:
        return {p.key: p for number, box in self.boxes.items() for p in self.table.groups[number].pieces(box)}

    @functools.cached_property
    def replicated(self) -> dict[str, str]:
        groups = self.table.groups
        return {key: box.replicated for n, box in self.boxes.items() if box.replicated for key in groups[n].keys}

    @functools.cached_property
    def broadcast(self) -> frozenset[str]:
        return frozenset(found.key for n in self.boxes for found in self.table.groups[n].members if found.broadcast)

    @functools.cached_property
    def families(self) -> dict[str, list[str]]:
        """The keys of each optimizer family, without its scalars, and with those that are disjoint."""
        families = defaultdict(list)
        for member in (member for group in self.table.groups if group.shape for member in group.members):
            if member.family:
                families[member.family].append(member.key)
        return dict(families)

    def has_any(self, keys: Collection[str]) -> bool:
        return not self.pieces.keys().isdisjoint(keys)


class Division:
    """What all ranks hold. Its cost is that of the ranks' groups, and of the keys of the distinct tables."""

    def __init__(self, by_rank: Mapping[int, HeldBoxes]) -> None:
        self.by_rank = by_rank
        holdings: dict[Table, list[HeldBoxes]] = defaultdict(list)
        for holding in by_rank.values():
            holdings[holding.table].append(holding)
        patterns = _patterns(holdings)
        verdicts = {pattern: _judge(pattern, holdings) for pattern in set(patterns.values())}
        self._tiled = {key for key, pattern in patterns.items() if verdicts[pattern][0]}
        disjoint = {key for key, pattern in patterns.items() if verdicts[pattern][1]}
        self._disjoint = {
            table: tuple(n for n, group in enumerate(table.groups) if disjoint.issuperset(group.keys))
            for table in holdings
        }
        self.contested: dict[int, Contested] = {}
        self.disjoint_bytes: dict[int, int] = {}
        others = {t: sorted(set(range(len(t.groups))) - set(numbers)) for t, numbers in self._disjoint.items()}
        known: dict[tuple[object, ...], Contested] = {}
        for rank, holding in by_rank.items():
            table, boxes = holding.table, holding.boxes
            theirs = [boxes[number] for number in others[table]]
            if (found := known.get(name := (table, *theirs))) is None:
                found = known[name] = Contested(table, dict(zip(others[table], theirs, strict=True)))
            self.contested[rank] = found
            self.disjoint_bytes[rank] = sum(boxes[n].nbytes * len(table.groups[n].keys) for n in self._disjoint[table])

    def disjoint(self, rank: int) -> tuple[int, ...]:
        """The rank's groups in which every key is disjoint."""
        return self._disjoint[self.by_rank[rank].table]

    def allot(self, rank: int, keys: Iterable[str] = ()) -> Allotment:
        """The rank's disjoint groups, and these keys."""
        return Allotment(rank, self.by_rank[rank].name, self.disjoint(rank), tuple(keys))

    def first_disjoint_key(self, rank: int) -> str:
        """The key of a piece that only this rank can write. The rank must have `disjoint_bytes`."""
        holding = self.by_rank[rank]
        return next(holding.table.groups[n].keys[0] for n in self.disjoint(rank) if holding.boxes[n].nbytes)

    def tiles(self, key: str) -> bool:
        """Whether the key's distinct pieces are parts of one tensor that do not overlap."""
        return key in self._tiled


def _patterns(tables: Collection[Table]) -> dict[str, _Pattern]:
    places: dict[str, list[tuple[Table, int, int]]] = defaultdict(list)
    descriptions: dict[str, dict[object, int]] = defaultdict(dict)
    for table in tables:
        for number, group in enumerate(table.groups):
            for member in group.members:
                known = descriptions[member.key]
                places[member.key].append((table, number, known.setdefault(member[:5], len(known))))
    return {key: tuple(found) for key, found in places.items()}


def _judge(pattern: _Pattern, holdings: Mapping[Table, list[HeldBoxes]]) -> tuple[bool, bool]:
    """Whether keys of this pattern tile, and whether they are disjoint. On one grid, equal corners mean overlap."""
    if len({(table.groups[number].dtype, table.groups[number].shape) for table, number, _ in pattern}) > 1:
        return False, False
    boxes = [
        (description, box)
        for table, number, description in pattern
        for holding in holdings[table]
        if (box := holding.boxes[number]).nbytes
    ]
    corners = len({box.offsets for _, box in boxes})
    if corners == len(boxes):
        return True, True
    return corners == len({(description, box[:4]) for description, box in boxes}), False
