"""A listener for this user's processes alone."""

from __future__ import annotations

import os
import secrets
import socket
import struct
from collections.abc import Callable

from ..loop import Loop


class PrivateListener:
    """An abstract socket leaves no file behind. Any local user can reach it, so each peer's user is checked."""

    def __init__(self, loop: Loop, backlog: int, on_peer: Callable[[socket.socket, int], None]) -> None:
        """`on_peer` gets each connection, and the id of the process that made it."""
        self._loop, self._on_peer = loop, on_peer
        self.address = f"safelaunch-{secrets.token_hex(12)}"
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(f"\0{self.address}")
        self._socket.listen(backlog)
        loop.watch(self._socket, self._accept)

    def _accept(self) -> None:
        connection, _ = self._socket.accept()
        pid, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user == os.geteuid():
            self._on_peer(connection, pid)
        else:
            connection.close()

    def close(self) -> None:
        self._loop.unwatch(self._socket)
        self._socket.close()
