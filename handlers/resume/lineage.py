"""The calls of `protect`, and the fits, that the run has saved, and those that this start of the script has made."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from safelaunch.locations import location
from safelaunch.reader import Reader
from safelaunch.saved import NOTES

from ..control import restoring
from ..control.protection import Protection
from ..control.remarks import not_exact
from ..settings.review import Surroundings
from . import calls
from .calls import Identity, SavedCall
from .identity import identify


@dataclass(frozen=True)
class ProtectCall:
    number: int  # in the run. It rises from call to call, and the agent orders commits by it
    checkpoint: Path | None
    about: bytes  # what each of its commits says of it, pickled
    skip_batches: int = 0  # to pass over before its first step
    surroundings: Surroundings = field(default_factory=Surroundings)


class _Lineage:
    def __init__(self, agent: Protection) -> None:
        self._agent = agent
        self._checkpoints = [location(name) if name else None for name in agent.welcome.resume]
        while self._checkpoints and self._checkpoints[-1] is None:  # the job has gone back to that call's beginning
            self._checkpoints.pop()
        self._saved: dict[int, SavedCall] = {}  # by the number that each had first
        self._newest: dict[int, int] = {}  # the number under which each was last saved
        self._made: set[int] = set()
        self._idle: dict[int, Identity] = {}  # those of them that have no checkpoint, as far as is known
        self._skip_batches = agent.welcome.skip_batches  # until the call that they are meant for
        self._by_order = -1  # the last call from the first release, which described none
        for number, checkpoint in enumerate(self._checkpoints):
            if checkpoint is not None:
                self._read(number, checkpoint)

    def _read(self, number: int, checkpoint: Path) -> None:
        agent = self._agent
        with restoring.to_restore(checkpoint, agent.rank) as reader:
            size = reader.manifest.world_size
            # A rank that is new, or went with its node, has no record of its own.
            ranks = dict.fromkeys([agent.rank if agent.rank < size else 0, *reader.facts.donors.values()])
            rank, notes = _notes_of_first(reader, ranks)
            is_last, ended = number == len(self._checkpoints) - 1, reader.manifest.reason == "finished"
            began_a_step = reader.facts.saw_generators
        if not notes:
            self._by_order = number
            return
        first, fields, idle = pickle.loads(notes["call"])
        goes_on = notes["goes on"]  # only a framework knows
        state: Any = "finished"
        if is_last and (goes_on or (goes_on is None and not ended)):
            state = "training" if goes_on or began_a_step else "unknown"
        for other, identity in idle.items():
            self._saved.setdefault(other, SavedCall(other, Identity(**identity), "finished"))
        identity = Identity(**fields)
        if (rank, size) != (agent.rank, agent.world_size):
            kept = {name: text for name, text in identity.features.items() if not name.startswith(calls.DATA)}
            identity = replace(identity, features=kept)
        self._saved[first], self._newest[first] = SavedCall(first, identity, state), number

    def begin(self, name: str | None, objects: Mapping[str, object]) -> ProtectCall:
        lowest, identity = self._agent.next_call(), identify(name, objects)
        surroundings = Surroundings(self._agent.welcome.command, self._agent.welcome.take_new_settings)
        saved = list(self._saved.values())
        free = [found for found in saved if found.number not in self._made]
        if lowest <= self._by_order:
            first = newest = lowest
        elif (found := calls.choose(identity, saved, free, self._agent.welcome.relaunched)) is not None:
            first, newest = found.number, self._newest.get(found.number, found.number)
            differences = calls.differences(found.identity, identity)
            surroundings = replace(surroundings, described=found.identity.features, differences=differences)
            surroundings = replace(surroundings, is_last=newest >= len(self._checkpoints) - 1)
        else:
            first = newest = max(lowest, len(self._checkpoints))
            self._check_generators([found for found in free if found.number in self._newest])
        checkpoint = self._checkpoints[newest] if newest < len(self._checkpoints) else None
        idle = {number: vars(other) for number, other in self._idle.items()}
        self._made.add(first)
        # Calls that come in another order than they were saved in get new numbers.
        about = pickle.dumps((first, vars(identity), idle), 5)
        return ProtectCall(max(newest, lowest), checkpoint, about, self._take_skip(newest, checkpoint), surroundings)

    def _take_skip(self, number: int, checkpoint: Path | None) -> int:
        """A skip is for the call that resumes the last checkpoint or, in place of one, first starts afresh."""
        resume = self._agent.welcome.resume or (None,)
        if number < len(resume) - 1 or checkpoint != (resume[-1] and location(resume[-1])):
            return 0
        batches, self._skip_batches = self._skip_batches, 0
        return batches

    def _check_generators(self, skipped: list[SavedCall]) -> None:
        """Warn if a new call gets other random numbers, because calls that drew theirs before it were skipped."""
        same_seed = bool(skipped) and skipped[-1].identity.hints.get(calls.SEED) == str(torch.initial_seed())
        if same_seed and not self._agent.welcome.extending:
            not_exact(
                "the script has skipped a call of protect(), or fit, that it had made before the failure, so the next "
                "one gets other random numbers, unless the script seeds the generators for each",
                proven=False,
            )

    def note_idle(self, about: bytes) -> None:
        first, fields, _ = pickle.loads(about)
        self._idle[first] = Identity(**fields)


def _notes_of_first(reader: Reader, ranks: Iterable[int]) -> tuple[int, dict[str, Any]]:
    for rank in ranks:
        if (notes := pickle.loads(reader.record(rank).own).get(NOTES, {})).get("call"):
            return rank, notes
    return 0, {}


_lineage: _Lineage | None = None


def check_name(name: object, example: str) -> None:
    if name is not None and not (isinstance(name, str) and name):
        given = "an empty one" if name == "" else f"a {type(name).__name__}"
        raise TypeError(f"the first argument is the call's name, a string, and not {given}; did you mean {example}?")


def begin(agent: Protection, name: str | None, objects: Mapping[str, object]) -> ProtectCall:
    """End the present call, and find the one that the script is making. Raises UsageError if that cannot be told."""
    global _lineage
    _lineage = _lineage or _Lineage(agent)
    return _lineage.begin(name, objects)


def ended_with_no_commit(about: bytes) -> None:
    """Note a call that committed nothing. It has no checkpoint to describe it, so later calls' commits do."""
    if _lineage is not None:
        _lineage.note_idle(about)
