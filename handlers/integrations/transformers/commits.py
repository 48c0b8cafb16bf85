"""The guard of one run of `Trainer`'s loop: what it protects, and its commits."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safelaunch.messages import RUN_DIR_VARIABLE
from safelaunch.saved import Saved

from ...control import run_files
from ...control.protection import Protection
from ...resume.lineage import ProtectCall
from ...slots.base import Slot
from ..framework_guard import FrameworkGuard
from . import arguments, model_files, subclass_state, trackers_adapter
from .callback_state import CallbackState
from .growing_lists import GrowingLists
from .progress import TrainerProgress
from .train_data import TrainerData


class TrainerCommits:
    """Before `begin`, after `end`, and once the script has made a guard of its own, its methods do nothing."""

    def __init__(self, trainer: Any, agent: Protection, call: ProtectCall, progress: TrainerProgress) -> None:
        self.has_any = call.checkpoint is not None
        self._trainer, self._agent, self._call, self._progress = trainer, agent, call, progress
        self._made: FrameworkGuard | None = None

    @property
    def _guard(self) -> FrameworkGuard | None:
        return self._made if self._agent.holder is self._made else None

    @property
    def is_active(self) -> bool:
        return self._guard is not None

    def begin(self, data: TrainerData, callbacks: CallbackState, lists: GrowingLists) -> None:
        """Protects the state, and restores it if the call has a checkpoint."""
        trainer, self._data = self._trainer, data
        objects = {
            "model": trainer.model_wrapped,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            **subclass_state.objects(trainer),
            **callbacks.objects(),
        }
        added: list[Slot] = [self._progress, data, callbacks, subclass_state.SubclassState(trainer)]
        call = arguments.completed(self._call, trainer, data.loader)
        self._made = FrameworkGuard(self._agent, call, objects, added, trainer.state.global_step, _farewell)
        self._made.add_appendix(lists.data)
        self._made.tell_of_settings()
        if os.environ.get(RUN_DIR_VARIABLE):  # absent if it could not be made
            model_files.keep(trainer, run_files.run_directory(), self._call.number)

    def restore_again(self, saved: Saved) -> None:
        if self._made is not None:
            self._made.restore_again(saved)

    def commit(self) -> None:
        if (guard := self._guard) is not None:
            guard.commit_as(self._trainer.state.global_step, "end" not in self._progress.place.ending, self._data.used)
            self.has_any = True

    def see(self, batches: list[Any]) -> None:
        if batches and (guard := self._guard) is not None:
            guard.see(batches)

    def tell_of_skip(self, text: str) -> None:
        if self._made is not None:
            self._made.tell_of_skip(text)

    @contextlib.contextmanager
    def replacing_weights(self) -> Iterator[None]:
        if (guard := self._guard) is not None and self.has_any:
            guard.save()  # if the loading fails on every rank, no rank has the last step's weights
        with contextlib.nullcontext() if guard is None else guard.updating():
            yield

    def end(self) -> None:
        if self.is_active:
            self._agent.finish()


def _farewell(checkpoint: Path | None) -> None:
    """On another thread of a survivor that is about to be killed."""
    trackers_adapter.farewell()
