"""Records on their way to a bucket. They outlast an outage, in bounded memory, and nobody waits for them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from safelaunch.text import count, say

from .lock import DisplacedError

MOST_BYTES = 1 << 25
_ENTRY_BYTES = 512  # what a record weighs beside its text
_REST_SECONDS, _LONGEST_REST = 0.25, 4.0


class _Unsent(NamedTuple):
    send: Callable[[], object]
    nbytes: int


class Outbox:
    def __init__(self, where: Path, most_bytes: int = MOST_BYTES) -> None:
        self._where, self._most_bytes = where, most_bytes
        self._unsent: dict[Path, _Unsent] = {}  # oldest first
        self._nbytes = self._dropped = self._flushes = self._refusals = 0
        self._sending = self._warned = False
        self._changed = threading.Condition()
        threading.Thread(target=self._work_off, name="safelaunch-outbox", daemon=True).start()

    def add(self, path: Path, nbytes: int, send: Callable[[], object]) -> None:
        """`send` puts the object at `path`, and may be repeated. It takes the place of one that still waits.

        When there is no room the oldest go, since the newest say how the run stands.
        """
        with self._changed:
            self._keep(path, _Unsent(send, nbytes + _ENTRY_BYTES))
            while self._nbytes > self._most_bytes and len(self._unsent) > 1:
                self._take()
                self._dropped += 1
            self._changed.notify_all()

    def flush(self, seconds: float) -> bool:
        """Whether all is sent. It does not wait for a bucket that has refused our keys since this call."""
        with self._changed:
            self._flushes, refusals = self._flushes + 1, self._refusals
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_empty() or self._refusals > refusals, seconds)
            return self._is_empty()

    def _is_empty(self) -> bool:
        return not self._unsent and not self._sending

    def _keep(self, path: Path, unsent: _Unsent) -> None:
        self._nbytes += unsent.nbytes - (self._unsent[path].nbytes if path in self._unsent else 0)
        self._unsent[path] = unsent

    def _take(self) -> tuple[Path, _Unsent]:
        unsent = self._unsent.pop(path := next(iter(self._unsent)))
        self._nbytes -= unsent.nbytes
        return path, unsent

    def _work_off(self) -> None:
        rest = _REST_SECONDS
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unsent)
                (path, unsent), self._sending, flushes = self._take(), True, self._flushes
            error = self._try(unsent)
            with self._changed:
                if error is not None and path not in self._unsent:
                    self._keep(path, unsent)  # last, so that one object which is refused holds up no other
                self._sending, self._refusals = False, self._refusals + isinstance(error, PermissionError)
                self._changed.notify_all()
                rest = _REST_SECONDS if error is None else min(2 * rest, _LONGEST_REST)
                if error is not None or not self._unsent:  # what comes meanwhile goes in one request
                    self._rest(flushes, rest)

    def _rest(self, flushes: int, seconds: float) -> None:
        self._changed.wait_for(lambda: self._flushes > flushes, seconds)

    def _try(self, unsent: _Unsent) -> OSError | None:
        try:
            unsent.send()
        except DisplacedError:  # `RunWatch` says so
            return None
        except OSError as error:
            if not self._warned:
                self._warned = True
                why = error.strerror or error
                say(f"warning: cannot write to {self._where}: {why}; events and reports are kept, and sent later")
            return error
        with self._changed:
            dropped, self._dropped = self._dropped, 0
        if dropped:
            say(f"warning: {self._where} was out of reach for too long, and lacks {count(dropped, 'record')}")
        return None
