"""The leader's record of the checkpoints in the agents' memory. It owns the ledger's `held`."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from concurrent.futures import Future

from safelaunch.borrowing import Whereabouts
from safelaunch.checkpoint import MANIFEST, read_manifest
from safelaunch.errors import DamagedError
from safelaunch.messages import Message

from ..cluster.peers import Peer
from ..leader.context import LeaderContext
from ..protocol.held import DropHeld, HeldListing, ListHeld
from ..storage.checkpoints import Checkpoint
from .held import HeldCheckpoint

_ANSWER_SECONDS = 60.0


class HeldCheckpoints:
    """The ledger has only their names. Who holds what is learnt from the nodes, by a new leader as by the old one."""

    def __init__(self, context: LeaderContext) -> None:
        self._context, self._group = context, context.group
        self._known: dict[str, HeldCheckpoint] = {}  # also some that are on the storage by now
        self._asked: set[Peer] = set()
        self._silent: set[Peer] = set()  # of those, the ones that have yet to answer
        self._listings: dict[Peer, HeldListing] = {}  # that have not been taken in, or not all of them
        self._listening = self._group.lost.subscribe(self._note_loss)

    def __iter__(self) -> Iterator[HeldCheckpoint]:
        return iter(list(self._known.values()))

    def find(self, name: str | None) -> HeldCheckpoint | None:
        """None unless the nodes have all of it."""
        return found if name is not None and (found := self._known.get(name)) and found.whole else None

    def is_unsaved(self, name: str) -> bool:
        return name in self._context.ledger.held

    @property
    def newest(self) -> HeldCheckpoint | None:
        """Of those that are whole, and not yet on the storage."""
        return next(filter(None, map(self.find, reversed(self._context.ledger.held))), None)

    def whereabouts(self, names: Iterable[str | None]) -> tuple[Whereabouts, ...]:
        """Of those of these checkpoints that are held. On one node a rank needs none."""
        found = () if self._context.settings.alone else filter(None, map(self.find, names))
        return tuple(held.whereabouts(self._group.settings.node_seconds) for held in found)

    def _note_loss(self, peer: Peer) -> None:
        self._asked.discard(peer)
        self._listings.pop(peer, None)
        for held in self._known.values():
            held.note_loss()

    # Changes.

    def add(self, held: HeldCheckpoint) -> None:
        """One that `locate` has found whole. It outlives this leader only once the heirs know its name."""
        group, clock = self._group, self._context.clock
        group.amend(held=(*group.ledger.held, held.name))
        heirs = (group.others[node.id] for node in group.ledger.heirs if node.id in group.others)
        calls = [heir.call(ListHeld()) for heir in heirs]  # any answer will do, since a link keeps its order
        clock.until(lambda: clock.hurried or all(call.done() for call in calls), _ANSWER_SECONDS)

    def note_saved(self, name: str, **changes: object) -> None:
        """It needs no more writing. The ledger gets `changes` at the same time."""
        self._group.amend(held=tuple(other for other in self._context.ledger.held if other != name), **changes)

    def drop(self, name: str) -> None:
        """Free it on all nodes."""
        self._known.pop(name, None)
        self.note_saved(name)
        self._group.tell_others(DropHeld(name))
        self._group.me.send(DropHeld(name))

    def close(self) -> None:
        self._listening.cancel()

    # Questions to the nodes.

    def locate(self, held: HeldCheckpoint) -> None:
        """Find the writers of a checkpoint that has just been made, and have them free what it does not use."""
        self._known[held.name] = held
        self._ask(self._group.roster)
        self._await_answers(self._group.roster)
        for peer, listing in self._listings.items():
            if not all(file in held.entries for file in listing.folders.get(held.name, ())):
                peer.send(DropHeld(held.name, tuple(held.entries)))
        self.inquire()

    def inquire(self) -> bool:
        """Ask the nodes that have not been asked, and take in the answers so far. True if all have answered."""
        self._ask([peer for peer in (self._group.me, *self._group.others.values()) if peer not in self._asked])
        for name in self._context.ledger.held:
            if name not in self._known:
                self._recover(name)
        for peer, listing in self._listings.items():
            for name, files in listing.folders.items():
                if name in self._known:
                    self._known[name].add(peer, files)
            unknown = {name: files for name, files in listing.folders.items() if name not in self._known}
            self._listings[peer] = HeldListing(unknown, listing.manifests)  # so a damaged copy is not taken in again
        return not self._silent

    def gather(self) -> None:
        """As `inquire`, and wait for the roster's answers, and for those of spares too if a file is missing."""
        self.inquire()
        is_whole = all(map(self.find, self._context.ledger.held))
        self._await_answers(self._group.roster if is_whole else list(self._group.others.values()))
        self.inquire()

    def drop_strays(self) -> None:
        """Free what earlier leaders have left. No save may be in progress."""
        for peer, listing in self._listings.items():
            for name in listing.folders:
                if name not in self._known and not self.is_unsaved(name):
                    peer.send(DropHeld(name))
        self._listings = {}

    def _ask(self, peers: list[Peer]) -> None:
        for peer in (peer for peer in peers if peer.lost is None):
            self._asked.add(peer)
            self._silent.add(peer)
            peer.call(ListHeld()).add_done_callback(functools.partial(self._note_listing, peer))

    def _note_listing(self, peer: Peer, call: Future[Message | None]) -> None:
        self._silent.discard(peer)
        if isinstance(listing := call.result(), HeldListing):
            self._listings[peer] = listing

    def _await_answers(self, peers: list[Peer]) -> None:
        clock, awaited = self._context.clock, list(peers)

        def all_answered() -> bool:
            while awaited and awaited[-1] not in self._silent:
                awaited.pop()
            return not awaited

        clock.until(lambda: clock.hurried or all_answered(), _ANSWER_SECONDS)

    def _recover(self, name: str) -> None:
        """Take over an earlier leader's checkpoint. This node becomes a holder of its manifest."""
        context, memory = self._context, self._context.node.held.storage
        folder = context.checkpoints.directory / name
        for text in (found.manifests[name] for found in self._listings.values() if name in found.manifests):
            try:
                memory.put(folder / MANIFEST, text.encode())
                manifest = read_manifest(folder, memory)
            except (OSError, DamagedError):
                continue
            held = self._known[name] = HeldCheckpoint(
                Checkpoint(folder, manifest), text.encode(), "memory", context.clock.now()
            )
            held.add(self._group.me, [MANIFEST])
            return
