"""All that one `protect` call covers: captured at each commit, and restored from a checkpoint."""

from __future__ import annotations

import json
import operator
import pickle
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import xxhash
from torch.utils.data import DataLoader

from safelaunch.checkpoint import is_rank_key, plain_key
from safelaunch.errors import MisfitError
from safelaunch.saved import GLOBAL_GENERATORS, Saved
from safelaunch.seeds import derive_seed
from safelaunch.tensors import dtype_name
from safelaunch.text import some

from . import generators
from .devices import Devices
from .flat_slot import FlatSlot
from .large import LargeState, Windows
from .lightning_adapter import unwrap_fabric
from .link import remark
from .loader import BareLoaderSlot, LoaderSlot, ResumableLoader
from .module_slot import ModuleSlot
from .optimizer_slot import OptimizerSlot
from .seeding import seed_generators
from .slots import DictSlot, GeneratorSlot, Slot, StatefulSlot, storage_address
from .torch_adapter import has_flat_parameters, unwrap_module

_NEVER_LEFT_OUT = {ModuleSlot.kind, FlatSlot.kind, OptimizerSlot.kind, LoaderSlot.kind}


def make_slots(objects: Mapping[str, object]) -> list[Slot]:
    leaves = [leaf for name, value in objects.items() for leaf in _leaves(name, value)]
    parameter_names = {
        id(parameter): f"{name}.{plain_key(key)}"
        for name, value in reversed(leaves)
        if isinstance(value, torch.nn.Module)
        for key, parameter in unwrap_module(value).named_parameters()
    }
    return [_make_slot(name, value, parameter_names) for name, value in leaves]


def _leaves(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, list | tuple):
        for number, item in enumerate(value):
            yield from _leaves(f"{name}.{number}", item)
    elif value is not None:
        yield name, unwrap_fabric(value)


def _make_slot(name: str, value: object, parameter_names: dict[int, str]) -> Slot:
    if isinstance(value, torch.nn.Module):
        return FlatSlot(name, value) if has_flat_parameters(value) else ModuleSlot(name, value)
    if isinstance(value, torch.optim.Optimizer):
        return OptimizerSlot(name, value, parameter_names)
    if isinstance(value, ResumableLoader):
        return LoaderSlot(name, value)
    if isinstance(value, DataLoader) and hasattr(value, "state_dict"):
        return BareLoaderSlot(name, value)
    if isinstance(value, torch.Generator):
        return GeneratorSlot(name, value)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return StatefulSlot(name, value)
    if isinstance(value, MutableMapping):
        return DictSlot(name, value)
    advice = "wrap it in ResumableLoader" if isinstance(value, DataLoader) else "keep it in a dict, and protect that"
    raise TypeError(f"`{name}` is a {type(value).__name__}, which protect() cannot restore in place; {advice}")


class State:
    def __init__(self, slots: list[Slot], devices: Devices) -> None:
        self.slots = slots
        self._devices = devices
        self._with_own = [slot for slot in slots if type(slot).capture_own is not Slot.capture_own]
        self._with_caveats = [slot for slot in slots if type(slot).caveat is not Slot.caveat]
        self._large_lists: list[Any] = [None] * len(slots)
        self._buffer_lists: list[Any] = [None] * len(slots)
        self.large = LargeState([], devices)
        self._buffers = Windows([], devices, None)
        self._table = b"[]"

    def capture(self) -> tuple[bytes, bytes, bytes, bytes, bytes, bytes]:
        """The small state, as the last fields of a `Record`. It also stamps the large state as clean."""
        shared = {slot.name: (slot.kind, slot.capture()) for slot in self.slots}
        own = {slot.name: state for slot in self._with_own if (state := slot.capture_own()) is not None}
        own[GLOBAL_GENERATORS] = generators.global_state()
        caveats = "\n".join([caveat for slot in self._with_caveats if (caveat := slot.caveat())])

        large_lists = [slot.large for slot in self.slots]
        if not all(map(operator.is_, large_lists, self._large_lists)) or (samples := self.large.stamp()) is None:
            self._large_lists = large_lists
            self.large = LargeState([held for items in large_lists for held in items], self._devices)
            samples = self.large.stamp() or b""
        buffer_lists = [slot.buffers for slot in self.slots]
        if not all(map(operator.is_, buffer_lists, self._buffer_lists)) or self._buffers.moved():
            self._buffer_lists = buffer_lists
            self._aim_at_buffers()
        buffers = self._buffers.read() if any(buffer_lists) else b""
        return caveats.encode(), pickle.dumps(own, 5), pickle.dumps(shared, 5), self._table, buffers, samples

    def own_digests(self) -> dict[str, str]:
        """Scripts keep generators in step on purpose, as to draw one permutation that each rank takes a slice of."""
        parts = {slot.name: slot.drawn_from() for slot in self._with_own}
        parts.update((f"<{kind}>", state) for kind, state in generators.global_state().items())
        return {name: xxhash.xxh3_64_hexdigest(pickle.dumps(state, 5)) for name, state in parts.items() if state}

    def changed(self) -> str | None:
        """The name of some large state that is no longer that of the last `capture`."""
        return self.large.changed() or next(filter(None, (slot.stale() for slot in self.slots)), None)

    def _aim_at_buffers(self) -> None:
        buffers = sorted((item for slot in self.slots for item in slot.buffers), key=lambda item: str(item[1].device))
        self._buffers = Windows([tensor for _, tensor in buffers], self._devices, None)
        self._table = json.dumps([(key, dtype_name(t.dtype), t.shape, t.nbytes) for key, t in buffers]).encode()

    def restore(self, saved: Saved) -> None:
        """Raises MisfitError before it changes anything, unless an object's own `load_state_dict` refuses."""
        names = {slot.name for slot in self.slots}
        problems = [f"`{name}` is in the checkpoint but not protected now" for name in saved.kinds if name not in names]
        # Small objects may be rank 0's alone. If one is missing and another is new, it has been renamed.
        extra = {kind for name, kind in saved.kinds.items() if name not in names}
        missing = {slot.kind for slot in self.slots if slot.name not in saved.kinds}
        lenient = saved.stands_in and not (extra and missing) and not (extra | missing) & _NEVER_LEFT_OUT
        problems = [] if lenient else problems
        if saved.resized and (
            own := sorted({k.partition("/")[2] for k in saved.reader.index.tensors if is_rank_key(k)})
        ):
            problems.append(
                f"{some(own)} differed by rank, so it loads only on {saved.reader.manifest.world_size} ranks"
            )
        for slot in self.slots if not problems or not saved.resized else ():
            if slot.name not in saved.kinds and lenient:
                remark(f"`{slot.name}` is not restored on a rank that is new, or whose node was lost")
            elif slot.name not in saved.kinds:
                problems.append(f"`{slot.name}` is protected now but not in the checkpoint")
            elif saved.kinds[slot.name] != slot.kind:
                problems.append(f"`{slot.name}` was another kind of object when the checkpoint was saved")
            else:
                problems += slot.misfits(saved)
        if problems:
            raise MisfitError(some(problems, most=12, separator="\n  "))
        foreign = frozenset(map(storage_address, self._module_tensors())) - {0}
        with self._on_own_device():
            for slot in (slot for slot in self.slots if slot.name in saved.kinds):
                if isinstance(slot, DictSlot):
                    slot.foreign = foreign
                slot.restore(saved)
        self.restore_generators(saved)

    def reapply(self, saved: Saved) -> None:
        with self._on_own_device():
            for slot in (slot for slot in self.slots if slot.name in saved.kinds):
                slot.reapply(saved)
        self.restore_generators(saved)

    def _module_tensors(self) -> list[torch.Tensor]:
        modules = [slot for slot in self.slots if isinstance(slot, ModuleSlot | FlatSlot)]
        return [t for slot in modules for t in (*(held.tensor for held in slot.large), *(t for _, t in slot.buffers))]

    def _on_own_device(self) -> AbstractContextManager[object]:
        """A checkpoint names only the type of a device, and a script need not have made its own the current one."""
        device = next((tensor.device for tensor in self._module_tensors() if not tensor.is_cpu), None)
        return nullcontext() if device is None else torch.get_device_module(device.type).device(device)

    def restore_generators(self, saved: Saved) -> None:
        state = saved.own[GLOBAL_GENERATORS]
        if saved.stands_in:  # a new rank must not repeat the numbers that another drew at the run's start
            seed_generators(derive_seed(saved.reader.manifest.seed, saved.reader.rank, saved.reader.manifest.serial))
            state = {**generators.global_state(), **state}
        generators.set_state(state)
