"""The slot of a `torch.optim.Optimizer`."""

from __future__ import annotations

import itertools
import json
from collections.abc import Container
from typing import Any

import torch

from safelaunch import smallstate
from safelaunch.saved import SPLIT_SETTINGS, Saved, group_settings, load_plain
from safelaunch.tensors import dtype_named

from .large import Held, is_raw
from .slots import FULL_SCAN_EVERY, StatefulSlot, load, same_objects
from .torch_adapter import has_own_state_dict, is_dtensor, local_optimizer

_STRIDE = 64

_flatten = itertools.chain.from_iterable


class OptimizerSlot(StatefulSlot):
    """Every tensor of the per-parameter state is large, however small: it changes only inside the gate."""

    kind = "optimizer"

    def __init__(self, name: str, optimizer: torch.optim.Optimizer, parameter_names: dict[int, str]) -> None:
        super().__init__(name, optimizer)
        self._parameter_names = parameter_names
        self._local = local_optimizer(optimizer)
        self._custom = has_own_state_dict(self._local)
        self._values: list[Any] | None = None  # None: the state holds more than tensors, so it is pickled each time
        self._some: list[torch.Tensor] = []
        self._some_values: list[Any] = []
        self._sizes: list[int] = []
        self._commits = 0
        self._erratic = False
        self._captured: Any = None

    def _parameters(self) -> list[torch.Tensor]:
        return list(_flatten(group["params"] for group in self.target.param_groups))

    def _outline(self) -> list[list[tuple[str | None, tuple[int, ...] | None]]]:
        """Each group's parameters. State is matched to them by position, so their order must not change."""
        return [
            [(self._parameter_names.get(id(p)), tuple(p.shape) if is_raw(p) else None) for p in group["params"]]
            for group in self.target.param_groups
        ]

    def state(self) -> Any:
        if self._custom:
            return self._local.state_dict()
        numbers = {id(parameter): number for number, parameter in enumerate(self._parameters())}
        return {
            "state": {numbers.get(id(key), key): entries for key, entries in self._local.state.items()},
            "param_groups": [
                {"params": [numbers[id(p)] for p in group["params"]]} for group in self.target.param_groups
            ],
            SPLIT_SETTINGS: True,
        }

    def comparable(self) -> Any:
        groups = [{**group, "params": None, "param_names": None} for group in self.target.param_groups]
        return {**self.state(), "param_groups": groups}

    def is_large(self, tensor: torch.Tensor) -> bool:
        return is_raw(tensor)

    def hold(self, key: str, tensor: torch.Tensor) -> Held:
        return Held(key, tensor, "optimizer")

    def _all_values(self) -> list[Any]:
        return list(_flatten(map(dict.values, self._local.state.values())))

    def _sample_values(self) -> list[Any]:
        return [value for parameter in self._some for value in self._local.state.get(parameter, {}).values()]

    def _is_as_scanned(self) -> bool:
        """Cheap, and right whenever the parameters' states change together. `stale` covers the rest."""
        self._commits += 1
        if self._values is None or self._sizes != self._count():
            return False
        if self._erratic or self._commits <= FULL_SCAN_EVERY or self._commits % FULL_SCAN_EVERY == 0:
            unchanged = self.stale() is None
            self._erratic |= not unchanged  # it replaces tensors as it goes, maybe only some, so all are looked at
            return unchanged
        return same_objects(self._sample_values(), self._some_values)

    def _count(self) -> list[int]:
        return [len(self._local.state), *[len(group["params"]) for group in self.target.param_groups]]

    def stale(self) -> str | None:
        return None if self._values is None or same_objects(self._all_values(), self._values) else self.name

    def capture(self) -> Any:
        groups = self.target.param_groups
        if not self._is_as_scanned():
            self._captured = (*super().capture(), smallstate.dumps(self._outline(), is_raw)[0])
            self._values, self._sizes = None, self._count()
            if not self._custom:
                values = self._all_values()
                if all(value is None or (isinstance(value, torch.Tensor) and is_raw(value)) for value in values):
                    self._some = list(self._local.state)[::_STRIDE]
                    self._values, self._some_values = values, self._sample_values()
        # A scheduler changes these between commits, so they are copied, a tensor learning rate too.
        settings = [{**group, "params": None, "param_names": None} for group in groups]
        return self._captured, smallstate.dumps(settings, lambda _: False)[0], self._local is not self.target

    def misfits(self, saved: Saved) -> list[str]:
        outline, then = self._outline(), load_plain(saved.shared[self.name][0][2])
        if list(map(len, then)) != list(map(len, outline)):
            return [
                f"{self.name} has parameter groups of sizes {list(map(len, then))} in the checkpoint "
                f"and {list(map(len, outline))} in the script"
            ]
        return [
            f"parameter {number} of {self.name} is {_show(*old)} in the checkpoint and {_show(*new)} in the script"
            for number, (old, new) in enumerate(zip(_flatten(then), _flatten(outline), strict=True))
            if any(a != b and None not in (a, b) for a, b in zip(old, new, strict=True))
        ]

    def restore(self, saved: Saved) -> None:
        parameters = self._parameters()
        if self._custom:
            self._local.load_state_dict(self._unpickle(saved, saved.shared[self.name][0][:2], None))
        else:
            self._restore_state(saved, parameters)
        self.reapply(saved)

    def _restore_state(self, saved: Saved, parameters: list[torch.Tensor]) -> None:
        groups = self._local.param_groups
        local = {id(p): number for number, p in enumerate(_flatten(group["params"] for group in groups))}
        wanted = {number: local[id(p)] for number, p in enumerate(parameters) if id(p) in local}
        state = {}
        for captured in saved.optimizer_parts(self.name):
            for key, entries in self._unpickle(saved, captured, wanted)["state"].items():
                if key in wanted or not isinstance(key, int):
                    state[key] = entries
        packed = [{**group, "params": [local[id(p)] for p in group["params"]]} for group in groups]
        self._local.load_state_dict({"state": {wanted.get(k, k): v for k, v in state.items()}, "param_groups": packed})
        # `load_state_dict` casts all state to its parameter's type, which rounds fp32 moments of bf16 weights.
        for number in wanted.keys() & state.keys():
            live = self._local.state[parameters[number]]
            live.update((name, value) for name, value in state[number].items() if isinstance(value, torch.Tensor))

    def _unpickle(self, saved: Saved, captured: tuple[bytes, bytes], wanted: Container[int] | None) -> Any:
        keys, parameters = json.loads(captured[0]), self._parameters()

        def resolve(position: int, device: str) -> torch.Tensor:
            number = keys[position].removeprefix(f"{self.name}.state.").partition(".")[0]
            if not number.isdigit() or int(number) >= len(parameters):
                return load(saved, keys[position], device=device)
            if wanted is not None and int(number) not in wanted:
                return torch.empty(0)
            return _load_beside(saved, keys[position], device, parameters[int(number)])

        return smallstate.loads(captured[1], resolve)

    def reapply(self, saved: Saved) -> None:
        for group, values in zip(self.target.param_groups, group_settings(saved.shared[self.name][1]), strict=False):
            for key, value in values.items():
                if isinstance(value, torch.Tensor) and isinstance(group.get(key), torch.Tensor):
                    group[key].copy_(value)  # a captured CUDA graph holds on to this very tensor
                else:
                    group[key] = value


def _load_beside(saved: Saved, key: str, device: str, parameter: torch.Tensor) -> torch.Tensor:
    """Load a tensor of the parameter's state: sharded as the parameter is now, and on its device."""
    entry = saved.reader.entry(key)
    if entry is not None and is_dtensor(parameter) and entry.shape == parameter.shape:
        return load(saved, key, torch.empty_like(parameter, dtype=dtype_named(entry.dtype), requires_grad=False))
    is_host_counter = device == "cpu" and entry is not None and not entry.shape
    return load(saved, key, device="cpu" if is_host_counter else parameter.device)


def _show(name: str | None, shape: tuple[int, ...] | None) -> str:
    return f"{name or 'a tensor'} {list(shape or ())}"
