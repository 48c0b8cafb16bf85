"""The checkpoints that ranks could not read whole. The nodes verify those, to tell a damaged file from a bad node."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

from safelaunch.borrowing import NotWhole

from ..cluster.group import Group
from ..cluster.peers import Peer
from ..console import Console
from ..protocol.membership import Doubt
from ..storage.checkpoints import Checkpoint

_REMEMBERED = 16


class Doubts:
    """Owns the ledger's `doubts`."""

    def __init__(self, group: Group, console: Console) -> None:
        self._group, self._console = group, console

    @property
    def names(self) -> frozenset[str]:
        """Of the checkpoints that no attempt may load before they have been verified."""
        return frozenset(doubt.checkpoint for doubt in self._group.ledger.doubts if not doubt.whole)

    def affect(self, checkpoint: Checkpoint | None) -> bool:
        """Whether it is doubted, or builds on one that is."""
        return checkpoint is not None and not self.names.isdisjoint(checkpoint.lineage)

    def note(self, said: Mapping[Peer, NotWhole]) -> None:
        doubts = {doubt.checkpoint: doubt for doubt in self._group.ledger.doubts}
        for peer, word in said.items():
            known = doubts.pop(word.checkpoint, Doubt(word.checkpoint))
            accusers = {**known.accusers, peer.node.id: word.reason}
            doubts[word.checkpoint] = dataclasses.replace(known, accusers=accusers, whole=False)
        self._group.amend(doubts=tuple(doubts.values())[-_REMEMBERED:])

    def settle(self, whole: Collection[str | None]) -> None:
        """The nodes have verified these. A node is sent away the second time that it fails to read a whole one.

        The first time it may have come too early, for a file that was still on its way to the storage.
        """
        group, doubts, failing = self._group, list[Doubt](), dict[str, str]()
        for doubt in group.ledger.doubts:
            if doubt.checkpoint in whole:
                for node in doubt.accusers.keys() & doubt.excused:
                    failing[node] = f"{doubt.checkpoint}, which is whole: there {doubt.accusers[node]}"
                doubt = dataclasses.replace(doubt, whole=True, excused=tuple(sorted({*doubt.excused, *doubt.accusers})))
            doubts.append(dataclasses.replace(doubt, accusers={}))
        group.amend(doubts=tuple(doubts))
        for peer in sorted(group.roster, key=lambda peer: peer is group.me):
            if peer.node.id in failing and peer.lost is None:
                send_away(group, self._console, peer, f"{peer.node.host} keeps failing to read {failing[peer.node.id]}")


def send_away(group: Group, console: Console, peer: Peer, reason: str) -> None:
    """Raises NodeError if it is the leader's own node."""
    if peer is not group.me:
        console.warn(reason)
    group.evict(peer, reason)
