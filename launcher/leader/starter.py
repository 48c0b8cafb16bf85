"""Starts each attempt: the checkpoint, the seed and the workers' store that its ranks get."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from safelaunch.seeds import derive_seed
from safelaunch.text import count, some

from ..cluster import rules
from ..cluster.settings import Endpoint
from ..protocol.membership import Node
from ..protocol.orders import Start
from ..saving.latest import LatestCheckpoint
from .accounts import Accounts
from .context import LeaderContext
from .course import Course
from .policy import RestartPolicy

_LOW_BITS = (1 << 32) - 1


class StoreServer(Protocol):
    """Serves the key-value store in which the workers find each other."""

    @property
    def shared(self) -> bool:
        """Whether the leader's agent serves it, and not rank 0."""

    def renew(self) -> Endpoint:
        """Replace it with an empty one."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Restart:
    """Why the last attempt is followed by another, and since when the job has been standing still."""

    reason: str
    since: float | None  # None if it has not trained under this leader yet
    after: str = "the failure"


class Starter:
    def __init__(
        self, context: LeaderContext, latest: LatestCheckpoint, course: Course, accounts: Accounts, store: StoreServer
    ) -> None:
        self._context, self._latest, self._accounts, self._store = context, latest, accounts, store
        self._course = course
        self._announced: tuple[Node, ...] = ()  # the roster that the user was last told of

    def prepare(self) -> Start | None:
        """Choose the attempt's checkpoint, and record it. Returns None if a signal came, or another node now leads."""
        context, group, settings = self._context, self._context.group, self._context.settings
        if not self._course.choose():
            return None
        ledger, latest = group.ledger, self._latest.checkpoint
        protected = ledger.protected or latest is not None
        self._course.record()
        if context.clock.signals:
            return None
        turn, restarts = self._course.standing, ledger.restarts + ledger.begun
        seed = latest.manifest.seed if latest else turn.seed if turn else ledger.seed
        resume, step = (latest.lineage, latest.manifest.step) if latest else ((), None)
        if turn is not None and turn.call > max(0, len(resume) - 1):  # it went back to the beginning of a later call
            resume, step = (*resume, *[None] * (turn.call + 1 - len(resume))), None
        if restarts and not protected:  # new random numbers, as from torchrun. The low bits seed the template's hashes
            seed = derive_seed(seed, ledger.attempt) & ~_LOW_BITS | seed & _LOW_BITS
        roster, durable = tuple(peer.node for peer in group.roster), self._latest.durable
        group.amend(
            seed=seed,
            begun=True,
            running=True,
            members=tuple(node.id for node in roster),
            heirs=rules.heirs(roster),
            protected=protected,
            latest=durable.path.name if durable else None,
            step=durable.manifest.step if durable else 0,
            settled=False,
            restarts=restarts,
        )
        store = self._store.renew()
        return Start(
            ledger.attempt,
            roster,
            store.host,
            store.port,
            self._store.shared,
            restarts,
            restarts + RestartPolicy(settings.max_restarts, ledger.budget).left(protected and ledger.begun),
            seed,
            resume=resume,
            step=step,
            extending=ledger.extending or (turn is not None and turn.extending),
            every=tuple(
                filter(
                    None, (settings.snapshot_every.steps, settings.checkpoint_every.steps, settings.keep_every.steps)
                )
            ),
            relaunched=latest is not None
            and (latest.manifest.attempt < ledger.attempt - restarts or latest.manifest.forked_from is not None),
            skip_batches=turn.skip if turn else 0,
            replay=self._course.replay(),
            take_new_settings=settings.take_new_settings,
            on_nonfinite=settings.on_nonfinite,
            command=settings.command,
            held=self._latest.held.whereabouts(resume),
        )

    def start(self, start: Start, restart: Restart | None) -> None:
        context, hosts = self._context, [node.host for node in start.roster]
        context.run.event(
            "attempt_started",
            start.attempt,
            restart.reason if restart else "a new leader" if start.restarts else "launch",
            checkpoint=self._latest.name,
            warm=context.node.host.warm,
            step=start.step or 0,
            hosts=hosts,
            command=context.settings.command,
            ranks=[node.ranks for node in start.roster],
        )
        if not context.settings.alone and start.roster != self._announced:
            self._announced = start.roster
            ranks = count(start.world_size, "rank")
            context.console.announce(f"attempt {start.attempt} has {ranks} on {some(hosts, 8)}")
        if restart is not None and not context.ledger.protected:
            context.console.announce(restart.reason)
        context.group.tell_roster(start)
        self._latest.backlog.go_on()

    def announce_resume(self, start: Start, restart: Restart | None) -> None:
        """Say where the attempt stands, once every rank has its state back or has protected it for the first time."""
        context, console = self._context, self._context.console
        latest = self._latest.checkpoint if start.step is not None else None
        where = "started again from step 0" if start.step is None else f"resumed at step {start.step}"
        if restart is not None and restart.since is not None:
            seconds = context.clock.now() - restart.since
            self._accounts.note_recovery(seconds)
            console.announce(f"{restart.reason}; {where}, {seconds:.2f} s after {restart.after}")
            context.run.event("resumed", start.attempt, where, seconds=seconds)
        elif latest is not None:
            console.announce(f"{where}, from {latest.path}")
            context.run.event("resumed", start.attempt, where)
        elif not context.settings.named_run_dir:
            console.announce(f"this run is stored in {context.run.path}; --run-dir with that folder resumes it")
        context.group.amend(protected=True)
        self._accounts.begin_training()
        self._latest.note_resumed()
        for caveat in latest.manifest.inexact_because if latest is not None else ():
            console.warn(f"the resume is not exact: {caveat}")
