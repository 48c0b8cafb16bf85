"""The simulated ranks of `leader_scale.py`: a model with Adam, and workers that answer for it without any tensor."""

import functools
import json
import math
import os
import time
from array import array
from pathlib import Path

from safelaunch import messages as m
from safelaunch.checkpoint import checksum
from safelaunch.dcp_format import header
from safelaunch.journal import SLOTS, Progress, Record
from safelaunch.launcher.memory.held_files import HeldFiles
from safelaunch.launcher.protocol import orders
from safelaunch.launcher.protocol.peer_copies import SharesLabel
from safelaunch.memfiles import MemoryFile
from safelaunch.tensorfile import contiguous_strides

PER_NODE = 8
PARAMETERS = 300  # with Adam's two moments that makes 900 tensors, and each parameter has a step count too
SHAPES = [(8192 * rows, *columns) for rows in (1, 2, 3) for columns in ((), (16,), (64,), (128,))]
ROUNDS = (1, 2)  # the commits at which the ranks send their inventories
FIRST_STEP = 6
# Roughly what a plain loop has: the three host generators, and the keys and the outline of the model and the optimizer.
OWN_BYTES, SHARED_BYTES = 11_000, 50_000
ROOM = 1 << 40


class Model:
    def __init__(self, shards, world_size, parameters=PARAMETERS):
        """With 1 shard it is DDP, with one for each rank FSDP, and in between HSDP."""
        self.shards, self.world_size, self.parameters = shards, world_size, parameters
        self.shared = bytes(SHARED_BYTES)

    def box(self, shape, shard):
        if not shape:
            return (), ()
        rows = shape[0] // self.shards
        return (shard * rows, *[0] * len(shape[1:])), (rows, *shape[1:])

    @functools.cache  # noqa: B019
    def pieces(self, shard):
        def piece(key, shape, family=""):
            offsets, sizes = self.box(shape, shard)
            nbytes = 4 * math.prod(sizes)
            return m.Piece(key, "float32", shape, offsets, sizes, nbytes, min(16, nbytes), True, (), not family, family)

        shapes = [SHAPES[number % len(SHAPES)] for number in range(self.parameters)]
        found = [piece(f"model.layers.{n // 12}.block.part{n % 12}.weight", shape) for n, shape in enumerate(shapes)]
        for number, shape in enumerate(shapes):
            family = f"optimizer.state.{number}"
            found += (
                piece(f"{family}.{n}", s, family) for n, s in (("step", ()), ("exp_avg", shape), ("exp_avg_sq", shape))
            )
        return tuple(found)

    def mark(self, shard, step):
        """The digest of each tensor of this shard, and the bytes of its sample."""
        return f"{shard + 1:08x}{step:08x}"

    def inventory(self, shard, step, keys=None):
        """A whole one, or a partial one with the digests of `keys`."""
        pieces = self.pieces(shard)
        chosen = pieces if keys is None else [piece for piece in pieces if piece.key in keys]
        digests = {piece.key: self.mark(shard if piece.shape else -1, step) for piece in chosen}
        writes = {piece.key: step for piece in chosen if piece.counted}
        changed = tuple(digests) if step > 1 else ()
        if keys is not None:
            return m.Inventory(0, step, (), digests, writes=writes, changed=changed, partial=True)
        replicated = {piece.key: "mesh" for piece in pieces}
        own = {"<torch>": "0" * 16, "<python>": "1" * 16, "<numpy>": "2" * 16}
        return m.Inventory(
            0, step, pieces, digests, m.FREE, own, writes, changed, m.Layout(replicated, groups=("all",))
        )

    @functools.cache  # noqa: B019
    def samples(self, shard, step):
        pieces, marks = self.pieces(shard), [self.mark(number, step).encode() for number in (-1, shard)]
        counts = array("q", [step] * (self.parameters + 1)).tobytes()
        return b"".join([marks[bool(piece.shape)][: piece.sampled] for piece in pieces]) + counts

    def record(self, rank, step, samples):
        own = f"{rank:>10}{step:>10}".encode() * (OWN_BYTES // 20)
        return Record(0, step, step, ROUNDS[-1], 1.0, b"", own, self.shared, b"[]", b"", samples)


@functools.cache
def _place(dtype, sizes, nbytes):
    strides = contiguous_strides(sizes)
    return strides, len(header(dtype, sizes, strides, nbytes))


def lay_out(pieces, start=0):
    """Where a data file has these pieces, and where they end."""
    stored = []
    for piece in pieces:
        strides, length = _place(piece.dtype, piece.sizes, piece.nbytes)
        stored.append(m.Stored(piece.key, strides, start, start + length))
        start += length + piece.nbytes
    return tuple(stored), start


def make_file(folder, name, size):
    """It is all holes, so it has the right size and takes no room."""
    descriptor = os.open(Path(folder, name), os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    os.ftruncate(descriptor, size)
    os.close(descriptor)


def progress_at(step):
    return Progress(0, step, step, step)


def witness(rank, step):
    generators = dict.fromkeys(("torch", "python", "numpy"), f"{rank:016x}")
    return m.Witnessed(0, step, step, m.Sight((json.dumps(["int64", 8, 2048]),), (f"{rank:016x}",), generators))


def pulse(step):
    beat = int(time.monotonic() / m.PULSE_SECONDS)
    return m.Pulse(beat, step, beat, moves=beat)


class SimulatedWorkers:
    """A `WorkerHost` with its one `WorkerSet` and `ShareStore`.

    The workers go to any step that they are to copy, and one on at a failure.
    """

    warm = busy = True

    def __init__(self, clock, model, node, on_start):
        self._clock, self._model, self._node, self._on_start = clock, model, node, on_start
        self._records, self.copies = {}, self
        self.held = HeldFiles(lambda: 1 << 50)

    def open(self, start, on_message):
        self._on_start(start)
        self._steps = dict.fromkeys(start.ranks()[self._node], FIRST_STEP)
        self._say = lambda rank, message: self._clock.post(lambda: on_message(rank, message))
        return self

    def spawn(self):
        for message in (orders.Connected(), m.Protected(0, 0, 1)):
            for rank in self._steps:
                self._say(rank, message)
        for step in ROUNDS:
            for rank in self._steps:
                self._say(rank, self._model.inventory(rank % self._model.shards, step))
        self._beat()

    def _beat(self):
        for rank, step in self._steps.items():
            self._say(rank, pulse(step))
        self._clock.later(m.PULSE_SECONDS - self._clock.now() % m.PULSE_SECONDS, self._beat)

    def _record(self, rank, step):
        return self._model.record(rank, step, self._model.samples(rank % self._model.shards, step)).pack()

    def _pieces(self, rank, keys):
        by_key = {piece.key: piece for piece in self._model.pieces(rank % self._model.shards)}
        return [by_key[key] for key in keys]

    def _write(self, order, pieces):
        """The leader's node checks a held file as it writes it, so this one is empty where it would be holes."""
        stored, size = lay_out(pieces)
        if not order.held:
            make_file(order.directory, order.file, size)
            return m.Written(order.file, size, "0" * 32, stored)
        folder = Path(order.directory).name
        self.held.take(folder, order.file, MemoryFile.create(folder, order.file))
        return m.Written(order.file, 0, checksum([]), stored)

    def send(self, rank, message):
        model, shard = self._model, rank % self._model.shards
        match message:
            case m.Assign():
                step = self._steps[rank] = message.step
                self._records[rank] = self._record(rank, step)
                self._say(rank, model.inventory(shard, step, set(message.digest)))
                self._say(rank, m.Copied(message.number, lay_out(self._pieces(rank, message.keys))[0], 1, 0.01))
                self._say(rank, witness(rank, step))
            case m.Notice():
                step = self._steps[rank] = self._steps[rank] + message.failure
                self._say(rank, witness(rank, step))
                self._say(rank, m.Status(message.census, 0, step, step, None, False, "all_gather"))
            case m.Digest():
                self._say(rank, model.inventory(shard, message.serial, set(message.keys)))
                self._say(rank, m.Written(message.file, 0, "", ()))
            case m.Write():
                self._say(rank, self._write(message, self._pieces(rank, message.keys)))
            case m.Release():
                self._say(rank, m.Idle())

    def progress(self, rank):
        return progress_at(self._steps[rank])

    def read(self, rank, with_records):
        steps = range(self._steps[rank] - SLOTS + 1, self._steps[rank] + 1) if with_records else ()
        return orders.Page(rank, self.progress(rank), (1.0,) * SLOTS, tuple(self._record(rank, step) for step in steps))

    def copied_record(self, rank, reply):
        return self._records[rank]

    def offer(self, label):
        return 1

    def fetch(self, order, then):
        then(SharesLabel(order.number, order.side, None, ()))

    def room(self):
        return ROOM

    def await_ready(self):
        return True

    def _ignore(self, *_):
        pass

    use_seed = signal = note_failures = withdraw = close = _ignore
