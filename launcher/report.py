"""An attempt's failure report, as data and as text."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from safelaunch.messages import Message
from safelaunch.text import count, name_ranks

from .failures import Failure
from .saver import Outcome

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Recovery:
    finished_step: int
    resume_step: int
    steps_lost: int
    checkpoint: str | None
    exact: bool
    notes: tuple[str, ...]  # why steps were lost, and what is not exact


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
    """The leader tells every node."""

    report: Report
    lines: tuple[str, ...]


def root_cause_text(failure: Failure, with_traceback: bool = True) -> str:
    step = "" if failure.step is None else f" in step {failure.step}"
    body = failure.traceback if failure.kind == "exception" else f"{failure.message}\n{failure.traceback}"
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
    return "\n".join(filter(None, parts)) + "\n"
