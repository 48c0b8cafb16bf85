"""The large state of the last commit, as snapshots and data files take it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from safelaunch import messages as m
from safelaunch.folder_storage import FILE_SYSTEM
from safelaunch.held_share import hold_share
from safelaunch.locations import BucketPath, location
from safelaunch.memfiles import AgentMemory
from safelaunch.relay import RelayedStorage
from safelaunch.share_writer import Item, write_share
from safelaunch.still_files import Heritage

from ..control.snapshot_memory import Mapped
from ..gc_pause import rare_collections
from .devices import BLOCK_BYTES
from .inventory import Inventories
from .protected import State
from .side_copy import SideCopies, SideCopy
from .stillness import Stillness


class CommittedState:
    """A snapshot's `Source`. A piece that the commit has already digested, for whatever reason, is not read again."""

    def __init__(self, state: State, inventories: Inventories, rank: int, step: int, copies: SideCopies) -> None:
        self._copies = copies
        self._state, self._inventories, self._rank = state, inventories, rank
        self._stillness = Stillness(state.large.marks(), step)
        self._serial, self._step = 0, step

    def note_commit(self, serial: int, step: int) -> None:
        self._serial, self._step = serial, step
        self._copies.follow(self._state.large)

    def sizes(self, keys: Sequence[str]) -> dict[str, int] | None:
        pieces = self._state.large.by_key
        return {key: pieces[key].nbytes for key in keys} if all(map(pieces.__contains__, keys)) else None

    def strides(self, key: str) -> tuple[int, ...]:
        return self._state.large.strides(key)

    def still(self) -> frozenset[str]:
        return self._stillness.look(self._state.large.marks(), self._step)

    def guess_still(self) -> frozenset[str]:
        return self._stillness.guess(self._state.large.marks(), self._step)

    def note_moved(self, keys: Sequence[str]) -> None:
        self._stillness.note_moved(keys)

    def checksums(self, keys: Sequence[str]) -> list[str]:
        self._inventories.read_on_devices(keys)
        return [self._inventories.known(key) or self._state.large.checksum(key) for key in keys]

    def checksum_of_copy(self, key: str, copy: memoryview) -> str:
        return self._state.large.checksum(key, copy)

    def announce(self, keys: Sequence[str]) -> None:
        self._inventories.read_on_devices(keys)
        self._inventories.digest(self._serial, keys)

    def copy(self, key: str, target: memoryview) -> None:
        self._state.large.copy(key, target)

    def on_device(self) -> frozenset[str]:
        return self._copies.keys(self._state.large)

    def begin_copy(self, side: int, own: Mapped, starts: Mapping[str, int]) -> SideCopy:
        return self._copies.begin(self._state.large, side, own, starts)

    def aside(self, is_clean: Callable[[], bool]) -> CommittedState:
        return _Aside(self, is_clean)

    @rare_collections()
    def write(self, order: m.Write, memory: AgentMemory, relay: str) -> m.Written:
        """For a thread other than the training's. The caller must see that the state is still clean afterwards."""
        large, still, folder = self._state.large, self.still(), location(order.directory)
        storage = RelayedStorage(relay) if isinstance(folder, BucketPath) else FILE_SYSTEM
        scratch = memoryview(bytearray(BLOCK_BYTES))
        blocks, path = functools.partial(large.checked_blocks, scratch=scratch), folder / order.file

        def items(keys: Iterable[str]) -> list[Item]:
            return [Item(large.by_key[key], large.strides(key), key in still) for key in keys]

        def digest(piece: m.Piece) -> str:
            return self._inventories.known(piece.key) or large.checked_checksum(piece, scratch)

        if not order.held:
            heritage = Heritage(folder, order.basis, storage)
            return write_share(path, self._rank, items(order.keys), blocks, digest, heritage)
        others = items(large.by_key if order.recipes else ())
        return hold_share(path, items(order.keys), others, blocks, digest, order.recipes, memory, storage)


class _Aside(CommittedState):
    """Reads as a rescue does: without the training stream, and raising ChangedError for a piece that has changed."""

    def __init__(self, state: CommittedState, is_clean: Callable[[], bool]) -> None:
        vars(self).update(vars(state))
        self._is_clean, self._scratch = is_clean, memoryview(bytearray(BLOCK_BYTES))

    def checksums(self, keys: Sequence[str]) -> list[str]:
        large, known = self._state.large, self._inventories.known
        return [known(key) or large.checked_checksum(large.by_key[key], self._scratch) for key in keys]

    def announce(self, keys: Sequence[str]) -> None:
        self._inventories.digest(self._serial, keys, self._is_clean)

    def copy(self, key: str, target: memoryview) -> None:
        large, position = self._state.large, 0
        with contextlib.closing(large.checked_blocks(large.by_key[key], self._scratch, to_write=False)) as blocks:
            for block in blocks:
                target[position : position + len(block)] = block
                position += len(block)
