"""The leader's question about a node's health, and the answer."""

from __future__ import annotations

from dataclasses import dataclass

from safelaunch.messages import Message


@dataclass(frozen=True)
class Examine(Message):
    """Run the health checks. A node that has had a signal does not answer."""


@dataclass(frozen=True)
class Health(Message):
    problem: str | None = None
    lacks_command: bool = False  # the only problem is that the shell cannot run --health-check, which may be mistyped
    lacks_space: bool = False  # the only problem is a full folder, which the job may be able to do without
