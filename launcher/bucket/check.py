"""The check of a bucket before a job relies on it."""

from __future__ import annotations

import contextlib
import errno
from pathlib import Path

from safelaunch.errors import NodeError, UsageError

from .objects import Objects, new_token
from .replies import WRONG_SETTINGS
from .storage import BucketStorage

_PROBES = ".safelaunch-probes"


def check_bucket(storage: BucketStorage, run_dir: Path, writing: bool = True) -> None:
    """Raises UsageError for what waiting will not mend, and NodeError for a server that is down or failing."""
    doing = "list"
    storage.objects.experience.runs.add(storage.key(run_dir))
    try:
        # First, since some servers make a missing bucket at the first write. This folder is small, if it is there.
        storage.objects.list(storage.key(run_dir / _PROBES))
        doing = "write to"
        flaw = _flaw(storage.objects, storage.key(run_dir / _PROBES / new_token())) if writing else None
    except OSError as error:
        raise refusal(storage, f"{doing} {run_dir}", error) from None
    if flaw is not None:
        raise UsageError(
            f"{run_dir} cannot hold a run: its server ({storage.connection.server}) {flaw}, "
            "so two jobs or two leaders could overwrite each other"
        )


def refusal(storage: BucketStorage, doing: str, error: OSError) -> UsageError | NodeError:
    kind = UsageError if error.errno in WRONG_SETTINGS else NodeError
    return kind(f"cannot {doing} at {storage.connection.server}: {error.strerror}")


def _flaw(objects: Objects, key: str) -> str | None:
    """What the server lacks, as part of a sentence."""
    last = None
    try:
        last = first = objects.replace(key, b"first", None)
        if first is None or (last := objects.look(key)) is None or last.token != first.token:
            return "does not give back what was just written, with its metadata"
        if objects.replace(key, b"second", None) is not None:
            return "ignores conditional writes (If-None-Match)"
        if (second := objects.replace(key, b"third", last)) is None:
            return "refuses a conditional write whose condition holds (If-Match)"
        stale, last = last, second
        if objects.replace(key, b"fourth", stale) is not None:
            return "ignores conditional writes (If-Match)"
        objects.delete(key, second)  # pruning needs the right to
        last = None
        return None
    except OSError as error:
        if error.errno == errno.EOPNOTSUPP:
            return "does not implement conditional writes"
        last = last if error.errno in WRONG_SETTINGS else None
        raise
    finally:
        with contextlib.suppress(OSError):
            if last is not None:
                objects.delete(key, last)
