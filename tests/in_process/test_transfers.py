"""What a write that has stalled can do when it wakes, and how much it can hold on to until then."""

import os
import threading

import pytest

from safelaunch import messages as m
from safelaunch.launcher.loop import Loop, in_thread
from safelaunch.launcher.node.buffers import SnapshotBuffers
from safelaunch.launcher.node.transfers import NodeTransfers
from safelaunch.launcher.protocol.orders import Flush, Portion
from safelaunch.transfer import MOST_STALLED, Transfer, note_moved, why_congested

NBYTES = 1 << 22


@pytest.fixture
def stalled_flush(tmp_path, monkeypatch):
    """A snapshot's write that has read all of its buffer, and stands in its last system call."""
    loop, buffers, ended, news = Loop(None), SnapshotBuffers(), [], []
    transfers, reached, go = NodeTransfers(loop, 1, news.append), threading.Event(), threading.Event()
    buffer, _ = buffers.provide(0, m.Assign(1, 0, 1, 0, 0, NBYTES, ("a",)), 64)
    os.pwrite(buffer.descriptor, b"\1" * NBYTES, 0)
    monkeypatch.setattr(os, "fsync", lambda _: (reached.set(), go.wait()))
    piece = m.Piece("a", "uint8", (NBYTES,), (0,), (NBYTES,), NBYTES, 16)
    order = Flush(str(tmp_path), 0, (Portion(0, (piece,), (m.Stored("a", (1,), 0, 0),)),), None)
    transfers.start(order.folder, 0, buffers.writing(order), ended.append)
    assert reached.wait(60) and loop.until(lambda: news, 60)
    assert news[0].files[""] > NBYTES

    def succeeds():
        go.set()
        assert loop.until(lambda: ended, 60)
        return ended[0].exception() is None and ended[0].result().problem is None

    return transfers, buffers, buffer, succeeds


@pytest.mark.parametrize(("reused", "counts"), [(0, False), (1, True)])
def test_a_write_does_not_count_once_its_own_buffer_is_reused(stalled_flush, reused, counts):
    transfers, _, _, succeeds = stalled_flush
    transfers.give_up(reused)
    assert succeeds() == counts


def test_a_stalled_write_pins_no_memory_after_its_attempt(stalled_flush):
    _, buffers, buffer, succeeds = stalled_flush
    assert os.fstat(buffer.descriptor).st_blocks * 512 >= NBYTES
    buffers.close()
    assert os.fstat(buffer.descriptor).st_blocks == 0
    assert not succeeds()


def test_no_more_is_begun_while_many_writes_are_stalled():
    go, futures = threading.Event(), []
    for _ in range(MOST_STALLED):
        assert why_congested() is None
        transfer, reached = Transfer(), threading.Event()
        futures.append(in_thread(transfer.run, lambda reached=reached: (reached.set(), go.wait(), note_moved(1))))
        assert reached.wait(60)
        transfer.give_up()
    assert "still stalled" in why_congested()
    go.set()
    assert all(isinstance(future.exception(60), OSError) for future in futures)
    assert why_congested() is None
