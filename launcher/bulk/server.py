"""The binary channel's serving side. It has its own listener and threads, and shares nothing with the links."""

from __future__ import annotations

import array
import contextlib
import fcntl
import hmac
import os
import resource
import select
import socket
import termios
import threading
import time
import traceback
from collections.abc import Generator

import xxhash

from safelaunch.bulk import BLOCK_BYTES, MAGIC, REQUEST, TICKS, TRAILER, Answer, ticket_for

from .interfaces import Blob, Finder

_THREADS = 4
_HASH_BYTES = 1 << 18  # stays in the processor's cache
_MOST_CALLERS = 4096

_Steps = Generator[int, None, None]  # yields the event to wait for


class _Caller:
    """One connection. It holds no bytes of a blob: the kernel sends those from the memfd, as fast as they are taken."""

    def __init__(self, connection: socket.socket, secret: str, find: Finder) -> None:
        self.socket, self._secret, self._find = connection, secret, find
        self.trusted = self.answering = False
        self._sent = self._taken = self._still = 0
        self.steps = self._converse()

    def has_stalled(self) -> bool:
        """Count one tick. Only bytes that the other side has taken are progress, so a stranger makes none."""
        fcntl.ioctl(self.socket, termios.TIOCOUTQ, queued := array.array("i", [0]))
        taken, self._taken = self._taken, self._sent - queued[0]
        self._still = self._still + 1 if taken == self._taken else 0
        return self._still >= TICKS

    def _converse(self) -> _Steps:
        while True:
            yield from self._receive(head := bytearray(REQUEST.size))
            magic, ticket, offset, nbytes, checked, shelf_bytes, name_bytes = REQUEST.unpack(head)
            if magic != MAGIC:
                return
            yield from self._receive(names := bytearray(shelf_bytes + name_bytes))
            if not hmac.compare_digest(ticket, ticket_for(self._secret, bytes(names[:shelf_bytes]))):
                yield from self._send(bytes([Answer.BAD_TICKET]))
                return
            self.trusted = self.answering = True
            yield from self._answer(names[:shelf_bytes].decode(), names[shelf_bytes:].decode(), offset, nbytes, checked)
            self.answering = False
            yield select.EPOLLIN

    def _answer(self, shelf: str, name: str, offset: int, nbytes: int, checked: bool) -> _Steps:
        blob = self._find(shelf, name)
        if blob is None or offset + nbytes > blob.nbytes:
            yield from self._send(bytes([Answer.NOT_HELD if blob is None else Answer.TOO_SHORT]))
            return
        yield from self._send(bytes([Answer.GRANTED]), socket.MSG_MORE)
        state, end = xxhash.xxh3_128(), offset + nbytes
        while offset < end:
            yield select.EPOLLOUT  # the others get a turn after each block
            with contextlib.suppress(BlockingIOError):
                if not (
                    sent := os.sendfile(self.socket.fileno(), blob.descriptor, offset, min(BLOCK_BYTES, end - offset))
                ):
                    raise EOFError
                if checked:
                    _add_range(state, blob, offset, sent)
                offset, self._sent = offset + sent, self._sent + sent
        # If it is still on offer, nothing has overwritten what the checksum was taken of.
        verdict = Answer.NOT_HELD if self._find(shelf, name) is None else Answer.GRANTED
        yield from self._send(TRAILER.pack(verdict, state.digest()))

    def _receive(self, memory: bytearray) -> _Steps:
        rest = memoryview(memory)
        while rest:
            try:
                if not (nbytes := self.socket.recv_into(rest)):
                    raise EOFError
                rest = rest[nbytes:]
            except BlockingIOError:
                yield select.EPOLLIN

    def _send(self, data: bytes, flags: int = 0) -> _Steps:
        while data:
            try:
                sent = self.socket.send(data, flags | socket.MSG_NOSIGNAL)
                data, self._sent = data[sent:], self._sent + sent
            except BlockingIOError:
                yield select.EPOLLOUT


def _add_range(state: xxhash.xxh3_128, blob: Blob, offset: int, nbytes: int) -> None:
    """A mapping would be no faster, and would end the agent with SIGBUS if the blob were cut short meanwhile."""
    for start in range(offset, offset + nbytes, _HASH_BYTES):
        state.update(os.pread(blob.descriptor, min(_HASH_BYTES, offset + nbytes - start), start))


class BulkServer:
    def __init__(
        self, listener: socket.socket, secret: str, find: Finder, seconds: float, most_callers: int | None = None
    ) -> None:
        """A connection that moves nothing for `seconds` is closed. Callers beyond the most wait in the backlog."""
        self._listener, self._secret, self._find, self._tick = listener, secret, find, seconds / TICKS
        # The links and the workers' sockets must never lack a descriptor.
        self._most = most_callers or min(_MOST_CALLERS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        self._callers: dict[int, _Caller] = {}  # by descriptor, the oldest first
        self._changed = threading.Condition()  # a caller has gone, or has had its answer
        self._ready = select.epoll()
        listener.setblocking(False)
        with contextlib.suppress(OSError):  # a true caller is then known for one as soon as it is accepted
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 1)
        for work in (self._admit, *[self._work] * _THREADS):
            threading.Thread(target=work, name="safelaunch-bulk", daemon=True).start()

    def _admit(self) -> None:
        waiting, next_tick = select.poll(), time.monotonic() + self._tick
        waiting.register(self._listener, select.POLLIN)
        while True:
            left = max(0, next_tick - time.monotonic())
            if waiting.poll(1000 * left if self._callers else None) and self._make_room():
                self._accept()
            if time.monotonic() >= next_tick:
                next_tick = time.monotonic() + self._tick
                self._end_stalled()

    def _make_room(self) -> bool:
        """Strangers go first, and then a caller that is between two requests, since it will call again."""
        with self._changed:
            if len(self._callers) >= self._most:
                idle = (caller for caller in self._callers.values() if not caller.answering)
                if (least := min(idle, key=lambda caller: caller.trusted, default=None)) is not None:
                    _hang_up(least)
                self._changed.wait(self._tick)
            return len(self._callers) < self._most

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # out of descriptors or memory
            with self._changed:
                self._changed.wait(self._tick)
            return
        caller = _Caller(connection, self._secret, self._find)
        with self._changed:
            self._callers[connection.fileno()] = caller
        self._advance(caller, new=True)

    def _end_stalled(self) -> None:
        with self._changed:
            for caller in self._callers.values():
                with contextlib.suppress(OSError):
                    if caller.has_stalled():
                        _hang_up(caller)

    def _work(self) -> None:
        while True:
            for descriptor, _ in self._ready.poll(maxevents=1):
                self._advance(self._callers[descriptor])

    def _advance(self, caller: _Caller, new: bool = False) -> None:
        """One thread at a time has a caller, since each event is given out once."""
        try:
            if new:
                caller.socket.setblocking(False)
                caller.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            event = next(caller.steps)
            (self._ready.register if new else self._ready.modify)(caller.socket, event | select.EPOLLONESHOT)
        except Exception as error:
            if not isinstance(error, StopIteration | EOFError | OSError | UnicodeError):
                traceback.print_exc()  # a fault of ours, which must not cost the other callers a thread
            caller.steps.close()
            with self._changed:
                del self._callers[caller.socket.fileno()]
                with contextlib.suppress(OSError):
                    self._ready.unregister(caller.socket)
                caller.socket.close()
                self._changed.notify()
        else:
            if event == select.EPOLLIN:
                with self._changed:
                    self._changed.notify()


def _hang_up(caller: _Caller) -> None:
    """That wakes whichever thread gets the caller next, which closes it."""
    with contextlib.suppress(OSError):
        caller.socket.shutdown(socket.SHUT_RDWR)
