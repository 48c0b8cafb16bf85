"""The run's lock in a bucket: one object, which the job that holds it keeps rewriting.

A job takes it from another only after it has itself seen it unchanged for a whole lease. So a holder may write for a
lease after any moment at which it knows that the object had yet to change, and each counts on its own clock.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import math
import os
import random
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from safelaunch import codec
from safelaunch.errors import UsageError
from safelaunch.files import text_bytes
from safelaunch.storage import Storage
from safelaunch.text import say

from ..storage.lock import DisplacedError
from .check import refusal
from .objects import LOCK, ObjectVersion, new_token
from .storage import BucketStorage

LEASE_SECONDS = 30.0
LEASE_VARIABLE = "SAFELAUNCH_LEASE_SECONDS"
_AGENTS = ".safelaunch-agents"
_BEATS = 6  # in a lease
_TRUSTED = 2 / 3  # of a lease. The rest is for a write that is on its way, and for clocks that run at other rates
_ABSENT_LEASES = 3  # after which an agent that has not signed counts as gone. It signs once a lease
_RELEASE_SECONDS = 5.0
_ROUNDS = 8  # of one renewal, each of which another agent may get ahead of


@dataclass(frozen=True)
class LeaseRecord:
    job: str
    seconds: float
    beat: str  # makes each version differ, since an ETag may be a digest of the bytes
    released: bool = False
    format_version: int = 1


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # which goes on while the machine is suspended


def _parse(data: bytes) -> LeaseRecord:
    """Bytes that we cannot read, such as a folder's lock that was copied here, are an unknown job's."""
    with contextlib.suppress(ValueError):
        if math.isfinite((record := codec.decode(LeaseRecord, json.loads(data))).seconds):
            return record
    return LeaseRecord("unknown", _lease_seconds(), data.hex())


def _lease_seconds() -> float:
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(os.environ.get(LEASE_VARIABLE, LEASE_SECONDS))) < math.inf:
            return seconds
    raise UsageError(f"{LEASE_VARIABLE} must be a positive number")


class LeaseWatch:
    """Whether a job is at work in a run directory, for those who take no lock."""

    def __init__(self, storage: Storage, run_dir: Path) -> None:
        self._storage, self._path = storage, run_dir / LOCK
        self._seen: LeaseRecord | None = None
        self._since = 0.0

    def is_held(self) -> bool:
        """One request. A killed job's lock counts as held until this watch has seen it unchanged for a lease."""
        asked = _now()
        try:
            record = _parse(self._storage.get(self._path))
        except FileNotFoundError:
            return False
        if record != self._seen:
            self._seen, self._since = record, _now()
        return not record.released and asked - self._since < record.seconds


def seems_held(storage: BucketStorage, run_dir: Path) -> bool:
    """Whether it was renewed within a lease. This sets the server's clock against ours, so nothing may depend on it."""
    if (renewed := storage.objects.list(storage.key(run_dir)).get(LOCK)) is None:
        return False
    try:
        record = _parse(storage.get(run_dir / LOCK))
    except FileNotFoundError:
        return False
    return not record.released and time.time() - renewed.timestamp() < record.seconds


class RunLease:
    """As `RunLock`. Each agent of the job also keeps an object of its own, so that the last to leave can tell."""

    def __init__(self, storage: BucketStorage, run_dir: Path, job: str | None, on_retaken: Callable[[bool], None]):
        """Waits out a dead job's lease. Raises UsageError if a live one has it, or NodeError."""
        self.run_dir, self._plain, self._objects, self._on_retaken = run_dir, storage, storage.objects, on_retaken
        self.storage = storage.guarded(self.confirm, self.confirm_afresh)
        self._is_shared, self._seconds = job is not None, _lease_seconds()
        self._job = job or f"process {os.getpid()} on {socket.gethostname()}, launch {new_token()[:6]}"
        self._lead = hashlib.sha256(text_bytes(self._job)).hexdigest()[:16]  # of the names of this job's agents
        self._key, self._agent = storage.key(run_dir / LOCK), run_dir / _AGENTS / f"{self._lead}-{new_token()}"
        self._renewing = threading.RLock()
        self._leaving = threading.Event()
        self._successor: str | None = None
        self._good_until = self._signed_at = -math.inf
        self._seen: tuple[LeaseRecord, float] | None = None  # and a time at which it had yet to be replaced
        try:
            self._take()
        except OSError as error:
            raise refusal(storage, f"take the lock of {run_dir}", error) from None
        threading.Thread(target=self._keep, name="safelaunch-lease", daemon=True).start()

    def _read(self) -> tuple[LeaseRecord | None, ObjectVersion | None]:
        try:
            data, version = self._objects.read(self._key)
        except FileNotFoundError:
            return None, None
        return _parse(data), version

    def _write(self, old: ObjectVersion | None, released: bool = False) -> bool:
        record, began = LeaseRecord(self._job, self._seconds, new_token(), released), _now()
        if self._objects.replace(self._key, codec.dumps(record).encode() + b"\n", old) is None:
            return False
        if not released:
            self._seen, self._good_until = (record, began), began + _TRUSTED * self._seconds
        return True

    def _sign(self) -> None:
        if self._is_shared and (began := _now()) - self._signed_at >= self._seconds:
            self._plain.put(self._agent, new_token().encode())
            self._signed_at = began

    def _take(self) -> None:
        watched, since = None, 0.0
        while True:
            asked, (record, version) = _now(), self._read()
            is_ours = record is not None and not record.released and record.job == self._job
            if record is not None and not record.released and not is_ours:
                if watched is not None and record != watched:
                    self._withdraw()
                    raise UsageError(f"the run directory {self.run_dir} is in use by another job ({record.job})")
                if watched is None:
                    say(f"{self.run_dir} is locked by {record.job}; taking it in {record.seconds:g} s if that is dead")
                if watched is None or _now() - asked > record.seconds / 2:  # an outage may have silenced the holder
                    watched, since = record, _now()
                if asked - since < record.seconds:
                    time.sleep(min(1.0, record.seconds / _BEATS))
                    continue
            # Uploads that were begun before anyone of this job held the lock have no writer that could still publish.
            abandoned = [] if is_ours else self._plain.open_uploads.below(self._checkpoints)
            self._sign()
            if is_ours and self._seen is not None and record != self._seen[0]:
                break  # no agent has released it since we signed, so none will
            if self._write(version):
                self._plain.open_uploads.abort(abandoned)
                return
            self._seen = (record, asked) if record is not None else None
        assert record is not None
        self._trust(record, asked)

    @property
    def _checkpoints(self) -> str:
        return self._plain.key(self.run_dir / "checkpoints")

    def _trust(self, record: LeaseRecord, asked: float) -> None:
        """Another agent of the job has written `record`, and did so after we last saw the one before."""
        assert self._seen is not None
        self._good_until = max(self._good_until, self._seen[1] + _TRUSTED * record.seconds)
        self._seen = record, asked

    def _renew(self) -> None:
        """An agent writes only if no other has since it last looked, so many agents make about one write a beat."""
        for _ in range(_ROUNDS):
            if self._successor is not None:
                raise DisplacedError(self._successor)
            if self._leaving.is_set():
                raise OSError(errno.ESHUTDOWN, "this agent has given up the run directory's lock")
            self._sign()
            asked, (record, version) = _now(), self._read()
            if record is not None and record.job != self._job:
                self._successor = record.job
            elif record is None or record.released or self._seen is None or record == self._seen[0]:
                if record is not None:
                    self._seen = record, asked
                if self._write(version) and record is None:
                    self._signed_at = -math.inf
                    self._on_retaken(True)
            else:
                self._trust(record, asked)
            if self._successor is None and self._seen is not None and self._seen[1] >= asked and self._is_good():
                return
        raise self._not_renewed()

    def _not_renewed(self) -> OSError:
        return OSError(errno.ETIMEDOUT, "the run directory's lock cannot be renewed in time", str(self.run_dir))

    def _is_good(self) -> bool:
        return self._successor is None and _now() < self._good_until and not self._leaving.is_set()

    def _keep(self) -> None:
        while not self._leaving.wait(self._seconds / _BEATS * random.SystemRandom().uniform(0.8, 1)):
            try:
                self.confirm_afresh()
            except DisplacedError:
                return
            except OSError:  # whoever needs the lock meanwhile gets the error
                continue

    def confirm(self) -> None:
        """Raises DisplacedError, then and ever after. It asks the bucket only if the renewals have been failing."""
        if not self._is_good():
            self._confirm(self._is_good)

    def confirm_afresh(self) -> None:
        """Also notices at once that the lock was deleted and another job has made a new one."""
        self._confirm(lambda: False)

    def _confirm(self, is_done: Callable[[], bool]) -> None:
        if not self._renewing.acquire(timeout=LEASE_SECONDS):
            raise self._not_renewed()
        try:
            if not is_done():
                self._renew()
        finally:
            self._renewing.release()

    def release(self) -> None:
        """This agent writes no more. If that cannot be said within a few seconds, the lease just runs out."""
        if not self._leaving.is_set():
            self._leaving.set()
            (leaving := threading.Thread(target=self._leave, name="safelaunch-lease", daemon=True)).start()
            leaving.join(_RELEASE_SECONDS)

    def _withdraw(self) -> None:
        if self._signed_at > -math.inf:
            self._plain.delete(self._agent)

    def _leave(self) -> None:
        with self._renewing, contextlib.suppress(OSError):
            gone = self._gone_agents()
            self._withdraw()
            while True:
                record, version = self._read()  # before the listing: an agent that joins signs first, and then writes
                if record is None or record.released or record.job != self._job:
                    return
                if self._is_shared and any(name.startswith(self._lead) for name in self._agents().keys() - gone):
                    return
                abandoned = self._plain.open_uploads.below(self._checkpoints)
                if self._write(version, released=True):
                    break
            self._plain.open_uploads.abort(abandoned)
            for name in gone:
                self._plain.delete(self._agent.with_name(name))

    def _agents(self) -> dict[str, float]:
        """When each signed, by the server's clock alone."""
        listed = self._objects.list(self._plain.key(self._agent.parent))
        return {name: signed.timestamp() for name, signed in listed.items() if signed is not None}

    def _gone_agents(self) -> set[str]:
        signed = self._agents() if self._is_shared else {}
        limit = max(signed.values(), default=0) - _ABSENT_LEASES * self._seconds - 1  # it tells whole seconds
        return {name for name, when in signed.items() if when < limit}
