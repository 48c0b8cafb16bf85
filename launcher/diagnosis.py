"""Gathers the symptoms of a failed attempt, and shows its root cause."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from safelaunch import messages as m

from . import hangs, report
from .census import Census
from .crew import Crew, Member
from .failures import Failure, Symptoms, Verdict, judge
from .watchdog import Hang, Watchdog

# How long to wait for the rank that caused a communication error to own up. An abort is seldom a peer's fault.
ROOT_CAUSE_SECONDS = 2.0


@dataclass(frozen=True)
class Diagnosis:
    verdict: Verdict
    waiting: dict[int, str]
    failed_at: float
    began_at: float  # earlier, if a node had been silent before it was given up


class Inquest:
    def __init__(self, crew: Crew, watchdog: Watchdog, start_step: int | None, say: Callable[[str], None]) -> None:
        self._crew, self._watchdog, self._start_step = crew, watchdog, start_step
        self._say = say

    def of_failure(self, census: Census, before: list[hangs.Seen]) -> Diagnosis:
        """`before` is how the ranks stood when the census began."""
        crew, loop = self._crew, self._crew.loop

        def known() -> bool:
            verdict = self._judge(census)
            if verdict.root_cause.kind == "signal":  # an abort: only a rank in an exception handler could be behind it
                return verdict.certain or all(not member.connected or census.answer(member) for member in crew)
            return verdict.certain or all(member.failed_at is not None or not member.running for member in crew)

        if not self._judge(census).certain:
            crew.refresh()  # the cause may be a node that has fallen silent
        loop.until(known, ROOT_CAUSE_SECONDS)
        verdict = self._judge(census)
        root = verdict.root_cause if verdict.certain else self._absentee(verdict.root_cause, before)
        if root.kind == "node_lost":  # its step is taken from the others, whose last word may be old
            crew.refresh()
            root = self._judge(census).root_cause
        self._show(root)
        census.await_answers()
        later = self._judge(census)
        everyone = {failure.rank: failure for failure in (*later.others, later.root_cause, *later.victims)}
        victims = tuple(failure for failure in later.victims if failure.rank != root.rank)
        others = tuple(f for f in everyone.values() if f.rank != root.rank and f not in victims)
        waiting = {
            member.rank: status.waiting_in
            for member in crew
            if member.rank != root.rank and (status := census.answer(member)) and status.waiting_in
            if member.rank not in everyone
        }
        silences = [member.peer.missed_since or member.heard_at for member in crew if member.peer.silent]
        failed_at = min(member.failed_at for member in crew if member.failed_at is not None)
        return Diagnosis(Verdict(root, victims, others, later.certain), waiting, failed_at, min([failed_at, *silences]))

    def _show(self, root: Failure) -> None:
        """A traceback is shown once, though the script may have held on to its exception for a while."""
        shown = root.kind == "exception" and root.message in self._watchdog.shown
        self._say(report.root_cause_text(root, with_traceback=not shown))

    def _absentee(self, victim: Failure, before: list[hangs.Seen]) -> Failure:
        """Only victims have spoken. The cause may be a rank that left with status 0, or one that they timed out on."""
        if victim.kind != "exception":
            return victim
        if gone := [member for member in self._crew if member.ended or member.exit_code == 0]:
            message = f"rank {gone[0].rank} exited with status 0 while rank {victim.rank} waited for it"
            return self._failure(gone[0], m.Fault("hang", message, "", 0))
        if "Timed out" in victim.message and any(seen.waits for seen in before):
            hang = self._watchdog.describe(hangs.blame(before, "the process group's timeout has run out"), before)
            return self._failure(
                self._crew.members[hang.finding.rank], m.Fault("hang", hang.finding.message, hang.stacks)
            )
        return victim

    def of_hang(self, hang: Hang) -> Diagnosis:
        finding = hang.finding
        root = self._failure(
            self._crew.members[finding.rank], finding.fault or m.Fault("hang", finding.message, hang.stacks)
        )
        self._show(root)
        return Diagnosis(Verdict(root, (), (), True), hang.waiting, hang.since, hang.since)

    def _failure(self, member: Member, fault: m.Fault) -> Failure:
        step, host = self._step_of(member), member.peer.node.host
        return Failure(member.rank, host, fault.kind, fault.message, fault.traceback, step, fault.exit_code)

    def _step_of(self, member: Member) -> int | None:
        if member.lost and member.exit_code is None and (others := self._crew.progress()):
            return max((found.call, found.step) for found in others)[1] + 1
        if (progress := member.progress) is not None:
            return progress.step + 1
        return self._start_step + 1 if self._start_step is not None else None

    def _judge(self, census: Census) -> Verdict:
        symptoms = [self._symptoms(member, census) for member in self._crew]
        return judge(symptoms, out_of_memory=any(member.out_of_memory for member in self._crew))

    def _symptoms(self, member: Member, census: Census) -> Symptoms:
        status, crash_stack = census.answer(member), member.crash_stack
        handling = status.handling if status is not None else None
        # The note is not withdrawn when a script carries on. It holds if the rank crashed in that collective.
        if member.handling is not None and "distributed_c10d.py" in crash_stack:
            handling = member.handling
        host = member.peer.node.host
        return Symptoms(
            member.rank,
            host,
            self._step_of(member),
            member.failed_at,
            member.fault,
            member.exit_code,
            crash_stack,
            handling,
        )
