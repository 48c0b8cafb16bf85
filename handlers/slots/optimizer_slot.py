"""The slot of a `torch.optim.Optimizer`."""

from __future__ import annotations

import itertools
import json
from collections.abc import Container, Mapping
from typing import Any

import torch

from safelaunch import smallstate
from safelaunch.saved import SPLIT_SETTINGS, Saved, group_settings, load_plain
from safelaunch.tensors import dtype_named, overwrite

from ..control.remarks import remark
from ..state import late
from ..state.large import FlatShare, Held, box_of, is_raw
from ..torch_adapter import has_own_state_dict, is_dtensor, local_optimizer
from .base import FULL_SCAN_EVERY, StatefulSlot, is_script_code, load, misfit, same_objects
from .filling import fill, refill
from .modes import Modes
from .param_groups import Groups, UnseenBuffers
from .peers import storage_address

_STRIDE = 64

_flatten = itertools.chain.from_iterable


class OptimizerSlot(StatefulSlot):
    """Every tensor of the per-parameter state is large, however small: it changes only inside the gate."""

    kind = "optimizer"
    share: FlatShare | None = None  # of each parameter, and of the state that has its shape

    def __init__(
        self,
        name: str,
        optimizer: torch.optim.Optimizer,
        parameter_names: dict[int, str],
        known: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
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
        self._groups = Groups(name, optimizer, known or {})
        self._members: list[torch.Tensor] = []
        self._group_sizes: list[int] = []
        self._layout = b""
        self._loose: list[Held] = []  # the parameters that are in no protected module
        self._modes = Modes(())
        self.unseen = UnseenBuffers([p for p in self._parameters() if id(p) not in parameter_names], parameter_names)
        self._unsaved = False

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
        number = self._number_in(key) if self.share else None
        is_part = number is not None and tensor.shape == self._parameters()[number].shape
        return Held(key, tensor, "optimizer", self.share if is_part else None)

    def _number_in(self, key: str) -> int | None:
        """The number of the parameter whose state has this key."""
        number = key.removeprefix(f"{self.name}.state.").partition(".")[0]
        return int(number) if number.isdigit() and int(number) < sum(self._count()[1:]) else None

    def loose_key(self, number: int) -> str:
        """The key of a parameter that is in no protected module."""
        return f"{self.name}.params.{number}"

    def _all_values(self) -> list[Any]:
        try:
            return list(_flatten(map(dict.values, self._local.state.values())))
        except TypeError:  # some optimizers keep a counter beside the parameters' dictionaries
            return [...]

    def _sample_values(self) -> list[Any]:
        return [value for parameter in self._some for value in self._local.state.get(parameter, {}).values()]

    def _is_as_scanned(self) -> bool:
        """Whether the state has the tensors of the last scan. It mostly looks at a sample; `stale` looks at all."""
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
            before, held, loose = self.large, self._held, self._loose
            self._captured = (*super().capture(), smallstate.dumps(self._outline(), is_raw)[0])
            self._follow_members()
            self.large = before if held is self._held and loose is self._loose else [*self._held, *self._loose]
            self._values, self._sizes = None, self._count()
            if not self._custom:
                values = self._all_values()
                if all(value is None or (isinstance(value, torch.Tensor) and is_raw(value)) for value in values):
                    self._some = list(self._local.state)[::_STRIDE]
                    self._values, self._some_values = values, self._sample_values()
        # A scheduler changes these between commits, so they are copied, a tensor learning rate too.
        settings = [{**group, "params": None, "param_names": None} for group in groups]
        pickled = smallstate.dumps(settings, lambda _: False, None, late.tensor_bytes)[0]
        captured = self._captured, pickled, self._local is not self.target
        return *captured, self._layout, self._modes.capture() if self._loose else None

    def _follow_members(self) -> None:
        parameters, sizes = self._parameters(), self._count()[1:]
        if same_objects(parameters, self._members) and sizes == self._group_sizes and not self._unsaved:
            return
        self._members, self._group_sizes, self._layout = parameters, sizes, self._groups.layout()
        loose = {number: p for number, p in enumerate(parameters) if id(p) not in self._parameter_names}
        held = [Held(self.loose_key(n), p, "weight", self.share) for n, p in loose.items() if is_raw(p)]
        self._unsaved = len(held) != len(loose)
        if [(i.key, id(i.tensor)) for i in held] != [(i.key, id(i.tensor)) for i in self._loose]:
            self._loose, self._modes = held, Modes(item.tensor for item in held)

    def caveat(self) -> str | None:
        if self._unsaved or self.unseen.changed():
            text = f"`{self.name}` trains a module that has more state than plain parameters, and was not protected"
            remark(f"{text}; pass it to protect()")
            return text
        return None

    def runs_script_code(self) -> bool:
        return self._custom and is_script_code(self._local.load_state_dict)

    def take_back(self, state: Any) -> None:
        self._local.load_state_dict(state)

    def _saved_layout(self, saved: Saved) -> bytes | None:
        captured = saved.shared[self.name]
        return captured[3] if len(captured) > 3 else None

    def misfits(self, saved: Saved) -> list[str]:
        if (layout := self._saved_layout(saved)) is not None and self._groups.have_grown(layout):
            return self._groups.misfits(layout)
        outline, then = self._outline(), load_plain(saved.shared[self.name][0][2])
        if list(map(len, then)) != list(map(len, outline)):
            return [
                f"{self.name} has parameter groups of sizes {list(map(len, then))} in the checkpoint "
                f"and {list(map(len, outline))} in the script"
            ]
        problems = [
            f"parameter {number} of {self.name} is {_show(*old)} in the checkpoint and {_show(*new)} in the script"
            for number, (old, new) in enumerate(zip(_flatten(then), _flatten(outline), strict=True))
            if any(a != b and None not in (a, b) for a, b in zip(old, new, strict=True))
        ]
        present = (item for item in self._loose if saved.has_tensor(item.key))
        return problems or [
            problem for item in present if (problem := misfit(saved, item.key, item.tensor, item.share))
        ]

    def restore(self, saved: Saved) -> None:
        if (layout := self._saved_layout(saved)) is not None and self._groups.have_grown(layout):
            self._groups.regroup(layout, group_settings(saved.shared[self.name][1]))
        self._values = None
        self.capture()  # the keys of the present tensors follow the parameters' places
        for item in self._loose:
            if saved.has_tensor(item.key):  # an older checkpoint has not
                overwrite(item.tensor, load(saved, item.key, item.tensor, share=item.share))
        state, groups = self._local.state, self._local.param_groups
        entries, members = dict(state), list(groups)
        if self._custom:
            self._local.load_state_dict(self._unpickle(saved, saved.shared[self.name][0][:2], None))
        else:
            self._restore_state(saved, self._parameters())
        self._keep_identities(state, entries, groups, members)
        self._values = None
        self.reapply(saved)

    def _keep_identities(self, state: Any, entries: dict[Any, Any], groups: list[Any], members: list[Any]) -> None:
        """Put the loaded state into the dictionaries and tensors from before, which the script or a graph may hold."""
        local, weights = self._local, set(map(storage_address, self._parameters())) - {0}
        keys = list(local.state)
        old, new = ({n: found[k] for n, k in enumerate(keys) if k in found} for found in (entries, local.state))
        fill(old, new, lambda value: isinstance(value, torch.Tensor) and storage_address(value) in weights)
        refill(local.state, [(key, old[number]) for number, key in enumerate(keys)])
        if len(members) == len(local.param_groups):
            for member, group in zip(members, local.param_groups, strict=True):
                kept = {key: v for key, v in member.items() if key == "params" or isinstance(v, torch.Tensor)}
                refill(member, [(key, kept.get(key, value)) for key, value in group.items()])
            local.param_groups[:] = members
        # A class with its own way of loading may have handed the new outer ones to an optimizer that it wraps.
        if type(local).load_state_dict is torch.optim.Optimizer.load_state_dict:
            refill(state, list(local.state.items()))
            groups[:] = local.param_groups
            local.state, local.param_groups = state, groups

    def _restore_state(self, saved: Saved, parameters: list[torch.Tensor]) -> None:
        groups = self._local.param_groups
        local = {id(p): number for number, p in enumerate(_flatten(group["params"] for group in groups))}
        wanted = {number: local[id(p)] for number, p in enumerate(parameters) if id(p) in local}
        state = {}
        for captured in saved.optimizer_parts(self.name, wanted):
            for key, entries in self._unpickle(saved, captured, wanted)["state"].items():
                if key in wanted or not isinstance(key, int):
                    state[key] = entries
        packed = [{**group, "params": [local[id(p)] for p in group["params"]]} for group in groups]
        self._local.load_state_dict({"state": {wanted.get(k, k): v for k, v in state.items()}, "param_groups": packed})
        # `load_state_dict` casts all state to its parameter's type, which rounds fp32 moments of bf16 weights.
        for number in wanted.keys() & state.keys():
            self._local.state[parameters[number]] = state[number]

    def _unpickle(self, saved: Saved, captured: tuple[bytes, bytes], wanted: Container[int] | None) -> Any:
        keys, parameters = json.loads(captured[0]), self._parameters()
        weights = set(map(storage_address, parameters))
        present = {item.key: item for item in self._held if storage_address(item.tensor) not in weights}

        def resolve(position: int, device: str) -> torch.Tensor:
            key = keys[position]
            if (into := present.get(key)) is not None and misfit(saved, key, into.tensor, into.share) is None:
                return load(saved, key, into.tensor, share=into.share)
            if (number := self._number_in(key)) is None:
                return load(saved, key, device=device)
            if wanted is not None and number not in wanted:
                return torch.empty(0)
            return _load_beside(saved, key, device, parameters[number], self.share)

        return smallstate.loads(captured[1], resolve)

    def reapply(self, saved: Saved) -> None:
        captured, groups = saved.shared[self.name], self.target.param_groups
        settings = group_settings(captured[1])
        # Code above the resumed loop has run again, and may have thawed one layer more.
        del groups[len(settings) :], self._local.param_groups[len(settings) :]
        # A captured CUDA graph holds on to a tensor learning rate itself.
        present, tensors = (
            {(n, key): v for n, group in enumerate(found) for key, v in group.items() if isinstance(v, torch.Tensor)}
            for found in (groups, settings)
        )
        fill(present, tensors)
        for number, (group, values) in enumerate(zip(groups, settings, strict=False)):
            # A newer torch has defaults that the checkpoint's had not.
            for key in group.keys() - values.keys() - {"params", "param_names", *getattr(self.target, "defaults", ())}:
                del group[key]
            group.update((key, present.get((number, key), value)) for key, value in values.items())
        if len(captured) > 4 and captured[4] is not None:
            self._modes.apply(captured[4])


def _load_beside(saved: Saved, key: str, device: str, parameter: torch.Tensor, share: FlatShare | None) -> torch.Tensor:
    """Load a tensor of the parameter's state: sharded as the parameter is now, and on its device."""
    entry = saved.reader.entry(key)
    if entry is not None and (share or is_dtensor(parameter)) and tuple(entry.shape) == box_of(parameter, share)[0]:
        part = torch.empty_like(parameter, dtype=dtype_named(entry.dtype), requires_grad=False)
        return load(saved, key, part, share=share)
    is_host_counter = device == "cpu" and entry is not None and not entry.shape
    return load(saved, key, device="cpu" if is_host_counter else parameter.device)


def _show(name: str | None, shape: tuple[int, ...] | None) -> str:
    return f"{name or 'a tensor'} {list(shape or ())}"
