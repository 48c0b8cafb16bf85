"""The slot of a `torch.nn.Module`."""

from __future__ import annotations

import json
import operator
from typing import Any

import torch

from safelaunch.checkpoint import plain_key
from safelaunch.errors import MisfitError
from safelaunch.saved import Saved

from .large import Held, is_large, is_raw
from .slots import FULL_SCAN_EVERY, StatefulSlot, load, misfit
from .torch_adapter import ddp_of, module_tables, unwrap_module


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

    def capture(self) -> Any:
        self._commits += 1
        if (
            self._extras
            or ((self._commits < FULL_SCAN_EVERY or self._commits % FULL_SCAN_EVERY == 0) and self.stale())
            or not all(map(operator.is_, map(dict.get, self._homes, self._names), self._values))
        ):
            self._scan()
        # After a pass without gradients DDP skips its next broadcast of buffers, and so must a new one.
        return *self._captured, self._ddp is None or self._ddp.require_forward_param_sync

    def comparable(self) -> Any:
        return self._extras

    def regroups_gradients(self) -> bool:
        return self._ddp is not None and not self._ddp.find_unused_parameters

    def stale(self) -> str | None:
        return self.name if sum(map(len, self._tables)) != self._entries else None

    def _scan(self) -> None:
        named = self.target.state_dict(keep_vars=True)  # first, since it makes FSDP put its sharded parameters back
        self._tables = [table for module in self.target.modules() for table in module_tables(module)]
        self._entries = sum(map(len, self._tables))
        self._homes = [table for table in self._tables for _ in table]
        self._names = [name for table in self._tables for name in table]
        self._values = [value for table in self._tables for value in table.values()]
        known = set(map(id, self._values))
        state = {plain_key(key): value for key, value in named.items()}
        large, buffers, self._extras = [], [], {}
        for name, value in state.items():
            key = f"{self.name}.{name}"
            if not isinstance(value, torch.Tensor) or id(value) not in known or not is_raw(value):
                if not torch.nn.parameter.is_lazy(value):
                    self._extras[name] = value
            elif isinstance(value, torch.nn.Parameter):
                large.append(Held(key, value, "weight"))
            elif is_large(value) or not value.is_contiguous():
                large.append(Held(key, value, "buffer"))
            else:
                buffers.append((key, value))
        if any(map(torch.nn.parameter.is_lazy, state.values())):
            self._values[0] = object()  # a lazy parameter takes shape without any change to the tables
        self._captured = (json.dumps(list(named)).encode(), self._extra_slot.capture())
        large += self._extra_slot.large
        if [(item.key, id(item.tensor)) for item in large] != [(item.key, id(item.tensor)) for item in self.large]:
            self.large = large
        if [(key, id(tensor)) for key, tensor in buffers] != [(key, id(tensor)) for key, tensor in self.buffers]:
            self.buffers = buffers

    def _state_by_plain_key(self) -> dict[str, Any]:
        return {plain_key(key): value for key, value in self.target.state_dict(keep_vars=True).items()}

    def misfits(self, saved: Saved) -> list[str]:
        names, state = dict.fromkeys(map(plain_key, json.loads(saved.shared[self.name][0]))), self._state_by_plain_key()
        problems = [
            f"{self.name}.{name} is in the checkpoint but not in the script" for name in names if name not in state
        ]
        for name, value in state.items():
            key = f"{self.name}.{name}"
            if name not in names:
                problems.append(f"{key} is not in the checkpoint")
            elif name not in self._extras and not torch.nn.parameter.is_lazy(value):
                problems += filter(None, [misfit(saved, key, value)])
        return problems

    def restore(self, saved: Saved) -> None:
        extras = self._extra_slot.saved_state(saved, saved.shared[self.name][1])
        state = self.target.state_dict(keep_vars=True)
        for name, value in state.items():
            key = f"{self.name}.{plain_key(name)}"
            if plain_key(name) in extras:
                state[name] = extras[plain_key(name)]
            elif key in saved.buffers:
                state[name] = saved.buffers[key]
            elif saved.reader.entry(key) is not None:
                state[name] = load(saved, key, None if torch.nn.parameter.is_lazy(value) else value)
        try:
            # The large tensors are in place by now. This runs the module's own hooks, and does the rest.
            self.target.load_state_dict(state)
        except RuntimeError as error:
            raise MisfitError(f"`{self.name}` refused its saved state: {error}") from error
        self.reapply(saved)

    def reapply(self, saved: Saved) -> None:
        self.capture()
        if self._ddp is not None and not saved.resized:
            self._ddp.require_forward_param_sync = saved.shared[self.name][2]
        with torch.no_grad():
            for key, tensor in self.buffers:
                if key in saved.buffers:
                    tensor.copy_(saved.buffers[key])


class _Extras(StatefulSlot):
    """The entries of a module's state dict that are neither its parameters nor its buffers."""

    def state(self) -> Any:
        return self.target._extras
