"""Who copies what into a snapshot, and who digests what for it. It stands for as long as the ranks hold the same."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from safelaunch.messages import Piece

from ..cluster.peers import Peer
from ..leader.ranks import Ranks
from ..protocol.orders import KeysToDigest, SetShares
from ..protocol.summaries import Stamp
from .copies import Copies
from .coverage import Plan, Standing, Uncovered, likely_copies, plan_commit, share_out
from .division import Contested
from .evidence import Evidence

# A snapshot digests no more than this of what torch keeps equal, so that a DDP job's stall does not grow with it.
SPOT_CHECK_BYTES = 1 << 24


@dataclass(frozen=True)
class Uncopied:
    """No rank's buffer holds some piece of the snapshot's commit."""

    parted: bool  # since it was taken for a copy of another rank's, and is none


class SnapshotShares:
    def __init__(self, call: int, records: Mapping[int, Sequence[Stamp]], evidence: Evidence, ranks: Ranks) -> None:
        self.call, self._ranks = call, ranks
        self._division, likely = likely_copies(records, evidence)
        division, self._copies = self._division, [found for found in likely if found.piece.nbytes]
        shares = share_out(self._copies, division.disjoint_bytes)
        self.sizes = {r: n + sum(c.piece.nbytes for c in shares.get(r, ())) for r, n in division.disjoint_bytes.items()}
        self._allotments = {
            peer: tuple(division.allot(s.rank, (c.piece.key for c in shares.get(s.rank, ()))) for s in ranks.on(peer))
            for peer in ranks.roster
        }
        self._copiers: dict[Piece, set[int]] = defaultdict(set)
        for rank, share in shares.items():
            for found in share:
                self._copiers[found.piece].add(rank)
        self._told: bool | None = None  # the `everything` that the nodes were last told

    def tell_nodes(self, everything: bool) -> None:
        """The ranks digest what they are thought to share: of what torch keeps equal a few pieces, or `everything`."""
        if everything != self._told:
            self._told = everything
            for peer, digests in self._choose_digests(everything).items():
                peer.send(SetShares(self._allotments[peer], digests))

    def _choose_digests(self, everything: bool) -> dict[Peer, tuple[KeysToDigest, ...]]:
        by_holders: dict[int, list[tuple[int, Copies]]] = defaultdict(list)  # by the identity of their ranks
        for place, found in enumerate(sorted(self._copies, key=lambda found: found.piece.nbytes)):
            if len(found.ranks) > 1:
                by_holders[id(found.ranks)].append((place, found))
        among: dict[int, list[int]] = defaultdict(list)
        for holders, shared in by_holders.items():
            for rank in shared[0][1].ranks:
                among[rank].append(holders)
        chosen: dict[tuple[Contested, tuple[int, ...]], tuple[str, ...]] = {}
        orders = {}
        for peer in self._ranks.roster:
            alike = defaultdict(list)
            for state in self._ranks.on(peer):
                alike[self._division.contested[state.rank], tuple(among[state.rank])].append(state.rank)
            for held, sets in alike.keys() - chosen.keys():
                pieces = [found.piece for _, found in sorted(pair for holders in sets for pair in by_holders[holders])]
                chosen[held, sets] = _spot_check(pieces, {} if everything else held.replicated)
            orders[peer] = tuple(KeysToDigest(tuple(ranks), chosen[kind]) for kind, ranks in alike.items())
        return orders

    def parts_of(self, plan: Plan) -> dict[int, list[Copies]] | Uncopied:
        """For each rank whose buffer the plan needs, the contested pieces to take from it."""
        if plan.division.by_rank != self._division.by_rank:
            return Uncopied(parted=False)
        if not isinstance(parts := choose_parts(plan, self._copiers), Copies):
            return parts
        planned = (found for found in self._copies if found.piece == parts.piece and len(found.ranks) > 1)
        return Uncopied(any(_holds(found, parts.ranks[0]) for found in planned))


def plan_snapshot(records: Mapping[int, Stamp], evidence: Evidence) -> Plan | Uncovered | None:
    """The coverage of the commit that each rank has copied. None if that is not the same one, or is not described."""
    first = records[0]
    if any(r.serial != first.serial or not evidence.inventory_of(rank, r) for rank, r in records.items()):
        return None
    only = range(first.serial, first.serial + 1)
    census = {rank: Standing((record,), only, asked=True) for rank, record in records.items()}
    return plan_commit(census, evidence, first.serial, first.step)


def choose_parts(plan: Plan, by_piece: Mapping[Piece, set[int]]) -> dict[int, list[Copies]] | Copies:
    """As `SnapshotShares.parts_of`, from the ranks that have copied each piece. Or the first piece that none has."""
    parts: dict[int, list[Copies]] = {rank: [] for rank, nbytes in plan.division.disjoint_bytes.items() if nbytes}
    for copies in (found for found in plan.copies if found.piece.nbytes):
        copiers = by_piece.get(copies.piece, set())
        fewer = copiers.intersection(copies.ranks) if len(copies.ranks) < len(copiers) else copiers
        if (rank := min((rank for rank in fewer if _holds(copies, rank)), default=None)) is None:
            return copies
        parts.setdefault(rank, []).append(copies)
    return parts


def _holds(copies: Copies, rank: int) -> bool:
    return copies.ranks[bisect.bisect_right(copies.ranks, rank) - 1] == rank


def _spot_check(pieces: Sequence[Piece], replicated: Mapping[str, str]) -> tuple[str, ...]:
    totals = itertools.accumulate(piece.nbytes if piece.key in replicated else 0 for piece in pieces)
    return tuple(
        piece.key
        for piece, total in zip(pieces, totals, strict=True)
        if piece.key not in replicated or total <= SPOT_CHECK_BYTES
    )
