"""The writes that go on at this node, and the leader's news of how they move."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from safelaunch.messages import Message
from safelaunch.transfer import REPORT_SECONDS, Moving, Transfer

from ..clock import Clock
from ..protocol.summaries import Moved

T = TypeVar("T")

_SECONDS_PER_NODE = 0.001  # so that the leader gets no more than 1,000 reports a second


class _Destination(NamedTuple):
    folder: str
    side: int | None  # of the snapshot that is written there, if one is


class NodeTransfers:
    def __init__(self, clock: Clock, nodes: int, send: Callable[[Message], None]) -> None:
        self._clock, self._send = clock, send
        self._seconds = max(REPORT_SECONDS, _SECONDS_PER_NODE * nodes)
        self._own: dict[Transfer, _Destination] = {}
        self._moved: dict[str, Counter[str]] = defaultdict(Counter)  # by folder and file, since the last report
        self._planned = False

    def start(
        self, folder: str, side: int | None, work: Callable[[], T], then: Callable[[Future[T]], object]
    ) -> Transfer:
        """Do a write of the agent's own, as `Clock.then` does."""
        transfer = Transfer()
        self._own[transfer] = _Destination(folder, side)

        def end(done: Future[T]) -> None:
            self._own.pop(transfer, None)
            then(done)

        self._clock.then(lambda: transfer.run(work), end)
        self._plan_report()
        return transfer

    def hear(self, news: Moving) -> None:
        self._moved[news.directory][news.file] += news.nbytes
        self._plan_report()

    def give_up(self, side: int | None = None) -> None:
        """Make the writes from this side's buffers fail, or all writes. It must come before a buffer is reused."""
        for transfer in [found for found, place in self._own.items() if side is None or place.side == side]:
            self.cancel(transfer)

    def cancel(self, transfer: Transfer) -> None:
        transfer.give_up()
        self._own.pop(transfer, None)

    def _plan_report(self) -> None:
        if not self._planned:
            self._planned = True
            self._clock.later(self._seconds, self._report)

    def _report(self) -> None:
        for transfer, place in self._own.items():
            if nbytes := transfer.take_moved():
                self._moved[place.folder][""] += nbytes
        moved, self._moved, self._planned = self._moved, defaultdict(Counter), False
        for folder, files in moved.items():
            self._send(Moved(folder, dict(files)))
        if self._own:
            self._plan_report()
