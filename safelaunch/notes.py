"""The message by which agents learn the small files that integrations keep in the run directory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from .messages import Message


@dataclass(frozen=True)
class Noted(Message):
    """From a worker: what is at `path`, or None if nothing is. Its successors get it in their `Welcome`.

    It has been `read` or `written`, and is then for all ranks: the leader passes a written one on to every node. An
    `own` one is for this rank alone. So are bytes to be `appended` to one, which the agent adds to the file too.
    """

    path: str
    data: bytes | None
    how: Literal["read", "written", "own", "appended"]
