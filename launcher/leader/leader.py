"""The leader's work: start an attempt on all nodes, and after a failure report, rescue and restart."""

from __future__ import annotations

import dataclasses
import functools
import signal

from safelaunch import errors
from safelaunch import messages as m
from safelaunch.notes import Noted
from safelaunch.settings import SettingsChanged
from safelaunch.text import some

from ..cluster.peers import Peer
from ..diagnosis.diagnoser import Diagnosis
from ..diagnosis.report import Report
from ..diagnosis.reporter import Reporter
from ..node.node_attempt import NodeAttempt
from ..protocol.orders import Say, Start
from ..saving.evidence import Evidence
from ..saving.finder import StoppedError
from ..saving.latest import LatestCheckpoint
from ..saving.outcome import Outcome
from .accounts import Accounts
from .attempt import Attempt
from .changed_settings import ChangedSettings
from .context import LeaderContext
from .course import Course
from .desk import RequestDesk
from .policy import Circumstances, Decision, RestartPolicy
from .rank_state import RankState
from .ranks import Ranks
from .setbacks import Setbacks, newest_allowed, setbacks_of
from .starter import Restart, Starter, StoreServer
from .triage import Triage

_RETRY_SECONDS = 30.0  # before a node is tried again that could not be taken in


class Leader:
    """One node's time as the leader, over any number of attempts."""

    def __init__(self, context: LeaderContext, store: StoreServer) -> None:
        self._context, self._store = context, store
        self._clock, self._group, self._console = context.clock, context.group, context.console
        self._accounts = Accounts(context)
        self._latest = LatestCheckpoint(context, self._accounts)
        self._course = Course(context, self._latest)
        self._setbacks = Setbacks(context, self._latest, self._course)
        self._starter = Starter(context, self._latest, self._course, self._accounts, store)
        self._reporter = Reporter(context, self._latest)
        self._desk = RequestDesk(context)
        self._changed_settings = ChangedSettings(context)
        self._triage = Triage(context, self._latest)
        self._restart: Restart | None = None

    def lead(self) -> int | None:
        """Returns this node's exit status, or None if it is no longer the leader."""
        group = self._group
        with self._console.announced.subscribe(lambda text: group.tell_others(Say(text))):
            try:
                status = self._make_attempts()
                self._latest.conclude()
            except errors.FatalError:
                self._latest.conclude()
                raise
            finally:
                self._triage.close()
                self._latest.close()
                self._desk.close()
                if group.deposed:
                    self._store.close()
        if self._clock.signals and not group.deposed:
            self._course.leave_turn()
        return self._signal_status() if status is None else status

    def _make_attempts(self) -> int | None:
        running = self._context.node.attempt
        try:
            status = self._see_through(self._inherit(running)) if running is not None else None
            self._latest.backlog.go_on()  # an earlier leader's writes need not wait for a roster
            while status is None and self._open_attempt():
                self._reporter.confirm()
                if (start := self._starter.prepare()) is None:
                    break
                status = self._see_through(self._begin(start))
        except StoppedError:
            return None
        return status

    def _open_attempt(self) -> bool:
        self._triage.begin_round()
        return self._group.open_attempt(self._latest.in_memory() is not None, self._triage.clear)

    def _signal_status(self) -> int | None:
        return errors.SIGNAL_BASE + self._clock.signals[0] if self._clock.signals else None

    @property
    def _protected(self) -> bool:
        return self._group.ledger.protected

    def _may_start_over(self, attempt: Attempt) -> bool:
        """Whether the job may start again after a change of nodes, though nothing is protected.

        A script that was given a --run-dir, and has made no step yet, may be about to protect its state.
        """
        settings, pulses = self._context.settings, (state.heartbeat.pulse for state in attempt.ranks)
        setting_up = settings.bootstrap and not any(pulse and pulse.steps for pulse in pulses)
        return self._group.settings.elastic or (settings.named_run_dir and setting_up)

    def _policy(self) -> RestartPolicy:
        return RestartPolicy(self._context.settings.max_restarts, self._group.ledger.budget)

    # The start of an attempt.

    def _new_attempt(self, start: Start, evidence: Evidence | None = None) -> Attempt:
        attempt = Attempt(self._context, self._latest, self._accounts, start, evidence)
        attempt.ranks.heard.subscribe(functools.partial(self._hear, attempt.ranks))
        self._desk.serve(attempt.demands, attempt.ranks)
        return attempt

    def _hear(self, ranks: Ranks, state: RankState, message: m.Message) -> None:
        if isinstance(message, m.Remark):
            self._console.warn(message.text)
        elif isinstance(message, Noted):
            self._group.tell_roster(message)
        elif isinstance(message, SettingsChanged):
            self._changed_settings.hear(message)
        elif isinstance(message, m.Checked | m.NotExact):
            self._reporter.note_check(message)
        elif isinstance(message, m.NotFinite | m.Replayed):
            self._setbacks.hear(ranks, state.rank, message)

    def _begin(self, start: Start) -> Attempt:
        attempt, restart = self._new_attempt(start), self._restart
        attempt.resumption.completed.subscribe(lambda: self._starter.announce_resume(start, restart))
        self._starter.start(start, restart)
        attempt.ranks.note_lost_nodes()
        return attempt

    def _inherit(self, running: NodeAttempt) -> Attempt:
        """Go on with the attempt of a leader that is lost."""
        self._latest.inherit()
        attempt = self._new_attempt(running.start, running.evidence)
        self._reporter.inherit(self._context.node.reported if running.failed else None)
        attempt.ranks.inherit(running.failed)
        return attempt

    # Its course.

    def _see_through(self, attempt: Attempt) -> int | None:
        """Returns this node's exit status, or None for another attempt."""
        try:
            while True:
                attempt.watch()
                self._group.amend(protected=self._protected or attempt.ranks.protected)
                if attempt.ranks.refusal is not None:
                    return self._refuse(attempt, attempt.ranks.refusal)
                if attempt.ranks.not_whole:
                    self._abandon_restore(attempt)
                    return None
                if attempt.ranks.unreadable:
                    self._replace_unreadable(attempt)
                    return None
                if attempt.is_draining():
                    return self._drain(attempt, attempt.leavers())
                if attempt.failed:
                    diagnosis = attempt.diagnose()
                    self._accounts.end_training(diagnosis.failed_at)
                    found, lines = self._rescue(attempt, diagnosis)
                    if not attempt.let_handlers_run(found.root_cause):
                        return self._restart_or_give_up(attempt, found, lines, diagnosis.failed_at)
                    caught = dataclasses.replace(found, decision="every rank raised; the script may catch it")
                    self._reporter.distribute(attempt.ranks, caught, lines)
                elif not attempt.ranks.running:
                    return self._conclude(errors.FINISHED)
                elif self._regroup(attempt):
                    return None
        finally:
            attempt.close()

    def _refuse(self, attempt: Attempt, reason: str) -> int:
        self._console.announce(f"error: {reason}")
        self._context.run.event("refused", attempt.number, reason)
        if attempt.ranks.protected:
            self._reporter.say_outcome(attempt.save("failure"))
        self._conclude(errors.BAD_USAGE)
        attempt.stop(None)
        if (undone := self._course.undo()) is not None:
            self._console.announce(undone)
        return errors.BAD_USAGE

    def _abandon_restore(self, attempt: Attempt) -> None:
        """Nothing is saved and no restart is spent. The nodes find out what is wrong."""
        began, (peer, said) = self._clock.now(), next(iter(attempt.ranks.not_whole.items()))
        self._console.warn(f"on {peer.node.host}, {said.checkpoint} cannot be restored: {said.reason}")
        self._latest.doubts.note(attempt.ranks.not_whole)
        self._accounts.end_training()
        attempt.stop(None)
        reason, resumed = "the checkpoint could not be read whole", attempt.resumption.done
        self._context.run.event("regroup", attempt.number, reason, checkpoint=said.checkpoint)
        if resumed or self._restart is None:  # otherwise the job is still recovering from what came before
            self._restart = Restart(reason, began if resumed else None)
        if not attempt.ranks.in_doubt and not attempt.leavers():
            self._examine_doubts()

    def _examine_doubts(self) -> None:
        """Verify before the next roster is chosen, so that it leaves a bad node out. No later choice need repeat it."""
        if self._latest.choose() and (found := self._latest.durable) is not None:
            self._group.amend(latest=found.path.name, step=found.manifest.step, settled=True)

    def _replace_unreadable(self, attempt: Attempt) -> None:
        """Send away the nodes that cannot read the checkpoint. The script is not to blame, so no restart is spent."""
        group, began, troubles = self._group, self._clock.now(), attempt.ranks.unreadable
        self._accounts.end_training()
        attempt.ranks.refresh()
        if attempt.ranks.protected:
            self._reporter.say_outcome(attempt.save("failure"))
        self._write_before_parting()
        attempt.stop(None)
        reason = f"{some([peer.node.host for peer in troubles])} cannot read the checkpoint"
        self._context.run.event("regroup", attempt.number, reason)
        self._restart = Restart(reason, began)
        for peer, trouble in sorted(troubles.items(), key=lambda item: item[0] is group.me):
            if peer is not group.me:
                self._console.announce(f"{peer.node.host} is to be replaced: {trouble}")
            group.evict(peer, trouble)

    def _conclude(self, status: int) -> int:
        """From here on the job ends with this status, whatever becomes of its leader."""
        self._latest.conclude()
        self._group.amend(status=status)
        return status

    def _write_before_parting(self) -> None:
        """A node is about to go with its memory."""
        if self._clock.signals:
            self._latest.conclude()
        else:
            self._latest.backlog.flush()

    def _drain(self, attempt: Attempt, leavers: dict[Peer, signal.Signals]) -> int | None:
        began, names = self._clock.now(), [peer.node.host for peer in leavers]
        number, hosts, alone = next(iter(leavers.values())), some(names), self._context.settings.alone
        self._console.announce(f"stopping on {number.name}" if alone else f"{hosts} is leaving on {number.name}")
        self._context.run.event("signal", attempt.number, number.name, hosts=names)
        self._accounts.end_training()
        attempt.ranks.refresh()
        if protected := attempt.ranks.protected:
            self._reporter.say_outcome(attempt.save("signal"))
        self._write_before_parting()
        elastic = self._may_start_over(attempt)
        decision = self._policy().regroup(f"{hosts} has left", self._protected or protected, elastic)
        if not decision.restart and len(leavers) < len(attempt.ranks.roster):
            self._console.announce(f"giving up: {decision.reason}")
            self._conclude(errors.TRAINING_FAILED)
        attempt.stop(None if protected else number)
        if self._clock.signals or not decision.restart:
            return self._signal_status() or errors.TRAINING_FAILED
        self._restart = Restart(decision.reason, began, "the signal")
        return None

    def _regroup(self, attempt: Attempt) -> bool:
        """End a healthy attempt, for nodes that have come or for another leader. False if the attempt goes on."""
        group, began = self._group, self._clock.now()
        deposed, hosts = group.deposed, some([peer.node.host for peer in group.newcomers()])
        attempt.ranks.refresh()
        if protected := attempt.ranks.protected:
            outcome = attempt.save("resize")
            if attempt.failed or attempt.leavers():
                return False
            if not deposed and (outcome.steps_lost or not group.newcomers()):
                why = outcome.problem or "the state loads only on this many ranks"
                self._console.warn(f"{hosts} stays a spare for now: {why}", topic=f"spare {hosts}")
                attempt.carry_on(_RETRY_SECONDS)
                return False
            self._reporter.say_outcome(outcome)
        reason = "another node has become the leader" if deposed else f"{hosts} has joined"
        self._context.run.event("regroup", attempt.number, reason)
        self._accounts.end_training(began)
        attempt.stop(None if protected else signal.SIGTERM)
        self._restart = Restart(reason, began, "the pause began")
        return True

    # After a failure.

    def _rescue(self, attempt: Attempt, diagnosis: Diagnosis) -> tuple[Report, list[str]]:
        found = self._reporter.open(attempt.ranks, attempt.number, diagnosis)
        if not self._protected and not attempt.ranks.protected:
            return found, []
        outcome = attempt.save("failure", newest_allowed(attempt.ranks))
        if setbacks_of(attempt.ranks):  # steps are given up on purpose, and the decision says which
            found, outcome = (
                self._reporter.with_errors(attempt.ranks, found),
                dataclasses.replace(outcome, problem=None),
            )
            return dataclasses.replace(found, recovery=self._reporter.recovery(outcome)), []
        found = dataclasses.replace(found, recovery=self._reporter.recovery(outcome))
        return found, self._reporter.say_outcome(outcome)

    def _decide(self, attempt: Attempt, found: Report) -> Decision:
        group, policy, culprit = self._group, self._policy(), attempt.ranks[found.root_cause.rank]
        if group.ledger.judged == attempt.number:
            return Decision(True, "going on under a new leader")
        if setbacks_of(attempt.ranks):
            decision = self._setbacks.decide(attempt.ranks, attempt.start.replay)
            if decision.status == errors.BAD_USAGE:  # it cannot go back, so nothing is to be lost
                self._reporter.say_outcome(attempt.save("failure"))
            self._note_judged(attempt, decision)
            return decision
        home, start = culprit.peer, attempt.start
        elsewhere = (state.failure.fault for state in attempt.ranks if state.peer is not home)
        position = attempt.diagnoser.position_of(culprit)
        circumstances = Circumstances(
            node="" if any(fault and not fault.from_peer for fault in elsewhere) else home.node.id,
            host=home.node.host,
            gone=home.lost is not None or home in attempt.leavers(),
            dispensable=group.can_spare(home),
            elastic=self._may_start_over(attempt),
            in_training=attempt.resumption.done or position != (start.call, (start.step or 0) + 1),
            position=position,
        )
        seconds = self._clock.now() - attempt.ranks.started_at
        decision = policy.decide(found.root_cause, self._protected, self._steps_saved(start), seconds, circumstances)
        self._note_judged(attempt, decision, budget=policy.budget_now())
        starved = culprit.process.out_of_memory and not circumstances.gone
        if decision.restart and starved and self._context.settings.replace_on_oom:
            return Decision(True, f"{home.node.host} ran out of memory and is to be replaced; {decision.reason}", True)
        return decision

    def _note_judged(self, attempt: Attempt, decision: Decision, **changes: object) -> None:
        """A node that knows the job's status does not outlive its leader, so the writes come first."""
        if not decision.restart:
            self._latest.conclude()
        self._group.amend(judged=attempt.number, status=None if decision.restart else decision.status, **changes)

    def _restart_or_give_up(self, attempt: Attempt, found: Report, lines: list[str], failed_at: float) -> int | None:
        decision = self._decide(attempt, found)
        restart = decision.restart and not (self._clock.signals and self._context.settings.alone)
        found = dataclasses.replace(found, restarted=restart, decision=decision.reason)
        if self._group.ledger.turning and (turn := self._group.ledger.turn) is not None:
            found = dataclasses.replace(
                found, recovery=self._reporter.recovery(Outcome(turn.left_at, turn.step, None, None))
            )
        self._reporter.distribute(attempt.ranks, found, lines)
        if restart:
            self._count_restart(attempt, found, failed_at)
        if decision.evict or attempt.leavers():
            self._write_before_parting()
        attempt.stop(None if self._protected else signal.SIGTERM)
        if self._clock.signals:
            return self._signal_status()
        if not restart:
            folder = self._context.run.failures(attempt.number)
            self._console.announce(f"giving up: {decision.reason}. The report is in {folder}")
            return decision.status
        self._restart = Restart(decision.reason, failed_at)
        if decision.evict:
            self._group.evict(attempt.ranks[found.root_cause.rank].peer, decision.reason)
        return None

    def _count_restart(self, attempt: Attempt, found: Report, failed_at: float) -> None:
        lost, share = 0, 0.0
        if found.recovery is not None and (lost := found.recovery.steps_lost):
            share = lost / max(found.recovery.finished_step - (attempt.start.step or 0), lost)
        self._accounts.note_restart(found.root_cause.kind, lost, (failed_at - attempt.ranks.started_at) * share)

    def _steps_saved(self, start: Start) -> int:
        """In the attempt that began with `start`."""
        if (latest := self._latest.checkpoint) is None:
            return 0
        return latest.manifest.step - ((start.step or 0) if start.call == latest.manifest.call else 0)
