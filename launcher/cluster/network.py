"""Links between agents: JSON lines over TCP. A thread keeps them, so they stay alive while the agent is busy."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import selectors
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

from safelaunch import codec
from safelaunch.messages import Message

from ..loop import UNHEALTHY_SECONDS, Loop
from ..topic import Topic

_CONNECT_SECONDS, _RESOLVE_SECONDS = 2.0, 30.0
_BEATS = 8  # that must be missed in a row. They are counted, not timed, so a suspended job loses no node
_STRANGER_BYTES, _READ_BYTES = 1 << 20, 1 << 18
_MANY_LINKS, _GATHER_SECONDS = 128, 0.01
# Each read and write lets go of the GIL. At Python's 5 ms, a busy leader would keep a thousand beats waiting for 5 s.
_SWITCH_SECONDS = 0.0001
_CLOSED = "its connection closed"


@dataclass(eq=False)
class Link:
    """A connection to another agent. All of it belongs to the agent's loop, but any thread may `send`."""

    send: Callable[[Message], None] = lambda _: None
    close: Callable[[], None] = lambda: None  # what has been sent still arrives
    inbox: deque[Message] = field(default_factory=deque)
    news: Topic[[]] = field(default_factory=Topic)  # a message has come, or the link is lost
    lost: str | None = None  # how
    silent: bool = False  # the peer may live, beyond our reach
    refused: bool = False  # its host is there, and nothing listens
    trusted: bool = True  # or else a caller that has yet to show the secret

    def trust(self) -> None:
        self.trusted = True

    def deliver(self, message: Message) -> None:
        self.inbox.append(message)
        self.news.emit()

    def lose(self, how: str, silent: bool = False, refused: bool = False) -> None:
        if self.lost is None:
            self.lost, self.silent, self.refused = how, silent, refused
            self.news.emit()


class _Connection(asyncio.BufferedProtocol):
    """The network thread's side of a link."""

    def __init__(self, link: Link, post: Callable[[Callable[[], object]], None], buffer: memoryview) -> None:
        """`post` has the agent's thread do something. All connections read into the one `buffer`."""
        self.ended = False
        self._link, self._post, self._buffer = link, post, buffer
        self._transport: asyncio.Transport | None = None
        self._unsent: list[bytes] = []
        self._partial = bytearray()
        self._missed = 0  # beats
        self._closing = self._closed = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.flush()

    def put(self, data: bytes | None) -> None:
        """Queue `data` for the next `flush`. None closes our side after what is queued."""
        if data is None:
            self._closing = True
        elif not self._closing:
            self._unsent.append(data)

    def flush(self) -> None:
        if self._transport is None:
            return
        unsent, self._unsent = self._unsent, []
        if self._transport.is_closing() or self._closed:
            return
        self._transport.write(b"".join(unsent))
        if self._closing:
            self._closed = True
            with contextlib.suppress(OSError):
                self._transport.write_eof()  # a full close could reset the connection, and our last words with it

    def beat(self, healthy: bool, node_seconds: float) -> None:
        if self._transport is None:
            return
        self._missed += 1
        if self._missed >= _BEATS:
            self.end(f"it was silent for {node_seconds:g} s", silent=True)
        elif healthy:
            self.put(b"\n")
            self.flush()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._missed, data = 0, bytes(self._buffer[:nbytes])
        if not self._link.trusted and len(self._partial) >= _STRANGER_BYTES:
            self.end(_CLOSED)
            return
        self._partial += data
        if b"\n" in data:
            *lines, self._partial = self._partial.split(b"\n")
            try:
                for line in filter(None, lines):
                    self._post(functools.partial(self._link.deliver, codec.decode(Message, json.loads(line.decode()))))
            except (ValueError, RecursionError):
                self.end("it does not speak our protocol")

    def eof_received(self) -> None:
        self.end(_CLOSED)

    def connection_lost(self, error: Exception | None) -> None:
        self.end(_CLOSED)

    def end(self, how: str, silent: bool = False, refused: bool = False) -> None:
        if not self.ended:
            self.ended = True
            if self._transport is not None:
                self._transport.abort()
            self._post(lambda: self._link.lose(how, silent, refused))


class _PacedSelector(selectors.DefaultSelector):
    """With many links, lets messages gather for a moment, since waking for each costs more than reading it.

    It hands out only so many links in a turn, since the timer of the heartbeats runs between turns.
    """

    _behind = False

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout != 0 and not self._behind and len(self.get_map()) > _MANY_LINKS:
            time.sleep(_GATHER_SECONDS)
            timeout = timeout and max(0, timeout - _GATHER_SECONDS)
        ready = super().select(timeout)
        self._behind = len(ready) > _MANY_LINKS
        return ready[:_MANY_LINKS]


class Network:
    def __init__(self, loop: Loop, listener: socket.socket, node_seconds: float) -> None:
        self.incoming: Topic[[Link]] = Topic()
        self._loop, self._node_seconds = loop, node_seconds
        self._last: tuple[Message | None, bytes] = None, b""
        self._outbox: deque[tuple[_Connection, bytes | None]] = deque()
        self._sending = False  # whether the network thread has been asked to empty the outbox
        self._connections: list[_Connection] = []
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._news: list[Callable[[], object]] = []  # for the agent's thread
        self._tasks: set[asyncio.Task[None]] = set()
        self._io = asyncio.SelectorEventLoop(_PacedSelector())
        threading.Thread(target=self._io.run_forever, name="safelaunch-network", daemon=True).start()
        self._listening = asyncio.run_coroutine_threadsafe(self._listen(listener), self._io)

    async def _listen(self, listener: socket.socket) -> asyncio.Server:
        def accept() -> _Connection:
            link, connection = self._new_link(trusted=False)
            self._connections.append(connection)
            self._post(lambda: self.incoming.emit(link))
            return connection

        self._beat()
        return await self._io.create_server(accept, sock=listener, backlog=4096)

    def _post(self, callback: Callable[[], object]) -> None:
        """Queue work for the agent's thread. It gets a turn's worth at once, or the two would fight for the GIL."""
        if not self._news:
            self._io.call_soon(self._hand_over)
        self._news.append(callback)

    def _hand_over(self) -> None:
        news, self._news = self._news, []
        for callback in news:
            self._loop.post(callback)

    def _beat(self) -> None:
        self._io.call_later(self._node_seconds / _BEATS, self._beat)
        healthy = time.monotonic() - self._loop.turned_at < UNHEALTHY_SECONDS  # else the agent is as good as dead
        self._connections = [connection for connection in self._connections if not connection.ended]
        if len(self._connections) > _MANY_LINKS:
            sys.setswitchinterval(_SWITCH_SECONDS)
        for connection in self._connections:
            connection.beat(healthy, self._node_seconds)

    def connect(self, address: str, port: int) -> Link:
        """Call another agent. The link can be sent on at once, and is lost if the agent cannot be reached."""
        link, connection = self._new_link()

        async def call() -> None:
            try:
                await self._open(connection, address, port)
            except (OSError, UnicodeError, asyncio.TimeoutError) as error:
                refused = isinstance(error, ConnectionRefusedError)
                how = "connection refused" if refused else getattr(error, "strerror", None) or "timed out"
                connection.end(how, not refused, refused)

        def begin() -> None:
            self._connections.append(connection)
            self._tasks.add(task := self._io.create_task(call()))  # asyncio keeps only a weak reference
            task.add_done_callback(self._tasks.discard)

        self._io.call_soon_threadsafe(begin)
        return link

    async def _open(self, connection: _Connection, address: str, port: int) -> None:
        """Try each of the name's addresses. Resolving has its own limit, lest a slow resolver make a peer look dead."""

        async def reach(host: str) -> None:
            await asyncio.wait_for(self._io.create_connection(lambda: connection, host, port), _CONNECT_SECONDS)

        found = await asyncio.wait_for(self._io.getaddrinfo(address, port, type=socket.SOCK_STREAM), _RESOLVE_SECONDS)
        *others, last = (str(info[4][0]) for info in found)
        for other in others:
            with contextlib.suppress(OSError, asyncio.TimeoutError):
                return await reach(other)
        await reach(last)

    def _new_link(self, trusted: bool = True) -> tuple[Link, _Connection]:
        def put(data: bytes | None) -> None:
            self._outbox.append((connection, data))
            if not self._sending:
                self._sending = True
                self._io.call_soon_threadsafe(self._send)

        link = Link(lambda message: put(self._encode(message)), lambda: put(None), trusted=trusted)
        connection = _Connection(link, self._post, self._buffer)
        return link, connection

    def _send(self) -> None:
        self._sending = False  # first, so that what is queued from here on asks again
        touched = set()
        for _ in range(len(self._outbox)):
            connection, data = self._outbox.popleft()
            connection.put(data)
            touched.add(connection)
        for connection in touched:
            connection.flush()

    def _encode(self, message: Message) -> bytes:
        """A message is encoded once, though it goes to every node."""
        if (last := self._last)[0] is not message:
            last = self._last = message, codec.dumps(message).encode() + b"\n"
        return last[1]
