"""A worker's way to a bucket through its agent, and reading ahead."""

import contextlib
import errno
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.launching import DEADLINE
from support.memory_storage import MemoryStorage

from safelaunch.errors import StorageError
from safelaunch.launcher.loop import Loop
from safelaunch.launcher.node.storage_relay import StorageRelay
from safelaunch.locations import location
from safelaunch.range_cache import CachedFile, RangeCache
from safelaunch.relay import RelayedStorage
from safelaunch.transfer import Transfer, note_moved

MIB = 1 << 20
DATA = random.Random(0).randbytes(24 * MIB + 5)
PATH = location("s3://bucket/run/data")


class Counting(MemoryStorage):
    def __init__(self):
        super().__init__()
        self.fetched, self.trouble, self.uploads = [], None, threading.Semaphore(0)

    def get(self, path, start=0, length=None):
        if self.trouble is not None:
            raise self.trouble
        self.fetched.append(len(data := super().get(path, start, length)))
        return data

    def put_if_absent(self, path, parts=()):
        try:
            if self.trouble is not None:
                raise self.trouble
            super().put_if_absent(path, parts)
        finally:
            self.uploads.release()


@pytest.fixture
def stored():
    return Counting()


@pytest.fixture
def relayed(stored):
    loop, ended = Loop(None), []
    relay = StorageRelay(loop, lambda _: stored, 1)
    (thread := threading.Thread(target=loop.until, args=(lambda: ended,))).start()
    yield RelayedStorage(relay.address)
    loop.post(lambda: ended.append(relay.close()))
    thread.join()


@pytest.fixture(params=["in the agent", "in a worker"])
def storage(request, stored):
    return stored if request.param == "in the agent" else request.getfixturevalue("relayed")


def read(file, start, length):
    memory = memoryview(bytearray(length))
    return bytes(memory[: file.read_into(memory, start)])


def test_what_is_written_in_pieces_is_read_back_in_any_order(storage):
    with contextlib.closing(storage.writer(PATH, len(DATA))) as sink:
        for piece in (DATA[:7], b"", DATA[7 : 9 * MIB], DATA[9 * MIB :]):
            sink.write(buffer := bytearray(piece))
            buffer[:1] = b"?"
        sink.finish()
    chooser, start = random.Random(1), 0
    with contextlib.closing(storage.file(PATH)) as file:
        for _ in range(200):
            start = chooser.choice([start, start, start, start + 99, chooser.randrange(len(DATA))])
            length = chooser.choice([1, 1 << 16, MIB, 3 * MIB])
            assert read(file, start, length) == DATA[start : start + length]
            start += length
    assert (storage.size(PATH), list(storage.list(PATH.parent))) == (len(DATA), ["data"])


def test_an_upload_that_is_broken_off_leaves_nothing(storage, stored):
    with contextlib.closing(storage.writer(PATH)) as sink:
        sink.write(DATA)
    assert stored.uploads.acquire(timeout=DEADLINE) and not stored.exists(PATH)


def test_a_writer_gets_the_storage_s_error(storage, stored):
    stored.trouble = OSError(errno.ENOSPC, "planted")
    with pytest.raises(OSError, match="planted"), contextlib.closing(storage.writer(PATH)) as sink:
        for _ in range(3):
            sink.write(DATA)
        sink.finish()


@pytest.mark.parametrize("error", [StorageError(errno.EIO, "planted"), OSError(errno.ENOTDIR, "planted")])
def test_an_error_is_neither_absence_nor_an_end_and_is_not_kept(relayed, stored, error):
    with contextlib.closing(relayed.file(PATH)) as file:
        with pytest.raises(FileNotFoundError):
            read(file, 0, 9)
        stored.put(PATH, DATA)
        stored.trouble = error
        with pytest.raises(StorageError, match="planted"):
            read(file, 0, 9)
        stored.trouble = None
        assert read(file, 0, 9) == DATA[:9]


def test_an_agent_that_has_gone_is_an_error():
    with pytest.raises(StorageError, match="the agent cannot be reached"):
        RelayedStorage("safelaunch-nobody").exists(PATH)


def test_bytes_that_are_asked_for_again_come_from_the_storage(storage, stored):
    stored.put(PATH, b"wrong")
    with contextlib.closing(storage.file(PATH)) as file:
        read(file, 0, 5)
        stored.put(PATH, b"right")
        assert read(file, 0, 5) == b"right"


def test_replicas_share_what_is_fetched(stored):
    stored.put(PATH, DATA)
    cache = RangeCache(stored.get, stored.size, readers=4)

    def restore(reader):
        file = CachedFile(cache, PATH, reader)
        return b"".join(read(file, start, MIB) for start in range(0, len(DATA), MIB)) == DATA

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(restore, range(4)))
    assert len(DATA) <= sum(stored.fetched) < 1.1 * len(DATA)


def test_it_reads_ahead_in_parallel_and_within_its_capacity():
    capacity, asked, together = 16 * MIB, [], threading.Barrier(3, timeout=DEADLINE)

    def get(path, start, length):
        asked.append(start + length)
        if start >= 12 * MIB and next(first_three, None):
            together.wait()
        return DATA[start : start + length]

    first_three, file = iter([True] * 3), CachedFile(RangeCache(get, lambda _: len(DATA), capacity), PATH)
    for start in range(0, len(DATA), MIB):
        assert read(file, start, MIB) == DATA[start : start + MIB]
        assert max(asked) <= start + capacity


def test_a_writer_whose_upload_waits_its_turn_hears_that_the_link_moves(stored, relayed, monkeypatch):
    heard, put = threading.Event(), stored.put_if_absent

    def after_others(path, parts):
        deadline = time.monotonic() + DEADLINE
        while not heard.wait(0.05) and time.monotonic() < deadline:
            note_moved(1)
        put(path, parts)

    monkeypatch.setattr(stored, "put_if_absent", after_others)
    with contextlib.closing(relayed.writer(PATH)) as sink:
        Transfer(lambda transfer: transfer.take_moved() or heard.set()).run(lambda: sink.write(DATA))
        sink.finish()
    assert heard.is_set() and stored.get(PATH) == DATA
