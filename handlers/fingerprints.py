"""Digests of protected state, part by part, that are equal in two runs exactly if the state is."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch.utils.data import DataLoader

from safelaunch.drill import GENERATORS, UNPROTECTED, Part
from safelaunch.tensors import host_memory

from . import generators
from .large import is_raw
from .slots import Slot
from .torch_adapter import local_part

_SAMPLED = 64
_DEEPEST = 12


def take(slots: Sequence[Slot], strays: Sequence[Any] = ()) -> dict[str, Part]:
    """The state of `strays` counts too. A scheduler that was forgotten may not move the learning rate for weeks."""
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
    parts.update((f"{name}'s generator", _part(GENERATORS, state)) for name, state in generators.global_state().items())
    return parts


def _leaves(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Pickles will not do: they differ with which of the equal strings in them are one object."""
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, list | tuple):
        items = list(enumerate(value))
    elif hasattr(value, "__dict__") and " at 0x" in repr(value):
        items = list(vars(value).items())
    else:
        items = []
    if not items or depth == _DEEPEST:
        yield path, value
    for key, item in items if depth < _DEEPEST else ():
        yield from _leaves(item, f"{path}.{key}", depth + 1)


def _part(owner: str, value: Any, setting: bool = False) -> Part:
    if not isinstance(value, torch.Tensor) or not is_raw(value):
        plain: Any = sorted(map(repr, value)) if isinstance(value, set | frozenset) else value
        text = repr(plain.tolist() if type(plain).__module__ == "numpy" else plain)
        digest = xxhash.xxh3_64_hexdigest(text.encode(errors="backslashreplace"))
        return Part(
            owner, digest, steady=setting or isinstance(value, int) or owner == GENERATORS or UNPROTECTED in owner
        )
    host = local_part(value).detach().cpu().contiguous()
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
        if not any(candidate is target or _holds(target, candidate) for target in targets)
        and not hasattr(candidate, "consolidate_state_dict")  # ZeRO's state takes a collective
    ]


def lacks_loader(slots: Sequence[Slot]) -> bool:
    protected = any(slot.kind == "loader" or slot.tie() for slot in slots)
    return not protected and any(issubclass(type(candidate), DataLoader) for candidate in gc.get_objects())


def _holds(target: object, candidate: object) -> bool:
    """As a chain of schedulers holds its links, and ZeRO its optimizer."""
    if not isinstance(target, torch.optim.lr_scheduler.LRScheduler | torch.optim.Optimizer):
        return False
    values = [value for name, value in vars(target).items() if name != "optimizer"]
    return any(item is candidate for value in values for item in (value if isinstance(value, list) else [value]))
