"""Makes an attempt's failure report, and gets it to the user, to every node and into the run directory."""

from __future__ import annotations

import contextlib
import dataclasses
import functools

from safelaunch import messages as m

from ..leader.context import LeaderContext
from ..leader.rank_state import RankState
from ..leader.ranks import Everyone, Ranks
from ..saving.latest import LatestCheckpoint
from ..saving.outcome import Outcome
from ..storage.recorder import read_report
from . import report
from .diagnoser import ROOT_CAUSE_SECONDS, Diagnosis
from .failures import Symptoms, judge
from .report import Recovery, Report, Reported

_READ_SECONDS = 2.0


class Reporter:
    def __init__(self, context: LeaderContext, latest: LatestCheckpoint) -> None:
        self._context, self._latest = context, latest
        self._inherited: Reported | None = None
        self._unconfirmed: tuple[Reported, set[str]] | None = None  # and the nodes that it takes for lost
        self._awaiting_check: Reported | None = None  # the last attempt's, which the present one resumes from

    def inherit(self, reported: Reported | None) -> None:
        """Take over the report of the leader before us, since it saw the failure first."""
        self._inherited = reported

    def _prefer_inherited(self, own: Report) -> Report:
        reported, self._inherited = self._inherited, None
        if reported is None or not reported.partial:
            return own if reported is None else reported.report
        run, written = self._context.run, None
        with contextlib.suppress(OSError):
            reading = functools.partial(read_report, run.path, own.attempt, run.checkpoints.storage)
            written = self._context.clock.call(reading, _READ_SECONDS)
        if written is not None and written.root_cause == reported.report.root_cause:
            return written
        return report.completed(reported.report, own)

    def say_outcome(self, outcome: Outcome) -> list[str]:
        lines = report.outcome_lines(outcome)
        for line in lines:
            self._context.console.announce(line)
        latest = self._latest.checkpoint
        return lines + [f"not exact: {caveat}" for caveat in (latest.manifest.inexact_because if latest else ())]

    def recovery(self, outcome: Outcome) -> Recovery:
        latest = self._latest.checkpoint
        caveats = latest.manifest.inexact_because if latest is not None else ()
        step = latest.manifest.step if latest is not None else 0
        notes = tuple(filter(None, (outcome.problem, *caveats)))
        finished = outcome.finished_step if outcome.steps_lost else step
        return Recovery(finished, step, outcome.steps_lost, latest.path.name if latest else None, not caveats, notes)

    def open(self, ranks: Ranks, attempt: int, diagnosis: Diagnosis) -> Report:
        """Leave the traceback files and a first report now, in case the agent does not live through the rescue."""
        context, judgement = self._context, diagnosis.judgement
        found = Report(attempt, judgement.root_cause, judgement.victims, judgement.others, diagnosis.waiting)
        found = self._prefer_inherited(found)
        if (line := report.bystanders_text(found)) is not None:
            context.console.announce(line)
        root, age = found.root_cause, context.clock.now() - diagnosis.began_at
        context.run.event(
            "failure", attempt, root.message, rank=root.rank, kind=root.kind, step=root.step, host=root.host, age=age
        )
        self.distribute(ranks, found, [], final=False)
        return found

    def with_errors(self, ranks: Ranks, found: Report) -> Report:
        """A setback is no error. So show the first that is, though it came later, and put all into the report."""
        if not _is_setback(ranks[found.root_cause.rank]):
            return found
        clock, all_known = self._context.clock, Everyone(ranks, lambda state: not state.is_exiting)
        clock.until(lambda: clock.hurried or all_known(), ROOT_CAUSE_SECONDS)  # a status comes after its socket's end
        failed = [_symptoms(state) for state in ranks if state.failure.failed_at is not None]
        judged = judge(failed, out_of_memory=any(state.process.out_of_memory for state in ranks))
        errors = [failure for failure in (judged.root_cause, *judged.others) if not _is_setback(ranks[failure.rank])]
        if errors:
            self._context.console.announce(report.root_cause_text(errors[0]))
        known = {failure.rank for failure in found.failures}
        late = (failure for failure in errors if failure.rank not in known)
        return dataclasses.replace(found, other_failures=(*found.other_failures, *late))

    def distribute(self, ranks: Ranks, found: Report, lines: list[str], final: bool = True) -> None:
        """Send the report to the nodes, and write it to the run directory."""
        run, reported, in_doubt = self._context.run, Reported(found, tuple(lines)), ranks.in_doubt
        self._send(ranks, reported)
        # The other side of a broken link has a report too, and the side that goes on has the last word.
        disputed = in_doubt and found.root_cause.kind == "node_lost" and self._context.ledger.status is None
        self._unconfirmed = (reported, {peer.node.id for peer in ranks.roster if peer.lost}) if in_doubt else None
        self._awaiting_check = reported if final and not disputed else None
        if final or not disputed:
            run.write_report(found, lines, disputed=disputed)
            for failure in found.failures:
                if ranks[failure.rank].lost:
                    run.write_traceback(found.attempt, failure.rank, failure.as_fault())

    def _send(self, ranks: Ranks, reported: Reported) -> None:
        """The whole report on every node would grow with the square of the ranks, so most get only their own part.

        An heir needs all of it, and so does a node that may have a run directory of its own to write it to.
        """
        group, ledger, whole = self._context.group, self._context.ledger, reported.report
        heirs = {node.id for node in ledger.heirs}
        victims, others = (
            {failure.rank: failure for failure in kind} for kind in (whole.victims, whole.other_failures)
        )
        for peer in list(group.others.values()):
            own = [state.rank for state in ranks.on(peer)]
            part = dataclasses.replace(
                whole,
                victims=tuple(victims[rank] for rank in own if rank in victims),
                other_failures=tuple(others[rank] for rank in own if rank in others),
                waiting={rank: whole.waiting[rank] for rank in own if rank in whole.waiting},
            )
            needs_all = peer.node.id in heirs or not ledger.protected
            peer.send(reported if needs_all else Reported(part, reported.lines, partial=True))
        group.me.send(reported)

    def note_check(self, message: m.Checked | m.NotExact) -> None:
        """A rank has checked its resume. The report of the failure before it gets the outcome."""
        context, attempt = self._context, self._context.ledger.attempt
        if isinstance(message, m.NotExact):
            context.console.warn(f"the resume is not exact: {message.reason}", f"{attempt} {message.topic}")
            context.run.event("not_exact", attempt, message.reason)
        elif message.said:
            context.console.announce(message.said)
            context.run.event("passed_over", attempt, message.said)
        if (reported := self._awaiting_check) is None or reported.report.attempt != attempt - 1:
            return
        if (before := reported.report.recovery) is None:
            return
        recovery, lines = report.with_check(before, message), reported.lines
        if recovery != before:
            lines += tuple(f"not exact: {note}" for note in recovery.notes[len(before.notes) :])
            self._awaiting_check = Reported(dataclasses.replace(reported.report, recovery=recovery), lines)
            context.run.write_report(self._awaiting_check.report, lines)

    def confirm(self) -> None:
        """Write a disputed report for good, once this node is known to lead on without the nodes that it had lost."""
        if self._unconfirmed is not None:
            (reported, lost), self._unconfirmed = self._unconfirmed, None
            if not any(peer.node.id in lost for peer in self._context.group.roster):
                self._context.run.write_report(reported.report, reported.lines)
                self._awaiting_check = reported


def _is_setback(state: RankState) -> bool:
    return state.failure.fault is not None and state.failure.fault.setback is not None


def _symptoms(state: RankState) -> Symptoms:
    failure, process, progress = state.failure, state.process, state.training.progress
    host, step = state.peer.node.host, None if progress is None else progress.step + 1
    return Symptoms(state.rank, host, step, failure.failed_at, failure.fault, process.exit_code, process.crash_stack)
