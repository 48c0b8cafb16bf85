"""A node's part in verifying a checkpoint: it reads the files that the leader has dealt to it."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from safelaunch.checkpoint import flaw_of
from safelaunch.errors import UsageError
from safelaunch.locations import location
from safelaunch.messages import Message

from ..clock import Clock
from ..protocol.checks import CheckFiles, FilesChecked
from ..storage.checkpoints import Checkpoints
from ..storage.selection import storage_of

THREADS = 4


class _CalledOffError(Exception):
    pass


class FileCheck:
    """Carries out one `CheckFiles`."""

    def __init__(
        self, clock: Clock, checkpoints: Checkpoints, order: CheckFiles, reply: Callable[[Message], None]
    ) -> None:
        self._clock, self._checkpoints, self._order, self._reply = clock, checkpoints, order, reply
        self._waiting = deque(order.files.items())
        self._lock = threading.Lock()
        self._nbytes, self._flaws = 0, dict[str, str | None]()  # since the last report
        self._stopped = False
        self._threads = min(THREADS, len(order.files))
        for _ in range(self._threads):
            clock.then(self._read, self._note_end)
        clock.later(order.report_seconds, self._tick)

    def stop(self) -> None:
        """Each thread ends with its present block."""
        self._stopped = True

    def _read(self) -> None:
        while not self._stopped:
            try:
                path, entry = self._waiting.popleft()
            except IndexError:
                return
            file = location(path)  # it may be another run's, on another storage
            flaw = flaw_of(file, entry, storage_of(self._checkpoints, file), self._count)
            with self._lock:
                self._flaws[path] = flaw

    def _count(self, nbytes: int) -> None:
        if self._stopped:
            raise _CalledOffError
        with self._lock:
            self._nbytes += nbytes

    def _note_end(self, thread: Future[None]) -> None:
        self._threads -= 1
        if self._stopped:
            return
        try:
            thread.result()
        except (OSError, UsageError) as error:  # the second: this node has no client for that storage
            self.stop()
            self._report(str(error))
        else:
            if not self._threads:
                self.stop()
                self._report()

    def _tick(self) -> None:
        if not self._stopped:
            self._clock.later(self._order.report_seconds, self._tick)
            self._report()

    def _report(self, error: str | None = None) -> None:
        with self._lock:
            news = FilesChecked(self._order.number, self._nbytes, self._flaws, error)
            self._nbytes, self._flaws = 0, {}
        if news.nbytes or news.flaws or error is not None:
            self._reply(news)
