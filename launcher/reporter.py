"""Makes an attempt's failure report, and gets it to the user, to every node and into the run directory."""

from __future__ import annotations

import functools
import time

from safelaunch.errorfile import write_if_missing

from . import report
from .attempt import Attempt
from .diagnosis import Diagnosis
from .report import Recovery, Report, Reported
from .saver import Outcome
from .term import Term


class Reporter:
    def __init__(self, term: Term) -> None:
        self.earlier: Report | None = None  # what the leader before us had found
        self._term = term
        self._unconfirmed: tuple[Reported, set[str]] | None = None  # and the nodes that it takes for lost

    def say_outcome(self, outcome: Outcome) -> list[str]:
        lines = report.outcome_lines(outcome)
        for line in lines:
            self._term.say(line)
        latest = self._term.saver.latest
        return lines + [f"not exact: {caveat}" for caveat in (latest.manifest.inexact_because if latest else ())]

    def recovery(self, outcome: Outcome) -> Recovery:
        latest = self._term.saver.latest
        caveats = latest.manifest.inexact_because if latest is not None else ()
        step = latest.manifest.step if latest is not None else 0
        notes = tuple(filter(None, (outcome.problem, *caveats)))
        finished = outcome.finished_step if outcome.steps_lost else step
        return Recovery(finished, step, outcome.steps_lost, latest.path.name if latest else None, not caveats, notes)

    def open(self, attempt: Attempt, diagnosis: Diagnosis) -> Report:
        """Leave the traceback files and a first report now, in case the agent does not live through the rescue."""
        verdict, run, number = diagnosis.verdict, self._term.job.run, attempt.number
        found = Report(number, verdict.root_cause, verdict.victims, verdict.others, diagnosis.waiting)
        found, self.earlier = self.earlier or found, None
        if (line := report.bystanders_text(found)) is not None:
            self._term.say(line)
        root, age = found.root_cause, time.monotonic() - diagnosis.began_at
        run.event(
            "failure", number, root.message, rank=root.rank, kind=root.kind, step=root.step, host=root.host, age=age
        )
        self.publish(attempt, found, [], final=False)
        return found

    def publish(self, attempt: Attempt, found: Report, lines: list[str], final: bool = True) -> None:
        run, crew, reported = self._term.job.run, attempt.crew, Reported(found, tuple(lines))
        self._term.group.tell_others(reported)
        self._term.station.obey(reported)
        # The other side of a broken link has a report too, and the side that goes on has the last word.
        disputed = crew.in_doubt and found.root_cause.kind == "node_lost" and self._term.group.ledger.status is None
        self._unconfirmed = (reported, {peer.node.id for peer in crew.roster if peer.lost}) if crew.in_doubt else None
        if final or not disputed:
            run.write_report(found, lines, disputed=disputed)
            for failure in found.failures:
                if crew.members[failure.rank].lost:
                    path = run.error_file(found.attempt, failure.rank)
                    run.later(functools.partial(write_if_missing, path, failure.as_fault()))

    def confirm(self) -> None:
        """Once we are known to lead. If the job goes on without the lost nodes, it was as we told it."""
        if self._unconfirmed is not None:
            (reported, lost), self._unconfirmed = self._unconfirmed, None
            if not any(peer.node.id in lost for peer in self._term.group.roster):
                self._term.job.run.write_report(reported.report, reported.lines)
