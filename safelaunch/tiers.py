"""A checkpoint's files, read from the nearest tier that has the right bytes, and checked as they are read."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn, Protocol, TypeVar

from .block_sums import BLOCK_BYTES, SumTable, body_bytes
from .checkpoint import MANIFEST, MISSING, Manifest, parse_manifest
from .errors import DamagedError, UsageError
from .folder_storage import FILE_SYSTEM
from .reading import ABSENT
from .storage import OpenFile, Storage

T = TypeVar("T")

CACHED_BYTES = 1 << 20  # a read of this many is still in the processor's cache when it is checked
_KEPT_BLOCKS = 256


class Tier(Protocol):
    """One kind of place that may have a checkpoint's files. Each copy that it gives comes with its place, in words."""

    def manifests(self) -> Iterator[tuple[str, bytes]]: ...

    def stride(self, name: str) -> int:
        """How many bytes of a file to read at a time, in whole blocks. 0 if it is known not to have the file."""

    def fills(self, name: str, position: int, memory: memoryview) -> Iterator[str]:
        """Fill `memory` from one copy of the file after the other. One that is gone or too short is passed over."""

    def close(self) -> None:
        """Let go of descriptors and connections. The next read gets new ones."""


def fill_from(read_into: Callable[[memoryview, int], int], position: int, memory: memoryview) -> bool:
    """False if the file ends first."""
    while memory and (length := read_into(memory, position)):
        memory, position = memory[length:], position + length
    return not memory


class StorageTier:
    """Raises StorageError, which says nothing about the data."""

    _PLACE = "the storage"

    def __init__(self, folder: Path, storage: Storage = FILE_SYSTEM) -> None:
        self._folder, self._storage = folder, storage
        self._files: dict[str, OpenFile] = {}

    def manifests(self) -> Iterator[tuple[str, bytes]]:
        with contextlib.suppress(*ABSENT):
            yield self._PLACE, self._storage.get(self._folder / MANIFEST)

    def stride(self, name: str) -> int:
        return CACHED_BYTES

    def fills(self, name: str, position: int, memory: memoryview) -> Iterator[str]:
        if name not in self._files:
            self._files[name] = self._storage.file(self._folder / name)
        with contextlib.suppress(*ABSENT):
            if fill_from(self._files[name].read_into, position, memory):
                yield self._PLACE

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


class CheckpointFiles:
    """For one thread at a time. A file that was written without block checksums is read unchecked."""

    def __init__(self, folder: Path, tiers: Sequence[Tier] = ()) -> None:
        """The nearest tier comes first. With none, the files are those in `folder`."""
        self.folder, self.bytes_read = folder, 0
        self._tiers = tiers or [StorageTier(folder)]
        self._tables: dict[str, SumTable] = {}
        self._kept: dict[tuple[str, int], memoryview] = {}  # blocks that were needed in part; the last used is last
        self._closed = False
        self.manifest = self._read_manifest()

    def close(self) -> None:
        """A later read leaves nothing open, since a descriptor would keep a held file's memory from being freed."""
        self._closed = True
        self._kept.clear()
        for tier in self._tiers:
            tier.close()

    def give_up(self, flaw: str) -> NoReturn:
        """No tier has the right bytes."""
        self.close()
        raise DamagedError(flaw)

    def note_fallback(self, name: str, wrong: str, right: str) -> None:
        """The place `wrong` has given wrong bytes of a file, and then `right`, which may be the same, right ones."""

    def get(self, path: Path, start: int = 0, length: int | None = None) -> bytes:
        """As `Storage.get`, without the file's table."""
        left = max(0, self._length(path.name) - start)
        self.read_into(path.name, start, memory := memoryview(bytearray(left if length is None else min(length, left))))
        return bytes(memory)

    def blocks(self, path: Path) -> Iterator[bytes]:
        for start in range(0, self._length(path.name), BLOCK_BYTES):
            yield self.get(path, start, BLOCK_BYTES)

    def read_into(self, name: str, position: int, memory: memoryview) -> None:
        """Whole blocks go straight into `memory`. One that it needs in part is kept for the neighbouring piece."""
        if position + len(memory) > (size := self._length(name)):
            self.give_up(f"{name} ends early")
        while memory:
            skipped = position % BLOCK_BYTES
            if skipped or len(memory) < BLOCK_BYTES:
                part = self._block(name, position - skipped, size)[skipped : skipped + len(memory)]
                memory[: (length := len(part))] = part
            else:
                stride = next(filter(None, (tier.stride(name) for tier in self._tiers)), BLOCK_BYTES)
                length = min(stride, len(memory) - len(memory) % BLOCK_BYTES)
                self._read_blocks(name, position, memory[:length])
            memory, position = memory[length:], position + length
        if self._closed:
            self.close()

    def _length(self, name: str) -> int:
        if (entry := self.manifest.files.get(name)) is None:
            self.give_up(f"{MANIFEST} does not list {name}")
        return body_bytes(entry)

    def _block(self, name: str, position: int, size: int) -> memoryview:
        if (block := self._kept.pop((name, position), None)) is None:
            self._read_blocks(name, position, block := memoryview(bytearray(min(BLOCK_BYTES, size - position))))
            if len(self._kept) >= _KEPT_BLOCKS:
                del self._kept[next(iter(self._kept))]
        self._kept[name, position] = block
        return block

    def _read_blocks(self, name: str, position: int, memory: memoryview) -> None:
        place = self._first_right(name, position, memory, lambda place: place)
        if (table := self._table(name)) is not None:
            for start in table.wrong_blocks(position, memory):
                self._mend(name, position + start, memory[start : start + BLOCK_BYTES], table, place)
        self.bytes_read += len(memory)

    def _mend(self, name: str, position: int, block: memoryview, table: SumTable, wrong: str) -> None:
        """Block by block, so that copies which are damaged in different places make a whole one.

        The place `wrong` gets a second try, since the bytes may have changed on their way.
        """
        self._first_right(name, position, block, lambda _: not table.wrong_blocks(position, block), [wrong])

    def _table(self, name: str) -> SumTable | None:
        if name not in self._tables and (entry := self.manifest.files[name]).table:
            text = memoryview(bytearray(entry.size - (start := body_bytes(entry))))
            self._tables[name] = self._first_right(name, start, text, lambda _: SumTable.parse(text, entry))
        return self._tables.get(name)

    def _first_right(
        self, name: str, position: int, memory: memoryview, check: Callable[[str], T | None], failed: Sequence[str] = ()
    ) -> T:
        """Fill `memory` from one copy after the other, until `check` has a true result for the copy's place."""
        wrong = list(failed)
        for place in (place for tier in self._tiers for place in tier.fills(name, position, memory)):
            if result := check(place):
                for other in dict.fromkeys(wrong):
                    self.note_fallback(name, other, place)
                return result
            wrong.append(place)
        self.give_up(f"{name} does not match its checksum" if wrong else f"{name} {MISSING}, or ends early")

    def _read_manifest(self) -> Manifest:
        wrong, flaw = list[str](), f"{MANIFEST} {MISSING}"
        for place, text in (found for tier in self._tiers for found in tier.manifests()):
            try:
                manifest = parse_manifest(text, self.folder)
            except (DamagedError, UsageError) as error:  # a wrong byte may be in the format's version
                wrong, flaw = [*wrong, place], str(error)
            else:
                for other in wrong:
                    self.note_fallback(MANIFEST, other, place)
                return manifest
        self.give_up(flaw)
