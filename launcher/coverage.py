"""Which step can be saved, and who writes what. Pure functions of the census."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from safelaunch.journal import Record
from safelaunch.text import name_ranks

from .evidence import Copies, Evidence


@dataclass(frozen=True)
class Standing:
    """One rank in a census."""

    records: tuple[Record, ...]  # of the current call of `protect`, oldest first
    clean_at: int | None  # the step whose large state it holds and can write
    why_not: str = ""


@dataclass(frozen=True)
class Plan:
    call: int
    step: int
    copies: tuple[Copies, ...]
    writers: frozenset[int]
    records: dict[int, Record]  # for a rank with no record of the step, its last one before it
    donors: dict[int, int]
    caveats: tuple[str, ...]


@dataclass(frozen=True)
class Uncovered:
    reason: str


def choose(census: Mapping[int, Standing], evidence: Evidence, after: int = 0) -> Plan | Uncovered:
    """The newest step beyond `after` at which clean ranks hold every piece of state."""
    steps = sorted({s.clean_at for s in census.values() if s.clean_at is not None and s.clean_at > after}, reverse=True)
    outcomes = []
    for step in steps:
        outcomes.append(plan_step(census, evidence, step))
        if isinstance(outcomes[-1], Plan):
            return outcomes[-1]
    return outcomes[0] if outcomes else Uncovered(f"no rank holds a clean new step: {_explain(census, census)}")


def plan_step(census: Mapping[int, Standing], evidence: Evidence, step: int) -> Plan | Uncovered:
    records = {rank: [r for r in standing.records if r.step <= step] for rank, standing in census.items()}
    if unknown := [rank for rank, found in records.items() if not found]:
        return Uncovered(f"what state {name_ranks(unknown)} held at step {step} is not known")
    writers = frozenset(rank for rank, standing in census.items() if standing.clean_at == step)
    copies = evidence.group(records)
    for found in copies:
        if found.piece.nbytes and writers.isdisjoint(found.ranks):
            return Uncovered(f"no clean rank holds {found.piece.key} of step {step}: {_explain(census, found.ranks)}")

    last = {rank: found[-1] for rank, found in records.items()}
    donor = min(rank for rank, record in last.items() if record.step == step)
    donors = {rank: donor for rank, record in last.items() if record.step != step}
    caveats = dict.fromkeys(line for record in last.values() for line in record.caveats.decode().splitlines())
    if donors:
        text = (
            f"{name_ranks(donors)} had not committed step {step}, so the random state there is that of an earlier "
            f"step, and the other small state is rank {donor}'s"
        )
        caveats[text] = None
    return Plan(last[donor].call, step, tuple(copies), writers, last, donors, tuple(caveats))


def _explain(census: Mapping[int, Standing], ranks: Collection[int]) -> str:
    by_reason: dict[str, list[int]] = {}
    for rank in ranks:
        by_reason.setdefault(census[rank].why_not or f"was at step {census[rank].clean_at}", []).append(rank)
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
