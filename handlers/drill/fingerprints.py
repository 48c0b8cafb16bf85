"""Digests of protected state, part by part, that are equal in two runs exactly if the state is."""

from __future__ import annotations

import dataclasses
import gc
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch.utils.data import DataLoader, IterableDataset

from safelaunch.drill import GENERATORS, INPUTS, UNPROTECTED, Part
from safelaunch.frameworks import unwrap
from safelaunch.tensors import host_memory

from ..slots.base import Slot
from ..state import generators
from ..state.kinds import is_generator, read_generator
from ..state.large import is_raw
from ..torch_adapter import local_part

_SAMPLED = 64
_DEEPEST = 12
_MOST_INPUTS = 32


def take(slots: Sequence[Slot], strays: Sequence[Any] = ()) -> dict[str, Part]:
    """Digests of the slots, and of the counters of unprotected `strays`, whose loss may show only much later."""
    parts: dict[str, Part] = {}
    for name in {type(stray).__name__ for stray in strays}:
        states = (_leaves(stray.state_dict(), "") for stray in strays if type(stray).__name__ == name)
        counters = sorted(
            repr([leaf for leaf in state if isinstance(leaf[1], int) or leaf[0].endswith(".step")]) for state in states
        )
        parts[f"the counters of {name}"] = _part(UNPROTECTED + name, counters)
    for slot in slots:
        tensors = [*((held.key, held.tensor) for held in slot.large), *slot.buffers]
        known = {id(tensor) for _, tensor in tensors}
        small = ((path, value) for path, value in _leaves(slot.comparable(), slot.name) if id(value) not in known)
        parts.update((path, _part(slot.name, value, ".param_groups." in path)) for path, value in (*small, *tensors))
        weights = (held for held in slot.large if is_module(slot) or isinstance(held.tensor, torch.nn.Parameter))
        parts.update((held.key, dataclasses.replace(parts[held.key], weight=True)) for held in weights)
    for owner, key, parameter in _loose_parameters(slots):
        parts[key] = dataclasses.replace(_part(owner, parameter), weight=True)
    return parts | of_generators()


def take_without_guard(slots: Sequence[Slot], strays: Sequence[Any] = ()) -> dict[str, Part]:
    """For slots that no commit captures, which do not know their tensors yet."""
    for slot in slots:
        if slot.kind != "loader":
            slot.capture()
    return take(slots, strays)


def of_generators() -> dict[str, Part]:
    return {f"{name}'s generator": _part(GENERATORS, state) for name, state in generators.global_state().items()}


def of_inputs(name: str, value: Any) -> dict[str, Part]:
    """The tensors in a batch, or in the arguments of a forward pass."""
    tensors = ((path, leaf) for path, leaf in _leaves(value, f"input.{name}") if isinstance(leaf, torch.Tensor))
    return {path: _part(INPUTS, leaf) for path, leaf in itertools.islice(tensors, _MOST_INPUTS) if is_raw(leaf)}


def is_module(slot: Slot) -> bool:
    return isinstance(getattr(slot, "target", None), torch.nn.Module)


def _loose_parameters(slots: Sequence[Slot]) -> Iterator[tuple[str, str, torch.Tensor]]:
    """Those that an optimizer trains, and that are in no protected module."""
    targets = {slot.name: getattr(slot, "target", None) for slot in slots}
    known = {id(p) for target in targets.values() if isinstance(target, torch.nn.Module) for p in target.parameters()}
    for name, target in targets.items():
        if isinstance(target, torch.optim.Optimizer):
            trained = enumerate(parameter for group in target.param_groups for parameter in group["params"])
            yield from ((name, f"{name}.params.{number}", p) for number, p in trained if id(p) not in known)


def _leaves(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each innermost value with its path. Pickles would not do: equal values can pickle differently."""
    value = _generator_state(value)
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, list | tuple):
        items = list(enumerate(value))
    elif hasattr(value, "__dict__") and not isinstance(value, torch.Tensor) and " at 0x" in repr(value):
        items = list(vars(value).items())
    else:
        items = []
    if not items or depth == _DEEPEST:
        yield path, value
    for key, item in items if depth < _DEEPEST else ():
        yield from _leaves(item, f"{path}.{key}", depth + 1)


def _generator_state(value: Any) -> Any:
    """A generator's `repr` has its address, and not its state. Other values stay as they are."""
    if not is_generator(value):
        return value
    state = read_generator(value)
    return repr(state) if isinstance(state, tuple) else state  # or each of Python's 625 numbers would be a part


def _part(owner: str, value: Any, setting: bool = False) -> Part:
    if not isinstance(value, torch.Tensor) or not is_raw(value):
        plain: Any = sorted(map(repr, value)) if isinstance(value, set | frozenset) else value
        text = repr(plain.tolist() if type(plain).__module__ == "numpy" else plain)
        digest = xxhash.xxh3_64_hexdigest(text.encode(errors="backslashreplace"))
        return Part(
            owner, digest, steady=setting or isinstance(value, int) or owner == GENERATORS or UNPROTECTED in owner
        )
    host = local_part(value).detach().cpu().resolve_conj().resolve_neg().contiguous()
    digest = xxhash.xxh3_64_hexdigest(host_memory(host))
    if not host.is_floating_point():
        return Part(owner, digest, tensor=True)
    sample = host.flatten()[:: max(1, host.numel() // _SAMPLED)][:_SAMPLED]
    return Part(owner, digest, tuple(sample.double().tolist()), torch.finfo(host.dtype).eps, True)


def regroups_gradients(slots: Sequence[Slot]) -> bool:
    return any(slot.regroups_gradients() for slot in slots)


def strays(slots: Sequence[Slot]) -> list[Any]:
    """Live schedulers, optimizers and scalers that are in no slot."""
    targets = [getattr(slot, "target", None) for slot in slots]
    kinds = torch.optim.lr_scheduler.LRScheduler | torch.optim.Optimizer | torch.amp.GradScaler
    gc.collect()
    found = [candidate for candidate in gc.get_objects() if issubclass(type(candidate), kinds)]
    return [
        candidate
        for candidate in found
        if unwrap(candidate) is candidate  # what is inside a framework's wrapper is a candidate itself
        and not any(candidate is target or _holds(target, candidate) for target in targets)
        and not hasattr(candidate, "consolidate_state_dict")  # ZeRO's state takes a collective
    ]


def live_objects(kind: type) -> list[Any]:
    return [candidate for candidate in gc.get_objects() if issubclass(type(candidate), kind)]


def lacks_loader(slots: Sequence[Slot]) -> bool:
    protected = any(slot.kind == "loader" or isinstance(getattr(slot, "target", None), DataLoader) for slot in slots)
    return not protected and bool(live_objects(DataLoader))


def has_loader_workers() -> bool:
    """Whether a loader has workers, and is of the kind that `seed_batches` takes."""
    return any(
        getattr(loader, "num_workers", 0)
        and not isinstance(loader.dataset, IterableDataset)
        and not hasattr(loader, "state_dict")
        for loader in live_objects(DataLoader)
    )


def _holds(target: object, candidate: object) -> bool:
    """Whether `target` holds `candidate`, as a chain of schedulers holds its links, and ZeRO its optimizer."""
    if not isinstance(target, torch.optim.lr_scheduler.LRScheduler | torch.optim.Optimizer):
        return False
    values = [value for name, value in vars(target).items() if name != "optimizer"]
    return any(item is candidate for value in values for item in (value if isinstance(value, list) else [value]))
