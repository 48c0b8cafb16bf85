"""One slot for each protected object. It splits the object's state into large and small, and puts it back."""

from __future__ import annotations

import json
import operator
import pickle
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from safelaunch import smallstate
from safelaunch.errors import MisfitError
from safelaunch.messages import FREE
from safelaunch.saved import Saved
from safelaunch.tensors import dtype_name

from . import generators
from .large import Held, is_large, is_raw
from .link import remark
from .torch_adapter import is_dtensor, local_offsets, local_part

# Changes of structure are rare and dear to look for. Commits look this often, and at first; a census always looks.
FULL_SCAN_EVERY = 16


def misfit(saved: Saved, key: str, tensor: torch.Tensor) -> str | None:
    if (entry := saved.reader.entry(key)) is not None and key not in saved.buffers:
        found = entry.dtype, entry.shape
    elif key in saved.buffers:
        found = dtype_name(saved.buffers[key].dtype), tuple(saved.buffers[key].shape)
    else:
        return f"{key} is not in the checkpoint"
    if found == (dtype_name(tensor.dtype), tuple(tensor.shape)):
        return None
    return (
        f"{key} is {found[0]} {list(found[1])} in the checkpoint "
        f"and {dtype_name(tensor.dtype)} {list(tensor.shape)} in the script"
    )


def load(saved: Saved, key: str, into: torch.Tensor | None = None, device: str | torch.device = "cpu") -> torch.Tensor:
    """Read a large tensor, once: in place if `into` fits, or else into new memory."""
    if key not in saved.loaded:
        if into is not None and misfit(saved, key, into) is None:
            saved.reader.read_into(key, local_part(into), local_offsets(into))
            saved.loaded[key] = into
        else:
            saved.loaded[key] = saved.reader.read(key).to(device)
    return saved.loaded[key]


class Slot:
    kind = "plain"  # tells a reader of the checkpoint what `capture` returned

    def __init__(self, name: str) -> None:
        self.name = name
        # A slot assigns a new list when, and only when, the tensors are others than before.
        self.large: list[Held] = []
        self.buffers: list[tuple[str, torch.Tensor]] = []

    def capture(self) -> Any:
        """Bring `large` and `buffers` up to date, and return the small state that any rank could supply."""
        return None

    def capture_own(self) -> Any:
        """The small state that no other rank can supply."""
        return None

    def stale(self) -> str | None:
        """For a census: the name of anything that has been replaced and that `capture` may have missed."""
        return None

    def drawn_from(self) -> Any:
        """The part of `capture_own` that is the same on ranks that draw the same numbers."""
        return self.capture_own()

    def comparable(self) -> Any:
        """Its small state, as values that are equal in two runs that went alike."""
        return self.capture_own()

    def regroups_gradients(self) -> bool:
        return False

    def tie(self) -> int:
        """As in `Inventory`."""
        return FREE

    def caveat(self) -> str | None:
        """Why a resume of this object would not be exact."""
        return None

    def misfits(self, saved: Saved) -> list[str]:
        return []

    def restore(self, saved: Saved) -> None:
        self.reapply(saved)

    def reapply(self, saved: Saved) -> None:
        """Put the small state back."""


class GeneratorSlot(Slot):
    kind = "generator"

    def __init__(self, name: str, generator: torch.Generator) -> None:
        super().__init__(name)
        self._generator = generator

    def capture_own(self) -> bytes:
        return generators.generator_state(self._generator)

    def reapply(self, saved: Saved) -> None:
        if (state := saved.borrowed.get(self.name, saved.own.get(self.name))) is not None:
            generators.set_generator_state(self._generator, state)
        else:
            remark(f"on a rank that is new, or whose node was lost, `{self.name}` has the seed that the script gave it")


class StatefulSlot(Slot):
    """Anything with `state_dict` and `load_state_dict`."""

    kind = "stateful"

    def __init__(self, name: str, target: Any) -> None:
        super().__init__(name)
        self.target = target
        self._keys = b"[]"  # as JSON, since hundreds of strings take long to pickle at every step

    def state(self) -> Any:
        return self.target.state_dict()

    def comparable(self) -> Any:
        return self.state()

    def apply(self, state: Any) -> None:
        self.target.load_state_dict(state)

    def hold(self, key: str, tensor: torch.Tensor) -> Held:
        return Held(key, tensor, "weight" if isinstance(tensor, torch.nn.Parameter) else "other")

    def is_large(self, tensor: torch.Tensor) -> bool:
        return is_large(tensor)

    def capture(self) -> tuple[bytes, bytes]:
        state = self.state()
        try:
            data, tensors = smallstate.dumps(state, self.is_large)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise TypeError(f"the state of `{self.name}` cannot be pickled: {error}") from error
        if len(tensors) != len(self.large) or not all(map(self._is_held, tensors, self.large)):
            keys = self._name_tensors(state, tensors)
            self._keys = json.dumps(keys).encode()
            self.large = [self.hold(key, tensor) for key, tensor in zip(keys, tensors, strict=True)]
        return self._keys, data

    def _is_held(self, tensor: torch.Tensor, held: Held) -> bool:
        """A module's `state_dict` makes new views of its parameters each time."""
        if tensor is held.tensor:
            return True
        new, old = local_part(tensor), local_part(held.tensor)
        return new.data_ptr() == old.data_ptr() and (new.dtype, new.shape, new.stride()) == (
            old.dtype,
            old.shape,
            old.stride(),
        )

    def _name_tensors(self, state: Any, tensors: list[torch.Tensor]) -> tuple[str, ...]:
        paths: dict[int, str] = {}
        for path, tensor in find_tensors(state, self.name):
            paths.setdefault(id(tensor), path)
        keys: dict[str, None] = {}
        for number, tensor in enumerate(tensors):
            path = paths.get(id(tensor), "")
            keys[path if path and path not in keys else f"{self.name}.#{number}"] = None
        return tuple(keys)

    def misfits(self, saved: Saved) -> list[str]:
        keys = json.loads(saved.shared[self.name][0])
        present = (item for item in self.large if item.key in keys and is_dtensor(item.tensor))
        return [problem for item in present if (problem := misfit(saved, item.key, item.tensor))]

    def saved_state(self, saved: Saved, captured: tuple[bytes, bytes]) -> Any:
        keys = json.loads(captured[0])
        return smallstate.loads(captured[1], lambda number, device: self.load_large(saved, keys[number], device))

    def load_large(self, saved: Saved, key: str, device: str) -> torch.Tensor:
        # The present tensor may share its memory with another object's, as a copy of the best weights that has not
        # been made yet. So only a DTensor, which nothing else could describe, is filled in place.
        live = next((item.tensor for item in self.large if item.key == key and is_dtensor(item.tensor)), None)
        return load(saved, key, live, device)

    def restore(self, saved: Saved) -> None:
        try:
            self.reapply(saved)
        except (KeyError, ValueError, RuntimeError) as error:
            raise MisfitError(f"`{self.name}` refused its saved state: {type(error).__name__}: {error}") from error

    def reapply(self, saved: Saved) -> None:
        self.apply(self.saved_state(saved, saved.shared[self.name]))


class DictSlot(StatefulSlot):
    """A plain dictionary. Its tensors and inner dictionaries are filled in place, so other references stay good."""

    # Addresses of the modules' memory. `{"best": model.state_dict()}` starts out as views of the live weights.
    foreign: frozenset[int] = frozenset()

    def state(self) -> Any:
        return dict(self.target)

    def apply(self, state: Any) -> None:
        views = {id(tensor) for _, tensor in find_tensors(self.target, "") if storage_address(tensor) in self.foreign}
        _merge(self.target, state, views)


def _merge(target: MutableMapping[Any, Any], state: Mapping[Any, Any], filled: set[int]) -> None:
    for key, value in state.items():
        present = target.get(key)
        if id(present) in filled:  # such a view, or one object under two keys, as from `dict.fromkeys`
            target[key] = value
        elif isinstance(present, MutableMapping) and isinstance(value, Mapping):
            filled.add(id(present))
            _merge(present, value, filled)
        elif type(present) is list and type(value) is list:
            filled.add(id(present))
            items = dict(enumerate(present[: len(value)]))
            _merge(items, dict(enumerate(value)), filled)
            present[:] = items.values()
        elif _same_kind(present, value):
            filled.add(id(present))
            with torch.no_grad():
                target[key].copy_(value)
        else:
            target[key] = value


def _same_kind(present: Any, value: Any) -> bool:
    return (
        isinstance(present, torch.Tensor)
        and isinstance(value, torch.Tensor)
        and (present.shape, present.dtype, present.layout) == (value.shape, value.dtype, value.layout)
    )


def storage_address(tensor: torch.Tensor) -> int:
    return local_part(tensor).untyped_storage().data_ptr() if is_raw(tensor) else 0


def same_objects(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def find_tensors(tree: Any, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(tree, torch.Tensor):
        yield path, tree
    elif isinstance(tree, Mapping | list | tuple):
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from find_tensors(value, f"{path}.{key}")
