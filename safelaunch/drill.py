"""What `safelaunch drill` asks of the workers, and what they write down for it."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from . import codec

VARIABLE = "SAFELAUNCH_DRILL"
FAULTS = ("exception", "sigkill", "segfault", "hang", "sigterm")
GENERATORS = "the global generators"
UNPROTECTED = "an unprotected "  # and the name of its class


@dataclass(frozen=True)
class Orders:
    directory: str
    seed: int  # the same for every run, so that what the script leaves to chance is too
    steps: int  # after which the ranks end the run
    fault: str | None = None  # that the last rank has, once
    fault_step: int = 0  # as soon as it has committed this step

    @classmethod
    def given(cls) -> Orders | None:
        return codec.decode(cls, json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None


@dataclass(frozen=True)
class Part:
    """One tensor or value of a protected object."""

    owner: str
    digest: str
    values: tuple[float, ...] = ()  # a sample, if it is a tensor of floats
    epsilon: float = 0.0  # of their type
    tensor: bool = False
    steady: bool = False  # rounding in the gradients would not change it


@dataclass(frozen=True)
class Entry:
    event: str  # "protected", "step", "fault" or "unprotected"
    time: float
    rank: int
    step: int = 0
    parts: dict[str, Part] = field(default_factory=dict)
    unprotected: tuple[str, ...] = ()  # objects that look like training state, and that `protect` was not given
    regroups: bool = False  # DDP may sum the gradients of its first step in another order


def append(directory: str, entry: Entry) -> None:
    with open(Path(directory, f"rank-{entry.rank}.jsonl"), "a", encoding="utf-8") as file:
        file.write(codec.dumps(entry) + "\n")


def read(directory: Path) -> list[Entry]:
    """In order of time. A line that a kill has cut short is left out."""
    entries = []
    for path in directory.glob("rank-*.jsonl"):
        for line in path.read_text(encoding="utf-8").splitlines():
            try:
                entries.append(codec.decode(Entry, json.loads(line)))
            except ValueError:
                continue
    return sorted(entries, key=lambda entry: entry.time)
