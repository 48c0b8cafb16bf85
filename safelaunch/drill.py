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
INPUTS = "the step's input"
IMPORTS = "the imports"
UNPROTECTED = "an unprotected "  # and the name of its class
BARE_LOADER = "a DataLoader, which needs a ResumableLoader"


@dataclass(frozen=True, order=True)
class Step:
    call: int  # of `protect`, or the fit, from 0
    number: int  # as the script counts it

    def __str__(self) -> str:
        return f"step {self.number}" + (f" of protect() or fit {self.call + 1}" if self.call else "")


@dataclass(frozen=True)
class PlantedFault:
    kind: str
    after: Step
    mid_step: bool = False  # as the next backward pass begins; otherwise as soon as the step is committed


@dataclass(frozen=True)
class Orders:
    directory: str
    seed: int  # the same for every run, so that what the script leaves to chance is too
    steps: int  # after which the ranks end the run
    faults: tuple[PlantedFault, ...] = ()  # that the last rank has in turn, each once
    last: Step | None = None  # where an undisturbed run got to, since a restarted rank cannot count its way there
    seeded: bool = True  # False under --no-python, where the agent cannot seed a worker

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
    weight: bool = False


@dataclass(frozen=True)
class Entry:
    """What a rank notes. `event` is one of these:

    start        its process has begun
    call         a `protect` call or a fit begins; it holds the generators
    protected    the agent's `protect` has returned, perhaps after a restore
    batch        a framework has made a step; this is noted at one hook under either launcher
    step         a commit
    fault        it is about to fail
    imports      where its modules came from, as the run ends
    unprotected  it has given up waiting for a commit
    """

    event: str
    time: float
    rank: int
    step: int = 0
    parts: dict[str, Part] = field(default_factory=dict)
    unprotected: tuple[str, ...] = ()  # objects that look like training state, and that `protect` was not given
    regroups: bool = False  # DDP may sum the gradients of its first step in another order
    call: int = 0
    fit: bool = False  # the call is a framework's fit
    epoch: int | None = None  # summed over the protected loaders
    epoch_steps: int | None = None  # an estimate of an epoch's length, in a call's first step
    evaluations: int = 0  # forward passes that did not train, or a fit's validations, since the step before
    backward: bool = False  # the step had a backward pass
    loader_workers: bool = False  # `seed_batches` would apply to a loader with workers
    seeds_batches: bool = False  # the fit has a SafeLaunchCallback(seed_batches=True)

    @property
    def at(self) -> Step:
        return Step(self.call, self.step)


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
