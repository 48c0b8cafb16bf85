"""Links between agents: JSON lines over TCP. A thread keeps them, so they stay alive while the agent is busy."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from safelaunch import codec
from safelaunch.messages import Message

from ..loop import UNHEALTHY_SECONDS, Loop

_CONNECT_SECONDS, _RESOLVE_SECONDS = 2.0, 30.0
_BEATS = 8  # that must be missed in a row. They are counted, not timed, so a suspended job loses no node
_STRANGER_BYTES = 1 << 20


@dataclass(eq=False)
class Link:
    """All of it belongs to the agent's loop, but any thread may `send`."""

    send: Callable[[Message], None] = lambda _: None
    close: Callable[[], None] = lambda: None  # what has been sent still arrives
    inbox: deque[Message] = field(default_factory=deque)
    on_news: Callable[[], None] = lambda: None
    lost: str | None = None  # how
    silent: bool = False  # the peer may live, beyond our reach
    refused: bool = False  # its host is there, and nothing listens
    trusted: bool = True

    def deliver(self, message: Message) -> None:
        self.inbox.append(message)
        self.on_news()

    def lose(self, how: str, silent: bool = False, refused: bool = False) -> None:
        if self.lost is None:
            self.lost, self.silent, self.refused = how, silent, refused
            self.on_news()


class Network:
    def __init__(self, loop: Loop, listener: socket.socket, node_seconds: float) -> None:
        self.on_link: Callable[[Link], None] = lambda link: link.close()
        self._loop, self._node_seconds = loop, node_seconds
        self._last: tuple[Message | None, bytes] = None, b""
        self._io = asyncio.new_event_loop()
        threading.Thread(target=self._io.run_forever, name="safelaunch-network", daemon=True).start()
        self._listening = asyncio.run_coroutine_threadsafe(self._listen(listener), self._io)
        self._tasks: set[asyncio.Task[None]] = set()

    async def _listen(self, listener: socket.socket) -> asyncio.Server:
        async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            link, outbox = self._new_link()
            link.trusted = False
            self._loop.post(lambda: self.on_link(link))
            await self._serve(link, outbox, reader, writer)

        return await asyncio.start_server(accept, sock=listener, backlog=4096)

    def connect(self, address: str, port: int) -> Link:
        """The link can be sent on at once. If the peer cannot be reached, it is lost."""
        link, outbox = self._new_link()

        async def call() -> None:
            try:
                streams = await self._open(address, port)
            except (OSError, UnicodeError, asyncio.TimeoutError) as error:
                refused = isinstance(error, ConnectionRefusedError)
                how = "connection refused" if refused else getattr(error, "strerror", None) or "timed out"
                self._loop.post(lambda: link.lose(how, not refused, refused))
            else:
                await self._serve(link, outbox, *streams)

        def begin() -> None:
            self._tasks.add(task := self._io.create_task(call()))  # asyncio keeps only a weak reference
            task.add_done_callback(self._tasks.discard)

        self._io.call_soon_threadsafe(begin)
        return link

    async def _open(self, address: str, port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """A slow resolver must not make a live peer look dead, so it has a limit of its own."""
        found = await asyncio.wait_for(self._io.getaddrinfo(address, port, type=socket.SOCK_STREAM), _RESOLVE_SECONDS)
        *others, last = (str(info[4][0]) for info in found)
        for other in others:
            with contextlib.suppress(OSError, asyncio.TimeoutError):
                return await asyncio.wait_for(asyncio.open_connection(other, port), _CONNECT_SECONDS)
        return await asyncio.wait_for(asyncio.open_connection(last, port), _CONNECT_SECONDS)

    def _new_link(self) -> tuple[Link, asyncio.Queue[bytes | None]]:
        outbox: asyncio.Queue[bytes | None] = asyncio.Queue()

        def put(data: bytes | None) -> None:
            self._io.call_soon_threadsafe(outbox.put_nowait, data)

        return Link(lambda message: put(self._encode(message)), lambda: put(None)), outbox

    def _encode(self, message: Message) -> bytes:
        """Once, though it goes to every node."""
        if (last := self._last)[0] is not message:
            last = self._last = message, codec.dumps(message).encode() + b"\n"
        return last[1]

    async def _serve(
        self,
        link: Link,
        outbox: asyncio.Queue[bytes | None],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        missed, silent, how = 0, False, "its connection closed"

        async def write() -> None:
            while (data := await outbox.get()) is not None:
                if not writer.is_closing():
                    writer.write(data)
            with contextlib.suppress(OSError):
                writer.write_eof()  # a full close could reset the connection, and our last words with it

        async def beat() -> None:
            nonlocal missed, silent, how
            while missed < _BEATS:
                await asyncio.sleep(self._node_seconds / _BEATS)
                missed += 1
                if time.monotonic() - self._loop.turned_at < UNHEALTHY_SECONDS:  # else the agent is as good as dead
                    outbox.put_nowait(b"\n")
            silent, how = True, f"it was silent for {self._node_seconds:g} s"
            writer.transport.abort()

        helpers, partial = [asyncio.ensure_future(write()), asyncio.ensure_future(beat())], bytearray()
        try:
            while (data := await reader.read(1 << 20)) and (link.trusted or len(partial) < _STRANGER_BYTES):
                missed = 0
                partial += data
                if b"\n" in data:
                    *lines, partial = partial.split(b"\n")
                    for line in filter(None, lines):
                        self._loop.post(functools.partial(link.deliver, codec.decode(Message, json.loads(line))))
        except OSError:
            pass
        except (ValueError, RecursionError):
            how = "it does not speak our protocol"
        for helper in helpers:
            helper.cancel()
        writer.transport.abort()
        self._loop.post(lambda: link.lose(how, silent))
