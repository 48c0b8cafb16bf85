"""Keeps the batches that a script has fetched and not used out of the place that a commit saves."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from . import loops
from .lookahead import Lookahead, Pace, StepFetches, likenesses
from .passes import Pass, Passes
from .trail import LoaderCall, Trail
from .visit import Visit


class ReadAhead:
    """It records the calls into the loader until the steps have shown that the script does not read ahead."""

    def __init__(self, passes: Passes) -> None:
        self.watching = False
        self.threaded = False  # another thread than the main one has fetched
        self._passes = passes
        self._asker: CodeType | None = None  # of the last batch
        self.start_afresh()

    def start_afresh(self) -> None:
        self.lookahead, self._trail = Lookahead(), Trail(self._passes)
        self._held: set[LoaderCall] = set()  # the batches that the last commit left in the trail
        self._crossed: set[Pass] = set()  # the iterations that a skip has gone through since then

    def restore(self, pace: Pace) -> None:
        self.lookahead = Lookahead(pace)

    def begin_iteration(self) -> None:
        self.watching = True
        self.lookahead.begin_iteration()

    def resume(self, at: Pass) -> None:
        self._trail.resume(at)

    def note_thread(self) -> None:
        self.threaded = True

    def note_asker(self, frame: FrameType | None) -> None:
        self._asker = loops.asker(frame)

    def run(self, source: Pass, action: Callable[[], Any], gives_batch: bool) -> Any:
        return self._trail.run(source, action, self.watching, likenesses if gives_batch else None)

    def leave_out(self, source: Pass, inner: Iterator[Any], batches: int) -> int:
        self._crossed.add(source)
        return self._trail.leave_out(source, inner, batches)

    def see(self, inputs: Any, is_call: bool) -> None:
        if self.watching:
            self.lookahead.see(inputs, self._trail.batches, is_call)

    def drop(self) -> None:
        self._trail.keep(lambda call: False)

    def settle(self, before: Visit, position: Visit) -> Pass | None:
        """At a commit: the place of the first batch that is fetched and not used. None if `position` is the place.

        `before` is the iteration that fed the commit before.
        """
        trail, pace = self._trail, self.lookahead.pace
        with trail.lock:
            sources = {before.at, position.at, *(call.source for call in self._held), *self._crossed}
            self._crossed = set()
            trail.keep(lambda call: call.source in sources)
            held, total = len(self._held.intersection(trail.batches)), len(trail.batches)
            at_edge, may_hold = position is not before or position.at.over, position.in_use and position.with_gradients
            wrapped = pace.reads_ahead is not None or not loops.is_running(self._asker)
            step = StepFetches(held, total - held, at_edge, position.at.over, self.threaded, may_hold, wrapped)
            unused = self.lookahead.unused(step, trail.batches)
            place = trail.cut(unused, forget=pace.reads_ahead is not None)
            # A wrapper exhausts the loader before its own loop ends, and the code after that loop has yet to run.
            in_loop = unused or not position.at.over or (total and before.commits_inside)
            self._held, self.watching = set(trail.batches), pace.reads_ahead is not False
            if not self.watching:
                self.drop()
            return place if in_loop and self.watching else None
