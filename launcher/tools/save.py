"""`safelaunch save`: makes a live job checkpoint now, and waits for it."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import math
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import TimeoutError as FutureTimeoutError
from pathlib import Path

from safelaunch import errors
from safelaunch.checkpoint import read_manifest
from safelaunch.errors import DamagedError, FatalError, UsageError
from safelaunch.locations import BucketPath
from safelaunch.storage import Storage
from safelaunch.text import say, size

from ..bucket.lease import LeaseWatch
from ..loop import in_thread
from ..storage.lock import is_held
from ..storage.opening import storage_for
from ..storage.requests import Requests, SaveAnswer, SaveReceipt, SaveRequest, new_name

BEAT_SECONDS = 0.25
BUCKET_BEAT_SECONDS = 1.0  # some buckets take no more writes to one object
# A leader looks once a second. How long it may be silent if nothing else shows that a job is there, and if
# something does: the job may be starting, or choosing another leader.
ABSENT_SECONDS = 5.0
SILENT_SECONDS = 120.0
_CLEANUP_SECONDS = 5.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument("--keep", action="store_true", help="make it a milestone, which is never pruned")
    parser.add_argument("--timeout", type=_duration, metavar="DURATION", help="default: as long as the job answers")


def _duration(text: str) -> float:
    from ..options import duration  # it imports torch, which this command otherwise does without

    return duration(text)


def run(run_dir: Path, keep: bool, timeout: float | None) -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: _leave(number))
    storage = storage_for(run_dir)
    is_locked = LeaseWatch(storage, run_dir).is_held if isinstance(run_dir, BucketPath) else lambda: is_held(run_dir)
    folder = run_dir / "checkpoints" / request(run_dir, keep, timeout, storage, is_locked)
    with contextlib.suppress(DamagedError, OSError):  # this machine may not see it yet
        manifest = read_manifest(folder, storage)
        say(f"saved step {manifest.step} ({size(manifest.nbytes)}){', which is never pruned' if keep else ''}")
        for caveat in manifest.inexact_because:
            say(f"warning: a resume from it is not exact: {caveat}")
    print(folder)
    return errors.FINISHED


def _leave(number: int) -> None:
    signal.signal(number, signal.SIG_IGN)  # `timeout` sends it twice, and the request has yet to be taken back
    raise SystemExit(errors.SIGNAL_BASE + number)


def request(run_dir: Path, keep: bool, timeout: float | None, storage: Storage, is_locked: Callable[[], bool]) -> str:
    """The name of the checkpoint. `is_locked` is a hint that a job is alive, which not every storage can give."""
    requests, name, over = Requests(run_dir, storage), new_name(), threading.Event()

    def work() -> str:
        try:
            return _await_answer(requests, name, keep, is_locked, over)
        finally:
            requests.remove([name])

    asking = in_thread(work)  # so that the timeout holds on a storage that has stalled
    try:
        return asking.result(timeout)
    except FutureTimeoutError:
        raise FatalError(
            f"no checkpoint after {timeout:g} s, so the request is withdrawn; one that has been begun will still appear"
        ) from None
    finally:
        over.set()
        with contextlib.suppress(FutureTimeoutError):
            asking.exception(_CLEANUP_SECONDS)


def _await_answer(
    requests: Requests, name: str, keep: bool, is_locked: Callable[[], bool], over: threading.Event
) -> str:
    run_dir, heard_at = requests.directory.parent, time.monotonic()
    receipt: SaveReceipt | None = None
    locked, was_locked, free_since = False, False, math.inf
    for beat in itertools.count():
        try:
            requests.put(name, SaveRequest(beat, keep))
        except OSError as error:
            if not beat:
                raise UsageError(f"{requests.directory} cannot be written: {error.strerror}") from error
        kinds: set[type] = set()
        with contextlib.suppress(OSError):
            kinds = requests.listing().get(name, kinds)
        if SaveAnswer in kinds and (answer := requests.get(name, SaveAnswer)) is not None:
            if answer.checkpoint is None:
                raise FatalError(f"nothing was saved: {answer.problem}")
            return answer.checkpoint
        now = time.monotonic()
        if SaveReceipt in kinds and (found := requests.get(name, SaveReceipt)) not in (None, receipt):
            assert found is not None
            if found.note and (receipt is None or found.note != receipt.note):
                say(f"{found.note}; the job tries again")
            receipt, heard_at = found, now
        with contextlib.suppress(OSError):
            locked = is_locked()
        was_locked, free_since = was_locked or locked, math.inf if locked else min(free_since, now)
        if now - max(heard_at, free_since) > ABSENT_SECONDS and (was_locked or receipt is None):
            gone = "the job has ended before it could save" if was_locked else f"no job is running in {run_dir}"
            raise FatalError(f"{gone}; `safelaunch checkpoints` lists what the run has")
        if now - heard_at > SILENT_SECONDS:
            raise FatalError(f"the job in {run_dir} has not answered for {SILENT_SECONDS:.0f} s")
        if over.wait(BUCKET_BEAT_SECONDS if isinstance(run_dir, BucketPath) else BEAT_SECONDS):
            break
    raise FatalError("the request is withdrawn")
