"""Turns a run's records into its attempts, and where their time went."""

from __future__ import annotations

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from safelaunch import codec
from safelaunch.folder_storage import FILE_SYSTEM
from safelaunch.storage import Storage, names_in
from safelaunch.text import some

from ..diagnosis.failures import Failure
from ..diagnosis.report import Report
from ..storage import event_logs
from ..storage.recorder import read_report

PHASES = ("start-up", "training", "redone", "detection", "rescue", "restart")


@dataclass(frozen=True)
class Event:
    time: float
    event: str
    attempt: int
    reason: str = ""
    node: str = ""  # whose log it is from
    step: int | None = None
    status: int | None = None
    hosts: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()
    age: float = 0.0  # of a failure: how long ago it began
    steps_lost: int = 0
    left_at: int = 0  # of a turn: the step that the run had come to
    skip_batches: int = 0
    begun: bool = True  # False: its launch has made no attempt, and `attempt` is an earlier launch's


@dataclass(frozen=True)
class Period:
    phase: str
    start: float
    end: float


@dataclass(frozen=True)
class AttemptSummary:
    attempt: int
    reason: str  # for its start
    hosts: tuple[str, ...]
    world_size: int | None
    first_step: int | None
    last_step: int | None  # that was saved or is known to have been finished
    ending: str  # "failed", "stopped", "regrouped", "refused", "finished", "running" or "unknown"
    root_cause: Failure | None
    steps_lost: int
    decision: str
    notes: tuple[str, ...]
    spans: tuple[Period, ...]
    saves: tuple[tuple[float, ...], ...]  # the time and the step of each checkpoint


def read_events(run_dir: Path, storage: Storage = FILE_SYSTEM) -> list[Event]:
    """The events of all nodes. A line that is cut short, as the last of a live log may be, is left out."""
    events = []
    for host, log in event_logs.read_all(run_dir, storage):
        for line in log.splitlines():
            try:
                event = codec.decode(Event, {**json.loads(line), "node": host})
            except (ValueError, TypeError):
                continue
            if isinstance(event.time, int | float) and isinstance(event.attempt, int):
                events.append(event)
    return sorted(events, key=lambda event: (event.attempt, event.time))


def _first(events: Iterable[Event], *names: str) -> Event | None:
    return next((event for event in events if event.event in names), None)


def read_reports(run_dir: Path, storage: Storage) -> dict[int, Report]:
    """By attempt, those that can be read."""
    failed = event_logs.attempts_among(names_in(storage, run_dir / "failures"))
    reports = storage.each(lambda attempt: read_report(run_dir, attempt, storage), failed)
    return {attempt: report for attempt, report in zip(failed, reports, strict=True) if report is not None}


def attempts(events: list[Event], reports: Mapping[int, Report], live: bool) -> Iterator[AttemptSummary]:
    by_attempt: dict[int, list[Event]] = defaultdict(list)
    for event in events:
        if event.begun:
            by_attempt[event.attempt].append(event)
    starts = [start for own in by_attempt.values() if (start := _first(own, "attempt_started")) is not None]
    for start, following in zip(starts, [*starts[1:], None], strict=False):
        running = live and following is None and _first(by_attempt[start.attempt], "job_ended") is None
        running |= live and following is None and len(start.hosts) > 1 and not _ended_for_all(by_attempt[start.attempt])
        yield _summarize(start, by_attempt[start.attempt], following, reports.get(start.attempt), running)


def _ended_for_all(events: list[Event]) -> bool:
    return any(event.event == "job_ended" and event.status in (0, 1, 2) for event in events)


def _summarize(
    start: Event, events: list[Event], following: Event | None, report: Report | None, running: bool
) -> AttemptSummary:
    continued = following is not None and following.reason != "launch"
    # A node that was cut off tells a story of its own. That of the node that led on is the one that counts.
    teller = following.node if following is not None and continued else start.node
    own = sorted(events, key=lambda event: event.node != teller)
    ending = _first(reversed([e for e in own if e.node == own[0].node]), "failure", "signal", "regroup", "refused")
    ending = ending or _first(own, "failure", "signal", "regroup", "refused")
    saves = [
        event
        for event in events
        if event.event == "checkpoint" and event.node in (start.node, teller, ending and ending.node)
    ]
    end = following.time if following is not None and continued else time.time() if running else events[-1].time
    ready = _first(events, "resumed") or _first(events, "training")
    ready = ready or (None if start.hosts else start)  # older logs have no event for the end of a first start-up
    recovery = report.recovery if report is not None else None
    unsaved = _first(reversed(own), "not_saved")
    lost = recovery.steps_lost if recovery is not None else unsaved.steps_lost if unsaved is not None else 0
    last_step = recovery.finished_step if recovery is not None else saves[-1].step if saves else start.step

    stopped_at = ending.time - ending.age if ending is not None else end
    trained_at = ready.time if ready is not None else stopped_at
    marks = [("start-up" if start.reason == "launch" else "restart", start.time), ("training", trained_at)]
    if lost and last_step is not None:  # each counts as the attempt's average step
        share = lost / max(lost, last_step - (start.step or 0))
        marks.append(("redone", stopped_at - share * (stopped_at - trained_at)))
    if ending is not None:
        goes_on = continued or running or _first(events, "waiting") is not None
        is_held = any(e.event == "rescued" and e.time >= ending.time for e in own)  # then its write delays nothing
        kinds = ("rescued",) if is_held else ("checkpoint", "not_saved")
        rescues = [e.time for e in own if e.event in kinds and e.node == ending.node]
        saved_at = max([ending.time, *rescues])
        marks += [("detection", stopped_at), ("rescue", ending.time), ("restart" if goes_on else "rescue", saved_at)]
    return AttemptSummary(
        start.attempt,
        start.reason,
        start.hosts or (start.node,),
        sum(start.ranks) or None,
        start.step,
        last_step,
        _ending(ending, events, running),
        report.root_cause if report is not None else None,
        lost,
        report.decision if report is not None else _reason(ending, start),
        recovery.notes if recovery is not None else (),
        tuple(_spans(marks, end)),
        tuple((save.time, save.step or 0) for save in saves),
    )


def _reason(ending: Event | None, start: Event) -> str:
    if ending is None:
        return ""
    return f"{ending.reason} on {some(ending.hosts)}" if ending.hosts and len(start.hosts) > 1 else ending.reason


def _ending(ending: Event | None, events: list[Event], running: bool) -> str:
    if any(event.event == "job_ended" and event.status == 0 for event in events):
        return "finished"
    if ending is None:
        return "running" if running else "unknown"
    return {"failure": "failed", "signal": "stopped", "regroup": "regrouped", "refused": "refused"}[ending.event]


def _spans(marks: list[tuple[str, float]], end: float) -> Iterator[Period]:
    """The phases between these marks. Times from two hosts may be out of order, and then a phase is left out."""
    position = marks[0][1]
    for (phase, _), until in zip(marks, [*(at for _, at in marks[1:]), end], strict=True):
        if until > position:
            yield Period(phase, position, until)
            position = until


def totals(summaries: Iterable[AttemptSummary]) -> dict[str, float]:
    seconds = dict.fromkeys(PHASES, 0.0)
    for summary in summaries:
        for span in summary.spans:
            seconds[span.phase] += span.end - span.start
    return seconds
