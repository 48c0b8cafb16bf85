"""Finds the protected object whose small state makes every commit slow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from ..control.remarks import remark
from ..slots.base import Slot

SLOW_SECONDS = 0.005
SLOW_SHARE = 0.02  # of a step
SLOW_COMMITS = 5  # in a row. A busy machine delays some commits, so each slot is judged by its fastest.


class TimedCapture:
    """Captures slots. They are timed one by one only while all of them together are slow."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._slots = slots
        self._slow = 0
        self._since = 0.0
        self._fastest: dict[str, float] = {}
        self._warned = False

    def __call__(self) -> dict[str, tuple[str, Any]]:
        began = perf_counter()
        if self._slow:
            shared = {slot.name: (slot.kind, self._timed(slot)) for slot in self._slots}
        else:
            shared = {slot.name: (slot.kind, slot.capture()) for slot in self._slots}
        if perf_counter() - began < SLOW_SECONDS or self._warned:
            self._slow = 0
        elif not self._slow:
            self._slow, self._since, self._fastest = 1, began, {}
        elif self._slow < SLOW_COMMITS:
            self._slow += 1
        else:
            self._slow = 0
            self._judge((began - self._since) / SLOW_COMMITS)
        return shared

    def _timed(self, slot: Slot) -> Any:
        began, captured = perf_counter(), slot.capture()
        self._fastest[slot.name] = min(perf_counter() - began, self._fastest.get(slot.name, math.inf))
        return captured

    def _judge(self, step_seconds: float) -> None:
        name = max(self._fastest, key=self._fastest.__getitem__)
        if self._fastest[name] >= max(SLOW_SECONDS, SLOW_SHARE * step_seconds):
            self._warned = True
            # No figure of this rank's: the agent shows equal remarks once.
            remark(
                f"copying the state of `{name}` takes more than {SLOW_SECONDS * 1000:.0f} ms at every commit; "
                "keep bulky data in large tensors, which are not copied, or leave it unprotected"
            )
