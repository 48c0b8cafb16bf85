"""The binary channel's format, and its calling side.

A caller sends a request for a range of a named blob. It gets a status, the bytes, and a second status with their
checksum if it asked for one. It may then send the next request. Each request shows a ticket, which opens one shelf of
blobs on one node. So a worker can be given a ticket, and the agents' secrets never travel here.
"""

from __future__ import annotations

import contextlib
import enum
import errno
import hmac
import socket
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import xxhash

from .transfer import note_moved

MAGIC = b"SLB1"
# The magic, the ticket, the offset, the length, whether to add a checksum, and the lengths of the shelf and the name.
REQUEST = struct.Struct("!4s32sQQ?BB")
TRAILER = struct.Struct("!B16s")
BLOCK_BYTES = 1 << 20
_FIREWALL = "; if a firewall blocks that port, set it with --data-port and open it"
_CLOSED = "its connection closed"
TICKS = 8  # that must pass in a row without a byte. They are counted, not timed, so a suspended job loses no read


class Answer(enum.IntEnum):
    GRANTED = 1
    BAD_TICKET = 2
    NOT_HELD = 3
    TOO_SHORT = 4


@dataclass(frozen=True)
class Shelf:
    """Where one node serves some blobs, such as the files of one checkpoint, and the ticket that opens them."""

    name: str
    host: str
    address: str
    port: int
    ticket: str


class FetchError(OSError):
    """Another node has not delivered. `unreachable` says that asking it for something else is of no use either."""

    def __init__(self, shelf: Shelf, name: str, how: str, unreachable: bool = False) -> None:
        where = f"{shelf.host} ({shelf.address}, port {shelf.port})"
        advice = _FIREWALL if unreachable and how != _CLOSED else ""
        super().__init__(errno.EIO, f"cannot read {name} from {where}: {how}{advice}")
        self.unreachable = unreachable

    def __str__(self) -> str:
        return str(self.strerror)


def ticket_for(secret: str, shelf: bytes) -> bytes:
    return hmac.digest(secret.encode(), shelf, "sha256")


class _BrokenError(Exception):
    """The connection is of no more use."""

    def __init__(self, how: str, closed: bool = False) -> None:
        super().__init__(how)
        self.closed = closed


@contextlib.contextmanager
def _on_network() -> Iterator[None]:
    """Tells the network's errors from those of the memory that is being filled."""
    try:
        yield
    except (ConnectionResetError, BrokenPipeError) as error:
        raise _BrokenError(_CLOSED, closed=True) from error
    except (OSError, UnicodeError) as error:
        how = getattr(error, "strerror", None) or str(error)
        raise _BrokenError(how[:1].lower() + how[1:]) from error


class ShelfConnection:
    """Reads from one shelf, on one thread at a time. It connects when it is first used, and again after an error."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._socket: socket.socket | None = None
        self._seconds = 0.0

    def read(
        self, name: str, offset: int, nbytes: int, places: Iterable[memoryview], seconds: float, check: str | bool
    ) -> str:
        """Fill `places`, which have `nbytes` in all, with a range of a blob. Returns its checksum, if it is checked.

        `check` is the checksum of the range, or True for the one that the other node computes from its memory.
        Raises FetchError, also if no byte comes for `seconds`.
        """
        self._seconds, state = seconds, xxhash.xxh3_128()
        try:
            answer = self._ask(name, offset, nbytes, check is True)
            problem = self._take(places, check, state) if answer == Answer.GRANTED else _refusal(answer)
        except BaseException as error:
            self.close()  # it may be in the middle of an answer
            if isinstance(error, _BrokenError):
                raise FetchError(self._shelf, name, str(error), unreachable=True) from error
            raise
        if problem is not None:
            raise FetchError(self._shelf, name, problem)
        return state.hexdigest()

    def close(self) -> None:
        connection, self._socket = self._socket, None
        if connection is not None:
            connection.close()

    def _ask(self, name: str, offset: int, nbytes: int, checked: bool) -> int:
        shelf, blob = self._shelf.name.encode(), name.encode()
        fields = MAGIC, bytes.fromhex(self._shelf.ticket), offset, nbytes, checked, len(shelf), len(blob)
        request = REQUEST.pack(*fields) + shelf + blob
        try:
            return self._send(request)
        except _BrokenError as error:
            if not error.closed:
                raise
        self.close()  # the other node closes connections that are idle
        return self._send(request)

    def _send(self, request: bytes) -> int:
        with _on_network():
            if self._socket is None:
                self._socket = socket.create_connection((self._shelf.address, self._shelf.port), self._seconds)
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket.settimeout(self._seconds / TICKS)
            self._socket.sendall(request, socket.MSG_NOSIGNAL)
        self._receive(memoryview(answer := bytearray(1)))
        return answer[0]

    def _take(self, places: Iterable[memoryview], check: str | bool, state: xxhash.xxh3_128) -> str | None:
        for place in places:
            for start in range(0, len(place), BLOCK_BYTES):
                with place[start : start + BLOCK_BYTES] as block:
                    self._receive(block)
                    if check:
                        state.update(block)
        self._receive(memoryview(trailer := bytearray(TRAILER.size)))
        answer, theirs = TRAILER.unpack(trailer)
        if answer != Answer.GRANTED:
            return _refusal(answer)
        wrong = check and state.hexdigest() != (theirs.hex() if check is True else check)
        return "it does not match its checksum" if wrong else None

    def _receive(self, memory: memoryview) -> None:
        assert self._socket is not None
        filled = ticks = 0
        while filled < len(memory):
            with _on_network(), memory[filled:] as rest:
                try:
                    nbytes = self._socket.recv_into(rest)
                except TimeoutError:
                    if (ticks := ticks + 1) == TICKS:
                        raise _BrokenError(f"it was silent for {self._seconds:g} s") from None
                    continue
            if not nbytes:
                raise _BrokenError(_CLOSED, closed=True)
            filled, ticks = filled + nbytes, 0
            note_moved(nbytes)


def _refusal(answer: int) -> str:
    """Why a range was refused. Raises if the answer says that nothing else will be granted either."""
    if answer == Answer.NOT_HELD:
        return "it does not hold that"
    if answer == Answer.TOO_SHORT:
        return "its copy ends early"
    raise _BrokenError(
        "another agent has its port now" if answer == Answer.BAD_TICKET else "it does not speak our protocol"
    )
