"""What the script's callbacks change in the model: its modules' attributes and children, and hooks.

A forward pass fills caches there too, which a resume fills again. So the modules are compared around each event.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from safelaunch import smallstate
from safelaunch.checkpoint import plain_key
from safelaunch.saved import load_plain
from safelaunch.text import some

from ...control.remarks import remark
from ...slots.base import find_tensors, same_objects
from ...slots.filling import fill_if_alike
from ...state import late
from ...state.large import is_large
from ...torch_adapter import flat_views, hook_numbers
from . import trainer_adapter as adapter
from .callback_state import is_data
from .module_view import TABLES, ModuleView, members

_NOT_WATCHED = ("on_train_begin", "on_train_end")  # a resume calls the first again, and no step follows the second
_LIBRARIES = ("transformers.", "peft.", "trl.", "accelerate.", "deepspeed.", "torch.utils.checkpoint")

_Place = tuple[str, str]  # a module's path, and an attribute


class CallbackEdits:
    """What a callback has changed is saved from then on. If one attribute cannot be, none is, and a caveat says so."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._views: dict[str, ModuleView] = {}
        self._edited: dict[_Place, Any] = {}  # the value before the first edit
        self._rebound: set[_Place] = set()  # the others were changed in place, and may be shared
        self._changed_hooks: set[int] = set()  # added to or removed from a parameter or the optimizer
        self._lost: list[str] = []
        self._watching = False

    @functools.cached_property
    def _modules(self) -> dict[str, torch.nn.Module]:
        return {plain_key(path): module for path, module in self._trainer.model.named_modules()}

    @functools.cached_property
    def _parameters(self) -> list[torch.Tensor]:
        return list(self._trainer.model.parameters())

    @functools.cached_property
    def _flat_views(self) -> set[tuple[int, str]]:
        return flat_views(self._trainer.model)

    def call_event(self, original: Callable[..., Any], event: str, *args: Any, **kwargs: Any) -> Any:
        callbacks = self._trainer.callback_handler.callbacks
        if self._watching or event in _NOT_WATCHED or not any(_handles(callback, event) for callback in callbacks):
            return original(event, *args, **kwargs)
        with self._watch():
            return original(event, *args, **kwargs)

    def _hooks(self) -> set[int]:
        optimizer = self._trainer.optimizer
        return hook_numbers(self._parameters, getattr(optimizer, "optimizer", optimizer))

    @contextlib.contextmanager
    def _watch(self) -> Iterator[None]:
        views, hooks = self._views, self._hooks()
        for path, module in self._modules.items():
            if path not in views or views[path].is_stale():
                views[path] = ModuleView(module)
        self._watching = True
        try:
            yield
        finally:
            self._watching = False
        self._changed_hooks ^= self._hooks() ^ hooks
        changes: dict[_Place, tuple[Any, bool]] = {}
        for path in [path for path, view in views.items() if view.is_stale()]:
            module = self._modules[path]
            changes |= {
                (path, n): c for n, c in views[path].changes().items() if (id(module), n) not in self._flat_views
            }
            views[path] = ModuleView(module)
        self._note(changes)

    def _note(self, changes: dict[_Place, tuple[Any, bool]]) -> None:
        """A library sets its hooks and functions again when it needs them, unless a flag says that they are there."""
        theirs = {place for place, (before, _) in changes.items() if _is_by_library(place[1], before, self._now(place))}
        for place, (before, is_rebound) in changes.items():
            if place not in theirs and not (theirs and type(self._now(place)) is bool):
                self._edited.setdefault(place, before)
                self._rebound |= {place} if is_rebound else set()

    def _now(self, place: _Place) -> Any:
        return vars(self._modules[place[0]]).get(place[1], ...)

    def capture(self) -> bytes | None:
        values, self._lost = {}, ["the hooks of a parameter or of the optimizer"] if self._changed_hooks else []
        for place, before in self._edited.items():
            value = self._now(place)
            is_table = place[1] in TABLES
            if not is_table and _can_save(value):
                values[place] = value, place in self._rebound
            elif not (_has_same_own(value, before) if is_table else value is before):
                self._lost.append(f"`{'.'.join(filter(None, ('model', *place)))}`")
        if self._lost:  # a flag must not come back without what it stands for
            remark(f"a resume will not be exact: {self.caveat()}")
            return None
        return smallstate.dumps(values, lambda _: False, None, late.tensor_bytes)[0] if values else None

    def caveat(self) -> str | None:
        if not self._lost:
            return None
        return f"a callback changed {some(sorted(self._lost))} during training; only small, plain data can be saved"

    def apply(self, captured: bytes | None) -> None:
        for name in ("_modules", "_parameters", "_flat_views"):  # on_train_begin may have replaced some
            vars(self).pop(name, None)
        self._views.clear()
        self._edited = {place: before for place, before in self._edited.items() if place[0] in self._modules}
        for place, (value, is_rebound) in (load_plain(captured) if captured else {}).items():
            if place[0] in self._modules:
                self._edited.setdefault(place, ...)
                self._rebound |= {place} if is_rebound else set()
                vars(self._modules[place[0]])[place[1]] = (
                    value if is_rebound else fill_if_alike(self._now(place), value)
                )


def _handles(callback: Any, event: str) -> bool:
    """Whether code other than transformers' own gets this event."""
    return not adapter.is_library_code(getattr(callback, event, type(callback)))


def _can_save(value: Any) -> bool:
    return is_data(value, 1) and not any(is_large(t) or t.requires_grad for _, t in find_tensors(value, ""))


def _is_machinery(value: Any) -> bool:
    if type(value) is list:
        return bool(value) and all(isinstance(item, RemovableHandle) for item in value)
    code = value.func if isinstance(value, functools.partial) else value
    is_function = callable(code) and not isinstance(code, torch.nn.Module)
    return isinstance(value, RemovableHandle) or (
        is_function and str(getattr(code, "__module__", "")).startswith(_LIBRARIES)
    )


def _has_same_own(table: Any, other: Any) -> bool:
    """Whether two tables of hooks or children differ in nothing but a library's machinery."""
    return same_objects(*([value for value in members(each) if not _is_machinery(value)] for each in (table, other)))


def _is_by_library(name: str, before: Any, now: Any) -> bool:
    if name in TABLES:
        return _has_same_own(now, before)
    is_cleared = now is ... or now is None or (type(now) is list and not now)
    return _is_machinery(before if is_cleared else now)
