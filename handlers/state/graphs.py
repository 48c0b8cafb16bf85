"""CUDA graphs. A capture runs an optimizer's hooks and changes nothing; a replay changes all and runs no hook.

So we note which graphs hold an update, and tell the guard before each replay. Nothing here imports torch by itself.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from ..startup.importhooks import when_imported
from ..torch_adapter import hide_from_compiler

_capturing: weakref.WeakSet[Any] = weakref.WeakSet()
_updates: weakref.WeakSet[Any] = weakref.WeakSet()
_listener: Callable[[Any, bool], None] | None = None
_updates_replayed = 0


def install() -> None:
    """Before the script runs, since it may well capture before it calls `protect`."""

    def patch(torch: Any) -> None:
        if torch.backends.cuda.is_built():
            follow(torch.cuda.CUDAGraph)

    when_imported("torch", patch)


def follow(kind: Any) -> Callable[[], None]:
    """Patch a class of graphs. Returns what stops the watch on optimizers."""
    from torch.compiler import is_dynamo_compiling
    from torch.optim.optimizer import register_optimizer_step_post_hook

    begin, end, launch = kind.capture_begin, kind.capture_end, kind.replay

    @functools.wraps(begin)
    def capture_begin(self: Any, *args: Any, **kwargs: Any) -> None:
        _capturing.add(self)  # first, since other threads must keep off from the start
        try:
            begin(self, *args, **kwargs)
        except BaseException:
            _capturing.discard(self)
            raise
        _updates.discard(self)

    @functools.wraps(end)
    def capture_end(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            end(self, *args, **kwargs)
        finally:
            _capturing.discard(self)

    @functools.wraps(launch)
    def replay(self: Any, *args: Any, **kwargs: Any) -> None:
        global _updates_replayed
        _updates_replayed += (is_update := self in _updates)
        if _listener is not None:
            _listener(self, is_update)
        launch(self, *args, **kwargs)

    hide_from_compiler(replay)
    kind.capture_begin, kind.capture_end, kind.replay = capture_begin, capture_end, replay
    return register_optimizer_step_post_hook(lambda *_: None if is_dynamo_compiling() else note_update()).remove


def is_capturing() -> bool:
    return bool(_capturing)


def note_update() -> None:
    """Any graph that is being captured holds an update."""
    if _capturing:
        _updates.update(_capturing)


def updates_replayed() -> int:
    return _updates_replayed


def before_replay(listener: Callable[[Any, bool], None] | None) -> None:
    """`listener` gets the graph, and whether it is known to hold an update. None ends that."""
    global _listener
    _listener = listener
