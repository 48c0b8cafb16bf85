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

from .clock import Clock
from .topic import Topic

T = TypeVar("T")

UNHEALTHY_SECONDS = 120.0  # since the loop last turned
_LONGEST_SELECT = 30.0  # so that the health probe sees the loop turn


def in_thread(work: Callable[..., T], *arguments: object) -> Future[T]:
    """Run `work` on a daemon thread. A pool's threads would be joined at exit, and this one may be stuck for good."""
    future: Future[T] = Future()

    def perform() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=perform, name="safelaunch-files", daemon=True).start()
    return future


class Loop(Clock):
    def __init__(self, stop_signals: Iterable[signal.Signals] | None) -> None:
        """With None it leaves the process's signals alone, and can run on any thread."""
        self.stop_requested: Topic[[]] = Topic()
        self.child_ended: Topic[[]] = Topic()
        self.turned_at = time.monotonic()
        self._signals: list[signal.Signals] = []
        self._signalled_at = self._stop_seconds = math.inf
        self._selector = selectors.DefaultSelector()
        self._wakeup, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._wakeup.setblocking(False)
        self._posted: deque[Callable[[], object]] = deque()
        self._awake = False  # whether the loop has been woken for what is posted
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
                signal.signal(number, lambda number, _: self.request_stop(number))

    @property
    def signals(self) -> list[signal.Signals]:
        return self._signals

    def limit_stop(self, seconds: float) -> None:
        """All saving must be over this long after the first request to stop."""
        self._stop_seconds = seconds

    def request_stop(self, number: int) -> None:
        self._signals.append(signal.Signals(number))
        self._signalled_at = min(self._signalled_at, time.monotonic())

    def watch(self, source: socket.socket, callback: Callable[[], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, callback)

    def unwatch(self, source: socket.socket) -> None:
        with contextlib.suppress(KeyError, ValueError):
            self._selector.unregister(source)

    def now(self) -> float:
        return time.monotonic()

    def post(self, callback: Callable[[], object]) -> None:
        self._posted.append(callback)
        if not self._awake:
            self._awake = True
            self._wake(None)

    def later(self, seconds: float, callback: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), callback))

    def until(self, done: Callable[[], object], seconds: float = math.inf) -> bool:
        deadline = time.monotonic() + seconds
        while not done():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            to_stop = self._signalled_at + self._stop_seconds - time.monotonic()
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
        future = in_thread(work)
        future.add_done_callback(self._wake)
        return future

    def _wake(self, _: object) -> None:
        with contextlib.suppress(OSError):
            self._waker.send(b"\0")

    @property
    def hurried(self) -> bool:
        return signal.SIGINT in self.signals[1:] or time.monotonic() >= self._signalled_at + self._stop_seconds

    def _woken(self) -> None:
        try:
            numbers = set(self._wakeup.recv(1 << 16))
        except BlockingIOError:
            numbers = set()
        self._awake = False
        for _ in range(len(self._posted)):
            self._posted.popleft()()
        if signal.SIGCHLD in numbers:
            self.child_ended.emit()
        if numbers - {0, signal.SIGCHLD}:
            self.stop_requested.emit()
