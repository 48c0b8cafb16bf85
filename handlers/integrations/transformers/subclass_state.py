"""The state that a subclass of `Trainer` keeps for itself, such as TRL's metrics and its reference model."""

from __future__ import annotations

import dis
import functools
import inspect
import io
import pickle
import types
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from safelaunch import smallstate
from safelaunch.saved import Saved, load_plain
from safelaunch.text import some

from ...control.remarks import remark
from ...slots.base import Slot
from ...slots.filling import ATOMS, fill_if_alike, refill
from ...state.kinds import has_state_dict
from ...torch_adapter import has_flat_parameters, version_of

# Each commit copies the attributes. One that is larger than this at the start is taken for a constant.
_LARGEST_AT_START, _LARGEST = 1 << 16, 1 << 20
_DATA_MODULES = {"builtins", "collections", "numpy", "random", "types", "argparse"}
_EXACT_IN_TRL = {"SFTTrainer", "DPOTrainer"}
_GENERATING_IN_TRL = {"GRPOTrainer", "RLOOTrainer"}


def _package(kind: Any) -> str:
    return str(getattr(kind, "__module__", "")).partition(".")[0]


@functools.cache
def _names_set_by(kind: type) -> frozenset[str]:
    functions = (inspect.unwrap(value) for value in vars(kind).values() if isinstance(value, types.FunctionType))
    codes = [function.__code__ for function in functions if hasattr(function, "__code__")]
    store = dis.opmap["STORE_ATTR"]
    # `dis.get_instructions` would take a tenth of a second for `Trainer`.
    return frozenset(code.co_names[number] for code in codes for number in _arguments(code.co_code, store))


def _arguments(code: bytes, wanted: int) -> Iterator[int]:
    extended = 0
    for operation, argument in zip(code[::2], code[1::2], strict=True):
        if operation == wanted:
            yield extended | argument
        extended = (extended | argument) << 8 if operation == dis.EXTENDED_ARG else 0


def _own_attributes(trainer: Any) -> dict[str, Any]:
    """Those that transformers' own classes never set. Its state is saved by name, and the rest of it is rebuilt."""
    attributes = vars(trainer)
    names = sorted(attributes.keys() - _inherited_names(trainer.__class__))
    return {name: attributes[name] for name in names if not inspect.isroutine(attributes[name])}


@functools.cache
def _inherited_names(kind: type) -> frozenset[str]:
    return frozenset(name for base in kind.__mro__ if _package(base) == "transformers" for name in _names_set_by(base))


def objects(trainer: Any) -> dict[str, object]:
    """Its modules, optimizers, generators and whatever else has a `state_dict`, by the names to protect them under."""
    known = {id(value) for value in (*trainer.model.modules(), *trainer.model.parameters(), trainer.model_wrapped)}
    known |= {id(trainer.optimizer), id(trainer.lr_scheduler)}
    found: dict[str, object] = {}
    for name, value in _own_attributes(trainer).items():
        if id(value) in known or isinstance(value, DataLoader | Dataset) or _package(type(value)) == "datasets":
            continue
        if name == "ref_model" and _trl_classes(trainer) and not getattr(trainer.args, "sync_ref_model", False):
            continue  # the script loads it again
        if isinstance(value, torch.nn.Module):
            tensors = [*value.parameters(), *value.buffers()]
            if not tensors or any(id(tensor) in known for tensor in tensors):
                continue
        if has_state_dict(value) or isinstance(value, torch.Generator):
            found[f"trainer.{name}"] = value
            known.add(id(value))
    return found


def _trl_classes(trainer: Any) -> list[str]:
    names = [kind.__name__ for kind in type(trainer).__mro__ if _package(kind) == "trl"]
    return [name for name in names if not name.lstrip("_").startswith("Base")]


def _known_limits(trainer: Any) -> list[str]:
    limits, names = [], _trl_classes(trainer)
    if _GENERATING_IN_TRL.intersection(names):
        limits.append(
            f"{names[0]} keeps generated completions between steps, and its generation engine has a state of its own; "
            "a resume generates anew, so the completions, rewards and weights after it will differ"
        )
    elif not _EXACT_IN_TRL.issuperset(names):
        limits.append(
            f"{names[0]} may keep generations or other state between steps that safelaunch does not know of; after a "
            "resume they start anew, and the weights may differ"
        )
    reference = getattr(trainer, "ref_model", None) if getattr(trainer.args, "sync_ref_model", False) else None
    if reference is not None and has_flat_parameters(reference):
        # Only a backward pass frees the gathered copy of the outermost unit, and the reference model makes none.
        limits.append(
            "under the first FSDP the reference model goes on computing with its first embeddings, whatever "
            "sync_ref_model does to them; after a resume it uses the synced ones, so losses and weights will differ"
        )
    configs = getattr(trainer.model, "peft_config", None)
    if isinstance(configs, dict) and any(config.peft_type == "ADALORA" for config in configs.values()):
        limits.append("AdaLoRA's importance scores are not saved, so after a resume it may prune other ranks")
    return limits


class _NotData(Exception):
    pass


class _DataCheck(pickle.Pickler):
    """Pickles nothing but containers, numbers, arrays, tensors, and the script's own objects that hold only those."""

    def __init__(self, packages: set[str], limit: int) -> None:
        super().__init__(self, protocol=5)
        self._packages, self._room = packages, limit

    def write(self, data: Any) -> None:
        self._take(memoryview(data).nbytes)

    def _take(self, nbytes: int) -> None:
        self._room -= nbytes
        if self._room < 0:
            raise _NotData

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
            self._take(value.numel() * value.element_size())
            return int, ()
        is_code = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        if not is_code and (_package(type(value)) not in self._packages or has_state_dict(value)):
            raise _NotData
        if isinstance(value, Dataset | types.MethodType | io.IOBase):
            raise _NotData
        return NotImplemented


class SubclassState(Slot):
    """The plain attributes of the subclass. Only those that training has changed are saved: the others are settings."""

    kind = "trainer attributes"

    def __init__(self, trainer: Any, name: str = "attributes") -> None:
        super().__init__(name)
        self._trainer = trainer
        own = {_package(kind) for kind in type(trainer).__mro__} - {"transformers", "trl"}
        self._packages = _DATA_MODULES | own | {"__main__"}
        self._as_built: dict[str, bytes] = {}  # until training changes it
        self._unsaved: dict[str, tuple[Any, Any]] = {}  # what is not data, or too large; with its `_outline`
        self._lost: set[str] = set()
        for attribute, value in _own_attributes(trainer).items():
            if (data := self._pickled(value, _LARGEST_AT_START)) is None:
                self._unsaved[attribute] = value, _outline(value)
            else:
                self._as_built[attribute] = data
        self._limits = _known_limits(trainer)
        for limit in self._limits:
            remark(f"a resume will not be exact: {limit}")

    def _pickled(self, value: Any, limit: int) -> bytes | None:
        if type(value) in ATOMS:
            return pickle.dumps(value, 5)
        value = _without_factories(value)
        try:
            _DataCheck(self._packages, limit).dump(value)
            return smallstate.dumps(value, lambda _: False)[0]
        except (_NotData, pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError):
            return None

    def capture(self) -> dict[str, bytes]:
        state = {}
        for name, value in _own_attributes(self._trainer).items():
            if (unsaved := self._unsaved.get(name)) is not None and value is unsaved[0]:
                if _outline(value) != unsaved[1]:
                    self._lose(name)
            elif (data := self._pickled(value, _LARGEST)) is None:
                self._unsaved[name] = value, _outline(value)
                if _outline(value) is not None or name in self._as_built or unsaved is not None:
                    self._lose(name)
            elif data != self._as_built.get(name):
                self._as_built[name], state[name] = b"", data
        return state

    def _lose(self, name: str) -> None:
        if not self._limits and name not in self._lost:
            self._lost.add(name)
            remark(f"a resume will not be exact: {self._reason([name])}")

    def _reason(self, names: list[str]) -> str:
        return (
            f"{type(self._trainer).__name__} changes {some([f'`{name}`' for name in names])}, which is too large to "
            "copy at each step, or not plain data; keep it in an object with state_dict() and load_state_dict()"
        )

    def caveat(self) -> str | None:
        return "\n".join([*self._limits, *([self._reason(sorted(self._lost))] if self._lost else [])]) or None

    def comparable(self) -> Any:
        return {name: load_plain(data) for name, data in self.capture().items()}

    def reapply(self, saved: Saved) -> None:
        attributes = vars(self._trainer)
        for name, data in saved.shared[self.name].items():
            attributes[name] = _refilled(attributes.get(name), load_plain(data))
            self._as_built[name] = b""
            self._unsaved.pop(name, None)


def _outline(value: Any) -> object:
    """What shows cheaply that a container or a tensor has changed. None for anything else."""
    if isinstance(value, torch.Tensor):
        return None if isinstance(value, torch.nn.Parameter) or value.is_inference() else version_of(value)
    return len(value) if _package(type(value)) in ("builtins", "collections") and hasattr(value, "__len__") else None


def _without_factories(value: Any) -> Any:
    """A `defaultdict` with a lambda does not pickle, so its items are saved, and `_refilled` puts them back."""
    if type(value) is dict or (type(value) is defaultdict and not isinstance(value.default_factory, type)):
        return {key: _without_factories(item) for key, item in value.items()}
    return value


def _refilled(present: Any, saved: Any) -> Any:
    if type(saved) is not dict or type(present) not in (dict, defaultdict):
        return fill_if_alike(present, saved)
    blank = getattr(present, "default_factory", None) or (lambda: None)
    refill(present, [(key, _refilled(present[key] if key in present else blank(), saved[key])) for key in saved])
    return present
