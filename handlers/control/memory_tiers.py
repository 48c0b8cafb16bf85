"""The two tiers in memory, as a rank reaches them: its own agent's files, and those that other nodes hold."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator

from safelaunch.borrowing import Borrow, Lent, Whereabouts
from safelaunch.checkpoint import MANIFEST
from safelaunch.messages import Message
from safelaunch.peer_files import PeerFiles
from safelaunch.tiers import CACHED_BYTES, fill_from

_REMOTE_BYTES = 1 << 22  # each read is a round trip
_MOST_DESCRIPTORS = 64  # a replica reads the files of all ranks


class Borrower:
    """A worker's requests for its agent's files. Any thread but the control thread may make one."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send, self._numbers = send, itertools.count()
        self._answered = threading.Condition()
        self._answers: dict[int, tuple[int | None, Whereabouts | None]] = {}
        self._cut_off = False

    def borrow(self, checkpoint: str, file: str) -> tuple[int | None, Whereabouts | None]:
        """A descriptor of the file if the agent holds it, which the caller must close; and `Lent.elsewhere`."""
        self._send(Borrow(number := next(self._numbers), checkpoint, file))
        with self._answered:
            self._answered.wait_for(lambda: number in self._answers or self._cut_off)
            return self._answers.pop(number, (None, None))

    def hear(self, answer: Lent, descriptor: int | None) -> None:
        with self._answered:
            self._answers[answer.number] = descriptor, answer.elsewhere
            self._answered.notify_all()

    def note_cut_off(self) -> None:
        with self._answered:
            self._cut_off = True
            self._answered.notify_all()


class AgentTier:
    _PLACE = "its agent's memory"

    def __init__(self, borrower: Borrower, checkpoint: str) -> None:
        self._borrower, self._checkpoint = borrower, checkpoint
        manifest, self.elsewhere = borrower.borrow(checkpoint, MANIFEST)
        self._descriptors = {} if manifest is None else {MANIFEST: manifest}
        self._lacking = {MANIFEST} - self._descriptors.keys()

    def manifests(self) -> Iterator[tuple[str, bytes]]:
        if (descriptor := self._descriptor(MANIFEST)) is not None:
            with contextlib.suppress(OSError):
                yield self._PLACE, os.pread(descriptor, os.fstat(descriptor).st_size, 0)

    def stride(self, name: str) -> int:
        return 0 if self._descriptor(name) is None else CACHED_BYTES

    def fills(self, name: str, position: int, memory: memoryview) -> Iterator[str]:
        if (descriptor := self._descriptor(name)) is not None:
            with contextlib.suppress(OSError):  # as from a page that the hardware has given up
                if fill_from(lambda part, at: os.preadv(descriptor, [part], at), position, memory):
                    yield self._PLACE

    def _descriptor(self, name: str) -> int | None:
        if name not in self._descriptors and name not in self._lacking:
            if len(self._descriptors) >= _MOST_DESCRIPTORS:
                os.close(self._descriptors.pop(next(iter(self._descriptors))))
            if (descriptor := self._borrower.borrow(self._checkpoint, name)[0]) is None:
                self._lacking.add(name)
            else:
                self._descriptors[name] = descriptor
        return self._descriptors.get(name)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])


class PeerTier:
    def __init__(self, where: Whereabouts, rank: int, warn: Callable[[str], None] = lambda _: None) -> None:
        self._manifest_bytes, self._files = where.manifest_bytes, PeerFiles(where.shelves, rank, warn)

    def manifests(self) -> Iterator[tuple[str, bytes]]:
        text = memoryview(bytearray(self._manifest_bytes))
        return ((place, bytes(text)) for place in self.fills(MANIFEST, 0, text))

    def stride(self, name: str) -> int:
        return _REMOTE_BYTES if name in self._files else 0

    def fills(self, name: str, position: int, memory: memoryview) -> Iterator[str]:
        return (f"the memory of {host}" for host in self._files.fills(name, position, memory))

    def close(self) -> None:
        self._files.close()
