"""This node's part in one attempt: it carries the leader's orders to the workers, and their messages back."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from safelaunch import messages as m
from safelaunch.errors import NodeError, UsageError
from safelaunch.journal import Record
from safelaunch.transfer import Moving

from ..clock import Clock
from ..diagnosis.report import Report
from ..metrics import Metrics
from ..protocol import orders
from ..protocol.summaries import Described
from ..saving.evidence import Evidence
from .interfaces import RunAccess, WorkerHost
from .node_saving import NodeSaving
from .pulses import PulseBatch
from .summing import SummaryBatch
from .transfers import NodeTransfers

# The last message of each of these kinds describes a worker to a new leader.
_LASTING = (
    *(m.Protected, m.Ended, m.Failed, m.Interrupted, m.Unwound, m.Refused, m.Handling, m.Finished),
    m.Witnessed,
    *(orders.Connected, orders.Disconnected, orders.Gone),
)
_ANSWERS: dict[type, tuple[type, ...]] = {m.Proceed: (m.Finished,), m.Reopen: (m.Interrupted, m.Unwound)}


class _Transcript:
    """What still holds of all that one worker has said, apart from its inventories."""

    def __init__(self) -> None:
        self._lasting: dict[type, m.Message] = {}

    def add(self, message: m.Message) -> None:
        if isinstance(message, _LASTING):
            self._lasting.pop(type(message), None)
            self._lasting[type(message)] = message

    def answer(self, message: m.Message) -> None:
        for kind in _ANSWERS.get(type(message), ()):
            self._lasting.pop(kind, None)

    def messages(self) -> tuple[m.Message, ...]:
        return tuple(self._lasting.values())


class NodeAttempt:
    def __init__(
        self,
        clock: Clock,
        start: orders.Start,
        node: str,
        host: WorkerHost,
        access: RunAccess,
        metrics: Metrics,
        send: Callable[[m.Message], None],
    ) -> None:
        self.start = start
        self.evidence = Evidence()  # on all ranks, if this node is an heir
        self.failed = False  # as far as the leader has said
        self.signalled = False  # the workers, on the leader's order
        self._clock, self._metrics, self._send = clock, metrics, send
        self._ranks = start.ranks()[node]
        self._transcripts = {rank: _Transcript() for rank in self._ranks}
        self._pulses = PulseBatch(clock, start, len(self._ranks), send)
        self._workers = host.open(start, self._hear)
        self._transfers = NodeTransfers(clock, len(start.roster), send)
        self._saving = NodeSaving(self._transfers, self._workers, access, host.held, node, start, self._hear)
        self._summary = SummaryBatch(clock, start, self._saving, self._workers.progress, self._report)

    @property
    def busy(self) -> bool:
        return self._workers.busy

    def spawn(self) -> None:
        try:
            self._workers.spawn()
        except UsageError as error:
            if self.start.restarts:  # these flags have started workers before, so this machine is what has changed
                raise NodeError(str(error)) from error
            self._hear(self._ranks[0], m.Refused(str(error)))

    def _hear(self, rank: int, message: m.Message) -> None:
        if isinstance(message, m.Pulse):
            progress = self._workers.progress(rank)
            if progress is not None or self.start.step is None:
                self._metrics.note_step(message.steps if progress is None else progress.step)
            self._pulses.add(rank, message, progress)
        elif isinstance(message, Moving):
            self._transfers.hear(message)
        else:
            self._transcripts[rank].add(message)
            if isinstance(message, m.Witnessed):
                self._saving.kept.add_witness(rank, message)
            elif isinstance(message, m.Written):
                self._saving.note_written(rank, message)
            self._pass_on(rank, message)

    def _pass_on(self, rank: int, message: m.Message) -> None:
        if not self._summary.add(rank, message):
            self._summary.flush()
            self._report(orders.Heard(self.start.attempt, rank, message, self._workers.progress(rank)))

    def _report(self, message: m.Message) -> None:
        self._pulses.flush()
        self._send(message)

    def obey(self, order: m.Message) -> None:
        match order:
            case orders.Tell():
                self._tell(order.rank, order.message)
            case orders.Signal():
                self.signalled = True
                self._workers.signal(order.number)
            case orders.TellSome():
                for rank in order.ranks:
                    self._tell(rank, order.message)
            case Described():
                self.evidence.add(order)
            case _:
                self._saving.obey(order)

    def _tell(self, rank: int | None, message: m.Message) -> None:
        if isinstance(message, m.Notice | m.Reopen):
            self.failed = isinstance(message, m.Notice) and (self.failed or message.failure)
        for receiver in self._ranks if rank is None else [rank]:
            self._transcripts[receiver].answer(message)
            self._workers.send(receiver, message)

    def answer(self, request: m.Message, reply: Callable[[m.Message], None]) -> None:
        match request:
            case orders.Recall():
                self._summary.recall()
                for rank, transcript in self._transcripts.items():
                    for message in transcript.messages():
                        self._pass_on(rank, message)
                reply(self._read(with_records=False))
            case orders.Read():
                reply(self._read(request.records))
            case orders.Dump():
                reply(orders.Stacks(self._workers.dump(request)))
            case orders.FlushShares():
                self._saving.flush(request, reply)
            case orders.WriteSmall():
                self._saving.write_small(request, reply)
            case _:
                self._saving.kept.answer(request, reply)

    def _read(self, with_records: bool) -> orders.Reading:
        pages = [self._workers.read(rank, with_records) for rank in self._ranks]
        self._summary.flush()  # the inventories that the records refer to
        self._pulses.flush()  # or a pulse's older progress would arrive after the journal's
        if not with_records:
            return orders.Reading(tuple(pages), 0)
        records = self._saving.keep({page.rank: list(map(Record.unpack, page.records)) for page in pages})
        return orders.Reading(tuple(dataclasses.replace(p, records=()) for p in pages), self._workers.room(), records)

    def note_failures(self, report: Report) -> None:
        self._workers.note_failures(report)

    def close(self) -> None:
        self._pulses.drop()
        self._summary.drop()
        self._transfers.give_up()
        self._workers.close()
