"""What the attempts under one leader share: the group, the saver, and the leader's voice."""

from __future__ import annotations

import time
from typing import Any

from .cluster.group import Group
from .cluster.protocol import Node
from .job import Job
from .orders import Say
from .saver import Saver
from .station import Station


class Term:
    def __init__(self, job: Job, station: Station, group: Group) -> None:
        self.job, self.station, self.group = job, station, group
        self.saver = Saver(job.store, group.ledger.seed, job.options.keep_checkpoints, job.options.rescue_timeout, None)
        self.owes_pruning = False
        self.saver.say = self.say
        self.announced: tuple[Node, ...] = ()  # the roster that the user was last told of
        self.longest_pause = group.ledger.longest_pause  # without progress, that the job has come back from

    def say(self, text: str) -> None:
        self.group.tell_others(Say(text))
        self.station.show(text)

    def amend(self, **changes: Any) -> None:
        self.group.amend(**changes)
        self.station.ledger = self.group.ledger

    def publish(self) -> None:
        self.group.tell_others(self.job.metrics.gauges())

    def begin_training(self) -> None:
        if not self.job.metrics.training:
            self.job.run.event("training", self.group.ledger.attempt, "the ranks are at work")
            self.job.metrics.begin_training()
            self.publish()

    def end_training(self, at: float | None = None) -> None:
        self.job.metrics.end_training(at)
        self.publish()

    def note_checkpoint(self, attempt: int, reason: str) -> None:
        job, latest = self.job, self.saver.latest
        assert latest is not None
        manifest, seconds = latest.manifest, self.saver.last_seconds
        job.metrics.observe(job.metrics.checkpoints, seconds)
        job.run.event("checkpoint", attempt, reason, step=manifest.step, folder=latest.path.name, seconds=seconds)
        tied = None if manifest.resizable else manifest.world_size
        self.amend(latest=latest.path.name, step=manifest.step, protected=True, extending=False, world_size=tied)
        self.publish()
        if reason == "periodic":  # otherwise it waits for the end of the attempt, when no writer is left
            self.prune()

    def prune(self) -> None:
        job, pruning, self.owes_pruning = self.job, self.saver.pruning(), False

        def work() -> None:
            if job.store.history.superseded():
                job.loop.post(self.group.supersede)
            pruning()

        job.run.later(work)

    def verify(self) -> None:
        """Choose the checkpoint that the next attempt will load."""
        job, ledger, began = self.job, self.group.ledger, time.monotonic()
        self.saver.store = job.store
        if job.verified is not None:
            self.saver.latest, job.verified = job.verified, None
        elif ledger.protected or not ledger.begun or not job.alone:
            self.saver.refresh(job.loop, ledger.latest, ledger.settled)
            if ledger.protected:
                seconds = time.monotonic() - began
                job.run.event("verified", ledger.attempt, "the checkpoint to restart from", seconds=seconds)
