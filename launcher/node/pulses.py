"""Sums up the pulses of a node's workers, so that the leader gets one message for each node and beat."""

from __future__ import annotations

from collections.abc import Callable

from safelaunch import messages as m
from safelaunch.journal import Progress

from ..clock import Clock
from ..protocol.orders import Alike, Pulses, Start

# The workers of a node beat at the same instants. The leader looks a quarter of a beat later, and this is less.
_HOLD_SECONDS = m.PULSE_SECONDS / 10
# Beyond this, a rank that is making progress is heard at every second beat, which is still too often to seem silent.
_MANY_NODES = 128


class PulseBatch:
    def __init__(self, clock: Clock, start: Start, workers: int, send: Callable[[m.Message], None]) -> None:
        self._clock, self._attempt, self._workers, self._send = clock, start.attempt, workers, send
        self._thinned = len(start.roster) > _MANY_NODES
        self._in_long_section: set[int] = set()  # as far as the leader knows
        self._held: dict[int, tuple[m.Pulse, Progress | None]] = {}

    def add(self, rank: int, pulse: m.Pulse, progress: Progress | None) -> None:
        routine = not (pulse.stack or pulse.in_long_section or rank in self._in_long_section)
        if self._thinned and pulse.beat % 2 and routine:
            return
        (self._in_long_section.add if pulse.in_long_section else self._in_long_section.discard)(rank)
        if rank in self._held:
            self.flush()
        held = self._held
        held[rank] = pulse, progress
        if len(held) == self._workers:
            self.flush()
        elif len(held) == 1:
            self._clock.later(_HOLD_SECONDS, lambda: self.flush() if held is self._held else None)

    def flush(self) -> None:
        if held := self._held:
            self._held = {}
            groups: dict[tuple[m.Pulse, Progress | None], list[int]] = {}
            for rank, both in held.items():
                groups.setdefault(both, []).append(rank)
            self._send(Pulses(self._attempt, tuple(Alike(tuple(ranks), *both) for both, ranks in groups.items())))

    def drop(self) -> None:
        self._held = {}
