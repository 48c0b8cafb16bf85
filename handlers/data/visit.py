"""What the tracker knows of one iteration over a loader."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from types import CodeType

from .passes import Pass


class Role(IntEnum):
    """What the commits have shown of a loader. Of several loaders, those with the highest role feed the training."""

    UNKNOWN = 0  # no step has taken a batch from it
    LOOKED_AT = 1  # only in passes that lay between two steps, as for a validation
    WITHOUT_GRADIENTS = 2  # steps take batches from it, but only under `no_grad`
    TRAINS = 3


@dataclass(eq=False)
class Visit:
    """One iteration that this process has begun."""

    at: Pass
    with_gradients: bool = True
    gradients: object = None  # as they were when it began
    reads: int = 0  # of `loader.epoch`, between `protect` and its beginning
    aside: bool = False  # after a resume: known not to be the training iteration
    unnoticed: bool = False  # the undisturbed run did not make it at this point
    may_be_a_peek: bool = False
    rolls_over: bool = False  # if the resumed epoch has no batch left, it goes on with the next
    is_set_up: bool = False  # the first start made it too, before its first step
    opener: CodeType | None = None  # the function whose loop it serves
    fetched_with_gradients: bool = True  # its last batch
    raised: bool = False  # at its last batch
    trained: bool = False  # a backward pass ran before it was exhausted
    counts: bool = False  # as an epoch
    commits_inside: bool = False
    iterator: Callable[[], object] = lambda: None  # a weak reference to what the script holds

    # The rest is filled in only while batches are to be passed over.
    is_peek: bool = False  # the script says `next(iter(loader))`
    is_direct: bool = False  # no wrapper stands between it and its loop
    in_handler: bool = False  # it was made in a handler of StopIteration, where a second one would not be caught
    zipped_at: tuple[int, int] | None = None  # the call of `zip` that may have made it
    passes_over: bool | None = None  # None until it is asked for a batch
    left_out: int = 0
    used_at_first: int = 0

    @property
    def gave(self) -> bool:
        return self.at.used != self.used_at_first

    @property
    def emptied(self) -> bool:
        """Once it has ended: whether all of its batches were passed over."""
        return self.left_out > 0 and not self.gave

    def hand_over(self, iterator: Callable[[], object]) -> None:
        self.iterator = iterator

    def use_roll_over(self) -> bool:
        """Whether this fetch may go on into the next epoch. Only an iteration's first may."""
        rolls_over, self.rolls_over = self.rolls_over, False
        return rolls_over

    @property
    def in_use(self) -> bool:
        return not self.at.over and self.iterator() is not None

    @property
    def role(self) -> Role:
        """That of its loader, if a commit has used this iteration."""
        if not (self.commits_inside or self.trained):
            return Role.LOOKED_AT
        return Role.TRAINS if self.fetched_with_gradients else Role.WITHOUT_GRADIENTS
