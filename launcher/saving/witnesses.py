"""The witnesses that the ranks have sent, for the checkpoints that are made of their commits."""

from __future__ import annotations

from collections import defaultdict, deque

from safelaunch.messages import Witnessed

from ..topic import Topic
from .coverage import Plan

_KEPT = 4  # for two snapshots, a checkpoint that is being written, and a census


class Witnesses:
    def __init__(self) -> None:
        self.added: Topic[[int, Witnessed]] = Topic()
        self._heard: dict[int, deque[Witnessed]] = defaultdict(lambda: deque(maxlen=_KEPT))

    def add(self, rank: int, witness: Witnessed) -> None:
        self._heard[rank].append(witness)
        self.added.emit(rank, witness)

    def of(self, plan: Plan) -> dict[int, Witnessed]:
        return {rank: found for rank in plan.records for found in self._heard[rank] if belongs(plan, rank, found)}


def belongs(plan: Plan, rank: int, witness: Witnessed) -> bool:
    """Whether this is the witness of the commit that the plan saves for that rank."""
    return rank not in plan.donors and witness.call == plan.call and witness.since <= plan.serial <= witness.serial
