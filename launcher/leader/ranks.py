"""One attempt's ranks on all nodes: what they have told the leader, and the leader's way to reach them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future

from safelaunch import messages as m
from safelaunch.borrowing import NotWhole
from safelaunch.journal import Progress
from safelaunch.reading import Unreadable

from ..cluster.group import Group
from ..cluster.peers import Peer
from ..protocol import orders
from ..protocol.membership import Finish
from ..protocol.summaries import Records, Summary
from ..topic import Topic
from .rank_state import RankState

_ANSWER_SECONDS = 60.0  # a node may be ending the last attempt's workers, or importing torch again


class Everyone:
    """Whether a condition holds for all of these ranks.

    Each call goes on at the rank where the last one stopped, so a wait that asks after every message stays linear.
    """

    def __init__(self, states: Iterable[RankState], condition: Callable[[RankState], object]) -> None:
        self._states, self._condition, self._at = list(states), condition, 0

    def __call__(self) -> bool:
        for _ in self._states:
            if not self._condition(self._states[self._at]):
                return False
            self._at = (self._at + 1) % len(self._states)
        return True


class Ranks:
    def __init__(self, group: Group, start: orders.Start) -> None:
        self.clock, self.group, self.roster = group.clock, group, list(group.roster)
        self.started_at = self.clock.now()
        self.heard: Topic[[RankState, m.Message]] = Topic()  # a `Heard` or a `Said`, once the rank's state has it
        self.changed: Topic[[RankState]] = Topic()  # after each of those, and when the rank's node is lost
        self.changes = 0  # of any rank's state, by anything but a pulse or a reading
        self.summed_up: Topic[[Summary]] = Topic()  # before its `said` are heard
        self.records_read: Topic[[Records]] = Topic()
        self.refusal: str | None = None
        self.unreadable: dict[Peer, str] = {}  # the nodes on which a restore has failed for the storage, and how
        self.not_whole: dict[Peer, NotWhole] = {}  # those on which it has failed for wrong or missing bytes
        self.room: dict[Peer, int] = {}  # for snapshots, as of the last `refresh` with records
        # Workers may still answer what an earlier leader asked, so each leader numbers from a base of its own.
        self.first_number = 1_000_000 * self.roster.index(group.me)
        numbers = start.ranks()
        self._on = {peer: [RankState(r, peer, self.started_at) for r in numbers[peer.node.id]] for peer in self.roster}
        self._states = [state for states in self._on.values() for state in states]
        self._attempt, self._censuses = start.attempt, self.first_number
        self._calls: dict[int, tuple[int, int]] = {}  # for each call that the script has made: its number and a rank
        self._running = {state.rank for state in self if state.running}
        self._failed: set[int] = set()
        self._finishing: set[int] = set()
        self._asking: set[int] = set()
        self._subscriptions = [group.heard.subscribe(self._hear), group.lost.subscribe(self._lose)]

    def __iter__(self) -> Iterator[RankState]:
        return iter(self._states)

    def __len__(self) -> int:
        return len(self._states)

    def __getitem__(self, rank: int) -> RankState:
        return self._states[rank]

    def on(self, peer: Peer) -> list[RankState]:
        return self._on.get(peer, [])

    # These four are cheap enough to ask after every event.

    @property
    def failed(self) -> bool:
        return self.refusal is not None or bool(self._failed or self.unreadable or self.not_whole)

    @property
    def running(self) -> bool:
        return bool(self._running)

    @property
    def finishing(self) -> bool:
        """Whether a rank's loop is over, and it waits for its last step to be saved."""
        return bool(self._finishing)

    @property
    def asking(self) -> bool:
        """Whether an interrupted rank waits for leave to run its exception hooks."""
        return bool(self._asking)

    @property
    def protected(self) -> bool:
        return any(state.training.progress is not None for state in self)

    @property
    def in_doubt(self) -> bool:
        """Whether the nodes that we have lost may be the ones that go on, and we the ones that are cut off."""
        return self.group.deposed or any(peer.lost is not None and peer.leaving is None for peer in self.roster)

    def progress(self) -> list[Progress]:
        """The progress of each rank that protects something, and is not lost."""
        return [state.training.progress for state in self if state.training.progress is not None and not state.lost]

    # Questions to the nodes.

    def inherit(self, had_failed: bool) -> None:
        """Learn how another leader's attempt stands. Unless it `had_failed`, that leader's loss came first."""
        if had_failed:
            self._ask_all(orders.Recall(), False)
        self.note_lost_nodes()
        if not had_failed:
            self._ask_all(orders.Recall(), False)

    def note_lost_nodes(self) -> None:
        """Fail the ranks of the nodes that were lost before this object existed."""
        for peer in self.roster:
            if peer.lost is not None:
                self._lose(peer)

    def refresh(self, records: bool = False) -> None:
        """Read every journal. When this returns, each node has answered or is lost."""
        self._ask_all(orders.Read(records), records)

    def refresh_first(self, nodes: int) -> None:
        """Read the journals of this many nodes, rank 0's among them."""
        self._ask_all(orders.Read(False), False, nodes)

    def _ask_all(self, request: m.Message, records: bool, most: int | None = None) -> None:
        clock, silent = self.clock, dict.fromkeys(self.roster[:most])

        def take(peer: Peer, reply: Future[m.Message | None]) -> None:
            del silent[peer]
            if isinstance(reading := reply.result(), orders.Reading):
                self.room[peer] = reading.room if records else self.room.get(peer, 0)
                for page in reading.pages:
                    self[page.rank].read(page)
                if reading.records is not None:
                    self.records_read.emit(reading.records)

        for peer in sorted(silent, key=lambda peer: peer is self.group.me):
            # Each is taken as it arrives, or it would undo what its node has said since.
            peer.call(request).add_done_callback(functools.partial(take, peer))
        clock.until(lambda: clock.hurried or not silent, _ANSWER_SECONDS)
        for peer in list(silent) if not clock.hurried else ():
            peer.drop(f"it did not answer for {_ANSWER_SECONDS:.0f} s", silent=True)

    def dump(self, state: RankState, loaders: bool, wake: bool) -> str:
        """The stacks of a rank, or of its loader workers. With `wake`, a stopped rank is continued for it."""
        call = state.peer.call(orders.Dump(state.rank, loaders, wake))
        self.clock.until(lambda: call.done() or self.clock.hurried, _ANSWER_SECONDS)
        if wake:
            state.wake(self.clock.now())
        return result.text if call.done() and isinstance(result := call.result(), orders.Stacks) else ""

    # Orders to the ranks.

    def send(self, rank: int, message: m.Message) -> None:
        self[rank].peer.send(orders.Tell(rank, message))

    def tell_all(self, message: m.Message) -> None:
        self.group.tell_roster(orders.Tell(None, message))

    def notify(self, failure: bool) -> int:
        """Close every gate and begin a census. Returns its number."""
        self._censuses += 1
        self.tell_all(m.Notice(self._censuses, failure))
        return self._censuses

    def let_finish(self, position: tuple[int, int]) -> None:
        """Answer the ranks whose loops ended at this call and commit, or before it."""
        for state in [self[rank] for rank in sorted(self._finishing)]:
            if (finished := state.training.finished) is not None and (finished.call, finished.serial) <= position:
                state.leave_loop()
                self._index(state)
                self.send(state.rank, m.Proceed())

    def let_unwind(self, first: int, checkpoint: str | None) -> None:
        """Answer the interrupted ranks. One, `first` if it asks, is to write the script's files from `checkpoint`."""
        for rank in sorted(self._asking, key=lambda rank: (rank != first, rank)):
            self.send(rank, m.Proceed(checkpoint))
            self[rank].unwind()
            self._index(self[rank])
            checkpoint = None

    def release(self, quiet: bool, checkpoint: str | None) -> None:
        """The lowest rank that can hear is asked to write any files that are owed from `checkpoint`."""
        for peer, states in self._on.items():
            if checkpoint is None:
                peer.send(orders.Tell(None, m.Release(quiet)))
                continue
            for state in states:
                self.send(state.rank, m.Release(quiet, checkpoint))
                checkpoint = None if state.can_write_files else checkpoint

    def finish(self) -> None:
        """End the workers on all nodes, and hear no more of them."""
        self.close()
        self.group.tell_roster(Finish())

    def close(self) -> None:
        for subscription in self._subscriptions:
            subscription.cancel()

    # Changes of the ranks' state.

    def recover(self) -> None:
        """Forget all failures, since every rank's script has caught its exception."""
        for state in self:
            state.recover()
            self._index(state)

    def excuse(self, seconds: float) -> None:
        now = self.clock.now()
        for state in self:
            state.excuse(now, seconds)

    def _lose(self, peer: Peer) -> None:
        for state in self.on(peer):
            state.lose(self.clock.now())
            self._index(state)
            self.changed.emit(state)

    def _hear(self, peer: Peer, news: m.Message) -> None:
        if not isinstance(news, orders.Pulses | orders.Heard | Summary):
            return
        if news.attempt != self._attempt or peer not in self._on:
            return
        now = self.clock.now()
        if isinstance(news, orders.Pulses):
            for alike in news.groups:
                for rank in alike.ranks:
                    self._states[rank].hear_pulse(alike.pulse, alike.progress, now)
        elif isinstance(news, Summary):
            self.summed_up.emit(news)
            for said in news.said:
                for rank in said.ranks:
                    self._hear_rank(self[rank], said.message, said.progress, now)
        else:
            self._hear_rank(self[news.rank], news.message, news.progress, now)

    def _hear_rank(self, state: RankState, message: m.Message, progress: Progress | None, now: float) -> None:
        state.hear(message, progress, now)
        self._index(state)
        if isinstance(message, Unreadable):
            self.unreadable.setdefault(state.peer, message.reason)
        elif isinstance(message, NotWhole):
            self.not_whole.setdefault(state.peer, message)
        elif isinstance(message, m.Refused):
            self.refusal = self.refusal or message.reason
        elif isinstance(message, m.Protected):
            self._compare_calls(state.rank, message)
        self.heard.emit(state, message)
        self.changed.emit(state)

    def _index(self, state: RankState) -> None:
        self.changes += 1
        for ranks, belongs in (
            (self._running, state.running),
            (self._failed, state.failed),
            (self._finishing, state.training.finished is not None),
            (self._asking, state.failure.awaits_answer),
        ):
            (ranks.add if belongs else ranks.discard)(state.rank)

    def _compare_calls(self, rank: int, protected: m.Protected) -> None:
        call, other = self._calls.setdefault(protected.made, (protected.call, rank))
        if call != protected.call:
            self.refusal = self.refusal or (
                f"ranks {other} and {rank} take one call of protect(), or fit, for different saved ones. All ranks "
                'must make the same calls; if they do, name each, as in protect("fold-2", ...)'
            )
