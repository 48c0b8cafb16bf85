"""A worker's socket to its agent."""

from __future__ import annotations

import select
import socket
import struct
from collections.abc import Callable, Sequence

from safelaunch import messages as m
from safelaunch.channel import Channel

from ..startup import descriptors

CUT_OFF = (
    "native code has closed the descriptors that lead to the agent; use os.close or os.closerange, which spare them"
)
_LOOK_MILLISECONDS = 500  # a wait on the socket keeps it open, and would not end if the script closed it


class AgentConnection:
    """Sends and receives until the agent ends, or the script closes the socket. Then it calls `on_cut_off`, once."""

    def __init__(self, channel: Channel, on_cut_off: Callable[[], None]) -> None:
        self._channel, self._on_cut_off = channel, on_cut_off

    def is_intact(self) -> bool:
        if descriptors.is_intact(self._channel.socket.fileno()):
            return True
        if self._channel.socket.detach() != -1:  # the number may be the script's by now
            self._on_cut_off()
        return False

    def send(self, message: m.Message, files: Sequence[int] = ()) -> None:
        if self.is_intact():
            self._channel.send(message, files)

    def agent_pid(self) -> int:
        credentials = self._channel.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        return int(struct.unpack("3i", credentials)[0])

    def take_descriptor(self) -> int:
        """The descriptor that came with the last message."""
        return self._channel.take_descriptor()

    def receive(self, handle: Callable[[m.Message], None]) -> bool:
        """Pass on each of the agent's messages. Returns True when the agent has ended, and False when cut off."""
        channel, poller = self._channel, select.poll()
        poller.register(channel.socket, select.POLLIN)
        messages = channel.receive_buffered()
        while not channel.ended:
            for message in messages:
                handle(message)
            ready = poller.poll(_LOOK_MILLISECONDS)
            messages = channel.receive_ready() if self.is_intact() and ready else []
            if not self.is_intact():
                return False
        return True

    def close(self) -> None:
        if not descriptors.is_intact(self._channel.socket.fileno()):
            self._channel.socket.detach()
        self._channel.close()
