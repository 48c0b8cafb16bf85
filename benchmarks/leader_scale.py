"""The leader's CPU time and memory with up to 8,192 simulated ranks, 8 to a node, that each hold 900 tensors.

    python benchmarks/leader_scale.py [--layout fsdp|hsdp|ddp] [RANKS ...]

The real leader, with its own node, its loop and its links, has a process to itself, and all of that process's threads
count. The other nodes are in this process. They train, make two snapshots, and then one rank raises an exception.
The step is rescued into memory, the next attempt is begun, and the checkpoint is written behind it.
Nothing is subtracted: the figure of a snapshot or a rescue includes the pulses that come in while it lasts.
"""

import argparse
import gc
import multiprocessing
import resource
import socket
import tempfile
import time
from collections import deque
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from common import HERE, verdict
from leader_nodes import Cluster
from leader_ranks import PER_NODE, Model, SimulatedWorkers

from safelaunch import messages as m
from safelaunch.catalog import CatalogReader
from safelaunch.checkpoint import CATALOG, DCP_METADATA, INDEX, list_folders, read_manifest
from safelaunch.launcher.cluster.group import Group
from safelaunch.launcher.cluster.network import Link, Network
from safelaunch.launcher.cluster.peers import Peer
from safelaunch.launcher.cluster.settings import NODE_SECONDS, Endpoint, Settings
from safelaunch.launcher.console import Console
from safelaunch.launcher.leader.context import LeaderContext, LeaderSettings
from safelaunch.launcher.leader.leader import Leader
from safelaunch.launcher.loop import Loop
from safelaunch.launcher.metrics import Metrics
from safelaunch.launcher.node.local_node import LocalNode
from safelaunch.launcher.protocol.membership import Call, Ledger, Node, Reply
from safelaunch.launcher.protocol.orders import Read
from safelaunch.launcher.protocol.peer_copies import SharesFetched
from safelaunch.launcher.protocol.summaries import Summary
from safelaunch.launcher.saving.schedule import Interval
from safelaunch.launcher.storage.rundir import RunDirectory

HSDP_SHARDS = 32
SNAPSHOT_SECONDS = 10.0  # from the end of one to the next, which is the time in which training is measured
PROBE_SECONDS = 0.05


class Reading(NamedTuple):
    wall: float
    cpu: float
    memory: float  # the most so far, in MiB

    @classmethod
    def now(cls):
        return cls(time.monotonic(), time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


class TimedNetwork(Network):
    """Heartbeats are sent by a timer of the network's thread. This runs one more there, and notes how late it is."""

    def begin_probing(self):
        self.delay, self.recent = 0.0, deque([Reading.now()], maxlen=2)
        self._io.call_soon_threadsafe(self._probe, time.monotonic())

    def _probe(self, due):
        self.recent.append(now := Reading.now())
        self.delay = max(self.delay, now.wall - due)
        self._io.call_later(PROBE_SECONDS, self._probe, now.wall + PROBE_SECONDS)


class Stopwatch:
    """Takes a reading before and after each snapshot, by what passes on the leader's links."""

    def __init__(self, loop, network, count, pipe):
        self.readings, self.said = [Reading.now()], []
        self._loop, self._network, self._count, self._pipe = loop, network, count, pipe
        self._heard = 0

    def note_order(self, order):
        """A snapshot's first order is to read the journals. The reading is from a moment before, to miss nothing."""
        if isinstance(order, Call) and isinstance(order.request, Read) and len(self.readings) in (1, 3):
            self.readings.append(self._network.recent[0])

    def note_news(self, news):
        """The witnesses and the peer copies come last. The loop deals with them before it gets to what is posted."""
        fetched = isinstance(news, Reply) and isinstance(news.result, SharesFetched)
        if (fetched or (isinstance(news, Summary) and news.witnessed)) and len(self.readings) in (2, 4):
            self._heard += 1 if fetched else len(news.witnessed)
            if self._heard % ((self._count - 1) * (PER_NODE + 1)) == 0:
                self._loop.post(self._end_snapshot)

    def note_line(self, text):
        self.said.append(text)
        if text.startswith(("rescued step", "saved step")):
            self.readings.append(Reading.now())
        if text.startswith("saved step"):
            self._pipe.send((self.readings, self._network.delay, self.said))

    def note_start(self, start):
        """The leader's own node gets it after all others."""
        if start.attempt:
            self.readings.append(Reading.now())

    def _end_snapshot(self):
        self.readings.append(Reading.now())
        if len(self.readings) == 5:
            self._pipe.send("fail now")


class FixedGroup(Group):
    """The nodes that have called, in the order of their numbers. There is no election."""

    def admit(self, link, on_order, on_news):
        link.trusted, peer = True, None

        def send(order):
            on_order(order)
            link.send(order)

        def read():
            nonlocal peer
            while link.inbox:
                if isinstance(message := link.inbox.popleft(), m.Hello):
                    node = node_record(message.rank)
                    peer = self.others[node.id] = Peer(node, Link(send, link.close), True, on_lost=self.lost.emit)
                    self.roster = [self.me, *sorted(self.others.values(), key=lambda peer: peer.node.id)]
                else:
                    self._hear(peer, message)
                    on_news(message)
            if link.lost is not None:
                peer.drop(link.lost, link.silent)

        link.news.subscribe(read)


def node_record(number):
    return Node(f"{number:08x}", f"node{number}", PER_NODE, address="127.0.0.1", secret="s" * 32)


def lead(model, count, listener, directory, pipe):
    """The leader's process."""
    gc.set_threshold(100_000)  # both as in launcher/cli.py
    gc.freeze()
    loop, me = Loop(None), node_record(0)
    network = TimedNetwork(loop, listener, NODE_SECONDS)
    console = Console(lambda text: stopwatch.note_line(text))
    run, ledger = RunDirectory(directory, console.warn), Ledger("launch", 0, str(directory), -1)
    access = SimpleNamespace(run=run, shared=True, found=lambda _: ledger)
    workers = SimulatedWorkers(loop, model, me.id, lambda start: stopwatch.note_start(start))
    node = LocalNode(loop, me, workers, access, console, Metrics())
    node.use_channel(SimpleNamespace(serve=lambda find: None, fetch=lambda *_: None))  # its copies stay all holes
    node.found("launch")
    group = FixedGroup(loop, Settings(count, count), me, node)
    stopwatch = Stopwatch(loop, network, count, pipe)
    network.incoming.subscribe(lambda link: group.admit(link, stopwatch.note_order, stopwatch.note_news))
    network.begin_probing()
    pipe.send("ready")
    loop.until(lambda: len(group.roster) == count)
    settings = LeaderSettings(max_restarts=1, snapshot_every=Interval(seconds=SNAPSHOT_SECONDS))
    store = SimpleNamespace(shared=True, renew=lambda: Endpoint("127.0.0.1", 1))
    Leader(LeaderContext(settings, group, node), store).lead()


def measure(shards, size, directory):
    model, count, processes = Model(shards, size), size // PER_NODE, multiprocessing.get_context("spawn")
    pipe, theirs = processes.Pipe()
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        leader = processes.Process(target=lead, args=(model, count, listener, directory, theirs))
        leader.start()
        port = listener.getsockname()[1]
    try:
        pipe.recv()
        cluster = Cluster(model, count, port)

        def answer():
            cluster.run(lambda: pipe.poll() or not leader.is_alive())
            assert leader.is_alive(), "the leader has failed"
            return pipe.recv()

        assert answer() == "fail now", "the job has ended too early"
        cluster.nodes[0].heard(PER_NODE, m.Failed(m.Fault("exception", "ValueError: planted", "ValueError: planted")))
        (idle, started, planned, trained, copied, rescued, restarted, saved), delay, said = answer()
    finally:
        leader.kill()
        leader.join()
    sizes = check(directory, model, size, cluster.nodes[0].step, said)
    return {
        "start": started.cpu - idle.cpu,
        "first": planned.cpu - started.cpu,
        "training": (trained.cpu - planned.cpu) / (trained.wall - planned.wall),
        "snapshot": copied.cpu - trained.cpu,
        "copying": copied.wall - trained.wall,
        "lasted": rescued.wall - copied.wall,
        "rescue": rescued.cpu - copied.cpu,
        "restart": restarted.cpu - rescued.cpu,
        "behind": saved.cpu - restarted.cpu,
        "memory": saved.memory - idle.memory,
        "delay": delay,
        "indexes": sizes / 2**20,
    }


def check(directory, model, size, step, said):
    """The snapshots were whole, and the last step is saved exactly, each shard once. Returns the indexes' size."""
    assert not [line for line in said if line.startswith("warning")], said
    (folder,) = list_folders(directory / "checkpoints")
    manifest = read_manifest(folder.path)
    assert (manifest.step, manifest.exact, manifest.world_size, manifest.resizable) == (step, True, size, True), said
    catalog = CatalogReader(folder.path, manifest)
    for piece in model.pieces(0)[::97]:
        chunks = list(catalog.chunks(piece.key, [0] * len(piece.shape), piece.shape))
        assert len({chunk.offsets for chunk in chunks}) == len(chunks) == (model.shards if piece.shape else 1)
    return sum(manifest.files[name].size for name in (INDEX, DCP_METADATA, CATALOG))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--layout", choices=("fsdp", "hsdp", "ddp"), default="fsdp")
    parser.add_argument("ranks", type=int, nargs="*", default=[64, 512, 2048, 8192])
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.disable()  # here, where a pause would be one of all nodes at once
    for size in arguments.ranks:
        shards = {"fsdp": size, "hsdp": HSDP_SHARDS, "ddp": 1}[arguments.layout]
        with tempfile.TemporaryDirectory(dir=HERE, prefix=".scratch-") as directory:
            found = measure(shards, size, Path(directory))
        print(
            "{size} ranks: {training:.3f} of a core while training; CPU seconds: {start:.2f} until the first snapshot, "
            "{first:.2f} for that, {snapshot:.2f} for the next (in {copying:.1f} s), {rescue:.2f} for a rescue "
            "(in {lasted:.1f} s), {restart:.2f} for the restart, {behind:.2f} for the write behind it; "
            "{memory:.0f} MiB more memory; indexes of {indexes:.0f} MiB; "
            "heartbeats up to {delay:.2f} s late".format(size=size, **found),
            flush=True,
        )
        if size == 8192 and arguments.layout == "fsdp":
            limits = {"training": 0.25, "snapshot": 1.0, "rescue": 5.0}
            print(
                "; ".join(f"{name} under {limit:g}: {verdict(found[name] < limit)}" for name, limit in limits.items())
            )


if __name__ == "__main__":
    main()
