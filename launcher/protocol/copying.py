"""What the leader and a node say to each other as the node copies held files from other nodes."""

from __future__ import annotations

from dataclasses import dataclass

from safelaunch.checkpoint import FileEntry
from safelaunch.messages import Message

from .membership import Node


@dataclass(frozen=True)
class WantedFile:
    folder: str  # as in the orders that wrote it
    name: str
    entry: FileEntry
    holders: tuple[str, ...]  # by id, in the order in which to try them


@dataclass(frozen=True)
class FetchHeld(Message):
    """A request: hold these files too. It needs no attempt, and ends by itself if the bytes stop coming."""

    files: tuple[WantedFile, ...]
    nodes: tuple[Node, ...]  # all holders that the files name


@dataclass(frozen=True)
class HeldFetched(Message):
    """The result of `FetchHeld`. The node holds each file that is not `missing`, and has checked it."""

    missing: tuple[str, ...] = ()  # by name
    problem: str | None = None  # of the first of them, for the user
