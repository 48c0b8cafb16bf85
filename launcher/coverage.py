"""Which step can be saved, and who writes what. Pure functions of the census."""

from __future__ import annotations

import pickle
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from safelaunch.journal import Record
from safelaunch.messages import FREE, IRREPLACEABLE
from safelaunch.text import name_ranks

from .evidence import Copies, Evidence


@dataclass(frozen=True)
class Standing:
    """One rank in a census."""

    records: tuple[Record, ...]  # of the current call of `protect`, oldest first
    clean: range  # the serials of the commits whose large state it holds and can write
    why_not: str = ""
    lost: bool = False  # with its node, so its last records were never read


@dataclass(frozen=True)
class Plan:
    call: int
    serial: int
    step: int
    copies: tuple[Copies, ...]
    writers: frozenset[int]
    records: dict[int, Record]  # for a rank with no record of the step, its last one before it
    donors: dict[int, int]
    caveats: tuple[str, ...]
    lockstep: tuple[str, ...] = ()
    resizable: bool = True

    @property
    def nbytes(self) -> int:
        return sum(copies.piece.nbytes for copies in self.copies)


@dataclass(frozen=True)
class Uncovered:
    reason: str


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
    gone = [r for r, s in census.items() if s.lost and not (records[r] and records[r][-1].serial in recent)]
    unsampled = {rank: known for rank in gone if (known := evidence.latest(rank, recent[serial], serial))}
    if unknown := [rank for rank, found in records.items() if (rank in gone or not found) and rank not in unsampled]:
        return Uncovered(f"what state {name_ranks(unknown)} held at step {step} is not known")
    if tied := [rank for rank, inventory in unsampled.items() if inventory.tie == IRREPLACEABLE]:
        return Uncovered(f"the place of {name_ranks(tied)} in the data at step {step} went with the node")
    copies = evidence.group({rank: found for rank, found in records.items() if rank not in gone}, unsampled)
    for found in copies:
        if found.piece.nbytes and writers.isdisjoint(found.ranks):
            return Uncovered(f"no clean rank holds {found.piece.key} of step {step}: {_explain(census, found.ranks)}")

    donor = min(rank for rank, found in records.items() if found and found[-1].serial == serial)
    stand_in = records[donor][-1]._replace(serial=0, own=pickle.dumps({}, 5))
    last = {rank: found[-1] if found else stand_in for rank, found in records.items()}
    donors = {rank: donor for rank, record in last.items() if record.serial != serial}
    caveats = dict.fromkeys(line for record in last.values() for line in record.caveats.decode().splitlines())
    if late := donors.keys() - gone:
        text = (
            f"{name_ranks(late)} had not committed step {step}, so the random state there is that of an earlier "
            f"step, and the other small state is rank {donor}'s"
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
    return Plan(call, serial, step, tuple(copies), writers, last, donors, tuple(caveats), lockstep, resizable)


def _explain(census: Mapping[int, Standing], ranks: Collection[int]) -> str:
    by_reason: dict[str, list[int]] = {}
    for rank in ranks:
        by_reason.setdefault(census[rank].why_not or "was at another step", []).append(rank)
    return "; ".join(
        f"{name_ranks(found)} {reason.replace('was ', 'were ', 1) if len(found) > 1 else reason}"
        for reason, found in by_reason.items()
    )


def share_out(copies: Sequence[Copies], writers: Collection[int]) -> dict[int, list[Copies]]:
    """Give each piece to one of its holders among `writers`, evening out the bytes. A piece with none is left out."""
    shares: dict[int, list[Copies]] = {}
    load = dict.fromkeys(writers, 0)
    for found in sorted(copies, key=lambda found: (len(found.ranks), -found.piece.nbytes)):
        if holders := [rank for rank in found.ranks if rank in load]:
            rank = min(holders, key=load.__getitem__)
            shares.setdefault(rank, []).append(found)
            load[rank] += found.piece.nbytes
    return shares
