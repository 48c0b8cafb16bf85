"""Tells whether a backward pass or an update has run between two moments."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable

import torch

from ..torch_adapter import version_of


class GradientWatch:
    """Watches the first and the last trained parameter of each module.

    Only the training thread may read `.grad`. A backward pass and `zero_grad` replace it without holding the GIL
    throughout, and a read on another thread, such as one that prefetches batches, then crashes the process.
    """

    def __init__(self, modules: Iterable[torch.nn.Module] = (), counts: Iterable[Callable[[], int]] = ()) -> None:
        """`counts` tell of the passes that the parameters do not show."""
        self._counts = list(counts)
        trained = ([p for p in module.parameters() if p.requires_grad] for module in modules)
        self._watched = [parameter for parameters in trained for parameter in (*parameters[:1], *parameters[-1:])]
        self.read()

    def read(self) -> object:
        """A value that each backward pass and each update changes. The caller is the training thread."""
        self._thread = threading.get_ident()
        marks = [(_mark(parameter), _mark(parameter.grad)) for parameter in self._watched]
        self._last = marks, [count() for count in self._counts]
        return self._last

    def latest(self) -> object:
        """The same value for any thread. Others than the training thread get the one that it last read."""
        return self.read() if threading.get_ident() == self._thread else self._last


def _mark(tensor: torch.Tensor | None) -> object:
    if tensor is None or torch.nn.parameter.is_lazy(tensor) or tensor.is_inference():
        return None
    return id(tensor), version_of(tensor)
