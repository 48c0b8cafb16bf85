"""The other nodes of `leader_scale.py`, all in one process.

They answer with the summaries that a real node makes, from texts that the real code has made for one rank. A thousand
real nodes would need minutes of one core for what each does in a moment, and the leader's deadlines would pass.
"""

import dataclasses
import functools
import json
import selectors
import socket
import zlib
from pathlib import Path

import leader_ranks as ranks
import xxhash

from safelaunch import codec
from safelaunch import messages as m
from safelaunch.checkpoint import record_key
from safelaunch.journal import SLOTS
from safelaunch.launcher.node.inventories import NodeInventories
from safelaunch.launcher.protocol import copying, held, orders, peer_copies
from safelaunch.launcher.protocol import summaries as s
from safelaunch.launcher.protocol.membership import Call, Reply
from safelaunch.launcher.saving.listing import Grouping

_HEADER_BYTES = 300


class Texts:
    """What `Grouping` makes of shard 0, with another shard's boxes and values put in."""

    def __init__(self, model):
        self.model, self.grouping = model, Grouping(model.inventory(0, 1))
        self._table = zlib.decompress(self.grouping.table)
        self.by_key = {piece.key: piece for piece in self.grouping.pieces}

    def listed(self, rank, step):
        model, groups = self.model, self.grouping.groups
        old = json.loads(self.grouping.boxes)
        new = [[*model.box(g[0].shape, rank % model.shards), *box[2:]] for g, box in zip(groups, old, strict=True)]
        boxes = json.dumps(new, separators=(",", ":"))
        name = xxhash.xxh3_128_hexdigest(self._table + boxes.encode())
        return s.Listed(rank, 0, step, name, 0, boxes, m.FREE, False, self._inventory(step, None).own)

    @functools.cache  # noqa: B019
    def _inventory(self, step, keys):
        return self.model.inventory(0, step, keys and set(keys))

    @functools.cache  # noqa: B019
    def _digests(self, step, keys):
        node = NodeInventories(self.model.world_size)
        whole = node.add(0, self._inventory(step, None))
        return node.describe([node.add(0, self._inventory(step, keys)) if keys else whole]).digested[0].groups

    @functools.lru_cache(64)  # noqa: B019
    def digests(self, shard, step, keys):
        old, new = self.model.mark(0, step), self.model.mark(shard, step)
        return tuple((number, text.replace(old, new)) for number, text in self._digests(step, keys).items())

    @functools.lru_cache(1024)  # noqa: B019
    def stamp(self, shard, step, left_out):
        return self.grouping.stamp(self.model.record(0, step, self.model.samples(shard, step)), left_out)

    @functools.cache  # noqa: B019
    def spots(self, groups):
        stored, size = ranks.lay_out(self.grouping.select(groups, ()))
        return self.grouping.spots(groups, stored)[0], size


@functools.lru_cache(4)
def _pulses(pulse, step):
    """The line of a node's `Pulses`, with -1 in place of its ranks."""
    together = orders.Alike((-1,), dataclasses.replace(pulse, steps=step), ranks.progress_at(step))
    return codec.dumps(orders.Pulses(0, (together,))).encode() + b"\n"


def alike(numbers, what):
    found = {}
    for rank in numbers:
        found.setdefault(what(rank), []).append(rank)
    return [(tuple(some), said) for said, some in found.items()]


class SimulatedNode:
    def __init__(self, number, texts, send):
        self.started, self.step = False, ranks.FIRST_STEP
        self._ranks = tuple(range(number * ranks.PER_NODE, (number + 1) * ranks.PER_NODE))
        self._texts, self._model, self.send = texts, texts.model, send
        self._left_out = self._digests = ()
        self._held = {}  # by checkpoint, the names of its files

    def _sum_up(self, described=None, said=None, copied=(), written=None, witnessed=False):
        together = (s.Said(self._ranks, said, ranks.progress_at(self.step)),) if said else ()
        witnesses = {rank: ranks.witness(rank, self.step) for rank in self._ranks if witnessed}
        self.send(s.Summary(0, described, together, (), copied, written or s.DataFiles(), witnesses))

    def heard(self, rank, message):
        self.send(orders.Heard(0, rank, message, ranks.progress_at(self.step)))

    def pulse(self, pulse):
        return _pulses(pulse, self.step).replace(b"[-1]", str(list(self._ranks)).encode())

    def _digested(self, some, step, keys, inventory):
        shards = 1 if self._left_out else self._model.shards  # what is left is the same on all
        said = alike(some, lambda rank: self._texts.digests(rank % shards, step, keys))
        return tuple(s.Digested(same, 0, step, inventory, dict(groups)) for same, groups in said)

    def _records(self, steps):
        def stamps(rank):
            shard = 0 if self._left_out else rank % self._model.shards
            return tuple(self._texts.stamp(shard, step, self._left_out) for step in steps)

        small, parts = [], {}
        for rank in self._ranks if not self._left_out else ():
            for place, step in enumerate(steps):
                numbers = tuple(parts.setdefault(p, len(parts)) for p in self._model.record(rank, step, b"")[5:10])
                small.append(s.SmallState(rank, place, 1.0, numbers))
        return s.Records(tuple(s.Stamped(*pair) for pair in alike(self._ranks, stamps)), tuple(small), tuple(parts))

    def obey(self, order):
        match order:
            case orders.Start() if order.attempt:  # the measurement ends before its ranks have resumed
                self.started = False
            case orders.Start():
                self.started = True
                for rank in self._ranks:
                    self.heard(rank, orders.Connected())
                    self.heard(rank, m.Protected(0, 0, 1))
                for step in ranks.ROUNDS:
                    listed = tuple(self._texts.listed(rank, step) for rank in self._ranks)
                    digested = self._digested(self._ranks, step, None, step)
                    self._sum_up(s.Described((self._texts.grouping.table,), listed, digested))
            case orders.Unshared():
                self._left_out = order.allotments[0].groups
            case orders.SetShares():
                self._digests = order.digests
            case orders.CopyShares():
                self.step = order.step
                asked = (self._digested(some.ranks, self.step, some.keys, ranks.ROUNDS[-1]) for some in self._digests)
                copied = s.CopiedShares(order.number, False, 0.01, self._records([self.step]))
                self._sum_up(s.Described((), (), sum(asked, ())), copied=(copied,))
                self._sum_up(witnessed=True)
            case orders.Tell(message=m.Notice() as notice):
                self.step += notice.failure
                self._sum_up(witnessed=True)
                self._sum_up(said=m.Status(notice.census, 0, self.step, self.step, None, False, "all_gather"))
            case orders.TellSome(message=m.Digest() as digest):
                digested = self._digested(order.ranks, self.step, digest.keys, ranks.ROUNDS[-1])
                said = s.Said(order.ranks, m.Written(digest.file, 0, "", ()), ranks.progress_at(self.step))
                self.send(s.Summary(0, s.Described((), (), digested), (said,), (), (), s.DataFiles(), {}))
            case orders.WriteShares():
                files = tuple(self._write(order, *pair) for pair in zip(order.allotments, order.files, strict=True))
                self._sum_up(written=s.DataFiles(files, (self._texts.spots(order.allotments[0].groups)[0],)))
            case orders.Tell(message=m.Release()):
                self._sum_up(said=m.Idle())
            case Call(request=orders.Read() as read):
                pages = tuple(orders.Page(r, ranks.progress_at(self.step), (1.0,) * SLOTS, ()) for r in self._ranks)
                records = self._records(range(self.step - SLOTS + 1, self.step + 1)) if read.records else None
                self.send(Reply(order.number, orders.Reading(pages, ranks.ROOM, records)))
            case Call(request=orders.WriteSmall() as write):
                self.send(Reply(order.number, orders.SmallWritten(self._write_small(write))))
            case Call(request=peer_copies.OfferShares()):
                self.send(Reply(order.number, peer_copies.SharesOffered(1)))
            case Call(request=peer_copies.FetchShares()):
                self.send(Reply(order.number, peer_copies.SharesFetched()))
            case Call(request=held.ListHeld()):
                self.send(Reply(order.number, held.HeldListing(self._held, {})))
            case Call(request=copying.FetchHeld() as fetch):
                for file in fetch.files:
                    self._hold(file.folder, file.name)
                self.send(Reply(order.number, copying.HeldFetched()))
            case Call(request=held.StoreFiles() as store):
                for name, entry in store.files.items():
                    ranks.make_file(store.folder, name, entry.size)
                self.send(Reply(order.number, held.FilesStored({})))

    def _hold(self, folder, name):
        self._held[Path(folder).name] = (*self._held.get(Path(folder).name, ()), name)

    def _make_file(self, order, name, size):
        self._hold(order.folder, name) if order.held else ranks.make_file(order.folder, name, size)

    def _write(self, order, allotment, name):
        others = (self._texts.by_key[key] for key in allotment.keys)
        stored, size = ranks.lay_out(others, self._texts.spots(allotment.groups)[1])
        self._make_file(order, name, size)
        return s.DataFile(allotment.rank, name, size, "0" * 32, 0, stored)

    def _write_small(self, order):
        nbytes, tensors = ranks.OWN_BYTES + ranks.SHARED_BYTES, []
        for number, record in enumerate(order.records):
            start = number * (_HEADER_BYTES + nbytes)
            key = record_key(record.rank)
            tensors.append(s.SmallTensor(record.rank, key, "uint8", (nbytes,), start, start + _HEADER_BYTES, nbytes))
        self._make_file(order, order.file, size := len(tensors) * (_HEADER_BYTES + nbytes))
        return s.SmallFile(order.file, size, "0" * 32, tuple(tensors))


@functools.lru_cache(8)  # the leader sends many messages to all nodes alike
def decode(line):
    return codec.decode(m.Message, json.loads(line))


class Cluster:
    """All nodes but the leader's, each with its own connection over loopback."""

    def __init__(self, model, count, port):
        self._selector, self._thinned, texts = selectors.DefaultSelector(), count > 128, Texts(model)
        self.nodes, self._sockets, self._beat = [], [], 0
        for number in range(1, count):
            connection = socket.create_connection(("127.0.0.1", port))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.nodes.append(node := SimulatedNode(number, texts, functools.partial(self._send, connection)))
            self._sockets.append(connection)
            self._selector.register(connection, selectors.EVENT_READ, (node, bytearray()))
            node.send(m.Hello(number))

    @staticmethod
    def _send(connection, message):
        connection.sendall(codec.dumps(message).encode() + b"\n")

    def run(self, done):
        while not done():
            self._keep_beat()
            for key, _ in self._selector.select(0.02):
                node, partial = key.data
                partial += key.fileobj.recv(1 << 20)
                *lines, partial[:] = partial.split(b"\n")
                for line in filter(None, lines):
                    node.obey(decode(bytes(line)))
                self._keep_beat()

    def _keep_beat(self):
        """As `PulseBatch` and `Network` do: every pulse, or every second one, and a heartbeat each second."""
        if (pulse := ranks.pulse(0)).beat == self._beat:
            return
        self._beat = pulse.beat
        for node, connection in zip(self.nodes, self._sockets, strict=True):
            if node.started and not (self._thinned and pulse.beat % 2):
                connection.sendall(node.pulse(pulse))
            if pulse.beat % 2:
                connection.sendall(b"\n")
