"""All that one `protect` call covers: captured at each commit, and restored from a checkpoint."""

from __future__ import annotations

import json
import operator
import pickle
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from safelaunch.errors import MisfitError
from safelaunch.journal import Record
from safelaunch.reader import Reader
from safelaunch.tensors import dtype_name, from_bytes
from safelaunch.text import some

from . import generators
from .devices import Devices
from .large import LargeState, Windows
from .loader import LoaderSlot, ResumableLoader
from .module_slot import ModuleSlot
from .optimizer_slot import OptimizerSlot
from .slots import DictSlot, GeneratorSlot, Saved, Slot, StatefulSlot
from .torch_adapter import plain_key, unwrap_module

_GLOBAL_GENERATORS = "<global generators>"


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
        yield name, value


def _make_slot(name: str, value: object, parameter_names: dict[int, str]) -> Slot:
    if isinstance(value, torch.nn.Module):
        return ModuleSlot(name, value)
    if isinstance(value, torch.optim.Optimizer):
        return OptimizerSlot(name, value, parameter_names)
    if isinstance(value, ResumableLoader):
        return LoaderSlot(name, value)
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
        self._large_lists: list[Any] = [None] * len(slots)
        self._buffer_lists: list[Any] = [None] * len(slots)
        self.large = LargeState([], devices)
        self._buffers = Windows([], devices, None)
        self._table = b"[]"

    def capture(self) -> tuple[bytes, bytes, bytes, bytes, bytes, bytes]:
        """The small state, as the last fields of a `Record`. It also stamps the large state as clean."""
        shared = {slot.name: slot.capture() for slot in self.slots}
        own = {slot.name: state for slot in self.slots if (state := slot.capture_own()) is not None}
        own[_GLOBAL_GENERATORS] = generators.global_state()
        caveats = "\n".join([caveat for slot in self.slots if (caveat := slot.caveat())])

        large_lists = [slot.large for slot in self.slots]
        if not all(map(operator.is_, large_lists, self._large_lists)) or (samples := self.large.stamp()) is None:
            self._large_lists = large_lists
            self.large = LargeState([held for items in large_lists for held in items], self._devices)
            samples = self.large.stamp() or b""
        buffer_lists = [slot.buffers for slot in self.slots]
        if not all(map(operator.is_, buffer_lists, self._buffer_lists)) or self._buffers.moved():
            self._buffer_lists = buffer_lists
            self._aim_at_buffers()
        buffers = self._buffers.read()
        return caveats.encode(), pickle.dumps(own, 5), pickle.dumps(shared, 5), self._table, buffers, samples

    def changed(self) -> str | None:
        """The name of some large state that is no longer that of the last `capture`."""
        return self.large.changed() or next(filter(None, (slot.stale() for slot in self.slots)), None)

    def _aim_at_buffers(self) -> None:
        buffers = sorted((item for slot in self.slots for item in slot.buffers), key=lambda item: str(item[1].device))
        self._buffers = Windows([tensor for _, tensor in buffers], self._devices, None)
        self._table = json.dumps([(key, dtype_name(t.dtype), t.shape, t.nbytes) for key, t in buffers]).encode()

    def restore(self, reader: Reader, rank: int) -> Saved:
        """Raises MisfitError before it changes anything, unless an object's own `load_state_dict` refuses."""
        saved = _read_saved(reader, rank)
        names = {slot.name for slot in self.slots}
        problems = [
            f"`{name}` is in the checkpoint but not protected now" for name in saved.shared if name not in names
        ]
        for slot in self.slots:
            if slot.name not in saved.shared:
                problems.append(f"`{slot.name}` is protected now but not in the checkpoint")
            elif saved.shared[slot.name] is None and not isinstance(slot, GeneratorSlot):
                problems.append(f"`{slot.name}` was another kind of object when the checkpoint was saved")
            else:
                problems += slot.misfits(saved)
        if problems:
            raise MisfitError(some(problems, most=12, separator="\n  "))
        for slot in self.slots:
            slot.restore(saved)
        generators.set_state(saved.own[_GLOBAL_GENERATORS])
        return saved

    def reapply(self, saved: Saved) -> None:
        for slot in self.slots:
            slot.reapply(saved)
        generators.set_state(saved.own[_GLOBAL_GENERATORS])


def _read_saved(reader: Reader, rank: int) -> Saved:
    record = reader.record(rank)
    shared, buffers = pickle.loads(record.shared), _buffers_of(record)
    if (donor := reader.index.donors.get(rank)) is not None:
        newer = reader.record(donor)
        shared.update((name, state) for name, state in pickle.loads(newer.shared).items() if name in shared)
        buffers.update(_buffers_of(newer))
    return Saved(reader, shared, pickle.loads(record.own), buffers)


def _buffers_of(record: Record) -> dict[str, torch.Tensor]:
    return {key: from_bytes(data, dtype, shape) for key, dtype, shape, data in record.small_tensors()}
