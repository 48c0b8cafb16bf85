"""The census: bring the ranks to rest, at one step if they can reach it, and ask what each holds."""

from __future__ import annotations

from collections.abc import Callable

from safelaunch import messages as m

from ..diagnosis.watchdog import Hang
from ..leader.rank_state import RankState
from ..leader.ranks import Everyone, Ranks
from .coverage import Standing
from .holdings import Holdings

# How long a rank gets to answer, and a healthy one to finish the step that another has begun, plus two steps' time.
GRACE_SECONDS = 5.0


class Census:
    def __init__(self, ranks: Ranks, failure: bool, most_seconds: float, hang: Hang | None = None) -> None:
        """After a `hang` no rank will finish its step, unless one has been woken."""
        self._ranks, self._most_seconds = ranks, most_seconds
        self._mute = hang.mute if hang is not None else frozenset()
        self._stuck, self._asked = hang is not None and not hang.woken, False
        self._failure = failure
        self._number = ranks.notify(failure)

    def answer(self, state: RankState) -> m.Status | None:
        status = state.training.status
        return status if state.connected and status is not None and status.census == self._number else None

    def await_answers(self) -> None:
        # Once for each census: a rank that has let one deadline pass gets no second.
        if not self._asked:
            self._asked = True
            self._wait(lambda state: self.answer(state) is not None or state.rank in self._mute, GRACE_SECONDS)

    def settle(self, holdings: Holdings) -> dict[int, Standing]:
        """Let the healthy ranks finish the furthest step that any has begun. Returns what each then holds."""
        ranks = self._ranks
        self.await_answers()
        holdings.read_records()  # now, in case a node does not live to the end of the census
        call, target = max(((found.call, found.began) for found in ranks.progress()), default=(0, 0))
        ranks.tell_all(m.Allow(target))
        # These ranks have waited for the lost node ever since it fell silent.
        abandoned = any(peer.silent for peer in ranks.roster)

        def at_rest(state: RankState) -> bool:
            if (status := self.answer(state)) is None or state.failure.fault or state.training.finished:
                return True
            if status.call != call:  # without a failure, a rank that has yet to call `protect` is only late
                return self._failure or status.call != -1
            return (status.serial >= target and not status.updating) or (abandoned and status.waiting_in is not None)

        if not all(at_rest(state) for state in ranks):
            seconds = max((seconds for state in ranks for seconds in state.training.seconds[-2:]), default=0.0)
            self._wait(at_rest, 0 if self._stuck else GRACE_SECONDS + 2 * seconds)
            # No rank may move on from here, or a step that is being written would change under its writer.
            self._number, self._asked = ranks.notify(failure=False), False
            self.await_answers()
        if any(holdings.has_moved(state) for state in ranks):
            holdings.read_records()
        return {state.rank: self._standing(state, holdings, call) for state in ranks}

    def _wait(self, done: Callable[[RankState], bool], seconds: float) -> None:
        clock, all_done = self._ranks.clock, Everyone(self._ranks, lambda state: not state.connected or done(state))
        clock.until(lambda: clock.hurried or all_done(), min(seconds, self._most_seconds))

    def _standing(self, state: RankState, holdings: Holdings, call: int) -> Standing:
        records = holdings.records(state, call)
        if (status := self.answer(state)) is None:
            return Standing(records, range(0), "did not answer" if state.connected else "was gone", state.lost)
        if status.dirty is not None or status.call != call:
            return Standing(records, range(0), status.dirty or "was in an earlier call of protect()")
        return Standing(records, range(status.since, status.serial + 1))
