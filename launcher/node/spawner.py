"""The agent's handle on the template, through which all workers start and end."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable

from safelaunch import messages as m
from safelaunch import processes
from safelaunch.channel import Channel
from safelaunch.entry import python_command
from safelaunch.errors import NodeError
from safelaunch.lessons import Learn, Learned, StandBy, StandingBy, Tutoring
from safelaunch.text import say

from ..loop import Loop
from ..topic import Topic
from .pupil import Pupil
from .teacher import Teacher

KILL_SECONDS = 30.0


class Spawner:
    def __init__(self, loop: Loop, prepare: m.Prepare, environment: dict[str, str]) -> None:
        self.processes: Topic[[m.Spawned | m.Exited]] = Topic()
        self.learned: Topic[[Learned]] = Topic()
        self._loop, self._prepare, self._environment = loop, prepare, environment
        # A shell that ran us with `exec` may have left us children, such as the `tee` that holds our output.
        self._inherited = processes.descendants(os.getpid())
        processes.adopt_orphans()
        loop.child_ended.subscribe(self._reap)
        self._start()

    @property
    def alive(self) -> bool:
        return self._template.returncode is None

    @property
    def warm(self) -> bool:
        return self._prepare.warm

    @property
    def has_learned(self) -> bool:
        return self._serving is not None

    def _start(self) -> None:
        self.teacher = teacher = Teacher(self._loop, lambda lesson: self._teach(teacher, lesson), self._forget)
        self._learning: Pupil | None = None
        self._serving: Pupil | None = None
        self._tutor: int | None = None
        self._standbys: set[int] = set()  # of the template that serves
        self._wanted = 0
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
        """Replace the template with one that has this environment. There must be no workers."""
        self._environment = environment
        self.teacher.unlearn()
        self._end_template()
        self._loop.unwatch(self._channel.socket)
        self._channel.close()
        self._start()

    def _end_template(self) -> None:
        if self.alive:
            self._template.kill()
            self._loop.until(lambda: not self.alive, KILL_SECONDS)

    def spawn(self, order: m.Spawn) -> None:
        self._wanted = 0
        self._tell_serving(order)

    def stand_by(self, count: int) -> None:
        """Have this many workers forked for the next attempt."""
        self._wanted = count
        if count and self.warm:
            self._tell_serving(StandBy(count))

    def _tell_serving(self, order: m.Message) -> None:
        (self._serving if self._serving is not None and self.warm else self._channel).send(order)

    def _teach(self, teacher: Teacher, lesson: Learn) -> None:
        if teacher is self.teacher and self.warm and self.alive and not self._channel.ended:
            self._learning = Pupil(self._loop, self._channel, lesson, self._hear_pupil)

    def _forget(self) -> None:
        self._serve_from(None)

    def _serve_from(self, pupil: Pupil | None) -> None:
        if self._serving is not None:
            self._serving.retire()
        self._serving, self._standbys = pupil, set()
        self.stand_by(self._wanted)

    def _hear_pupil(self, pupil: Pupil, message: m.Message | None) -> None:
        if message is not None and not isinstance(message, Learned):
            self._hear(message, pupil)
        elif pupil is self._learning:
            self._learning = self._tutor = None
            if message is not None:
                processes.send(message.tutor, signal.SIGKILL)
                if message.modules:
                    self._serve_from(pupil)
                self.learned.emit(message)
            self.teacher.finished(message)
        elif message is None:
            if pupil is self._serving:
                self.teacher.unlearn()
            for order in pupil.unanswered:
                self._channel.send(order)

    def go_cold(self, reason: str) -> None:
        if self.warm:
            say(f"starting workers cold, which is slower: {reason}")
            self._prepare = m.Prepare(self._prepare.program, False, ())
            self._channel.send(m.Cold(reason))
            self.teacher.unlearn()

    def _receive(self) -> None:
        for message in self._channel.receive_ready():
            self._hear(message)
        if self._channel.ended:
            self._loop.unwatch(self._channel.socket)
            self._channel.close()

    def _hear(self, message: m.Message, pupil: Pupil | None = None) -> None:
        if isinstance(message, m.Ready):
            self._ready = True
        elif isinstance(message, m.Cold):
            self.go_cold(message.reason)
        elif isinstance(message, Tutoring) and self._learning is not None:
            self._tutor = message.pid
        elif isinstance(message, StandingBy) and pupil is self._serving:
            self._standbys.add(message.pid)
        elif isinstance(message, m.Spawned | m.Exited):
            self._standbys.discard(message.pid)
            self.processes.emit(message)

    def _reap(self) -> None:
        """Collect ended children. If the template dies, its workers become our children, and training goes on."""
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                pid, code = child[0], os.waitstatus_to_exitcode(child[1])
                if pid == self._template.pid:
                    self._template.returncode = code
                else:
                    self.processes.emit(m.Exited(pid, code))

    def _workers_and_theirs(self) -> list[int]:
        """A lesson goes on through a restart."""
        apart = [*self._inherited, *filter(None, [self._tutor])]
        kept = {self._template.pid, self._serving and self._serving.pid, *self._standbys}
        return [pid for pid in processes.descendants(os.getpid(), apart) if pid not in kept]

    def kill_workers(self, running: Iterable[int]) -> None:
        """`running` are workers that have not been heard to end. They go first, while we look for the others."""
        self._wanted = 0
        for pid in running:
            processes.send(pid, signal.SIGKILL)
        if stuck := processes.kill_all(self._workers_and_theirs, KILL_SECONDS, last=False):
            raise NodeError(f"process {stuck[0]} survived SIGKILL for {KILL_SECONDS:.0f} s; its device may be wedged")

    def close(self) -> None:
        self._learning = self._serving = self._tutor = None
        self._standbys = set()
        processes.kill_all(self._workers_and_theirs, KILL_SECONDS, last=True)
        self._end_template()
        self._reap()
