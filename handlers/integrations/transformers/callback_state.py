"""The state of a `Trainer`'s callbacks: their plain attributes, and what they export."""

from __future__ import annotations

import random
import sys
import sysconfig
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from safelaunch.saved import Saved
from safelaunch.text import some

from ...control.remarks import remark
from ...slots.base import StatefulSlot, find_tensors
from ...slots.filling import ATOMS, fill_if_alike, refill
from ...state.kinds import has_state_dict
from ...state.large import is_large
from . import trainer_adapter as adapter
from .growing_lists import GrowingLists, packed, sealed_items

CALLBACKS = "callbacks"  # the slot's name
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_DEEPEST = 6
_MAPPINGS, _COLLECTIONS = (dict, OrderedDict, Counter, defaultdict), (list, tuple, set, frozenset, deque)


def is_data(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind in ATOMS:
        return True
    if kind in _MAPPINGS:
        if kind is defaultdict and depth and not isinstance(value.default_factory, type):
            return False  # a lambda does not pickle. An attribute that is one is saved as its items
        return depth < _DEEPEST and all(is_data(item, depth + 1) for item in (*value, *value.values()))
    if kind in _COLLECTIONS:
        return depth < _DEEPEST and all(is_data(item, depth + 1) for item in value)
    if isinstance(value, torch.Tensor):
        return not isinstance(value, torch.nn.Parameter)
    return kind is random.Random or (kind.__module__.startswith("numpy") and getattr(value, "dtype", None) != "O")


def _is_scripts_own(value: Any) -> bool:
    """Whether it is a helper such as a running average, whose attributes count as its owner's."""
    if type(value) is SimpleNamespace:
        return True
    if isinstance(value, type | torch.nn.Module | Dataset | DataLoader) or has_state_dict(value):
        return False
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    is_derived = any(map(adapter.is_library_code, type(value).__mro__))
    return hasattr(value, "__dict__") and bool(file) and not str(file).startswith(_INSTALLED) and not is_derived


def _callbacks(trainer: Any) -> Iterator[tuple[str, Any]]:
    """Those of transformers itself have no state unless they export one, and a tracker's is kept with its run."""
    seen: Counter[str] = Counter()
    for callback in trainer.callback_handler.callbacks:
        kind = type(callback)
        if not adapter.is_library_code(kind) or callable(getattr(kind, "state", None)):
            seen[kind.__name__] += 1
            yield kind.__name__ + (f"#{seen[kind.__name__]}" if seen[kind.__name__] > 1 else ""), callback


def _owners(name: str, owner: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    yield name, owner
    for attribute, value in list(getattr(owner, "__dict__", {}).items()) if depth < 2 else ():
        if type(value) not in ATOMS and _is_scripts_own(value):
            yield from _owners(f"{name}.{attribute}", value, depth + 1)


def _inherited(owner: Any) -> set[str]:
    """The attributes that a base class in transformers sets, such as a progress bar's count."""
    bases = [kind for kind in type(owner).__mro__ if adapter.is_library_code(kind)]
    if callable(getattr(type(owner), "state", None)):
        return set()
    return {name for base in bases for code in adapter.codes_of(base) for name in code.co_names}


class CallbackState(StatefulSlot):
    """Make it before `on_train_begin`. A number or string that is still as it was then is a setting, and not saved."""

    def __init__(self, trainer: Any, lists: GrowingLists) -> None:
        super().__init__(CALLBACKS, None)
        self._trainer, self._lists = trainer, lists
        self._as_built = {
            (name, attribute): value
            for name, owner in self._all_owners().items()
            for attribute, value in vars(owner).items()
            if type(value) in ATOMS
        }
        self._left_out = {name: _inherited(callback) for name, callback in _callbacks(trainer)}
        self._protected: set[str] = set()
        self._seen: set[tuple[str, str, type]] = set()  # the attributes that are not data
        self._late: list[str] = []
        # `state()` is asked at each commit only if it has more than the plain attributes.
        self._exporting = {
            name
            for name, callback in _callbacks(trainer)
            if any(not is_data(vars(callback).get(attribute, ...)) for attribute in _exported(callback))
        }

    def _all_owners(self) -> dict[str, Any]:
        found = (pair for name, callback in _callbacks(self._trainer) for pair in _owners(name, callback))
        return {name: owner for name, owner in found if hasattr(owner, "__dict__")}

    def objects(self) -> dict[str, object]:
        """The callbacks' own modules, generators and whatever else has a `state_dict`, to be protected by name."""
        found = self._stateful()
        self._protected = set(found)
        return found

    def _stateful(self) -> dict[str, object]:
        trainer = self._trainer
        known = {id(value) for value in (*trainer.model.modules(), *trainer.model.parameters())}
        known |= {id(value) for value in (*vars(trainer).values(), getattr(trainer.optimizer, "optimizer", None))}
        found: dict[str, object] = {}
        for name, owner in self._all_owners().items():
            for attribute, value in vars(owner).items():
                is_alias = isinstance(value, torch.nn.Module) and any(id(p) in known for p in value.parameters())
                if id(value) in known or is_alias or isinstance(value, type | DataLoader | Dataset):
                    continue
                if type(value).__module__.startswith("datasets."):
                    continue
                if isinstance(value, torch.Generator) or has_state_dict(value):
                    found[f"{name}.{attribute}"] = value
                    known.add(id(value))
        return found

    def state(self) -> dict[str, Any]:
        values: dict[str, dict[str, Any]] = {}
        sealed: dict[str, int] = {}
        exported = {}
        for name, owner in self._all_owners().items():
            own, left_out = values.setdefault(name, {}), self._left_out.get(name, ())
            for attribute, value in vars(owner).items():
                if attribute in left_out or (type(value) in ATOMS and self._is_as_built(name, attribute, value)):
                    continue
                if type(value) is list:
                    key = f"{name}.{attribute}"
                    if count := self._lists.seal(key, value, _packed_items):
                        sealed[key], value = count, value[count:]
                if is_data(value):
                    own[attribute] = dict(value) if type(value) is defaultdict else value
                elif (name, attribute, type(value)) not in self._seen:
                    self._seen.add((name, attribute, type(value)))
                    self._look_for_late_objects()
            if name in self._exporting:
                exported[name] = _exported(owner)
        return {"attributes": values, "sealed": sealed, "exported": exported}

    def _look_for_late_objects(self) -> None:
        if late := sorted(self._stateful().keys() - self._protected):
            self._late = late
            remark(f"{self.caveat()}; make it in on_train_begin")

    def caveat(self) -> str | None:
        return f"a callback made {some(self._late)} during training, so a resume lacks it" if self._late else None

    def _is_as_built(self, name: str, attribute: str, value: Any) -> bool:
        built = self._as_built.get((name, attribute), ...)
        return type(built) is type(value) and bool(built == value)

    def comparable(self) -> Any:
        """Nothing: callbacks keep clocks and paths, which differ in every run. What else is wrong shows in the rest."""

    def reapply(self, saved: Saved) -> None:
        state = self.saved_state(saved, saved.shared[self.name])
        for name, owner in self._all_owners().items():
            if (values := state["attributes"].get(name)) is None:
                continue
            present = vars(owner)
            for (other, attribute), value in self._as_built.items():
                # A hook that has run again may have changed it.
                if other == name and attribute not in values and type(present.get(attribute)) in ATOMS:
                    present[attribute] = value if attribute not in self._left_out.get(name, ()) else present[attribute]
            for attribute, value in values.items():
                if count := state["sealed"].get(key := f"{name}.{attribute}"):
                    value = sealed_items(saved, key, count) + value
                    self._lists.expect_growth(key)
                if type(present.get(attribute)) is defaultdict and type(value) is dict:
                    refill(present[attribute], list(value.items()))
                else:
                    present[attribute] = fill_if_alike(present.get(attribute), value)
            for attribute, value in state["exported"].get(name, {}).items():
                if attribute not in values:
                    setattr(owner, attribute, value)


def _exported(callback: Any) -> dict[str, Any]:
    is_exportable = any(kind.__name__ == "ExportableState" for kind in type(callback).__mro__)
    return dict(callback.state().get("attributes", {})) if is_exportable else {}


def _packed_items(items: list[Any]) -> bytes | None:
    has_large = any(is_large(tensor) for _, tensor in find_tensors(items, ""))
    return packed(items) if is_data(items) and not has_large else None
