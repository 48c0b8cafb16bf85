"""What happened to each rank that failed, and which of them is the root cause."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from dataclasses import dataclass

from safelaunch.messages import FailureKind, Fault

_OUT_OF_MEMORY = "the cgroup's counters show an out-of-memory kill; use less memory or raise the limit"
_OUR_THREADS = (" in _serve\n", " in _beat\n", " in _probe\n", " in _feed\n")
_HINTS = {
    signal.SIGBUS: "/dev/shm may be full: containers get 64 MB by default, and loader workers pass batches through it",
}


@dataclass(frozen=True)
class Failure:
    rank: int
    host: str
    kind: FailureKind
    message: str
    traceback: str
    step: int | None  # the one that it was working on; None outside training, or if nothing is protected
    exit_code: int

    def as_fault(self) -> Fault:
        return Fault(self.kind, self.message, self.traceback, self.exit_code)


@dataclass(frozen=True)
class Symptoms:
    """All that the agent knows of one rank."""

    rank: int
    host: str
    step: int | None
    failed_at: float | None = None
    fault: Fault | None = None  # what it reported
    exit_code: int | None = None
    crash_stack: str = ""
    handling: Fault | None = None  # the exception of the `except` or `finally` block that it was last seen in


@dataclass(frozen=True)
class Judgement:
    root_cause: Failure
    victims: tuple[Failure, ...]
    others: tuple[Failure, ...]  # ranks that failed later, for reasons of their own
    certain: bool  # False if all that is known so far could have been caused by a peer


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def judge(ranks: Sequence[Symptoms], out_of_memory: bool) -> Judgement:
    """The root cause is the first failure that no other rank could have caused."""
    failed = sorted((found for found in ranks if found.failed_at is not None), key=lambda found: found.failed_at or 0)
    root = next((found for found in failed if not _could_be_a_peers_fault(found)), None)
    certain = root is not None
    if root is None:
        # Nobody has owned up. A rank that was cleaning up after an exception has pulled the others down.
        suspects = [*failed, *ranks]
        root = next((found for found in suspects if found.handling and not found.handling.from_peer), None)
        if root is not None:
            root, certain = Symptoms(root.rank, root.host, root.step, fault=root.handling), True
    # An abort with no other cause is a crash of the rank's own.
    root = root or next((found for found in failed if found.fault is None), failed[0])
    rest = [found for found in failed if found.rank != root.rank]
    return Judgement(
        _describe(root, out_of_memory),
        tuple(_describe(found, out_of_memory) for found in rest if _could_be_a_peers_fault(found)),
        tuple(_describe(found, out_of_memory) for found in rest if not _could_be_a_peers_fault(found)),
        certain,
    )


def settles_the_cause(found: Symptoms) -> bool:
    """Whether `judge` is certain once it has these symptoms, whatever the other ranks show."""
    own_failure = found.failed_at is not None and not _could_be_a_peers_fault(found)
    return own_failure or (found.handling is not None and not found.handling.from_peer)


def _could_be_a_peers_fault(found: Symptoms) -> bool:
    """gloo aborts on a mismatched collective, and NCCL's watchdog on a lost peer."""
    return found.fault.from_peer if found.fault is not None else found.exit_code == -signal.SIGABRT


def _describe(found: Symptoms, out_of_memory: bool) -> Failure:
    fault = found.fault
    if fault is None:
        code = found.exit_code or 0
        if code >= 0:
            fault = Fault("exit", f"exited with status {code}", "", code)
        else:
            hint = _OUT_OF_MEMORY if code == -signal.SIGKILL and out_of_memory else _HINTS.get(-code)  # type: ignore[call-overload]
            message = f"killed by {signal_name(-code)}" + (f": {hint}" if hint else "")
            fault = Fault("signal", message, tidy_stack(found.crash_stack), code)
    return Failure(found.rank, found.host, fault.kind, fault.message, fault.traceback, found.step, fault.exit_code)


def tidy_stack(crash_stack: str) -> str:
    """faulthandler's dump, less our own threads and frames, and the list of extension modules."""
    blocks = []
    for block in crash_stack.strip().split("\n\n"):
        if not block.startswith("Extension modules:") and not any(mark in block for mark in _OUR_THREADS):
            lines = block.splitlines()
            ours = [
                number for number, line in enumerate(lines) if "bootstrap.py" in line and line.endswith("in _execute")
            ]
            blocks.append("\n".join(lines[: min(ours, default=len(lines))]))
    # faulthandler lists the main thread last.
    blocks[::-1] = sorted(blocks, key=lambda block: block.startswith("Fatal"))
    return "\n\n".join(blocks) + "\n" if crash_stack else ""
