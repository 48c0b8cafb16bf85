"""Finishes a commit when its device has, so that the training thread need not wait for that."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

_JOIN_SECONDS = 5.0


class OpenCommit:
    """`wait` returns once the device has done the commit's work. `close` then makes it count, or raises."""

    def __init__(self, wait: Callable[[], None], close: Callable[[], None], announce: Callable[[], None]) -> None:
        self.error: Exception | None = None
        self.ended = threading.Event()
        self._wait, self._close, self._announce = wait, close, announce
        self._lock = threading.Lock()
        self.deferred: dict[int, list[Callable[[], None]]] = {}  # for each thread that may hold the lock

    def settle(self) -> None:
        """Any number of threads may call it. The first to get past the wait closes the commit."""
        if self.ended.is_set():
            return
        try:
            self._wait()
        except Exception as error:
            failure: Exception | None = error
        else:
            failure = None
        self.deferred[thread := threading.get_ident()] = []
        try:
            self._end(failure)
        finally:
            calls = self.deferred.pop(thread, [])
        for call in calls if self.error is None else ():
            call()

    def _end(self, failure: Exception | None) -> None:
        with self._lock:
            if self.ended.is_set():
                return
            try:
                if failure is None:
                    self._close()
            except Exception as error:
                failure = error
            self.error = failure
            self.ended.set()
        self._announce()


class Settler:
    """Holds at most one open commit. Its thread settles that at the first moment, since a kill would lose it."""

    def __init__(self, around: Callable[[], AbstractContextManager[None]]) -> None:
        """The thread's calls of the device are made inside `around()`."""
        self._around = around
        self._open: OpenCommit | None = None
        self._queue: queue.SimpleQueue[OpenCommit | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def add(self, commit: OpenCommit) -> None:
        self._open = commit
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="safelaunch-settle", daemon=True)
            self._thread.start()
        self._queue.put(commit)

    def _serve(self) -> None:
        with self._around():
            while (commit := self._queue.get()) is not None:
                commit.settle()

    def finish(self) -> None:
        """Wait until the last commit counts. If it never will, this raises the reason, once."""
        if (commit := self._open) is not None:
            commit.settle()
            self._open = None if self._open is commit else self._open
            if commit.error is not None:
                raise commit.error

    def defer(self, call: Callable[[], None]) -> bool:
        """Whether a signal handler has interrupted this thread as it closed a commit. Then `call` follows that."""
        if (commit := self._open) is None or (calls := commit.deferred.get(threading.get_ident())) is None:
            return False
        calls.append(call)
        return True

    def allow(self, seconds: float) -> None:
        """Give the last commit this long to count, with no call of the device."""
        if (commit := self._open) is not None:
            commit.ended.wait(seconds)

    def close(self) -> None:
        """End the thread, which must not be inside torch when the interpreter shuts down."""
        if (thread := self._thread) is not None:
            self._thread = None
            self._queue.put(None)
            thread.join(_JOIN_SECONDS)
