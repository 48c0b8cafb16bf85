"""Decides what the template is to learn, and when, from what this node's workers say they have imported."""

from __future__ import annotations

import math
import os
from collections.abc import Callable

from safelaunch.errors import UsageError
from safelaunch.lessons import AFTER_VARIABLE, Imported, Learn, Learned

from ..clock import Clock

_AFTER_SECONDS = 10.0  # of training. A shorter job would only pay for it
_TRIES = 3


class Teacher:
    def __init__(self, clock: Clock, teach: Callable[[Learn], None], forget: Callable[[], None]) -> None:
        """`teach` starts a lesson, whose end `finished` hears. `forget` gives up what has been learned."""
        self._clock, self._teach, self._forget = clock, teach, forget
        self._delay = _first_delay()
        self._likenesses: dict[str, str | None] = {}  # None: two imports of it came out differently
        self._importers: dict[str, set[int]] = {}
        self._variables: set[str] = set()
        self._workers = 0
        self._taught = Learn({}, ())
        self._learned: Learned | None = None
        self._busy = self._due = self._of_use = False
        self._began, self._tries = 0.0, _TRIES

    def expect_restart(self) -> None:
        """Until this, the job is one that ends at its first failure, and gets no lesson."""
        self._of_use = self._delay < math.inf
        self._review()

    def hear(self, worker: int, workers: int, news: Imported) -> None:
        """`worker` is a local rank."""
        self._workers = workers
        self._variables.update(news.variables)
        for name, likeness in news.likenesses.items():
            self._importers.setdefault(name, set()).add(worker)
            if self._likenesses.setdefault(name, likeness) != likeness:
                self._likenesses[name] = None
        self._review()

    def finished(self, learned: Learned | None) -> None:
        """With None the tutor has died."""
        self._busy = False
        if learned is None and (tries := self._tries - 1):
            self._tries, self._taught = tries, Learn({}, ())
        if learned is not None and learned.modules:
            self._learned = learned
        # A job that keeps importing spends at most a tenth of its time on lessons.
        self._delay = max(self._delay, 10 * (self._clock.now() - self._began)) if self._delay else 0.0
        self._review()

    def unlearn(self) -> None:
        """Give up what has been learned. The next lesson starts over, with all that the workers have said by then."""
        if self._learned is not None:
            self._learned, self._taught = None, Learn({}, ())
            self._forget()

    def _review(self) -> None:
        if (learned := self._learned) is not None and (
            not self._variables.isdisjoint(learned.variables)
            or any(self._likenesses[name] is None for name in learned.modules)
        ):
            self.unlearn()
        if self._of_use and not self._busy and not self._due and self._has_more():
            self._due = True
            self._clock.later(self._delay, self._begin)

    def _lesson(self) -> Learn:
        """Only what every worker has imported: of the others, nothing shows how they would come out on each rank."""
        shared = {
            name: likeness
            for name, likeness in self._likenesses.items()
            if likeness is not None and len(self._importers[name]) >= self._workers
        }
        return Learn(shared, tuple(sorted(self._variables)))

    def _has_more(self) -> bool:
        return not self._lesson().likenesses.keys() <= self._taught.likenesses.keys()

    def _begin(self) -> None:
        self._due = False
        if self._has_more():
            self._busy, self._began, self._taught = True, self._clock.now(), self._lesson()
            self._teach(self._taught)


def standby_delay(restarts: int) -> float:
    """A job that has had to restart gets its standbys at once, unless it is never to have any."""
    delay = _first_delay()
    return 0.0 if restarts and delay < math.inf else delay


def _first_delay() -> float:
    """How long a job trains before anything is spent on making its restart faster."""
    text = os.environ.get(AFTER_VARIABLE) or str(_AFTER_SECONDS)
    try:
        if (seconds := math.inf if text == "never" else float(text)) >= 0:
            return seconds
    except ValueError:
        pass
    raise UsageError(f"{AFTER_VARIABLE} must be a number of seconds or `never`, not {text!r}")
