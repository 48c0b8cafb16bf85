"""One attempt's workers, and all that they have told the agent."""

from __future__ import annotations

import os
import secrets
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from safelaunch import messages as m
from safelaunch.channel import Channel
from safelaunch.journal import Journal, Record

from .evidence import Evidence
from .loop import Loop

_SEND_SECONDS = 5  # a stopped worker reads nothing


@dataclass
class Member:
    rank: int
    journal: Journal = field(default_factory=Journal.create)
    crash_file: int = field(default_factory=lambda: os.memfd_create("safelaunch-crash"))
    stack_file: int = field(default_factory=lambda: os.memfd_create("safelaunch-stacks"))
    pid: int | None = None
    peer_pid: int = 0  # of the process that speaks for the rank: under --no-python, a descendant
    pulse: m.Pulse | None = None
    heard_at: float = field(default_factory=time.monotonic)
    progress_at: float = field(default_factory=time.monotonic)
    ended: bool = False
    channel: Channel | None = None
    protected: m.Protected | None = None
    status: m.Status | None = None
    finished: m.Finished | None = None
    fault: m.Fault | None = None
    interrupted: bool = False  # its fault ended a framework's loop, and has not left the script yet
    awaits_answer: bool = False
    unwound: bool = False
    handling: m.Fault | None = None
    exit_code: int | None = None
    failed_at: float | None = None
    left_at: float | None = None  # when its socket closed, which comes before its exit is known
    idle: bool = False
    due: tuple[int, int] | None = None
    copied: m.Copied | None = None

    @property
    def running(self) -> bool:
        return self.exit_code is None

    def crash_stack(self) -> str:
        return os.pread(self.crash_file, 1 << 20, 0).decode(errors="replace")


class Crew:
    def __init__(
        self, loop: Loop, ranks: list[int], welcome: Callable[[int], m.Welcome], on_other: Callable[[m.Message], None]
    ) -> None:
        self.loop = loop
        self.members = {rank: Member(rank) for rank in ranks}
        self.evidence = Evidence()
        self.writes: dict[str, m.Written | m.WriteFailed] = {}
        self.news = False  # for snapshots
        self.refusal: str | None = None
        self.started_at = time.monotonic()
        self._welcome, self._on_other = welcome, on_other
        self._standing: m.Notice | m.Release | None = None  # for a worker that connects late
        self._censuses = 0
        self._channels: set[Channel] = set()
        # An abstract socket leaves no file behind. Any local user can reach it, so each peer's user is checked.
        self.address = f"safelaunch-{secrets.token_hex(12)}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self.address}")
        self._listener.listen(max(128, len(ranks)))
        loop.watch(self._listener, self._accept)
        loop.on_stop = self._announce_stop

    def __iter__(self) -> Iterator[Member]:
        return iter(self.members.values())

    @property
    def failed(self) -> bool:
        return self.refusal is not None or any(member.failed_at is not None for member in self)

    @property
    def protected(self) -> bool:
        return any(member.journal.progress() is not None for member in self)

    def records(self, member: Member, call: int) -> tuple[Record, ...]:
        """A journal can be ahead of the socket, so a record counts once its inventory has come."""
        found = member.journal.records()
        self._read_all(member)
        return tuple(r for r in found if r.call == call and self.evidence.describes(member.rank, r))

    def _read_all(self, member: Member) -> None:
        while member.channel is not None and _readable(member.channel.socket):
            self._receive(member.channel, member)

    def send(self, member: Member, message: m.Message, descriptors: Sequence[int] = ()) -> None:
        if member.channel is not None and not member.channel.send(message, descriptors):
            # Half a message may have gone out. Closing would make the worker think us dead, so we only fall silent.
            member.channel = None

    def notify(self, failure: bool) -> int:
        """Close every gate and begin a census. Returns its number."""
        self._censuses += 1
        self._tell_all(m.Notice(self._censuses, failure))
        return self._censuses

    def _announce_stop(self) -> None:
        for member in self:
            self.send(member, m.Stopping())

    def reopen(self) -> None:
        self._tell_all(m.Reopen())

    def release(self, quiet: bool, checkpoint: str | None) -> None:
        """The lowest rank that can hear is asked to write any files that are owed from `checkpoint`."""
        self._standing = m.Release(quiet)
        for member in self:
            self.send(member, m.Release(quiet, checkpoint))
            checkpoint = checkpoint if member.channel is None or member.fault is not None else None

    def _tell_all(self, message: m.Notice | m.Reopen) -> None:
        self._standing = None if isinstance(message, m.Reopen) else message
        for member in self:
            self.send(member, message)

    def on_process(self, message: m.Spawned | m.Exited) -> None:
        if isinstance(message, m.Spawned):
            self.members[message.rank].pid = message.pid
            return
        for member in self:
            if member.pid == message.pid and member.running:
                self._read_all(member)  # its last words come first
                member.exit_code, member.channel, member.finished = message.code, None, None
                member.interrupted = False
                if not member.ended:
                    member.progress_at = time.monotonic()
                if message.code and member.failed_at is None:
                    member.failed_at = member.left_at or time.monotonic()

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        pid, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user != os.geteuid():
            connection.close()
            return
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("2l", _SEND_SECONDS, 0))
        channel = Channel(connection)
        self._channels.add(channel)
        self.loop.watch(connection, lambda: self._greet(channel, pid))

    def _greet(self, channel: Channel, pid: int) -> None:
        messages = channel.receive_ready()
        if not messages and not channel.ended:
            return
        member = self.members.get(messages[0].rank) if messages and isinstance(messages[0], m.Hello) else None
        if member is not None:
            self._read_all(member)  # after an `exec`, the old connection is closed but unread
        # A child of the worker may run the same code. Only one process speaks for a rank.
        if member is None or member.channel is not None or not member.running:
            self._drop(channel)
            return
        member.channel, member.left_at, member.peer_pid = channel, None, pid
        member.heard_at, member.ended = time.monotonic(), False
        self.loop.unwatch(channel.socket)
        self.loop.watch(channel.socket, lambda: self._receive(channel, member))
        channel.send(self._welcome(member.rank), [member.crash_file, member.stack_file, *member.journal.descriptors])
        if self._standing is not None:
            self.send(member, self._standing)

    def _receive(self, channel: Channel, member: Member) -> None:
        for message in channel.receive_ready():
            self._note(member, message)
        if channel.ended:
            self._drop(channel)
            member.channel, member.left_at, member.pulse = None, time.monotonic(), None

    def _note(self, member: Member, message: m.Message) -> None:
        match message:
            case m.Pulse():
                before, member.pulse, member.heard_at = member.pulse, message, time.monotonic()
                counts = (before.moves, before.collectives) if before is not None else (0, 0)
                if counts != (message.moves, message.collectives):
                    member.progress_at = member.heard_at
            case m.Ended():
                # It is progress too: the last collective of a rank that ends may never show in a pulse.
                member.ended, member.progress_at = True, time.monotonic()
            case m.Failed():
                if not member.interrupted:
                    member.fault, member.failed_at = message.fault, time.monotonic()
                member.interrupted = False
            case m.Interrupted():
                member.fault, member.failed_at = message.fault, time.monotonic()
                member.interrupted, member.awaits_answer, member.unwound = True, True, False
            case m.Unwound():
                member.unwound = True
            case m.Refused():
                self.refusal = self.refusal or message.reason
            case m.Handling():
                member.handling = message.fault
            case m.Status():
                member.status = message
            case m.Inventory():
                self.evidence.add(member.rank, message)
                self.news = True
            case m.Due():
                member.due, self.news = (message.call, message.step), True
            case m.Copied():
                member.copied, self.news = message, True
            case m.Written() | m.WriteFailed():
                self.writes[message.file] = message
            case m.Finished():
                member.finished = message
            case m.Idle():
                member.idle = True
            case m.Protected():
                member.protected = message
                self._on_other(message)
            case _:
                self._on_other(message)

    def _drop(self, channel: Channel) -> None:
        self.loop.unwatch(channel.socket)
        self._channels.discard(channel)
        channel.close()

    def close(self) -> None:
        for channel in list(self._channels):
            self._drop(channel)
        self.loop.unwatch(self._listener)
        self._listener.close()
        for member in self:
            member.journal.close()
            os.close(member.crash_file)
            os.close(member.stack_file)


def _readable(connection: socket.socket) -> bool:
    try:
        connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False
    except OSError:
        pass
    return True
