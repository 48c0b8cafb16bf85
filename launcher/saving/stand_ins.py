"""Finds the snapshots that a save can fall back on. The holder of a lost node's copy stands in for that node.

After a loss it goes by what the nodes say that they keep, so it serves a new leader as well as the one that took them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from safelaunch.messages import Message, Piece
from safelaunch.text import some

from ..cluster.peers import Peer
from ..protocol.peer_copies import DescribeShares, KeptSnapshot, ListSnapshots, SharesAccount, SnapshotsListed
from .copies import Copies
from .coverage import Plan
from .evidence import Evidence
from .holdings import Holdings, copied_in
from .peer_copies import holders_among
from .snapshot import Snapshot
from .snapshot_shares import choose_parts, plan_snapshot

_ANSWER_SECONDS = 60.0


@dataclass
class _Listed:
    """One snapshot, by the word of the nodes that are left."""

    first: KeptSnapshot
    keepers: int = 0
    copies: int = 0
    stand_ins: dict[Peer, Peer] = field(default_factory=dict)


class SnapshotSearch:
    def __init__(self, holdings: Holdings, peer_copies: int) -> None:
        self.problem: str | None = None  # why a lost node has cost a snapshot
        self._holdings, self._ranks, self._clock = holdings, holdings.ranks, holdings.ranks.clock
        self._peer_copies = peer_copies

    def recover_records(self) -> None:
        """Fetch the last copied records of lost nodes that this leader has none of, since it was not the one to ask."""
        ranks, holdings = self._ranks, self._holdings
        unknown = [peer for peer in self._lost() if not holdings.has_copied(ranks.on(peer)[0].rank)]
        if unknown and self._peer_copies:
            newest = {
                peer: (listed.stand_ins[peer], _describing(listed.first, peer))
                for listed in reversed(self._survey())
                for peer in unknown
                if peer in listed.stand_ins
            }
            for account in self._ask(newest.values()):
                if isinstance(account, SharesAccount):
                    holdings.add_copied(account.records)

    def newest_first(self, known: Sequence[Snapshot], wanted: Callable[[int, int, int], bool]) -> Iterator[Snapshot]:
        """Those whose call, serial and step are `wanted`. One comes again if other nodes can stand in by then."""
        tried: list[object] = []
        while not self._clock.hurried:
            whole = (s for s in reversed(known) if not any(self._ranks[rank].peer.lost for rank in s.parts))
            best = next((s for s in whole if s not in tried and wanted(s.plan.call, s.plan.serial, s.plan.step)), None)
            floor = (best.plan.call, best.plan.serial) if best is not None else ()
            lost = self._lost()
            survey = self._survey() if lost and self._peer_copies else []
            later = [
                listed
                for listed in survey
                for kept in [listed.first]
                if (kept.call, kept.serial) > floor and wanted(kept.call, kept.serial, kept.step)
            ]
            if lost != self._lost():
                continue
            usable = [listed for listed in later if len(listed.stand_ins) == len(lost)]
            self.problem = None if usable or best else self._explain(later, lost)
            if listed := next((found for found in usable if (found.first.number, found.stand_ins) not in tried), None):
                tried.append((listed.first.number, listed.stand_ins))
                if (rebuilt := self._rebuild(listed)) is not None:
                    yield rebuilt
            elif best is not None:
                tried.append(best)
                yield best
            else:
                return

    def _lost(self) -> list[Peer]:
        return [peer for peer in self._ranks.roster if peer.lost is not None]

    def _ask(self, requests: Iterable[tuple[Peer, Message]]) -> list[Message | None]:
        calls = [peer.call(request) for peer, request in requests]
        waiting: list[Future[Message | None]] = calls.copy()

        def all_answered() -> bool:
            while waiting and waiting[-1].done():
                waiting.pop()
            return not waiting

        self._clock.until(lambda: all_answered() or self._clock.hurried, _ANSWER_SECONDS)
        return [call.result() if call.done() else None for call in calls]

    def _survey(self) -> list[_Listed]:
        """The snapshots of which every node that is left has its own shares, the newest first."""
        lost = {peer.node.id: peer for peer in self._lost()}
        left = [peer for peer in self._ranks.roster if peer.lost is None]
        found: dict[int, _Listed] = {}
        for peer, answer in zip(left, self._ask((peer, ListSnapshots()) for peer in left), strict=True):
            for kept in answer.snapshots if isinstance(answer, SnapshotsListed) else ():
                listed = found.setdefault(kept.number, _Listed(kept))
                listed.keepers, listed.copies = listed.keepers + 1, max(listed.copies, kept.copies)
                listed.stand_ins.update((lost[node], peer) for node in kept.held if node in lost)
        return [found[number] for number in sorted(found, reverse=True) if found[number].keepers == len(left)]

    def _explain(self, snapshots: Sequence[_Listed], lost: Sequence[Peer]) -> str | None:
        if (listed := next((found for found in snapshots if found.copies), None)) is None:
            return None
        holders = holders_among(self._ranks.roster, listed.copies)
        missing = [peer for peer in lost if peer not in listed.stand_ins]
        source = min(missing, key=lambda peer: sum(holder.lost is None for holder in holders[peer]))
        text = f"a share of the snapshot of step {listed.first.step} went with {source.node.host}"
        if left := [holder.node.host for holder in holders[source] if holder.lost is None]:
            return f"{text}, and there is no whole copy of it on {some(left)}"
        copy = "copy" if listed.copies == 1 else "copies"
        return f"{text}, and its {copy} with {some([holder.node.host for holder in holders[source]])}"

    def _rebuild(self, listed: _Listed) -> Snapshot | None:
        """Its coverage is proven again, from what each node knew of its own ranks when the snapshot was copied."""
        roster, stand_ins = self._ranks.roster, listed.stand_ins
        answers = self._ask((stand_ins.get(peer, peer), _describing(listed.first, peer)) for peer in roster)
        accounts = [answer for answer in answers if isinstance(answer, SharesAccount)]
        if len(accounts) < len(roster):
            return None
        evidence = Evidence()
        for account in accounts:
            evidence.add(account.described)
            for rank, witness in account.witnessed.items():
                self._holdings.witnesses.add(rank, witness)
        records, small = copied_in(account.records for account in accounts)
        if not isinstance(plan := plan_snapshot(records, evidence), Plan):
            return None
        if (copiers := _copiers(plan, accounts)) is None or isinstance(parts := choose_parts(plan, copiers), Copies):
            return None
        return Snapshot(plan, parts, small, listed.first.side, stand_ins)


def _describing(snapshot: KeptSnapshot, source: Peer) -> DescribeShares:
    return DescribeShares(snapshot.number, snapshot.side, source.node.id)


def _copiers(plan: Plan, accounts: Iterable[SharesAccount]) -> Mapping[Piece, set[int]] | None:
    """The ranks that have copied each contested piece. None if the state was divided otherwise than in the plan."""
    copiers: dict[Piece, set[int]] = defaultdict(set)
    for allotment in (allotment for account in accounts for allotment in account.allotments):
        if allotment != plan.division.allot(allotment.rank, allotment.keys):
            return None
        for key in allotment.keys:
            copiers[plan.division.contested[allotment.rank].pieces[key]].add(allotment.rank)
    return copiers
