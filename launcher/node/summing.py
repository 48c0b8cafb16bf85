"""Sums up what all of a node's workers say at about one time, so that the leader gets one message for each node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from safelaunch import messages as m
from safelaunch.journal import Progress, Record

from ..clock import Clock
from ..protocol import orders
from ..protocol.summaries import CopiedShares, Described, Said, Summary
from ..saving.listing import Grouping
from .inventories import GroupedInventory, sum_up_files
from .node_saving import NodeSaving

# How long a message waits for those of the node's other workers. With few nodes the leader has time for each.
_HOLD_SECONDS_PER_NODE = 0.00005
_HOLD_SECONDS = 0.05
_FILES_HOLD_FACTOR = 20  # writers end far apart, and the leader can do nothing before the last has

_SUMMED = m.Inventory, m.Status, m.Idle, m.Due, m.Copied, m.Written, m.Witnessed


@dataclass
class _Held:
    speakers: dict[object, set[int]] = field(default_factory=lambda: defaultdict(set))  # by kind of message
    inventories: list[GroupedInventory] = field(default_factory=list)
    said: list[tuple[m.Message, list[int]]] = field(default_factory=list)
    due: tuple[int, ...] = ()
    copied: dict[int, list[tuple[int, float, Record | None]]] = field(default_factory=lambda: defaultdict(list))
    changed: dict[int, str] = field(default_factory=dict)  # by snapshot, as in `Copied`
    written: list[tuple[orders.Allotment, Grouping, m.Written]] = field(default_factory=list)
    witnessed: dict[int, m.Witnessed] = field(default_factory=dict)


class SummaryBatch:
    def __init__(
        self,
        clock: Clock,
        start: orders.Start,
        saving: NodeSaving,
        progress: Callable[[int], Progress | None],
        send: Callable[[m.Message], None],
    ) -> None:
        self._clock, self._attempt, self._saving, self._progress, self._send = (
            clock,
            start.attempt,
            saving,
            progress,
            send,
        )
        self._seconds = min(_HOLD_SECONDS, _HOLD_SECONDS_PER_NODE * (len(start.roster) - 1))
        self._connected: set[int] = set()
        self._held = _Held()

    def add(self, rank: int, message: m.Message) -> bool:
        """False if it is of a kind that goes to the leader by itself, after a `flush`."""
        if not isinstance(message, _SUMMED):
            self._follow(rank, message)
            return False
        kind = type(message), isinstance(message, m.Inventory) and message.partial
        if rank in self._held.speakers.get(kind, ()):
            self.flush()
        held, seconds = self._held, self._seconds
        held.speakers[kind].add(rank)
        # Digests that were asked for are followed by an answer, which they go with.
        complete = held.speakers[kind] >= self._connected and not kind[1]
        match message:
            case m.Inventory():
                held.inventories.append(self._saving.inventories.add(rank, message))
            case m.Due():
                held.due = max(held.due, (message.call, message.step))
            case m.Copied():
                held.copied[message.number].append((rank, message.seconds, self._saving.take_copy(rank, message)))
                held.changed[message.number] = held.changed.get(message.number) or message.changed
            case m.Witnessed():
                held.witnessed[rank] = message
            case m.Written() if write := self._saving.end_write(rank, message.file):
                held.written.append((*write, message))
                complete, seconds = not self._saving.writing, seconds * _FILES_HOLD_FACTOR
            case _ if alike := next((ranks for said, ranks in held.said if said == message), None):
                alike.append(rank)
            case _:
                held.said.append((message, [rank]))
        if complete or not seconds:
            self.flush()
        elif len(held.speakers[kind]) == 1:
            self._clock.later(seconds, lambda: self.flush() if held is self._held else None)
        return True

    def _follow(self, rank: int, message: m.Message) -> None:
        if isinstance(message, orders.Connected):
            self._connected.add(rank)
        elif isinstance(message, orders.Disconnected | orders.Gone):
            self._connected.discard(rank)
        elif isinstance(message, m.WriteFailed):
            self._saving.end_write(rank, message.file)

    def recall(self) -> None:
        """Tell a new leader of the inventories."""
        self.flush()
        inventories = self._saving.inventories
        self._send_up(_Held(), inventories.describe(inventories.kept()))

    def flush(self) -> None:
        if (held := self._held).speakers:
            self._held = _Held()
            self._send_up(held, self._saving.inventories.describe(held.inventories) if held.inventories else None)

    def _send_up(self, held: _Held, described: Described | None) -> None:
        said: list[Said] = []
        for message, ranks in held.said:
            by_progress: dict[Progress | None, list[int]] = defaultdict(list)
            for rank in ranks:
                by_progress[self._progress(rank)].append(rank)
            said += (Said(tuple(alike), message, progress) for progress, alike in by_progress.items())
        copied = []
        for number, replies in held.copied.items():
            records = {rank: [record] for rank, _, record in replies if record is not None}
            seconds, summed = max(seconds for _, seconds, _ in replies), self._saving.inventories.sum_up(records)
            copied.append(CopiedShares(number, len(records) < len(replies), seconds, summed, held.changed[number]))
        written = sum_up_files(held.written)
        self._send(Summary(self._attempt, described, tuple(said), held.due, tuple(copied), written, held.witnessed))

    def drop(self) -> None:
        self._held = _Held()
