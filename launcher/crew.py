"""One attempt's ranks on all nodes, and all that they have told the leader. Every time is on the leader's clock."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from safelaunch import messages as m
from safelaunch.journal import Progress, Record

from . import orders
from .cluster.group import Group
from .cluster.peers import Peer
from .cluster.protocol import Finish
from .evidence import Evidence

_ANSWER_SECONDS = 60.0  # a node may be ending the last attempt's workers, or importing torch again


@dataclass
class Member:
    rank: int
    peer: Peer
    connected: bool = False
    started: bool = False  # it has connected once
    progress: Progress | None = None  # as of its last message, or the last `refresh`
    seconds: tuple[float, ...] = ()  # that its last steps took
    records: tuple[Record, ...] = ()
    pulse: m.Pulse | None = None
    heard_at: float = field(default_factory=time.monotonic)
    progress_at: float = field(default_factory=time.monotonic)
    stopped: bool = False
    ended: bool = False
    protected: m.Protected | None = None
    status: m.Status | None = None
    finished: m.Finished | None = None
    fault: m.Fault | None = None
    interrupted: bool = False  # its fault ended a framework's loop, and has not left the script yet
    awaits_answer: bool = False
    unwound: bool = False
    handling: m.Fault | None = None
    exit_code: int | None = None
    crash_stack: str = ""
    out_of_memory: bool = False
    failed_at: float | None = None
    left_at: float | None = None  # when its socket closed, which comes before its exit is known
    idle: bool = False
    due: tuple[int, int] | None = None
    copied: m.Copied | None = None
    copied_record: Record | None = None

    @property
    def lost(self) -> bool:
        return self.peer.lost is not None

    @property
    def running(self) -> bool:
        return self.exit_code is None and not self.lost


class Crew:
    def __init__(
        self,
        group: Group,
        start: orders.Start,
        on_other: Callable[[m.Message], None],
        evidence: Evidence | None = None,
    ) -> None:
        self.loop, self.group, self.roster = group.loop, group, list(group.roster)
        ranks = start.ranks()
        self.members = {rank: Member(rank, peer) for peer in self.roster for rank in ranks[peer.node.id]}
        self.evidence = evidence or Evidence()
        self.writes: dict[str, m.Written | m.WriteFailed] = {}
        self.room: dict[Peer, int] = {}
        self.news = False  # for snapshots
        self.refusal: str | None = None
        self.started_at = time.monotonic()
        self._attempt, self._on_other = start.attempt, on_other
        # Workers may still answer what an earlier leader asked, so each leader numbers from a base of its own.
        self._censuses = self._files = 1_000_000 * self.roster.index(group.me)
        heirs = {node.id for node in group.ledger.heirs}
        self._heirs = [peer for peer in self.roster if peer.node.id in heirs and peer is not group.me]
        self._over = False
        group.on_message, group.on_lost = self._hear, self._lose

    def __iter__(self) -> Iterator[Member]:
        return iter(self.members.values())

    @property
    def failed(self) -> bool:
        return self.refusal is not None or any(member.failed_at is not None for member in self)

    @property
    def protected(self) -> bool:
        return any(member.progress is not None for member in self)

    def progress(self) -> list[Progress]:
        """Of the ranks that protect something, and are not lost."""
        return [member.progress for member in self if member.progress is not None and not member.lost]

    def records(self, member: Member, call: int) -> tuple[Record, ...]:
        """As of the last `refresh` with records. One counts once its inventory has come."""
        found, copied = member.records, member.copied_record
        if member.lost and copied is not None and (not found or copied[:2] > found[-1][:2]):
            found = (copied,)
        return tuple(r for r in found if r.call == call and self.evidence.describes(member.rank, r))

    def inherit(self, had_failed: bool) -> None:
        """Learn how another leader's attempt stands. Unless it `had_failed`, that leader's loss came first."""
        if had_failed:
            self._ask_all(orders.Recall(), False)
        for peer in self.roster:
            if peer.lost is not None:
                self._lose(peer)
        if not had_failed:
            self._ask_all(orders.Recall(), False)

    @property
    def in_doubt(self) -> bool:
        """Whether the nodes that we have lost may be the ones that go on, and we the ones that are cut off."""
        return self.group.deposed or any(peer.lost is not None and peer.leaving is None for peer in self.roster)

    def refresh(self, records: bool = False) -> None:
        """Read every journal. When this returns, each node has answered or is lost."""
        self._ask_all(orders.Read(records), records)

    def _take(self, peer: Peer, records: bool, reply: Future[m.Message | None]) -> None:
        """As it arrives, or it would undo what its node has said since."""
        if isinstance(reading := reply.result(), orders.Reading):
            self.room[peer] = reading.room if records else self.room.get(peer, 0)
            for page in reading.pages:
                member = self.members[page.rank]
                member.progress, member.seconds = page.progress, page.seconds
                if records:
                    member.records = tuple(map(Record.unpack, page.records))

    def _ask_all(self, request: m.Message, records: bool) -> None:
        calls = {peer: peer.call(request) for peer in sorted(self.roster, key=lambda peer: peer is self.group.me)}
        for peer, call in calls.items():
            call.add_done_callback(functools.partial(self._take, peer, records))
        self.loop.until(lambda: self.loop.hurried or all(call.done() for call in calls.values()), _ANSWER_SECONDS)
        for peer, call in calls.items():
            if not call.done() and not self.loop.hurried:
                peer.drop(f"it did not answer for {_ANSWER_SECONDS:.0f} s", silent=True)

    def dump(self, member: Member, loaders: bool, wake: bool) -> str:
        call = member.peer.call(orders.Dump(member.rank, loaders, wake))
        self.loop.until(lambda: call.done() or self.loop.hurried, _ANSWER_SECONDS)
        return result.text if call.done() and isinstance(result := call.result(), orders.Stacks) else ""

    def send(self, member: Member, message: m.Message) -> None:
        member.peer.send(orders.Tell(member.rank, message))

    def tell_all(self, message: m.Message) -> None:
        self.group.tell_roster(orders.Tell(None, message))

    def notify(self, failure: bool) -> int:
        """Close every gate and begin a census. Returns its number."""
        self._censuses += 1
        self.tell_all(m.Notice(self._censuses, failure))
        return self._censuses

    def next_file(self) -> int:
        """Never the same twice, since a writer that had stalled may yet report."""
        self._files += 1
        return self._files - 1

    def reopen(self) -> None:
        self.tell_all(m.Reopen())

    def release(self, quiet: bool, checkpoint: str | None) -> None:
        """The lowest rank that can hear is asked to write any files that are owed from `checkpoint`."""
        for member in self:
            self.send(member, m.Release(quiet, checkpoint))
            checkpoint = checkpoint if not member.connected or member.fault is not None else None

    def finish(self) -> None:
        if not self._over:
            self._over = True
            self.group.on_message, self.group.on_lost = lambda peer, message: None, lambda peer: None
            self.group.tell_roster(Finish())

    def _lose(self, peer: Peer) -> None:
        for member in self:
            if member.peer is peer:
                member.connected = member.interrupted = member.awaits_answer = False
                member.pulse = member.finished = None
                if member.exit_code is None and member.failed_at is None:
                    member.fault = m.Fault("node_lost", f"its node is lost: {peer.lost}", "")
                    member.failed_at = time.monotonic()

    def _hear(self, peer: Peer, heard: m.Message) -> None:
        if isinstance(heard, orders.Heard) and heard.attempt == self._attempt:
            member = self.members[heard.rank]
            if member.peer is peer:
                member.progress = heard.progress
                if heard.record:
                    member.copied_record = Record.unpack(heard.record)
                self._note(member, heard.message)

    def _note(self, member: Member, message: m.Message) -> None:
        now = time.monotonic()
        match message:
            case m.Pulse():
                before, member.pulse, member.heard_at, member.stopped = member.pulse, message, now, False
                counts = (before.moves, before.collectives) if before is not None else (0, 0)
                if counts != (message.moves, message.collectives):
                    member.progress_at = now
            case orders.Connected():
                member.connected = member.started = True
                member.left_at, member.heard_at, member.ended = None, now, False
            case orders.Disconnected():
                member.connected = False
                if message.left:
                    member.left_at, member.pulse = now, None
            case orders.Stopped():
                member.stopped = True
            case orders.Gone():
                self._note_exit(member, message)
            case m.Ended():
                # It is progress too: the last collective of a rank that ends may never show in a pulse.
                member.ended, member.progress_at = True, now
            case m.Failed():
                if not member.interrupted:
                    member.fault, member.failed_at = message.fault, now
                member.interrupted = False
            case m.Interrupted():
                member.fault, member.failed_at = message.fault, now
                member.interrupted, member.awaits_answer, member.unwound = True, True, False
            case m.Unwound():
                member.unwound = True
            case m.Refused():
                self.refusal = self.refusal or message.reason
            case m.Handling():
                member.handling = message.fault
            case m.Status():
                member.status = message
            case m.Inventory():
                self.evidence.add(member.rank, message)
                self.news, described = True, orders.Described(member.rank, message)
                for heir in self._heirs:
                    heir.send(described)
            case m.Due():
                member.due, self.news = (message.call, message.step), True
            case m.Copied():
                member.copied, self.news = message, True
            case m.Written() | m.WriteFailed():
                self.writes[message.file] = message
            case m.Finished():
                member.finished = message
            case m.Idle():
                member.idle = True
            case m.Protected():
                member.protected = message
                self._on_other(message)
            case _:
                self._on_other(message)

    def _note_exit(self, member: Member, gone: orders.Gone) -> None:
        member.exit_code, member.crash_stack, member.out_of_memory = gone.code, gone.crash_stack, gone.out_of_memory
        member.connected, member.finished, member.interrupted = False, None, False
        if not member.ended:
            member.progress_at = time.monotonic()
        if gone.code and member.failed_at is None:
            member.failed_at = member.left_at or time.monotonic()
