"""Snapshots from a simulated GPU: copied behind the next step, and never accepted unless they are the commit's."""

import dataclasses
import os
import queue
import threading

import pytest
import torch
from support.in_process_job import InProcessJob
from support.pinning_device import Pinning
from support.simulated_device import DEADLINE, Blocked
from torch import nn

from safelaunch import messages as m
from safelaunch.handlers.control import copier
from safelaunch.handlers.state import side_copy
from safelaunch.launcher.node.buffers import SnapshotBuffers
from safelaunch.tensorfile import aligned
from safelaunch.tensors import host_memory


class Queued(torch.optim.Optimizer):
    def __init__(self, model, gpu):
        super().__init__(model.parameters(), {})
        self.gpu = gpu

    def step(self):
        for weight in (weight for weight in self.param_groups[0]["params"] if weight.requires_grad):
            self.gpu.launch(lambda data=weight.data: data.add_(1))
            torch.autograd.graph.increment_version(weight)


class Training:
    """One rank, with the test as its agent. `hold` keeps the next copy from moving."""

    def __init__(self, directory):
        self.gpu, self.model = Pinning(), nn.Module()
        self.model.layer, self.model.frozen = nn.Linear(200, 200), nn.Linear(150, 150).requires_grad_(False)
        self.model.table = nn.Embedding(200, 100, max_norm=1.0)
        self.model.odd = nn.Parameter(torch.randn(40_001, dtype=torch.bfloat16))
        self.model.shifted = nn.Parameter(torch.randn(20_001)[1:])
        self.model.gapped = nn.Parameter(torch.randn(40_000)[::2])
        self.model.register_buffer("bank", torch.randn(20_000))
        self.optimizer, self.job = Queued(self.model, self.gpu), InProcessJob(directory)
        self.guard = self.job.protect(self.gpu, model=self.model, optimizer=self.optimizer)
        self.copier, self.buffers, self.replies = self.job.ranks[0].copier, SnapshotBuffers(), queue.SimpleQueue()
        self.remarks, self.copier._send = set(), self._hear
        self.step()
        self.gpu.synchronize()

    def _hear(self, message):
        self.remarks.add(message.text) if isinstance(message, m.Remark) else self.replies.put(message)

    def step(self):
        self.optimizer.step()
        self.guard.commit()

    def hold(self):
        self.gpu.before_side_copy = held = Blocked()
        return held

    def assign(self, step, side=0, wait=False, room=1 << 16):
        pieces = self.guard._state.large.pieces
        keys, record_at = tuple(piece.key for piece in pieces), sum(aligned(piece.nbytes) for piece in pieces)
        order = m.Assign(step, 0, step, side, 0, record_at, keys, wait=wait)
        self.pair = self.buffers.provide(0, order, room)
        self.copier.assign(
            dataclasses.replace(order, nbytes=self.pair[0].nbytes), *(os.dup(b.descriptor) for b in self.pair)
        )

    def snapshot_step(self, **order):
        self.assign(self.guard.step + 1, **order)
        self.step()
        self.note_state()

    def note_state(self):
        self.expected = {
            f"model.{k}": bytes(host_memory(_ := t.contiguous())) for k, t in self.model.state_dict().items()
        }

    def reply(self):
        """The rank's answer. If that offers a snapshot, it must be the commit's."""
        reply = self.replies.get(timeout=DEADLINE)
        assert self.copier._has_landed(DEADLINE)
        if reply.stored is not None:
            read = {
                at.key: os.pread(self.pair[at.file].descriptor, len(self.expected[at.key]), at.data)
                for at in reply.stored
            }
            assert read.keys() == self.expected.keys()
            assert not [key for key in read if read[key] != self.expected[key]]
        return reply


@pytest.fixture
def training(tmp_path, monkeypatch):
    monkeypatch.setattr(side_copy, "BATCH_BYTES", 50_000)
    return Training(tmp_path)


def test_the_commit_and_the_next_passes_do_not_wait_for_the_copy_and_the_update_waits_only_on_the_device(training):
    held, gpu = training.hold(), training.gpu
    training.snapshot_step()
    assert held.running.wait(DEADLINE)
    gpu.launch(lambda: training.model.bank.mul_(2))
    with gpu.running():
        training.model.table(torch.arange(200))  # which clips the rows in place
    gpu.training.run()
    training.optimizer.step()
    update = threading.Thread(target=gpu.training.run, daemon=True)
    update.start()
    assert training.replies.empty()
    held.ended.set()
    assert training.reply().stored and not training.remarks
    update.join(DEADLINE)
    assert bytes(host_memory(training.model.layer.weight.detach())) != training.expected["model.layer.weight"]


def test_without_the_fence_that_update_spoils_the_copy(training):
    held = training.hold()
    training.snapshot_step()
    training.copier.fence = lambda: None
    training.optimizer.step()
    training.gpu.training.run()
    held.ended.set()
    assert training.reply().stored is None


def swap_rows(weight):
    weight.data[[0, 1]] = weight.data[[1, 0]]


EDITS = {
    "average": lambda weight: weight.data.lerp_(torch.zeros(()), 0.5),
    "one bit": lambda weight: weight.data.view(torch.int32)[-1, -1].bitwise_xor_(1),
    "two signs": lambda weight: weight.data[0, 1:4:2].neg_(),
    "rows": swap_rows,
    "a version": torch.autograd.graph.increment_version,
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_write_that_passes_no_gate_drops_the_snapshot_and_the_next_is_waited_for(training, edit):
    held = training.hold()
    training.snapshot_step()
    EDITS[edit](training.model.layer.weight)
    held.ended.set()
    reply = training.reply()
    assert (reply.stored, reply.changed) == (None, "model.layer.weight")
    training.snapshot_step()
    assert not training.replies.empty() and training.reply().stored and not training.remarks


def test_memory_that_the_script_lets_go_of_is_kept_until_it_is_copied_and_no_longer(training):
    held, weight = training.hold(), training.model.layer.weight
    training.snapshot_step()
    old = torch.multiprocessing.reductions.StorageWeakRef(weight.untyped_storage())
    weight.data = torch.zeros_like(weight)
    held.ended.set()
    assert training.reply().stored
    for thread in (thread for thread in threading.enumerate() if thread.name == "safelaunch-snapshot"):
        thread.join(DEADLINE)
    training.step()
    training.gpu.synchronize()
    training.optimizer.step()
    assert old.expired()


def test_a_storage_that_is_freed_in_flight_is_not_read(training):
    held = training.hold()
    training.snapshot_step()
    assert held.running.wait(DEADLINE)  # with the first batch, which is not of this tensor
    last = training.copier._flight._batches[-1][-1]
    last.source.untyped_storage().resize_(0)
    held.ended.set()
    assert training.reply().changed == last.key


def test_a_buffer_is_pinned_once_and_anew_when_its_pages_change_or_it_is_replaced(training):
    gpu, counts = training.gpu, []

    def take(**order):
        before = gpu.registrations
        training.snapshot_step(**order)
        assert training.reply().stored and not training.remarks
        counts.append(gpu.registrations > before)

    take(), take(side=1), take(), take(side=1)
    training.model.layer.requires_grad_(False)  # so it moves to the common buffer, and its pages here are freed
    take(), take()
    old = set(gpu.registered)
    take(room=1 << 20)
    assert counts == [True, True, False, False, True, False, True]
    assert len(gpu.registered) == len(old) and old != set(gpu.registered)


def test_pages_that_were_freed_and_made_again_between_two_copies_are_pinned_anew(training):
    training.snapshot_step(), training.reply()
    own, before = training.copier._maps[0][1], training.gpu.registrations
    own.use_for({"all": len(own.memory)}, ())  # as a copy at rest may, which must not call the driver
    training.snapshot_step()
    assert training.reply().stored and training.gpu.registrations == 2 * before


def test_a_frozen_piece_is_compared_on_the_device_and_an_edit_of_it_is_seen(training):
    for _ in range(2):
        training.snapshot_step(), training.reply()
    read, memories = [], training.gpu.memories
    training.gpu.memories = lambda tensor: read.append(tensor) or memories(tensor)
    training.snapshot_step()
    assert "model.frozen.weight" in [at.key for at in training.reply().stored if at.file]
    assert not any(tensor is training.model.frozen.weight for tensor in read)
    training.model.frozen.weight.data[0, 0] += 1
    training.snapshot_step()
    assert training.reply().stored


@pytest.mark.parametrize("fault", ["refused", "missing", "misdirected", "copy"])
def test_where_pinning_fails_snapshots_go_on_the_plain_way(training, monkeypatch, fault):
    gpu, copy = training.gpu, training.gpu.copy_to_host

    def faulty_copy(host, source):
        if any(0 <= host.data_ptr() - at < nbytes for at, nbytes in gpu.registered.items()):
            if fault == "copy" and gpu.current_stream() is not gpu.training:
                raise RuntimeError("CUDA error: invalid argument")
            if fault == "misdirected":
                return
        copy(host, source)

    gpu.refuses, gpu.copy_to_host = fault == "refused", faulty_copy
    if fault == "missing":
        monkeypatch.delattr(Pinning, "cudart")
    taken = []
    for _ in range(3):
        training.snapshot_step()
        taken.append(training.reply().stored is not None)
    assert taken == [fault in ("refused", "missing"), True, True]
    assert len(training.remarks) == 1 and not gpu.registered


@pytest.mark.parametrize("why", ["order", "census"])
def test_a_named_checkpoint_and_a_commit_in_a_census_wait_for_the_copy(training, why):
    training.copier.interrupt(why == "census")
    training.gpu.before_side_copy = lambda: threads.add(threading.current_thread())
    threads = set()
    training.snapshot_step(wait=why == "order")
    assert threads == {threading.current_thread()} and training.reply().stored


def test_a_rescue_gets_past_a_copy_that_is_stuck_and_no_later_copy_shares_its_buffer(training, monkeypatch):
    monkeypatch.setattr(copier, "LANDING_SECONDS", 0.01)
    monkeypatch.setattr(copier, "ANSWER_SECONDS", 0.01)
    held = training.hold()
    training.snapshot_step()
    training.copier.await_landing()
    assert training.job.save().name.startswith("step-000000002")
    training.assign(2)
    training.copier.at_rest(b"", lambda: True)
    assert training.replies.get_nowait().stored is None
    held.ended.set()
    assert training.reply().stored


def test_a_census_is_answered_after_the_copy_in_flight(training, monkeypatch):
    monkeypatch.setattr(copier, "LANDING_SECONDS", DEADLINE)
    held, wait_for = training.hold(), training.copier._changed.wait_for
    training.snapshot_step()
    training.copier._changed.wait_for = lambda *how: (held.ended.set(), wait_for(*how))[1]
    training.copier.await_landing()
    assert not training.replies.empty() and training.reply().stored


def test_a_device_that_fails_in_flight_gives_no_snapshot_and_no_warning_ahead_of_its_error(training):
    def fail():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    held = training.hold()
    training.gpu.before_side_copy = lambda: (held(), fail())
    training.snapshot_step()
    held.ended.set()
    reply = training.reply()
    assert (reply.stored, reply.changed, training.remarks) == (None, "", set())


def test_a_capture_that_begins_in_flight_is_not_broken(training):
    held, gpu = training.hold(), training.gpu
    training.snapshot_step()
    assert held.running.wait(DEADLINE)
    with gpu.stream(gpu.Stream()):
        (graph := gpu.CUDAGraph()).capture_begin()
        held.ended.set()
        assert training.reply().stored
        graph.capture_end()
