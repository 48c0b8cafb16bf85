"""Runs the command, passes signals on to it and to its jobs, and waits for them all."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import struct
import subprocess
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from safelaunch import errors, processes
from safelaunch.text import say

_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_SI_KERNEL = 0x80


@dataclass(frozen=True)
class CommandEnd:
    status: int
    jobs: tuple[int | None, ...]  # their statuses in the order of their ends; None if one was killed
    stopped_by: int | None

    def verdict(self) -> tuple[int, str | None]:
        """Our exit status, and what the user should know of it."""
        stopped = None if self.stopped_by is None else errors.SIGNAL_BASE + self.stopped_by
        if not self.jobs:
            never = (
                "warning: the command never started a job through torchrun or torch.distributed.run, so safelaunch "
                "protected nothing. A launcher that is asked for one process may run its script directly"
            )
            return self.status, None if stopped else never
        failed = [status or stopped or self.status or errors.TRAINING_FAILED for status in self.jobs if status != 0]
        if not failed or failed[-1] == self.status:
            return self.status, None
        return failed[-1], f"exiting with a job's status, {failed[-1]}; the command's own was {self.status}"


def hold_signals() -> set[signal.Signals]:
    """Keep them for `Supervisor.run`. Threads inherit that, so it comes before any import that may start one."""
    nohup = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
    held = {*_PASSED_ON, signal.SIGCHLD} - nohup
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, held)
    return held


class Supervisor:
    def __init__(self, address: str, held: Collection[signal.Signals], stop_signals: Collection[int]) -> None:
        self._held, self._stop_signals = held, stop_signals
        self._lock = threading.Lock()  # for the three below, which each job's thread shares
        self._running: set[int] = set()
        self._ended: list[int | None] = []
        self._stopped_by: int | None = None
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(address)
        self._listener.listen()

    def run(self, command: Sequence[str], environment: Mapping[str, str]) -> CommandEnd:
        for number in signal.sigpending().intersection(self._stop_signals):
            return CommandEnd(errors.SIGNAL_BASE + number, (), number)
        inherited = processes.descendants(os.getpid())
        processes.adopt_orphans()
        child = self._start(command, environment)
        threading.Thread(target=self._accept, daemon=True).start()
        while True:
            heard = signal.sigwaitinfo(self._held)
            with self._lock:
                if heard.si_signo != signal.SIGCHLD:
                    self._pass_on(heard, child)
                _reap(child)
                if child.returncode is not None and not self._running:
                    break
        if self._stopped_by is not None:  # a launcher that is still importing would start its job after we are gone
            for pid in processes.descendants(os.getpid(), inherited):
                processes.send(pid, signal.SIGTERM)
        status = child.returncode if child.returncode >= 0 else errors.SIGNAL_BASE - child.returncode
        return CommandEnd(status, tuple(self._ended), self._stopped_by)

    def _start(self, command: Sequence[str], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
        def prepare() -> None:
            processes.die_with_parent(number=signal.SIGTERM)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, self._held)

        try:
            return subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare)
        except OSError as error:
            raise errors.UsageError(f"cannot run {command[0]}: {error.strerror}") from error

    def _pass_on(self, heard: signal.struct_siginfo, child: subprocess.Popen[bytes]) -> None:
        number = heard.si_signo
        # The terminal has sent it to the command itself.
        if child.returncode is None and not (number in _FROM_THE_KEYBOARD and heard.si_code == _SI_KERNEL):
            processes.send(child.pid, number)
        if number in self._stop_signals:  # a shell passes nothing on
            self._stopped_by = self._stopped_by or number
            for pid in self._running:
                processes.send(pid, number)

    def _accept(self) -> None:
        while True:
            try:
                line = self._listener.accept()[0]
            except OSError as error:
                say(f"warning: cannot follow the command's jobs any longer: {error.strerror}")
                self._listener.close()
                return
            threading.Thread(target=self._follow, args=(line,), daemon=True).start()

    def _follow(self, line: socket.socket) -> None:
        with line:
            pid, user, _ = struct.unpack("3i", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if user != os.getuid() or not pid:
                return
            with self._lock:
                self._running.add(pid)
                if self._stopped_by is not None:
                    processes.send(pid, self._stopped_by)
            status = None
            with contextlib.suppress(OSError, ValueError):
                line.send(b"\0")
                status = int(line.recv(16))
                line.recv(1)  # until it has gone
        with self._lock:
            self._running.discard(pid)
            self._ended.append(status)
        os.kill(os.getpid(), signal.SIGCHLD)


def _reap(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child.pid:
                child.returncode = os.waitstatus_to_exitcode(ended[1])
