"""What every agent does for the job's leader, which may be itself."""

from __future__ import annotations

import dataclasses
import functools
import signal
from collections.abc import Callable
from typing import TypeVar

from safelaunch import messages as m
from safelaunch.errors import SIGNAL_BASE, MachineError, NodeError
from safelaunch.notes import Noted

from ..bulk.held_copies import HeldCopies
from ..bulk.interfaces import BulkChannel
from ..clock import Clock
from ..console import Console
from ..diagnosis.failures import Failure
from ..diagnosis.report import Report, Reported
from ..memory.interfaces import NodeMemory
from ..memory.keeper import Keeper
from ..memory.last_write import LastWrite
from ..metrics import Gauges, Metrics
from ..protocol import orders
from ..protocol.checks import CheckFiles, StopChecking
from ..protocol.copying import FetchHeld
from ..protocol.health import Examine
from ..protocol.held import DropHeld, ListHeld, StoreFiles
from ..protocol.membership import Call, Finish, Ledger, Node, Reply
from ..saving.shares import cause
from ..storage.history import History
from ..topic import Topic
from .file_checks import FileCheck
from .interfaces import OPENING_SECONDS, UNANSWERED, HealthChecks, RunAccess, WorkerHost
from .node_attempt import NodeAttempt

T = TypeVar("T")

_GRACE_SECONDS = 1.0


class _SignalledError(NodeError):
    def __init__(self, number: signal.Signals) -> None:
        super().__init__(f"stopped on {number.name} while the storage of the run directory did not answer")
        self.status = SIGNAL_BASE + number


class LocalNode:
    """Owns this node's copy of the ledger, its part in the running attempt, and the last failure report."""

    def __init__(
        self, clock: Clock, node: Node, host: WorkerHost, access: RunAccess, console: Console, metrics: Metrics
    ) -> None:
        self.clock, self.host, self.access, self.console, self.metrics = clock, host, access, console, metrics
        self.to_leader: Topic[[m.Message]] = Topic()
        self.changed: Topic[[]] = Topic()  # the ledger, or the attempt
        self.attempt: NodeAttempt | None = None
        self.reported: Reported | None = None  # of the last attempt, if it failed
        self.previous_cause: Failure | None = None  # of the attempt before the present one, if it failed
        self._id = node.id
        self._ledger: Ledger | None = None
        self._warm = self._spare = False
        self._checks: list[FileCheck] = []
        self._copies: HeldCopies | None = None  # on several nodes
        self._health: HealthChecks | None = None

    def use_checks(self, checks: HealthChecks) -> None:
        self._health = checks

    def use_channel(self, channel: BulkChannel) -> None:
        """Serve this node's memory to the others, and fetch from theirs."""
        self._copies = HeldCopies(self.clock, self.held, channel)

    @property
    def ledger(self) -> Ledger | None:
        return self._ledger

    @property
    def held(self) -> NodeMemory:
        return self.host.held

    @functools.cached_property
    def _keeper(self) -> Keeper:
        return Keeper(self.clock, self.held, self.to_leader.emit)

    @property
    def report(self) -> Report | None:
        return None if self.reported is None else self.reported.report

    @property
    def history(self) -> History:
        return self.access.run.checkpoints.history

    @property
    def running(self) -> orders.Start | None:
        return None if self.attempt is None else self.attempt.start

    @property
    def busy(self) -> bool:
        return (self.attempt is not None and self.attempt.busy) or bool(self._owed)

    @property
    def _owed(self) -> list[str]:
        return self._keeper.owed(self._ledger) if self._ledger is not None and self._ledger.held else []

    def write_owed(self, timeout: float) -> None:
        """The agent is about to end, and no leader will see to what it holds."""
        for name in self._owed:
            assert self._ledger is not None
            writer = LastWrite(self.clock, self.held, self.access.run.checkpoints, self._ledger, timeout)
            try:
                manifest = writer.write(name, self._keeper.stop_copying(name))
            except OSError as error:
                self.console.say(f"error: this node's part of {name} is not saved: {cause(error)}")
                return
            if manifest is not None:
                self.console.say(f"saved step {manifest.step} from this node's memory")
                self.access.run.event("checkpoint", manifest.attempt, manifest.reason, step=manifest.step, folder=name)
                self._ledger = dataclasses.replace(self._ledger, latest=name, step=manifest.step)

    def found(self, launch: str) -> None:
        self._ledger = self._opening(lambda: self.access.found(launch))

    def adopt(self, ledger: Ledger) -> None:
        if self._ledger is None or self._ledger.launch != ledger.launch:
            try:
                self._opening(lambda: self.access.join(ledger))
            except MachineError as error:  # another node has opened it
                raise NodeError(str(error)) from error
            self.host.use_seed(ledger.seed)
        self._ledger = ledger
        self.changed.emit()
        self._note_spare()

    def _opening(self, work: Callable[[], T]) -> T:
        """Open the run directory off the agent's thread, so that storage that stalls makes it deaf to no signal."""
        clock, future = self.clock, self.clock.start(work)
        clock.until(lambda: future.done() or clock.signals, OPENING_SECONDS)
        if clock.signals and not clock.until(future.done, _GRACE_SECONDS):
            raise _SignalledError(clock.signals[0])
        if not future.done():
            raise NodeError(UNANSWERED.format(OPENING_SECONDS))
        return future.result()

    def warm_up(self) -> None:
        self._warm = self.host.await_ready()
        self._note_spare()

    def _note_spare(self) -> None:
        ledger = self._ledger
        spare = self._warm and ledger is not None and ledger.running and self._id not in ledger.members
        if spare and not self._spare:
            self.console.say("the job is running, and this node waits as a spare until it is taken in")
        self._spare = spare

    def note(self, event: str, text: str) -> None:
        self.console.say(text)
        if self._ledger is not None:
            self.access.run.event(event, self._ledger.attempt, text, begun=self._ledger.begun)

    def obey(self, message: m.Message, reply: Callable[[m.Message], None]) -> None:
        """`reply` reaches the leader that sent `message`, also if another one leads by the time of the answer."""
        attempt = self.attempt
        match message:
            case orders.Say():
                self.console.show(message.text)
            case Noted():
                self.access.run.notes.replace(message)
            case Gauges():
                self.metrics.adopt(message)
            case orders.Start():
                self._begin(message)
            case Finish():
                self.end_attempt()
            case Reported():
                self._note_report(message)
            case CheckFiles():
                self._checks.append(FileCheck(self.clock, self.access.run.checkpoints, message, reply))
            case StopChecking():
                self._stop_checks()
            case DropHeld():
                self._keeper.drop(message)
                if self._copies is not None and not message.keep:
                    self._copies.give_up(message.folder)
            case Call(request=FetchHeld() as wanted) if self._copies is not None:
                self._copies.fetch(wanted, lambda result: reply(Reply(message.number, result)))
            case Call(request=Examine()) if self._health is not None:
                self._health.examine(lambda health: reply(Reply(message.number, health)))
            case Call(request=ListHeld()):
                reply(Reply(message.number, self._keeper.listing()))
            case Call(request=StoreFiles() as order):
                storage = self.access.run.checkpoints.storage
                if self._ledger is not None and self._ledger.latest is not None:  # the one before may have been dropped
                    order = dataclasses.replace(
                        order, basis=dataclasses.replace(order.basis, latest=self._ledger.latest)
                    )
                self._keeper.store(order, storage, lambda result: reply(Reply(message.number, result)))
            case Call() if attempt is None:
                reply(Reply(message.number, None))
            case Call() if attempt is not None:
                attempt.answer(message.request, lambda result: reply(Reply(message.number, result)))
            case _ if attempt is not None:
                attempt.obey(message)

    def _stop_checks(self) -> None:
        while self._checks:
            self._checks.pop().stop()

    def _begin(self, start: orders.Start) -> None:
        self._stop_checks()
        self.end_attempt()
        self.previous_cause = self.report.root_cause if self.report is not None else None
        self.reported = None
        self.console.begin_attempt()
        self.host.use_seed(start.seed)
        self.host.await_ready()
        self.metrics.note_step(start.step or 0)
        self.attempt = NodeAttempt(
            self.clock, start, self._id, self.host, self.access, self.metrics, self.to_leader.emit
        )
        self.changed.emit()
        self.attempt.spawn()

    def _note_report(self, message: Reported) -> None:
        self.reported = message
        if self.attempt is not None:
            self.attempt.note_failures(message.report)
        if not self.access.shared:
            self.access.run.write_report(message.report, message.lines)

    def end_attempt(self) -> None:
        if (attempt := self.attempt) is not None:
            self.attempt = None
            self.metrics.end_training()
            attempt.close()
