"""Gives an attempt's scripts time for their own handlers and files, before their workers are killed."""

from __future__ import annotations

import functools
import itertools
import signal
from collections.abc import Iterable

from ..protocol.orders import Signal
from ..saving.census import Census
from ..saving.latest import LatestCheckpoint
from .context import LeaderContext
from .rank_state import RankState
from .ranks import Everyone, Ranks

# How long a `torch.save` of the script's, and a failed rank's exit handlers, get once the rescue is over.
HANDLER_SECONDS = 10.0
# On top of that, the rank that turns the checkpoint into the files that the script asked for gets time at this rate.
_SLOW_EXPORT_BYTES_PER_SECOND = 20e6
_SURFACE_SECONDS = 1.0


class Shutdown:
    def __init__(self, context: LeaderContext, latest: LatestCheckpoint, ranks: Ranks) -> None:
        self._context, self._latest, self._ranks = context, latest, ranks
        self._files_owed = True  # those that the script's own save-on-error hooks would have written

    def let_handlers_run(self, root_cause: int) -> bool:
        """Let interrupted ranks run their exception hooks. Returns True if every script has caught its exception.

        The job lives under torchrun if every rank catches the error, as a search over hyperparameters does.
        """
        ranks, clock = self._ranks, self._context.clock
        all_unwound, none_interrupted = Everyone(ranks, _has_unwound), Everyone(ranks, _is_not_interrupted)

        def has_news() -> bool:
            return ranks.asking or all_unwound() or clock.hurried or none_interrupted()

        deadline = clock.now() + self._seconds()
        while clock.until(has_news, deadline - clock.now()) and ranks.asking:
            asking = [state for state in ranks if state.failure.awaits_answer]
            self._tell_whereabouts([ranks[root_cause] if ranks[root_cause] in asking else asking[0]])
            ranks.let_unwind(root_cause, self._checkpoint_for_files())
            self._files_owed = False
        # Most scripts do not catch it, and then it is about to surface.
        still_unwound = functools.lru_cache(1)(lambda changes: all_unwound())
        if clock.until(lambda: not still_unwound(ranks.changes) or clock.signals, _SURFACE_SECONDS):
            return False
        ranks.recover()
        self._files_owed = True
        return True

    def release(self, census: Census | None, quiet: bool, forward: signal.Signals | None) -> None:
        """`census` is that of the attempt's failure. A script gets the signal `forward`, and time to handle it."""
        ranks, clock = self._ranks, self._context.clock
        able = (state.rank for state in ranks if state.can_write_files)
        self._tell_whereabouts(itertools.islice(ranks, next(able, len(ranks)) + 1) if census is not None else ())
        ranks.release(quiet, self._checkpoint_for_files() if census is not None else None)
        if quiet:
            heard = [state for state in ranks if state.failure.fault or census is None or census.answer(state)]
            all_idle = Everyone(heard, lambda s: s.process.idle or s.failure.interrupted or not s.connected)
            clock.until(lambda: clock.hurried or all_idle(), self._seconds())
        if forward is not None:
            self._context.group.tell_roster(Signal(forward))
            clock.until(lambda: clock.hurried or not ranks.running, self._context.settings.shutdown_timeout)

    def _seconds(self) -> float:
        latest = self._latest.checkpoint
        exporting = latest.manifest.nbytes / _SLOW_EXPORT_BYTES_PER_SECOND if latest else 0.0
        return HANDLER_SECONDS + min(self._context.settings.rescue_timeout, exporting)

    def _tell_whereabouts(self, states: Iterable[RankState]) -> None:
        """These ranks may be asked to write the script's files, from a checkpoint that is only in memory."""
        for whereabouts in self._latest.held.whereabouts([self._latest.name]) if self._files_owed else ():
            for state in (state for state in states if state.connected):
                self._ranks.send(state.rank, whereabouts)

    def _checkpoint_for_files(self) -> str | None:
        if not self._files_owed or (latest := self._latest.checkpoint) is None:
            return None
        call = max((found.call for found in self._ranks.progress()), default=None)
        return str(latest.path) if latest.manifest.call == call else None


def _has_unwound(state: RankState) -> bool:
    """Whether the rank has run its hooks for an exception of its own, which has not left the script."""
    fault = state.failure.fault
    return state.failure.interrupted and state.failure.unwound and fault is not None and not fault.from_peer


def _is_not_interrupted(state: RankState) -> bool:
    return not state.failure.interrupted
