"""Takes the checkpoints that are demanded and that no scheduled snapshot will give."""

from __future__ import annotations

from collections.abc import Callable

from safelaunch.messages import PULSE_SECONDS

from ..leader.ranks import Ranks
from .demands import Demands
from .periodic import Periodic


class OnDemand:
    def __init__(self, demands: Demands, ranks: Ranks, periodic: Periodic, take: Callable[[str], str | None]) -> None:
        """`take` stops the ranks, copies or saves their newest step for that reason, and returns what went wrong."""
        self._demands, self._ranks, self._periodic, self._take = demands, ranks, periodic, take

    def advance(self) -> float:
        """Do what is due, and return the seconds until more may be."""
        demands = self._demands
        seconds = demands.note_time()
        demands.news = False
        if not demands.pending:
            return seconds
        if any(demand.commit is None for demand in demands.pending):
            self._ranks.refresh()
            demands.place()
        demands.reconcile()
        self._periodic.write_demanded()
        if (unmet := [d for d in demands.unmet() if not self._periodic.will_copy(d)]) and not self._ranks.failed:
            # What could not be taken is tried again only after another commit.
            furthest = demands.furthest()
            if ready := [demand for demand in unmet if demand.tried_at is None or demand.tried_at < furthest]:
                problem = self._take(max(demand.reason for demand in ready))
                for demand in ready:
                    demand.tries += demand.label is None  # a write that was begun for it has counted
                    demand.tried_at = demands.furthest()
                    demand.problem = problem or demand.problem
                return 0.0
        for demand in demands.pending:
            if demand.label is not None or demand.tries:
                demands.let_go(demand)
        is_open = any(demand.label is None and not demand.given_up for demand in demands.pending)
        return min(seconds, PULSE_SECONDS) if is_open else seconds
