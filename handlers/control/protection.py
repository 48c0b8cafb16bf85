"""A rank's protected state as its agent deals with it: the present guard, the gate, the journal and the snapshots."""

from __future__ import annotations

import threading
import time
from pathlib import Path

from safelaunch import messages as m
from safelaunch.errors import UsageError
from safelaunch.journal import Journal
from safelaunch.locations import location
from safelaunch.memfiles import AgentMemory
from safelaunch.transfer import MOST_STALLED, REPORT_SECONDS, Moving, Transfer

from ..failure.stop_signals import Deferral
from ..startup import descriptors
from .census_answers import CensusAnswers
from .connection import CUT_OFF, AgentConnection
from .copier import Copier
from .ending import AttemptEnd
from .gate import Gate
from .holder import Holder
from .save_calls import SaveCalls


class Protection:
    """It outlives each call of `protect`, and holds the guard of the present one."""

    def __init__(
        self,
        connection: AgentConnection,
        end: AttemptEnd,
        journal: Journal,
        welcome: m.Welcome,
        rank: int,
        memory: AgentMemory,
    ) -> None:
        self.rank, self.world_size, self.welcome = rank, welcome.world_size, welcome
        self.send, self.memory = connection.send, memory
        self.journal, self.gate, self.copier = journal, Gate(), Copier(self.send, welcome.every, journal.completed)
        self.save_calls = SaveCalls(self.send)
        self.holder: Holder | None = None
        self.calls = 0  # of `protect`, so far
        self.restored = 0  # the commit that the first of them began at
        self._connection, self._end = connection, end
        self._next_call = 0
        self._census = CensusAnswers(self.send, self.gate)
        self._answering = threading.RLock()  # an answer describes one holder, and answers go out in order
        self._stopping = threading.Event()
        self._deferral: Deferral | None = None
        self._writers = threading.Semaphore(MOST_STALLED)

    # For the guard.

    def next_call(self) -> int:
        """End the present call of `protect`, if there is one, and return the lowest number for the next."""
        if self.welcome.unprotectable is not None:
            raise UsageError(self.welcome.unprotectable)
        if not self._connection.is_intact() or not all(map(descriptors.is_intact, self.journal.descriptors)):
            raise UsageError(f"nothing can be protected: {CUT_OFF}")
        self.finish()
        return self._next_call

    def checkpoint_for(self, call: int) -> Path | None:
        name = self.welcome.resume[call] if call < len(self.welcome.resume) else None
        return location(name) if name is not None else None

    def is_newest(self, checkpoint: Path) -> bool:
        return self.welcome.resume[-1:] == (str(checkpoint),)

    def extends(self, call: int) -> bool:
        """Whether this call had finished for good. Launched again with more steps, it goes on in the same epoch."""
        return self.welcome.extending and call == len(self.welcome.resume) - 1

    def hold(self, holder: Holder, serial: int, step: int) -> None:
        with self._answering:
            self.restored = serial if not self.calls else -1
            self.gate.leave(serial)
            self.holder = holder
        self.calls, self._next_call = self.calls + 1, holder.call + 1
        self._deferral = Deferral(self.welcome.signals, self._stopping)
        self.send(m.Protected(holder.call, step, self.calls))
        self.update_census()

    def update_census(self) -> None:
        """Tell the agent where this rank stands, if it has asked."""
        if self._census.is_open:
            self.copier.await_landing()
            with self._answering:
                self._census.answer(self.holder, self._end.device_error)

    def finish(self) -> None:
        """Let the agent save the protected state one last time, and drop it."""
        if self.holder is not None:
            if not self._end.failed:
                self.holder.settle()
            self._end.ask(m.Finished(self.holder.call, self.gate.serial))
            self.holder.detach()
            if self._deferral is not None:
                self._deferral.undo()
            with self._answering:
                self.holder = None

    # For the control thread.

    def pause(self, census: int) -> None:
        """Let no update begin, and answer the census."""
        self.gate.close()
        self.copier.interrupt(True)
        self._census.open(census)
        self.update_census()

    def reopen(self) -> None:
        self._census.close()
        self.copier.interrupt(self._end.release is not None)
        self.gate.open()

    def note_stopping(self) -> None:
        """The agent has had a signal too, and will save this rank before it passes the signal on."""
        self._stopping.set()

    def copy_now(self, serial: int) -> None:
        """It holds up the control thread, so that the gate cannot open and no other order can come in the middle."""
        holder, records = self.holder, self.journal.records()

        def is_clean() -> bool:
            return holder is not None and self.gate.position() == (serial, False) and holder.why_dirty() is None

        self.copier.at_rest(records[-1].pack() if records else b"", is_clean)

    def write(self, order: m.Write) -> None:
        reported_at = time.monotonic()

        def report(transfer: Transfer) -> None:
            nonlocal reported_at
            if (now := time.monotonic()) - reported_at >= REPORT_SECONDS:
                reported_at = now
                self.send(Moving(order.directory, order.file, transfer.take_moved()))

        if (holder := self.holder) is None:
            self.send(m.WriteFailed(order.file, "it has dropped its state"))
        elif order.held or isinstance(order, m.Digest):  # these never wait for the storage
            self.send(Transfer(report).run(lambda: holder.write(order)))
        elif not self._writers.acquire(blocking=False):
            self.send(m.WriteFailed(order.file, f"{MOST_STALLED} earlier writes are still stalled"))
        else:
            try:
                self.send(Transfer(report).run(lambda: holder.write(order)))
            finally:
                self._writers.release()
