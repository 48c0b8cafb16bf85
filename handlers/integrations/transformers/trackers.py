"""Remembers where a `Trainer`'s trackers first wrote and what they got, so that a resume goes on there."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...control import run_files
from ...control.remarks import remark

FORMAT_VERSION = 1
_TIMINGS = ("_runtime", "_per_second", "_time")


def _folder() -> Path:
    return run_files.run_directory() / "transformers"


class TrackerPlaces:
    """The folder or the run of each tracker, for each call of `train`. Only the rank that logs uses it."""

    def __init__(self) -> None:
        self._path = _folder() / "trackers.json"
        self.places: list[dict[str, Any]] = []
        try:
            if data := run_files.read(self._path):
                self.places = [dict(place) for place in json.loads(data)["places"]]
        except (OSError, ValueError, KeyError, TypeError):
            remark(f"{self._path} cannot be read, so the trackers start new runs")

    def find(self, kind: str, call: int) -> str | None:
        found = (place for place in self.places if (place.get("kind"), place.get("call")) == (kind, call))
        return next((place.get("place") for place in found), None)

    def remember(self, kind: str, call: int, place: str, **more: Any) -> None:
        if self.find(kind, call) == place:
            return
        others = [known for known in self.places if (known.get("kind"), known.get("call")) != (kind, call)]
        self.places = [*others, {"kind": kind, "call": call, "place": place, **more}]
        try:
            text = json.dumps({"format_version": FORMAT_VERSION, "places": self.places}, indent=1)
            run_files.write(self._path, text.encode())
        except OSError as error:
            remark(f"{self._path} cannot be written ({error.strerror}), so after a restart the trackers start new runs")


class SentRows:
    """Digests of the rows that one run of a tracker has got.

    A row can be ahead of the commit that a restart resumes, and is then logged again. After a turn, or a resume that
    is not exact, its values are others, and the tracker gets it.
    """

    def __init__(self, place: str, is_lost: bool = False) -> None:
        """If the run `is_lost` with a disk, the rows that are logged again are new to it."""
        self._path = _folder() / f"sent-{_digest(place)}.txt"
        self._earlier: set[str] = set()
        try:
            self._earlier.update((run_files.read(self._path, own=True) or b"").decode(errors="replace").split())
        except OSError as error:
            self._warn(error)
        if is_lost:
            self._earlier.clear()

    def has(self, row: str) -> bool:
        return row in self._earlier

    def add(self, row: str) -> None:
        try:
            run_files.append(self._path, f"\n{row}".encode())  # a line that is cut short does not spoil the next
        except OSError as error:
            self._warn(error)

    def _warn(self, error: OSError) -> None:
        remark(f"{self._path} cannot be used ({error.strerror}), so after a restart a tracker may get a row twice")


def row_digest(call: int, step: int, position: int, logs: Mapping[str, Any]) -> str:
    """`position` is the row's place in the log history. Timings are left out, since no two tries have the same."""
    values = sorted((str(key), repr(value)) for key, value in logs.items() if not str(key).endswith(_TIMINGS))
    return _digest(repr((call, step, position, values)))


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
