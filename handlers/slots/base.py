"""One slot for each protected object. It splits the object's state into large and small, and puts it back."""

from __future__ import annotations

import json
import operator
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import xxhash

from safelaunch import smallstate
from safelaunch.errors import MisfitError
from safelaunch.messages import FREE
from safelaunch.saved import Saved
from safelaunch.tensors import dtype_name, is_expanded, overwrite

from ..control.remarks import remark
from ..state import generators, late
from ..state.large import FlatShare, Held, box_of, is_large
from ..torch_adapter import is_dtensor, local_part
from .peers import Peers, place_of

# Changes of structure are rare and dear to look for. Commits look this often, and at first; a census always looks.
FULL_SCAN_EVERY = 16

_KNOWN_PACKAGES = sys.stdlib_module_names | {"numpy", "safelaunch", "torch"}


def is_script_code(code: object) -> bool:
    """Whether a class or function comes from outside the libraries whose pickling and loading we know."""
    return str(getattr(code, "__module__", "builtins")).partition(".")[0] not in _KNOWN_PACKAGES


def misfit(saved: Saved, key: str, tensor: torch.Tensor, share: FlatShare | None = None) -> str | None:
    if (entry := saved.reader.entry(key)) is not None and key not in saved.buffers:
        found = entry.dtype, entry.shape
    elif key in saved.buffers:
        found = dtype_name(saved.buffers[key].dtype), tuple(saved.buffers[key].shape)
    else:
        return f"{key} is not in the checkpoint"
    shape = tuple(tensor.shape) if share is None else box_of(tensor, share)[0]
    if found == (dtype_name(tensor.dtype), shape):
        return None
    return (
        f"{key} is {found[0]} {list(found[1])} in the checkpoint "
        f"and {dtype_name(tensor.dtype)} {list(shape)} in the script"
    )


def load(
    saved: Saved,
    key: str,
    into: torch.Tensor | None = None,
    device: str | torch.device = "cpu",
    share: FlatShare | None = None,
) -> torch.Tensor:
    """Read a large tensor, once: in place if `into` fits, or else into new memory."""
    if key not in saved.loaded:
        if into is not None and misfit(saved, key, into, share) is None:
            if is_expanded(local_part(into)):
                overwrite(into, saved.reader.read(key))
            else:
                saved.reader.read_into(key, local_part(into), box_of(into, share)[1])
            saved.loaded[key] = into
        else:
            saved.loaded[key] = saved.reader.read(key).to(device)
    return saved.loaded[key]


class Slot:
    kind = "plain"  # tells a reader of the checkpoint what `capture` returned
    within_data = False  # whether the object lies in protected data, where older checkpoints have a copy of it
    peers: Peers | None = None  # if its state may refer to other protected objects

    def __init__(self, name: str) -> None:
        self.name = name
        # A slot assigns a new list when, and only when, the tensors are others than before.
        self.large: list[Held] = []
        self.buffers: list[tuple[str, torch.Tensor]] = []

    def note_within_data(self) -> None:
        self.within_data = True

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

    def passes(self) -> int:
        """A count that each backward pass and each update raises, if the parameters do not show them."""
        return 0

    def holds_gradients(self) -> bool:
        """Whether it gathers gradients by itself, and has some that wait for an update."""
        return False

    def tie(self) -> int:
        """How closely this state is tied to its rank and world size: a value for `Inventory.tie`."""
        return FREE

    def caveat(self) -> str | None:
        """Why a resume of this object would not be exact."""
        return None

    def runs_script_code(self) -> bool:
        """Whether a restore depends on the script's own classes, so that it is worth a trial."""
        return False

    def round_trip(self) -> Any:
        """For a trial: the last captured state, as a restore would get it."""
        return None

    def take_back(self, state: Any) -> None:
        """For a trial: load what `round_trip` gave."""

    def saved_as(self, saved: Saved) -> list[str] | None:
        """The entries of the checkpoint that it is restored from. None if the checkpoint lacks it."""
        return [self.name] if self.name in saved.kinds else None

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

    def __init__(self, name: str, target: Any, peers: Peers | None = None) -> None:
        super().__init__(name)
        self.target, self.peers = target, peers
        self._held: list[Held] = []  # the large tensors of `state`
        self._data = b""  # the last pickle
        self._keys = b"[]"  # as JSON, since hundreds of strings take long to pickle at every step

    def state(self) -> Any:
        return late.state_of(self.target)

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
        # An object that is its own `state_dict` must be copied, and not named.
        peers = None if self.peers is None or self.peers.name_of(state) else self.peers
        try:
            self._data, tensors = smallstate.dumps(state, self.is_large, peers, late.tensor_bytes)
        except (pickle.PicklingError, TypeError, AttributeError, ValueError, NotImplementedError) as error:
            raise TypeError(f"the state of `{self.name}` cannot be pickled: {error}") from error
        if len(tensors) != len(self._held) or not all(map(self._is_held, tensors, self._held)):
            keys = self._name_tensors(state, tensors)
            self._keys = json.dumps(keys).encode()
            # A view of a weight is held as the weight itself, so that a checkpoint has it once.
            tensors = [self.peers.original(tensor) for tensor in tensors] if self.peers else tensors
            self.large = self._held = [self.hold(key, tensor) for key, tensor in zip(keys, tensors, strict=True)]
        return self._keys, self._data

    def runs_script_code(self) -> bool:
        if self.peers is None:  # a framework's state, which may be dear or unsafe to ask for again
            return False
        return is_script_code(self.target.load_state_dict) or self._pickles_script_code()

    def _pickles_script_code(self) -> bool:
        sighting = _Sighting(self.peers)
        smallstate.dumps(self.state(), lambda _: True, sighting)
        return sighting.script_code

    def round_trip(self) -> Any:
        return self._loads(self._data, lambda number, _: self._held[number].tensor)

    def take_back(self, state: Any) -> None:
        self.apply(state)

    def _loads(self, data: bytes, resolve: smallstate.Resolve) -> Any:
        if self.peers is None:
            return smallstate.loads(data, resolve)
        return smallstate.loads(data, resolve, named=self.peers.named, linked=self.peers.linked)

    def _is_held(self, tensor: torch.Tensor, held: Held) -> bool:
        """Whether `tensor` is the held one or an equal view, which a module's `state_dict` makes anew each time."""
        if tensor is held.tensor:
            return True
        return place_of(tensor) == place_of(held.tensor)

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
        return self._loads(captured[1], lambda number, device: self.load_large(saved, keys[number], device))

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


class _Sighting:
    """Notes whether a pickler meets any class or function of the script's."""

    def __init__(self, peers: Peers | None) -> None:
        self._peers, self.script_code = peers, False

    def name_of(self, value: object) -> str | None:
        if self._peers is not None and (name := self._peers.name_of(value)):
            return name
        self.script_code |= is_script_code(value if callable(value) else type(value))
        return None

    def link_of(self, tensor: torch.Tensor) -> None:
        return None


def outline_digest(outline: object) -> str:
    """Tells whether a script builds an object as it did before. Then all that differs in a checkpoint is growth."""
    return xxhash.xxh3_64_hexdigest(repr(outline).encode())


def same_objects(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def find_tensors(tree: Any, path: str, above: tuple[int, ...] = ()) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(tree, torch.Tensor):
        yield path, tree
    elif isinstance(tree, Mapping | list | tuple) and id(tree) not in above:
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from find_tensors(value, f"{path}.{key}", (*above, id(tree)))
