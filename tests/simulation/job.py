"""One history: a job whose shape comes from the seed, and a scheduler that replaces its nodes until it is done."""

import contextlib
import dataclasses
import math
import os
import random
import secrets
import tempfile
from pathlib import Path
from unittest import mock

from safelaunch import errors, transfer
from safelaunch import messages as m
from safelaunch.launcher.diagnosis.hangs import Timeout
from safelaunch.launcher.leader.context import LeaderSettings
from safelaunch.launcher.saving.schedule import Interval
from safelaunch.launcher.topic import Topic

from . import model
from .faults import Faults
from .machine import Machine
from .network import Fabric, SimulatedStore
from .truth import Truth
from .world import World

STORM_SECONDS = 120.0
_PATIENCE = 600.0  # after the last fault has begun, for all agents to end
_GIVING_UP = "this is the third time"
_FROM_SCRATCH = "from scratch"
AMPLE = 1 << 30


@dataclasses.dataclass(frozen=True)
class Setup:
    least: int = 2
    most: int = 2
    first: int | None = None  # how many nodes there are at first. The seed decides, if this does not
    ranks: int = 1  # on each node
    layout: str = "replicated"
    steps: int = 20
    step_seconds: float = 1.0
    victims: str = "raise"  # or abort, or wait: what a rank does when a peer leaves its collective
    checkpoint_every: Interval = dataclasses.field(default_factory=Interval)
    snapshot_every: Interval = dataclasses.field(default_factory=Interval)
    keep_every: Interval = dataclasses.field(default_factory=Interval)
    request_seconds: float | None = None
    keep: int = 1
    room: int = AMPLE  # on each node, for snapshots, their copies and held checkpoints
    peer_copies: int = 1
    checks_health: bool = False
    tables: bool = True  # whether data files have block checksums. If not, the nodes verify them before a restart
    rescue_timeout: float = 60.0
    node_seconds: float = 8.0
    hang_seconds: float | None = None
    kill_seconds: float = 0.0  # that a SIGKILL adds to the time until the exit status is known
    encodes: bool = False
    bad_batch: int | None = None  # on which the last rank raises `rewind`, unless batches have been passed over
    rewind: m.Setback = m.Setback("rewind", steps=5, skip_batches=7)  # noqa: RUF009
    recurs: bool = True  # whether the batch is bad again after a Rewind that was not obeyed
    resume_from: int | str | None = None  # passes over as many batches as `rewind`

    @classmethod
    def draw(cls, seed):
        choice = random.Random(f"setup {seed}").choice
        least, most = choice([(1, 1), (1, 1), (2, 2), (3, 3), (3, 3), (1, 3), (2, 4), (3, 5)])
        # A rank's own tensor loads at one world size only. Replicas come twice, since they have most to rescue.
        layouts = ["replicated", *(name for name in model.LAYOUTS if name != "experts" or least == most)]
        return cls(
            least,
            most,
            ranks=choice([1, 2, 4] if most == 1 else [1, 1, 2]),
            layout=choice(layouts),
            steps=choice([25, 40]),
            step_seconds=choice([0.5, 1.0, 1.0, 2.0]),
            victims=choice(["raise", "raise", "abort", "wait"]),
            checkpoint_every=choice([Interval(), Interval(steps=4), Interval(steps=7), Interval(seconds=6.0)]),
            snapshot_every=choice([Interval(), Interval(auto=True), Interval(steps=3)]),
            keep=choice([1, 1, 3]),
            room=choice([AMPLE] * 6 + [int(states * model.STATE_BYTES) for states in (0, 1.3, 3, 4.5)]),
            peer_copies=choice([1, 1, 1, 1, 0, 2]),
            hang_seconds=choice([None, 20.0]),
            kill_seconds=choice([0.0, 0.0, 0.5]),
            encodes=choice([False, False, True]),
            checks_health=choice([True, True, True, False]),
        )

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def has_room(self):
        return self.room >= AMPLE

    @property
    def has_two_buffers(self):
        """Whether a snapshot is sure to be kept until the next is whole."""
        return bool(self.snapshot_every) and self.has_room

    @property
    def flags(self):
        return LeaderSettings(
            max_restarts=1000,
            checkpoint_every=self.checkpoint_every,
            snapshot_every=self.snapshot_every,
            keep_checkpoints=self.keep,
            keep_every=self.keep_every,
            peer_copies=self.peer_copies,
            request_seconds=self.request_seconds,
            rescue_timeout=self.rescue_timeout,
            hang_timeout=Timeout(self.hang_seconds, auto=self.hang_seconds is None),
            alone=self.most == 1,
            checks_health=self.checks_health,
            resume_from=self.resume_from,
            skip_batches=0 if self.resume_from is None else self.rewind.skip_batches,
        )


class SimulatedJob:
    def __init__(self, seed, setup, run_dir):
        self.seed, self.setup, self.world, self.moments = seed, setup, World(seed), Topic()
        self.fabric, self.store = Fabric(self.world, setup.node_seconds, setup.encodes), SimulatedStore(self.world)
        self.truth = Truth(self.world, setup, self.fabric, run_dir, self.moments)
        self.faults = Faults(self)
        self._living, self._coming, self._finished = [], 0, False
        for _ in range(setup.first or self.world.random.randint(setup.least, setup.most)):
            self.add_machine(self.world.random.uniform(0, 2))

    def living(self):
        return list(self._living)

    def add_machine(self, seconds):
        def start():
            self._coming -= 1
            if not self._finished:
                self._living.append(machine := Machine(self, len(self.truth.machines)))
                self.truth.machines.append(machine)

        self._coming += 1
        self.world.after(seconds, start)

    def add_newcomer(self):
        """False if the job has a spare already, or is of one node, whose lock would keep a second agent out."""
        most = self.setup.most
        if has_room := most > 1 and len(self._living) + self._coming <= most and not self._finished:
            self.add_machine(0)
        return has_room

    def note_end(self, machine):
        status, truth = machine.status, self.truth
        truth.note(f"{machine.node.host} ends with status {status}")
        self._living.remove(machine)
        if status == errors.FINISHED:
            self._finished = True
            whole = any(len(found.finishers) == found.start.world_size for found in truth.attempts.values())
            truth.require("final state", whole, f"{machine.node.host} succeeds, though no attempt ran to the end")
        elif status == errors.TRAINING_FAILED and any(_FROM_SCRATCH in line for line in machine.lines[-2:]):
            self._finished = True
            whole = [name for name in truth.line() if name not in truth.spoilt]
            truth.require("progress", truth.damaged and not whole, f"{whole} are whole, but: {machine.lines[-2:]}")
        elif status not in (None, errors.REPLACE_NODE, *(errors.SIGNAL_BASE + n for n in machine.clock.signals)):
            gave_up = any(_GIVING_UP in report.decision for report in self._reports())
            truth.require(
                "progress", status == 1 and gave_up, f"{machine.node.host} ends with {status}: {machine.lines[-1:]}"
            )
        if len(self._living) + self._coming < self.setup.most:
            self.add_machine(self.world.random.uniform(0, 15))

    def _reports(self):
        return [report for machine in self.truth.machines for report in machine.reports]

    def play(self, limit):
        truth = self.truth
        self.world.run(lambda: truth.broken or self.world.now > limit or not (self._living or self._coming))
        waiting = [machine.node.host for machine in self._living]
        truth.require("progress", self._finished and not waiting, f"after {limit:.0f} s, {waiting} have not ended")


def storms(job):
    job.faults.rage(STORM_SECONDS)


def play(seed, setup=None, plan=storms):
    """Run a history, in which `plan` plants the faults. Returns the job, whose `truth.broken` is the verdict."""
    names = random.Random(seed)
    with contextlib.ExitStack() as stack:
        run_dir = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="safelaunch-simulation-")))
        (run_dir / "checkpoints").mkdir()
        (run_dir / "attempts").mkdir()
        stack.enter_context(mock.patch.object(os, "fsync", lambda descriptor: None))  # no power is ever cut
        stack.enter_context(mock.patch.object(secrets, "token_hex", lambda length: names.randbytes(length).hex()))
        stack.enter_context(mock.patch.object(transfer, "MOST_STALLED", math.inf))  # all agents share that count here
        job = SimulatedJob(seed, setup or Setup.draw(seed), run_dir)
        stack.callback(job.world.close)
        plan(job)
        try:
            job.play(STORM_SECONDS + _PATIENCE)
        except Exception as error:
            job.truth.note_crash(error)
        job.truth.seal()
    return job
