"""`safelaunch report`: a run's attempts, root causes and checkpoints, and where its time went."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from safelaunch.text import count, duration, printable, some, table

from ..bucket.lease import seems_held
from ..bucket.storage import BucketStorage
from ..diagnosis.failures import Failure
from ..diagnosis.report import root_cause_text
from ..storage.lock import is_held
from ..storage.opening import storage_for
from . import listing, timeline
from .listing import Row
from .timeline import AttemptSummary, Event

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SickNode:
    host: str
    time: float
    after_attempt: int | None  # None if the run had had none
    reason: str

    def __str__(self) -> str:
        when = "before the first attempt" if self.after_attempt is None else f"after attempt {self.after_attempt}"
        return f"{self.host} was left out as sick {when}: {self.reason}"


@dataclass(frozen=True)
class RunReport:
    run_dir: str
    live: bool
    status: int | None  # that the last agent to end had, unless the run is live
    seconds: dict[str, float]
    goodput: float | None  # training that was kept, over all the time in `seconds`
    attempts: tuple[AttemptSummary, ...]
    checkpoints: tuple[Row, ...]
    remarks: tuple[str, ...]  # what it waits for, why it ended, and what could not be read
    sick_nodes: tuple[SickNode, ...] = ()
    format_version: int = FORMAT_VERSION

    @property
    def headline(self) -> str:
        state = "is running" if self.live else "has no record of its end"
        if not self.live and self.status is not None:
            state = "has finished" if self.status == 0 else f"ended with status {self.status}"
        failures = sum(attempt.ending == "failed" for attempt in self.attempts)
        lost = sum(attempt.steps_lost for attempt in self.attempts)
        counts = count(len(self.attempts), "attempt"), count(failures, "failure"), count(lost, "step")
        return " ".join([f"The run {state}: {', '.join(counts)} lost.", *self.remarks])

    def time_rows(self) -> list[tuple[str, ...]]:
        total = sum(self.seconds.values()) or 1.0
        rows = [(phase, duration(seconds), f"{seconds / total:.1%}") for phase, seconds in self.seconds.items()]
        return [("phase", "time", "share"), *rows]

    def attempt_rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("attempt", "ranks", "hosts", "steps", "time", "end")]
        for found in self.attempts:
            steps = (
                f"{found.first_step} to {found.last_step}" if found.first_step is not None and found.last_step else "-"
            )
            end = found.ending
            if (root := found.root_cause) is not None:
                end = headline_of(root)
            elif found.decision:
                end = f"{found.ending}: {found.decision}"
            seconds = sum(span.end - span.start for span in found.spans)
            rows.append(
                (str(found.attempt), str(found.world_size or "-"), some(found.hosts), steps, duration(seconds), end)
            )
        return rows


def headline_of(root: Failure) -> str:
    line = root.message.partition("\n")[0]
    return f"rank {root.rank} ({root.host}): {line if len(line) <= 80 else line[:77] + '...'}"


def gather(run_dir: Path) -> RunReport:
    storage = storage_for(run_dir)
    live = seems_held(storage, run_dir) if isinstance(storage, BucketStorage) else is_held(run_dir)
    events = timeline.read_events(run_dir, storage)
    attempts = tuple(timeline.attempts(events, timeline.read_reports(run_dir, storage), live))
    last = attempts[-1].attempt if attempts else -1
    status = next((e.status for e in reversed(events) if e.event == "job_ended" and e.attempt >= last), None)
    seconds = timeline.totals(attempts)
    goodput = seconds["training"] / total if (total := sum(seconds.values())) else None
    checkpoints = tuple(listing.rows(run_dir / "checkpoints", verify=False))
    return RunReport(
        str(run_dir.absolute()),
        live,
        None if live else status,
        seconds,
        goodput,
        attempts,
        checkpoints,
        tuple(_remarks(events, attempts, live)),
        tuple(_sick_nodes(events)),
    )


def _sick_nodes(events: Sequence[Event]) -> Iterator[SickNode]:
    for event in (event for event in events if event.event == "node_sick"):
        yield SickNode(some(event.hosts), event.time, event.attempt if event.attempt >= 0 else None, event.reason)


def _remarks(events: Sequence[Event], attempts: Sequence[AttemptSummary], live: bool) -> Iterator[str]:
    if not events:
        yield "It has no event that can be read."
    elif live and events[-1].event == "waiting":
        yield f"It is {events[-1].reason}."
    elif events[-1].event == "job_ended" and not events[-1].reason.startswith("exit status") and events[-1].reason:
        yield f"Its last error: {events[-1].reason}."
    refused = {found.attempt for found in attempts if found.ending == "refused"}  # and so their turns are undone
    if turns := [event for event in events if event.event == "went_back" and event.attempt not in refused]:
        yield _turns_text(turns)
    if cut := [str(found.attempt) for found in attempts if found.ending == "unknown"]:
        yield f"What attempt {some(cut)} did and lost after its last event is not known, and not counted."
    if unread := [str(found.attempt) for found in attempts if found.ending == "failed" and found.root_cause is None]:
        yield f"The failure report of attempt {some(unread)} cannot be read."


def _turns_text(turns: Sequence[Event]) -> str:
    last = turns[-1]
    left = f", leaving step {last.left_at}" if last.left_at else ""
    skipped = f", and passed over {count(last.skip_batches, 'batch')}" if last.skip_batches else ""
    times = f" It has gone back {len(turns)} times in all." if len(turns) > 1 else ""
    return f"For {last.reason}, attempt {last.attempt} began from step {last.step}{left}{skipped}.{times}"


def failure_text(attempt: AttemptSummary) -> str:
    assert attempt.root_cause is not None
    lost = [f"{count(attempt.steps_lost, 'finished step')} lost"] if attempt.steps_lost else []
    notes = [f"about the resume: {note}" for note in attempt.notes]
    decision = [f"then: {attempt.decision}"] if attempt.decision else []
    return "\n".join([root_cause_text(attempt.root_cause), *lost, *notes, *decision])


def as_text(report: RunReport) -> str:
    parts = [f"{report.run_dir}\n{report.headline}", table(report.time_rows()), table(report.attempt_rows())]
    parts.append(table(listing.table_rows(report.checkpoints)) if report.checkpoints else "no checkpoints")
    if report.sick_nodes:
        parts.append("\n".join(map(str, report.sick_nodes)))
    if failed := [attempt for attempt in report.attempts if attempt.root_cause is not None]:
        parts.append(f"The last failure, in attempt {failed[-1].attempt}: {failure_text(failed[-1])}")
    return printable("\n\n".join(parts))
