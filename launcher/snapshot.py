"""A copy of one commit, spread over the memory of the nodes' agents."""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from safelaunch.messages import Message, Stored

from .cluster.peers import Peer
from .coverage import Plan
from .evidence import Copies
from .loop import Loop
from .orders import Flush, Flushed, Portion
from .rescue import RescueError, Share


@dataclass(frozen=True)
class Part:
    rank: int
    peer: Peer
    copies: tuple[Copies, ...]
    stored: tuple[Stored, ...]


@dataclass(frozen=True, eq=False)
class Snapshot:
    plan: Plan
    parts: tuple[Part, ...]
    side: int  # which of the two sets of buffers it is in

    def write(self, loop: Loop, folder: Path) -> list[Share]:
        """Not on the loop's thread. Each node writes its own parts."""
        by_peer: dict[Peer, list[Part]] = {}
        for part in self.parts:
            by_peer.setdefault(part.peer, []).append(part)
        calls: Future[list[Future[Message | None]]] = Future()

        def order(parts: list[Part]) -> Flush:
            portions = (Portion(part.rank, tuple(c.piece for c in part.copies), part.stored) for part in parts)
            return Flush(str(folder), self.side, tuple(portions))

        loop.post(lambda: calls.set_result([peer.call(order(parts)) for peer, parts in by_peer.items()]))
        results = [call.result() for call in calls.result()]  # all must have ended before the caller clears up
        shares = []
        for (peer, parts), result in zip(by_peer.items(), results, strict=True):
            if not isinstance(result, Flushed):
                raise RescueError(f"a part of it went with {peer.node.host}")
            if result.problem is not None:
                raise RescueError(result.problem)
            for part, written in zip(parts, result.written, strict=True):
                shares.append(Share(part.rank, written.file, list(part.copies), 0.0, written))
        return shares
