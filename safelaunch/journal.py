"""A rank's last few commits of small state, in memory that the agent owns, so that they outlive a SIGKILL."""

from __future__ import annotations

import io
import json
import mmap
import os
import pickle
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

# Ranks can be a step apart, and a kill can tear the slot that is being written.
SLOTS = 4
JOURNAL_FILES = SLOTS + 2  # with the progress before them, and the appendices after

_RECORD = struct.Struct("<4qd6q")
_SEAL = struct.Struct("<2Q")
_EXTENT = struct.Struct("<2Q")  # where a record's appendix begins, and its length
_PROGRESS = struct.Struct("<5q")


class Record(NamedTuple):
    """One commit. Checkpoints store it as packed here, so the layout is part of their format."""

    call: int
    serial: int  # counts commits. It is the step, unless a framework also commits after validation and the like
    step: int
    inventory: int  # the serial of the `Inventory` that describes `samples`
    seconds: float  # since the commit before
    caveats: bytes  # lines of text: why a resume from here would not be exact
    own: bytes  # pickle: the state that only this rank can supply, its generators above all
    shared: bytes  # pickle: the state that another rank could supply. Any bytes after the pickle are its appendix
    table: bytes  # JSON: key, dtype, shape and size in bytes of each tensor in `buffers`
    buffers: bytes  # the modules' small buffers, end to end
    # Never saved: a few bytes of each large tensor; then, with several ranks, the count of writes to each counted
    # piece and of collectives in each process group, as 64-bit integers, and the digests of the watched pieces.
    samples: bytes

    def pack(self) -> bytes:
        parts = self[5:]
        return b"".join((_RECORD.pack(*self[:5], *map(len, parts)), *parts))

    def with_appendix(self, appendix: bytes | bytearray) -> Record:
        return self._replace(shared=self.shared + appendix) if appendix else self

    def appendix(self) -> bytes:
        pickle.load(file := io.BytesIO(self.shared))
        return file.read()

    def small_tensors(self) -> Iterator[tuple[str, str, tuple[int, ...], bytes]]:
        """Key, dtype, shape and bytes of each small buffer."""
        position = 0
        for key, dtype, shape, nbytes in json.loads(self.table):
            yield key, dtype, tuple(shape), self.buffers[position : position + nbytes]
            position += nbytes

    @classmethod
    def unpack(cls, data: bytes) -> Record:
        fields = _RECORD.unpack_from(data)
        parts, position = [], _RECORD.size
        for length in fields[5:]:
            parts.append(data[position : position + length])
            position += length
        return cls(*fields[:5], *parts)


@dataclass(frozen=True)
class Progress:
    """What a rank did after its last commit."""

    call: int = 0
    serial: int = 0
    step: int = 0
    began: int = 0  # the serial of the commit that it last entered the gate for
    broken_off: int = 0  # one bit per protected loader that the script has left with `break` since then


class Journal:
    """The worker writes through memory maps, which cost no system call in a step. The agent only reads."""

    def __init__(self, descriptors: Sequence[int]) -> None:
        self.descriptors = list(descriptors)
        self._progress, *self._slots, self._appendices = descriptors
        self._maps: dict[int, mmap.mmap] = {}
        self._appended = 0
        self._appendix = bytearray()
        self._start = self._end = 0  # of that one, in the file

    @classmethod
    def create(cls) -> Journal:
        return cls([os.memfd_create("safelaunch-journal") for _ in range(JOURNAL_FILES)])

    def follow(self, appendix: bytearray) -> None:
        """Records get this appendix from now on. It may only grow, since `append` copies just what it has gained."""
        self._appendix, self._start = appendix, self._end

    def completed(self, data: bytes) -> bytes:
        """The packed record that has just been appended, with its appendix."""
        return Record.unpack(data).with_appendix(self._appendix).pack() if self._appendix else data

    def append(self, data: bytes) -> None:
        """`data` is a packed record."""
        while (written := self._end - self._start) < len(self._appendix):
            self._end += os.pwrite(self._appendices, self._appendix[written:], self._end)
        data += _EXTENT.pack(self._start, self._end - self._start)
        seal = _SEAL.pack(len(data), xxhash.xxh3_64_intdigest(data))
        self._store(self._slots[self._appended % SLOTS], seal + data)
        self._appended += 1

    def mark(self, call: int, serial: int, step: int, began: int, broken_off: int = 0) -> None:
        self._store(self._progress, _PROGRESS.pack(call, serial, step, began, broken_off))

    def _store(self, descriptor: int, data: bytes) -> None:
        memory = self._maps.get(descriptor)
        if memory is not None and len(data) <= len(memory):
            memory[: len(data)] = data
        else:
            os.pwrite(descriptor, data + bytes(len(data) // 4), 0)
            self._maps[descriptor] = mmap.mmap(descriptor, 0)

    def progress(self) -> Progress | None:
        """None if the rank never protected anything."""
        data = os.pread(self._progress, _PROGRESS.size, 0)
        return Progress(*_PROGRESS.unpack(data)) if data else None

    def room(self) -> int:
        """A size that no record has exceeded so far."""
        return max(os.fstat(slot).st_size for slot in self._slots) + os.fstat(self._appendices).st_size * 5 // 4

    def records(self) -> list[Record]:
        """The whole records, oldest first."""
        found = []
        for slot in self._slots:
            if seal := os.pread(slot, _SEAL.size, 0):
                length, checksum = _SEAL.unpack(seal)
                data = os.pread(slot, min(length, os.fstat(slot).st_size), _SEAL.size)
                if xxhash.xxh3_64_intdigest(data) == checksum:
                    start, nbytes = _EXTENT.unpack(data[-_EXTENT.size :])
                    found.append(Record.unpack(data).with_appendix(os.pread(self._appendices, nbytes, start)))
        return sorted(found, key=lambda record: (record.call, record.serial))

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())
