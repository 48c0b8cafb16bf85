"""Which parameters are frozen, and which modules are in training mode."""

from __future__ import annotations

import operator
from collections.abc import Iterable

import torch

from ..torch_adapter import unwrap_module

_requires_grad, _training = operator.attrgetter("requires_grad"), operator.attrgetter("training")


class Modes:
    def __init__(self, parameters: Iterable[torch.Tensor], root: torch.nn.Module | None = None) -> None:
        self._parameters = list(parameters)
        # Flags are matched by position, so wrappers are left out: a script may resume with others.
        modules = list(root.modules()) if root is not None else []
        self._modules = [module for module in modules if unwrap_module(module) is module]
        self._wrappers = [(module, inner) for module in modules if (inner := unwrap_module(module)) is not module]

    def capture(self) -> tuple[bytes, bytes]:
        return bytes(map(_requires_grad, self._parameters)), bytes(map(_training, self._modules))

    def apply(self, captured: tuple[bytes, bytes]) -> None:
        thawed, training = captured
        if len(thawed) == len(self._parameters):
            for parameter, flag in zip(self._parameters, map(bool, thawed), strict=True):
                if parameter.requires_grad != flag and parameter.is_leaf:
                    parameter.requires_grad = flag
        if len(training) == len(self._modules):
            # Not through `train()`, which descends, and which a module may override to change its weights.
            changed = set()
            for module, flag in zip(self._modules, map(bool, training), strict=True):
                if module.training != flag:
                    module.training = flag
                    changed.add(id(module))
            for wrapper, inner in self._wrappers:
                if id(inner) in changed:
                    wrapper.training = inner.training
