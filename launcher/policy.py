"""Whether to restart after a failure. Pure: the caller supplies the facts and the time."""

from __future__ import annotations

import re
from dataclasses import dataclass

from .failures import Failure

DEFAULT_RESTARTS = 3
IDENTICAL_FAILURES = 3
# An attempt that saved this many new steps, or saved some after this long, refills the default budget.
SUSTAINED_STEPS = 1000
SUSTAINED_SECONDS = 600.0

_VARYING = re.compile(r"0x[0-9a-fA-F]+|\d+")


@dataclass(frozen=True)
class Decision:
    restart: bool
    reason: str


def signature(failure: Failure) -> tuple[str, str, int | None] | None:
    """What makes two failures the same. Addresses, ports, process ids and the rank differ by chance.

    Without a step nothing is the same: a script that resumes by itself may have run for days in between.
    """
    if failure.step is None:
        return None
    return failure.kind, _VARYING.sub("#", failure.message.partition("\n")[0]), failure.step


class RestartPolicy:
    def __init__(self, max_restarts: int | None) -> None:
        self.restarts = 0
        self._explicit = max_restarts
        self._spent = 0
        self._seen: list[object] = []

    def budget(self, protected: bool) -> int:
        if self._explicit is not None:
            return self._explicit
        return DEFAULT_RESTARTS if protected else 0

    def most(self, protected: bool) -> int:
        """How many restarts this launch can come to, as things stand."""
        return self.restarts - self._spent + self.budget(protected)

    def decide(self, failure: Failure, protected: bool, steps_saved: int, seconds: float) -> Decision:
        self._seen.append(signature(failure))
        if self._seen[-1] is not None and self._seen.count(self._seen[-1]) >= IDENTICAL_FAILURES:
            return Decision(False, f"this is the third time that step {failure.step} has failed in the same way")
        sustained = steps_saved >= SUSTAINED_STEPS or (steps_saved > 0 and seconds >= SUSTAINED_SECONDS)
        if self._explicit is None and sustained:
            self._spent = 0
        budget = self.budget(protected)
        if self._spent < budget:
            self._spent += 1
            self.restarts += 1
            return Decision(True, f"restart {self._spent} of {budget}")
        if self._explicit is None and not protected:
            return Decision(False, "the script protects no state, so it restarts only with --max-restarts")
        return Decision(False, f"all {budget} restarts are spent" if budget else "--max-restarts is 0")
