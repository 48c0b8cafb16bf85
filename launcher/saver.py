"""Saves the newest consistent step of a crew: census, rescue, commit."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timezone

from safelaunch.checkpoint import Folder, Manifest
from safelaunch.errors import FatalError, NodeError
from safelaunch.text import count, size

from . import commit, store
from .census import Census
from .coverage import Plan, Uncovered, choose
from .crew import Crew
from .loop import Loop
from .rescue import Rescue, RescueError
from .store import Checkpoint, Store

_CLEANUP_SECONDS = 5.0


@dataclass(frozen=True)
class Outcome:
    """What became of the steps that had been finished."""

    finished_step: int  # by any rank
    saved_step: int  # the newest checkpoint's, or 0
    summary: str | None  # of a checkpoint that was written just now
    problem: str | None  # why a newer one was not

    @property
    def steps_lost(self) -> int:
        return max(0, self.finished_step - self.saved_step)


class Saver:
    def __init__(self, checkpoints: Store, seed: int, keep: int, timeout: float, start: Checkpoint | None) -> None:
        self.latest = start
        self.timeout = timeout
        self.seed = seed
        self._store, self._keep = checkpoints, keep
        self._sequence = 0

    def has(self, call: int, serial: int) -> bool:
        """Whether a restart would begin at this commit, or beyond it."""
        return not serial or (self.latest is not None and self.latest.position >= (call, serial))

    def save(self, crew: Crew, census: Census, attempt: int, reason: str) -> Outcome:
        began = time.monotonic()
        standings = census.settle()
        progress = [found for member in crew if (found := member.journal.progress()) is not None]
        call = max((found.call for found in progress), default=0)
        serial, finished = max(((r.serial, r.step) for s in standings.values() for r in s.records), default=(0, 0))
        if self.has(call, serial):
            return Outcome(finished, finished, None, None)
        same_call = self.latest is not None and self.latest.manifest.call == call
        after, had = (self.latest.manifest.serial, self.latest.manifest.step) if self.latest and same_call else (0, 0)
        plan = choose(standings, crew.evidence, after)
        if isinstance(plan, Uncovered):
            return Outcome(finished, had, None, plan.reason)
        left = [p.broken_off for p in progress if (p.call, p.serial) == (call, plan.serial)]
        broken_off = 0
        for bits in left:
            broken_off |= bits
        try:
            writers = self._write(crew, plan, attempt, reason, broken_off, began + self.timeout)
        except (RescueError, OSError) as error:
            cause = (error.strerror if isinstance(error, OSError) else None) or str(error)
            return Outcome(finished, had, None, f"step {plan.step} could not be saved: {cause}")
        assert self.latest is not None
        details = f"{size(self.latest.manifest.nbytes)}, {time.monotonic() - began:.2f} s"
        problem = f"step {finished} was not held whole by clean ranks" if plan.step < finished else None
        return Outcome(
            finished, plan.step, f"saved step {plan.step} from {count(writers, 'rank')} ({details})", problem
        )

    def _write(self, crew: Crew, plan: Plan, attempt: int, reason: str, broken_off: int, deadline: float) -> int:
        self._sequence += 1
        folder = Folder.new(self._store.directory, plan.step, attempt, self._sequence).path
        lineage = self.latest.lineage if self.latest is not None else ()
        manifest = Manifest(
            step=plan.step,
            serial=plan.serial,
            attempt=attempt,
            world_size=len(plan.records),
            reason=reason,
            exact=not plan.caveats,
            inexact_because=plan.caveats,
            seed=self.seed,
            call=plan.call,
            earlier=(*lineage, *[None] * plan.call)[: plan.call],
            created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            files={},
        )
        try:
            crew.loop.call(lambda: commit.begin(folder), deadline - time.monotonic())
            shares = Rescue(crew, plan, folder, deadline).run()
            manifest = crew.loop.call(lambda: commit.finish(folder, plan, shares, manifest, broken_off), self.timeout)
        except (RescueError, OSError):
            with contextlib.suppress(OSError):  # on a full disk, the next attempt needs the room
                crew.loop.call(lambda: store.remove(folder), _CLEANUP_SECONDS)
            raise
        self.latest = Checkpoint(folder, manifest)
        return len({share.rank for share in shares})

    def refresh(self, loop: Loop) -> None:
        """Verify the checkpoint that the next attempt will load, and fall back if it has been damaged."""
        try:
            newest = loop.call(self._store.newest, self.timeout)
        except OSError as error:
            raise NodeError(f"cannot read the checkpoints in {self._store.directory}: {error}") from error
        if newest is None and self.latest is not None:
            raise FatalError(f"{self.latest.path} is gone, and safelaunch will not start the run from scratch")
        self.latest = newest

    def pruning(self) -> Callable[[], None]:
        """The work of removing what the newest checkpoint has made needless, to be done off the loop."""
        latest = self.latest if self._sequence else None
        return lambda: self._store.prune(latest, self._keep, ()) if latest is not None else None
