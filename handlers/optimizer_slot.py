"""The slot of a `torch.optim.Optimizer`."""

from __future__ import annotations

import itertools
import json
from typing import Any

import torch

from safelaunch import smallstate
from safelaunch.tensors import dtype_named

from .large import Held, is_raw
from .slots import FULL_SCAN_EVERY, Saved, StatefulSlot, same_objects
from .torch_adapter import has_own_state_dict, is_dtensor

_STRIDE = 64

_flatten = itertools.chain.from_iterable


class OptimizerSlot(StatefulSlot):
    """Every tensor of the per-parameter state is large, however small: it changes only inside the gate."""

    def __init__(self, name: str, optimizer: torch.optim.Optimizer, parameter_names: dict[int, str]) -> None:
        super().__init__(name, optimizer)
        self._parameter_names = parameter_names
        self._custom = has_own_state_dict(optimizer)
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
        state = self.target.state_dict()
        return (
            state
            if self._custom
            else {**state, "param_groups": [{"params": g["params"]} for g in state["param_groups"]]}
        )

    def is_large(self, tensor: torch.Tensor) -> bool:
        return is_raw(tensor)

    def hold(self, key: str, tensor: torch.Tensor) -> Held:
        return Held(key, tensor, "optimizer")

    def _all_values(self) -> list[Any]:
        return list(_flatten(map(dict.values, self.target.state.values())))

    def _sample_values(self) -> list[Any]:
        return [value for parameter in self._some for value in self.target.state.get(parameter, {}).values()]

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
        return [len(self.target.state), *[len(group["params"]) for group in self.target.param_groups]]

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
                    self._some = list(self.target.state)[::_STRIDE]
                    self._values, self._some_values = values, self._sample_values()
        # A scheduler changes these between commits, so they are copied, a tensor learning rate too.
        settings = [{**group, "params": None, "param_names": None} for group in groups]
        return self._captured, smallstate.dumps(settings, lambda _: False)[0]

    def misfits(self, saved: Saved) -> list[str]:
        outline, then = self._outline(), _load_plain(saved.shared[self.name][0][2])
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
        (names, data, _), settings = saved.shared[self.name]
        keys, parameters = json.loads(names), self._parameters()
        state = smallstate.loads(data, lambda number, device: self._load(saved, keys[number], device, parameters))
        if not self._custom:
            for group, live, values in zip(
                state["param_groups"], self.target.param_groups, _load_settings(settings), strict=True
            ):
                group.update({**live, **values, "params": group["params"]})
        self.target.load_state_dict(state)
        if not self._custom:
            # `load_state_dict` casts all state to its parameter's type, which rounds fp32 moments of bf16 weights.
            for number, entries in state["state"].items():
                for name, value in entries.items():
                    if isinstance(value, torch.Tensor):
                        self.target.state[parameters[number]][name] = value
        self.reapply(saved)

    def _load(self, saved: Saved, key: str, device: str, parameters: list[torch.Tensor]) -> torch.Tensor:
        number, entry = key.removeprefix(f"{self.name}.state.").partition(".")[0], saved.reader.entry(key)
        if not number.isdigit() or int(number) >= len(parameters) or entry is None:
            return saved.load(key, device=device)
        parameter = parameters[int(number)]
        if is_dtensor(parameter) and entry.shape == parameter.shape:
            return saved.load(key, torch.empty_like(parameter, dtype=dtype_named(entry.dtype), requires_grad=False))
        # Step counters stay on the host. All else goes where its parameter is now.
        return saved.load(key, device="cpu" if device == "cpu" and not entry.shape else parameter.device)

    def reapply(self, saved: Saved) -> None:
        for group, values in zip(self.target.param_groups, _load_settings(saved.shared[self.name][1]), strict=False):
            for key, value in values.items():
                if isinstance(value, torch.Tensor) and isinstance(group.get(key), torch.Tensor):
                    group[key].copy_(value)  # a captured CUDA graph holds on to this very tensor
                else:
                    group[key] = value


def _load_plain(data: bytes) -> Any:
    return smallstate.loads(data, lambda number, device: torch.empty(0))


def _load_settings(data: bytes) -> list[dict[str, Any]]:
    return [{key: group[key] for key in group if key not in ("params", "param_names")} for group in _load_plain(data)]


def _show(name: str | None, shape: tuple[int, ...] | None) -> str:
    return f"{name or 'a tensor'} {list(shape or ())}"
