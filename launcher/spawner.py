"""The agent's handle on the template, through which all workers start and end."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import socket
import subprocess
import sys
from collections.abc import Callable

from safelaunch import messages as m
from safelaunch import processes
from safelaunch.channel import Channel
from safelaunch.entry import python_command
from safelaunch.errors import NodeError
from safelaunch.text import say

from .loop import Loop

KILL_SECONDS = 30.0


class Spawner:
    def __init__(self, loop: Loop, prepare: m.Prepare, environment: dict[str, str]) -> None:
        self.on_message: Callable[[m.Spawned | m.Exited], None] = lambda _: None
        self._loop, self._prepare, self._environment = loop, prepare, environment
        # A shell that ran us with `exec` may have left us children, such as the `tee` that holds our output.
        self._inherited = processes.descendants(os.getpid())
        processes.adopt_orphans()
        loop.on_child = self._reap
        self._start()

    @property
    def alive(self) -> bool:
        return self._template.returncode is None

    @property
    def warm(self) -> bool:
        return self._prepare.warm

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._template = subprocess.Popen(
                python_command(sys.executable, "template", str(theirs.fileno()), self._prepare.program),
                env=self._environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._channel = Channel(ours)
        self._channel.send(self._prepare)
        self._loop.watch(ours, self._receive)
        self._ready = False

    def await_ready(self) -> bool:
        """Wait for the template's imports, replacing a template that has died. False if told to stop meanwhile.

        There is no deadline, as there is none for the imports of a worker that starts cold.
        """
        while True:
            if not self.alive:
                self.start_again(self._environment)
            self._loop.until(lambda: self._ready or not self.alive or self._loop.signals)
            if self._loop.signals or self.alive:
                return not self._loop.signals
            if not self._ready and not self.warm:
                raise NodeError(f"the process that starts the workers ended with status {self._template.returncode}")
            if not self._ready and self._prepare.compiler:
                self._prepare = dataclasses.replace(self._prepare, compiler=False)
            elif not self._ready:
                self.go_cold(f"the template ended with status {self._template.returncode} while importing")

    def start_again(self, environment: dict[str, str]) -> None:
        """Only while there are no workers."""
        self._environment = environment
        self._end_template()
        self._loop.unwatch(self._channel.socket)
        self._channel.close()
        self._start()

    def _end_template(self) -> None:
        if self.alive:
            self._template.kill()
            self._loop.until(lambda: not self.alive, KILL_SECONDS)

    def spawn(self, order: m.Spawn) -> None:
        self._channel.send(order)

    def go_cold(self, reason: str) -> None:
        if self.warm:
            say(f"starting workers cold, which is slower: {reason}")
            self._prepare = m.Prepare(self._prepare.program, False, ())
            self._channel.send(m.Cold(reason))

    def _receive(self) -> None:
        for message in self._channel.receive_ready():
            if isinstance(message, m.Ready):
                self._ready = True
            elif isinstance(message, m.Cold):
                self.go_cold(message.reason)
            elif isinstance(message, m.Spawned | m.Exited):
                self.on_message(message)
        if self._channel.ended:
            self._loop.unwatch(self._channel.socket)
            self._channel.close()

    def _reap(self) -> None:
        """If the template dies, its workers become our children, and training goes on."""
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                pid, code = child[0], os.waitstatus_to_exitcode(child[1])
                if pid == self._template.pid:
                    self._template.returncode = code
                else:
                    self.on_message(m.Exited(pid, code))

    def _workers_and_theirs(self) -> list[int]:
        return [pid for pid in processes.descendants(os.getpid(), self._inherited) if pid != self._template.pid]

    def kill_workers(self) -> None:
        if stuck := processes.kill_all(self._workers_and_theirs, KILL_SECONDS, last=False):
            raise NodeError(f"process {stuck[0]} survived SIGKILL for {KILL_SECONDS:.0f} s; its device may be wedged")

    def close(self) -> None:
        processes.kill_all(self._workers_and_theirs, KILL_SECONDS, last=True)
        self._end_template()
        self._reap()
