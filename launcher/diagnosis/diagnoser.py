"""Gathers the symptoms of a failed attempt, and shows its root cause."""

from __future__ import annotations

from dataclasses import dataclass

from safelaunch import messages as m

from ..leader.context import LeaderContext
from ..leader.rank_state import RankState
from ..leader.ranks import Everyone, Ranks
from ..protocol.orders import Start
from ..saving.census import Census
from . import hangs, report
from .failures import Failure, Judgement, Symptoms, judge, settles_the_cause
from .watchdog import Hang, Watchdog

# How long to wait for the rank that caused a communication error to own up. An abort is seldom a peer's fault.
ROOT_CAUSE_SECONDS = 2.0


@dataclass(frozen=True)
class Diagnosis:
    judgement: Judgement
    waiting: dict[int, str]
    failed_at: float
    began_at: float  # earlier, if a node had been silent before it was given up


@dataclass(frozen=True)
class _Survivors:
    """Where the ranks that are not lost stand. A lost rank is taken to have been there too."""

    position: tuple[int, int] | None
    training: bool


class Diagnoser:
    def __init__(self, context: LeaderContext, ranks: Ranks, watchdog: Watchdog, start: Start) -> None:
        self._context, self._ranks, self._watchdog, self._start = context, ranks, watchdog, start

    def of_failure(self, census: Census, before: list[hangs.Seen]) -> Diagnosis:
        """`before` is how the ranks stood when the census began."""
        ranks = self._ranks
        if not (first := self._judge(census)).certain:
            ranks.refresh()  # the cause may be a node that has fallen silent
            self._await_cause(census)
            first = self._judge(census)
        root = first.root_cause if first.certain else self._absentee(first.root_cause, before)
        if root.kind == "node_lost":  # its step is taken from the others, whose last word may be old
            ranks.refresh()
            root = self._judge(census).root_cause
        self._show(root)
        census.await_answers()
        later = self._judge(census)
        everyone = {failure.rank: failure for failure in (*later.others, later.root_cause, *later.victims)}
        victims = {failure.rank: failure for failure in later.victims if failure.rank != root.rank}
        others = tuple(failure for rank, failure in everyone.items() if rank != root.rank and rank not in victims)
        waiting = {
            state.rank: status.waiting_in
            for state in ranks
            if state.rank != root.rank and (status := census.answer(state)) and status.waiting_in
            if state.rank not in everyone
        }
        silences = [state.peer.missed_since or state.heartbeat.heard_at for state in ranks if state.peer.silent]
        failed_at = min(state.failure.failed_at for state in ranks if state.failure.failed_at is not None)
        judgement = Judgement(root, tuple(victims.values()), others, later.certain)
        return Diagnosis(judgement, waiting, failed_at, min([failed_at, *silences]))

    def _await_cause(self, census: Census) -> None:
        """Wait until a rank reports a failure of its own, or none is left that could."""
        ranks, found = self._ranks, set[str]()
        all_answered = Everyone(ranks, lambda state: census.answer(state) if state.connected else not state.is_exiting)
        all_failed = Everyone(ranks, lambda state: state.failed or not state.running)

        def look(state: RankState) -> None:
            if settles_the_cause(self._symptoms(state, census, None)):
                found.add("cause")
            elif state.failed and state.failure.fault is None:
                found.add("abort")

        def known() -> bool:
            # Only a rank in an exception handler could be behind an abort, and its answer to the census shows that.
            return "cause" in found or (all_answered() if "abort" in found else all_failed())

        for state in ranks:
            look(state)
        with ranks.changed.subscribe(look):
            self._context.clock.until(known, ROOT_CAUSE_SECONDS)

    def await_exits(self) -> None:
        """Wait for the exit status of any rank that died during a save, since that shows whether it has failed."""
        ranks, clock = self._ranks, self._context.clock
        exiting = [state for state in ranks if state.is_exiting]
        left_at = max((state.process.left_at or 0.0 for state in exiting), default=0.0)
        all_known = Everyone(exiting, lambda state: not state.is_exiting)
        clock.until(lambda: ranks.failed or clock.hurried or all_known(), left_at + ROOT_CAUSE_SECONDS - clock.now())

    def _show(self, root: Failure) -> None:
        """Print the root cause, without its traceback if that was shown while the script was handling it."""
        node = self._context.node
        if node.reported is not None and node.attempt is not None and node.attempt.signalled:
            return  # an earlier leader has shown it, and its signal has ended the other ranks since
        if (fault := self._ranks[root.rank].failure.fault) is not None and fault.setback is not None:
            self._context.console.announce(f"rank {root.rank} ({root.host}) stopped on {root.message}")
            return
        shown = root.kind == "exception" and self._watchdog.has_shown(root.message)
        previous = self._context.node.previous_cause
        self._context.console.announce(report.root_cause_text(root, with_traceback=not shown, previous=previous))

    def _absentee(self, victim: Failure, before: list[hangs.Seen]) -> Failure:
        """The root cause if only victims have spoken: a rank that left with status 0, or one they timed out on."""
        if victim.kind != "exception":
            return victim
        if gone := [state for state in self._ranks if state.process.ended or state.process.exit_code == 0]:
            message = f"rank {gone[0].rank} exited with status 0 while rank {victim.rank} waited for it"
            return self._failure(gone[0], m.Fault("hang", message, "", 0))
        if "Timed out" in victim.message and any(seen.has_joined for seen in before):
            hang = self._watchdog.describe(hangs.blame(before, "the process group's timeout has run out"), before)
            return self._failure(self._ranks[hang.finding.rank], m.Fault("hang", hang.finding.message, hang.stacks))
        return victim

    def of_hang(self, hang: Hang) -> Diagnosis:
        finding = hang.finding
        root = self._failure(self._ranks[finding.rank], finding.fault or m.Fault("hang", finding.message, hang.stacks))
        self._show(root)
        return Diagnosis(Judgement(root, (), (), True), hang.waiting, hang.since, hang.since)

    def _failure(self, state: RankState, fault: m.Fault) -> Failure:
        step, host = self._step_of(state, self._survivors()), state.peer.node.host
        return Failure(state.rank, host, fault.kind, fault.message, fault.traceback, step, fault.exit_code)

    def position_of(self, state: RankState) -> tuple[int, int] | None:
        """The call of `protect` that the rank had got to, and the step after its last, also outside training."""
        return self._position(state, self._survivors())

    def _survivors(self) -> _Survivors:
        position = max(((found.call, found.step + 1) for found in self._ranks.progress()), default=None)
        return _Survivors(position, any(state.training.active for state in self._ranks))

    def _position(self, state: RankState, survivors: _Survivors) -> tuple[int, int] | None:
        if state.lost and state.process.exit_code is None and survivors.position is not None:
            return survivors.position
        if (progress := state.training.progress) is not None:
            return progress.call, progress.step + 1
        return (self._start.call, self._start.step + 1) if self._start.step is not None else None

    def _step_of(self, state: RankState, survivors: _Survivors) -> int | None:
        """The step that the rank was working on. None before its training, and after it."""
        trains, fault = state.training.active or (state.lost and survivors.training), state.failure.fault
        outside = not trains or (fault is not None and fault.outside_training)
        return None if outside or (position := self._position(state, survivors)) is None else position[1]

    def _judge(self, census: Census) -> Judgement:
        survivors = self._survivors()
        symptoms = [self._symptoms(state, census, self._step_of(state, survivors)) for state in self._ranks]
        return judge(symptoms, out_of_memory=any(state.process.out_of_memory for state in self._ranks))

    def _symptoms(self, state: RankState, census: Census, step: int | None) -> Symptoms:
        status, failure, process = census.answer(state), state.failure, state.process
        handling = status.handling if status is not None else None
        # The note is not withdrawn when a script carries on. It holds if the rank crashed in that collective.
        if failure.handling is not None and "distributed_c10d.py" in process.crash_stack:
            handling = failure.handling
        host, code = state.peer.node.host, process.exit_code
        return Symptoms(state.rank, host, step, failure.failed_at, failure.fault, code, process.crash_stack, handling)
