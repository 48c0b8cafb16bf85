"""This node's workers in one attempt: their sockets and journals. All that they say is passed on."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from safelaunch import cursor, processes
from safelaunch import messages as m
from safelaunch.channel import Channel
from safelaunch.journal import Journal, Record
from safelaunch.memfiles import Hand, Handed, MemoryFile

from ..diagnosis.failures import tidy_stack
from ..loop import Loop
from ..protocol import orders
from . import cgroup
from .private_socket import PrivateListener

_SEND_SECONDS = 5  # a stopped worker reads nothing
_DUMP_SECONDS = 0.5
_DUMP_POLL_SECONDS = 0.005  # a signal handler writes the dump, and can announce it in no other way


@dataclass
class Worker:
    rank: int
    journal: Journal = field(default_factory=Journal.create)
    crash_file: int = field(default_factory=lambda: os.memfd_create("safelaunch-crash"))
    stack_file: int = field(default_factory=lambda: os.memfd_create("safelaunch-stacks"))
    pid: int | None = None
    peer_pid: int = 0  # of the process that speaks for the rank: under --no-python, a descendant
    channel: Channel | None = None
    heard_at: float = field(default_factory=time.monotonic)
    exit_code: int | None = None
    standing: m.Notice | m.Release | None = None  # for when it connects late
    untaken: str | None = None  # why a file that it has handed over was lost


class Workers:
    def __init__(
        self,
        loop: Loop,
        ranks: Iterable[int],
        welcome: Callable[[int], m.Welcome],
        on_message: Callable[[int, m.Message], None],
        hold: Hand,
    ) -> None:
        self.by_rank = {rank: Worker(rank) for rank in ranks}
        self._loop, self._welcome, self._on_message = loop, welcome, on_message
        self._hold = hold
        self._oom_kills = cgroup.oom_kills()
        self._channels: set[Channel] = set()
        self._closed = False
        self._cursor = cursor.own(sys.stdout, sys.stderr)
        self._listener = PrivateListener(loop, max(128, len(self.by_rank)), self._accept)
        self.address = self._listener.address
        self._stops = loop.stop_requested.subscribe(self._announce_stop)
        loop.later(m.PULSE_SECONDS, self._look_for_stopped)

    def __iter__(self) -> Iterator[Worker]:
        return iter(self.by_rank.values())

    def send(self, worker: Worker, message: m.Message, descriptors: Sequence[int] = ()) -> None:
        if isinstance(message, m.Notice | m.Reopen):
            worker.standing = message if isinstance(message, m.Notice) else None
        elif isinstance(message, m.Release):
            worker.standing = m.Release(message.quiet)
        if worker.channel is not None and not worker.channel.send(message, descriptors):
            # Half a message may have gone out. Closing would make the worker think us dead, so we only fall silent.
            worker.channel = None
            self._on_message(worker.rank, orders.Disconnected(left=False))

    def signal(self, number: int) -> None:
        for worker in self:
            if worker.exit_code is None and worker.pid is not None:
                processes.signal_group(worker.pid, number)
                processes.signal_group(worker.pid, signal.SIGCONT)

    def read(self, worker: Worker, with_records: bool) -> orders.Page:
        """Read a worker's journal. That can be ahead of the socket, so the worker's messages are passed on first."""
        records = worker.journal.records()
        self._read_all(worker)
        packed = tuple(map(Record.pack, records)) if with_records else ()
        return orders.Page(worker.rank, worker.journal.progress(), tuple(r.seconds for r in records), packed)

    def dump(self, order: orders.Dump) -> str:
        worker = self.by_rank[order.rank]
        if not order.loaders:
            return self._dump(worker, worker.peer_pid, order.wake)
        dumps = {pid: self._dump(worker, pid, False) for pid in processes.descendants(worker.peer_pid)}
        return "".join(f"its loader worker, process {pid}:\n{d}" for pid, d in dumps.items() if " in fetch\n" in d)

    def _dump(self, worker: Worker, pid: int, wake: bool) -> str:
        """A process's stacks, through faulthandler, which needs neither the GIL nor the control thread."""
        if not processes.catches(pid, m.DUMP_SIGNAL):
            return ""
        start = os.fstat(worker.stack_file).st_size
        for number in (m.DUMP_SIGNAL, signal.SIGCONT) if wake else (m.DUMP_SIGNAL,):
            processes.send(pid, number)
        deadline, size = time.monotonic() + _DUMP_SECONDS, start
        while time.monotonic() < deadline:
            self._loop.until(lambda: False, _DUMP_POLL_SECONDS)
            if start < size == os.fstat(worker.stack_file).st_size:
                break
            size = os.fstat(worker.stack_file).st_size
        return tidy_stack(os.pread(worker.stack_file, size - start, start).decode(errors="replace"))

    def _announce_stop(self) -> None:
        for worker in self:
            self.send(worker, m.Stopping())

    def _look_for_stopped(self) -> None:
        if not self._closed:
            for worker in self:
                quiet = worker.channel is not None and time.monotonic() - worker.heard_at > 1.5 * m.PULSE_SECONDS
                if quiet and processes.is_stopped(worker.peer_pid):
                    self._on_message(worker.rank, orders.Stopped())
            self._loop.later(m.PULSE_SECONDS, self._look_for_stopped)

    def on_process(self, message: m.Spawned | m.Exited) -> None:
        if isinstance(message, m.Spawned):
            self.by_rank[message.rank].pid = message.pid
            return
        for worker in self:
            if worker.pid == message.pid and worker.exit_code is None:
                self._read_all(worker)  # its last words come first
                worker.exit_code, worker.channel = message.code, None
                stack = os.pread(worker.crash_file, 1 << 20, 0).decode(errors="replace")
                starved = message.code == -signal.SIGKILL and cgroup.oom_kills() > self._oom_kills
                self._on_message(worker.rank, orders.Gone(message.code, stack, starved))

    def _accept(self, connection: socket.socket, pid: int) -> None:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("2l", _SEND_SECONDS, 0))
        channel = Channel(connection)
        self._channels.add(channel)
        self._loop.watch(connection, lambda: self._greet(channel, pid))

    def _greet(self, channel: Channel, pid: int) -> None:
        messages = channel.receive_ready()
        if not messages and not channel.ended:
            return
        worker = self.by_rank.get(messages[0].rank) if messages and isinstance(messages[0], m.Hello) else None
        if worker is not None:
            self._read_all(worker)  # after an `exec`, the old connection is closed but unread
        # A child of the worker may run the same code. Only one process speaks for a rank.
        if worker is None or worker.channel is not None or worker.exit_code is not None:
            self._drop(channel)
            return
        worker.channel, worker.peer_pid, worker.heard_at = channel, pid, time.monotonic()
        self._loop.unwatch(channel.socket)
        self._loop.watch(channel.socket, lambda: self._receive(channel, worker))
        files = [worker.crash_file, worker.stack_file, *worker.journal.descriptors, self._cursor.descriptor]
        channel.send(self._welcome(worker.rank), files)
        self._on_message(worker.rank, orders.Connected())
        if worker.standing is not None:
            self.send(worker, worker.standing)

    def _read_all(self, worker: Worker) -> None:
        while worker.channel is not None and _readable(worker.channel.socket):
            self._receive(worker.channel, worker)

    def _receive(self, channel: Channel, worker: Worker) -> None:
        worker.heard_at = time.monotonic()
        for message in channel.receive_ready():
            if isinstance(message, Handed):
                self._take(channel, worker, message)
            elif isinstance(message, m.Written) and worker.untaken is not None:
                self._on_message(worker.rank, m.WriteFailed(message.file, worker.untaken))
            else:
                self._on_message(worker.rank, message)
        if channel.ended:
            self._drop(channel)
            worker.channel = None
            self._on_message(worker.rank, orders.Disconnected(left=True))

    def _take(self, channel: Channel, worker: Worker, handed: Handed) -> None:
        try:
            # It is held already, by another writer's doing, or it is no longer wanted.
            with contextlib.suppress(FileExistsError, FileNotFoundError):
                self._hold(handed.folder, handed.file, MemoryFile(channel.take_descriptor()))
        except IndexError:  # the kernel drops a descriptor for which the receiver has no number left
            worker.untaken = "its agent has too many open files"
        except OSError as error:
            worker.untaken = f"its agent could not take the file: {error.strerror}"

    def _drop(self, channel: Channel) -> None:
        self._loop.unwatch(channel.socket)
        self._channels.discard(channel)
        channel.close()

    def close(self) -> None:
        self._closed = True
        self._stops.cancel()
        for channel in list(self._channels):
            self._drop(channel)
        self._listener.close()
        for worker in self:
            worker.journal.close()
            os.close(worker.crash_file)
            os.close(worker.stack_file)


def _readable(connection: socket.socket) -> bool:
    try:
        connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False
    except OSError:
        pass
    return True
