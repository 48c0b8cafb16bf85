"""The ordering rules for a GPU, on a simulated one: work is queued, and happens only when something waits for it."""

import contextlib
import threading

import pytest
import torch
from support.in_process_job import InProcessJob
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from safelaunch.handlers import torch_adapter
from safelaunch.handlers.state import devices
from safelaunch.launcher.saving.coverage import Uncovered


class Stream:
    def __init__(self, device=None):
        self.queue = []

    def record_event(self):
        return self

    def synchronize(self):
        while self.queue:
            self.queue[0]()
            self.queue.pop(0)


class Simulated(devices.Devices):
    """Treats host tensors as a device's, and is its own `torch.cuda`."""

    Stream = Stream

    def __init__(self):
        super().__init__()
        self.training, self.allocations, self._local = Stream(), 0, threading.local()

    def is_remote(self, tensor):
        return True

    def runtime(self, device):
        return self

    def device(self, device):
        return contextlib.nullcontext()

    def current_stream(self, device=None):
        return getattr(self._local, "stream", self.training)

    @contextlib.contextmanager
    def stream(self, stream):
        self._local.stream = stream
        yield
        del self._local.stream

    def allocate_staging(self):
        self.allocations += 1
        return torch.full((devices.STAGING_BYTES,), 255, dtype=torch.uint8)

    def copy_to_host(self, host, source):
        self.current_stream().queue.append(lambda: host.copy_(source))


class Queued(torch.optim.Optimizer):
    def __init__(self, model, gpu):
        super().__init__(model.parameters(), {})
        self.weight, self.gpu = model.weight.data, gpu

    def step(self):
        self.gpu.training.queue.append(lambda: self.weight.add_(1))


class Blocked:
    """A kernel that runs until the test lets it end, like a collective whose peer is missing."""

    def __init__(self):
        self.running, self.ended = threading.Event(), threading.Event()

    def __call__(self):
        self.running.set()
        self.ended.wait()


class Kernels(TorchDispatchMode):
    """Notes the operations that compute on `tensor`'s memory."""

    def __init__(self, tensor):
        super().__init__()
        self.address, self.seen = tensor.untyped_storage().data_ptr(), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [t for t in torch.utils._pytree.tree_leaves(args) if isinstance(t, torch.Tensor)]
        if not function.is_view and any(t.untyped_storage().data_ptr() == self.address for t in tensors):
            self.seen.add(function.__name__)
        return function(*args, **(kwargs or {}))


@pytest.fixture
def training(tmp_path, monkeypatch):
    """One step is committed, which has set every weight to 1."""
    monkeypatch.setattr(devices, "STAGING_BYTES", 4096)  # less than the weight
    job, gpu, model = InProcessJob(tmp_path), Simulated(), nn.Linear(50, 50, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = Queued(model, gpu)
    guard = job.protect(gpu, model=model, optimizer=optimizer)
    optimizer.step()
    guard.commit()
    return job, gpu, model, optimizer, guard


@contextlib.contextmanager
def running(work, kernel):
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    assert kernel.running.wait(60)
    yield thread
    kernel.ended.set()
    thread.join(60)
    assert not thread.is_alive()


def test_a_rank_whose_gradients_never_arrive_stays_clean_and_is_rescued_without_a_kernel(training, tmp_path):
    job, gpu, model, optimizer, _ = training
    gpu.training.queue.append(all_reduce := Blocked())
    with running(optimizer.step, all_reduce):
        assert not job.ranks[0].gate.updating
        with Kernels(model.weight) as kernels:
            saved = job.save()
    assert kernels.seen == {"copy_.default"}
    assert gpu.allocations == 1
    InProcessJob(tmp_path, saved).protect(
        model=(restored := nn.Linear(50, 50, bias=False)), optimizer=Queued(restored, gpu)
    )
    assert restored.weight.eq(1).all()


def test_a_notice_during_the_wait_keeps_the_update_out(training):
    job, gpu, _, optimizer, _ = training
    gate, waiting = job.ranks[0].gate, threading.Event()
    wait = gate._changed.wait
    gate._changed.wait = lambda: (waiting.set(), wait())
    gpu.training.queue.append(all_reduce := Blocked())
    with running(optimizer.step, all_reduce):
        gate.close()
        all_reduce.ended.set()
        assert waiting.wait(60)
        assert (gate.updating, gpu.training.queue) == (False, [])
        gate.allow(2)
    assert gate.updating


def test_a_commit_counts_only_when_the_device_has_done_the_update(training):
    job, gpu, model, optimizer, guard = training
    optimizer.step()
    gpu.training.queue.insert(0, slow := Blocked())
    with running(guard.commit, slow):
        assert isinstance(job.plan(), Uncovered)
        assert job.ranks[0].journal.records()[-1].step == 1
    assert job.plan().step == 2 and model.weight.eq(2).all()


def test_gradients_that_an_abort_released_are_never_applied(training, monkeypatch):
    job, gpu, model, optimizer, _ = training
    gpu.training.queue.append(lambda: monkeypatch.setattr(torch_adapter, "failed_group", lambda: "0"))
    with pytest.raises(RuntimeError, match="aborted"):
        optimizer.step()
    assert job.plan().step == 1 and model.weight.eq(1).all()


def test_a_device_error_takes_the_rank_out_of_the_rescue(training):
    job, gpu, *_ = training

    def broken(host, source):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nmore")

    gpu.copy_to_host = broken
    assert "had a device error (CUDA error: an illegal memory access was encountered)" in job.plan().reason
