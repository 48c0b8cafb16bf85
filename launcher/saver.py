"""Saves the newest consistent step of a crew, from its live ranks or else from a snapshot."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Protocol, TypeVar

from safelaunch.checkpoint import Folder, Manifest, list_folders
from safelaunch.errors import FatalError, NodeError
from safelaunch.text import count, say, size

from . import commit, store
from .census import Census
from .coverage import Plan, Standing, Uncovered, choose
from .crew import Crew
from .loop import Loop
from .meter import bytes_in, metered
from .rescue import Rescue, RescueError, cause
from .snapshot import Snapshot
from .store import Checkpoint, Store

T = TypeVar("T")

_CLEANUP_SECONDS = 5.0
_HEIRS_LEAD = 1000  # so that its commits sort after those that the old leader may still make, and prune behind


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


@dataclass(frozen=True)
class Pending:
    """A checkpoint that a thread is making from a snapshot."""

    future: Future[Checkpoint]
    abandoned: threading.Event
    began: float = field(default_factory=time.monotonic)


class Snapshots(Protocol):
    snapshots: list[Snapshot]

    def settle(self, wait: bool) -> None: ...


class Saver:
    def __init__(self, checkpoints: Store, seed: int, keep: int, timeout: float, start: Checkpoint | None) -> None:
        self.latest = start
        self.timeout = timeout
        self.seed = seed
        self.store, self._keep = checkpoints, keep
        self.say: Callable[[str], None] = say
        self._sequence = 0
        self.last_seconds = 0.0  # that the latest checkpoint took to write

    def has(self, call: int, serial: int) -> bool:
        """Whether a restart would begin at this commit, or beyond it."""
        return not serial or (self.latest is not None and self.latest.position >= (call, serial))

    def _saved(self, call: int) -> tuple[int, int]:
        """The serial and the step that a restart would give this call of `protect`."""
        same = self.latest is not None and self.latest.manifest.call == call
        return (self.latest.manifest.serial, self.latest.manifest.step) if self.latest and same else (0, 0)

    def save(self, crew: Crew, census: Census, periodic: Snapshots, attempt: int, reason: str) -> Outcome:
        began = time.monotonic()
        standings = census.settle()
        periodic.settle(wait=False)
        progress = crew.progress()
        call = max((found.call for found in progress), default=0)
        serial, finished = max(((r.serial, r.step) for s in standings.values() for r in s.records), default=(0, 0))
        if self.has(call, serial):
            return Outcome(finished, finished, None, None)

        def saved(step: int, source: str, problem: str | None) -> Outcome:
            assert self.latest is not None
            details = f"{size(self.latest.manifest.nbytes)}, {time.monotonic() - began:.2f} s"
            return Outcome(finished, step, f"saved step {step} from {source} ({details})", problem)

        problem = None
        while isinstance(plan := choose(standings, crew.evidence, self._saved(call)[0]), Plan):
            broken_off = 0
            for found in progress:
                broken_off |= found.broken_off if (found.call, found.serial) == (call, plan.serial) else 0
            try:
                writers = self._rescue(crew, plan, attempt, reason, broken_off, began + self.timeout)
            except (RescueError, OSError) as error:
                problem = f"step {plan.step} could not be saved: {cause(error)}"
            else:
                behind = f"step {finished} was not held whole by clean ranks" if plan.step < finished else None
                return saved(plan.step, count(writers, "rank"), problem or behind)
            # If writers have died, the others may still hold an earlier step.
            if not (dead := [rank for rank in plan.writers if not crew.members[rank].connected]) or crew.loop.hurried:
                break
            standings |= {rank: Standing(standings[rank].records, range(0), "was gone") for rank in dead}
        problem = problem or (plan.reason if isinstance(plan, Uncovered) else "")

        periodic.settle(wait=True)
        for snapshot in reversed([s for s in periodic.snapshots if all(part.peer.lost is None for part in s.parts)]):
            if not self.has(snapshot.plan.call, snapshot.plan.serial) and not crew.loop.hurried:
                why = self.conclude(crew.loop, self.start_writing(crew.loop, snapshot, attempt, reason))
                if why is None:
                    return saved(snapshot.plan.step, "a snapshot", problem if snapshot.plan.step < finished else None)
                problem += f"; nor could the snapshot of step {snapshot.plan.step}: {why}"
        return Outcome(finished, self._saved(call)[1], None, problem)

    def _begin(self, plan: Plan, attempt: int, reason: str) -> tuple[Path, Manifest]:
        self._sequence += 1
        before = self.latest.manifest if self.latest is not None else None
        lineage = self.latest.lineage if self.latest is not None else ()
        return Folder.new(self.store.directory, plan.step, attempt, self._sequence).path, Manifest(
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
            resizable=plan.resizable and (before is None or before.resizable),  # a restart loads earlier calls too
            # One rank gives no evidence, and the job may grow again.
            lockstep=before.lockstep
            if before and before.call == plan.call and len(plan.records) == 1
            else plan.lockstep,
        )

    def _rescue(self, crew: Crew, plan: Plan, attempt: int, reason: str, broken_off: int, deadline: float) -> int:
        """Returns the number of ranks that wrote."""
        (folder, manifest), began = self._begin(plan, attempt, reason), time.monotonic()
        try:
            crew.loop.call(lambda: commit.begin(folder), deadline - time.monotonic())
            with metered(f"saving step {plan.step}", plan.nbytes, lambda: bytes_in(folder)):
                shares = Rescue(crew, plan, folder, deadline, self.say).run()
            manifest = crew.loop.call(lambda: commit.finish(folder, plan, shares, manifest, broken_off), self.timeout)
        except (RescueError, OSError):
            with contextlib.suppress(OSError):  # on a full disk, the next attempt needs the room
                crew.loop.call(lambda: store.remove(folder), min(self.timeout, _CLEANUP_SECONDS))
            raise
        self.latest, self.last_seconds = Checkpoint(folder, manifest), time.monotonic() - began
        return len({share.rank for share in shares}) or len(plan.writers)

    def start_writing(self, loop: Loop, snapshot: Snapshot, attempt: int, reason: str) -> Pending:
        (folder, manifest), abandoned = self._begin(snapshot.plan, attempt, reason), threading.Event()

        def write() -> Checkpoint:
            try:
                commit.begin(folder)
                shares = snapshot.write(loop, folder)
                if abandoned.is_set():
                    raise RescueError("it was given up")
                return Checkpoint(folder, commit.finish(folder, snapshot.plan, shares, manifest, 0))
            except (RescueError, OSError):
                with contextlib.suppress(OSError):
                    store.remove(folder)
                raise

        return Pending(loop.start(write), abandoned)

    def conclude(self, loop: Loop, pending: Pending) -> str | None:
        """Wait for it, and take it as the latest. Returns what went wrong."""
        try:
            written = loop.result(pending.future, self.timeout)
        except (RescueError, OSError) as error:
            pending.abandoned.set()
            return cause(error)
        if not self.has(*written.position):
            self.latest, self.last_seconds = written, time.monotonic() - pending.began
        return None

    def refresh(self, loop: Loop, known: str | None, settled: bool) -> None:
        """Verify the checkpoint that the next attempt will load, and fall back if it has been damaged.

        `known` is the group's newest. If it has `settled` the last attempt, no other node's commit can be better.
        """
        self.latest = self._read(loop, lambda: self.store.newest(known if settled else None))
        if self.latest is None and known is not None:
            raise FatalError(
                f"{self.store.directory / known} is gone, and safelaunch will not start the run from scratch"
            )

    def inherit(self, loop: Loop, known: str | None, attempt: int) -> None:
        """Go on from the commits that an earlier leader had announced in this attempt."""
        folders = self._read(loop, lambda: list_folders(self.store.directory))
        self._sequence = max((folder.sequence for folder in folders if folder.attempt == attempt), default=0)
        self._sequence += _HEIRS_LEAD
        self.latest = self._read(loop, lambda: self.store.newest(known, verify=False)) if known else None

    def _read(self, loop: Loop, work: Callable[[], T]) -> T:
        try:
            return loop.call(work, self.timeout)
        except OSError as error:
            raise NodeError(f"cannot read the checkpoints in {self.store.directory}: {error}") from error

    def pruning(self) -> Callable[[], None]:
        """The work of removing what the newest checkpoint has made needless, to be done off the loop."""
        latest = self.latest if self._sequence else None
        return lambda: self.store.prune(latest, self._keep) if latest is not None else None
