"""Tells a script's training iteration from the peeks and evaluations that it makes before its first step."""

from __future__ import annotations

from dataclasses import dataclass
from types import CodeType

from .visit import Visit


@dataclass(frozen=True)
class Habits:
    """How the run's first start got from `protect` to its first step. A resume comes the same way."""

    looks: tuple[bool, ...] = ()  # for each iteration before the one that trained, whether it was exhausted
    looks_before_epoch: int | None = None  # how many came before it last read `loader.epoch`. None: it never did
    with_gradients: bool | None = None  # the grad mode in which the training iteration was made


class SetUp:
    """Follows a script up to its first commit. The first start learns the habits; a resume uses them."""

    def __init__(self) -> None:
        self.habits: Habits | None = None
        self.is_over = False  # an iteration has fed a commit
        self.reads = 0  # of `loader.epoch`
        self._readers: set[CodeType] = set()
        self._early: list[Visit] = []

    def restore(self, habits: Habits | None) -> None:
        self.habits = habits

    def note_read(self, reader: CodeType) -> None:
        self.reads += 1
        self._readers.add(reader)

    def has_other_readers(self, function: CodeType) -> bool:
        """Whether any other function than this one has read `loader.epoch`."""
        return bool(self._readers - {function})

    def note_iteration(self, visit: Visit) -> None:
        if not self.is_over:
            self._early.append(visit)

    def forget_iteration(self, visit: Visit) -> None:
        """It was no part of the set-up, though no commit has come before it."""
        self._early = [other for other in self._early if other is not visit]

    def end(self, training: Visit) -> None:
        if self.habits is None and training in self._early:
            looks = _in_mode_of(training, self._early[: self._early.index(training)])
            before_epoch = sum(look.reads < training.reads for look in looks) if training.reads else None
            self.habits = Habits(tuple(look.at.over for look in looks), before_epoch, training.with_gradients)
        self.is_over, self._early = True, []

    def recognise(self, visit: Visit) -> None:
        """Mark what a new iteration is for. After a resume, the first need not be the one that trains."""
        if (habits := self.habits) is None:
            return
        looks = _in_mode_of(visit, self._early)
        if habits.with_gradients not in (None, visit.with_gradients):
            visit.aside = True
        elif habits.looks_before_epoch is not None and not self.reads:
            visit.aside = visit.unnoticed = len(looks) < habits.looks_before_epoch
            visit.may_be_a_peek = not visit.aside
        elif len(looks) < len(habits.looks):
            number = len(looks)
            if habits.looks_before_epoch is not None:
                number = habits.looks_before_epoch + sum(look.reads == self.reads for look in looks)
            # The script may look only when it starts afresh, so a peek gets the batch that a step would need.
            expected = number < len(habits.looks)
            visit.aside = expected and habits.looks[number]
            visit.may_be_a_peek, visit.rolls_over = not visit.aside, expected and not visit.aside
            visit.is_set_up = expected and habits.looks_before_epoch is None


def _in_mode_of(visit: Visit, others: list[Visit]) -> list[Visit]:
    return [other for other in others if other.with_gradients == visit.with_gradients]
