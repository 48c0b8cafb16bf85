"""The census: bring the ranks to rest, at one step if they can reach it, and ask what each holds."""

from __future__ import annotations

import time
from collections.abc import Callable

from safelaunch import messages as m

from .coverage import Standing
from .crew import Crew, Member
from .hangs import SILENT_SECONDS

# How long a rank gets to answer, and a healthy one to finish the step that another has begun, plus two steps' time.
GRACE_SECONDS = 5.0
STUCK_SECONDS = 1.0


class Census:
    def __init__(self, crew: Crew, failure: bool, most_seconds: float, stuck: bool = False) -> None:
        """With `stuck`, the ranks are known to be at a standstill, and waiting for them would be in vain."""
        self._crew, self._most_seconds = crew, STUCK_SECONDS if stuck else most_seconds
        self._stuck, self._asked = stuck, False
        self._failure = failure
        self._number = crew.notify(failure)

    def answer(self, member: Member) -> m.Status | None:
        status = member.status
        return status if member.connected and status is not None and status.census == self._number else None

    def await_answers(self) -> None:
        def silent(member: Member) -> bool:
            return self._stuck and time.monotonic() - member.heard_at > SILENT_SECONDS

        # Once for each census: a rank that has let one deadline pass gets no second.
        if not self._asked:
            self._asked = True
            self._wait(lambda member: self.answer(member) is not None or silent(member), GRACE_SECONDS)

    def settle(self) -> dict[int, Standing]:
        self.await_answers()
        self._crew.refresh(records=True)  # now, in case a node does not live to the end of the census
        call, target = max(((found.call, found.began) for found in self._crew.progress()), default=(0, 0))
        self._crew.tell_all(m.Allow(target))
        # These ranks have waited for the lost node ever since it fell silent.
        abandoned = any(peer.silent for peer in self._crew.roster)

        def at_rest(member: Member) -> bool:
            if (status := self.answer(member)) is None or member.fault is not None or member.finished is not None:
                return True
            if status.call != call:  # without a failure, a rank that has yet to call `protect` is only late
                return self._failure or status.call != -1
            return (status.serial >= target and not status.updating) or (abandoned and status.waiting_in is not None)

        if not all(at_rest(member) for member in self._crew):
            seconds = max((seconds for member in self._crew for seconds in member.seconds[-2:]), default=0.0)
            self._wait(at_rest, 0 if self._stuck else GRACE_SECONDS + 2 * seconds)
            # No rank may move on from here, or a step that is being written would change under its writer.
            self._number, self._asked = self._crew.notify(failure=False), False
            self.await_answers()
        if any(self._has_moved(member) for member in self._crew):
            self._crew.refresh(records=True)
        return {member.rank: self._standing(member, call) for member in self._crew}

    @staticmethod
    def _has_moved(member: Member) -> bool:
        last = (member.records[-1].call, member.records[-1].serial) if member.records else None
        return (
            member.progress is not None and not member.lost and (member.progress.call, member.progress.serial) != last
        )

    def _wait(self, done: Callable[[Member], bool], seconds: float) -> None:
        loop = self._crew.loop
        loop.until(
            lambda: loop.hurried or all(not member.connected or done(member) for member in self._crew),
            min(seconds, self._most_seconds),
        )

    def _standing(self, member: Member, call: int) -> Standing:
        records = self._crew.records(member, call)
        if (status := self.answer(member)) is None:
            return Standing(records, range(0), "did not answer" if member.connected else "was gone", member.lost)
        if status.dirty is not None or status.call != call:
            return Standing(records, range(0), status.dirty or "was in an earlier call of protect()")
        return Standing(records, range(status.since, status.serial + 1))
