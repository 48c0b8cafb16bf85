"""Who writes each rank's small state: the leader if it has been sent the record, and else the rank's own node."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path

from safelaunch.checkpoint import small_state_file
from safelaunch.journal import Record
from safelaunch.messages import Message

from ..cluster.peers import Peer
from ..leader.ranks import Ranks
from ..protocol.orders import RecordOrder, SmallWritten, WriteSmall
from ..protocol.summaries import SmallFile
from ..storage.small_files import SmallStates, record_orders
from ..topic import Topic
from .coverage import Plan
from .movement import STALLED, Movement
from .shares import RescueError


class SmallStateWrite:
    """Has the nodes write the records that they kept. They begin at once."""

    def __init__(
        self,
        ranks: Ranks,
        plan: Plan,
        held: Mapping[int, Record],
        folder: Path,
        side: int | None,
        in_memory: bool,
        keeper: Callable[[Peer], Peer] = lambda home: home,
    ) -> None:
        """`held` has the records that the leader was sent. `side` is that of the snapshot, if the plan is of one.

        `keeper` gives the node that has the records of a node's ranks.
        """
        self.ended: Topic[[]] = Topic()
        self.problem: str | None = None
        self._clock, self._files = ranks.clock, list[SmallFile]()
        self._own: list[tuple[RecordOrder, Record]] = []
        self._waiting: dict[Peer, list[RecordOrder]] = defaultdict(list)
        for order in record_orders(plan):
            if order.source in held:
                self._own.append((order, held[order.source]))
            else:
                self._waiting[keeper(ranks[order.source].peer)].append(order)
        for peer, records in list(self._waiting.items()):
            file = small_state_file(ranks.on(peer)[0].rank)
            request = WriteSmall(str(folder), file, plan.call, side, tuple(records), in_memory)
            peer.call(request).add_done_callback(functools.partial(self._note, peer))

    @property
    def done(self) -> bool:
        return not self._waiting

    def _note(self, peer: Peer, call: Future[Message | None]) -> None:
        del self._waiting[peer]
        if not isinstance(result := call.result(), SmallWritten):
            self.problem = self.problem or f"a part of it went with {peer.node.host}"
        elif result.written is None:
            self.problem = self.problem or result.problem
        else:
            self._files.append(result.written)
        if self.done:
            self.ended.emit()

    def wait(self, movement: Movement) -> None:
        """Raises RescueError unless every node writes its file before the checkpoint stalls."""
        clock = self._clock
        clock.until(lambda: self.done or self.problem or clock.hurried or movement.stalled)
        if self.problem is not None or not self.done:
            host = next((peer.node.host for peer in self._waiting), "")
            late = "interrupted" if clock.hurried else f"{host} had not finished writing, and {STALLED}"
            raise RescueError(self.problem or late)

    def result(self) -> SmallStates:
        return SmallStates(self._own, self._files)
