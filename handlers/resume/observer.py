"""Follows what a script does between its commits: for the witness, for the place in the data, and for a resume."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from safelaunch.saved import GLOBAL_GENERATORS, NOTES, Saved

from ..control.remarks import not_exact
from ..data import loader_workers
from ..data.gradient_watch import GradientWatch
from ..data.loader import LoaderSlot
from ..slots.base import Slot, find_tensors
from ..slots.value_slot import ValueSlot
from ..state import graphs
from ..state.protected import State
from .inputs import Inputs
from .resume_check import ResumeCheck

_STEPS_COMPARED = 3


def modules_of(slots: Sequence[Slot]) -> list[torch.nn.Module]:
    return [module for slot in slots if isinstance(module := getattr(slot, "target", None), torch.nn.Module)]


def watch_gradients(slots: Sequence[Slot]) -> GradientWatch:
    counts = [slot.passes for slot in slots if type(slot).passes is not Slot.passes]
    return GradientWatch(modules_of(slots), [*counts, graphs.updates_replayed])


class Observer:
    def __init__(self, state: State, check: ResumeCheck, watches_modules: bool) -> None:
        """Without `watches_modules`, a framework passes each step's batch to `see`."""
        self._state, self._check = state, check
        self._loaders = [slot for slot in state.slots if isinstance(slot, LoaderSlot)]
        self._inputs = Inputs(modules_of(state.slots) if watches_modules else (), self.see)
        self._gradients = watch_gradients(state.slots)
        self._gradients_at_start: object = None
        self._fetches = 0
        # The small state that every step so far has changed before it fetched its batch. None until one has fetched.
        self._changed_early: frozenset[str] | None = None
        self._has_epochs = bool(self._loaders) or not watches_modules

    def begin(self, serial: int, step: int, saved: Saved | None) -> None:
        notes = saved.own.get(NOTES, {}) if saved is not None else {}
        draws_only_at_first = False if self._has_epochs else None  # a loader draws numbers at the start of each epoch
        if saved is not None:
            self._changed_early, draws_only_at_first = notes.get("early"), notes.get("draws", False)
        self._check.begin(serial, step, self._state.generators, draws_only_at_first)
        loader_workers.begin(notes.get("workers", []))
        self._gradients_at_start = self._gradients.read()
        self._inputs.expect()

    def reapply(self, saved: Saved) -> None:
        """The resumed epoch's loop begins. What a step changes before it fetches has been changed rightly."""
        if self._changed_early is None and not any(loader.counts_epochs for loader in self._loaders):
            for name in sorted(self._state.changed_small() - {GLOBAL_GENERATORS}):
                reason = f"`{name}` changed before the first batch, and is put back; that is wrong if a step changed it"
                not_exact(reason, proven=False)
        self._state.reapply(saved, leave=self._changed_early or ())
        self._check.begin_again()
        self._inputs.expect()

    def note_fetch(self) -> None:
        if self._fetches < _STEPS_COMPARED and not self._check.has_seen:
            self._fetches += 1
            changed = self._state.changed_small()
            self._changed_early = changed if self._changed_early is None else changed & self._changed_early

    def see(self, inputs: Any) -> bool:
        """Show a module's inputs to the witness and the loaders. True if they want its next call too."""
        again = self._check.see(inputs, lambda: self._gradients.latest() == self._gradients_at_start)
        for loader in self._loaders:
            loader.see(inputs)
            again |= loader.wants_inputs
        return again

    def before_commit(self) -> None:
        """Count batches that the script keeps in protected data as used: they come back with that data."""
        for loader in self._loaders:
            for slot in self._state.slots if loader.wants_inputs else ():
                if isinstance(slot, ValueSlot):
                    loader.see([tensor for _, tensor in find_tensors(slot.target, "")], is_call=False)

    def notes(self) -> dict[str, Any]:
        """What has been learnt of the script, for a commit's record."""
        loader_workers.note_training()
        draws = self._check.draws_only_at_first
        return {"early": self._changed_early, "draws": draws, "workers": loader_workers.running()}

    def committed(self, serial: int, step: int, is_copied: bool) -> None:
        self._check.committed(serial, step, self._state.generators, is_copied)
        self._inputs.expect()

    def close(self) -> None:
        self._inputs.close()
