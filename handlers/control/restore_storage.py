"""The storage as a restore sees it. If it keeps failing, that is this node's fault, and the script never sees it."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from safelaunch.errors import REPLACE_NODE, StorageError
from safelaunch.folder_storage import FILE_SYSTEM, FolderStorage
from safelaunch.locations import BucketPath
from safelaunch.messages import Idle, Refused
from safelaunch.reading import Unreadable
from safelaunch.relay import RelayedStorage
from safelaunch.storage import OpenFile, Storage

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


@contextlib.contextmanager
def _ending_on_errors() -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        end_rank(Unreadable(str(error)))
        raise


class _RestoreStorage(FolderStorage):
    def _retried(self, path: Path, read: Callable[[], T]) -> T:
        with _ending_on_errors():
            return super()._retried(path, read)

    def _pause(self, seconds: float) -> None:
        with link.long_section():  # the other ranks may be waiting for this one, and that is no hang
            super()._pause(seconds)


class _RestoreBucket(RelayedStorage):
    def get(self, path: Path, start: int = 0, length: int | None = None) -> bytes:
        with _ending_on_errors():
            return super().get(path, start, length)

    def size(self, path: Path) -> int:
        with _ending_on_errors():
            return super().size(path)

    def list(self, folder: Path) -> Sequence[str]:
        with _ending_on_errors():
            return super().list(folder)

    def read_into(self, file: OpenFile, path: Path, memory: memoryview, position: int) -> int:
        with _ending_on_errors():
            return super().read_into(file, path, memory, position)


STORAGE: FolderStorage = _RestoreStorage()


def storage_for(path: Path, ends_rank: bool = True) -> Storage:
    """The storage of a location. Without `ends_rank`, a read that keeps failing raises StorageError."""
    if not isinstance(path, BucketPath):
        return STORAGE if ends_rank else FILE_SYSTEM
    agent = link.current()
    address = agent.welcome.relay if agent is not None else ""
    return (_RestoreBucket if ends_rank else RelayedStorage)(address, link.long_section)
