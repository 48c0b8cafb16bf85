"""Decides which slot each argument of `protect` gets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import TypeGuard

import torch
from torch.utils.data import DataLoader

from safelaunch import frameworks
from safelaunch.checkpoint import plain_key

from ..data.loader import BareLoaderSlot, LoaderSlot, ResumableLoader
from ..state.kinds import has_state_dict
from ..torch_adapter import has_flat_parameters, unwrap_module
from .attributes import ModuleAttributes
from .base import GeneratorSlot, Slot, StatefulSlot, find_tensors
from .filling import ATOMS, children, is_fillable
from .flat_slot import FlatSlot
from .module_slot import ModuleSlot
from .optimizer_slot import OptimizerSlot
from .peers import Peers
from .value_slot import DictSlot, ListSlot, ValueSlot

_DEEPEST = 8


def make_slots(objects: Mapping[str, object]) -> list[Slot]:
    """A slot for each object. A module, an optimizer or the like that lies within plain data gets one too."""
    given = [leaf for name, value in objects.items() for leaf in _leaves(name, value)]
    seen = {id(value) for _, value in given}
    within = [found for name, value in given if not _has_own_state(value) for found in _inside(name, value, seen)]
    modules = [value for _, value in (*given, *within) if isinstance(value, torch.nn.Module)]
    parts = {id(child) for module in modules for child in module.modules() if child is not module}
    inner = [(name, value) for name, value in within if _has_own_state(value) and id(value) not in parts]
    claim = frameworks.claim({name: frameworks.unwrap(value) for name, value in (*given, *inner)})
    given += claim.added.items()

    peers = Peers()
    for name, value in (*given, *inner):
        if isinstance(value, torch.nn.Module) and any(isinstance(m, torch.jit.ScriptModule) for m in value.modules()):
            raise TypeError(
                f"`{name}` is or holds a TorchScript module, which protect() cannot follow; use torch.compile"
            )
        if _has_own_state(value):
            peers.add(name, value)
    leaves = [(name, frameworks.unwrap(value)) for name, value in (*given, *inner)]
    in_modules = {
        f"{name}.{plain_key(key)}": parameter
        for name, value in leaves
        if isinstance(value, torch.nn.Module)
        for key, parameter in unwrap_module(value).named_parameters()
    }
    trainable = {name: value for name, value in (*given, *within) if _is_trainable(value)} | in_modules
    parameter_names = {id(parameter): name for name, parameter in reversed(in_modules.items())}

    ours = [(name, value) for name, value in leaves if name not in claim.taken]
    slots = [*claim.slots, *(_make_slot(name, value, parameter_names, trainable, peers) for name, value in ours)]
    outer = len(claim.slots) + sum(name not in claim.taken for name, _ in given)
    for name, value in ours[outer - len(claim.slots) :]:
        if isinstance(value, torch.nn.Module) and (attributes := ModuleAttributes(unwrap_module(value))).owners:
            slots.append(DictSlot(f"{name}.<attributes>", attributes, peers))
    for slot in slots[outer:]:
        slot.note_within_data()
    slots += [slot for framework in frameworks.frameworks() for slot in framework.added_slots([*given, *inner])]
    peers.add_owners(slot for slot in slots if isinstance(slot, ModuleSlot | FlatSlot | OptimizerSlot))
    stateful = [slot for slot in slots if type(slot) is StatefulSlot]
    for slot in slots:
        if isinstance(slot, OptimizerSlot):
            slot.unseen.forget(tensor for other in stateful for _, tensor in find_tensors(other.state(), ""))
    # Weights are restored first, since an object whose state refers to them may compute from them as it loads.
    return sorted(slots, key=lambda slot: slot.peers is not None)


def _has_own_state(value: object) -> bool:
    return isinstance(value, ResumableLoader | torch.Generator) or has_state_dict(value)


def _is_trainable(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.nn.Parameter) or (isinstance(value, torch.Tensor) and value.requires_grad)


def _is_group(value: object) -> bool:
    """Whether a list only names several objects. Any other list is data, which the script may add to."""
    if not isinstance(value, list | tuple):
        return _has_own_state(value)
    return any(item is not None for item in value) and all(item is None or _is_group(item) for item in value)


def _leaves(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, tuple) or (isinstance(value, list) and _is_group(value)):
        for number, item in enumerate(value):
            yield from _leaves(f"{name}.{number}", item)
    elif value is not None:
        yield name, value


def _inside(name: str, data: object, seen: set[int], depth: int = 0) -> Iterator[tuple[str, object]]:
    """The tensors, and the objects with a state of their own, that plain data holds."""
    for key, value in children(data).items() if depth < _DEEPEST else ():
        # Any other key may print differently in the next process.
        if type(value) in ATOMS or id(value) in seen or not isinstance(key, str | int):
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor) or _has_own_state(value):
            yield f"{name}.{key}", value
        elif isinstance(value, DataLoader) and isinstance(data, list) and not depth:
            raise _refusal(f"{name}.{key}", value)
        else:
            yield from _inside(f"{name}.{key}", value, seen, depth + 1)


def _make_slot(
    name: str, value: object, parameter_names: dict[int, str], trainable: Mapping[str, torch.Tensor], peers: Peers
) -> Slot:
    if isinstance(value, torch.nn.Module):
        return FlatSlot(name, value) if has_flat_parameters(value) else ModuleSlot(name, value)
    if isinstance(value, torch.optim.Optimizer):
        return OptimizerSlot(name, value, parameter_names, trainable)
    if isinstance(value, ResumableLoader):
        return LoaderSlot(name, value)
    if isinstance(value, DataLoader) and hasattr(value, "state_dict"):
        return BareLoaderSlot(name, value)
    if isinstance(value, torch.Generator):
        return GeneratorSlot(name, value)
    if _has_own_state(value):
        return StatefulSlot(name, value, peers)
    if isinstance(value, MutableMapping):
        return DictSlot(name, value, peers)
    if is_fillable(value):
        return (ListSlot if isinstance(value, list) else ValueSlot)(name, value, peers)
    raise _refusal(name, value)


def _refusal(name: str, value: object) -> TypeError:
    if isinstance(value, DataLoader):
        advice = "wrap it in ResumableLoader"
    elif hasattr(value, "state_dict") or hasattr(value, "load_state_dict"):
        advice = "give it both a state_dict() and a load_state_dict() method"
    else:
        advice = "keep it in a dict, and protect that"
    return TypeError(f"`{name}` is a {type(value).__name__}, which protect() cannot restore in place; {advice}")
