"""The guard that a framework's integration builds when its training begins, in place of a script's `protect`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from safelaunch.saved import Saved

from ..control.protection import Protection
from ..guard import AgentGuard
from ..resume.lineage import ProtectCall
from ..slots.base import Slot
from ..slots.slot_making import make_slots
from ..state.devices import Devices


class FrameworkGuard(AgentGuard):
    """Protects `objects` as `protect` would, and the state that the framework adds as slots of its own.

    It restores them if `call` has a checkpoint. `step` is the framework's count at the start. `farewell` runs on
    another thread of a surviving rank that is about to be killed, and gets the rescued checkpoint if there is one.
    `has_stepped` says whether the framework has finished a step that it has yet to commit.
    """

    by_hand = False

    def __init__(
        self,
        agent: Protection,
        call: ProtectCall,
        objects: Mapping[str, object],
        added: Sequence[Slot] = (),
        step: int = 0,
        farewell: Callable[[Path | None], None] = lambda checkpoint: None,
        has_stepped: Callable[[], bool] = lambda: False,
    ) -> None:
        self._farewell, self._batches_used = farewell, 0
        self._has_stepped, self._owed_saves = has_stepped, list[bool]()
        super().__init__([*make_slots(objects), *added], agent, call, Devices(), step)

    @property
    def batches_used(self) -> int | None:
        return self._batches_used

    def commit_as(self, step: int, goes_on: bool, batches_used: int = 0) -> None:
        """Commit under the framework's own count. A step may be committed again after later work, such as validation.

        `goes_on` is False if the training has ended. `batches_used` counts from the making of this guard.
        """
        self._batches_used = batches_used
        self._commit(step, goes_on)
        if owed := self._owed_saves:
            self._owed_saves = []
            super()._save(any(owed))

    def _save(self, keep: bool) -> None:
        """A script's hooks run before the framework commits what they see, so then it is that commit which is saved."""
        self.settle()
        if self._agent.gate.updating or self._has_stepped() or (self._described is not None and self.why_dirty()):
            self._owed_saves.append(keep)
        else:
            super()._save(keep)

    def add_appendix(self, appendix: bytearray) -> None:
        """State that only grows, such as a history. It is part of each commit, which copies only what is new in it."""
        self._agent.journal.follow(appendix)

    def detach(self) -> None:
        self._agent.journal.follow(bytearray())
        super().detach()

    def farewell(self, checkpoint: Path | None) -> None:
        self._farewell(checkpoint)

    def see(self, inputs: object) -> None:
        """Give the witness a batch that the framework begins to work on."""
        self._observer.see(inputs)

    def complete_settings(self, facts: Mapping[str, str]) -> None:
        """Add the settings that only the loaders show, and say which differ. Call it before the first step."""
        self._settings.add_facts(facts)
        self.tell_of_settings()

    def restore_again(self, saved: Saved) -> None:
        """Undo what the framework's hooks have done since the restore, to large state too."""
        self._saved = None
        self._settings.amend(saved)
        if self._state.changed() is not None:
            self._state.restore(saved)
        self._state.reapply(saved)

    def restore_generators(self, saved: Saved) -> None:
        self._state.restore_generators(saved)

    @contextmanager
    def moving(self, places: Mapping[int, torch.Tensor] | None) -> Iterator[None]:
        """Around a swap that leaves the committed values of the tensors with these ids in others. None: back home."""
        self._devices.drain()
        entered = self._agent.gate.enter()
        self._agent.copier.fence()
        yield
        self._devices.drain()
        self._state.large.redirect(places)
        if entered:
            self._agent.gate.leave(self._serial)
            self._agent.update_census()
