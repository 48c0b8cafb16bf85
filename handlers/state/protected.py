"""All that one `protect` call covers: captured at each commit, and restored from a checkpoint."""

from __future__ import annotations

import json
import operator
import pickle
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import xxhash

from safelaunch.errors import MisfitError
from safelaunch.saved import GLOBAL_GENERATORS, NOTES, Saved
from safelaunch.seeds import derive_seed
from safelaunch.tensors import dtype_name
from safelaunch.text import some

from ..control.remarks import remark
from ..data.loader import LoaderSlot
from ..gc_pause import rare_collections
from ..slots.base import Slot, StatefulSlot
from ..slots.flat_slot import FlatSlot
from ..slots.module_slot import ModuleSlot
from ..slots.optimizer_slot import OptimizerSlot
from ..slots.slot_making import make_slots
from ..startup.seeding import seed_generators
from . import generators, late
from .devices import Devices
from .digests import Digests
from .large import LargeState
from .oddities import Infinities, Resolved
from .slow_state import TimedCapture
from .windows import Windows

__all__ = ["State", "make_slots"]

Parts = tuple[bytes, bytes, bytes, bytes, bytes, bytes]  # the last fields of a `Record`

_NEVER_LEFT_OUT = {ModuleSlot.kind, FlatSlot.kind, OptimizerSlot.kind, LoaderSlot.kind}


class State:
    def __init__(self, slots: list[Slot], devices: Devices) -> None:
        self.slots = slots
        self._devices, self._digests = devices, Digests(devices)
        self._with_own = [slot for slot in slots if type(slot).capture_own is not Slot.capture_own]
        self._with_caveats = [slot for slot in slots if type(slot).caveat is not Slot.caveat]
        self._large_lists: list[Any] = [None] * len(slots)
        self._buffer_lists: list[Any] = [None] * len(slots)
        self.large = LargeState([], devices, self._digests)
        self._buffers = Windows([], devices, None)
        self._table = b"[]"
        # State that may refer to weights and buffers comes after their owners have looked for new ones.
        self._owners_first = sorted(slots, key=lambda slot: slot.peers is not None)
        self._capture_slots = TimedCapture(self._owners_first)
        self._infinities, self._resolved, self._resolved_buffers = Infinities(), Resolved(), Resolved()
        self._shared: dict[str, tuple[str, Any]] = {}
        self._reads: late.LateReads | None = None  # of the placeholders in `_shared`
        self.generators: generators.State = {}  # the global ones, at the last `capture`

    def capture(self, notes: object = None) -> Parts:
        """The small state. It also stamps the large state as clean, and waits for any device."""
        self._reads = None
        return *self._capture(notes), self._buffers.read() if any(self._buffer_lists) else b"", self.large.sample()

    def capture_late(self, notes: object, reads: late.LateReads) -> Callable[[], Parts]:
        """`capture` with no wait. Returns what completes it, on any thread, when the device has done `reads`."""
        self._reads = reads
        caveats, own, shared, table = reads.during(lambda: self._capture(notes))
        buffers, samples = self._buffers.read_late(reads), self.large.sample_late(reads)

        def complete() -> Parts:
            reads.arrive()
            return caveats, reads.fill(own), reads.fill(shared), table, buffers(), samples()

        return complete

    def _capture(self, notes: object) -> tuple[bytes, bytes, bytes, bytes]:
        shared = self._shared = self._capture_slots()
        own = {slot.name: state for slot in self._with_own if (state := slot.capture_own()) is not None}
        own[GLOBAL_GENERATORS] = self.generators = generators.global_state()
        own[NOTES] = notes or {}
        caveats = "\n".join([caveat for slot in self._with_caveats if (caveat := slot.caveat())])

        large_lists = [slot.large for slot in self.slots]
        if (
            (self._infinities.masks and self._infinities.review())
            or not all(map(operator.is_, large_lists, self._large_lists))
            or (self._resolved.pairs and not self._resolved.refresh())
            or not self.large.stamp()
        ):
            self._large_lists = large_lists
            self._hold_large()
            self.large.stamp()
        buffer_lists = [slot.buffers for slot in self.slots]
        if (
            not all(map(operator.is_, buffer_lists, self._buffer_lists))
            or (self._resolved_buffers.pairs and not self._resolved_buffers.refresh())
            or self._buffers.moved()
        ):
            self._buffer_lists = buffer_lists
            self._aim_at_buffers()
        return caveats.encode(), pickle.dumps(own, 5), pickle.dumps(shared, 5), self._table

    def own_digests(self) -> dict[str, str]:
        """Digests of this rank's random state, which show where a script keeps the ranks' generators in step."""
        parts = {slot.name: slot.drawn_from() for slot in self._with_own}
        parts.update((f"<{kind}>", state) for kind, state in generators.global_state().items())
        return {name: xxhash.xxh3_64_hexdigest(pickle.dumps(state, 5)) for name, state in parts.items() if state}

    def changed(self) -> str | None:
        """The name of some large state that is no longer that of the last `capture`."""
        return self.large.changed() or next(filter(None, (slot.stale() for slot in self.slots)), None)

    def changed_small(self) -> frozenset[str]:
        """The names of the settings and plain data that are no longer those of the last `capture`."""
        slots = [slot for slot in self.slots if slot.kind in (StatefulSlot.kind, OptimizerSlot.kind)]
        self._devices.settler.finish()
        if (reads := self._reads) is None or not reads.have_arrived:
            changed = {slot.name for slot in slots if slot.capture() != self._shared[slot.name][1]}
        else:
            now = late.as_committed(lambda: tuple(slot.capture() for slot in slots), self._devices.is_prepared_for)
            then = (reads.fill_all(self._shared[slot.name][1]) for slot in slots)
            changed = {slot.name for slot, one, other in zip(slots, now, then, strict=True) if one != other}
        return frozenset(changed | ({GLOBAL_GENERATORS} if generators.moved(self.generators) else set()))

    @rare_collections()
    def _hold_large(self) -> None:
        # Of the keys of one tensor the first counts, and that must be its owner's.
        held = self._infinities.excuse([item for slot in self._owners_first for item in slot.large])
        tensors = self._resolved.stand_ins([item.tensor for item in held])
        if self._resolved.pairs:
            held = [replace(item, tensor=tensor) for item, tensor in zip(held, tensors, strict=True)]
        self.large = LargeState(held, self._devices, self._digests)

    def _aim_at_buffers(self) -> None:
        buffers = sorted((item for slot in self.slots for item in slot.buffers), key=lambda item: str(item[1].device))
        self._buffers = Windows(self._resolved_buffers.stand_ins([t for _, t in buffers]), self._devices, None)
        self._table = json.dumps([(key, dtype_name(t.dtype), t.shape, t.nbytes) for key, t in buffers]).encode()

    @rare_collections()
    def restore(self, saved: Saved) -> None:
        """Raises MisfitError before it changes anything, unless an object's own `load_state_dict` refuses."""
        names = {name for slot in self.slots for name in slot.saved_as(saved) or ()}
        absent = [slot for slot in self.slots if slot.saved_as(saved) is None]
        problems = [f"`{name}` is in the checkpoint but not protected now" for name in saved.kinds if name not in names]
        # Small objects may be rank 0's alone. If one is missing and another is new, it has been renamed.
        extra = {kind for name, kind in saved.kinds.items() if name not in names}
        missing = {slot.kind for slot in absent if not slot.within_data}
        lenient = saved.stands_in and not (extra and missing) and not (extra | missing) & _NEVER_LEFT_OUT
        problems = [] if lenient else problems
        if saved.resized and (own := list(saved.reader.facts.differing)):
            problems.append(
                f"{some(own)} differed by rank, so it loads only on {saved.reader.manifest.world_size} ranks"
            )
        for slot in self.slots if not problems or not saved.resized else ():
            if slot in absent and slot.within_data:
                continue
            if slot in absent and lenient:
                remark(f"`{slot.name}` is not restored on a rank that is new, or whose node was lost")
            elif slot in absent:
                problems.append(f"`{slot.name}` is protected now but not in the checkpoint")
            elif saved.kinds.get(slot.name, slot.kind) != slot.kind:
                problems.append(f"`{slot.name}` was another kind of object when the checkpoint was saved")
            else:
                problems += slot.misfits(saved)
        if problems:
            raise MisfitError(some(problems, most=12, separator="\n  "))
        with self._on_own_device():
            for slot in (slot for slot in self.slots if slot not in absent):
                slot.restore(saved)
        # What the checkpoint holds was fit to save, so its infinities are the ones to go by from here on.
        self._infinities, self._large_lists = Infinities(), [None] * len(self.slots)
        self.restore_generators(saved)

    def reapply(self, saved: Saved, leave: Collection[str] = ()) -> None:
        with self._on_own_device():
            for slot in (slot for slot in self.slots if slot.saved_as(saved) is not None and slot.name not in leave):
                slot.reapply(saved)
        if GLOBAL_GENERATORS not in leave:
            self.restore_generators(saved)

    def _module_tensors(self) -> list[torch.Tensor]:
        modules = [slot for slot in self.slots if isinstance(slot, ModuleSlot | FlatSlot)]
        return [t for slot in modules for t in (*(held.tensor for held in slot.large), *(t for _, t in slot.buffers))]

    def _on_own_device(self) -> AbstractContextManager[object]:
        """Make the model's device the current one, since a checkpoint names only the type of a device."""
        device = next((tensor.device for tensor in self._module_tensors() if not tensor.is_cpu), None)
        return nullcontext() if device is None else torch.get_device_module(device.type).device(device)

    def restore_generators(self, saved: Saved) -> None:
        state = saved.own[GLOBAL_GENERATORS]
        if saved.stands_in:  # a new rank must not repeat the numbers that another drew at the run's start
            seed_generators(derive_seed(saved.reader.manifest.seed, saved.reader.rank, saved.reader.manifest.serial))
            state = {**generators.global_state(), **state}
        generators.set_state(state)
