"""Keeps the garbage collector out of a call that must not run finalizers or lose the GIL.

Before Python 3.12 any allocation can start a collection, even in native code that holds a lock. Freeing a tensor
releases the GIL. If another thread then waits for that lock with the GIL in hand, the process stands still for good.
"""

from __future__ import annotations

import contextlib
import gc
import os
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")

_RARELY = 1_000_003  # allocations; a number that a script is unlikely to set itself

_lock = threading.RLock()  # or one thread would end the pause of another
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def without_gc(call: Callable[[], T]) -> T:
    with _lock:
        if not gc.isenabled():
            return call()
        try:
            gc.disable()
            return call()
        finally:
            gc.enable()


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """For work that makes lasting objects for each tensor. With many, collections would take much of its time."""
    before = gc.get_threshold()
    if raised := 0 < before[0] < _RARELY:
        gc.set_threshold(_RARELY, *before[1:])
    try:
        yield
    finally:
        if raised and gc.get_threshold()[0] == _RARELY:
            gc.set_threshold(*before)
