"""Whether the writing of one checkpoint still moves, by the word of those who write it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from safelaunch.messages import Message
from safelaunch.transfer import Transfer

from ..cluster.group import Group
from ..cluster.peers import Peer
from ..protocol.summaries import Moved
from ..topic import Topic

T = TypeVar("T")

STALLED = "the storage took nothing for the length of --rescue-timeout"
_LOOKS = 8  # in one timeout. Looks are counted and not seconds, so a job that was suspended does not seem stalled


class Movement:
    def __init__(self, group: Group, folder: Path, timeout: float) -> None:
        self.timeout = timeout
        self.nbytes = 0  # that have been written so far, more or less
        self.moves = 0  # how often something has come further
        self.closed = False
        self.stalled = False  # nothing has moved for the timeout
        self.moved: Topic[[str]] = Topic()  # with the name of a rank's file
        self.stopped: Topic[[]] = Topic()  # when it stalls
        self._clock, self._folder = group.clock, str(folder)
        self._own = Transfer()
        self._quiet_looks = 0
        self._listening = group.heard.subscribe(self._hear)
        self._clock.later(timeout / _LOOKS, self._look)

    def note(self) -> None:
        """Something has come further."""
        self.moves += 1
        self._quiet_looks = -1  # the next look is not a whole period away

    def watched(self, work: Callable[[], T]) -> Callable[[], T]:
        """The leader's own work on the storage, for another thread. What it writes counts."""
        self.note()
        return lambda: self._own.run(work)

    def call(self, work: Callable[[], T]) -> T:
        """As `Clock.call`, for as long as anything moves."""
        future = self._clock.start(self.watched(work))
        self._clock.until(lambda: future.done() or self.stalled or self._clock.hurried)
        if not future.done():
            raise TimeoutError(STALLED if self.stalled else "interrupted")
        return future.result()

    def close(self) -> None:
        """Stop watching. Work of the leader's that has not ended fails when it next moves."""
        self.closed, self.moved, self.stopped = True, Topic(), Topic()
        self._listening.cancel()
        self._own.give_up()

    def _hear(self, _: Peer, news: Message) -> None:
        if isinstance(news, Moved) and news.folder == self._folder:
            self.note()
            for file, nbytes in news.files.items():
                self.nbytes += nbytes
                self.moved.emit(file)

    def _look(self) -> None:
        if self.closed:
            return
        self._quiet_looks = 0 if self._own.take_moved() else self._quiet_looks + 1
        if self._quiet_looks < _LOOKS:
            self._clock.later(self.timeout / _LOOKS, self._look)
        else:
            self.stalled = True
            self.stopped.emit()
