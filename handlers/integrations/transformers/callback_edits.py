"""What the script's callbacks change in the model's modules: any attribute, and the tables of hooks and children.

A forward pass fills caches there too, which a resume fills again. So the modules are compared around each event.
"""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from safelaunch import smallstate
from safelaunch.checkpoint import plain_key
from safelaunch.saved import load_plain
from safelaunch.text import some

from ...control.remarks import remark
from ...slots.base import find_tensors
from ...slots.filling import fill_if_alike
from ...state import late
from ...state.large import is_large
from ...torch_adapter import module_tables, version_of
from . import trainer_adapter as adapter
from .callback_state import is_data
from .changed_attributes import differs

_OF_EVERY_MODULE = vars(torch.nn.Module())
_TABLES = {name for name, value in _OF_EVERY_MODULE.items() if isinstance(value, dict)}
_CONTAINERS = {dict, OrderedDict, defaultdict, list, set}
_NOT_WATCHED = ("on_train_begin", "on_train_end")  # a resume calls the first again, and no step follows the second


class _ModuleView:
    """A module's attributes, the containers among them, and copies of both."""

    def __init__(self, module: torch.nn.Module) -> None:
        own, protected = vars(module), set(map(id, module_tables(module)[:2]))
        watched = {
            n: v for n, v in own.items() if (n in _TABLES or n not in _OF_EVERY_MODULE) and id(v) not in protected
        }
        self._containers = {name: value for name, value in watched.items() if type(value) in _CONTAINERS}
        self._tensors = {n: v for n, v in watched.items() if isinstance(v, torch.Tensor) and not v.is_inference()}
        self._versions = list(map(version_of, self._tensors.values()))
        self._live = own, self._containers
        self._copies = dict(own), {name: value.copy() for name, value in self._containers.items()}

    def is_stale(self) -> bool:
        if self._tensors and list(map(version_of, self._tensors.values())) != self._versions:
            return True
        return differs(self._live, self._copies)

    def changes(self) -> dict[str, Any]:
        """The names that have changed, each with its earlier value, or with `...` if that is not known."""
        now, (then, containers) = self._live[0], self._copies
        found = {
            name: then.get(name, ...)
            for name in (now.keys() | then.keys()) - _OF_EVERY_MODULE.keys()
            if differs(now.get(name, ...), then.get(name, ...))
        }
        found.update((name, old) for name, old in containers.items() if differs(self._containers[name], old))
        versions = zip(self._tensors.items(), self._versions, strict=True)
        found.update((name, ...) for (name, tensor), version in versions if version_of(tensor) != version)
        return found


class CallbackEdits:
    """What a callback has changed is saved from then on. If one attribute cannot be, none is, and a caveat says so."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._views: dict[str, _ModuleView] = {}
        self._edited: dict[tuple[str, str], Any] = {}  # by module and name, the value before the first edit
        self._lost: list[str] = []
        self._watching = False

    @functools.cached_property
    def _modules(self) -> dict[str, torch.nn.Module]:
        return {plain_key(path): module for path, module in self._trainer.model.named_modules()}

    def call_event(self, original: Callable[..., Any], event: str, *args: Any, **kwargs: Any) -> Any:
        callbacks = self._trainer.callback_handler.callbacks
        if self._watching or event in _NOT_WATCHED or not any(_handles(callback, event) for callback in callbacks):
            return original(event, *args, **kwargs)
        with self._watch():
            return original(event, *args, **kwargs)

    @contextlib.contextmanager
    def _watch(self) -> Iterator[None]:
        views = self._views
        for path, module in self._modules.items():
            if path not in views or views[path].is_stale():
                views[path] = _ModuleView(module)
        self._watching = True
        try:
            yield
        finally:
            self._watching = False
        for path in [path for path, view in views.items() if view.is_stale()]:
            for name, before in views[path].changes().items():
                self._edited.setdefault((path, name), before)
            views[path] = _ModuleView(self._modules[path])

    def capture(self) -> bytes | None:
        values, self._lost = {}, []
        for (path, name), before in self._edited.items():
            value = vars(self._modules[path]).get(name, ...)
            if name not in _TABLES and _can_save(value):
                values[path, name] = value
            elif differs(value, before):
                self._lost.append(f"`{f'model.{path}' if path else 'model'}.{name}`")
        if self._lost:  # a flag must not come back without what it stands for
            remark(f"a resume will not be exact: {self.caveat()}")
            return None
        return smallstate.dumps(values, lambda _: False, None, late.tensor_bytes)[0] if values else None

    def caveat(self) -> str | None:
        if not self._lost:
            return None
        return f"a callback changed {some(sorted(self._lost))} during training, which is large or not plain data"

    def apply(self, captured: bytes | None) -> None:
        vars(self).pop("_modules", None)  # on_train_begin may have replaced some
        self._views.clear()
        self._edited = {place: before for place, before in self._edited.items() if place[0] in self._modules}
        for (path, name), value in (load_plain(captured) if captured else {}).items():
            if path in self._modules:
                own = vars(self._modules[path])
                self._edited.setdefault((path, name), own.get(name, ...))
                own[name] = fill_if_alike(own.get(name), value)


def _handles(callback: Any, event: str) -> bool:
    """Whether code other than transformers' own gets this event."""
    return not adapter.is_library_code(getattr(callback, event, type(callback)))


def _can_save(value: Any) -> bool:
    return is_data(value) and not any(is_large(t) or t.requires_grad for _, t in find_tensors(value, ""))
