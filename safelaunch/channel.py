"""Messages, one JSON line each, over a Unix socket."""

from __future__ import annotations

import array
import json
import os
import socket
import threading
from collections import deque
from collections.abc import Sequence

from . import codec
from .messages import Message

_MOST_DESCRIPTORS = 16


class Channel:
    """Any thread may send. One thread receives."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.ended = False
        self._descriptors: list[int] = []
        self._partial = bytearray()
        self._inbox: deque[Message] = deque()
        self._sending = threading.RLock()

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> bool:
        """False if the other side is gone, which the receiving end deals with."""
        line = codec.dumps(message).encode() + b"\n"
        try:
            with self._sending:
                if descriptors:
                    line = line[socket.send_fds(self.socket, [line], descriptors) :]
                self.socket.sendall(line, socket.MSG_NOSIGNAL)
        except OSError:
            return False
        return True

    def receive(self) -> Message | None:
        """Wait for the next message. None when the other side is gone."""
        while not self._inbox and not self.ended:
            self._read()
        return self._inbox.popleft() if self._inbox else None

    def receive_ready(self) -> list[Message]:
        """The messages completed by one read, for a socket that is known to be readable."""
        self._read()
        return self.receive_buffered()

    def receive_buffered(self) -> list[Message]:
        messages = list(self._inbox)
        self._inbox.clear()
        return messages

    def take_descriptor(self) -> int:
        return self._descriptors.pop(0)

    def close(self) -> None:
        self.ended = True
        self.socket.close()
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _read(self) -> None:
        try:
            data, extras, _, _ = self.socket.recvmsg(
                1 << 17, socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS), socket.MSG_CMSG_CLOEXEC
            )
        except OSError:
            data, extras = b"", []
        for _, _, payload in extras:
            self._descriptors += array.array("i", payload)
        self.ended = not data
        self._partial += data
        if b"\n" in data:
            *lines, self._partial = self._partial.split(b"\n")
            self._inbox.extend(codec.decode(Message, json.loads(line)) for line in lines)
