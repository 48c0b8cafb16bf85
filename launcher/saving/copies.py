"""Sorts the contested pieces of all ranks into sets of copies. Ranks of which the same is known are judged once."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from safelaunch.messages import Piece

from .division import Division
from .replicas import Comparison, RankEvidence


@dataclass(frozen=True, eq=False)
class Copies:
    """One piece of state, and the ranks that each hold all of it."""

    piece: Piece
    ranks: tuple[int, ...]  # in order. Sets of the same ranks share one tuple
    common: bool  # every rank that has this part of the tensor agrees on it, so it is saved under its plain key


@dataclass(frozen=True)
class Unheld:
    """A piece that no rank which can write is proven to hold."""

    key: str
    ranks: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class _Alike:
    """Ranks of which the same is known."""

    evidence: RankEvidence
    ranks: Sequence[int]
    writes: bool


@dataclass(eq=False)
class _CopySet:
    members: list[_Alike] = field(default_factory=list)
    judges: dict[str, RankEvidence] = field(default_factory=dict)  # its first member of each `Layout.replicated` name


class _Sign(NamedTuple):
    """Two ranks hold no copies of a piece if their samples differ, or if their digests of one commit do."""

    sample: object  # None without a record of the commit to be saved
    when: int | None  # the commit of the digest, or -1 for the one to be saved. None if there is no digest
    digest: str

    @classmethod
    def of(cls, rank: RankEvidence, piece: Piece) -> _Sign:
        sample = commit.samples[piece.key] if (commit := rank.present()) else None
        if commit and piece.sampled == piece.nbytes:
            return cls(sample, None, "")
        if digest := rank.present_digest(piece.key):
            return cls(sample, -1, digest)
        digests = rank.digests(piece.key)
        return cls(sample, max(digests), digests[max(digests)].value) if digests else cls(sample, None, "")


class _CopySets:
    """The sets of one piece. Where each rank has a tensor of its own, trying every set would take quadratic time."""

    def __init__(self, piece: Piece) -> None:
        self.all: list[_CopySet] = []
        self._piece, self._indexed = piece, 0
        self._index: dict[object, dict[int | None, dict[str, list[int]]]] = {}  # by the `_Sign` of the first member

    def possible_for(self, rank: RankEvidence) -> list[_CopySet]:
        if len(self.all) < 2:
            return self.all
        for number in range(self._indexed, len(self.all)):
            sample, when, digest = _Sign.of(self.all[number].members[0].evidence, self._piece)
            self._index.setdefault(sample, {}).setdefault(when, {}).setdefault(digest, []).append(number)
        self._indexed, sign, numbers = len(self.all), _Sign.of(rank, self._piece), list[int]()
        for sample in self._index if sign.sample is None else (sign.sample, None):
            for when, by_digest in self._index.get(sample, {}).items():
                numbers += by_digest.get(sign.digest, ()) if when == sign.when else itertools.chain(*by_digest.values())
        return [self.all[number] for number in sorted(numbers)]


class _Sorter:
    def __init__(self, proof: bool) -> None:
        self._proof = proof
        self._compare = functools.cache(Comparison)

    def sort(self, piece: Piece, ranks: Sequence[_Alike]) -> list[_CopySet]:
        """With proof, the first set that has no writer is the last, since it rules the commit out."""
        sets, ruled_out = _CopySets(piece), False
        for alike in ranks:
            among = sets.all[-1:] if ruled_out else sets.possible_for(alike.evidence)
            home = self._home(piece, alike.evidence, among, sets.all) if among else None
            if home is None and not ruled_out:
                sets.all.append(home := _CopySet())
                ruled_out = self._proof and piece.nbytes > 0 and not alike.writes
            if home is not None:
                home.members.append(alike)
                home.judges.setdefault(alike.evidence.held.replicated.get(piece.key, ""), alike.evidence)
        return sets.all

    def _home(
        self, piece: Piece, rank: RankEvidence, among: Sequence[_CopySet], sets: Sequence[_CopySet]
    ) -> _CopySet | None:
        name = rank.held.replicated.get(piece.key)

        def pair(found: _CopySet) -> Comparison:
            return self._compare((name and found.judges.get(name)) or found.members[0].evidence, rank)

        def parted() -> bool:
            return sum(pair(found).matched(piece.key) is not None for found in sets) > 1

        for found in among:
            if pair(found).proves(piece, parted) if self._proof else pair(found).alike(piece):
                return found
        return None


def copies_among(
    ranks: Mapping[int, RankEvidence], division: Division, writers: Collection[int] | None
) -> list[Copies] | Unheld:
    """The sets of proven copies among the contested pieces. With no `writers`, being alike is enough for a set."""
    by_key: dict[str, dict[Piece, list[_Alike]]] = defaultdict(lambda: defaultdict(list))
    for alike in _in_order(ranks, writers or ()):
        # The first stands apart, since the others are its copies only if that can be proven too.
        parts = [_Alike(alike.evidence, part, alike.writes) for part in (alike.ranks[:1], alike.ranks[1:]) if part]
        for key, piece in alike.evidence.held.pieces.items():
            by_key[key][piece] += parts

    @functools.cache
    def ranks_of(*members: _Alike) -> tuple[int, ...]:
        return tuple(sorted(itertools.chain.from_iterable(member.ranks for member in members)))

    sorter, copies = _Sorter(writers is not None), list[Copies]()
    for key, pieces in by_key.items():
        found: list[tuple[Piece, tuple[int, ...]]] = []
        common = division.tiles(key)
        for piece, holders in pieces.items():
            before = len(found)
            for members in (copy_set.members for copy_set in sorter.sort(piece, holders)):
                # Ranks that are alike and yet begin a set have no proof among themselves either.
                first, apart = members[0], members[0].ranks[1:]
                together = ranks_of(*members) if not apart else tuple(sorted({*ranks_of(*members)} - {*apart}))
                if writers is not None and piece.nbytes and not first.writes:
                    return Unheld(key, together)
                found += (piece, together), *((piece, (rank,)) for rank in apart)
            common &= len(found) == before + 1 or not piece.nbytes
        copies += (Copies(piece, members, common) for piece, members in found)
    return copies


def _in_order(ranks: Mapping[int, RankEvidence], writers: Collection[int]) -> list[_Alike]:
    """Writers come first, and then those furthest ahead, so that each set is judged by its best-known member."""
    groups: dict[tuple[RankEvidence, bool, int], list[int]] = defaultdict(list)
    for rank, evidence in sorted(ranks.items()):
        # A writer that was not asked for digests is judged by the sets before it too, so it must keep its turn.
        writes = rank in writers
        groups[evidence, writes, rank if writes and not evidence.asked else 0].append(rank)
    found = (_Alike(evidence, members, writes) for (evidence, writes, _), members in groups.items())
    return sorted(found, key=lambda alike: (not alike.writes, -alike.evidence.last, alike.ranks[0]))


def in_question(ranks: Mapping[int, RankEvidence], rank_serials: Mapping[int, int]) -> dict[int, tuple[str, ...]]:
    """The keys that these ranks, each at its serial, must digest: those of which another rank may have a copy."""
    counts = Counter(ranks.values())
    holders: Counter[Piece] = Counter()
    for evidence, count in counts.items():
        holders.update(dict.fromkeys(evidence.held.pieces.values(), count))
    wanted: dict[tuple[RankEvidence, int], tuple[str, ...]] = {}
    for serial in set(rank_serials.values()):
        seen = {
            found: [(piece, found.commit(serial).samples.get(key)) for key, piece in found.held.pieces.items()]
            for found in counts
            if serial in found.records
        }
        sampled, alike = Counter[Piece](), Counter[tuple[Piece, object]]()
        for evidence, pairs in seen.items():
            sampled.update(dict.fromkeys(evidence.held.pieces.values(), counts[evidence]))
            alike.update(dict.fromkeys(pairs, counts[evidence]))
        for evidence, pairs in seen.items():
            wanted[evidence, serial] = tuple(p.key for p, at in pairs if alike[p, at] > 1 or holders[p] > sampled[p])
    return {rank: keys for rank, serial in rank_serials.items() if (keys := wanted.get((ranks[rank], serial)))}


def out_of_step(ranks: Mapping[int, RankEvidence]) -> list[int]:
    """The ranks that had begun more collectives than another at a commit of the same number.

    Sends and receives may be counted too, and need not be even. So outside a `Join`, replicas must also have parted.
    """
    recorded = [found for found in dict.fromkeys(ranks[rank] for rank in sorted(ranks)) if found.records]
    counts: dict[tuple[int, str], dict[RankEvidence, int]] = defaultdict(dict)
    for serial in {found.last for found in recorded}:
        for found in recorded:
            for group, count in found.collectives(serial).items():
                counts[serial, group][found] = count
    ahead: set[RankEvidence] = set()
    for by_rank in counts.values():
        last = min(by_rank, key=by_rank.__getitem__)
        ahead.update(
            found
            for found, count in by_rank.items()
            if count > by_rank[last] and (found.joins or Comparison(last, found).have_parted())
        )
    return sorted(rank for rank, found in ranks.items() if found in ahead) if ahead else []
