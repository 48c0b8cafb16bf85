"""What every agent does for the job's leader, which may be itself."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable

from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

from safelaunch import messages as m
from safelaunch.errors import UsageError
from safelaunch.text import say

from . import orders
from .cluster.protocol import Call, Finish, Ledger, Reply
from .job import Job
from .metrics import Gauges
from .report import Report, Reported
from .shift import Shift

_LOGS_SECONDS = 10.0


class Station:
    def __init__(self, job: Job, start_workers: Callable[[orders.Start], None]) -> None:
        self.shift: Shift | None = None
        self.ledger: Ledger | None = None
        self.report: Report | None = None  # of the last attempt, if it failed
        self.failures: dict[int, Callable[[], ProcessFailure]] = {}
        self.last_error: str | None = None
        self._job, self._start_workers = job, start_workers
        self._send: Callable[[m.Message], None] = lambda message: None
        self._warm = self._spare = False
        self._said: set[str] = set()
        self._closing_logs: list[threading.Thread] = []

    @property
    def running(self) -> int | None:
        return None if self.shift is None else self.shift.start.attempt

    @property
    def busy(self) -> bool:
        return self.shift is not None and any(worker.exit_code != 0 for worker in self.shift.workers)

    def found(self, launch: str) -> Ledger:
        self.ledger = self._job.found(launch)
        return self.ledger

    def adopt(self, ledger: Ledger) -> None:
        if self.ledger is None or self.ledger.launch != ledger.launch:
            self._job.take_part(ledger)
        self.ledger = ledger
        self._note_spare()

    def _note_spare(self) -> None:
        ledger = self.ledger
        spare = self._warm and ledger is not None and ledger.running and self._job.node.id not in ledger.members
        if spare and not self._spare:
            say("the job is running, and this node waits as a spare until it is taken in")
        self._spare = spare

    def warm_up(self) -> None:
        self._warm = self._job.spawner.await_ready()
        self._note_spare()

    def attach(self, send: Callable[[m.Message], None]) -> None:
        self._send = send

    def note(self, event: str, text: str) -> None:
        say(text)
        if self.ledger is not None:
            self._job.run.event(event, self.ledger.attempt, text, begun=self.ledger.begun)

    def show(self, text: str) -> None:
        """An heir finds the same root cause as the leader before it, and it is shown once."""
        if text not in self._said:
            say(text)
        if text.startswith("error: "):
            self.last_error = text
        if "\n" in text:
            self._said.add(text)

    def obey(self, message: m.Message) -> None:
        shift, send = self.shift, self._send
        match message:
            case orders.Say():
                self.show(message.text)
            case Gauges():
                self._job.metrics.adopt(message)
            case orders.Start():
                self._begin(message)
            case Finish():
                self._finish()
            case Reported():
                self._note_report(message)
            case Call() if shift is None:
                send(Reply(message.number, None))
            case Call() if shift is not None:
                shift.answer(message.request, lambda result: send(Reply(message.number, result)))
            case orders.Tell() if shift is not None:
                shift.tell(message.rank, message.message)
            case orders.Signal() if shift is not None:
                shift.workers.signal(message.number)
            case orders.Described() if shift is not None:
                shift.evidence.add(message.rank, message.inventory)

    def _begin(self, start: orders.Start) -> None:
        self._finish()
        self.report, self.failures, self._said = None, {}, set()
        self._job.use_seed(start.seed)
        self._job.spawner.await_ready()
        self._job.step = start.step or 0
        self.shift = Shift(self._job, start, lambda message: self._send(message))
        try:
            self._start_workers(start)
        except UsageError as error:
            self.shift.refuse(str(error))
        gc.collect()  # the last attempt is a web of callbacks, with every rank's records in it

    def _note_report(self, message: Reported) -> None:
        self.report = message.report
        if self.shift is not None:
            self.shift.note_failures(message.report)
            self.failures = self.shift.failures
        if not self._job.shares_run:
            self._job.run.write_report(message.report, message.lines)

    def _finish(self) -> None:
        if (shift := self.shift) is not None:
            self.shift = None
            self._job.metrics.end_training()
            self._closing_logs = [
                thread for thread in (*self._closing_logs, shift.close()) if thread and thread.is_alive()
            ]

    def close(self) -> None:
        try:
            self._finish()
        finally:
            for thread in self._closing_logs:
                thread.join(_LOGS_SECONDS)
