"""`ResumableLoader`: a `DataLoader` that knows its place."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from torch.utils.data import DataLoader

from safelaunch import frameworks
from safelaunch.errors import UsageError
from safelaunch.messages import IRREPLACEABLE
from safelaunch.saved import Saved

from ..control.remarks import remark
from ..slots.base import Slot, StatefulSlot
from .gradient_watch import GradientWatch
from .habits import Habits
from .iterating import Iterating
from .lookahead import Pace
from .loops import passed_through
from .pass_kinds import passes_over
from .passes import in_lockstep, refuse_resize
from .position import LoaderEvents, Tracker
from .visit import Role

T = TypeVar("T")


class ResumableLoader(Generic[T]):
    """Stands in for `loader`, with the same length and attributes, and resumes in the middle of an epoch.

    With `seed_batches`, loader workers are seeded for each batch, so random augmentation resumes exactly too.
    """

    def __init__(self, loader: DataLoader[T], *, seed_batches: bool = False) -> None:
        inner, deliver = frameworks.unwrap_loader(loader)
        if not isinstance(inner, DataLoader):
            raise TypeError(f"ResumableLoader needs a torch DataLoader, not a {type(inner).__name__}")
        vars(self).update(_loader=loader, _tracker=Tracker(passes_over(inner, seed_batches), deliver))

    _loader: DataLoader[T]
    _tracker: Tracker

    @property
    def epoch(self) -> int:
        """The epoch in progress. It moves on when an iteration is exhausted, or left after a step."""
        return self._tracker.read_epoch(sys._getframe(1).f_code)

    @property
    def index(self) -> int:
        """The current batch's place in its epoch, from 0. Unlike `enumerate`, it does not start again on a resume."""
        return self._tracker.current().taken - 1

    def __iter__(self) -> Iterator[T]:
        return Iterating(self._tracker, sys._getframe(1)).batches()

    def __len__(self) -> int:
        return len(self._loader)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts at the first epoch, and is not protected."""
        return functools.partial(ResumableLoader, seed_batches=self._tracker.passes.seed_batches), (self._loader,)

    def __getattr__(self, name: str) -> Any:
        if name in ("_loader", "_tracker"):  # while it is being unpickled or copied
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader, name, value)


def replace_inner(wrapper: ResumableLoader[T], loader: DataLoader[T]) -> ResumableLoader[T]:
    """Make `wrapper` stand in for what a framework has made of its loader. Raises UsageError if it is protected."""
    if loader is not wrapper._loader:
        if wrapper._tracker.protected:
            raise UsageError("a ResumableLoader cannot be prepared after protect() has got it; call prepare() first")
        ResumableLoader.__init__(wrapper, loader, seed_batches=wrapper._tracker.passes.seed_batches)
    return wrapper


class Owed(NamedTuple):
    """What was left of a skip at a commit."""

    batches: int = 0
    ended_last: bool = False  # this loader's epoch had just ended, so the next loader goes on with its count


class LoaderSlot(Slot):
    kind = "loader"

    def __init__(self, name: str, loader: ResumableLoader[Any]) -> None:
        super().__init__(name)
        self.tracker = loader._tracker
        self.tracker.protect()
        self.owed = Owed()  # by the restored commit

    def report_to(self, events: LoaderEvents) -> None:
        self.tracker.report_to(events)

    def follow_gradients(self, gradients: GradientWatch) -> None:
        self.tracker.follow(gradients)

    @property
    def wants_inputs(self) -> bool:
        return self.tracker.read_ahead.watching

    def see(self, inputs: Any, is_call: bool = True) -> None:
        """The script has used the batches that these tensors come from."""
        self.tracker.see(inputs, is_call)

    @property
    def counts_epochs(self) -> bool:
        return self.tracker.set_up.reads > 0

    def guess(self) -> str | None:
        """What the restored position rests on that only a witness can confirm."""
        if self.tracker.read_ahead.lookahead.pace.guessed:
            return f"the script may read from `{self.name}` ahead of its commits, and no step was there to compare with"
        return None

    def was_dropped_by(self, error: BaseException) -> bool:
        """Whether it was this error, raised in a wrapper, that ended the loop, and no `break`."""
        return passed_through(error, self.tracker.break_site)

    def break_off(self, fetched: bool = False) -> None:
        self.tracker.break_off(fetched)

    def commit(self) -> None:
        before = self.tracker.place.outline()
        self.tracker.commit()
        if (
            (place := self.tracker.place).over
            and place.taken > 1
            and place.outline() != before
            and not self.tracker.in_loop
        ):
            remark(
                f"the script commits after its loop over `{self.name}`; a resume from such a commit starts the next "
                "epoch, so any change of state must come before it"
            )

    def caveat(self) -> str | None:
        if self.tracker.read_ahead.lookahead.in_doubt:
            return f"the script reads from `{self.name}` ahead of its commits, and it is not certain how far"
        if self.tracker.beside > 1:
            return f"two iterations over `{self.name}` feed the same steps, and only one of them can be resumed"
        return self.tracker.passes.caveat(self.name)

    def tie(self) -> int:
        return self.tracker.passes.tie()

    def capture(self) -> Any:
        tracker = self.tracker
        habits = None if tracker.set_up.habits is None else vars(tracker.set_up.habits)
        pace = vars(tracker.read_ahead.lookahead.pace)
        learnt: dict[str, Any] = {"habits": habits, "pace": pace, "in loop": tracker.in_loop, "role": int(tracker.role)}
        if tracker.skip is not None:
            learnt["owed"] = tracker.skip.owed(tracker)
        return tracker.passes.capture(tracker.place), learnt

    def capture_own(self) -> Any:
        return self.tracker.passes.capture_own(self.tracker.place)

    def drawn_from(self) -> Any:
        return self.tracker.passes.drawn_from(self.tracker.place)

    def comparable(self) -> Any:
        return self.tracker.position.at.outline()

    def restore(self, saved: Saved) -> None:
        shared, learnt = saved.shared[self.name]
        if not isinstance(learnt, dict):  # the first release listed the script's peeks
            learnt = {"habits": {"looks": (False,) * len(learnt or ())}, "pace": {"reads_ahead": False}}
        at = self.tracker.passes.restore(self.name, shared, self._own(saved), saved.resized)
        habits = learnt["habits"] and Habits(**learnt["habits"])
        # Older checkpoints name no role. A commit in the middle of a pass with gradients shows it too.
        trains = at.taken and not at.over and getattr(habits, "with_gradients", None) is not False
        role = Role(learnt.get("role", Role.TRAINS if trains else Role.UNKNOWN))
        self.tracker.restore(at, habits, Pace(**learnt["pace"]), learnt.get("in loop", False), role)
        self.owed = Owed(*learnt.get("owed", ()))

    def reapply(self, saved: Saved) -> None:
        self.tracker.passes.reapply(self._own(saved))

    def _own(self, saved: Saved) -> Any:
        return in_lockstep(saved.own.get(self.name), saved.borrowed.get(self.name))


class BareLoaderSlot(StatefulSlot):
    """A `StatefulDataLoader` that is protected as it is. Each rank's state describes its own share of the data."""

    def tie(self) -> int:
        return IRREPLACEABLE

    def restore(self, saved: Saved) -> None:
        refuse_resize(self.name, saved.resized)
        super().restore(saved)
