"""The leader's work: start an attempt on all nodes, and after a failure report, rescue and restart."""

from __future__ import annotations

import dataclasses
import signal
import time

from safelaunch import errors
from safelaunch.seeds import derive_seed
from safelaunch.text import count, say, some

from .attempt import Attempt
from .cluster import rules
from .cluster.group import Group
from .cluster.peers import Peer
from .diagnosis import Diagnosis
from .history import Beginning
from .job import Job
from .orders import Start
from .policy import Circumstances, Decision, RestartPolicy
from .rendezvous import WorkerStore
from .report import Report
from .reporter import Reporter
from .station import Station
from .term import Term

_LOW_BITS = (1 << 32) - 1
_RETRY_SECONDS = 30.0  # before a node is tried again that could not be taken in


@dataclasses.dataclass(frozen=True)
class _Restart:
    reason: str
    since: float
    after: str = "the failure"


class Director:
    def __init__(self, job: Job, station: Station, group: Group, store: WorkerStore) -> None:
        self._job, self._station, self._group, self._store = job, station, group, store
        self._term = Term(job, station, group)
        self._restart: _Restart | None = None
        self._reporter = Reporter(self._term)
        self._attempt: Attempt

    def lead(self) -> int | None:
        """This node's exit status, or None if it is no longer the leader."""
        job, group = self._job, self._group
        job.say = self._term.say
        try:
            status = self._see_through(self._inherit()) if self._station.shift is not None else None
            while status is None and group.open_attempt() and (start := self._prepare()) is not None:
                status = self._see_through(self._begin(start))
        finally:
            job.say, self._station.ledger = say, group.ledger
            if group.deposed:
                self._store.close()
        if status is None and job.loop.signals:
            return errors.SIGNAL_BASE + job.loop.signals[0]
        return status

    @property
    def _protected(self) -> bool:
        return self._group.ledger.protected

    def _may_start_over(self) -> bool:
        """After a change of nodes, though nothing is protected. A script with a --run-dir may be about to."""
        job, crew = self._job, self._attempt.crew
        setting_up = job.bootstrap and not any(member.pulse and member.pulse.steps for member in crew)
        return self._group.settings.elastic or (job.options.run_dir is not None and setting_up)

    def _policy(self) -> RestartPolicy:
        return RestartPolicy(self._job.options.max_restarts, self._group.ledger.budget)

    # The start of an attempt.

    def _prepare(self) -> Start | None:
        """None if told to stop meanwhile."""
        job, term, group = self._job, self._term, self._group
        self._reporter.confirm()
        term.verify()
        ledger, latest = group.ledger, term.saver.latest
        name, protected = latest.path.name if latest else None, ledger.protected or latest is not None
        group.record_attempt(Beginning(ledger.launch, name))
        if term.owes_pruning:
            term.prune()
        if job.loop.signals:
            return None
        seed, restarts = latest.manifest.seed if latest else ledger.seed, ledger.restarts + ledger.begun
        if restarts and not protected:  # new random numbers, as from torchrun. The low bits seed the template's hashes
            seed = derive_seed(seed, ledger.attempt) & ~_LOW_BITS | seed & _LOW_BITS
        term.saver.seed, roster = seed, tuple(peer.node for peer in group.roster)
        term.amend(
            seed=seed,
            begun=True,
            running=True,
            members=tuple(node.id for node in roster),
            heirs=rules.heirs(roster),
            protected=protected,
            latest=name,
            step=latest.manifest.step if latest else 0,
            settled=False,
            restarts=restarts,
        )
        store, options = self._store.renew(), job.options
        return Start(
            ledger.attempt,
            roster,
            store.host,
            store.port,
            self._store.shared,
            restarts,
            restarts + self._policy().left(protected and ledger.begun),
            seed,
            resume=latest.lineage if latest else (),
            step=latest.manifest.step if latest else None,
            extending=ledger.extending,
            every=tuple(filter(None, (options.snapshot_every.steps, options.checkpoint_every.steps))),
        )

    def _begin(self, start: Start) -> Attempt:
        job, hosts = self._job, [node.host for node in start.roster]
        self._attempt = Attempt(self._term, start, self._announce_resume)
        job.run.event(
            "attempt_started",
            start.attempt,
            self._restart.reason if self._restart else "a new leader" if start.restarts else "launch",
            checkpoint=self._group.ledger.latest,
            warm=job.spawner.warm,
            step=start.step or 0,
            hosts=hosts,
            ranks=[node.ranks for node in start.roster],
        )
        if not job.alone and start.roster != self._term.announced:
            self._term.announced = start.roster
            self._term.say(f"attempt {start.attempt} has {count(start.world_size, 'rank')} on {some(hosts, 8)}")
        if self._restart is not None and not self._protected:
            self._term.say(self._restart.reason)
        self._group.tell_roster(start)
        return self._attempt

    def _inherit(self) -> Attempt:
        job, ledger, shift = self._job, self._group.ledger, self._station.shift
        assert shift is not None
        job.store.history.ours = ledger.attempt
        self._term.saver.inherit(job.loop, ledger.latest, ledger.attempt)
        self._attempt = Attempt(self._term, shift.start, lambda: None, shift.evidence)
        self._reporter.earlier = self._station.report if shift.failed else None
        self._attempt.crew.inherit(shift.failed)
        return self._attempt

    def _announce_resume(self) -> None:
        job, term, start = self._job, self._term, self._attempt.start
        latest = term.saver.latest if start.resume else None
        where = "started again from step 0" if start.step is None else f"resumed at step {start.step}"
        if (restart := self._restart) is not None:
            seconds = time.monotonic() - restart.since
            job.metrics.observe(job.metrics.recoveries, seconds)
            term.say(f"{restart.reason}; {where}, {seconds:.2f} s after {restart.after}")
            job.run.event("resumed", start.attempt, where, seconds=seconds)
        elif latest is not None:
            term.say(f"{where}, from {latest.path}")
            job.run.event("resumed", start.attempt, where)
        elif job.options.run_dir is None:
            term.say(f"this run is stored in {job.run.path}; --run-dir with that folder resumes it")
        term.amend(protected=True)
        term.begin_training()
        for caveat in latest.manifest.inexact_because if latest is not None else ():
            job.warn(f"the resume is not exact: {caveat}")

    # Its course.

    def _see_through(self, attempt: Attempt) -> int | None:
        """This node's exit status, or None to go again."""
        try:
            while True:
                attempt.watch()
                self._term.amend(protected=self._protected or attempt.crew.protected)
                if attempt.crew.refusal is not None:
                    return self._refuse(attempt.crew.refusal)
                if attempt.is_draining():
                    return self._drain(attempt.leavers())
                if attempt.failed:
                    diagnosis = attempt.diagnose()
                    self._term.end_training(diagnosis.failed_at)
                    found, lines = self._rescue(diagnosis)
                    if not attempt.let_handlers_run(found.root_cause):
                        return self._restart_or_give_up(found, lines, diagnosis.failed_at)
                    self._reporter.publish(
                        attempt,
                        dataclasses.replace(found, decision="every rank raised; the script may catch it"),
                        lines,
                    )
                elif attempt.finished:
                    return self._conclude(errors.FINISHED)
                elif self._regroup():
                    return None
        finally:
            attempt.close()

    def _refuse(self, reason: str) -> int:
        self._term.say(f"error: {reason}")
        self._job.run.event("refused", self._attempt.number, reason)
        if self._attempt.crew.protected:
            self._reporter.say_outcome(self._attempt.save("failure"))
        self._conclude(errors.BAD_USAGE)
        self._attempt.stop(None)
        return errors.BAD_USAGE

    def _conclude(self, status: int) -> int:
        """From here on the job ends this way, whatever becomes of its leader."""
        self._term.amend(status=status)
        return status

    def _drain(self, leavers: dict[Peer, signal.Signals]) -> int | None:
        job, attempt, began = self._job, self._attempt, time.monotonic()
        number, hosts = next(iter(leavers.values())), some([peer.node.host for peer in leavers])
        self._term.say(f"stopping on {number.name}" if job.alone else f"{hosts} is leaving on {number.name}")
        job.run.event("signal", attempt.number, number.name, hosts=[peer.node.host for peer in leavers])
        self._term.end_training()
        attempt.crew.refresh()
        if protected := attempt.crew.protected:
            self._reporter.say_outcome(attempt.save("signal"))
        decision = self._policy().regroup(f"{hosts} has left", self._protected or protected, self._may_start_over())
        if not decision.restart and len(leavers) < len(attempt.crew.roster):
            self._term.say(f"giving up: {decision.reason}")
            self._conclude(errors.TRAINING_FAILED)
        attempt.stop(None if protected else number)
        if job.loop.signals:
            return errors.SIGNAL_BASE + job.loop.signals[0]
        if not decision.restart:
            return errors.TRAINING_FAILED
        self._restart = _Restart(decision.reason, began, "the signal")
        return None

    def _regroup(self) -> bool:
        """End a healthy attempt, for nodes that have come or for another leader. False if that would lose a step."""
        attempt, group, began = self._attempt, self._group, time.monotonic()
        deposed, hosts = group.deposed, some([peer.node.host for peer in group.newcomers()])
        attempt.crew.refresh()
        if protected := attempt.crew.protected:
            outcome = attempt.save("resize")
            if attempt.failed or attempt.leavers():
                return False
            if not deposed and (outcome.steps_lost or not group.newcomers()):
                why = outcome.problem or "the state loads only on this many ranks"
                self._job.warn(f"{hosts} stays a spare for now: {why}", topic=f"spare {hosts}")
                attempt.carry_on(_RETRY_SECONDS)
                return False
            self._reporter.say_outcome(outcome)
        reason = "another node has become the leader" if deposed else f"{hosts} has joined"
        self._job.run.event("regroup", attempt.number, reason)
        self._term.end_training(began)
        attempt.stop(None if protected else signal.SIGTERM)
        self._restart = _Restart(reason, began, "the pause began")
        return True

    # After a failure.

    def _rescue(self, diagnosis: Diagnosis) -> tuple[Report, list[str]]:
        found = self._reporter.open(self._attempt, diagnosis)
        if not self._protected and not self._attempt.crew.protected:
            return found, []
        outcome = self._attempt.save("failure")
        return dataclasses.replace(found, recovery=self._reporter.recovery(outcome)), self._reporter.say_outcome(
            outcome
        )

    def _decide(self, found: Report) -> Decision:
        attempt, group, policy = self._attempt, self._group, self._policy()
        if group.ledger.judged == attempt.number:
            return Decision(True, "going on under a new leader")
        home = attempt.crew.members[found.root_cause.rank].peer
        elsewhere = [member for member in attempt.crew if member.peer is not home]
        alone = not any(member.fault and not member.fault.from_peer for member in elsewhere)
        circumstances = Circumstances(
            node=home.node.id if alone else "",
            host=home.node.host,
            gone=home.lost is not None or home in attempt.leavers(),
            dispensable=group.can_spare(home),
            elastic=self._may_start_over(),
            in_training=attempt.resumed or found.root_cause.step != (attempt.start.step or 0) + 1,
        )
        decision = policy.decide(found.root_cause, self._protected, self._steps_saved(), attempt.seconds, circumstances)
        status = None if decision.restart else errors.TRAINING_FAILED
        self._term.amend(budget=policy.budget_now(), judged=attempt.number, status=status)
        starved = attempt.crew.members[found.root_cause.rank].out_of_memory and not circumstances.gone
        if decision.restart and starved and self._job.options.replace_on_oom:
            return Decision(True, f"{home.node.host} ran out of memory and is to be replaced; {decision.reason}", True)
        return decision

    def _restart_or_give_up(self, found: Report, lines: list[str], failed_at: float) -> int | None:
        job, attempt = self._job, self._attempt
        decision = self._decide(found)
        restart = decision.restart and not (job.loop.signals and job.alone)
        found = dataclasses.replace(found, restarted=restart, decision=decision.reason)
        self._reporter.publish(attempt, found, lines)
        if restart:
            self._count_restart(found, failed_at)
        attempt.stop(None if self._protected else signal.SIGTERM)
        if job.loop.signals:
            return errors.SIGNAL_BASE + job.loop.signals[0]
        if not restart:
            self._term.say(f"giving up: {decision.reason}. The report is in {job.run.failures(attempt.number)}")
            return errors.TRAINING_FAILED
        self._restart = _Restart(decision.reason, failed_at)
        if decision.evict:
            self._group.evict(attempt.crew.members[found.root_cause.rank].peer, decision.reason)
        return None

    def _count_restart(self, found: Report, failed_at: float) -> None:
        metrics, attempt = self._job.metrics, self._attempt
        metrics.restarts[found.root_cause.kind] += 1
        if found.recovery is not None and (lost := found.recovery.steps_lost):
            done = found.recovery.finished_step - (attempt.start.step or 0)
            metrics.lose(lost, (failed_at - attempt.crew.started_at) * lost / max(done, lost))
        self._term.publish()

    def _steps_saved(self) -> int:
        start, latest = self._attempt.start, self._term.saver.latest
        if latest is None:
            return 0
        return latest.manifest.step - ((start.step or 0) if start.call == latest.manifest.call else 0)
