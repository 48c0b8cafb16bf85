"""Keeps the random numbers in step when a loader that is not protected has persistent workers.

Such a loader draws a seed from torch's generator in its first iteration only. After a resume that first iteration
comes later than it did, so there its workers are started on numbers that are then given back.
"""

from __future__ import annotations

import weakref
from collections import Counter
from typing import Any

from ..startup.importhooks import when_imported

_all: weakref.WeakSet[Any] = weakref.WeakSet()
_set_up: weakref.WeakSet[Any] = weakref.WeakSet()  # made while the script was not training
_training = False
_owed: Counter[str] = Counter()


def install() -> None:
    def patch(_: Any) -> None:
        from .loader_adapter import watch_loaders

        watch_loaders(_made, _starting)

    when_imported("torch", patch)


def _made(loader: Any) -> None:
    _all.add(loader)
    if not _training:  # one that is made anew in each epoch draws its seed each time, after a resume too
        _set_up.add(loader)


def _describe(loader: Any) -> str:
    size = len(loader.dataset) if isinstance(loader.dataset, list | tuple | range) else type(loader.dataset).__name__
    return f"{size} {loader.batch_size} {loader.num_workers} {type(loader.sampler).__name__}"


def _starting(loader: Any) -> None:
    from .loader_adapter import start_workers
    from .loader_state import RandomState, generators_of, parts_of

    if loader in _set_up and _owed[key := _describe(loader)] > 0:
        _owed[key] -= 1
        with RandomState(generators_of(parts_of(loader))).lent():
            start_workers(loader)


def running() -> list[str]:
    """For a commit: the loaders whose workers have started."""
    if not _set_up:
        return []
    from .loader_adapter import has_workers

    return [*(_describe(loader) for loader in _set_up if has_workers(loader)), *_owed.elements()]


def begin(running_then: list[str]) -> None:
    """A call of `protect` begins, from a commit at which these were running."""
    global _training
    _training = False
    _set_up.update(_all)
    _owed.clear()
    _owed.update(Counter(running_then) - Counter(running()))


def note_training() -> None:
    global _training
    _training = True
