"""What a simulated rank holds: its tensors, its small state and its journal, and how it describes and writes them."""

import math
import pickle
from array import array
from collections import deque

import xxhash

from safelaunch import messages as m
from safelaunch.block_sums import FileSums
from safelaunch.dcp_format import header
from safelaunch.journal import SLOTS, Progress, Record

from . import model


class TrainingState:
    """Follows `handlers/state/inventory.py`: digests at commits 1, 2, 4 and so on, and at a tensor's first change."""

    def __init__(self, layout, rank, world_size, send):
        self.pieces, replicated = model.pieces(layout, rank, world_size)
        self.tensors = {piece.key: model.expected(piece, 0, rank) for piece in self.pieces}
        self.step, self.random, self.commits = 0, rank, 0
        self.records, self.progress = deque(maxlen=SLOTS), None
        self._rank, self._alone, self._send = rank, world_size == 1, send
        self._layout = m.Layout() if self._alone else m.Layout(replicated, groups=("0",))
        self._writes = {piece.key: 0 for piece in self.pieces if piece.counted}
        self._digests, self._changed, self._listed = {}, set(), 0

    @property
    def is_finite(self):
        return all(map(model.is_finite, self.tensors.values()))

    def restore(self, step, tensors, random):
        self.step, self.tensors = step, dict(tensors)
        self.random = self.random if random is None else random

    def mark(self, began):
        self.progress = Progress(0, self.step, self.step, began)

    def update(self, piece):
        before = self.tensors[piece.key]
        self.tensors[piece.key] = model.advance(piece.key, before, self.step + 1, self._rank)
        if piece.counted and self.tensors[piece.key] is not before:
            self._writes[piece.key] += 1

    def poison(self, key, index):
        values = self.tensors[key] = list(self.tensors[key])
        values[index % len(values)] = math.nan

    def commit(self, seconds):
        """Returns the packed record."""
        self.step, self.commits = self.step + 1, self.commits + 1
        if self.commits.bit_count() == 1:
            self._describe(list(self.tensors), whole=True)
        elif first_written := [key for key, count in self._writes.items() if count and key not in self._changed]:
            self._describe(first_written, whole=False)
        samples = b"".join(model.to_bytes(self.tensors[piece.key])[: piece.sampled] for piece in self.pieces)
        if not self._alone:
            samples += array("q", [*self._writes.values(), self.commits]).tobytes()
        own, shared = pickle.dumps({"random": self.random}), pickle.dumps({"scheduler": ("value", self.step)})
        self.records.append(
            Record(0, self.step, self.step, self._listed, seconds, b"", own, shared, b"[]", b"", samples)
        )
        self.mark(self.step)
        return self.records[-1].pack()

    def digest(self, keys):
        self._describe(keys, whole=False)

    def _describe(self, keys, whole):
        digests = {key: xxhash.xxh3_64_hexdigest(model.to_bytes(self.tensors[key])) for key in keys}
        self._changed.update(key for key in keys if self._digests.get(key, digests[key]) != digests[key])
        self._digests.update(digests)
        self._listed = self.step if whole else self._listed
        said = {
            "writes": {key: count for key, count in self._writes.items() if key in digests},
            "changed": tuple(key for key in keys if key in self._changed),
        }
        if whole:
            self._send(m.Inventory(0, self.step, self.pieces, digests, layout=self._layout, **said))
        else:
            self._send(m.Inventory(0, self.step, (), digests, partial=True, **said))


def not_finite(tensors):
    """Why these, which are as `model.to_memory` makes them, cannot be written, or None."""
    wrong = (key for key, memory in tensors.items() if not model.is_finite(model.from_memory(memory)))
    return next((f"{key} is not finite" for key in wrong), None)


def data_file(name, tensors, with_table):
    """The bytes of a checkpoint's data file, and what its writer says of it."""
    data, stored, sums = b"", [], FileSums()
    for key, memory in tensors.items():
        head = header("float32", (len(memory) // 4 // model.WIDTH, model.WIDTH), model.STRIDES, len(memory))
        stored.append(m.Stored(key, model.STRIDES, len(data), len(data) + len(head)))
        data += head + memory
    if with_table:
        sums.add(data)
        data += sums.finish()
    return data, m.Written(name, len(data), xxhash.xxh3_128_hexdigest(data), tuple(stored), table=sums.entry.table)
