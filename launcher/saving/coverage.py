"""Which step can be saved, and who writes what. Pure functions of the census."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from safelaunch.messages import FREE, IRREPLACEABLE
from safelaunch.text import name_ranks

from ..protocol.summaries import Stamp
from .copies import Copies, Unheld, copies_among, in_question, out_of_step
from .division import Division
from .evidence import Evidence, Inquiry
from .replicas import RankEvidence


@dataclass(frozen=True)
class Standing:
    """One rank in a census."""

    records: tuple[Stamp, ...]  # of the current call of `protect`, oldest first, each with a known inventory
    clean: range  # the serials of the commits whose large state it holds and can write
    why_not: str = ""
    lost: bool = False  # with its node, so its last records were never read
    asked: bool = False  # it has digested what was in question, so no older evidence may stand in for a digest


@dataclass(frozen=True)
class Plan:
    call: int
    serial: int
    step: int
    division: Division  # each rank's disjoint groups are for it to write
    copies: tuple[Copies, ...]  # all other pieces
    writers: frozenset[int]
    records: dict[int, Stamp]  # for a rank with no record of the step, its last one before it, or else its donor's
    donors: dict[int, int]
    unrecorded: frozenset[int]  # the ranks that have their donor's record
    caveats: tuple[str, ...]
    lockstep: tuple[str, ...] = ()
    resizable: bool = True

    @property
    def nbytes(self) -> int:
        return sum(self.division.disjoint_bytes.values()) + sum(copies.piece.nbytes for copies in self.copies)


@dataclass(frozen=True)
class Uncovered:
    reason: str


def digests_wanted(census: Mapping[int, Standing], evidence: Evidence) -> dict[int, tuple[str, ...]]:
    """For each clean rank, the keys that it must digest before a step is chosen."""
    serials = {
        rank: s.records[-1].serial for rank, s in census.items() if s.records and s.records[-1].serial in s.clean
    }
    if not serials or len(census) == 1:
        return {}
    call = census[min(serials)].records[-1].call
    inquiries = {rank: _inquiry(evidence, rank, s.records, s.clean) for rank, s in census.items() if s.records}
    for rank in census.keys() - inquiries.keys():
        if (inventory := evidence.latest(rank, call)) is not None:
            inquiries[rank] = Inquiry(inventory, (), range(0))
    return in_question(evidence.gather(inquiries)[1], serials)


def likely_copies(records: Mapping[int, Sequence[Stamp]], evidence: Evidence) -> tuple[Division, list[Copies]]:
    """The sets of copies that the latest digests and samples suggest. This plans a snapshot, and proves nothing.

    Every rank needs a record, of the same call.
    """
    newest = max(found[-1].serial for found in records.values())
    current = range(newest, newest + 1)
    division, ranks = evidence.gather({r: _inquiry(evidence, r, found, current) for r, found in records.items()})
    copies = copies_among(ranks, division, None)
    assert not isinstance(copies, Unheld)
    return division, copies


def _inquiry(evidence: Evidence, rank: int, records: Sequence[Stamp], current: range, asked: bool = False) -> Inquiry:
    inventory = evidence.inventory_of(rank, records[-1])
    assert inventory is not None
    return Inquiry(inventory, records, current, asked)


def choose(census: Mapping[int, Standing], evidence: Evidence, after: int = 0) -> Plan | Uncovered:
    """The newest step, beyond commit `after`, at which clean ranks hold every piece of state.

    If that step has several commits, an exact one comes before a later one.
    """
    clean = {r.serial: r.step for s in census.values() for r in s.records if r.serial in s.clean and r.serial > after}
    first: Uncovered | None = None
    for step in sorted(set(clean.values()), reverse=True):
        serials = sorted((serial for serial in clean if clean[serial] == step), reverse=True)
        outcomes = [plan_commit(census, evidence, serial, step) for serial in serials]
        if plans := [outcome for outcome in outcomes if isinstance(outcome, Plan)]:
            return min(plans, key=lambda plan: len(plan.caveats))
        first = first or next(outcome for outcome in outcomes if isinstance(outcome, Uncovered))
    return first or Uncovered(f"no rank holds a clean new step: {_explain(census, census)}")


def plan_commit(census: Mapping[int, Standing], evidence: Evidence, serial: int, step: int) -> Plan | Uncovered:
    records = {rank: [r for r in standing.records if r.serial <= serial] for rank, standing in census.items()}
    writers = frozenset(rank for rank, standing in census.items() if serial in standing.clean)
    recent = {r.serial: r.call for rank in writers for r in records[rank]}
    # Of a rank that went with its node we have the inventory, and at best the record of some snapshot.
    gone = {r for r, s in census.items() if s.lost and not (records[r] and records[r][-1].serial in recent)}
    unsampled = {rank: known for rank in gone if (known := evidence.latest(rank, recent[serial], serial))}
    if unknown := [rank for rank, found in records.items() if (rank in gone or not found) and rank not in unsampled]:
        return Uncovered(f"what state {name_ranks(unknown)} held at step {step} is not known")
    if tied := [rank for rank, inventory in unsampled.items() if inventory.tie == IRREPLACEABLE]:
        return Uncovered(f"the place of {name_ranks(tied)} in the data at step {step} went with the node")
    only = range(serial, serial + 1)
    inquiries = {rank: Inquiry(inventory, (), only) for rank, inventory in unsampled.items()}
    for rank in records.keys() - unsampled.keys():
        current, asked = (census[rank].clean, census[rank].asked) if rank in writers else (only, False)
        inquiries[rank] = _inquiry(evidence, rank, records[rank], current, asked)
    division, ranks = evidence.gather(inquiries)
    ahead = out_of_step(ranks)
    # A rank that has joined makes no steps, so one with no record of this step may never have been going to make it.
    if evidence.joins() and (ahead or not all(found.is_present for found in ranks.values())):
        return Uncovered(f"under DDP's Join, step {step} is not known to be the same iteration on all ranks")
    copies = unheld_disjoint(ranks, division, writers) or copies_among(ranks, division, writers)
    if isinstance(copies, Unheld):
        return Uncovered(f"no clean rank holds {copies.key} of step {step}: {_explain(census, copies.ranks)}")

    donor = min(rank for rank, found in records.items() if found and found[-1].serial == serial)
    unrecorded = frozenset(rank for rank, found in records.items() if not found)
    last = {rank: (found or records[donor])[-1] for rank, found in records.items()}
    donors = {rank: donor for rank, record in last.items() if record.serial != serial or rank in unrecorded}
    caveats = dict.fromkeys(line for record in last.values() for line in record.caveats.splitlines())
    if late := donors.keys() - gone:
        text = (
            f"{name_ranks(late)} had not committed step {step}, so the random state there is that of an earlier "
            f"step, and the other small state is rank {donor}'s"
        )
        caveats[text] = None
    if ahead:
        text = (
            f"{name_ranks(ahead)} had been in more collectives than the others by step {step}, so that step may "
            "not be the same iteration on all ranks"
        )
        caveats[text] = None
    if gone:
        text = (
            f"the state of {name_ranks(gone)} went with the node, so the random state there is not that of step "
            f"{step}, and the rest is from ranks that had the same tensors when last compared"
        )
        caveats[text] = None
    call, resizable = last[donor].call, evidence.tie() == FREE and all(found.common for found in copies)
    lockstep = evidence.lockstep(census, call)
    return Plan(
        call,
        serial,
        step,
        division,
        tuple(copies),
        writers,
        last,
        donors,
        unrecorded,
        tuple(caveats),
        lockstep,
        resizable,
    )


def unheld_disjoint(ranks: Mapping[int, RankEvidence], division: Division, writers: Collection[int]) -> Unheld | None:
    """A disjoint piece of a rank that cannot write, if there is one."""
    absent = [rank for rank in ranks if rank not in writers and division.disjoint_bytes[rank]]
    first = min(absent, key=lambda rank: (-ranks[rank].last, rank), default=None)
    return None if first is None else Unheld(division.first_disjoint_key(first), (first,))


def _explain(census: Mapping[int, Standing], ranks: Collection[int]) -> str:
    by_reason: dict[str, list[int]] = {}
    for rank in ranks:
        by_reason.setdefault(census[rank].why_not or "was at another step", []).append(rank)
    return "; ".join(
        f"{name_ranks(found)} {reason.replace('was ', 'were ', 1) if len(found) > 1 else reason}"
        for reason, found in by_reason.items()
    )


def share_out(copies: Sequence[Copies], loads: Mapping[int, int]) -> dict[int, list[Copies]]:
    """Give each piece to one of its holders, evening out the bytes.

    `loads` has the ranks that can write, with the bytes that each has already. A piece with no such holder is left out.
    """
    shares: dict[int, list[Copies]] = {}
    load = dict(loads)
    heaps: dict[int, list[tuple[int, int]]] = {}  # for each tuple of holders, by its identity
    for found in sorted(copies, key=lambda found: (len(found.ranks), -found.piece.nbytes)):
        if (heap := heaps.get(id(found.ranks))) is None:
            heap = heaps[id(found.ranks)] = sorted((load[rank], rank) for rank in found.ranks if rank in load)
        while heap and heap[0][0] != load[rank := heap[0][1]]:
            heapq.heapreplace(heap, (load[rank], rank))
        if heap:
            shares.setdefault(heap[0][1], []).append(found)
            load[heap[0][1]] += found.piece.nbytes
    return shares
