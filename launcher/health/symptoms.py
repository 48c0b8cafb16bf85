"""What a built-in check finds."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Symptom:
    text: str
    is_sure: bool = True  # that the node is unfit. Otherwise it is a warning
    is_of_space: bool = False


Probe = Callable[[], Iterable[Symptom]]  # it runs off the agent's thread, and never twice at once
