"""What an attempt's ranks have said of the state that they hold, and of the writes that they were asked for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from safelaunch.journal import Record

from ..leader.rank_state import RankState
from ..leader.ranks import Ranks
from ..protocol.orders import Unshared
from ..protocol.summaries import DataFiles, Records, Stamp, Summary
from ..topic import Topic
from .coverage import Plan
from .division import Division
from .evidence import Evidence
from .witnesses import Witnesses


class _Journal(NamedTuple):
    """Some records of one rank."""

    stamps: tuple[Stamp, ...] = ()
    small: tuple[Record, ...] = ()  # the same ones, without samples. Empty if its node has kept them


class Holdings:
    def __init__(self, ranks: Ranks, evidence: Evidence | None = None) -> None:
        self.ranks = ranks
        self.evidence = evidence or Evidence()
        self.witnesses = Witnesses()
        self.written: Topic[[DataFiles]] = Topic()
        self._read: dict[int, _Journal] = {}  # as of the last `read_records`
        self._copied: dict[int, _Journal] = {}  # of each rank's last snapshot
        self._told_at: tuple[int, int] | None = None  # the commit of the inventories that `_told` is of
        self._told: Division | None = None
        self._files = ranks.first_number
        heirs = {node.id for node in ranks.group.ledger.heirs}
        self._heirs = [peer for peer in ranks.roster if peer.node.id in heirs and peer is not ranks.group.me]
        ranks.summed_up.subscribe(self._hear)
        ranks.records_read.subscribe(lambda records: self._read.update(_journals(records)))

    def _hear(self, summary: Summary) -> None:
        if summary.described is not None:
            self.evidence.add(summary.described)
            for heir in self._heirs:
                heir.send(summary.described)
        for copied in summary.copied:
            self.add_copied(copied.records)
        for rank, witness in summary.witnessed.items():
            self.witnesses.add(rank, witness)
        if summary.written.files:
            self.written.emit(summary.written)

    def add_copied(self, records: Records) -> None:
        """Take in the records of some ranks' last snapshot."""
        self._copied.update(_journals(records))

    def has_copied(self, rank: int) -> bool:
        return rank in self._copied

    def tell_unshared(self) -> None:
        """Tell the nodes what they need not send, once all ranks have described one commit."""
        ranks, place = self.ranks, self.evidence.common_place(len(self.ranks))
        if place is None or place == self._told_at:
            return
        latest = ((state.rank, self.evidence.latest(state.rank, place[0])) for state in ranks)
        self._told_at, division = place, self.evidence.division((rank, found) for rank, found in latest if found)
        if self._told is None or division.by_rank != self._told.by_rank:
            self._told = division
            for peer in ranks.roster:
                allotments = tuple(division.allot(state.rank) for state in ranks.on(peer))
                peer.send(Unshared(allotments, keep_small=peer is not ranks.group.me))

    def read_records(self) -> None:
        self.tell_unshared()
        self.ranks.refresh(records=True)

    def records(self, state: RankState, call: int) -> tuple[Stamp, ...]:
        """A rank's records, as of the last `read_records`. One counts once its inventory has come."""
        stamps = self._journal(state).stamps
        return tuple(r for r in stamps if r.call == call and self.evidence.inventory_of(state.rank, r))

    def _journal(self, state: RankState) -> _Journal:
        found, copied = self._read.get(state.rank, _NONE), self._copied.get(state.rank)
        return copied if state.lost and copied is not None and _last(copied) > _last(found) else found

    def has_moved(self, state: RankState) -> bool:
        """Whether the rank has committed since its records were read."""
        progress, last = state.training.progress, _last(self._read.get(state.rank, _NONE))
        return progress is not None and not state.lost and (progress.call, progress.serial) != last

    def small_state(self, plan: Plan) -> dict[int, Record]:
        """Of a plan that was made from `records`: by rank, those of its records that their nodes have not kept."""
        return {
            rank: record
            for rank, stamp in plan.records.items()
            for record in self._journal(self.ranks[rank]).small
            if record[:2] == (stamp.call, stamp.serial) and rank not in plan.unrecorded
        }

    def copied(self) -> tuple[dict[int, Stamp], dict[int, Record]]:
        """By rank, the record of its last snapshot, and the small state of those whose nodes have not kept it."""
        return _of_snapshot(self._copied.items())

    def next_file(self) -> int:
        """A number for a file. It is never the same twice, since a writer that had stalled may yet report."""
        self._files += 1
        return self._files - 1


_NONE = _Journal()


def copied_in(nodes: Iterable[Records]) -> tuple[dict[int, Stamp], dict[int, Record]]:
    """As `Holdings.copied`, from the nodes' records of one snapshot."""
    return _of_snapshot(pair for records in nodes for pair in _journals(records))


def _of_snapshot(by_rank: Iterable[tuple[int, _Journal]]) -> tuple[dict[int, Stamp], dict[int, Record]]:
    journals = sorted(by_rank, key=lambda pair: pair[0])
    return {r: found.stamps[0] for r, found in journals}, {r: f.small[0] for r, f in journals if f.small}


def _last(journal: _Journal) -> tuple[int, ...]:
    return (journal.stamps[-1].call, journal.stamps[-1].serial) if journal.stamps else ()


def _journals(records: Records) -> Iterator[tuple[int, _Journal]]:
    stamps = {rank: stamped.stamps for stamped in records.stamped for rank in stamped.ranks}
    small: dict[int, list[Record]] = {}
    for found in records.small:
        at = stamps[found.rank][found.stamp]
        caveats, own, shared, table, buffers = (records.parts[number] for number in found.parts)
        record = Record(
            at.call, at.serial, at.step, at.inventory, found.seconds, caveats, own, shared, table, buffers, b""
        )
        small.setdefault(found.rank, []).append(record)
    return ((rank, _Journal(found, tuple(small.get(rank, ())))) for rank, found in stamps.items())
