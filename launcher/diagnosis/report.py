"""An attempt's failure report, as data and as text."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace

from safelaunch.messages import Checked, Message, NotExact
from safelaunch.text import count, name_ranks, printable

from ..saving.outcome import Outcome
from .failures import Failure

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Recovery:
    finished_step: int
    resume_step: int
    steps_lost: int
    checkpoint: str | None
    exact: bool
    notes: tuple[str, ...]  # why steps were lost, and what is not exact
    check: str = "not run"  # how the resume compared with the witness


# Of the ranks' outcomes, the last in this order stands.
_CHECKS = (
    "not run",
    "no witness",
    "the world size changed",
    "matched",
    "batches were passed over",
    "the settings changed",
    "differed",
)
_MOST_NOTES = 20


def with_check(recovery: Recovery, message: Checked | NotExact) -> Recovery:
    if isinstance(message, Checked):
        if message.outcome == "the settings changed":
            recovery = replace(recovery, exact=False, notes=tuple(dict.fromkeys((*recovery.notes, message.outcome))))
        return replace(recovery, check=max(recovery.check, message.outcome, key=_CHECKS.index))
    notes = tuple(dict.fromkeys((*recovery.notes, message.reason)))[:_MOST_NOTES]
    return replace(
        recovery, exact=False, notes=notes, check="differed" if message.topic == "witness" else recovery.check
    )


@dataclass(frozen=True)
class Report:
    attempt: int
    root_cause: Failure
    victims: tuple[Failure, ...]
    other_failures: tuple[Failure, ...]
    waiting: dict[int, str]  # the collective that each surviving rank was in
    recovery: Recovery | None = None  # None if the script protects nothing
    restarted: bool = False
    decision: str = ""
    format_version: int = FORMAT_VERSION

    @property
    def failures(self) -> tuple[Failure, ...]:
        return self.root_cause, *self.victims, *self.other_failures

    @property
    def lost_ranks(self) -> int:
        return sum(failure.kind == "node_lost" for failure in self.failures)


@dataclass(frozen=True)
class Reported(Message):
    """A failure report, from the leader to a node."""

    report: Report
    lines: tuple[str, ...]
    partial: bool = False  # beside the root cause, it has only the receiver's own ranks


def completed(part: Report, own: Report) -> Report:
    """A partial report, with what a new leader has found of the ranks that it leaves out."""
    known = {failure.rank for failure in part.failures} | part.waiting.keys()
    victims = tuple(failure for failure in own.victims if failure.rank not in known)
    others = tuple(failure for failure in (own.root_cause, *own.other_failures) if failure.rank not in known)
    waiting = own.waiting | part.waiting
    return replace(part, victims=part.victims + victims, other_failures=part.other_failures + others, waiting=waiting)


def root_cause_text(failure: Failure, with_traceback: bool = True, previous: Failure | None = None) -> str:
    """A traceback that is the same as that of `previous`, the last attempt's root cause, is cut to a line."""
    step = "" if failure.step is None else f" in step {failure.step}"
    body = failure.traceback if failure.kind == "exception" else f"{failure.message}\n{failure.traceback}"
    if (
        failure.traceback
        and previous
        and (previous.message, previous.traceback) == (failure.message, failure.traceback)
    ):
        body = failure.message.partition("\n")[0] + " (the same traceback as in the last attempt)"
    if not with_traceback:
        return f"rank {failure.rank} ({failure.host}) failed{step}, with the exception above"
    return f"rank {failure.rank} ({failure.host}) failed{step}\n{textwrap.indent(body.rstrip(), '  ')}"


def bystanders_text(report: Report) -> str | None:
    """One line for all the other ranks."""
    groups: dict[str, list[int]] = {}
    for failure in report.other_failures:
        first_line = failure.message.partition("\n")[0]
        same = failure.message == report.root_cause.message
        if failure.kind == "node_lost":
            groups.setdefault(f"went with {failure.host}", []).append(failure.rank)
            continue
        groups.setdefault("failed in the same way" if same else f"also failed ({first_line})", []).append(failure.rank)
    for failure in report.victims:
        groups.setdefault(f"failed only because rank {report.root_cause.rank} did", []).append(failure.rank)
    for rank, place in report.waiting.items() if report.root_cause.kind != "hang" else ():  # its message has them
        groups.setdefault(f"waited in {place}", []).append(rank)
    return "; ".join(f"{name_ranks(ranks)} {what}" for what, ranks in groups.items()) or None


def outcome_lines(outcome: Outcome) -> list[str]:
    if not outcome.steps_lost:
        return [f"{outcome.summary}; no finished step lost"] if outcome.summary else []
    back = (
        f"the checkpoint of step {outcome.saved_step}" if outcome.saved_step else "the start, as there is no checkpoint"
    )
    lost = f"{count(outcome.steps_lost, 'finished step')} lost"
    return [
        f"{outcome.summary}; {lost}: {outcome.problem}"
        if outcome.summary
        else f"{outcome.problem}; {lost}, back to {back}"
    ]


def report_text(report: Report, lines: Sequence[str]) -> str:
    parts = [root_cause_text(report.root_cause), bystanders_text(report), *lines, report.decision]
    parts += [f"\n{root_cause_text(failure)}" for failure in report.other_failures]
    return printable("\n".join(filter(None, parts))) + "\n"
