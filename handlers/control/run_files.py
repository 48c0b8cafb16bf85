"""Small files of an integration's in the run directory. The agents remember them, so a restart needs no storage."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from safelaunch.locations import BucketPath, location
from safelaunch.messages import RUN_DIR_VARIABLE
from safelaunch.notes import Noted
from safelaunch.segments import read_appended
from safelaunch.storage import Storage

from . import link
from .restore_storage import storage_for

_noted: dict[str, bytes | None] = {}  # by this process
_appended: dict[str, bytearray] = {}


def _known() -> dict[str, bytes | None]:
    return {} if (agent := link.current()) is None else agent.welcome.notes | _noted


def _note(path: Path, data: bytes | None, how: Literal["read", "written", "own"]) -> None:
    if (agent := link.current()) is not None:
        _noted[str(path)] = data
        agent.send(Noted(str(path), data, how))


def run_directory() -> Path:
    """With a bucket that is its URL, and not the node's folder in the variable. Raises KeyError if there is none."""
    if (agent := link.current()) is not None and isinstance(path := location(agent.welcome.run_dir), BucketPath):
        return path
    return Path(os.environ[RUN_DIR_VARIABLE])


def storage(path: Path) -> Storage:
    """For files that training can do without: its errors are raised, and do not end the rank."""
    return storage_for(path, ends_rank=False)


def read(path: Path, own: bool = False) -> bytes | None:
    """None if there is no such file. One that is this rank's `own` may only be appended to."""
    if str(path) in (known := _known()):
        return (known[str(path)] or b"") + _appended[str(path)] if str(path) in _appended else known[str(path)]
    try:
        is_segmented = own and isinstance(path, BucketPath)
        data = read_appended(storage_for(path), path) if is_segmented else storage_for(path).get(path)
    except FileNotFoundError:
        data = None
    _note(path, data, "own" if own else "read")
    return data


def write(path: Path, data: bytes) -> None:
    """It waits for the storage, so it is for what a run finds out once."""
    storage(path).put(path, data)
    _note(path, data, "written")


def append(path: Path, data: bytes) -> None:
    if (agent := link.current()) is not None and agent.connection.is_intact():
        _appended.setdefault(str(path), bytearray()).extend(data)
        agent.send(Noted(str(path), data, "appended"))
    elif not isinstance(path, BucketPath):  # only the agent reaches a bucket
        with open(path, "ab") as file:
            file.write(data)


def see_to(path: Path, version: str, work: Callable[[], object]) -> None:
    """Do `work`, which puts this version at `path`, unless this rank has done it before a restart."""
    if _known().get(str(path)) != version.encode():
        work()
        _note(path, version.encode(), "own")
