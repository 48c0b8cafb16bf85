"""Mirrors of a rank's snapshot buffers, fetched over loopback, and when copies are due."""

import os
import socket
from types import SimpleNamespace

import pytest
import xxhash

from safelaunch import messages as m
from safelaunch.launcher.bulk.tcp_channel import TcpChannel
from safelaunch.launcher.cluster.peers import Peer
from safelaunch.launcher.console import Console
from safelaunch.launcher.leader.context import LeaderSettings
from safelaunch.launcher.loop import Loop
from safelaunch.launcher.node.buffers import SnapshotBuffers
from safelaunch.launcher.node.mirrors import SnapshotMirrors
from safelaunch.launcher.protocol import peer_copies as p
from safelaunch.launcher.protocol.membership import Node
from safelaunch.launcher.protocol.orders import Flush, Flushed, Portion
from safelaunch.launcher.protocol.summaries import Described, Records
from safelaunch.launcher.saving.peer_copies import PeerCopies
from safelaunch.launcher.saving.schedule import Interval, Schedule

PIECE = 1 << 16
ACCOUNT = p.SharesAccount(Described((), (), ()), Records(), (), {})
DEADLINE = 60


class Pair:
    """A node whose rank 0 has two pieces, and the holder of its copies."""

    def __init__(self):
        listener, serving = socket.create_server(("127.0.0.1", 0)), TcpChannel("secret", DEADLINE)
        self.node = Node("a", "a", address="127.0.0.1", secret="secret", data_port=listener.getsockname()[1])
        self.loop, self.originals, self.mirrors = Loop(None), SnapshotBuffers(), SnapshotBuffers()
        self.source = SnapshotMirrors(self.loop, serving, self.originals, 0)
        self.holder = SnapshotMirrors(self.loop, TcpChannel("other", DEADLINE), self.mirrors, 0)
        self.number, self.asked, self.on_request = 0, [], lambda name: None
        serving.serve(self._find)
        serving.listen(listener)

    def _find(self, shelf, name):
        self.on_request(name)
        self.asked.append(name)
        return self.source.find(shelf, name)

    def take(self, *pieces):
        """A snapshot, in the next side. Each piece is a byte to fill it with, and whether it is a common one."""
        self.number, self.asked, extents = self.number + 1, [], []
        side = self.number % 2
        for store in (self.source, self.holder):
            store.withdraw(side)
        buffers = self.originals.provide(0, m.Assign(self.number, 0, 1, side, 0, 2 * PIECE, ("x", "y")), 8)
        for place, (byte, common) in enumerate(pieces):
            os.pwrite(buffers[common].descriptor, data := bytes([byte]) * PIECE, place * PIECE)
            extents.append(p.Extent(int(common), place * PIECE, PIECE, xxhash.xxh3_128_hexdigest(data) * common))
        label = p.SharesLabel(self.number, side, ACCOUNT, (p.RankShare(0, b"record", b"", (), tuple(extents)),))
        return p.FetchShares(self.number, side, self.node, self.source.offer(label)), label

    def fetch(self, order):
        results = []
        self.holder.fetch(order, results.append)
        assert self.loop.until(lambda: results, DEADLINE)
        return results[0]

    def copy(self, *pieces):
        order, label = self.take(*pieces)
        assert self.fetch(order) == label
        assert self.holds(label, [byte for byte, _ in pieces])
        return label

    def holds(self, label, wanted):
        buffers = self.mirrors.pair(label.side, 0)
        found = [os.pread(buffers[e.file].descriptor, e.nbytes, e.start) for e in label.shares[0].extents]
        return found == [bytes([byte]) * PIECE for byte in wanted] and self.check(label.side) is None

    def check(self, side):
        return self.holder.checking(Flush("", side, (Portion(0, (), ()),), None), lambda: Flushed(()))().problem

    def pieces_held(self):
        return sum(buffer.taken() for buffer in {b for side in (0, 1) for b in self.mirrors.pair(side, 0)}) / PIECE


def test_a_piece_that_is_not_changing_is_sent_once_and_held_once():
    pair = Pair()
    pair.copy((1, True), (2, False))
    assert "0-1" in pair.asked
    for byte in (3, 4, 5):
        pair.copy((1, True), (byte, False))
        assert "0-1" not in pair.asked and pair.pieces_held() == 3


def test_pieces_that_begin_or_cease_to_change_never_take_more_than_two_copies():
    pair, last = Pair(), None
    pair.copy((9, False), (9, False))
    for pieces, held in [
        ([(1, True), (2, False)], 4),
        ([(1, True), (2, True)], 3),
        ([(3, False), (2, True)], 3),
        ([(4, False), (5, False)], 4),
        ([(6, False), (7, False)], 4),
        ([(6, True), (7, True)], 4),
        ([(6, True), (7, True)], 2),
        ([(8, True), (7, True)], 4),  # as from a new common buffer, while the other side still needs the old one
    ]:
        label = pair.copy(*pieces)
        assert pair.pieces_held() == held and (last is None or pair.holds(*last))
        last = label, [byte for byte, _ in pieces]


@pytest.mark.parametrize("who", ["source", "holder"])
def test_a_copy_fails_if_its_side_is_used_again_and_the_other_side_stays(who):
    pair = Pair()
    first = pair.copy((1, True), (2, False))
    order, _ = pair.take((1, True), (3, False))
    # The second look for a range is that after its last byte.
    pair.on_request = lambda name: name == "0-0" in pair.asked and getattr(pair, who).withdraw(order.side)
    assert isinstance(pair.fetch(order), str)
    assert not pair.holder.is_sound(order.side, 0) and pair.holds(first, [1, 2])


def test_a_common_piece_that_is_not_what_the_rank_copied_is_refused_and_fetched_again():
    pair = Pair()
    order, _ = pair.take((1, True), (2, False))
    os.pwrite(pair.originals.pair(order.side, 0)[1].descriptor, b"\0", 77)
    assert "does not match its checksum" in pair.fetch(order)
    pair.copy((1, True), (3, False))


@pytest.mark.parametrize("file", [0, 1])
def test_damage_in_the_holders_memory_is_found_when_the_copy_is_used(file):
    pair = Pair()
    side = pair.copy((1, False), (2, True)).side
    os.pwrite(pair.mirrors.pair(side, 0)[file].descriptor, b"\0", (file + 1) * PIECE - 1)
    assert pair.check(side) == "the copy of rank 0's share does not match its checksum"
    assert not pair.holder.is_sound(side, 0)


@pytest.mark.parametrize("seconds", [0.001, 0.03, 0.5, 20.0])
def test_at_auto_copies_are_under_way_2_percent_of_the_time_and_snapshots_stay_frequent(seconds):
    schedule, now, snapshots, copies = Schedule(Interval(auto=True), Interval(), 0.0), 0.0, 0, 0
    while copies < 20 or not schedule.copy_is_due(schedule.next_snapshot()):
        now, snapshots = max(now, schedule.next_snapshot()), snapshots + 1
        schedule.note_snapshot(now, 0.005)
        if schedule.copy_is_due(now):
            schedule.note_copy(now, seconds, failed=False)
            now, copies = now + seconds, copies + 1
    now = schedule.next_snapshot()
    assert min(0.019, 0.9 * seconds) < copies * seconds / now <= 0.02
    assert now / snapshots < 2


@pytest.mark.parametrize(
    ("room", "count", "warning"),
    [
        (600, 2, None),
        (599, 1, "peer copies of 0.4 KiB do not fit in the memory limit of b; each share gets only 1"),
        (299, 0, "peer copies of 0.1 KiB do not fit in the memory limit of b; a lost node takes the snapshots with it"),
    ],
)
def test_there_are_as_many_copies_as_fit_on_the_fullest_node(room, count, warning):
    roster, said, told = [Peer(Node(name, name)) for name in "abc"], [], []
    context = SimpleNamespace(settings=LeaderSettings(peer_copies=9), console=Console(said.append), clock=None)
    ranks = SimpleNamespace(roster=roster, group=SimpleNamespace(tell_roster=told.append))
    copies = PeerCopies(context, ranks, Schedule(Interval(auto=True), Interval(), 0.0))
    shares, plenty = dict(zip(roster, (100, 200, 300), strict=True)), dict.fromkeys(roster, 1000)
    copies.fit(shares, plenty)
    copies.fit(shares, {**plenty, roster[1]: room})
    assert copies.count == count
    assert (said, told) == (([f"warning: {warning}"], [p.DropCopies()]) if warning else ([], []))
