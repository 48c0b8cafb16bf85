"""The memory budget: which tiers the nodes have room for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from safelaunch.text import size

from ..cluster.peers import Peer
from ..leader.context import LeaderContext
from .held import keepers

MEMORY_SHARE = 0.8  # of what is free, so that training keeps some room to grow


class Load(NamedTuple):
    """One node's bytes."""

    own: int  # its share of one copy of the state
    kept: int  # the other nodes' shares that it has copies of
    room: int  # its free memory, and that which its snapshots have

    def needs(self, sets: int, peer_copies: bool = True) -> int:
        return sets * (self.own + self.kept * peer_copies)

    def fits(self, sets: int, peer_copies: bool = True) -> bool:
        return self.needs(sets, peer_copies) <= MEMORY_SHARE * self.room


class MemoryBudget:
    """Snapshots come first, then their peer copies, and then rescues, which need one more set of both."""

    def __init__(self, context: LeaderContext) -> None:
        self._context, self._said = context, dict[str, bool]()
        self._sets = 2 if context.settings.snapshot_every else 1  # a periodic checkpoint takes one

    def _loads(self, shares: Mapping[Peer, int], room: Mapping[Peer, int]) -> list[Load]:
        kept: Counter[Peer] = Counter()
        placement = keepers(self._context.group.roster, self._context.settings.peer_copies)
        for peer, others in placement.items():
            kept.update(dict.fromkeys(others, shares.get(peer, 0)))
        return [Load(shares.get(peer, 0), kept[peer], room.get(peer, 0)) for peer in placement]

    def fits_rescue(self, shares: Mapping[Peer, int], room: Mapping[Peer, int]) -> bool:
        """Whether a checkpoint with these bytes on each node can be held, beside the next attempt's snapshots."""
        return all(load.fits(self._sets + 1) for load in self._loads(shares, room))

    def announce(self, shares: Mapping[Peer, int], room: Mapping[Peer, int]) -> None:
        """Say which tiers there is room for, unless that has been said."""
        loads, sets, tiers = self._loads(shares, room), self._sets, dict[str, bool]()
        if sets == 2:
            tiers["snapshots"] = all(load.fits(2, peer_copies=False) for load in loads)
        if any(load.kept for load in loads):
            tiers["peer copies"] = all(load.fits(2) for load in loads)
        tiers["rescues"] = all(load.fits(sets + 1) for load in loads)
        if tiers != self._said:
            self._said, tightest = tiers, max(loads, key=lambda load: load.needs(1) / max(load.room, 1))
            needed, allowed = size(tightest.needs(sets + 1)), size(MEMORY_SHARE * tightest.room)
            self._context.console.announce(f"{tiers_text(tiers)} (up to {needed} on a node, of {allowed} to spare)")


def tiers_text(tiers: Mapping[str, bool]) -> str:
    def listed(fitting: bool, last: str) -> str:
        *others, final = [name for name, fits in tiers.items() if fits is fitting]
        return f"{', '.join(others)} {last} {final}" if others else final

    if all(tiers.values()):
        return f"memory has room for {listed(True, 'and')}"
    start = f"memory has room for {listed(True, 'and')}, but not" if any(tiers.values()) else "memory has no room"
    return f"{start} for {listed(False, 'or')}, so a restart waits for the storage"
