"""The attempts of a run, as its directory records them: all on several nodes, and on one those that follow a turn.

A node that is cut off may still reach the storage. These records are what keeps its checkpoints from being loaded,
and keeps it from pruning. They also say which checkpoints the job has abandoned by going back.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import json
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from safelaunch import codec
from safelaunch.checkpoint import Folder
from safelaunch.folder_storage import FILE_SYSTEM
from safelaunch.storage import Storage, names_in

from ..protocol.membership import Opening
from ..protocol.turns import Turn

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Beginning:
    """The launch that an attempt belongs to, and the name of the checkpoint that it began from."""

    launch: str
    checkpoint: str | None
    format_version: int = FORMAT_VERSION
    turn: Turn | None = None  # if the job went back for this attempt
    leader: str = ""  # if the attempt began before it was recorded: the id of the node that began it


_Place = tuple[int, int]  # of a checkpoint, in the order of saving
_NOTHING = (-1, -1)  # sorts before every folder's place


def _text(beginning: Beginning) -> bytes:
    return codec.dumps(beginning).encode() + b"\n"


@functools.cache
def _place(name: str | None) -> _Place:
    folder = Folder.at(Path(name)) if name else None
    return (folder.attempt, folder.sequence) if folder is not None else _NOTHING


def _next_lower(places: Sequence[_Place]) -> list[int]:
    """For each place, the index of the next that is lower. A run mostly moves on, so a search can leap along these."""
    found, waiting = [len(places)] * len(places), list[int]()
    for index, place in enumerate(places):
        while waiting and place < places[waiting[-1]]:
            found[waiting.pop()] = index
        waiting.append(index)
    return found


class Line:
    """The checkpoints through which a job came to one of them."""

    def __init__(self, stretches: Sequence[tuple[int, _Place]]) -> None:
        """Each stretch is an attempt, and the last checkpoint from that attempt on that belongs to the line."""
        self._stretches = sorted(stretches)

    def __contains__(self, folder: Folder) -> bool:
        index = bisect.bisect_right(self._stretches, folder.attempt, key=lambda stretch: stretch[0]) - 1
        return index >= 0 and (folder.attempt, folder.sequence) <= self._stretches[index][1]


class Past:
    """One reading of how the attempts began."""

    def __init__(self, beginnings: Mapping[int, Beginning]) -> None:
        self._numbers = sorted(beginnings)
        self._beginnings = [beginnings[number] for number in self._numbers]
        # A fork begins from a copy that its own attempt made, and so builds on nothing that the run had before.
        self._places = [
            _NOTHING if (place := _place(found.checkpoint))[0] == number else place
            for number, found in zip(self._numbers, self._beginnings, strict=True)
        ]
        self._earliest = list(itertools.accumulate(reversed(self._places), min))[::-1]  # from each attempt on
        self._next_lower = _next_lower(self._places)
        self._last_from = {found.checkpoint: index for index, found in enumerate(self._beginnings)}
        self.turns = [found.turn for found in self._beginnings if found.turn is not None]  # the newest last
        self._turned = max((n for n, found in enumerate(self._beginnings) if found.turn is not None), default=None)
        self._turned_to = self._line(_NOTHING if self._turned is None else self._places[self._turned])

    def line_to(self, name: str) -> Line:
        return self._line(_place(name))

    def _line(self, place: _Place) -> Line:
        stretches, index = [], len(self._numbers)
        while place != _NOTHING:
            index = min(index, bisect.bisect_right(self._numbers, place[0])) - 1
            stretches.append((self._numbers[index] if index >= 0 else -1, place))
            place = self._places[index] if index >= 0 else _NOTHING
        return Line(stretches)

    def _passer(self, folder: Folder) -> int | None:
        first = max(bisect.bisect_right(self._numbers, folder.attempt), self._last_from.get(folder.name, -1) + 1)
        place, otherwise = (folder.attempt, folder.sequence), None
        # A turn may go to an abandoned checkpoint. That brings its line back, and abandons every other.
        if self._turned is not None and folder.attempt < self._numbers[self._turned]:
            if folder in self._turned_to:
                first = max(first, self._turned + 1)
            else:
                otherwise = self._turned
        if first == len(self._numbers) or self._earliest[first] >= place:
            return otherwise
        while self._places[first] >= place:
            first = self._next_lower[first]
        return first

    def passed_over_by(self, folder: Folder) -> int | None:
        """A later attempt that began from an earlier checkpoint, and so left `folder` behind.

        A leader that stalled may record its choice after its successor has. So an attempt that began from `folder`
        overrules those before it.
        """
        return None if (index := self._passer(folder)) is None else self._numbers[index]

    def turn_of(self, folder: Folder) -> Turn | None:
        """The turn that abandoned `folder`. None if it is not abandoned, or is from nodes that were cut off."""
        return None if (index := self._passer(folder)) is None else self._beginnings[index].turn


class History:
    """One object for each attempt: empty once a leader has claimed the number, then filled with its `Beginning`."""

    def __init__(self, run_dir: Path, storage: Storage = FILE_SYSTEM) -> None:
        self.directory = run_dir / "attempts"
        self._storage = storage
        self._ours: int | None = None
        self._lock = threading.Lock()
        self._read: dict[int, Beginning] = {}
        self._tried: set[Opening] = set()  # those whose record this agent may have created, and left short

    @property
    def ours(self) -> int | None:
        """The last attempt that this agent has led."""
        return self._ours

    def take_over(self, attempt: int) -> None:
        """Go on with an attempt that another leader claimed, as that leader's heir."""
        with self._lock:
            self._ours = attempt

    def _path(self, attempt: int) -> Path:
        return self.directory / f"attempt-{attempt}.json"

    def _numbers(self) -> list[int]:
        names = names_in(self._storage, self.directory)
        return [int(match[1]) for name in names if (match := re.fullmatch(r"attempt-(\d+)\.json", name))]

    def newest(self) -> int:
        """The highest attempt that any leader has claimed, or -1."""
        return max(self._numbers(), default=-1)

    def claim(self, attempt: int) -> bool:
        """Take an attempt's number. False if another leader has it.

        The claim comes before the choice of a checkpoint, so that an earlier leader's pruning cannot undo that choice.
        """
        with self._lock:
            self._storage.make_folder(self.directory)
            try:
                self._storage.put_if_absent(self._path(attempt))
            except FileExistsError:
                return False
            self._ours = attempt
            return True

    def record(self, attempt: int, beginning: Beginning) -> None:
        """Say durably how a claimed attempt begins."""
        self._storage.fill(self._path(attempt), _text(beginning))

    def catch_up(self, launch: str, openings: Sequence[Opening]) -> bool:
        """Claim and record, in order, attempts that have begun already. False if another leader has one, or a later.

        It may be repeated, also by an heir, and while an earlier call is stalled.
        """
        self._ours = max(self._ours or 0, openings[-1].attempt)
        self._storage.make_folder(self.directory)
        return all(self._record_late(launch, opening) for opening in openings) and not self.superseded()

    def _record_late(self, launch: str, opening: Opening) -> bool:
        path, is_repeated = self._path(opening.attempt), opening in self._tried
        text = _text(Beginning(launch, opening.checkpoint, leader=opening.leader))
        self._tried.add(opening)
        try:
            self._storage.put_if_absent(path, [text])
        except FileExistsError:
            if not is_repeated:
                self._tried.discard(opening)
            if not text.startswith(found := self._storage.get(path)):
                return False
            if found != text and not is_repeated:
                raise OSError(f"attempt {opening.attempt} is claimed, and it does not say by whom") from None
        self._storage.fill(path, text)
        return True

    def beginning(self, attempt: int) -> Beginning | None:
        """How the attempt began, or None if its leader did not get as far as starting it."""
        if attempt not in self._read:
            try:
                self._read[attempt] = codec.decode(Beginning, json.loads(self._storage.get(self._path(attempt))))
            except (ValueError, FileNotFoundError):
                return None
        return self._read[attempt]

    def launch_of(self, attempt: int) -> str | None:
        return found.launch if (found := self.beginning(attempt)) is not None else None

    def superseded(self) -> bool:
        """Whether another leader has claimed an attempt after ours."""
        with self._lock:
            return self._ours is not None and self.newest() > self._ours

    def read(self) -> Past:
        numbers = self._numbers()
        self._storage.each(self.beginning, (number for number in numbers if number not in self._read))
        return Past({number: self._read[number] for number in numbers if number in self._read})

    def passed_over_by(self, folder: Folder) -> int | None:
        return self.read().passed_over_by(folder)
