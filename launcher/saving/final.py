"""Saves the last step of a protected loop. A rank whose loop is over keeps its state until that is done, or fails."""

from __future__ import annotations

from collections.abc import Callable

from ..leader.context import LeaderContext
from ..leader.ranks import Ranks
from .census import Census
from .latest import LatestCheckpoint
from .outcome import Outcome


class FinalSave:
    def __init__(
        self,
        context: LeaderContext,
        latest: LatestCheckpoint,
        ranks: Ranks,
        save: Callable[[str, Census], Outcome],
        reopen: Callable[[], None],
    ) -> None:
        self._context, self._latest, self._ranks, self._save, self._reopen = context, latest, ranks, save, reopen
        self._tried: tuple[int, int] | None = None

    def save(self) -> None:
        ranks, console = self._ranks, self._context.console
        position = max((found.call, found.serial) for state in ranks if (found := state.training.finished))
        self._latest.backlog.flush()  # the script's next call would build on it
        ranks.refresh()
        if ranks.failed:
            return
        furthest = max((found.call, found.began) for found in ranks.progress())
        done = [state.training.progress for state in ranks if state.training.finished and state.training.progress]
        if any(found.began > found.serial for found in done):
            when = "after its last commit()" if any(found.serial for found in done) else "and never called commit()"
            console.warn(f"the script updated its state {when}, so that state is not saved")
        elif position == furthest and position != self._tried and not self._latest.has(*position):
            self._tried = position
            outcome = self._save("finished", Census(ranks, False, self._context.settings.rescue_timeout))
            if ranks.failed:
                return
            if outcome.summary is not None:
                console.announce(outcome.summary)
            if outcome.problem is not None:
                console.announce(f"warning: the run's last state is not saved: {outcome.problem}")
            self._reopen()
        ranks.let_finish(position)
