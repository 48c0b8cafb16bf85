"""Gives live objects the contents of their unpickled copies, so that a script's other names for them stay good."""

from __future__ import annotations

import array
import copyreg
import dataclasses
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping, MutableSequence, MutableSet
from typing import Any

import torch

from safelaunch.tensors import overwrite

from ..state.kinds import copy_generator, is_bit_generator, is_generator

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_MAKES_BLANK = copyreg.__newobj__  # type: ignore[attr-defined]


def fill(present: Any, saved: Any, is_foreign: Callable[[Any], bool] = lambda _: False) -> Any:
    """Make `present` equal to `saved`, which is used up. Returns `present` unless it cannot be changed in place.

    Objects are matched by their place, one to one, so the aliasing that comes back is the saved one. What
    `is_foreign` accepts, below the top, has another owner and is never written to.
    """
    filling = _Filling(is_foreign)
    filling.pair(present, saved)
    return filling.settle(saved)


def fill_if_alike(present: Any, saved: Any, is_foreign: Callable[[Any], bool] = lambda _: False) -> Any:
    """`fill`, for an attribute that may hold another type of value now. Then `saved` takes its place."""
    return fill(present, saved, is_foreign) if are_alike(present, saved) else saved


def is_fillable(value: Any) -> bool:
    """Whether `fill` keeps the identity of `value`, and `value` is plainly data."""
    is_container = isinstance(value, MutableMapping | MutableSequence | MutableSet | types.SimpleNamespace)
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type) and _is_mutable_object(value)
    is_arguments = type(value).__module__ == "argparse" and type(value).__name__ == "Namespace"
    return is_container or is_record or is_arguments or _leaf_filler(value) is not None


def children(value: Any) -> Mapping[Any, Any]:
    """What a container or a plain object holds, by key, position or attribute."""
    if isinstance(value, Mapping):
        try:
            return value if isinstance(value, dict) else dict(value)
        except Exception:  # a configuration computes its items, and may have some that the script never reads
            return {}
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    state = _state_of(value) if _leaf_filler(value) is None else None
    if isinstance(state, tuple) and not hasattr(value, "__setstate__"):  # an object with `__slots__`
        return {**(state[0] or {}), **state[1]}
    return state if isinstance(state, dict) else {} if state is None else {_WHOLE_STATE: state}


_WHOLE_STATE = "<state>"  # the one child of an object whose `__getstate__` gives no dictionary


def _reduced(value: Any) -> tuple[Any, ...] | None:
    """How pickle takes apart an object that it rebuilds from a blank one. None for all others, singletons too."""
    if isinstance(value, type):
        return None
    try:
        parts = value.__reduce_ex__(5)
    except Exception:
        return None
    blank = isinstance(parts, tuple) and parts[0] is _MAKES_BLANK and len(parts[1]) == 1
    return parts if blank or isinstance(value, types.SimpleNamespace) else None


def _state_of(value: Any) -> Any:
    parts = _reduced(value)
    return parts[2] if parts is not None and len(parts) > 2 else None


def _is_mutable_object(value: Any) -> bool:
    """An object that is hashed by value stands for that value, and may be a constant that others share."""
    hashing: object = type(value).__hash__
    return _reduced(value) is not None and hashing in (None, object.__hash__)


def _fill_tensor(present: torch.Tensor, saved: torch.Tensor) -> bool:
    if present.grad_fn is not None or present.is_meta or present.layout != saved.layout:
        return False
    if isinstance(saved, torch.nn.Parameter) and not isinstance(present, torch.nn.Parameter):
        return False
    try:
        if present.shape != saved.shape and present.device.type != saved.device.type:
            present.data = saved.detach()  # a placeholder on the host
        else:
            overwrite(present, saved)
    except RuntimeError:  # they are tensors of different kinds
        return False
    if saved.requires_grad or (isinstance(saved, torch.nn.Parameter) and present.requires_grad):
        present.requires_grad_(saved.requires_grad)
    return True


def _fill_array(present: Any, saved: Any) -> bool:
    if present.dtype != saved.dtype or not present.flags.writeable:
        return False
    if present.shape != saved.shape:
        # A resize would leave any view of the array pointing at freed memory.
        return False
    present[...] = saved
    return True


def _fill_bytes(present: Any, saved: Any) -> bool:
    if getattr(present, "typecode", None) != getattr(saved, "typecode", None):
        return False
    present[:] = saved
    return True


def _leaf_filler(value: Any) -> Callable[[Any, Any], bool] | None:
    if isinstance(value, torch.Tensor):
        return _fill_tensor
    if isinstance(value, bytearray | array.array):
        return _fill_bytes
    if (numpy := sys.modules.get("numpy")) is not None and isinstance(value, numpy.ndarray):
        return _fill_array
    return copy_generator if is_generator(value) or is_bit_generator(value) else None


def are_alike(present: Any, saved: Any) -> bool:
    if isinstance(present, torch.Tensor):
        return isinstance(saved, torch.Tensor)
    if isinstance(present, deque) and isinstance(saved, deque) and present.maxlen != saved.maxlen:
        return False
    return type(present) is type(saved)


def _are_equal(present: Any, saved: Any) -> bool:
    try:
        return bool(present == saved)
    except Exception:  # they hold tensors
        return False


def _moved_items(present: Iterable[Any], saved: Iterable[Any]) -> list[tuple[Any, Any]] | None:
    """Pairs of equal items, if a sequence has only lost or shuffled them, as a queue of jobs does."""
    places: dict[bytes, list[Any]] = defaultdict(list)
    ours, theirs = ([item for item in items if type(item) not in ATOMS] for items in (present, saved))
    if len(ours) < 2 or len(theirs) > len(ours):
        return None
    try:
        for item in reversed(ours):
            places[_contents(item)].append(item)
        return [(places[_contents(item)].pop(), item) for item in theirs]
    except (IndexError, ValueError):
        return None


def _contents(item: Any, depth: int = 0) -> bytes:
    if type(item) in ATOMS:
        return repr(item).encode()
    if depth > 4 or _leaf_filler(item) is not None or not (held := children(item)):
        raise ValueError("only nests of plain values are compared")
    return repr([(key, _contents(child, depth + 1)) for key, child in held.items()]).encode()


class _Filling:
    """Pairs saved objects with live ones before it writes, since a new entry may refer to one that comes later."""

    def __init__(self, is_foreign: Callable[[Any], bool]) -> None:
        self._is_foreign = is_foreign
        self._pairs: dict[int, Any] = {}  # the live object for the id of a saved one
        self._taken: set[int] = set()
        self._settled: dict[int, Any] = {}
        self._children: dict[int, tuple[Any, Mapping[Any, Any]]] = {}  # also keeps each id from being used again

    def _children_of(self, value: Any) -> Mapping[Any, Any]:
        if id(value) not in self._children:
            self._children[id(value)] = value, dict(children(value))
        return self._children[id(value)][1]

    def pair(self, present: Any, saved: Any) -> None:
        if present is saved:
            self._settled[id(saved)] = saved
            self._taken.add(id(present))
            return
        self._pairs[id(saved)] = present
        self._taken.add(id(present))
        ours, theirs = self._children_of(present), self._children_of(saved)
        matched = _moved_items(present, saved) if isinstance(present, list | deque) else None
        for live, copy in matched or [(ours.get(key), copy) for key, copy in theirs.items()]:
            if type(copy) in ATOMS or id(copy) in self._pairs or id(live) in self._taken:
                continue
            if not are_alike(live, copy) or self._is_foreign(live) or self._is_foreign(copy):
                continue
            if not isinstance(copy, Mapping) or isinstance(copy, dict):
                self.pair(live, copy)
            elif _are_equal(live, copy):  # a configuration may be read-only
                self._settled[id(copy)] = self._pairs[id(copy)] = live
                self._taken.add(id(live))
            elif len(self._children_of(copy)) == len(copy):
                self.pair(live, copy)

    def settle(self, saved: Any) -> Any:
        """The object that takes the place of `saved`, with its final contents."""
        if type(saved) in ATOMS:
            return saved
        if id(saved) in self._settled:
            return self._settled[id(saved)]
        if id(saved) not in self._pairs and self._is_foreign(saved):
            return saved
        target = self._pairs.get(id(saved), saved)
        if (filler := _leaf_filler(saved)) is not None:
            target = target if target is saved or filler(target, saved) else saved
        elif isinstance(saved, tuple):
            target = self._settle_tuple(target, saved)
        elif isinstance(saved, MutableMapping | list | deque | MutableSet):
            self._settled[id(saved)] = target
            self._settle_container(target, saved)
        else:
            target = self._settled[id(saved)] = target if _is_mutable_object(target) else saved
            self._settle_object(target, saved)
        self._settled[id(saved)] = target
        return target

    def _settle_tuple(self, present: tuple[Any, ...], saved: tuple[Any, ...]) -> tuple[Any, ...]:
        items = [self.settle(item) for item in saved]
        for candidate in (present, saved):
            if len(candidate) == len(items) and all(a is b for a, b in zip(candidate, items, strict=True)):
                return candidate
        return type(saved)(*items) if hasattr(saved, "_fields") else type(saved)(items)

    def _settle_container(self, target: Any, saved: Any) -> None:
        if isinstance(saved, Mapping):
            items = [(self.settle(key), self.settle(value)) for key, value in self._children_of(saved).items()]
            if target is not saved or any(key not in saved or saved[key] is not value for key, value in items):
                refill(target, items)
        else:
            values = [self.settle(value) for value in saved]
            if not isinstance(target, MutableSet):
                target.clear()
                target.extend(values)
            elif target != set(values):  # the order of a set depends on its history, so an equal one is left alone
                target.clear()
                target |= set(values)
        if target is not saved and isinstance(saved, dict | list | deque | set) and hasattr(saved, "__dict__"):
            # A subclass may count or sum beside its items.
            vars(target).update({name: self.settle(value) for name, value in vars(saved).items()})

    def _settle_object(self, target: Any, saved: Any) -> None:
        before, copies = self._children_of(target), self._children_of(saved)
        state = {name: self.settle(value) for name, value in copies.items()}
        if target is saved and all(state[name] is before[name] for name in state):
            return
        for name in before.keys() - state.keys():
            if name in getattr(target, "__dict__", ()) or hasattr(type(target), name):
                object.__delattr__(target, name)
        if hasattr(target, "__setstate__"):
            target.__setstate__(state.get(_WHOLE_STATE, state))
            return
        for name, value in state.items():
            if name not in before or value is not before[name]:  # `__getstate__` may have blanked a file or a lock
                object.__setattr__(target, name, value)


def refill(target: MutableMapping[Any, Any], items: list[tuple[Any, Any]]) -> None:
    """Leave `target` with these items, in this order. It uses no method that a `Counter` or the like redefines."""
    # Sets compare as a dictionary does, and a list would compare tensors by their elements.
    if len(target) > len(items) or any({ours} != {key} for ours, (key, _) in zip(target, items, strict=False)):
        for key in list(target):
            del target[key]
    for key, value in items:
        if key not in target or target[key] is not value:
            target[key] = value
