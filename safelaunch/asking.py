"""The messages by which a checkpoint is asked for, and taken between two steps."""

from __future__ import annotations

from dataclasses import dataclass

from .messages import Message


@dataclass(frozen=True)
class SaveWanted(Message):
    """From a worker whose script has called `save`. It stays at this commit until `SaveTaken`."""

    number: int
    call: int
    step: int
    serial: int
    keep: bool


@dataclass(frozen=True)
class SaveTaken(Message):
    """The worker may train on: its commit has been copied or written, or it cannot be."""

    number: int


@dataclass(frozen=True)
class CopyNow(Message):
    """During a census: carry out the last `Assign`, which is for this commit, without the training thread."""

    serial: int


@dataclass(frozen=True)
class SaveNeeded(Message):
    """From an agent to its leader: save the newest step soon."""

    what: str  # names that checkpoint in a warning
