"""Whether to restart after a failure. Pure: the caller supplies the facts and the time."""

from __future__ import annotations

import re
from dataclasses import dataclass

from safelaunch.errors import TRAINING_FAILED

from ..diagnosis.failures import Failure
from ..protocol.membership import Budget

DEFAULT_RESTARTS = 3
IDENTICAL_FAILURES = 3
BLAMED_IN_A_ROW = 3
_REMEMBERED = 100
# An attempt that saved this many new steps, or saved some after this long, refills the default budget.
SUSTAINED_STEPS = 1000
SUSTAINED_SECONDS = 600.0

_UNPROTECTED = "the script protects no state, or had not got that far, so it restarts only with --max-restarts"
_VARYING = re.compile(r"0x[0-9a-fA-F]+|\d+")


@dataclass(frozen=True)
class Decision:
    restart: bool
    reason: str
    evict: bool = False  # the root cause's node is to leave the job
    status: int = TRAINING_FAILED  # the job's, if it is not restarted


@dataclass(frozen=True)
class Circumstances:
    """Of the root cause's node."""

    node: str = ""  # its id; empty if ranks on other nodes have failed by themselves too
    host: str = ""
    gone: bool = False
    dispensable: bool = False
    elastic: bool = False
    in_training: bool = False
    position: tuple[int, int] | None = None  # the call of `protect` and the step, also for an error outside training


def signature(failure: Failure, position: tuple[int, int] | None = None) -> tuple[str, str, int, int] | None:
    """What makes two failures the same. Addresses, ports, process ids and the rank differ by chance.

    Without a step nothing is the same: a script that resumes by itself may have run for days in between.
    """
    if position is None and failure.step is not None:
        position = 0, failure.step
    if position is None:
        return None
    if failure.kind == "node_lost":
        return failure.kind, "", *position
    return failure.kind, _VARYING.sub("#", failure.message.partition("\n")[0]), *position


class RestartPolicy:
    def __init__(self, max_restarts: int | None, so_far: Budget | None = None) -> None:
        so_far = so_far or Budget()
        self._spent = so_far.spent
        self._seen, self._blamed = list(so_far.seen), list(so_far.blamed)
        self._explicit = max_restarts

    def budget_now(self) -> Budget:
        seen, blamed = self._seen[-_REMEMBERED:], self._blamed[-BLAMED_IN_A_ROW:]
        return Budget(self._spent, tuple(seen), tuple(blamed))

    def budget(self, protected: bool) -> int:
        if self._explicit is not None:
            return self._explicit
        return DEFAULT_RESTARTS if protected else 0

    def left(self, protected: bool) -> int:
        return self.budget(protected) - self._spent

    def regroup(self, reason: str, protected: bool, elastic: bool) -> Decision:
        """A node has come or gone, which spends no budget. A lost node cannot be told from a preempted one."""
        if not (protected or elastic or self._explicit):
            return Decision(False, _UNPROTECTED)
        return Decision(True, reason)

    def decide(
        self, failure: Failure, protected: bool, steps_saved: int, seconds: float, where: Circumstances | None = None
    ) -> Decision:
        where = where or Circumstances()
        counts = not where.gone or (where.in_training and failure.kind == "node_lost")
        found = signature(failure, where.position) if counts else None
        self._seen.append(repr(found))
        identical = self._seen.count(self._seen[-1]) if found is not None else 1
        if identical >= IDENTICAL_FAILURES:
            what = "the script" if failure.step is None else f"step {failure.step}"
            return Decision(False, f"this is the third time that {what} has failed in the same way")
        if where.gone:
            return self.regroup(f"{where.host} is gone", protected, where.elastic)
        self._blamed.append(where.node)
        sustained = steps_saved >= SUSTAINED_STEPS or (steps_saved > 0 and seconds >= SUSTAINED_SECONDS)
        # The try that would be the last is made without the node, to tell a bad machine from a bug.
        times = IDENTICAL_FAILURES - 1 if identical > 1 else BLAMED_IN_A_ROW
        evict = bool(where.node) and where.dispensable and self._blamed[-times:] == [where.node] * times
        if self._explicit is None and (sustained or evict):
            self._spent = 0
        budget = self.budget(protected)
        if self._spent < budget:
            self._spent += 1
            blame = f"{where.host} was the root cause {times} times in a row, and leaves the job; " if evict else ""
            return Decision(True, f"{blame}restart {self._spent} of {budget}", evict)
        if self._explicit is None and not protected:
            return Decision(False, _UNPROTECTED)
        return Decision(False, f"all {budget} restarts are spent" if budget else "--max-restarts is 0")
