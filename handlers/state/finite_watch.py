"""Looks at each commit for weights that are no longer finite, and does what --on-nonfinite says."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from safelaunch import messages as m

from ..failure import capture
from ..failure.rewind import DivergedError
from ..torch_adapter import is_dtensor
from . import graphs
from .finiteness import SampleCheck, find_anywhere
from .large import LargeState

_MOST_KEPT = 4096  # numbers of one step


class FiniteWatch:
    def __init__(
        self, welcome: m.Welcome, send: Callable[[m.Message], None], call: int, modules: Sequence[torch.nn.Module]
    ) -> None:
        self._action, self._send = welcome.on_nonfinite, send
        self._replay = welcome.replay if call == max(0, len(welcome.resume) - 1) else None
        self._large: LargeState | None = None
        self._samples = SampleCheck(())
        self._reported = False
        self._own = _OwnWork(modules) if self._action == "rewind" else None
        self._used: list[int] = []  # in a replay: the batches that had been used, after each step

    @property
    def only_warns(self) -> bool:
        """Whether `check` may come after the commit has returned, on another thread."""
        return self._action == "warn" and self._replay is None

    def wants_saved(self, step: int) -> bool:
        """Whether the step after this one was not finite before, so that the job may want to come back here."""
        return self._replay == step + 1

    def check(self, large: LargeState, samples: bytes, step: int, is_copied: bool, batches: int | None) -> None:
        """Before the commit that ends `step` is recorded. Unless the action is to warn, a bad one never returns."""
        if large is not self._large:
            self._large, self._samples = large, SampleCheck(large.pieces)
        key = self._samples.find(samples)
        if key is None and self._action != "warn" and (is_copied or self._replay is not None):
            key = find_anywhere(large)
        if self._replay is not None and batches is not None:
            self._used.append(batches)
        if key is not None and self._action != "warn":
            began_here = self._own is not None and not self._own.is_finite()
            setback = m.Setback("nonfinite", used=tuple(self._used), began_here=began_here)
            capture.fail(DivergedError(f"{key} is not finite after step {step}", setback))
        if key is not None and not self._reported:
            self._send(m.NotFinite(step, key))
        self._reported = key is not None
        if self._own is not None:
            self._own.forget()
        if self._replay is not None and step >= self._replay:
            self._replay = None
            self._send(m.Replayed())

    def close(self) -> None:
        if self._own is not None:
            self._own.close()


class _OwnWork:
    """This rank's losses and first gradients of a step, from before the ranks' gradients are mixed.

    Once mixed, one rank's NaN is in every rank's weights, and nothing tells where it came from.
    """

    def __init__(self, modules: Sequence[torch.nn.Module]) -> None:
        self._numbers: list[torch.Tensor] = []
        self._hooks = []
        for module in modules:
            # The first parameter is usually the last that a backward pass reaches, so any NaN of the pass is in it.
            first = next((parameter for parameter in module.parameters() if parameter.requires_grad), None)
            if first is not None and not is_dtensor(first) and not torch.nn.parameter.is_lazy(first):
                self._hooks.append(first.register_hook(self._keep))
        original = self._original = torch.autograd.backward

        @functools.wraps(original)
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(tensors, torch.Tensor) and not torch.compiler.is_compiling():
                self._keep(tensors)
            return original(tensors, *args, **kwargs)

        self._backward = torch.autograd.backward = backward

    def _keep(self, tensor: torch.Tensor) -> None:
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if is_plain and len(self._numbers) < _MOST_KEPT and not graphs.is_capturing():
            self._numbers.append(tensor.detach().sum())

    def is_finite(self) -> bool:
        return all(bool(number.isfinite()) for number in self._numbers)

    def forget(self) -> None:
        self._numbers = []

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if torch.autograd.backward is self._backward:
            torch.autograd.backward = self._original
