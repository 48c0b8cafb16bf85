"""A loader's position: the place in the data that the commits have used.

A script iterates its loader to train, to evaluate and to peek. Only an iteration that feeds a commit counts.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from types import CodeType, FrameType
from typing import Any, Protocol

import torch

from ..control.remarks import not_exact
from . import loops
from .gradient_watch import GradientWatch
from .habits import Habits, SetUp
from .lookahead import Pace
from .passes import Pass, Passes
from .read_ahead import ReadAhead
from .visit import Role, Visit


class LoaderEvents(Protocol):
    """What a guard whose commits are kept wants to hear of its loader."""

    def epoch_resumed(self) -> None:
        """The resumed epoch's loop begins."""

    def epoch_left(self, fetched: bool) -> None:
        """The script has broken out of the position's iteration, maybe after it had `fetched` one more batch."""

    def step_fetches(self) -> None:
        """The position's iteration is asked for a step's first batch."""


class Skipping(Protocol):
    """What passes over batches wants to hear of a loader. `skipping.LoaderSkip` describes each call."""

    def owed(self, tracker: Tracker) -> tuple[int, bool]: ...

    def opened(self, tracker: Tracker, visit: Visit, inner: Iterator[Any], caller: FrameType | None) -> None: ...

    def before_fetch(self, tracker: Tracker, visit: Visit, inner: Iterator[Any]) -> None: ...

    def exhausted(self, tracker: Tracker, visit: Visit) -> None: ...

    def dropped(self, tracker: Tracker, visit: Visit) -> bool: ...

    def goes_round(self, tracker: Tracker) -> None: ...


class Tracker:
    """Follows a script's iterations over one loader, and knows which of them the commits use."""

    def __init__(self, passes: Passes, deliver: Callable[[Any], Any]) -> None:
        self.passes, self._deliver = passes, deliver
        self.set_up, self.read_ahead = SetUp(), ReadAhead(passes)
        self.protected = False
        self.restores = 0
        self.role = Role.UNKNOWN
        self.skip: Skipping | None = None  # while batches are to be passed over
        self.position = Visit(Pass(0))  # the iteration that fed the last commit
        self.place = self.position.at  # what that commit saved
        self.break_site: loops.Site | None = None  # where the script last dropped the position's iterator
        self.in_loop = False  # the last step came after its iteration's end, and before the code that follows the loop
        self.beside = 0  # commits in a row that two iterations fed
        self._events: LoaderEvents | None = None  # None while no agent keeps the commits
        self._gradients = GradientWatch()
        self._left_after: int | None = None  # the script had left the restored epoch, after this many more calls
        self._taken_at_commit, self._steps_after_end = 0, False
        self._used = 0  # by the commits
        self._called = False  # whether a protected module has been called since the last commit
        self._fetched = False  # whether the position's iteration has been asked for a batch since then
        self._fed = self.position  # as it was at the last commit
        self._resuming = False  # from a restore until the next commit or the epoch's end
        self._replay: Visit | None = None
        self._touched: list[Visit] = []  # the iterations that have yielded since the last commit, the latest last

    def follow(self, gradients: GradientWatch) -> None:
        self._gradients = gradients

    def report_to(self, events: LoaderEvents) -> None:
        self._events = events

    def take_on(self, skip: Skipping | None) -> None:
        self.skip = skip

    def protect(self) -> None:
        if not self.protected:  # a pass before `protect`, as for the data's mean, was no epoch
            self.protected, self.position = True, Visit(Pass(0))
            self.place = self.position.at
        elif self._resuming and not self.position.at.over and not (self._replay and self._replay.in_use):
            # The last phase had ended, so the script has not entered its loop again. The loader must still get there.
            self.passes.open(self.place.again(), replay=True)
            self._leave(by_break=False)
        self.set_up, self._fed, self.role = SetUp(), self.position, Role.UNKNOWN
        self.read_ahead.start_afresh()

    def restore(self, at: Pass, habits: Habits | None, pace: Pace, in_loop: bool, role: Role) -> None:
        at.offset, self._used, self.role = at.taken, 0, role
        self.set_up.restore(habits)
        self.read_ahead.restore(pace)
        self.position, self.place = Visit(at, counts=True), at
        self.position.commits_inside, self.in_loop = not at.over or in_loop, in_loop
        self._resuming, self._replay, self._touched, self._left_after = True, None, [], None
        self._fed, self.restores = self.position, self.restores + 1

    def break_off(self, fetched: bool) -> None:
        """The script had left the restored epoch, maybe with one more batch `fetched`: it resumes as exhausted."""
        if not self.place.over:
            self._left_after = len(self.place.ahead) + 1 if fetched else 0

    def current(self) -> Pass:
        """The latest iteration to have yielded that the script still holds, or else the position."""
        return next((v for v in reversed(self._touched) if v.iterator() is not None), self.position).at

    def read_epoch(self, reader: CodeType) -> int:
        self.set_up.note_read(reader)
        return (at := self.current()).epoch + (at.over and not (self._resuming and self.in_loop))

    # Iterations.

    def open(self, caller: FrameType | None, next_epoch: bool) -> tuple[Visit, Iterator[Any]]:
        """Begin an iteration. `caller` is None if the iterator is made as a batch is asked for."""
        position, epoch = self.position, self.position.at.epoch
        begun = position.at.taken > 0 or position.at.deal is not None
        used = position.at.used if position.at.over or self._called else self._used  # as in `_leave`
        at = Pass(epoch + (position.at.over or begun), offset=-used, passed=position.at.passed)
        opener = getattr(loops.consumer(caller), "f_code", None)
        visit = Visit(at, torch.is_grad_enabled(), self._gradients.latest(), self.set_up.reads, opener=opener)
        if self._resuming and not next_epoch:
            self.set_up.recognise(visit)
        replaying = self._replay is not None and self._replay.in_use and not self._replay.may_be_a_peek
        replay = (
            self._resuming
            and begun
            and not ((position.at.over and not self.in_loop) or visit.aside or replaying or next_epoch)
        )
        if replay:
            self._resume(visit, caller)
        elif begun and not self._resuming and not position.at.over and position.iterator() is None:
            self._leave()
        if not next_epoch and self.protected:
            self.set_up.note_iteration(visit)
        beside = position.in_use or replaying or (visit.unnoticed and not position.at.over)
        if self._events is not None and not beside and not visit.aside:
            self.read_ahead.begin_iteration()
        self.passes.set_epoch(visit.at, replay=replay)
        if replay:
            self.read_ahead.resume(visit.at)
            inner = iter(()) if self.in_loop else self.passes.open(visit.at, replay=True)
        else:
            inner = self._call(visit, lambda: self.passes.open(visit.at, replay=False, beside=beside))
        if self.skip is not None:
            self.skip.opened(self, visit, inner, caller)
        return visit, inner

    def open_again(self, outdated: Visit) -> tuple[Visit, Iterator[Any]]:
        """Replace an iteration that was begun before a restore."""
        outdated.at.over = True
        return self.open(None, next_epoch=False)

    def roll_over(self, exhausted: Visit) -> tuple[Visit, Iterator[Any]]:
        """Go on with the next epoch, for one that had no batch left after a resume or a skip."""
        if self.skip is not None and exhausted.emptied:
            self.skip.goes_round(self)
        visit, inner = self.open(None, next_epoch=True)
        visit.is_set_up, visit.is_peek = exhausted.is_set_up, exhausted.is_peek
        return visit, inner

    def _resume(self, visit: Visit, caller: FrameType | None) -> None:
        visit.at, visit.counts, self._replay = self.place.again(), True, visit
        # A generator that cycles may count the epochs for itself.
        if caller is not None and not loops.is_on_demand(caller, self.set_up.has_other_readers(caller.f_code)):
            if self._events is not None:
                self._events.epoch_resumed()
        elif isinstance(sys.exc_info()[1], StopIteration):  # a second one would not be caught
            visit.rolls_over = True

    def _call(self, visit: Visit, action: Callable[[], Any], gives_batch: bool = False) -> Any:
        if visit.aside or self._events is None:
            with self.passes.unnoticed() if visit.unnoticed else nullcontext():
                return action()
        return self.read_ahead.run(visit.at, action, gives_batch)

    def fetch(self, visit: Visit, inner: Iterator[Any], rolls_over: bool) -> Any:
        if visit.at.over:
            raise StopIteration
        if threading.current_thread() is not threading.main_thread():
            self.read_ahead.note_thread()
        elif visit is self.position and not self._fetched:
            self._fetched = True
            if self._events is not None:
                self._events.step_fetches()
        used, visit.raised, visit.fetched_with_gradients = visit.at.used, False, torch.is_grad_enabled()
        try:
            if self._left_after is not None and visit is self._replay and self._resuming:
                for _ in range(self._left_after):  # loading a batch may draw random numbers
                    self._call(visit, inner.__next__)
                raise StopIteration
            if self.skip is not None:
                self.skip.before_fetch(self, visit, inner)
            return self._deliver(self._call(visit, inner.__next__, gives_batch=True))
        except StopIteration:
            visit.at.over = True
            if not rolls_over or visit.emptied:
                self._exhausted(visit)
            raise
        except BaseException:
            visit.raised = True
            raise
        finally:
            if visit.at.used != used and not visit.at.over and visit not in self._touched[-1:]:
                self._touched = [*(v for v in self._touched[-8:] if v is not visit), visit]

    def _exhausted(self, visit: Visit) -> None:
        """Count the iteration as an epoch, unless it fed no commit, as one that evaluates on the training data."""
        position, visit.trained = self.position, visit.gradients != self._gradients.latest()
        if visit.aside:
            self._end_look(visit)
        if self.skip is not None and visit.passes_over:
            self.skip.exhausted(self, visit)
        # A script that commits only between epochs may gather gradients over several.
        gathers = position.at.taken and not position.commits_inside and visit.trained
        if not visit.aside and (visit.counts or gathers or not self.protected):
            self._end_epoch(visit)
            if visit is self._replay and visit.at.used == self._used:  # it stands for the one that fed the last commit
                self._fed = visit

    def _end_epoch(self, visit: Visit) -> None:
        visit.counts, visit.commits_inside = True, visit.commits_inside or self.position.commits_inside
        visit.at.over, self.position, self._resuming, self._touched = True, visit, False, []

    def end_skipped_epoch(self, visit: Visit) -> None:
        """Count an iteration that a skip has cut short, as if it had fed a commit."""
        self.set_up.end(visit)  # or a resume would expect the epochs without a step as part of the set-up
        self._end_epoch(visit)
        self._fed = visit

    def _end_look(self, visit: Visit) -> None:
        """Undo what a set-up iteration drew, now: the training iteration may be made inside a step, too late for it."""
        if visit.is_set_up and self._resuming and self._events is not None:
            self._events.epoch_resumed()

    def dropped(self, visit: Visit, frame: FrameType | None) -> None:
        """The script has let go of an unfinished iteration. That ends the epoch, if the iteration was the epoch's.

        A resumed one that has fed no step counts too: its loop may have reached its limit before the failure.
        """
        self._end_look(visit)
        resumed = self._resuming and visit is self._replay and not visit.may_be_a_peek
        if self.skip is not None and self.skip.dropped(self, visit):
            self.read_ahead.drop()  # and no break is noted: a resume passes over again, and leaves by itself
        elif visit is self.position or resumed:
            frame = loops.consumer(frame) if self._events is not None and not visit.raised else None
            self.position, self.break_site = visit, frame and (frame.f_code, frame.f_lasti)
            # In another frame it goes with a function's variables, perhaps as a handler lets go of an exception.
            self._leave(by_break=frame is not None and frame.f_code is visit.opener and not loops.is_unwinding(frame))

    def _leave(self, by_break: bool = True) -> None:
        fetched = self.position in self._touched
        self.position.at.over, self._resuming, self._touched = True, False, []
        if not self._called:  # no step uses what was fetched last, as by a zip whose other loader had ended
            self.position.at.offset = self.position.at.taken - self._used
        self.read_ahead.drop()  # what a wrapper had read ahead is dropped with it
        if by_break and self._events is not None:
            self._events.epoch_left(fetched)

    # Commits.

    def see(self, inputs: Any, is_call: bool = True) -> None:
        if self.read_ahead.threaded:
            self._gradients.latest()  # for the fetching thread, which cannot read them itself
        if is_call and not self._called:
            self._called = True
            self._steps_after_end = self.position.at.over and self.position.at.taken != self._taken_at_commit
        self.read_ahead.see(inputs, is_call)

    def commit(self) -> None:
        before = self._fed
        if self.read_ahead.threaded:
            self._gradients.read()
        if (feeder := self._feeder()) is not None:
            self._adopt(feeder)
        # A wrapper may hold all that a skip has left of the epoch. Its loop runs on, though no commit has shown that.
        held_back = self.position.left_out > 0 and self.position.at.used > self._used and not self.position.trained
        before.commits_inside |= held_back
        self._touched, self._fetched = [], False
        self._fed, self.place = self.position, self.position.at
        if self.read_ahead.watching and (place := self.read_ahead.settle(before, self.position)) is not None:
            self.place, self.position.commits_inside = place, True
        after_end = held_back or (self._steps_after_end and before.commits_inside and feeder is None)
        self.in_loop = after_end and self.place.over
        self._called, self._steps_after_end, self._taken_at_commit = False, False, self.position.at.taken
        if self.role != Role.TRAINS and self.place.used != self._used:
            self.role = max(self.role, self.position.role)
        self._used = self.place.used

    def _feeder(self) -> Visit | None:
        """The iteration that this step took its batches from. None leaves the position as it is."""
        if in_use := [visit for visit in self._touched if visit.in_use]:
            training = [visit for visit in in_use if visit.with_gradients == self.position.with_gradients] or in_use
            self.beside = self.beside + 1 if len(training) > 1 else 0
            return next((visit for visit in training if visit.counts), training[-1])
        gradients = self._gradients.read()
        trained = [visit for visit in self._touched if visit.trained]
        if not trained and self.position is self._fed:  # the script may take all its batches first
            trained = [visit for visit in self._touched if visit.gradients != gradients]
        if self.position in self._touched or self.position.in_use:
            return None
        # If no backward pass followed, a script that commits inside its epochs has only looked at the data.
        looked = (self.position.commits_inside and self.set_up.is_over) or self.position is not self._fed
        found = trained or ([] if looked else self._touched)
        return found[-1] if found else None

    def _adopt(self, visit: Visit) -> None:
        if visit.aside:
            not_exact("the first step after the resume used an iteration over the loader that began the epoch anew")
        self.set_up.end(visit)
        visit.counts, visit.commits_inside = True, visit.in_use
        visit.aside = visit.unnoticed = False
        visit.at.over = visit.at.over or visit.iterator() is None
        self.position, self._resuming = visit, False
