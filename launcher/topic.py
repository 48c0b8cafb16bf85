"""How an object tells others of its events, without anyone setting its fields."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, ParamSpec

P = ParamSpec("P")


class Subscription:
    """As a context manager, it is cancelled at the end of the block."""

    def __init__(self, cancel: Callable[[], object]) -> None:
        self.cancel = cancel

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.cancel()


class Topic(Generic[P]):
    """Only its owner emits. Subscribers are called at once, in the order in which they came, and must not wait."""

    def __init__(self) -> None:
        self._callbacks: dict[object, Callable[P, object]] = {}

    def subscribe(self, callback: Callable[P, object]) -> Subscription:
        key = object()
        self._callbacks = {**self._callbacks, key: callback}  # a new one, since an `emit` may be going through it

        def cancel() -> None:
            self._callbacks = {other: found for other, found in self._callbacks.items() if other is not key}

        return Subscription(cancel)

    def emit(self, *arguments: P.args, **keywords: P.kwargs) -> None:
        for callback in self._callbacks.values():
            callback(*arguments, **keywords)
