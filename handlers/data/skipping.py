"""Passes over the next batches of the loaders that feed the training, as `--skip-batches` and `Rewind` ask.

The batches go as an iteration is first asked for one, so the script's loops run as if it had said `continue` to each.
How many have gone is part of each place, so an iteration that feeds no commit does not use the skip up.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from safelaunch.errors import UsageError

from ..control.remarks import not_exact, remark
from . import loops
from .feeders import Feeders
from .loader import LoaderSlot
from .passes import Iteration, Pass
from .position import Tracker
from .visit import Role, Visit


@dataclass
class Stretch:
    """The batches that have been passed over, from the first's epoch and index to the last's."""

    batches: int = 0
    first: tuple[int, int] = (0, 0)
    last: tuple[int, int] = (0, 0)

    def add(self, epoch: int, index: int, batches: int) -> None:
        if batches:
            self.first = self.first if self.batches else (epoch, index)
            self.batches, self.last = self.batches + batches, (epoch, index + batches - 1)

    def describe(self, source: str) -> str:
        first, last = (f"epoch {epoch}, index {index}" for epoch, index in (self.first, self.last))
        if self.batches == 1:
            return f"passed over 1 batch of {source}, at {first}"
        return f"passed over {self.batches} batches of {source}, from {first} to {last}"


def warn_of_rest(owed: int) -> None:
    remark(f"the training ended before any step followed the skip, with {owed} of its batches still to pass over")


@dataclass
class _Debt:
    """One loader's part in a skip."""

    name: str
    until: int  # the `Pass.passed` at which it is paid
    stretch: Stretch
    latest: tuple[Visit, Callable[[], Iterator[Any] | None]] | None = None  # the iteration that was begun last

    def at(self, place: Pass) -> int:
        return max(0, self.until - place.passed)


class LoaderSkip:
    """It lasts until a commit has used a batch that follows it."""

    def __init__(
        self,
        loaders: Sequence[LoaderSlot],
        batches: int,
        feeders: Feeders,
        modules: Sequence[torch.nn.Module],
        tell: Callable[[str], None],
    ) -> None:
        """`batches` come on top of those that the restored loaders still owe."""
        self._feeders, self._modules, self._tell = feeders, modules, tell
        self._debts = {
            slot.tracker: _Debt(slot.name, slot.tracker.place.passed + slot.owed.batches + batches, Stretch())
            for slot in loaders
        }
        # The loader whose epoch has just ended. If the script turns to another, that one goes on with the skip.
        self._ended = next((slot.tracker for slot in loaders if slot.owed.ended_last), None)
        self._looks: list[Visit] = []  # iterations that lost batches, and then seemed not to train
        self._told = False
        if all(map(_only_evaluates, self._debts)):
            raise refusal(batches, "its protected loaders have only been used to evaluate")
        for tracker in self._debts:
            tracker.take_on(self)

    def owed(self, tracker: Tracker) -> tuple[int, bool]:
        return self._debts[tracker].at(tracker.place), tracker is self._ended

    def opened(self, tracker: Tracker, visit: Visit, inner: Iterator[Any], caller: FrameType | None) -> None:
        visit.is_peek = caller is not None and loops.is_peek(caller)
        visit.zipped_at = loops.zip_site(caller)
        visit.is_direct = caller is not None and loops.asker(caller) is visit.opener
        visit.in_handler = isinstance(sys.exc_info()[1], StopIteration)
        self._debts[tracker].latest = visit, weakref.ref(inner) if isinstance(inner, Iteration) else lambda: None

    def before_fetch(self, tracker: Tracker, visit: Visit, inner: Iterator[Any]) -> None:
        """Raises StopIteration if the epoch ends first."""
        if visit.passes_over is not None:
            return
        visit.passes_over = self._trains(tracker, visit)
        if not visit.passes_over:
            if self._ended is not None:  # as a validation after an epoch without a step
                tracker.set_up.forget_iteration(visit)
                if tracker is not self._ended:
                    tracker.read_ahead.drop()  # its last pass had the same batches, and would be taken for this
            return
        members = [(tracker, visit, inner), *(found for found in self._zipped(visit) if self._trains(*found[:2]))]
        owed = self._debts[tracker].at(visit.at)
        if self._ended is not None and self._ended is not tracker:
            owed = self._debts[self._ended].at(self._ended.position.at)
        self._ended, gone = None, owed
        starts = [(each.at.taken, each.at.passed) for _, each, _ in members]
        for owner, each, batches in members:
            each.passes_over, each.used_at_first = True, each.at.used
            gone = owner.read_ahead.leave_out(each.at, batches, gone)
        for (owner, each, _), (index, passed) in zip(members, starts, strict=True):
            each.at.passed, each.left_out = passed + gone, gone  # the shortest of a zip says how many have gone
            debt = self._debts[owner]
            debt.until = passed + owed
            debt.stretch.add(each.at.epoch, index, gone)
        if gone < owed:
            raise StopIteration
        self._announce()

    def _zipped(self, visit: Visit) -> Iterator[tuple[Tracker, Visit, Iterator[Any]]]:
        """The other iterations that one call of `zip` has made."""
        for tracker, debt in self._debts.items():
            if visit.zipped_at is not None and debt.latest is not None:
                other, inner = debt.latest
                if other is not visit and other.zipped_at == visit.zipped_at and other.in_use:
                    yield tracker, other, inner() or iter(())

    def _trains(self, tracker: Tracker, visit: Visit) -> bool:
        """Whether this iteration feeds the training, by what earlier commits have shown or else by the modes."""
        habits, role = tracker.set_up.habits, self._feeders.role
        if visit.aside or visit.is_peek or tracker.role != role or _only_evaluates(tracker):
            return False
        if habits is not None and habits.with_gradients not in (None, visit.with_gradients):
            return False
        if not torch.is_grad_enabled():
            return role == Role.WITHOUT_GRADIENTS
        in_doubt = role == Role.UNKNOWN and len(self._debts) > 1 and bool(self._modules)
        return not in_doubt or any(module.training for module in self._modules)

    def exhausted(self, tracker: Tracker, visit: Visit) -> None:
        """An iteration that passes over has ended. That is an epoch, though it has fed no commit."""
        if visit.is_direct and visit.gave and not (visit.trained or visit.counts):
            self._looks += [visit] if visit.left_out else []
            return
        if visit.may_be_a_peek and visit.emptied:
            not_exact(
                f"the skip emptied an iteration over `{self._debts[tracker].name}` that may be a peek", proven=False
            )
        self._ended = tracker
        for owner, each in [(tracker, visit), *(found[:2] for found in self._zipped(visit) if found[1].passes_over)]:
            owner.end_skipped_epoch(each)

    def dropped(self, tracker: Tracker, visit: Visit) -> bool:
        """The script has let go of an unfinished iteration. True if that ends an epoch, as at a limit of batches."""
        if self._ended not in (None, tracker) and visit.passes_over is not False and self._trains(tracker, visit):
            not_exact(
                f"`{self._debts[tracker].name}` was left as the skip ended another loader's epoch, so the two may have "
                "passed over different numbers of batches; give both to one call of zip, with no wrapper in between",
                proven=False,
            )
        is_no_peek = not visit.may_be_a_peek and (tracker.set_up.habits is not None or visit.reads > 0)
        if ends := visit.left_out > 0 and is_no_peek:
            tracker.end_skipped_epoch(visit)
        return ends

    def goes_round(self, tracker: Tracker) -> None:
        """A whole epoch has gone inside one `next`, which the script does not learn of."""
        if tracker.passes.move_scripts_epoch_on() and not tracker.set_up.reads:
            not_exact(
                f"the skip passed over a whole epoch of `{self._debts[tracker].name}` that the script has not counted; "
                "give set_epoch the value of loader.epoch, or later epochs will be shuffled differently",
                proven=False,
            )

    def commit(self, fed: Sequence[Tracker]) -> bool:
        """These loaders have fed a commit. True if the skip is over."""
        missed = [self._debts[tracker].name for tracker in fed if self._debts[tracker].at(tracker.place)]
        if not fed or (missed and self._feeders.role == Role.LOOKED_AT):
            return False
        for name in missed:
            not_exact(
                f"a step has used batches of `{name}` that were to be passed over: its iteration looked like a peek or "
                "an evaluation"
            )
        if not all(look.counts for look in self._looks):
            not_exact(
                "a pass over the loader that did not train has lost the skipped batches too; make it under no_grad",
                proven=False,
            )
        for tracker in self._debts:
            tracker.take_on(None)
        return True

    def close(self) -> None:
        """The training has ended first."""
        self._announce()
        warn_of_rest(min(debt.at(tracker.position.at) for tracker, debt in self._debts.items()))
        for tracker in self._debts:
            tracker.take_on(None)

    def _announce(self) -> None:
        parts = [debt.stretch.describe(f"`{debt.name}`") for debt in self._debts.values() if debt.stretch.batches]
        if parts and not self._told:
            self._told = True
            self._tell("; ".join(parts))


def _only_evaluates(tracker: Tracker) -> bool:
    habits = tracker.set_up.habits
    return tracker.role == Role.LOOKED_AT and habits is not None and habits.with_gradients is False


def refusal(batches: int, why: str) -> UsageError:
    return UsageError(
        f"cannot pass over {batches} batches, since {why}. Wrap the training loader in ResumableLoader and pass it to "
        "protect(), or go back without skipping batches."
    )
