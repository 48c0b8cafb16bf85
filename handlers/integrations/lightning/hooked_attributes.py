"""The state behind an `on_save_checkpoint` that may have side effects, and so is called only when Lightning would."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from safelaunch import smallstate
from safelaunch.text import some

from ...control.remarks import remark
from ...slots.filling import ATOMS, fill_if_alike
from ...state.kinds import has_state_dict
from ...state.large import is_large
from . import lightning_adapter as adapter
from .hook_effects import names_used

HOOKED_ATTRIBUTES = "attributes of checkpoint hooks"  # their key in the saved state of the hooks
# Other slots have these, or none needs to.
_ELSEWHERE = (torch.nn.Parameter, torch.optim.Optimizer, DataLoader, Dataset)


class HookedAttributes:
    """The attributes that the hooks of `owners` name: their own, and the module's and the datamodule's."""

    def __init__(self, trainer: Any, owners: list[Any]) -> None:
        self.owners, self._trainer = owners, trainer
        self._names: set[str] = set()
        self._loaded: set[str] = set()  # those that on_load_checkpoint names
        self._out_of_reach: set[str] = set()
        for owner in owners:
            loaded, shared = names_used(owner, "on_load_checkpoint")
            self._names |= loaded | names_used(owner, "on_save_checkpoint")[0]
            self._loaded |= loaded
            self._out_of_reach |= shared
        self._names -= adapter.attributes_of_any_module(trainer) if owners else set()
        holders = {"model": trainer.lightning_module, "datamodule": trainer.datamodule}
        holders |= {getattr(owner, "state_key", "model"): owner for owner in owners}
        self._holders = {key: holder for key, holder in holders.items() if holder is not None}
        self._fit: dict[tuple[str, str, type], bool] = {}

    def announce(self) -> None:
        names = [f"`{name}`" for name in dict.fromkeys(name for _, name, _ in self._values())]
        for owner in self.owners:
            remark(
                f"{type(owner).__name__}.on_save_checkpoint may have side effects, so only Lightning calls it. For a "
                f"resume, safelaunch saves the attributes that it and on_load_checkpoint name{': ' * bool(names)}"
                f"{some(names, 8)}"
            )

    def _values(self) -> Iterator[tuple[str, str, Any]]:
        for key, holder in self._holders.items():
            for name in sorted(self._names.intersection(vars(holder))):
                value = vars(holder)[name]
                if (key, name, type(value)) not in self._fit:
                    self._fit[key, name, type(value)] = self._can_save(name, value)
                if self._fit[key, name, type(value)]:
                    yield key, name, value

    def _can_save(self, name: str, value: Any) -> bool:
        if isinstance(value, _ELSEWHERE) or value is self._trainer or any(value is h for h in self._holders.values()):
            return False
        if name not in self._loaded and type(value) not in ATOMS:  # such as a tokenizer, which the hook writes out
            return False
        try:
            smallstate.dumps(value.state_dict() if has_state_dict(value) else value, is_large)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):  # a file, say, that the hook writes to
            self._out_of_reach |= {name} & self._loaded
            return False
        return True

    def state_dict(self) -> dict[tuple[str, str], Any]:
        return {
            (key, name): value.state_dict() if has_state_dict(value) else value for key, name, value in self._values()
        }

    def load_state_dict(self, state: dict[tuple[str, str], Any]) -> None:
        for (key, name), value in state.items():
            if (holder := self._holders.get(key)) is None:
                continue
            if has_state_dict(present := vars(holder).get(name)):
                present.load_state_dict(value)
            else:
                vars(holder)[name] = fill_if_alike(present, value)

    def caveat(self) -> str | None:
        if names := [f"`{name}`" for name in sorted(self._out_of_reach)]:
            return (
                f"on_load_checkpoint sets {some(names)}, which only an on_save_checkpoint with no side effects can save"
            )
        return None

    def add_entries(self, checkpoint: dict[str, Any], state: dict[tuple[str, str], Any]) -> None:
        """For a file that Lightning would have saved: call the hooks, on copies that have the saved attributes."""
        for owner in self.owners:
            twin, key = copy.copy(owner), getattr(owner, "state_key", "model")
            saved = {name: value for (holder, name), value in state.items() if holder == key}
            vars(twin).update(vars(owner))  # copying drops a module's trainer
            vars(twin).update(
                (name, value) for name, value in saved.items() if not has_state_dict(vars(owner).get(name))
            )
            adapter.call_checkpoint_hook(self._trainer, twin, "on_save_checkpoint", checkpoint)
