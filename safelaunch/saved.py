"""One rank's share of a checkpoint, taken apart by protected object."""

from __future__ import annotations

import json
import math
import pickle
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from . import smallstate
from .checkpoint import plain_key, rank_key
from .journal import Record
from .reader import Reader
from .stretches import stretches_of
from .tensors import from_bytes

GLOBAL_GENERATORS = "<global generators>"
NOTES = "<notes>"  # beside it in a rank's own state: which call this is, and what has been learnt of the script


@dataclass(frozen=True)
class Saved:
    reader: Reader
    kinds: dict[str, str]  # of each object's slot
    shared: dict[str, Any]
    own: dict[str, Any]
    buffers: dict[str, torch.Tensor]
    resized: bool = False  # whether the world size is another now
    loaded: dict[str, torch.Tensor] = field(default_factory=dict)
    stands_in: bool = False  # whether all of it is another rank's, because this one is new or went with its node
    borrowed: dict[str, Any] = field(default_factory=dict)  # another rank's `own`, where all were in lockstep

    @classmethod
    def read(cls, reader: Reader, rank: int, world_size: int | None = None) -> Saved:
        then = reader.manifest.world_size
        source = rank if rank < then else 0
        record = reader.record(source)
        tagged, buffers = pickle.loads(record.shared), _buffers_of(record)
        own, donor = pickle.loads(record.own) if rank < then else {}, reader.facts.donors.get(source)
        borrowed = {}
        if donor is not None or rank >= then:
            borrowed = _lockstep(pickle.loads(reader.record(donor or 0).own), reader.manifest.lockstep)
            own[GLOBAL_GENERATORS] = {**own.get(GLOBAL_GENERATORS, {}), **borrowed[GLOBAL_GENERATORS]}
        if donor is not None:
            newer = reader.record(donor)
            tagged.update((name, state) for name, state in pickle.loads(newer.shared).items() if name in tagged)
            buffers.update(_buffers_of(newer))
        kinds = {name: kind for name, (kind, _) in tagged.items()}
        shared = {name: state for name, (_, state) in tagged.items()}
        resized, stands_in = world_size not in (None, then), rank >= then or not record.serial
        return cls(reader, kinds, shared, own, buffers, resized, stands_in=stands_in, borrowed=borrowed)

    def has_tensor(self, key: str) -> bool:
        return key in self.buffers or self.reader.entry(key) is not None

    def host_state(self, name: str, as_named: bool = False) -> Any:
        """The object's `state_dict`, read whole onto the host. With `as_named`, compiled parts keep their prefix."""
        kind, state = self.kinds[name], self.shared[name]
        if kind == "module":
            extras = self.extras(name)
            keys = {key if as_named else plain_key(key): plain_key(key) for key in json.loads(state[0])}
            stretches = stretches_of(state)
            whole = {found: found.read(self.reader) for found in set(stretches.values())}  # tied weights stay one
            extras.update((plain, whole[found]) for plain, found in stretches.items())
            return OrderedDict((key, self._entry(name, plain, extras)) for key, plain in keys.items())
        if kind == "flat module":
            return self._unflatten(name, json.loads(flat_parts(state)[0]))
        if kind == "optimizer":
            return self._optimizer_state(name)
        return self._unpickle(state, (name,)) if kind == "stateful" else state

    def extras(self, name: str) -> dict[str, Any]:
        """The entries of a module's state dict that are pickled, and not stored as tensors."""
        found: dict[str, Any] = self._unpickle(self.shared[name][1])
        return found

    def _unflatten(self, name: str, layout: dict[str, Any]) -> dict[str, Any]:
        state: dict[str, Any] = OrderedDict()
        for number, flat in enumerate(layout["flat"]):
            key = f"{name}.flat.{number}"
            keys = [own if self.reader.catalog.entry(own := rank_key(rank, key)) else key for rank in flat["ranks"]]
            whole, position = torch.cat([self.reader.read(key) for key in keys]), 0
            for part, shape in flat["parts"]:
                if part is not None:  # else padding
                    state[part] = whole[position : position + math.prod(shape)].view(shape).clone()
                position += math.prod(shape)
            state.update((alias, state[original]) for alias, original in flat["tied"])
        state.update((key, self._entry(name, key, {})) for key in layout["others"])
        return state

    def _entry(self, name: str, key: str, extras: dict[str, Any]) -> Any:
        if key in extras:
            return extras[key]
        return self.buffers[full] if (full := f"{name}.{key}") in self.buffers else self._whole(full)

    def _optimizer_state(self, name: str) -> Any:
        parts = [self._unpickle(captured) for captured in self.optimizer_parts(name)]
        state = parts[0]
        for part in parts[1:]:
            state["state"].update(part["state"])
        if state.pop(SPLIT_SETTINGS, False):
            for group, values in zip(state["param_groups"], group_settings(self.shared[name][1]), strict=True):
                group.update(values)
        return state

    def optimizer_parts(self, name: str, wanted: Collection[int] | None = None) -> list[tuple[bytes, bytes]]:
        """The optimizer's pickled state, with at least that of the `wanted` parameters.

        ZeRO gives each rank other parameters, so there all ranks' are needed unless this one's are what they were.
        """
        if not self.shared[name][2]:
            return [self.shared[name][0][:2]]

        def part(rank: int) -> tuple[bytes, bytes]:
            found: tuple[bytes, bytes] = pickle.loads(self.reader.record(rank).shared)[name][1][0][:2]
            return found

        if wanted is not None and not self.resized and not self.stands_in:
            own, starts = part(self.reader.rank), tuple(f"{name}.state.{number}." for number in wanted)
            if {key for key in self.reader.catalog.keys(self.reader.rank) if key.startswith(starts)} <= {
                *json.loads(own[0])
            }:
                return [own]
        return list(map(part, range(self.reader.manifest.world_size)))

    def _unpickle(self, captured: tuple[bytes, bytes], within: tuple[str, ...] = ()) -> Any:
        keys = json.loads(captured[0])

        def state_of(name: str) -> Any:
            """Another protected object appears as its state, and as None if it has none that stands alone."""
            kind = self.kinds.get(name)
            if kind == "stateful" and name not in within:
                return self._unpickle(self.shared[name], (*within, name))
            return self.host_state(name) if kind in ("module", "flat module", "optimizer") else None

        return smallstate.loads(captured[1], lambda number, _: self._whole(keys[number]), on_host=True, named=state_of)

    def _whole(self, key: str) -> torch.Tensor:
        first = next(self.reader.chunks(key), None)
        # Tied weights are stored once, and should come back as one tensor.
        place = f"{first.file}@{first.data}" if first is not None else key
        if place not in self.loaded:
            self.loaded[place] = self.reader.read(key)
        return self.loaded[place]


# In an optimizer's pickled state: its groups' settings are kept apart, since they change between commits.
SPLIT_SETTINGS = "<settings apart>"


def flat_parts(state: Any) -> tuple[bytes, Any]:
    """The layout and the modes of a module with flat parameters. Older checkpoints have the layout alone."""
    return (state, None) if isinstance(state, bytes) else (state[0], state[1])


def load_plain(data: bytes) -> Any:
    """A pickle of small state that refers to no large tensor."""
    return smallstate.loads(data, lambda number, device: torch.empty(0))


def group_settings(data: bytes) -> list[dict[str, Any]]:
    return [{key: group[key] for key in group if key not in ("params", "param_names")} for group in load_plain(data)]


def _lockstep(own: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    found = {name: state for name, state in own.items() if name in names}
    generators = own.get(GLOBAL_GENERATORS, {}).items()
    return {**found, GLOBAL_GENERATORS: {kind: state for kind, state in generators if f"<{kind}>" in names}}


def _buffers_of(record: Record) -> dict[str, torch.Tensor]:
    return {key: from_bytes(data, dtype, shape) for key, dtype, shape, data in record.small_tensors()}
