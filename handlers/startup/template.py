"""The template: the parent of all workers. It forks them warm, or runs them cold, and reports their ends.

A template that has learned more modules is a descendant of the first, and serves in the same way on its own socket.

It also outlives the agent by a moment, however the agent ends, and takes every descendant with it.
"""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import socket
import sys
from typing import NoReturn

from safelaunch import messages as m
from safelaunch import processes
from safelaunch.channel import Channel
from safelaunch.lessons import Learn, StandBy, StandingBy, Tutoring

from ..control import link
from ..learning import diary
from ..learning.python_adapter import raw_environment
from ..learning.reserve import Reserve
from . import bootstrap, standby
from .audit import NotWarmError
from .warm import Warmth

# A scheduler may signal every process of the job. The agent decides what a signal means.
_IGNORED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_KILL_SECONDS = 30.0
_CANNOT_EXECUTE = 127


def main() -> None:
    template = Template(Channel(socket.socket(fileno=int(sys.argv[1]))))
    order = template.serve()
    # Only a warm worker gets here. It ends by returning, so the interpreter shuts down as it would for any script.
    bootstrap.run(order.program)


class Template:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._warmth: Warmth | None = None
        self._reserve: Reserve | None = None
        self._standbys = standby.Standbys()
        self._last_worker = 0
        self._own: set[str] = set()  # the package of a program that is run with `-m`
        self._handlers = {number: signal.signal(number, signal.SIG_IGN) for number in _IGNORED}
        channel.socket.set_inheritable(False)

    def serve(self) -> m.Spawn:
        """Returns only in a forked worker."""
        processes.adopt_orphans()
        processes.die_with_parent()  # there are no children to look after yet, and the imports take seconds
        if isinstance(order := self._channel.receive(), m.Prepare) and order.warm:
            self._warm_up(order)
        processes.die_with_parent(False)
        self._channel.send(m.Ready())
        self._listen()
        messages = self._channel.receive_buffered()
        while not self._channel.ended:
            for message in messages:
                if isinstance(message, m.Cold):
                    self._warmth = None
                    self._standbys.dismiss()
                elif isinstance(message, m.Spawn) and self._spawn(message):
                    return self._become_worker(message)
                elif isinstance(message, StandBy) and (called := self._stand_by(message.count)):
                    return self._become_worker(called)
                elif isinstance(message, Learn) and self._learn(message):
                    break  # the other messages were for the first template
            ready = [key.fileobj for key, _ in self._selector.select()]
            if self._wakeup in ready:
                self._wakeup.recv(4096)
                self._reap()
            messages = self._channel.receive_ready() if self._channel.socket in ready else []
        processes.kill_all(lambda: processes.descendants(os.getpid()), _KILL_SECONDS, last=True)
        self._reap()
        os._exit(0)

    def _listen(self) -> None:
        processes.adopt_orphans()
        self._wakeup, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        self._handlers[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, lambda *_: None)
        self._selector = selectors.PollSelector()
        self._selector.register(self._wakeup, selectors.EVENT_READ)
        self._selector.register(self._channel.socket, selectors.EVENT_READ)

    def _stop_listening(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, self._handlers.pop(signal.SIGCHLD))
        self._standbys.dismiss()
        for resource in (self._selector, self._wakeup, self._waker, self._channel):
            resource.close()

    def _learn(self, lesson: Learn) -> bool:
        """True in the template that has learned."""
        channel = Channel(socket.socket(fileno=self._channel.take_descriptor()))
        try:
            pid = os.fork()
        except OSError:
            channel.close()
            return False
        if pid:
            channel.close()
            self._channel.send(Tutoring(pid))
            return False
        self._stop_listening()
        try:
            from ..learning.tutor import Tutor  # which most jobs never need

            self._reserve = Tutor(lesson, channel, self._own).teach()
        except BaseException:
            os._exit(1)  # the agent sees the socket close
        self._channel = channel
        self._listen()
        return True

    def _warm_up(self, order: m.Prepare) -> None:
        warmth = Warmth()
        self._own = {order.program.target.partition(".")[0]} if order.program.mode == "module" else set()
        try:
            warmth.prepare(order)
        except NotWarmError as error:
            self._channel.send(m.Cold(str(error)))
        else:
            self._warmth = warmth

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            # Report first and reap after: if we die between the two, the agent inherits the zombie and its status.
            while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                code = child.si_status if child.si_code == os.CLD_EXITED else -child.si_status
                self._standbys.dismiss(child.si_pid)
                self._channel.send(m.Exited(child.si_pid, code))
                os.waitpid(child.si_pid, 0)

    def _spawn(self, order: m.Spawn) -> bool:
        """True in the new worker."""
        if self._warmth is not None and (reason := self._warmth.conflict(order.environment)) is not None:
            self._warmth = None
            self._standbys.dismiss()
            self._channel.send(m.Cold(reason))
        if pid := self._standbys.call(order) or os.fork():
            self._last_worker = pid
            self._channel.send(m.Spawned(order.rank, pid))
            return False
        self._stop_listening()
        return True

    def _stand_by(self, count: int) -> m.Spawn | None:
        """Returns an order only in a standby that has been called."""
        while self._warmth is not None and len(self._standbys) < count:
            self._standbys.look_at(self._last_worker)
            try:
                forked = self._standbys.fork()
            except OSError:
                break
            if isinstance(forked, Channel):
                self._stop_listening()
                return standby.wait(forked, self._standbys.stretches)
            self._channel.send(StandingBy(forked))
        return None

    def _become_worker(self, order: m.Spawn) -> m.Spawn:
        self._leave_template(order)
        if self._warmth is None:
            _execute(order)
        directory = os.getcwd()
        diary.begin(raw_environment().copy(), learned=self._reserve is not None)
        if self._reserve is not None:
            self._reserve.open()
            self._warmth.expect(self._reserve.successors)
        self._warmth.become_worker(order.environment, lambda reason: _start_again(order, directory, reason))
        return order

    def _leave_template(self, order: m.Spawn) -> None:
        os.setsid()
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == signal.SIG_IGN:  # else an import set its own
                signal.signal(number, handler)
        for path, target in ((order.stdout, 1), (order.stderr, 2)):
            if path:
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
                os.dup2(descriptor, target)
                os.close(descriptor)


def _start_again(order: m.Spawn, directory: str, reason: str) -> None:
    if (agent := link.current()) is not None:
        agent.send(m.Cold(reason))
        os.chdir(directory)
        _execute(order)


def _execute(order: m.Spawn) -> NoReturn:
    environment = dict(order.environment)
    if order.program.mode == "binary":
        processes.die_with_parent()  # it has no control thread to notice that the agent and the template are gone
    elif order.hash_seed is not None:
        environment.update({"PYTHONHASHSEED": order.hash_seed, bootstrap.OUR_HASH_SEED: "1"})
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and `exec` would pass that on
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(order.cold_command[0], order.cold_command, environment)
    except OSError as error:
        print(f"safelaunch: cannot run {order.cold_command[0]}: {error.strerror}", file=sys.stderr)
    os._exit(_CANNOT_EXECUTE)
