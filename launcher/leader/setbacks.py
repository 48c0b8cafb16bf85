"""What the leader does about a `Rewind`, and about weights that are no longer finite."""

from __future__ import annotations

import dataclasses
import functools

from safelaunch import errors
from safelaunch import messages as m
from safelaunch.checkpoint import read_manifest
from safelaunch.errors import DamagedError
from safelaunch.text import count, name_ranks, some

from ..protocol.turns import Turn
from ..saving.finder import StoppedError
from ..saving.latest import LatestCheckpoint
from ..saving.memory_tier import LAST_TRIES
from ..storage import selection
from ..storage.checkpoints import Checkpoint
from . import turning
from .context import LeaderContext
from .course import Course
from .policy import Decision
from .ranks import Ranks


def setbacks_of(ranks: Ranks) -> dict[int, m.Setback]:
    """By rank, those of the protected ranks that have failed with one."""
    faults = ((state, state.failure.fault) for state in ranks if state.training.progress is not None)
    return {state.rank: fault.setback for state, fault in faults if fault is not None and fault.setback is not None}


def _finished(ranks: Ranks) -> dict[int, int]:
    return {state.rank: found.step for state in ranks if (found := state.training.progress) is not None}


def newest_allowed(ranks: Ranks) -> int | None:
    """The newest step that is worth saving, if a setback rules out later ones."""
    return turning.newest_allowed(setbacks, _finished(ranks)) if (setbacks := setbacks_of(ranks)) else None


class Setbacks:
    def __init__(self, context: LeaderContext, latest: LatestCheckpoint, course: Course) -> None:
        self._context, self._latest, self._course = context, latest, course
        self._replayed: tuple[int, set[int]] = -1, set()  # an attempt, and its ranks that have come through the replay

    def hear(self, ranks: Ranks, rank: int, message: m.NotFinite | m.Replayed) -> None:
        context, attempt = self._context, self._context.ledger.attempt
        if isinstance(message, m.NotFinite):
            self._warn(ranks, rank, message)
            return
        if self._replayed[0] != attempt:
            self._replayed = attempt, set()
        self._replayed[1].add(rank)
        if len(self._replayed[1]) == len(ranks) and (turn := context.ledger.turn) is not None and turn.replay:
            where = f"it began on {turn.suspects}" if turn.suspects else "nothing shows on which node it began"
            verdict = f"step {turn.replay} is finite this time, so the fault was transient, and not the data's; {where}"
            context.console.announce(verdict)
            context.run.event("transient", attempt, verdict, step=turn.replay)
            self._course.end_replay()

    def _warn(self, ranks: Ranks, rank: int, message: m.NotFinite) -> None:
        context, host = self._context, ranks[rank].peer.node.host
        text = (
            f"{message.key} is not finite after step {message.step}, on rank {rank} ({host}). Training goes on, but "
            f"such a state is never saved; {_last_saved(self._latest)}. --on-nonfinite=rewind would go back by itself"
        )
        if not context.console.has_warned(topic := f"not finite {context.ledger.attempt}"):
            context.console.warn(text, topic)
            context.run.event("not_finite", context.ledger.attempt, message.key, step=message.step, rank=rank)

    def decide(self, ranks: Ranks, replay: int | None) -> Decision:
        """Turn the job back, or say why not. `replay` is that of the attempt's `Start`."""
        context, setbacks, finished = self._context, setbacks_of(ranks), _finished(ranks)
        self._latest.backlog.flush(LAST_TRIES)  # a turn goes by what is on the storage
        diverged = {rank: setback for rank, setback in setbacks.items() if setback.cause == "nonfinite"}
        step, allowed = min(finished[rank] for rank in diverged or setbacks), turning.newest_allowed(setbacks, finished)
        skip = max(setback.skip_batches for setback in setbacks.values())
        if diverged:
            first = min(diverged)
            context.run.event(
                "not_finite", context.ledger.attempt, "the state is not finite", step=step + 1, rank=first
            )
            if context.settings.on_nonfinite == "stop":
                saved = _last_saved(self._latest)
                return Decision(False, f"step {step + 1} was not finite, and --on-nonfinite is stop; {saved}")
        call, last = max(found.call for found in ranks.progress()), context.ledger.turn
        turned_at = turning.remember(context.ledger.turned_at if last is not None and last.call == call else (), step)
        if (reason := turning.why_give_up(turned_at, not diverged and not skip)) is not None:
            return Decision(False, reason)
        try:
            target = self._target(call, allowed, step)
        except errors.UsageError as error:
            return Decision(False, str(error), status=errors.BAD_USAGE)
        name = target.path.name if target is not None else None
        start = target.manifest.step if target is not None and target.manifest.call == call else 0
        turn = Turn("rewind", -1, name, start, step, context.ledger.seed, call=call)
        recurs = f"step {step + 1} failed again, so its data or the optimisation is the cause"
        if not diverged:
            reason = f"going back from step {step} to step {start}"
        elif replay is None or step >= replay:
            turn = dataclasses.replace(turn, cause="nonfinite", replay=step + 1, suspects=_suspects(ranks, diverged))
            reason = f"going back to step {start}, to see whether step {step + 1} fails again"
        elif used := max((setback.used for setback in diverged.values()), key=len):
            turn, skip = dataclasses.replace(turn, cause="nonfinite"), turning.batches_since(used, step + 1 - start)
            reason = f"{recurs}; going back to step {start}"
        else:
            return Decision(False, f"{recurs}, and only a protected ResumableLoader could pass over its batches")
        # The job had passed over these already, on its way from that checkpoint.
        before = self._course.skipped_at(name, call)
        self._course.turn(dataclasses.replace(turn, skip=before + skip), target, self._latest.name)
        context.group.amend(turned_at=turned_at)
        more = f" after the {before} that it passed over there before" if before else ""
        return Decision(True, reason + (f", and passing over {count(skip, 'batch')}{more}" if skip else ""))

    def _target(self, call: int, allowed: int, step: int) -> Checkpoint | None:
        """The newest checkpoint on the way here that is old enough and whole, or else where this call began."""
        context, finder, head = self._context, self._course.finder, self._latest.checkpoint
        if head is None:
            return None
        context.checkpoints.pruner.stop()
        line = finder.read(functools.partial(selection.line_to, context.checkpoints, head, call, allowed))
        for found in (found for found in line if found.manifest.step <= allowed):
            try:
                return self._checked(found.path.name)
            except DamagedError as error:
                context.console.warn(f"skipping the checkpoint {found.path.name}: {error}")
        reasons = [found.manifest.reason for found in line]
        is_fork = any(found.manifest.forked_from for found in line)
        if not is_fork and turning.may_begin_again(reasons, allowed, step, context.settings.keep_checkpoints):
            name = next(filter(None, reversed(head.lineage[:call])), None)
            try:
                return self._checked(name) if name is not None else None
            except DamagedError as error:
                context.console.warn(f"skipping the checkpoint {name}: {error}")
        there = finder.read(functools.partial(selection.steps_there, context.checkpoints, allowed))
        raise errors.UsageError(
            f"the job is to go back to step {allowed} or before, and no checkpoint is that old; {there}. "
            "--keep-every and --keep-checkpoints make the history deeper"
        )

    def _checked(self, name: str) -> Checkpoint:
        """A signal leaves no time to verify it. The turn is still made, and whoever goes on verifies it."""
        try:
            return self._course.verified(name)
        except StoppedError:
            checkpoints = self._context.checkpoints
            path = checkpoints.directory / name
            return Checkpoint(path, self._course.finder.read(lambda: read_manifest(path, checkpoints.storage)))


def _last_saved(latest: LatestCheckpoint) -> str:
    found = latest.checkpoint
    return "the run has no checkpoint" if found is None else f"the newest checkpoint is of step {found.manifest.step}"


def _suspects(ranks: Ranks, diverged: dict[int, m.Setback]) -> str:
    found = turning.suspects(diverged, len(ranks))
    hosts = list(dict.fromkeys(ranks[rank].peer.node.host for rank in found))
    return f"{name_ranks(found)} ({some(hosts)})" if found else ""
