"""`protect`, and the guard that it gives under the launcher."""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch.compiler import is_dynamo_compiling

from safelaunch import messages as m
from safelaunch.errors import MisfitError, NotFiniteError
from safelaunch.journal import Record
from safelaunch.saved import NOTES, Saved

from .control import pulse, restoring
from .control.protection import Protection
from .control.remarks import not_exact, remark
from .data.feeders import Feeders
from .data.skipping import LoaderSkip, refusal
from .drill import rehearsal
from .failure import capture
from .failure.training_loops import TrainingLoops
from .gc_pause import rare_collections
from .plain_guard import Guard
from .resume import lineage
from .resume.observer import Observer, modules_of
from .resume.resume_check import ResumeCheck
from .settings.review import SETTINGS, Review
from .slots.base import Slot
from .slots.optimizer_slot import OptimizerSlot
from .state import graphs
from .state.committed import CommittedState
from .state.devices import Devices
from .state.finite_watch import FiniteWatch
from .state.inventory import Inventories
from .state.large import ChangedError, LargeState
from .state.protected import Parts, State, make_slots
from .state.settling import OpenCommit
from .state.side_copy import SideCopies
from .state.trial import try_restoring

__all__ = ["AgentGuard", "Guard", "protect"]

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_REPLACED = "this guard was replaced by a later call of protect(); pass all objects to one call"
_CAPTURED = "commit() was called while a CUDA graph was being captured; call it after each replay()"
_SETTLING_SECONDS = 5.0  # that a rank which has failed gives its device, to finish the last commit
WAIT_VARIABLE = "SAFELAUNCH_WAIT_AT_COMMIT"
_FETCHED = 32  # this far above a loader's bit in `broken_off`, another says that it had given one more batch


class AgentGuard(Guard):
    """A guard with an agent behind it."""

    by_hand = True  # False if a framework's integration commits, and not the script

    def __init__(
        self, slots: list[Slot], agent: Protection, call: int | lineage.ProtectCall, devices: Devices, step: int = 0
    ) -> None:
        super().__init__(slots)
        self._step = step
        begun = lineage.ProtectCall(call, agent.checkpoint_for(call), b"") if isinstance(call, int) else call
        self.call = call = begun.number
        self._about = begun.about
        self._agent, self._devices = agent, devices
        self._state = State(slots, devices)
        self._saved: Saved | None = None  # until the first update after a restore
        self._serial = self.since = 0
        self._described: LargeState | None = None  # at the last commit
        self._inventories = Inventories(self._state, call, agent.world_size, agent.send)
        self._check = ResumeCheck(agent.send, agent.rank, call, devices)
        self._observer = Observer(self._state, self._check, watches_modules=self.by_hand)
        self._finite = FiniteWatch(agent.welcome, agent.send, call, modules_of(slots))
        self._loops = TrainingLoops(sys._getframe())
        self._broken_off = 0
        self._marking = threading.RLock()  # the end of a loader's loop, which marks, may come in a garbage collection
        self._waits = os.environ.get(WAIT_VARIABLE, "0") not in ("", "0")
        self._has_seen_update = False
        # Until then: the graphs replayed since the last commit, and those that led to a commit with no gate passed.
        self._replayed, self._suspects = WeakSet[Any](), WeakSet[Any]()
        self._committed_at = time.monotonic()
        self._skip: LoaderSkip | None = None
        if begun.skip_batches and self.by_hand and not self._loaders:
            raise refusal(begun.skip_batches, "the script protects no loader")

        self._state.capture()  # state that cannot be pickled should fail here, not after the first step
        self._settings = Review(slots, begun.surroundings)
        if begun.checkpoint is not None:
            self._restore(begun.checkpoint, checks=not begun.skip_batches)
        else:
            try_restoring(slots)
        self._feeders = Feeders([loader.tracker for loader in self._loaders])
        if begun.skip_batches:
            self._check.note_skip()
        if any(loader.owed.batches + begun.skip_batches for loader in self._loaders):
            self._skip = LoaderSkip(
                self._loaders, begun.skip_batches, self._feeders, modules_of(slots), self.tell_of_skip
            )
        copies = SideCopies(devices, modules_of(slots))
        self._committed = CommittedState(self._state, self._inventories, agent.rank, self._step, copies)
        agent.copier.follow(self._committed)
        self._observer.begin(self._serial, self._step, self._saved)
        for number, loader in enumerate(self._loaders):
            loader.report_to(_LoaderEvents(self, self._observer, 1 << number))
        self._begin_update_untraced = torch.compiler.disable(self._begin_update)
        self._become_dirty_untraced = torch.compiler.disable(self._become_dirty)
        hook = self._before_optimizer_step
        self._hooks = [s.target.register_step_pre_hook(hook) for s in slots if isinstance(s, OptimizerSlot)]
        graphs.before_replay(self._before_replay)

        self._mark(self._serial)
        agent.hold(self, self._serial, self._step)
        if self.by_hand:
            self.tell_of_settings()
        if rehearsal.current is not None:
            rehearsal.current.protected(slots, step, self._step, call)

    @property
    def batches_used(self) -> int | None:
        """How many batches this guard's commits have used, less any that were passed over. None with no loader."""
        return self._feeders.used if self._loaders else None

    @rare_collections()
    def _restore(self, checkpoint: Path, checks: bool) -> None:
        reader = restoring.to_restore(checkpoint, self._agent.rank)
        with reader, pulse.restoring(lambda: reader.bytes_read):
            self._saved = Saved.read(reader, self._agent.rank, self._agent.world_size)
            try:
                self._settings.restore(self._saved, self._agent.rank, self._state.restore)
            except MisfitError as error:
                raise MisfitError(
                    f"the checkpoint {checkpoint} does not fit this script:\n  {error}\n"
                    "The checkpoint is untouched. Restore the script, or name another --run-dir to start afresh."
                ) from None
        if self._saved.resized:
            then, now = reader.manifest.world_size, self._agent.world_size
            remark(f"the world size has changed from {then} to {now}, and the global batch size with it")
        self._serial, self._step, self._resumed = reader.manifest.serial, reader.manifest.step, True
        for number, loader in enumerate(self._loaders):
            if reader.facts.broken_off >> number & 1 and not self._agent.extends(self.call):
                loader.break_off(bool(reader.facts.broken_off >> number + _FETCHED & 1))
        self._state.capture()
        self._loops.spans |= self._saved.own.get(NOTES, {}).get("loops", set())
        if checks and self._agent.is_newest(checkpoint):  # any other is of a call that had ended
            self._check.resume(reader.catalog.witness(self._agent.rank), self._saved.resized)
            witnessed = reader.facts.saw_inputs
            for guess in filter(None, (loader.guess() for loader in self._loaders if not witnessed)):
                not_exact(guess, proven=False)

    def tell_of_settings(self) -> None:
        """Say which settings differ from the checkpoint's."""
        if (message := self._settings.message(self.call)) is not None:
            self._agent.send(message)
        self._check.note_new_settings(self._settings.alters_run(), self._settings.excuses_inputs())

    def reapply(self) -> None:
        """Put the restored small state back, if no update has begun since."""
        if self._saved is not None:
            self._observer.reapply(self._saved)

    def tell_of_skip(self, text: str) -> None:
        self._check.note_skip(text)

    def testify(self) -> None:
        self._check.testify()

    def settle(self) -> None:
        """Wait until the last commit counts."""
        self._devices.settler.finish()

    def allow_settling(self) -> None:
        """Before a failure is reported: the agent does not wait for a rank that has failed."""
        self._devices.settler.allow(_SETTLING_SECONDS)

    def note_error(self, error: BaseException) -> None:
        self.allow_settling()
        if self._broken_off and any(loader.was_dropped_by(error) for loader in self._loaders):
            self._broken_off = 0
            self._check.note_break(0)
            self._mark(self._serial + self._agent.gate.updating)

    def is_outside_training(self, error: BaseException) -> bool:
        return not (self._check.has_seen or self._agent.gate.updating) and self._loops.exclude(error)

    def _mark(self, began: int) -> None:
        with self._marking:
            gate = self._agent.gate
            if gate.updating or not gate.settling:  # or else it would tell of a commit that does not count yet
                self._agent.journal.mark(self.call, self._serial, self._step, began, self._broken_off)

    def note_break(self, bit: int, fetched: bool) -> None:
        """The script has broken out of its loop over the loader that has this bit."""
        # If a step had begun since the commit, a resume must do it again, and then leaves the loop by itself.
        if not self._agent.gate.updating and self._agent.holder is self and not self._check.has_seen:
            self._broken_off |= bit | (bit << _FETCHED if fetched and bit < 1 << 30 else 0)
            self._check.note_break(self._broken_off)
            self._mark(self._serial)

    def _before_optimizer_step(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
        # A closure holds the forward and backward passes, and with them the collectives that can hang.
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._then_begin(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._then_begin(args[1]), *args[2:]), kwargs
        self._enter_gate()
        return None

    def _enter_gate(self) -> None:
        if is_dynamo_compiling():
            self._begin_update_untraced()
        else:
            self._begin_update()

    def _then_begin(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        def gated(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self._enter_gate()
            return loss

        return gated

    def _before_replay(self, graph: object, holds_update: bool) -> None:
        # A step that was compiled, or captured before we could look, runs no hook that would tell which graph has it.
        if holds_update:
            self._begin_update_untraced()
        elif not self._has_seen_update and not self._devices.is_capturing():
            self._replayed.add(graph)
            if graph in self._suspects:
                self._become_dirty_untraced()

    def _begin_update(self) -> None:
        self._has_seen_update = True
        if self._devices.is_capturing():
            graphs.note_update()
        else:
            self._become_dirty()

    def _become_dirty(self) -> None:
        if self._agent.gate.updating:
            return
        if self._agent.holder is not self:
            raise RuntimeError(_REPLACED)
        # Before the gate: a rank whose gradients never arrive must stay clean.
        self._devices.drain()
        if self._saved is not None:
            self._saved = None
            # A rank that resumes with no inputs left is given the other ranks' weights by DDP's Join.
            if (key := self._state.large.changed(values_only=True)) is not None and not self._inventories.joins():
                remark(f"the script changed {key} after protect() had restored it; load other weights before protect()")
        self._check.before_update()
        self._agent.gate.enter()
        self._agent.copier.fence()
        self._mark(self._serial + 1)

    def commit(self) -> None:
        self._loops.note_commit(sys._getframe(1))
        super().commit()

    def is_accumulating(self) -> bool:
        return super().is_accumulating() and not self._agent.gate.updating

    def _commit(self, step: int, goes_on: bool | None) -> None:
        """`goes_on` says whether the training does. None: only a framework would know."""
        untouched = step == self._step and not self._agent.gate.updating
        if self._devices.is_capturing():
            raise RuntimeError(_CAPTURED)
        if not self._agent.gate.updating:
            self._become_dirty()
            if self.by_hand and self._hooks and not self._gatherers:
                self._suspects |= self._replayed
        if not self._has_seen_update:
            self._replayed.clear()
        untouched = untouched and self.why_dirty() is None
        self._observer.before_commit()
        for loader in self._loaders:
            loader.commit()
        fed = self._feeders.commit()
        if self._skip is not None and self._skip.commit(fed):
            self._skip = None
        notes = {"call": self._about, "goes on": goes_on, "loops": self._loops.spans, **self._observer.notes()}
        notes[SETTINGS] = self._settings.record
        if (reads := self._devices.begin_commit()) is None:
            self._commit_now(self._state.capture(notes), step, untouched)
            return
        complete = self._state.capture_late(notes, reads)
        if self._must_wait(step):
            self._devices.end_commit()()
            self._commit_now(complete(), step, untouched)
        else:
            self._commit_late(complete, step, untouched)

    def _must_wait(self, step: int) -> bool:
        """Whether this commit has work that needs the device's values, and that only the training thread can do."""
        is_copied = step > self._step and self._agent.copier.is_due(self.call, self._step, step)
        return is_copied or self._waits or not self._finite.only_warns or rehearsal.current is not None

    def _count(self, step: int, untouched: bool) -> Callable[[Parts], bytes]:
        """Go on to the next serial. Returns what packs its record."""
        serial, now = self._serial + 1, time.monotonic()
        evidence = self._inventories.commit(serial)
        head = self.call, serial, step, self._inventories.serial, now - self._committed_at
        untouched, self._described = untouched and self._state.large is self._described, self._state.large
        self._serial, self._step, self._committed_at, self._broken_off = serial, step, now, 0
        self.since = self.since if untouched else serial
        self._committed.note_commit(serial, step)
        return lambda parts: Record(*head, *parts[:-1], parts[-1] + evidence).pack()

    def _commit_now(self, parts: Parts, step: int, untouched: bool) -> None:
        before, copier = self._step, self._agent.copier
        if step > before:
            self._finite.check(self._state.large, parts[-1], step, copier.wanted(before, step), self.batches_used)
        record, serial = self._count(step, untouched)(parts), self._serial
        self._agent.journal.append(record)
        self._mark(serial)
        # Inside the gate, so that a census waits for the copy, which may be the last that this step gets.
        if is_copied := step > before and copier.wanted(before, step):
            is_copied = copier.at_commit(self.call, before, step, record)
        self._observer.committed(serial, step, is_copied)
        self._agent.gate.leave(serial)
        self._agent.update_census()
        if step > before and self._finite.wants_saved(step):
            self._save(keep=False)
        if rehearsal.current is not None and step > before:
            rehearsal.current.committed(self._state.slots, step, by_hand=self.by_hand)

    def _commit_late(self, complete: Callable[[], Parts], step: int, untouched: bool) -> None:
        """The training thread runs on. It settles the commit at its next update, unless another thread has by then."""
        is_step, pack = step > self._step, self._count(step, untouched)
        serial, large = self._serial, self._state.large

        def close() -> None:
            parts = complete()
            if is_step:
                self._finite.check(large, parts[-1], step, False, None)
            self._agent.journal.append(pack(parts))
            with self._marking:
                self._agent.journal.mark(self.call, serial, step, serial, self._broken_off)
                self._agent.gate.leave(serial)

        self._observer.committed(serial, step, False)
        wait = self._devices.end_commit()
        self._agent.gate.hand_over()
        self._devices.settler.add(OpenCommit(wait, close, self._agent.update_census))

    def _save(self, keep: bool) -> None:
        if self._agent.holder is not self:
            raise RuntimeError(_REPLACED)
        if self._devices.settler.defer(lambda: self._save(keep)):
            return
        self.settle()
        if self._agent.gate.updating and self._suspects and not self._has_seen_update:
            remark("save() saved nothing, since a CUDA graph that may hold the update was replayed after commit()")
            return
        if self._agent.gate.updating:
            raise RuntimeError(
                f"save() was called in the middle of an update, which has overwritten the state of step {self._step}; "
                "call it after commit()"
            )
        if self._serial:
            self._agent.save_calls.ask(self.call, self._step, self._serial, keep)
        else:
            remark("save() before the first commit saves nothing, since no step has been finished")

    def why_dirty(self) -> str | None:
        if self._described is None:
            return "had committed no step"
        if self._agent.gate.settling and not self._agent.gate.updating:
            return "had an update that its device had not finished"
        try:
            key = self._state.changed() or self._inventories.changed()
        except RuntimeError as error:
            return f"had a device error ({str(error).splitlines()[0]})"
        return None if key is None else f"had changed {key} since its last commit()"

    def write(self, order: m.Write) -> m.Written | m.WriteFailed:
        def is_clean() -> bool:
            # The gate stops optimizers, but the main thread runs on and can change weights by other means.
            return not (self._agent.gate.updating or not self.since <= order.serial <= self._serial or self.why_dirty())

        try:
            if isinstance(order, m.Digest):
                self._inventories.digest(order.serial, order.keys, is_clean)
                return m.Written(order.file, 0, "", ())
            written = self._committed.write(order, self._agent.memory, self._agent.welcome.relay)
        except NotFiniteError as error:
            return m.WriteFailed(order.file, f"{error} is not finite", not_finite=True)
        except ChangedError as error:
            return m.WriteFailed(order.file, f"{error} changed while it was being written")
        except OSError as error:
            return m.WriteFailed(order.file, error.strerror or str(error))
        except Exception as error:
            return m.WriteFailed(order.file, f"{type(error).__name__}: {error}")
        return written if is_clean() else m.WriteFailed(order.file, "its state changed while it was being written")

    def farewell(self, checkpoint: Path | None) -> None:
        """The attempt is over, and this worker is about to be killed."""

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()
        graphs.before_replay(None)
        self._devices.settler.close()
        self._observer.close()
        self._agent.copier.follow(None)
        if self._skip is not None:
            self._skip.close()
        self._finite.close()
        if not self._serial:
            lineage.ended_with_no_commit(self._about)


class _LoaderEvents:
    """Passes one loader's events on to the guard that protects it."""

    def __init__(self, guard: AgentGuard, observer: Observer, bit: int) -> None:
        self.epoch_resumed, self.step_fetches = guard.reapply, observer.note_fetch
        self.epoch_left = functools.partial(guard.note_break, bit)


def protect(name: str | None = None, /, **objects: object) -> Guard:
    """Keep these objects safe from failures, and restore them in place if the run has a checkpoint.

    A value is anything with `state_dict` and `load_state_dict`, a plain dict, a `torch.Generator`, a list of these,
    or None. The global generators are included. A second call ends the first one's training, and begins another.
    `name` says which call this is, in a script that makes several and may skip those that it has finished.
    """
    lineage.check_name(name, "protect(model=model)")
    slots = make_slots(objects)
    if (agent := capture.attach()) is None:
        rehearsal.protected_without_agent(slots)
        return Guard(slots)
    return AgentGuard(slots, agent.protection, lineage.begin(agent.protection, name, objects), Devices())
