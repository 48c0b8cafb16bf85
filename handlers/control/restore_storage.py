"""The storage as a restore sees it. If it keeps failing, that is this node's fault, and the script never sees it."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from safelaunch.errors import REPLACE_NODE, StorageError
from safelaunch.messages import Idle, Refused
from safelaunch.reading import Unreadable
from safelaunch.storage import FolderStorage

from . import link

T = TypeVar("T")


def end_rank(message: Refused) -> None:
    """Returns only if there is no agent."""
    if (agent := link.current()) is not None:
        agent.end.fail(message)
        agent.end.park()  # an exception could be caught by the script, which would then train from scratch
        if agent.end.is_quiet:  # it is killed with the others. If it went first, their scripts would get an error
            agent.send(Idle())
            threading.Event().wait()
        os._exit(REPLACE_NODE)


class _RestoreStorage(FolderStorage):
    def _retried(self, path: Path, read: Callable[[], T]) -> T:
        try:
            return super()._retried(path, read)
        except StorageError as error:
            end_rank(Unreadable(str(error)))
            raise

    def _pause(self, seconds: float) -> None:
        """The other ranks may be waiting for this one, and that is no hang."""
        agent = link.current()
        with agent.pulse.long_section() if agent is not None else contextlib.nullcontext():
            super()._pause(seconds)


STORAGE: FolderStorage = _RestoreStorage()
