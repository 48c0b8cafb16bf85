"""A worker's link to its agent: it builds the parts, and its control thread hands each message to one of them."""

from __future__ import annotations

import faulthandler
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from safelaunch import cursor
from safelaunch import messages as m
from safelaunch.asking import CopyNow
from safelaunch.borrowing import Lent
from safelaunch.channel import Channel
from safelaunch.journal import JOURNAL_FILES, Journal
from safelaunch.locations import location
from safelaunch.text import say

from ..failure import faults
from ..failure.error_watch import ErrorWatch
from ..startup import descriptors
from . import groups_adapter
from .agent_files import AgentFiles
from .connection import CUT_OFF, AgentConnection
from .ending import AttemptEnd
from .memory_tiers import Borrower
from .protection import Protection
from .pulse import PulseSender
from .script_saves import ScriptSaves


class AgentLink:
    def __init__(self, channel: Channel, welcome: m.Welcome, rank: int) -> None:
        files = [descriptors.keep(channel.take_descriptor()) for _ in range(JOURNAL_FILES + 3)]
        crash_file, stack_file, *journal, cursor_file = files
        descriptors.spare_from_closing()
        cursor.current = cursor.Cursor(cursor_file, descriptors.is_intact)
        cursor.current.follow(sys.stdout)
        cursor.current.follow(sys.stderr)
        faulthandler.enable(crash_file, all_threads=True)
        faulthandler.register(m.DUMP_SIGNAL, stack_file, all_threads=True)

        self.rank, self.welcome = rank, welcome
        self.connection = AgentConnection(channel, self._go_on_alone)
        self.send = self.connection.send
        self.end, self.borrower = AttemptEnd(self.send), Borrower(self.send)
        memory = AgentFiles(self.connection, self.borrower)
        self.protection = protection = Protection(self.connection, self.end, Journal(journal), welcome, rank, memory)
        self.saves = ScriptSaves(lambda: protection.holder is not None)
        self.errors = ErrorWatch(self.end, welcome.handles_nccl_errors)
        self.pulse = PulseSender(self.send, lambda: protection.gate.serial, lambda: protection.restored, self.errors)
        _start("control", self._serve)

    @property
    def has_begun(self) -> bool:
        """Whether the script has protected something, made a step or joined a process group."""
        return bool(self.protection.calls or self.pulse.steps or groups_adapter.has_process_group())

    def _serve(self) -> None:
        if self.connection.receive(self._try_to_handle):
            # The template does this too, but whatever killed the agent may have killed it as well.
            os.killpg(0, signal.SIGKILL)

    def _try_to_handle(self, message: m.Message) -> None:
        try:
            self._handle(message)
        except Exception:
            say(f"rank {self.rank} could not answer the agent:\n{traceback.format_exc()}")

    def _handle(self, message: m.Message) -> None:
        protection = self.protection
        protection.save_calls.hear(message)
        match message:
            case m.Notice():
                if message.failure:
                    self.end.note_failure()
                protection.pause(message.census)
            case m.Stopping():
                protection.note_stopping()
            case m.Assign():
                protection.copier.assign(message, self.connection.take_descriptor(), self.connection.take_descriptor())
            case CopyNow():
                protection.copy_now(message.serial)
            case m.Skip():
                protection.copier.skip(message)
            case m.Allow():
                protection.gate.allow(message.serial)
            case m.Write():
                _start("writer", protection.write, message)
            case Lent():
                self.borrower.hear(message, self.connection.take_descriptor() if message.held else None)
            case m.Reopen():
                self.end.withdraw_failure()
                protection.reopen()
            case m.Proceed():
                self.end.proceed(message)
            case m.Release():
                self._let_go(message)

    def _go_on_alone(self) -> None:
        """The script has closed the socket. From here on Python shows the rank's errors itself."""
        faulthandler.disable()
        faulthandler.unregister(m.DUMP_SIGNAL)
        self._handle(m.Release(quiet=False))
        self.borrower.note_cut_off()
        say(f"warning: rank {self.rank} is no longer watched or saved: {CUT_OFF}")

    def _let_go(self, release: m.Release) -> None:
        # Unless it is quiet, the script gets a signal next, and its handler may want to train on and save.
        self.end.let_go(release, (lambda: None) if release.quiet else self.protection.reopen)
        _start("idle", self._report_idle, release)

    def _report_idle(self, release: m.Release) -> None:
        if release.quiet and (holder := self.protection.holder) is not None and not self.end.failed:
            try:
                holder.farewell(location(release.checkpoint) if release.checkpoint else None)
            except Exception as error:
                say(f"warning: rank {self.rank} could not finish its files: {type(error).__name__}: {error}")
        self.saves.wait(then_refuse=lambda: release.quiet and not self.end.failed)
        if not self.end.failed:  # a failed rank is idle when its exit handlers have run
            self.send(m.Idle())


def _start(name: str, target: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, name=f"safelaunch-{name}", daemon=True).start()


_link: AgentLink | None = None


def current() -> AgentLink | None:
    return _link


def connect() -> AgentLink | None:
    """Make this process's link. None without an agent, or if a parent process already speaks for this rank."""
    global _link
    address, rank = os.environ.get(m.AGENT_VARIABLE, "").rpartition(":")[::2]
    if not address:
        return None
    channel = Channel(socket.socket(fileno=descriptors.keep(socket.socket(socket.AF_UNIX).detach())))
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
    _link = AgentLink(channel, welcome, int(rank))
    return _link


def _forget_in_child() -> None:
    """A forked child, such as a loader worker, must not speak for the rank."""
    global _link
    if _link is not None:
        _link.connection.close()
        faulthandler.disable()
        _link = None


os.register_at_fork(after_in_child=_forget_in_child)


def failure_pending() -> bool:
    """Whether this rank knows of a failure, so that a handler of the script's can skip a collective.

    It is true once the agent has said that any rank failed, and in an `except` or `finally` block that an exception
    is passing through, since those run before safelaunch sees the exception.
    """
    return faults.is_failure(sys.exc_info()[1]) or (_link is not None and _link.end.failure_pending)


def long_section() -> AbstractContextManager[None]:
    """Marks code that may rightly take any time with no progress. While any rank is inside, no hang is declared."""
    return _link.pulse.long_section() if _link is not None else nullcontext()
