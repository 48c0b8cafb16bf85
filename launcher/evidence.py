"""Which ranks hold which tensors, and which of those are proven copies of each other."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from safelaunch.journal import SLOTS, Record
from safelaunch.messages import FREE, Inventory, Piece

_DIGESTS_KEPT = 2  # a rank that dies may have missed the latest round


@dataclass(frozen=True)
class Copies:
    """One piece of state, and the ranks that each hold all of it."""

    piece: Piece
    ranks: tuple[int, ...]
    common: bool  # every rank that has this part of the tensor agrees on it, so it is saved under its plain key


@dataclass(frozen=True)
class _View:
    pieces: dict[str, Piece]
    samples: dict[str, bytes]


class Evidence:
    def __init__(self) -> None:
        self._inventories: dict[int, list[Inventory]] = defaultdict(list)
        self._digests: dict[tuple[int, int, str], dict[int, str]] = defaultdict(dict)

    def add(self, rank: int, inventory: Inventory) -> None:
        if (known := self._inventories[rank]) and _place(inventory) <= _place(known[-1]):
            return  # an heir may hear it from the old leader, and again from the rank's own node
        self._inventories[rank] = [*self._inventories[rank][-SLOTS:], inventory]
        for key, digest in inventory.digests.items():
            by_serial = self._digests[rank, inventory.call, key]
            by_serial[inventory.serial] = digest
            if len(by_serial) > _DIGESTS_KEPT:
                del by_serial[min(by_serial)]

    def knows(self, ranks: Iterable[int]) -> bool:
        return all(self._inventories[rank] for rank in ranks)

    def latest(self, rank: int, call: int, serial: float = math.inf) -> Inventory | None:
        return next((i for i in reversed(self._inventories[rank]) if i.call == call and i.serial <= serial), None)

    def lockstep(self, ranks: Collection[int], call: int) -> tuple[str, ...]:
        """The parts of the ranks' own small state that were the same on all at the last commit that all described."""
        own = [{i.serial: i.own for i in self._inventories[rank] if i.call == call} for rank in ranks]
        if len(own) < 2 or not (common := set.intersection(*map(set, own))):
            return ()
        first, *others = (found[max(common)] for found in own)
        return tuple(name for name, digest in first.items() if all(other.get(name) == digest for other in others))

    def tie(self) -> int:
        return max((found[-1].tie for found in self._inventories.values() if found), default=FREE)

    def describes(self, rank: int, record: Record) -> bool:
        """Whether we have the inventory that the record's samples belong to."""
        return any((found.call, found.serial) == (record.call, record.inventory) for found in self._inventories[rank])

    def group(
        self, records: Mapping[int, Sequence[Record]], unsampled: Mapping[int, Inventory] | None = None
    ) -> list[Copies]:
        """Sort the state into sets of copies, as of each rank's last record. Every rank needs one, of the same call.

        Two pieces are copies if their latest full digests of one commit match, and so do their samples at the latest
        commit that both ranks recorded. The ranks in `unsampled` went with their records, so their digests must do.
        """
        by_serial = {rank: {record.serial: record for record in found} for rank, found in records.items()}
        views: dict[tuple[int, int], _View] = {}

        def view(rank: int, serial: int) -> _View:
            if (rank, serial) not in views:
                views[rank, serial] = self._view(rank, by_serial[rank][serial])
            return views[rank, serial]

        def were_same(a: int, b: int, key: str) -> bool:
            call = records[a][-1].call
            ours, theirs = self._digests[a, call, key], self._digests[b, call, key]
            digested = ours.keys() & theirs.keys()
            return bool(digested) and ours[max(digested)] == theirs[max(digested)]

        def same(a: int, b: int, key: str) -> bool:
            if not (sampled := by_serial[a].keys() & by_serial[b].keys()) or not were_same(a, b, key):
                return False
            return view(a, max(sampled)).samples.get(key) == view(b, max(sampled)).samples.get(key)

        sets: dict[str, list[tuple[Piece, list[int]]]] = defaultdict(list)
        # The ranks that are furthest ahead come first, so that each set is judged against its newest member.
        for rank in sorted(records, key=lambda rank: (-records[rank][-1].serial, rank)):
            for key, piece in view(rank, records[rank][-1].serial).pieces.items():
                home = next((ranks for like, ranks in sets[key] if like == piece and same(ranks[0], rank, key)), None)
                if home is None:
                    sets[key].append((piece, [rank]))
                else:
                    home.append(rank)
        for rank, inventory in (unsampled or {}).items():
            for piece in inventory.pieces:
                key = piece.key
                seen = [ranks for like, ranks in sets[key] if like == piece and ranks[0] in records]
                # If the survivors' copies have parted since, nothing says which of them this rank's went with.
                if len(homes := [ranks for ranks in seen if were_same(ranks[0], rank, key)]) == 1:
                    homes[0].append(rank)
                else:
                    sets[key].append((piece, [rank]))
        return [
            Copies(piece, tuple(sorted(ranks)), _tile([piece for piece, _ in found]))
            for found in sets.values()
            for piece, ranks in found
        ]

    def _view(self, rank: int, record: Record) -> _View:
        wanted = (record.call, record.inventory)
        inventory = next(found for found in self._inventories[rank] if (found.call, found.serial) == wanted)
        samples, position = {}, 0
        for piece in inventory.pieces:
            samples[piece.key] = record.samples[position : position + piece.sampled]
            position += piece.sampled
        return _View({piece.key: piece for piece in inventory.pieces}, samples)


def _place(inventory: Inventory) -> tuple[int, int]:
    return inventory.call, inventory.serial


def _tile(pieces: Sequence[Piece]) -> bool:
    """Whether these are distinct parts of one tensor. Shards come from one grid, so equal corners mean overlap."""
    corners = [piece.offsets for piece in pieces if piece.nbytes]
    return len({(piece.dtype, piece.shape) for piece in pieces}) == 1 and len(set(corners)) == len(corners)
