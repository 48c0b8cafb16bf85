"""Shows the guard what a step passes to the protected modules, without changing them."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from .. import torch_adapter
from ..state import graphs

_SEQUENCES, _MAPPINGS = (list, tuple), (dict, Mapping)  # a `dict` is known without the slow abstract check
_MOST_ITEMS = 256  # every step pays for the look


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The first tensors in a batch, which may be any nest of containers and objects. Outer ones come first."""
    found, items = [], [value]
    for item in items:
        if type(item) is torch.Tensor:
            found.append(item)
        elif isinstance(item, _SEQUENCES):
            is_text = len(item) > 8 and isinstance(item[0], int | float | str)
            items += () if is_text else item[: _MOST_ITEMS - len(items)]
        elif isinstance(item, _MAPPINGS):
            items += itertools.islice(item.values(), _MOST_ITEMS - len(items))
        elif not callable(item) and not isinstance(item, torch.Tensor):
            items += itertools.islice(getattr(item, "__dict__", {}).values(), _MOST_ITEMS - len(items))
    return found


def is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


class Inputs:
    """Calls `listener(inputs)` at a step's first call of a protected module that computes gradients.

    While the listener returns True, it is also told of that module's next calls. Calls in compiled code are not seen,
    nor those that a graph captures.
    """

    def __init__(self, modules: Iterable[torch.nn.Module], listener: Callable[[Any], bool]) -> None:
        self._protected = {id(part) for module in modules for part in module.modules()}
        self._listener = listener
        self._following: Any = None

    def expect(self) -> None:
        """A step begins."""
        self._unfollow()
        if self._protected:
            torch_adapter.before_any_module(self._first_call)

    def close(self) -> None:
        self._unfollow()
        torch_adapter.before_any_module(None)

    def _unfollow(self) -> None:
        if self._following is not None:
            self._following.remove()
            self._following = None
            _followers.clear()

    def _first_call(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        protected = id(module) in self._protected or id(torch_adapter.unwrap_module(module)) in self._protected
        if protected and (args or kwargs) and not graphs.is_capturing():
            torch_adapter.before_any_module(None)
            if self._tell((args, kwargs)) and not isinstance(module, torch.jit.ScriptModule):
                _followers[id(module)] = self._tell
                self._following = module.register_forward_pre_hook(_next_call, with_kwargs=True)

    def _tell(self, inputs: Any) -> bool:
        try:
            return not graphs.is_capturing() and self._listener(inputs)
        except Exception:  # as inside `vmap`, where tensors have no memory to look at
            return False


# The hook is a plain function, since the script may copy or pickle the module that has it.
_followers: dict[int, Callable[[Any], bool]] = {}


def _next_call(module: torch.nn.Module, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling() and torch.is_grad_enabled() and (tell := _followers.get(id(module))):
        tell((args, kwargs))


def _forget_in_child() -> None:
    """A loader worker may call a protected module too, and must not speak for the rank."""
    _followers.clear()
    torch_adapter.before_any_module(None)


os.register_at_fork(after_in_child=_forget_in_child)
