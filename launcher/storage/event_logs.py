"""Where a run's events are. A folder has one log for each host, and a bucket has them in segments, by attempt.

Readers take both, so a run may be copied from one kind of storage to the other.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from safelaunch.segments import log_name
from safelaunch.storage import Storage, names_in

_SUFFIX = ".jsonl"
_ATTEMPT = re.compile(r"attempt-(-?\d+)/")


def of_host(run_dir: Path, host: str) -> Path:
    return run_dir / "events" / f"{host}{_SUFFIX}"


def of_attempt(run_dir: Path, attempt: int, host: str) -> Path:
    return run_dir / "events" / f"attempt-{attempt}" / f"{host}{_SUFFIX}"


def success_mark(run_dir: Path, attempt: int) -> Path:
    """It repeats the event by which a launch ended with status 0, so that the next need not read any segment."""
    return run_dir / "events" / f"attempt-{attempt}" / "finished.json"


def last_attempt(run_dir: Path, storage: Storage, at_least: int) -> tuple[int, bool]:
    """The highest attempt, and whether its launch ended with status 0. Of a bucket's events it reads only names."""
    names = names_in(storage, folder := run_dir / "events")
    events = b"".join(storage.get(folder / name) for name in names if name.endswith(_SUFFIX))
    segmented = attempts_among(names)
    last = max([at_least, *segmented, *map(int, re.findall(rb'"attempt_started", "attempt": (\d+)', events))])
    if re.search(rb'"job_ended", "attempt": %d,.*"status": 0}' % last, events):
        return last, True
    return last, last in segmented and storage.exists(success_mark(run_dir, last))


def attempts_among(names: Sequence[str]) -> list[int]:
    """The numbers of the folders `attempt-N` in a listing."""
    return [int(match[1]) for match in map(_ATTEMPT.fullmatch, names) if match]


def read_all(run_dir: Path, storage: Storage) -> Sequence[tuple[str, bytes]]:
    """Each log or segment, with the name of its host."""
    names = sorted(names_in(storage, folder := run_dir / "events"))
    logs = [(name.removesuffix(_SUFFIX), folder / name) for name in names if name.endswith(_SUFFIX)]

    def segments_in(attempt: Path) -> list[tuple[str, Path]]:
        return [(log_name(n), attempt / n) for n in sorted(names_in(storage, attempt)) if n.endswith(_SUFFIX)]

    for found in storage.each(segments_in, (folder / name for name in names if _ATTEMPT.fullmatch(name))):
        logs += found
    return storage.each(lambda log: (log[0], storage.get(log[1])), logs)
