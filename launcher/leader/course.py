"""The job's course through its checkpoints: on from the newest, unless a turn takes it back to an earlier one."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from pathlib import Path

from safelaunch import checkpoint as ckpt
from safelaunch.errors import DamagedError, NodeError, UsageError
from safelaunch.text import count

from ..protocol.turns import Turn
from ..saving.finder import CheckpointFinder
from ..saving.latest import LatestCheckpoint
from ..storage import selection
from ..storage.checkpoints import Checkpoint
from ..storage.fork import fork
from ..storage.history import Beginning
from . import turning
from .context import LeaderContext


@dataclasses.dataclass(frozen=True)
class _Before:
    """Where the job stood before a turn."""

    checkpoint: str | None
    turn: Turn | None


class Course:
    """Owns the ledger's `turn`, `turning` and `course`."""

    def __init__(self, context: LeaderContext, latest: LatestCheckpoint) -> None:
        self.finder = CheckpointFinder(context)
        self._context, self._latest = context, latest
        self._before: _Before | None = None

    @property
    def standing(self) -> Turn | None:
        """The last turn, for as long as attempts begin from the checkpoint that it went to."""
        turn = self._context.ledger.turn
        return turn if turn is not None and turn.checkpoint == self._latest.name else None

    def choose(self) -> bool:
        """Settle the checkpoint of the attempt that is about to begin. False if it must not begin."""
        context = self._context
        context.checkpoints.pruner.stop()
        if not context.ledger.begun:  # only the records count, since a lost leader's fork is not of this attempt
            turns = self.finder.read(context.checkpoints.history.read).turns
            context.group.amend(turn=turns[-1] if turns else None, turning=False)
            try:
                self._obey_flag(next((turn.request for turn in reversed(turns) if turn.cause == "flag"), ""))
            except InterruptedError:
                return False
        if not context.ledger.turning or (turn := context.ledger.turn) is None:
            return self._latest.choose()
        if turn.checkpoint != self._latest.name:  # an earlier leader made the turn
            try:
                self._latest.go_back(self.verified(turn.checkpoint) if turn.checkpoint else None)
            except DamagedError as error:
                raise NodeError(f"{turn.checkpoint}, which the job is going back to, is damaged: {error}") from error
        return True

    def verified(self, name: str) -> Checkpoint:
        self._context.checkpoints.pruner.stop()  # or it might go once it has been read
        return self.finder.verify(self._context.checkpoints.directory / name)

    def record(self) -> None:
        """Write down how the attempt begins. A turn holds from here on, whatever becomes of the job."""
        context, ledger = self._context, self._context.ledger
        turn = dataclasses.replace(ledger.turn, attempt=ledger.attempt) if ledger.turning and ledger.turn else None
        beginning = Beginning(ledger.launch, self._latest.name, turn=turn)
        context.group.record_attempt(beginning)
        if turn is not None:
            if context.settings.alone:
                self._write(ledger.attempt, beginning)
            self._note_made(turn)

    def leave_turn(self) -> None:
        """A signal has come between a turn and its attempt. Record it, or the next launch would not go back."""
        context, ledger = self._context, self._context.ledger
        if not ledger.turning or ledger.turn is None or ledger.running or not ledger.begun:
            return
        turn = dataclasses.replace(ledger.turn, attempt=ledger.attempt + 1)
        try:
            if self._write(turn.attempt, Beginning(ledger.launch, turn.checkpoint, turn=turn)):
                self._note_made(turn)
        except NodeError as error:
            context.console.warn(f"{error}; --resume-from {turn.step} makes the next launch go back")

    def _note_made(self, turn: Turn) -> None:
        context, name = self._context, turn.checkpoint
        step = folder.step if name is not None and (folder := ckpt.Folder.at(Path(name))) is not None else 0
        self._change(attempt=turn.attempt, turn=turn, turning=False, latest=name, step=step)
        details = {"step": turn.step, "left_at": turn.left_at, "skip_batches": turn.skip}
        context.run.event("went_back", turn.attempt, turn.why, checkpoint=name, **details)

    def _change(self, **changes: object) -> None:
        self._context.group.amend(course=self._context.ledger.course + 1, **changes)

    def _write(self, attempt: int, beginning: Beginning) -> bool:
        """False if another leader has that attempt."""
        history = self._context.checkpoints.history

        def write() -> bool:
            if is_ours := history.claim(attempt):
                history.record(attempt, beginning)
            return is_ours

        try:
            return self._context.clock.call(write, self._context.settings.rescue_timeout)
        except OSError as error:
            raise NodeError(f"cannot record the attempt in {self._context.run.path}: {error}") from error

    def turn(self, turn: Turn, target: Checkpoint | None, leaving: str | None) -> None:
        """Have the next attempt begin from `target`, and not from the checkpoint `leaving`."""
        self._before = _Before(leaving, self._context.ledger.turn)
        self._latest.go_back(target)
        manifest = target.manifest if target is not None else None
        tied = None if manifest is None or manifest.resizable else manifest.world_size
        extending = manifest is not None and manifest.reason == "finished" and manifest.call == turn.call
        turn = dataclasses.replace(turn, extending=extending)
        self._change(turn=turn, turning=True, extending=extending, world_size=tied)

    def skipped_at(self, checkpoint: str | None, call: int) -> int:
        return turning.skipped_at(self.finder.read(self._context.checkpoints.history.read).turns, checkpoint, call)

    def replay(self) -> int | None:
        """The step that was not finite, until an attempt has come through it."""
        context, latest = self._context, self._latest.checkpoint
        if (turn := context.ledger.turn) is None or turn.replay is None or context.settings.on_nonfinite != "rewind":
            return None
        behind = latest is None or (latest.manifest.call, latest.manifest.step) < (turn.call, turn.replay)
        return turn.replay if behind else None

    def end_replay(self) -> None:
        if (turn := self._context.ledger.turn) is not None:
            self._context.group.amend(turn=dataclasses.replace(turn, replay=None))

    # --resume-from.

    def _obey_flag(self, last_request: str) -> None:
        context, wanted, skip = self._context, self._context.settings.resume_from, self._context.settings.skip_batches
        if wanted is None:
            return
        request = f"{wanted}" + f" --skip-batches {skip}" * bool(skip)
        if request == last_request:
            other = "its checkpoint's folder" if isinstance(wanted, int) else "its step"
            context.console.announce(
                f"--resume-from {request} has been applied to this run before, so it goes on from its newest "
                f"checkpoint; to go back once more, name {other}"
            )
            return
        checkpoints = context.checkpoints
        path = self.finder.read(functools.partial(selection.named, checkpoints, wanted))
        head = self.finder.read(functools.partial(selection.head, checkpoints))
        is_own = self.finder.read(functools.partial(selection.is_own, checkpoints, path))
        try:
            target = self.finder.verify(checkpoints.directory / path.name if is_own else path)
            target = target if is_own else self._fork(target)
        except (DamagedError, FileNotFoundError) as error:
            if self.finder.read(lambda: selection.is_pruned(path, selection.storage_of(checkpoints, path))):
                raise UsageError(f"--resume-from: {selection.pruned_text(path)}") from error
            there = self.finder.read(functools.partial(selection.steps_beside, checkpoints, path))
            raise UsageError(f"--resume-from: {path} is damaged: {error}; {there}") from error
        manifest, left_at = target.manifest, head.step if head is not None else 0
        turn = Turn("flag", -1, target.path.name, manifest.step, left_at, manifest.seed, skip, request)
        self.turn(dataclasses.replace(turn, call=manifest.call, forked=not is_own), target, head.name if head else None)
        doing = f"going back to step {manifest.step}" if is_own else f"forking {path} at step {manifest.step}"
        skipping = f", and passing over {count(skip, 'batch')}" if skip else ""
        left = f"; the run had come to step {left_at}, and no checkpoint is deleted" if head is not None else ""
        context.console.announce(doing + skipping + left)

    def _fork(self, source: Checkpoint) -> Checkpoint:
        clock, checkpoints, attempt = self._context.clock, self._context.checkpoints, self._context.ledger.attempt
        copy = clock.start(lambda: fork(checkpoints, source, attempt, lambda: not clock.signals))
        try:
            return clock.result(copy, math.inf)
        except (InterruptedError, FileNotFoundError):
            raise
        except OSError as error:
            raise NodeError(f"cannot copy {source.path} into this run: {error}") from error

    def undo(self) -> str | None:
        """Take back a turn that the script has refused, since every later launch would be refused too.

        Returns what the user should know, or None if the attempt did not follow a turn of this leader's.
        """
        context, before, turn = self._context, self._before, self.standing
        if before is None or turn is None:
            return None
        checkpoints, attempt = context.checkpoints, context.ledger.attempt + 1
        checkpoints.pruner.stop()  # it would take what comes back for the predecessors of a fork's copy
        folder = ckpt.Folder.at(Path(before.checkpoint)) if before.checkpoint else None
        back = Turn("flag", attempt, before.checkpoint, folder.step if folder else 0, turn.step, turn.seed)
        if before.turn is not None and before.turn.checkpoint == before.checkpoint:
            back = dataclasses.replace(before.turn, cause="flag", attempt=attempt, left_at=turn.step, forked=False)
        flags = [found for found in self.finder.read(checkpoints.history.read).turns if found.cause == "flag"]
        earlier = [found.request for found in flags if found.attempt < turn.attempt]
        back = dataclasses.replace(back, request=earlier[-1] if earlier else "")
        self._write(attempt, Beginning(context.ledger.launch, before.checkpoint, turn=back))
        if turn.forked and (copy := self._latest.checkpoint) is not None:
            for name in filter(None, reversed(copy.lineage)):
                with contextlib.suppress(NodeError):
                    self.finder.read(functools.partial(checkpoints.discard, checkpoints.directory / name))
        self._latest.go_back(None)
        self._change(turn=back, latest=before.checkpoint, step=back.step)
        there = self.finder.read(functools.partial(selection.steps_there, checkpoints, turn.step))
        return f"the run is as it was before it went back, and nothing is deleted; {there}"
