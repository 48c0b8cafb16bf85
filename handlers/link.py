"""A worker's side of the socket to its agent, and the control thread that serves it."""

from __future__ import annotations

import faulthandler
import os
import queue
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Protocol

from safelaunch import messages as m
from safelaunch.channel import Channel
from safelaunch.errors import UsageError
from safelaunch.journal import SLOTS, Journal
from safelaunch.text import say

from . import faults, rehearsal, torch_adapter
from .copier import Copier
from .gate import Gate
from .pulse import Pulse
from .stop_signals import Deferral

# The control thread and the writers take the GIL thousands of times, and a busy main thread keeps it this long.
_RESCUE_SWITCH_SECONDS = 1e-4


class Holder(Protocol):
    """Protected state, as the control thread sees it."""

    call: int
    since: int

    def why_dirty(self) -> str | None: ...

    def write(self, order: m.Write) -> m.Written | m.WriteFailed: ...

    def farewell(self, checkpoint: Path | None) -> None: ...

    def detach(self) -> None: ...


class Link:
    def __init__(self, channel: Channel, welcome: m.Welcome, rank: int) -> None:
        crash_file, stack_file, *journal = (channel.take_descriptor() for _ in range(SLOTS + 3))
        self.rank, self.world_size, self.welcome = rank, welcome.world_size, welcome
        self.journal = Journal(journal)
        self.gate = Gate()
        self.copier = Copier(self.send, welcome.every)
        self.holder: Holder | None = None
        self._restored = 0  # the commit that the first `protect` began at
        self._calls = 0  # of `protect`, so far
        self.failure_pending = False
        self.failed = False
        self.release: m.Release | None = None
        self._channel = channel
        self._census: int | None = None
        self._answering = threading.RLock()
        self._switch_interval = sys.getswitchinterval()
        self._answers: queue.SimpleQueue[m.Proceed] = queue.SimpleQueue()
        self._released = threading.Event()
        self._saves = 0
        self._idle = False
        self._saves_changed = threading.Condition()
        faulthandler.enable(crash_file, all_threads=True)
        faulthandler.register(m.DUMP_SIGNAL, stack_file, all_threads=True)
        self._stopping = threading.Event()
        self._deferral: Deferral | None = None
        self.pulse = Pulse(self.send, lambda: self.gate.serial, lambda: self._restored)
        rehearsal.begin(channel.socket, rank, self.world_size)
        threading.Thread(target=self._serve, name="safelaunch-control", daemon=True).start()

    def send(self, message: m.Message) -> None:
        self._channel.send(message)

    def update_census(self) -> None:
        """Tell the agent where this rank stands, if it has asked."""
        if self._census is None:
            return
        with self._answering:
            if (census := self._census) is None:
                return
            serial, updating = self.gate.position()
            if self.holder is None:
                dirty: str | None = "had protected nothing yet"
            else:
                dirty = "was between the start of an update and commit()" if updating else self.holder.why_dirty()
            main = threading.main_thread().ident or 0
            frame = sys._current_frames().get(main)
            waiting_in = torch_adapter.waiting_in(f for f, _ in traceback.walk_stack(frame)) if frame else None
            call, since = (self.holder.call, self.holder.since) if self.holder else (-1, 0)
            self.send(m.Status(census, call, serial, since, dirty, updating, waiting_in, faults.handled_in(main)))

    def next_call(self) -> int:
        """End the present call of `protect`, if there is one, and return the number of the next."""
        if self.welcome.unprotectable is not None:
            raise UsageError(self.welcome.unprotectable)
        self.finish()
        return self._calls

    def checkpoint_for(self, call: int) -> Path | None:
        name = self.welcome.resume[call] if call < len(self.welcome.resume) else None
        return Path(name) if name is not None else None

    def extends(self, call: int) -> bool:
        """Whether this call had finished for good. Launched again with more steps, it goes on in the same epoch."""
        return self.welcome.extending and call == len(self.welcome.resume) - 1

    def hold(self, holder: Holder, serial: int, step: int) -> None:
        with self._answering:
            self._restored = serial if not self._calls else -1
            self.gate.leave(serial)
            self.holder = holder
        self._calls += 1
        self._deferral = Deferral(self.welcome.signals, self._stopping)
        self.send(m.Protected(holder.call, step))
        self.update_census()

    def ask(self, message: m.Finished | m.Interrupted) -> m.Proceed:
        """Wait until the agent has saved what it can."""
        if self.release is not None:
            return m.Proceed()
        self.send(message)
        return self._answers.get()

    def finish(self) -> None:
        """Let the agent save the protected state one last time, and drop it."""
        if self.holder is not None:
            self.ask(m.Finished(self.holder.call, self.gate.serial))
            self.holder.detach()
            if self._deferral is not None:
                self._deferral.undo()
            with self._answering:
                self.holder = None

    def fail(self, message: m.Failed | m.Refused) -> None:
        if not self.failed:
            self.failed = self.failure_pending = True
            self.send(message)

    def park(self) -> None:
        """Stay alive, so that the state can be saved and the peers see no second error."""
        self._released.wait()

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Around a save of the script's own, which the end of the attempt then waits for."""
        with self._saves_changed:
            # SIGKILL is on its way, and would leave the file that this save replaces cut short.
            while self._idle and self.holder is not None:
                self._saves_changed.wait()
            self._saves += 1
        try:
            yield
        finally:
            with self._saves_changed:
                self._saves -= 1
                self._saves_changed.notify_all()

    def _serve(self) -> None:
        while (message := self._channel.receive()) is not None:
            try:
                self._handle(message)
            except Exception:
                say(f"rank {self.rank} could not answer the agent:\n{traceback.format_exc()}")
        # The template does this too, but whatever killed the agent may have killed it as well.
        os.killpg(0, signal.SIGKILL)

    def _handle(self, message: m.Message) -> None:
        match message:
            case m.Notice():
                self.failure_pending |= message.failure
                self.gate.close()
                self.copier.interrupt(True)
                if self._census is None:
                    self._switch_interval = sys.getswitchinterval()
                    sys.setswitchinterval(_RESCUE_SWITCH_SECONDS)
                self._census = message.census
                self.update_census()
            case m.Stopping():
                self._stopping.set()
            case m.Assign():
                self.copier.assign(message, self._channel.take_descriptor())
            case m.Skip():
                self.copier.skip(message)
            case m.Allow():
                self.gate.allow(message.serial)
            case m.Write():
                threading.Thread(target=self._write, args=(message,), name="safelaunch-writer", daemon=True).start()
            case m.Reopen():
                self.failure_pending = False
                self._reopen()
            case m.Proceed():
                self._answers.put(message)
            case m.Release():
                self._let_go(message)

    def _write(self, order: m.Write) -> None:
        holder = self.holder
        self.send(holder.write(order) if holder else m.WriteFailed(order.file, "it has dropped its state"))

    def _reopen(self) -> None:
        self._census = None
        sys.setswitchinterval(self._switch_interval)
        self.copier.interrupt(self.release is not None)
        self.gate.open()

    def _let_go(self, release: m.Release) -> None:
        self.release = release
        if not release.quiet:  # the script gets a signal next, and its handler may want to train on and save
            self._reopen()
        self._released.set()
        self._answers.put(m.Proceed())
        threading.Thread(target=self._report_idle, args=(release,), name="safelaunch-idle", daemon=True).start()

    def _report_idle(self, release: m.Release) -> None:
        if release.quiet and (holder := self.holder) is not None and not self.failed:
            try:
                holder.farewell(Path(release.checkpoint) if release.checkpoint else None)
            except Exception as error:
                say(f"warning: rank {self.rank} could not finish its files: {type(error).__name__}: {error}")
        with self._saves_changed:
            self._saves_changed.wait_for(lambda: not self._saves)
            self._idle = release.quiet and not self.failed
        if not self.failed:  # a failed rank is idle when its exit handlers have run
            self.send(m.Idle())

    def forget(self) -> None:
        """In a forked child, such as a loader worker, which must not speak for the rank."""
        self._channel.close()
        faulthandler.disable()


_link: Link | None = None


def current() -> Link | None:
    return _link


def connect() -> Link | None:
    """None without an agent, or in a child of the process that already speaks for this rank."""
    global _link
    address, rank = os.environ.get(m.AGENT_VARIABLE, "").rpartition(":")[::2]
    if not address:
        return None
    channel = Channel(socket.socket(socket.AF_UNIX))
    try:
        channel.socket.connect(f"\0{address}")
    except OSError:
        welcome = None
    else:
        channel.send(m.Hello(int(rank)))
        welcome = channel.receive()
    if not isinstance(welcome, m.Welcome):
        channel.close()
        return None
    _link = Link(channel, welcome, int(rank))
    return _link


def _forget_in_child() -> None:
    global _link
    if _link is not None:
        _link.forget()
        _link = None


os.register_at_fork(after_in_child=_forget_in_child)


def failure_pending() -> bool:
    """Whether this rank knows of a failure, so that a handler of the script's can skip a collective.

    It is true once the agent has said that any rank failed, and in an `except` or `finally` block that an exception
    is passing through, since those run before safelaunch sees the exception.
    """
    return faults.is_failure(sys.exc_info()[1]) or (_link is not None and _link.failure_pending)


def long_section() -> AbstractContextManager[None]:
    """Marks code that may rightly take any time with no progress. While any rank is inside, no hang is declared."""
    return _link.pulse.long_section() if _link is not None else nullcontext()


_remarks: set[str] = set()


def remark(text: str) -> None:
    """Warn once for the whole job."""
    if text not in _remarks:
        _remarks.add(text)
        if _link is not None:
            _link.send(m.Remark(text))
        else:
            say(f"warning: {text}")
