"""Follows an attempt's ranks from their start until they train."""

from __future__ import annotations

from safelaunch import messages as m

from ..meter import Meter
from ..protocol.orders import Start
from ..topic import Topic
from .accounts import Accounts
from .context import LeaderContext
from .rank_state import RankState
from .ranks import Everyone, Ranks


class Resumption:
    def __init__(self, context: LeaderContext, accounts: Accounts, ranks: Ranks, start: Start) -> None:
        self.done = False  # whether every rank has come to the call of `protect` that the attempt resumes
        self.completed: Topic[[]] = Topic()
        self._context, self._accounts, self._ranks, self._start = context, accounts, ranks, start
        self._all_there = Everyone(ranks, self._is_there)
        self._meter: Meter | None = None
        self._restored = [0] * len(ranks)  # bytes
        ranks.heard.subscribe(self._hear)

    def _is_there(self, state: RankState) -> bool:
        return state.training.protected is not None and state.training.protected.call >= self._start.call

    def _hear(self, _: RankState, message: m.Message) -> None:
        if isinstance(message, m.Protected) and not self.done and self._all_there():
            self.done = True
            self.close()
            self.completed.emit()

    def look(self) -> None:
        """Read from the pulses how far the restore has come, and whether training has begun."""
        if self.done and self._accounts.training:
            return
        pulses = {state.rank: pulse for state in self._ranks if (pulse := state.heartbeat.pulse) is not None}
        if not self._context.settings.bootstrap or any(pulse.steps or pulse.collectives for pulse in pulses.values()):
            self._accounts.begin_training()
        for rank, pulse in pulses.items():
            if pulse.restored is not None and not self.done:
                self._restored[rank] = pulse.restored
                if self._meter is None:
                    self._meter = Meter(f"restoring step {self._start.step}", None, lambda: sum(self._restored))

    def close(self) -> None:
        if self._meter is not None:
            self._meter.close()
