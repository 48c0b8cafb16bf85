"""`protect` and `Guard`: what a training loop calls."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from safelaunch import messages as m
from safelaunch.errors import MisfitError, NotFiniteError
from safelaunch.journal import Record
from safelaunch.reader import Reader
from safelaunch.saved import Saved

from . import capture, pulse, rehearsal
from .devices import Devices
from .large import ChangedError, LargeState
from .link import Link, remark
from .loader import LoaderSlot
from .optimizer_slot import OptimizerSlot
from .slots import Slot
from .state import State, make_slots

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Guard:
    """Marks where steps end. Made by `protect`; this base class is what a script gets without the launcher."""

    def __init__(self, slots: list[Slot]) -> None:
        self._step = 0
        self._resumed = False
        self._loaders = [slot for slot in slots if isinstance(slot, LoaderSlot)]

    @property
    def step(self) -> int:
        """The number of finished steps, in this attempt and all before it."""
        return self._step

    @property
    def resumed(self) -> bool:
        """Whether `protect` restored a checkpoint."""
        return self._resumed

    def commit(self) -> None:
        """End a step. Call it after the last change of state, and before any collective for logging."""
        for loader in self._loaders:
            loader.commit()
        self._step += 1

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Mark an update that no protected torch optimizer makes. The state is dirty until the next `commit`."""
        self._begin_update()
        yield

    def _begin_update(self) -> None:
        pass


class AgentGuard(Guard):
    """A guard with an agent behind it."""

    def __init__(self, slots: list[Slot], agent: Link, call: int, devices: Devices, step: int = 0) -> None:
        super().__init__(slots)
        self._step = step
        self.call = call
        self._agent, self._devices = agent, devices
        self._state = State(slots, devices)
        self._saved: Saved | None = None  # until the first update after a restore
        self._serial = self.since = 0
        self._commits = 0
        self._next_digest = 1
        self._described: LargeState | None = None
        self._inventory = 0
        self._broken_off = 0
        self._committed_at = time.monotonic()

        self._state.capture()  # state that cannot be pickled should fail here, not after the first step
        if (checkpoint := agent.checkpoint_for(call)) is not None:
            self._restore(checkpoint)
        for number, loader in enumerate(self._loaders):
            loader.connect(self.reapply, lambda bit=1 << number: self._note_break(bit))  # type: ignore[misc]
        self._begin_update_untraced = torch.compiler.disable(self._begin_update)
        hook = self._before_optimizer_step
        self._hooks = [s.target.register_step_pre_hook(hook) for s in slots if isinstance(s, OptimizerSlot)]

        self._mark(self._serial)
        agent.hold(self, self._serial, self._step)
        if rehearsal.current is not None and call:
            rehearsal.current.finish()
        elif rehearsal.current is not None:
            rehearsal.current.protected(slots, step, self._step)

    def _restore(self, checkpoint: Path) -> None:
        with Reader(checkpoint, self._agent.rank) as reader, pulse.restoring(lambda: reader.bytes_read):
            self._saved = Saved.read(reader, self._agent.rank, self._agent.world_size)
            try:
                self._state.restore(self._saved)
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
            if reader.index.broken_off >> number & 1 and not self._agent.extends(self.call):
                loader.break_off()
        self._state.capture()

    def reapply(self) -> None:
        """Put the restored small state back, if no update has begun since."""
        if self._saved is not None:
            self._state.reapply(self._saved)

    def restore_again(self, saved: Saved) -> None:
        """For a framework, whose hooks have run since the restore, and may have changed large state too."""
        self._saved = None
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
        yield
        self._devices.drain()
        self._state.large.redirect(places)
        if entered:
            self._agent.gate.leave(self._serial)
            self._agent.update_census()

    def _mark(self, began: int) -> None:
        self._agent.journal.mark(self.call, self._serial, self._step, began, self._broken_off)

    def _note_break(self, bit: int) -> None:
        if not self._agent.gate.updating and self._agent.holder is self:
            self._broken_off |= bit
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

    def _begin_update(self) -> None:
        if self._agent.gate.updating:
            return
        if self._agent.holder is not self:
            raise RuntimeError("this guard was replaced by a later call of protect(); pass all objects to one call")
        # Before the gate: a rank whose gradients never arrive must stay clean.
        self._devices.drain()
        if self._saved is not None:
            self._saved = None
            if (key := self._state.large.changed(values_only=True)) is not None:
                remark(f"the script changed {key} after protect() had restored it; load other weights before protect()")
        self._agent.gate.enter()
        self._mark(self._serial + 1)

    def commit(self) -> None:
        self.commit_as(self._step + 1)

    def commit_as(self, step: int) -> None:
        """A framework counts its own steps, and may commit one again after work that followed it."""
        untouched = step == self._step and not self._agent.gate.updating
        self._begin_update()
        self._devices.drain()
        untouched = untouched and self.why_dirty() is None
        for loader in self._loaders:
            loader.commit()
        serial, now = self._serial + 1, time.monotonic()
        parts = self._state.capture()
        self._commits += 1
        if self._state.large is not self._described or self._commits == self._next_digest:
            untouched = untouched and self._state.large is self._described
            self._send_inventory(serial)
        record = Record(self.call, serial, step, self._inventory, now - self._committed_at, *parts).pack()
        self._agent.journal.append(record)
        before = self._step
        self._serial, self._step, self._committed_at, self._broken_off = serial, step, now, 0
        self.since = self.since if untouched else serial
        self._mark(serial)
        # Inside the gate, so that a census waits for the copy, which may be the last that this step gets.
        if step > before and self._agent.copier.wanted(before, step):
            self._agent.copier.at_commit(self.call, before, step, self._state.large, record)
        self._agent.gate.leave(serial)
        self._agent.update_census()
        if rehearsal.current is not None and step > before:
            rehearsal.current.committed(self._state.slots, step, by_hand=type(self) is AgentGuard)

    def _send_inventory(self, serial: int) -> None:
        """Full digests are the evidence for replicas. Tensors can start equal and part later, so it is renewed."""
        large, before = self._state.large, self._described
        self._described = large
        if self._commits == self._next_digest:
            self._next_digest *= 10
            unknown = list(large.pieces)
        else:
            known = set(before.pieces if before else ())
            unknown = [piece for piece in large.pieces if piece not in known]
            large.digests.update(before.digests if before else {})
            if before is not None and before.pieces == large.pieces:
                return
        digests = {piece.key: large.digest(piece.key) for piece in unknown}
        large.digests.update(digests)
        self._inventory = serial
        tie = max((slot.tie() for slot in self._state.slots), default=m.FREE)
        self._agent.send(m.Inventory(self.call, serial, large.pieces, digests, tie, self._state.own_digests()))

    def why_dirty(self) -> str | None:
        if not self._commits:
            return "had committed no step"
        try:
            key = self._state.changed()
        except RuntimeError as error:
            return f"had a device error ({str(error).splitlines()[0]})"
        return None if key is None else f"had changed {key} since its last commit()"

    def write(self, order: m.Write) -> m.Written | m.WriteFailed:
        try:
            written = self._state.large.write(Path(order.directory, order.file), order.keys)
        except NotFiniteError as error:
            return m.WriteFailed(order.file, f"{error} is not finite", not_finite=True)
        except ChangedError as error:
            return m.WriteFailed(order.file, f"{error} changed while it was being written")
        except OSError as error:
            return m.WriteFailed(order.file, error.strerror or str(error))
        except Exception as error:
            return m.WriteFailed(order.file, f"{type(error).__name__}: {error}")
        # The gate stops optimizers, but the main thread runs on and can change weights by other means.
        if self._agent.gate.updating or not self.since <= order.serial <= self._serial or self.why_dirty():
            return m.WriteFailed(order.file, "its state changed while it was being written")
        return written

    def farewell(self, checkpoint: Path | None) -> None:
        """The attempt is over, and this worker is about to be killed."""

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()


def protect(**objects: object) -> Guard:
    """Keep these objects safe from failures, and restore them in place if the run has a checkpoint.

    A value is anything with `state_dict` and `load_state_dict`, a plain dict, a `torch.Generator`, a list of these,
    or None. The global generators are included. A second call ends the first one's training, and begins another.
    """
    slots = make_slots(objects)
    if (agent := capture.attach()) is None:
        return Guard(slots)
    return AgentGuard(slots, agent, agent.next_call(), Devices())
