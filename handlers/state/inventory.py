"""A rank's side of the evidence for replicas: its inventories, its digests, and what each commit adds to them."""

from __future__ import annotations

import operator
import weakref
from array import array
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch

from safelaunch import messages as m
from safelaunch.transfer import note_moved

from ..slots.optimizer_slot import OptimizerSlot
from . import replication
from .large import ChangedError, LargeState
from .protected import State

# Every commit digests this much of what no optimizer trains, since an edit through `.data` or NumPy leaves no count.
WATCHED_BYTES = 1 << 19
WATCHED_TENSORS = 16

_SENT = 16  # the hexadecimal digits of a digest that the agent gets


class Inventories:
    """Sends the agent digests: at commits 1, 2, 4, 8 and so on, and when a tensor first appears or first changes.

    A piece that can have no replica is digested only on request.
    """

    def __init__(self, state: State, call: int, world_size: int, send: Callable[[m.Message], None]) -> None:
        self.serial = 0  # of the latest inventory that lists the pieces
        self._state, self._call, self._alone, self._send = state, call, world_size == 1, send
        self._world_size, self._unshared = world_size, frozenset[str]()
        self._commits, self._next_round = 0, 1
        self._large: LargeState | None = None
        self._moves = 0
        self._places: dict[str, tuple[int, int]] = {}
        self._offsets: list[int] = []  # of write counts from version counters, which begin anew in a new tensor
        self._counts: list[int] = []
        self._counted: list[str] = []
        self._digests: dict[str, str] = {}  # the latest of each piece
        self._fresh: dict[str, str] = {}  # those of the last commit
        self._changed: set[str] = set()
        self._young: list[str] = []  # the pieces that the last commit saw for the first time
        self._still: list[int] = []  # among the counted pieces, those that have not been written since their digest
        self._still_counts: list[int] = []
        # Weak, since a script may wrap its model anew, and each wrapper has a copy of all gradients.
        self._wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._reduced: weakref.WeakKeyDictionary[Any, list[torch.Tensor]] = weakref.WeakKeyDictionary()
        self._groups: dict[str, Any] = {}
        self._layout = m.Layout()

    def commit(self, serial: int) -> bytes:
        """Send an inventory if one is due. Returns what follows the samples in this commit's record."""
        large, before, layout = self._state.large, self._large, self._layout
        self._commits += 1
        due, self._young = self._young, []
        relisted = large is not before and (before is None or before.pieces != large.pieces)
        if large is not before or large.moves != self._moves:
            self._follow(large)
        self._counts = list(map(operator.add, large.versions, self._offsets)) if self._offsets else large.versions
        if relisted:
            known = set(before.pieces if before else ())
            self._young = [piece.key for piece in large.pieces if piece not in known]
            kept = {piece.key for piece in large.pieces if piece in known}
            self._digests = {key: digest for key, digest in self._digests.items() if key in kept}
            self._unshared = large.unshared(self._world_size)
            self._changed &= self._digests.keys()
            due = [key for key in due if key in kept] + self._young
        if is_round := self._commits == self._next_round:
            self._next_round *= 10 if self._alone else 2
            due = [piece.key for piece in large.pieces]
        elif self._alone:
            due = self._young
        if relisted or is_round or any(map(replication.uses_join, self._wrappers)) != layout.joins:
            self._layout = self._survey(large)
        if written := self._first_written():
            due = [*due, *written]
        due = [key for key in due if key not in self._unshared]
        taken = large.device_digests(due) if due else {}
        self._fresh = {key: taken.get(key) or large.digest(key) for key in (*due, *self._layout.watched)}
        if due or relisted or is_round or self._layout is not layout:
            self._describe(serial, due, whole=relisted or is_round or self._layout is not layout)
            self._note_still(set(due) - set(written), written)
        if self._alone:
            return b""
        begun = [replication.collectives_begun(group or replication.default_group()) for group in self._groups.values()]
        watched = "".join([self._fresh[key][:_SENT] for key in self._layout.watched])
        return array("q", self._counts + begun).tobytes() + watched.encode()

    def digest(self, serial: int, keys: Collection[str], is_clean: Callable[[], bool] = lambda: True) -> None:
        """Send digests of these pieces as of commit `serial`, which is the last. Raises ChangedError if it is not."""
        large, fresh, found = self._state.large, self._fresh, dict[str, str]()
        for key in filter(large.by_key.__contains__, keys):
            found[key] = fresh.get(key) or large.digest(key)
            note_moved(large.by_key[key].nbytes)
        if not is_clean() or fresh is not self._fresh:
            raise ChangedError("its state")
        fresh.update(found)  # in place: should a commit come even now, they must not pass for its own
        self._describe(serial, list(found), whole=False)

    def read_on_devices(self, keys: Iterable[str]) -> None:
        """Spare `digest` and `known` the copies of these pieces to the host. For the training thread, in a commit."""
        large, fresh = self._state.large, self._fresh
        fresh.update(large.device_digests(key for key in keys if key in large.by_key and key not in fresh))

    def known(self, key: str) -> str | None:
        """The piece's checksum, if that follows from what has been read since the last commit began."""
        return self._state.large.checksum_for(key, self._fresh[key]) if key in self._fresh else None

    def changed(self) -> str | None:
        """The key of a watched piece that is no longer what the last commit saw."""
        large, fresh = self._state.large, self._fresh
        return next((key for key in self._layout.watched if key in fresh and large.digest(key) != fresh[key]), None)

    def joins(self) -> bool:
        """Whether DDP's `Join` is in use. Too slow for every commit."""
        return any(map(replication.uses_join, self._find_wrappers()))

    def _find_wrappers(self) -> list[Any]:
        known = (getattr(slot, "_ddp", None) for slot in self._state.slots)
        return replication.wrappers_of(self._state.large.tensors().values(), known)

    def _follow(self, large: LargeState) -> None:
        """Go on counting writes across a change of tensors or of their memory, which is itself a write."""
        counts, places = dict(zip(self._counted, self._counts, strict=True)), large.places()
        offsets = dict(zip(self._counted, self._offsets, strict=False))
        still = {self._counted[n]: count for n, count in zip(self._still, self._still_counts, strict=True)}
        self._offsets = [
            offsets.get(key, 0) if self._places.get(key, place) == place else counts[key] + 1 - version
            for (key, place), version in zip(places.items(), large.versions, strict=True)
        ]
        self._offsets = self._offsets if any(self._offsets) else []
        large.digests.update(self._large.digests if self._large else {})
        self._large, self._moves, self._places, self._counted = large, large.moves, places, list(places)
        self._still = [n for n, key in enumerate(self._counted) if key in still]
        self._still_counts = [still[self._counted[n]] for n in self._still]

    def _first_written(self) -> list[str]:
        if not self._still or (counts := [self._counts[n] for n in self._still]) == self._still_counts:
            return []
        moved = zip(self._still, counts, self._still_counts, strict=True)
        return [self._counted[n] for n, now, then in moved if now != then]

    def _note_still(self, digested: set[str], written: Sequence[str]) -> None:
        """A piece that is rewritten with the same values waits for the next round, or each commit would digest it."""
        still = ({self._counted[n] for n in self._still} | digested) - self._changed - set(written)
        self._still = [n for n, key in enumerate(self._counted) if key in still and not self._alone]
        self._still_counts = [self._counts[n] for n in self._still]

    def _describe(self, serial: int, keys: Sequence[str], whole: bool) -> None:
        state, digests = self._state, {key: self._fresh[key] for key in keys}
        self._changed.update(key for key, digest in digests.items() if self._digests.get(key, digest) != digest)
        self._digests.update(digests)
        state.large.digests.update(digests)
        writes = {key: count for key, count in zip(self._counted, self._counts, strict=True) if key in digests}
        changed = tuple(key for key in digests if key in self._changed)
        digests = {key: digest[:_SENT] for key, digest in digests.items()}
        if whole:
            self.serial, tie = serial, max((slot.tie() for slot in state.slots), default=m.FREE)
            own, pieces = state.own_digests(), state.large.pieces
            self._send(m.Inventory(self._call, serial, pieces, digests, tie, own, writes, changed, self._layout))
        else:
            self._send(m.Inventory(self._call, serial, (), digests, writes=writes, changed=changed, partial=True))

    def _survey(self, large: LargeState) -> m.Layout:
        if self._alone:
            return self._layout
        slots, tensors = self._state.slots, large.tensors()
        self._wrappers = weakref.WeakSet(wrappers := self._find_wrappers())
        # The default group is looked up at each commit, since a reference would keep a destroyed one alive.
        world = replication.default_group()
        self._groups = {replication.group_name(world): None} if world is not None else {}
        names = {id(tensor): replication.mesh_name(tensor) for tensor in tensors.values()}
        broadcast: set[int] = set()
        for ddp in wrappers:
            self._groups.setdefault(name := replication.group_name(ddp.process_group), ddp.process_group)
            if ddp not in self._reduced:
                self._reduced[ddp] = replication.reduced_parameters(ddp)
            names.update((id(parameter), name) for parameter in self._reduced[ddp])
            broadcast.update(map(id, replication.broadcast_buffers(ddp)))
        for slot in slots:
            for parameter, tensor in replication.derived_state(slot.target) if isinstance(slot, OptimizerSlot) else ():
                names[id(tensor)] = names.get(id(parameter), "")
        replicated = {key: names[id(tensor)] for key, tensor in tensors.items() if names[id(tensor)]}
        # Weights that are seen to change, as an average's do, have their proof, and would cost every commit time.
        proven = replicated.keys() | {key for key in self._changed if isinstance(tensors[key], torch.nn.Parameter)}
        return m.Layout(
            replicated,
            tuple(key for key, tensor in tensors.items() if id(tensor) in broadcast),
            _within_budget([piece for piece in large.untrained() if piece.key not in proven]),
            tuple(self._groups),
            any(map(replication.uses_join, self._wrappers)),
        )


def _within_budget(pieces: Sequence[m.Piece]) -> tuple[str, ...]:
    chosen: list[str] = []
    room = WATCHED_BYTES
    for piece in pieces:
        if piece.sampled < piece.nbytes <= room and len(chosen) < WATCHED_TENSORS:
            chosen.append(piece.key)
            room -= piece.nbytes
    return tuple(chosen)
