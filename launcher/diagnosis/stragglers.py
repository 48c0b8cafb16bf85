"""Notices a rank that keeps the others waiting, step after step."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping

from safelaunch.messages import Pulse

STEPS = 12  # distinct steps that must have been sampled before each judgement
SHARE_OF_STEPS, SHARE_OF_TIME = 0.6, 0.2


class Stragglers:
    def __init__(self) -> None:
        self._late: dict[int, list[int | None]] = defaultdict(list)  # by step: who all the others waited for

    def observe(self, pulses: Mapping[int, Pulse]) -> tuple[int, float] | None:
        """Takes one instant's pulses. Returns a straggler, and the share of time that the others waited for it."""
        working = [rank for rank, pulse in pulses.items() if pulse.waiting_in is None]
        alone = working[0] if len(working) == 1 < len(pulses) else None
        samples = self._late[min(pulse.steps for pulse in pulses.values())]
        if len(samples) < 1000:  # a long pause is a hang's business
            samples.append(alone)
        if len(self._late) < STEPS:
            return None
        by_step, self._late = list(self._late.values()), defaultdict(list)
        steps = Counter(rank for step in by_step for rank in set(step) if rank is not None)
        for rank, late_in in steps.most_common(1):
            share = sum(step.count(rank) for step in by_step) / sum(map(len, by_step))
            if late_in >= SHARE_OF_STEPS * STEPS and share >= SHARE_OF_TIME:
                return rank, share
        return None
