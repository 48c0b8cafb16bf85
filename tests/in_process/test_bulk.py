"""The binary channel on loopback: what it delivers, and how it fails."""

import contextlib
import dataclasses
import errno
import os
import random
import socket
import threading

import pytest

from safelaunch import codec, peer_files
from safelaunch.bulk import MAGIC, REQUEST, FetchError, ShelfConnection, ticket_for
from safelaunch.checkpoint import FileEntry, checksum
from safelaunch.launcher.bulk.held_copies import HeldCopies
from safelaunch.launcher.bulk.interfaces import Span
from safelaunch.launcher.bulk.placement import copy_holders
from safelaunch.launcher.bulk.server import BulkServer
from safelaunch.launcher.bulk.shelves import peer_shelves, shelf_on
from safelaunch.launcher.bulk.tcp_channel import TcpChannel
from safelaunch.launcher.loop import Loop
from safelaunch.launcher.memory.held_files import HeldFiles
from safelaunch.launcher.node.buffers import Buffer
from safelaunch.launcher.protocol.copying import FetchHeld, HeldFetched, WantedFile
from safelaunch.launcher.protocol.membership import Node
from safelaunch.peer_files import PeerFiles
from safelaunch.transfer import Transfer

DEADLINE = 60
SIZE = 5 << 20
DATA = random.Random(0).randbytes(SIZE)


def blob_of(data):
    blob = Buffer(len(data))
    os.pwrite(blob.descriptor, data, 0)
    return blob


def content(blob):
    return os.pread(blob.descriptor, blob.nbytes, 0)


def node_at(listener, name="b"):
    return Node(name, name, address="127.0.0.1", secret=f"secret of {name}", data_port=listener.getsockname()[1])


def serving(find=None, name="b", data=DATA, seconds=DEADLINE, most=None):
    listener, blobs = socket.create_server(("127.0.0.1", 0)), {("shelf", "file"): blob_of(data)}
    node = node_at(listener, name)
    BulkServer(listener, node.secret, find or (lambda *key: blobs.get(key)), seconds, most)
    return node


@pytest.fixture(scope="module")
def holder():
    return serving()


def fetch(node, name="file", offset=0, nbytes=SIZE, known=None, shelf="shelf", seconds=DEADLINE):
    into = Buffer(nbytes)
    TcpChannel("", seconds).fetch(node, shelf, [Span(name, offset, nbytes, into, 0, known)])
    return content(into)


def request(node, nbytes=SIZE):
    return REQUEST.pack(MAGIC, ticket_for(node.secret, b"shelf"), 0, nbytes, False, 5, 4) + b"shelffile"


def call(node, data=b""):
    caller = socket.create_connection((node.address, node.data_port), DEADLINE)
    caller.sendall(data)
    return caller


def answer_to(caller):
    """All that comes until the other side hangs up."""
    with caller, caller.makefile("rb") as stream, contextlib.suppress(ConnectionResetError):
        return stream.read()
    return b""


@contextlib.contextmanager
def relayed(node, at, fault):
    """`node`, behind a relay that flips the byte at this place of its answers, or closes there, or falls silent."""

    def relay():
        with listener.accept()[0] as caller, call(node, caller.recv(1024)) as upstream, contextlib.suppress(OSError):
            with upstream.makefile("rb") as answers:
                caller.sendall(answers.read(at))
                if fault == "flip":
                    caller.sendall(bytes([answers.read(1)[0] ^ 4]) + answers.read(1 + 1000 + 17 - at - 1))
            if fault == "close":
                listener.close()
            else:
                caller.recv(1)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=relay, daemon=True)).start()
        yield node_at(listener, node.id)
        thread.join(DEADLINE)


def test_ranges_arrive_at_their_places_and_touch_nothing_else(holder):
    into, expected = blob_of(b"." * (6 << 20)), bytearray(b"." * (6 << 20))
    ranges = [(7, 0, 3), (1, 1, 5), (SIZE - 9, 9, 4090), (11, (4 << 20) + 13, 8191)]
    spans = [Span("file", offset, nbytes, into, at) for offset, nbytes, at in ranges]
    (transfer := Transfer()).run(lambda: TcpChannel("", DEADLINE).fetch(holder, "shelf", spans))
    for offset, nbytes, at in ranges:
        expected[at : at + nbytes] = DATA[offset : offset + nbytes]
    assert content(into) == expected and transfer.take_moved() >= 4 << 20
    assert fetch(holder, known=checksum([DATA])) == DATA


@pytest.mark.parametrize(
    ("asked", "how"),
    [
        ({"name": "other"}, "it does not hold that"),
        ({"shelf": "other"}, "it does not hold that"),
        ({"offset": 1}, "its copy ends early"),
        ({"offset": 2**64 - 1}, "its copy ends early"),
        ({"known": checksum([b"what the writer had"])}, "it does not match its checksum"),
    ],
)
def test_what_is_not_there_is_refused_by_name(holder, asked, how):
    with pytest.raises(FetchError, match=rf"from b \(127.0.0.1, port {holder.data_port}\): {how}") as caught:
        fetch(holder, **asked)
    assert not caught.value.unreachable


@pytest.mark.parametrize("at", [0, 1, 1000, 1001, 1017], ids=["status", "first", "last", "verdict", "checksum"])
@pytest.mark.parametrize("fault", ["flip", "close", "silence"])
def test_no_fault_at_any_place_of_an_answer_goes_unseen(holder, fault, at):
    with relayed(holder, at, fault) as node, pytest.raises(FetchError) as caught:
        fetch(node, nbytes=1000, seconds=0.1 if fault == "silence" else DEADLINE)
    assert caught.value.unreachable == (fault != "flip" or at in (0, 1001))


def test_a_blob_that_is_withdrawn_as_it_is_read_is_not_delivered():
    offers = [None, blob_of(DATA)]
    with pytest.raises(FetchError, match="it does not hold that"):
        fetch(serving(lambda *_: offers.pop()))


def test_a_blob_that_is_cut_short_ends_only_that_read():
    os.ftruncate((blob := blob_of(DATA)).descriptor, 2000)
    node = serving(lambda *_: blob)
    with pytest.raises(FetchError, match=r"its connection closed$"):
        fetch(node)
    assert fetch(node, nbytes=2000) == DATA[:2000]


def test_an_error_of_our_own_is_shown_and_ends_only_that_read(capfd):
    blobs = {"file": blob_of(b"bytes")}
    node = serving(lambda shelf, name: blobs[name])
    for _ in range(4):
        with pytest.raises(FetchError, match="its connection closed"):
            fetch(node, "other")
    assert fetch(node, nbytes=5) == b"bytes" and "KeyError: 'other'" in capfd.readouterr().err


def test_a_fetch_that_is_given_up_ends_with_its_next_bytes(holder):
    with pytest.raises(OSError, match="given up") as caught:
        Transfer(Transfer.give_up).run(lambda: fetch(holder))
    assert caught.value.errno == errno.ECANCELED


def test_a_ticket_opens_one_shelf_on_one_node_and_tells_no_secret(holder):
    where = peer_shelves("other", {"file": [holder]}, "a", DEADLINE)
    assert holder.secret not in codec.dumps(where)
    stale = shelf_on(dataclasses.replace(holder, secret="of the agent before"), "shelf")
    for shelf in (dataclasses.replace(where.shelves[0], name="shelf"), stale):
        with pytest.raises(FetchError, match="another agent has its port now"):
            ShelfConnection(shelf).read("file", 0, 1, [memoryview(bytearray(1))], DEADLINE, False)


def test_garbage_gets_no_byte_of_a_blob_and_harms_nothing(holder):
    good = request(holder)
    for data in (b"GET / HTTP/1.1\r\n" * 9, DATA[:1000], good[:4] + bytes(32) + good[36:], good[:-1] + b"\xff"):
        assert len(answer_to(call(holder, data))) <= 1
    call(holder, good[:20]).close()
    call(holder, good).close()
    assert fetch(holder) == DATA


def test_a_stranger_and_a_caller_that_takes_nothing_are_hung_up_on():
    blob, released = Buffer(1 << 30), threading.Event()

    class Watched:
        descriptor, nbytes = blob.descriptor, blob.nbytes

        def __del__(self):
            released.set()

    node = serving(lambda *_: Watched(), seconds=0.1)
    with call(node, request(node, blob.nbytes)) as stuck:
        assert answer_to(call(node, MAGIC)) == b"" and released.wait(DEADLINE)
        assert len(answer_to(stuck)) < 1 << 26


def test_strangers_and_idle_callers_make_room_and_those_call_again():
    node, memory = serving(most=2), memoryview(bytearray(10))
    strangers = [call(node, MAGIC) for _ in range(8)]
    connections = [ShelfConnection(shelf_on(node, "shelf")) for _ in range(3)]
    for offset, connection in enumerate(connections * 2):
        connection.read("file", offset, 10, [memory], DEADLINE, True)
        assert memory == DATA[offset : offset + 10]
    assert [answer_to(stranger) for stranger in strangers] == [b""] * 8
    for connection in connections:
        connection.close()


def test_callers_that_take_nothing_hold_up_no_other():
    blob = Buffer(1 << 30)
    node = serving(lambda *_: blob)
    with contextlib.ExitStack() as stack:
        for _ in range(8):
            assert stack.enter_context(call(node, request(node, blob.nbytes))).recv(1)
        assert fetch(node, nbytes=100) == bytes(100)


def copy_held(memory, holders, **files):
    loop, answers = Loop(None), []
    wanted = [
        WantedFile("/run/checkpoints/shelf", name, FileEntry(len(data), checksum([data])), tuple(n.id for n in holders))
        for name, data in files.items()
    ]
    HeldCopies(loop, memory, TcpChannel("", DEADLINE)).fetch(FetchHeld(tuple(wanted), tuple(holders)), answers.append)
    assert loop.until(lambda: answers, DEADLINE)
    return answers[0]


def test_a_held_file_is_copied_from_the_first_holder_whose_bytes_are_right(holder):
    memory, damaged = HeldFiles(lambda: 1 << 40), serving(name="damaged", data=DATA[:-1] + b"?")
    answer = copy_held(memory, [damaged], file=DATA)
    assert answer.missing == ("file",) and "does not match its checksum" in answer.problem and not memory.listing()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        dead = node_at(closed, "dead")
        assert "connection refused; if a firewall" in copy_held(memory, [dead], file=DATA).problem
        assert copy_held(memory, [dead, damaged, holder], absent=b"1", file=DATA).missing == ("absent",)
        assert content(memory.find("shelf", "file")) == DATA and memory.listing() == {"shelf": ("file",)}
        assert copy_held(memory, [dead], file=DATA) == HeldFetched()


def test_no_copy_is_held_without_room_or_after_its_checkpoint_was_dropped(holder):
    full, late = HeldFiles(lambda: SIZE - 1), HeldFiles(lambda: 1 << 40)
    late.drop("shelf")
    for memory, why in ((full, "of memory"), (late, "given up")):
        answer = copy_held(memory, [holder], file=DATA)
        assert answer.missing == ("file",) and why in answer.problem and not memory.listing()


def fills(files):
    memory = memoryview(bytearray(100))
    return [(host, memory == DATA[5:105]) for host in files.fills("file", 5, memory)]


def test_a_rank_passes_over_holders_that_are_dead_silent_or_empty(holder, monkeypatch):
    monkeypatch.setattr(peer_files, "QUICK_SECONDS", 0.05)
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        closed.bind(("127.0.0.1", 0))
        nodes = [node_at(closed, "dead"), serving(lambda *_: None, "empty"), holder, node_at(silent, "silent")]
        with contextlib.closing(PeerFiles(peer_shelves("shelf", {"file": nodes}, "a", DEADLINE), 3)) as files:
            memory = memoryview(bytearray(100))
            assert next(files.fills("file", 5, memory)) == "b" and memory == DATA[5:105]


def test_behind_a_firewall_a_rank_waits_for_two_holders_once_and_says_so():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        nodes, warnings = [node_at(silent, name) for name in "bcdef"], []
        with contextlib.closing(
            PeerFiles(peer_shelves("shelf", {"file": nodes}, "a", 0.05), 0, warnings.append)
        ) as files:
            assert fills(files) == fills(files) == []
        silent.accept()[0].close()
        silent.accept()[0].close()
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):
            silent.accept()
    assert len(warnings) == 1 and "from b (" in warnings[0] and "--data-port" in warnings[0]


def test_each_holder_has_one_turn(holder):
    nodes = [serving(name="damaged", data=bytes(200)), holder, Node("a", "a")]
    with contextlib.closing(PeerFiles(peer_shelves("shelf", {"file": nodes}, "a", DEADLINE), 0)) as files:
        assert sorted(fills(files)) == [("b", True), ("damaged", False)]


@pytest.mark.parametrize("hosts", ["a", "ab", "abcd", "aabb", "aaab", "aaa", "abcabc", "aabbc"])
@pytest.mark.parametrize("copies", [0, 1, 2, 9])
def test_copies_go_to_other_hosts_first_and_are_spread_evenly(hosts, copies):
    nodes = [Node(str(number), host) for number, host in enumerate(hosts)]
    holders = copy_holders(nodes, copies)
    for node in nodes:
        chosen = holders[node.id]
        assert len(set(chosen) - {node}) == len(chosen) == min(copies, len(nodes) - 1)
        assert len({other.host for other in (node, *chosen)}) == min(1 + len(chosen), len(set(hosts)))
    if len({hosts.count(host) for host in hosts}) == 1:
        assert len({sum(node in chosen for chosen in holders.values()) for node in nodes}) == 1
