"""Copies this rank's share of the large state into the agent's memory, at the steps that the agent names."""

from __future__ import annotations

import mmap
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

from safelaunch import messages as m

# The agent answers as soon as every rank has finished the snapshot before. Past this, training matters more.
ANSWER_SECONDS = 10.0


class Source(Protocol):
    def copy_into(self, memory: memoryview, keys: Sequence[str]) -> tuple[m.Stored, ...] | None: ...


class Copier:
    def __init__(self, send: Callable[[m.Message], None], every: Sequence[int]) -> None:
        self._send, self._every = send, every
        self._changed = threading.Condition()
        self._order: tuple[m.Assign, Future[mmap.mmap]] | None = None
        self._skip: tuple[int, int] | None = None
        self._interrupted = False
        self._maps: dict[int, tuple[int, Future[mmap.mmap]]] = {}

    def assign(self, order: m.Assign, descriptor: int) -> None:
        """On the control thread. A new buffer's pages are made now, so that the step does not wait for them."""
        inode = os.fstat(descriptor).st_ino
        if order.buffer in self._maps and self._maps[order.buffer][0] == inode:
            os.close(descriptor)
        else:
            self._maps[order.buffer] = inode, Future()
            arguments = descriptor, order.nbytes, self._maps[order.buffer][1]
            threading.Thread(target=_map, args=arguments, name="safelaunch-map", daemon=True).start()
        with self._changed:
            self._order = order, self._maps[order.buffer][1]
            self._changed.notify_all()

    def skip(self, order: m.Skip) -> None:
        with self._changed:
            self._skip = order.call, order.step
            self._changed.notify_all()

    def interrupt(self, interrupted: bool) -> None:
        """A census must not find this rank waiting."""
        with self._changed:
            self._interrupted = interrupted
            self._changed.notify_all()

    def wanted(self, before: int, step: int) -> bool:
        return self._order is not None or (bool(self._every) and self._due(before, step) is not None)

    def _due(self, before: int, step: int) -> int | None:
        return max((due for every in self._every if (due := step // every * every) > before), default=None)

    def at_commit(self, call: int, before: int, step: int, source: Source, record: bytes) -> None:
        """The rank has just gone from step `before` to `step`."""
        began = time.monotonic()
        with self._changed:
            if (due := self._due(before, step)) is not None and not self._answered(call, due):
                self._send(m.Due(call, due))
                self._changed.wait_for(lambda: self._interrupted or self._answered(call, due), ANSWER_SECONDS)
            if self._order is None or (self._order[0].call, self._order[0].step) > (call, step):
                return
            (order, mapping), self._order = self._order, None
        stored, copying = None, began
        if order.call == call and order.step > before and mapping.exception() is None:
            memory, copying = mapping.result(), time.monotonic()
            if len(record) <= order.nbytes - order.record_at:
                stored = source.copy_into(memoryview(memory)[: order.record_at], order.keys)
                memory[order.record_at : order.record_at + len(record)] = record
        self._send(m.Copied(order.number, stored, len(record), time.monotonic() - copying))

    def _answered(self, call: int, step: int) -> bool:
        assigned = self._order is not None and (self._order[0].call, self._order[0].step) == (call, step)
        return assigned or self._skip == (call, step)


def _map(descriptor: int, nbytes: int, result: Future[mmap.mmap]) -> None:
    try:
        memory = mmap.mmap(descriptor, nbytes, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        memory.madvise(mmap.MADV_DONTFORK)  # loader workers would keep it alive, and take longer to start
        result.set_result(memory)
    except OSError as error:
        result.set_exception(error)
    finally:
        os.close(descriptor)
