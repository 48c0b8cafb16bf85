"""The agent's one event loop. Every wait in the agent goes through it."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
import selectors
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

UNHEALTHY_SECONDS = 120.0  # since the loop last turned
_LONGEST_SELECT = 30.0  # so that the health probe sees the loop turn


def in_thread(work: Callable[..., T], *arguments: object) -> Future[T]:
    """A pool's threads would be joined at exit, and one of these may be stuck for good."""
    future: Future[T] = Future()

    def perform() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=perform, name="safelaunch-files", daemon=True).start()
    return future


class Loop:
    def __init__(self, stop_signals: Iterable[signal.Signals] | None) -> None:
        """With None it leaves the process's signals alone, and can run on any thread."""
        self.signals: list[signal.Signals] = []  # the requests to stop, in order
        self.stop_seconds = math.inf  # how long after the first of them all saving must be over
        self.turned_at = time.monotonic()
        self._signalled_at = math.inf
        self.on_stop: Callable[[], None] = lambda: None
        self.on_child: Callable[[], None] = lambda: None
        self._selector = selectors.DefaultSelector()
        self._wakeup, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._wakeup.setblocking(False)
        self._posted: deque[Callable[[], object]] = deque()
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self.watch(self._wakeup, self._woken)
        if stop_signals is not None:
            self._handle(stop_signals)

    def _handle(self, stop_signals: Iterable[signal.Signals]) -> None:
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in stop_signals:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, _: object) -> None:
        self.signals.append(signal.Signals(number))
        self._signalled_at = min(self._signalled_at, time.monotonic())

    def watch(self, source: socket.socket, callback: Callable[[], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, callback)

    def unwatch(self, source: socket.socket) -> None:
        with contextlib.suppress(KeyError, ValueError):
            self._selector.unregister(source)

    def now(self) -> float:
        return time.monotonic()

    def post(self, callback: Callable[[], object]) -> None:
        """From any thread: have the loop call it. It must not wait."""
        self._posted.append(callback)
        self._wake(None)

    def later(self, seconds: float, callback: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), callback))

    def until(self, done: Callable[[], object], seconds: float = math.inf) -> bool:
        """Handle events until `done()` holds. False if the time ran out first."""
        deadline = time.monotonic() + seconds
        while not done():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            to_stop = self._signalled_at + self.stop_seconds - time.monotonic()
            self.poll(min(left, _LONGEST_SELECT, to_stop if to_stop > 0 else left))
        return True

    def poll(self, seconds: float = 0) -> None:
        self.turned_at = time.monotonic()
        if self._timers:
            seconds = min(seconds, self._timers[0][0] - self.turned_at)
        for key, _ in self._selector.select(seconds):
            if self._selector.get_map().get(key.fd) is key:  # an earlier callback may have closed it
                key.data()
        while self._timers and self._timers[0][0] <= time.monotonic():
            heapq.heappop(self._timers)[2]()

    def start(self, work: Callable[[], T]) -> Future[T]:
        """Do file work on a thread of its own, since a stalled disk cannot be interrupted."""
        future = in_thread(work)
        future.add_done_callback(self._wake)
        return future

    def _wake(self, _: object) -> None:
        with contextlib.suppress(OSError):
            self._waker.send(b"\0")

    def result(self, future: Future[T], seconds: float) -> T:
        """Raises TimeoutError, which is an OSError like the other faults of a disk."""
        self.until(lambda: future.done() or self.hurried, seconds)
        if not future.done():
            raise TimeoutError("the storage did not answer in time")
        return future.result()

    def call(self, work: Callable[[], T], seconds: float) -> T:
        return self.result(self.start(work), seconds)

    @property
    def hurried(self) -> bool:
        """Nothing more is to be saved: the user has pressed Ctrl-C again, or the time to stop in is up."""
        return signal.SIGINT in self.signals[1:] or time.monotonic() >= self._signalled_at + self.stop_seconds

    def _woken(self) -> None:
        try:
            numbers = set(self._wakeup.recv(1 << 16))
        except BlockingIOError:
            numbers = set()
        for _ in range(len(self._posted)):
            self._posted.popleft()()
        if signal.SIGCHLD in numbers:
            self.on_child()
        if numbers - {0, signal.SIGCHLD}:
            self.on_stop()
