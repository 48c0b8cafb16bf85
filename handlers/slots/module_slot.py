"""The slot of a `torch.nn.Module`."""

from __future__ import annotations

import json
import operator
from typing import Any

import torch

from safelaunch.checkpoint import plain_key
from safelaunch.errors import MisfitError
from safelaunch.saved import Saved

from ..state.large import Held, is_large, is_raw
from ..torch_adapter import ddp_of, module_tables, unwrap_module
from .base import FULL_SCAN_EVERY, StatefulSlot, is_script_code, load, misfit, outline_digest
from .modes import Modes
from .module_buffers import ModuleBuffers

_shape = operator.attrgetter("shape")


class ModuleSlot(StatefulSlot):
    """Parameters and big buffers are large state, and other buffers are copied at each commit.

    `state_dict` is too slow to call at every step, so it is called again only when the module's tables have changed,
    or if it holds something that is in none of them, such as extra state.
    """

    kind = "module"

    def __init__(self, name: str, module: torch.nn.Module) -> None:
        super().__init__(name, unwrap_module(module))
        # Freeing DDP just after its last backward pass can deadlock on gloo, before the last step has been saved.
        self._ddp = ddp_of(module)
        self._tables: list[dict[str, Any]] = []
        self._entries = -1
        self._commits = 0
        self._homes: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        self._extras: dict[str, Any] = {}
        self._captured: Any = None
        self._extra_slot = _Extras(name, self)
        self._wrapped = module
        self._modes = Modes(())
        self._all_buffers = ModuleBuffers(name, self.target)
        self._unlisted: dict[str, torch.Tensor] = {}
        self._resizable: list[torch.Tensor] = []
        self._shapes: list[torch.Size] = []
        self._first_outline = ""
        self._layout = b""

    def capture(self) -> Any:
        self._commits += 1
        if self._extras or self._has_changed(self._commits < FULL_SCAN_EVERY or self._commits % FULL_SCAN_EVERY == 0):
            self._scan(afresh=not self._extras)
        # After a pass without gradients DDP skips its next broadcast of buffers, and so must a new one.
        syncs = self._ddp is None or self._ddp.require_forward_param_sync
        return *self._captured, syncs, self._layout, self._modes.capture()

    def hold_weight(self, key: str, parameter: torch.Tensor) -> Held:
        """The tensor that has this rank's part of the parameter."""
        return Held(key, parameter, "weight")

    def comparable(self) -> Any:
        return self._extras

    def regroups_gradients(self) -> bool:
        return self._ddp is not None and not self._ddp.find_unused_parameters

    def stale(self) -> str | None:
        return self.name if sum(map(len, self._tables)) != self._entries else None

    def _has_changed(self, counting: bool) -> bool:
        return (
            (counting and self.stale() is not None)
            or not all(map(operator.is_, map(dict.get, self._homes, self._names), self._values))
            or list(map(_shape, self._resizable)) != self._shapes
            or self._all_buffers.woke()
        )

    def _scan_tables(self, state: dict[str, Any]) -> None:
        self._tables = [table for module in self.target.modules() for table in module_tables(module)]
        self._entries = sum(map(len, self._tables))
        self._homes = [table for table in self._tables for _ in table]
        self._names = [name for table in self._tables for name in table]
        self._values = [value for table in self._tables for value in table.values()]
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and value.is_nested and value.layout == torch.strided:
                raise TypeError(f"{self.name}.{name} is a nested tensor, which cannot be saved; keep its parts instead")
        self._first_outline = self._first_outline or outline_digest([(k, *_kind_of(v)) for k, v in state.items()])
        self._unlisted = self._all_buffers.scan(state)
        self._layout = json.dumps({"first": self._first_outline, **self._all_buffers.layout()}).encode()
        self._modes = Modes(self.target.parameters(), self._wrapped)

    def _scan(self, afresh: bool = True) -> None:
        named = self.target.state_dict(keep_vars=True)  # first, since it makes FSDP put its sharded parameters back
        state = {plain_key(key): value for key, value in named.items()}
        if afresh or self._has_changed(counting=True):
            self._scan_tables(state)
        known = set(map(id, self._values))
        large, buffers, self._extras = [], [], {}
        for name, value in (*state.items(), *self._unlisted.items()):
            key = f"{self.name}.{name}"
            if not isinstance(value, torch.Tensor) or id(value) not in known or not is_raw(value):
                if not torch.nn.parameter.is_lazy(value):
                    self._extras[name] = value
            elif isinstance(value, torch.nn.Parameter):
                large.append(self.hold_weight(key, value))
            elif is_large(value) or not value.is_contiguous():
                large.append(Held(key, value, "buffer"))
            else:
                buffers.append((key, value))
        if any(map(torch.nn.parameter.is_lazy, state.values())):
            self._values[0] = object()  # a lazy parameter takes shape without any change to the tables
        self._captured = (json.dumps(list(named)).encode(), self._extra_slot.capture())
        large += self._extra_slot.large
        # `resize_` need not move a buffer, and then nothing else would show it.
        before = dict(zip(map(id, self._resizable), self._shapes, strict=True))
        self._resizable = [*(tensor for _, tensor in buffers), *(i.tensor for i in large if i.kind == "buffer")]
        self._shapes = list(map(_shape, self._resizable))
        resized = any(before.get(id(tensor), tensor.shape) != tensor.shape for tensor in self._resizable)
        if resized or [(i.key, id(i.tensor)) for i in large] != [(i.key, id(i.tensor)) for i in self.large]:
            self.large = large
        if resized or [(key, id(t)) for key, t in buffers] != [(key, id(t)) for key, t in self.buffers]:
            self.buffers = buffers

    def runs_script_code(self) -> bool:
        methods = self.target.state_dict, self.target.load_state_dict
        return bool(self._extras) or any(map(is_script_code, methods))

    def round_trip(self) -> Any:
        return self._extra_slot.round_trip()

    def take_back(self, state: Any) -> None:
        own = self.target.state_dict(keep_vars=True)
        own.update({name: state[plain_key(name)] for name in own if plain_key(name) in state})
        self.target.load_state_dict(own)

    def _saved_layout(self, saved: Saved) -> dict[str, Any]:
        """The buffers' layout in the checkpoint. Empty for an older one."""
        captured = saved.shared[self.name]
        return dict(json.loads(captured[3])) if len(captured) > 3 else {}

    def _state_by_plain_key(self) -> dict[str, Any]:
        return {plain_key(key): value for key, value in self.target.state_dict(keep_vars=True).items()}

    def misfits(self, saved: Saved) -> list[str]:
        names, state = dict.fromkeys(map(plain_key, json.loads(saved.shared[self.name][0]))), self._state_by_plain_key()
        layout = self._saved_layout(saved)
        # If the script starts with the module that it started with then, its buffers have changed in training.
        free = self._all_buffers.placeable(layout) if layout.get("first") == self._first_outline else set()
        problems = [
            f"{self.name}.{name} is in the checkpoint but not in the script"
            for name in names
            if name not in state and name not in free
        ]
        for name, value in state.items():
            key = f"{self.name}.{name}"
            if name in free:
                continue
            if name not in names:
                problems.append(f"{key} is not in the checkpoint")
            elif name not in self._extras and not torch.nn.parameter.is_lazy(value):
                held = self.hold_weight(key, value)
                problems += filter(None, [misfit(saved, key, held.tensor, held.share)])
        return problems

    def restore(self, saved: Saved) -> None:
        extras = self._extra_slot.saved_state(saved, saved.shared[self.name][1])
        weights = set()
        for name, value in self._state_by_plain_key().items():
            key = f"{self.name}.{name}"
            if isinstance(value, torch.nn.Parameter) and name not in extras and not torch.nn.parameter.is_lazy(value):
                held = self.hold_weight(key, value)
                load(saved, key, held.tensor, share=held.share)
                weights.update([] if held.tensor is value else [name])
        placed = weights | self._all_buffers.restore(saved, self._saved_layout(saved), extras)
        state = self.target.state_dict(keep_vars=True)
        for name, value in state.items():
            key = f"{self.name}.{plain_key(name)}"
            if plain_key(name) in extras:
                state[name] = extras[plain_key(name)]
            elif plain_key(name) in placed:
                continue
            elif key in saved.buffers:
                state[name] = saved.buffers[key]
            elif saved.reader.entry(key) is not None:
                state[name] = load(saved, key, None if torch.nn.parameter.is_lazy(value) else value)
        try:
            # The tensors are in place by now. This runs the module's own hooks, and does the rest.
            self.target.load_state_dict(state)
        except RuntimeError as error:
            raise MisfitError(f"`{self.name}` refused its saved state: {error}") from error
        self.reapply(saved)

    def reapply(self, saved: Saved) -> None:
        captured = saved.shared[self.name]
        self._all_buffers.reapply(saved, self._saved_layout(saved))
        self._scan()
        if self._ddp is not None and not saved.resized:
            self._ddp.require_forward_param_sync = captured[2]
        if len(captured) > 4:
            self._modes.apply(captured[4])


def _kind_of(value: object) -> tuple[object, ...]:
    return (value.dtype, tuple(value.shape)) if isinstance(value, torch.Tensor) and is_raw(value) else ()


class _Extras(StatefulSlot):
    """The entries of a module's state dict that are neither its parameters nor its buffers."""

    def state(self) -> Any:
        return self.target._extras
