"""The ordering rules for a GPU, on a simulated one: work is queued, and happens only when something waits for it."""

import subprocess
import threading

import pytest
import torch
from support.in_process_job import InProcessJob
from support.launching import SCRIPTS
from support.network import need
from support.simulated_device import POOL_STREAMS, Blocked, Group, Simulated, stuck_in
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from safelaunch.handlers.state import devices, driver


class Queued(torch.optim.Optimizer):
    def __init__(self, model, gpu):
        super().__init__(model.parameters(), {})
        self.weight, self.gpu = model.weight.data, gpu

    def step(self):
        self.gpu.launch(lambda: self.weight.add_(1))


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
    guard.settle()
    return job, gpu, model, optimizer, guard


def test_a_rank_whose_gradients_never_arrive_stays_clean_and_is_rescued_without_a_kernel(training, tmp_path):
    job, gpu, model, optimizer, _ = training
    gpu.launch(all_reduce := Blocked())
    allocations = gpu.allocations
    with stuck_in(optimizer.step, all_reduce):
        assert not job.ranks[0].gate.updating
        with Kernels(model.weight) as kernels:
            saved = job.save()
    assert kernels.seen == {"copy_.default"}
    assert gpu.allocations == allocations
    InProcessJob(tmp_path, saved).protect(
        model=(restored := nn.Linear(50, 50, bias=False)), optimizer=Queued(restored, gpu)
    )
    assert restored.weight.eq(1).all()


def test_a_notice_during_the_wait_keeps_the_update_out(training):
    job, gpu, _, optimizer, _ = training
    gate, waiting = job.ranks[0].gate, threading.Event()
    wait = gate._changed.wait
    gate._changed.wait = lambda: (waiting.set(), wait())
    gpu.launch(all_reduce := Blocked())
    with stuck_in(optimizer.step, all_reduce):
        gate.close()
        all_reduce.ended.set()
        assert waiting.wait(60)
        assert (gate.updating, gpu.training.queue) == (False, [])
        gate.allow(2)
    assert gate.updating


def test_gradients_that_an_abort_released_are_never_applied(training, monkeypatch):
    job, gpu, model, optimizer, _ = training
    gpu.launch(Group(gpu).join(monkeypatch).abort)
    with pytest.raises(RuntimeError, match="aborted"):
        optimizer.step()
    assert job.plan().step == 1 and model.weight.eq(1).all()


def test_a_device_error_takes_the_rank_out_of_the_rescue(training):
    job, gpu, *_ = training

    def broken(host, source):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nmore")

    gpu.copy_to_host = broken
    assert "had a device error (CUDA error: an illegal memory access was encountered)" in job.plan().reason


def test_a_rescue_gets_past_callbacks_that_hold_every_stream_of_the_pool(training):
    job, gpu, *_ = training

    def waits_for_a_collective():
        raise RuntimeError("the rescue waited for a callback")

    for _ in range(POOL_STREAMS):
        gpu.Stream().launch(waits_for_a_collective)
    assert job.save().exists()


def test_the_simulated_device_runs_late_and_counts_its_waits():
    gpu, values = Simulated(), torch.zeros(4)
    with gpu.running():
        doubled = values.add_(1) * 2
    assert values.eq(0).all() and doubled.isnan().all()
    with gpu.running():
        assert (doubled.sum().item(), doubled.cpu().tolist()) == (8, [2] * 4)
        with gpu.graph(graph := gpu.CUDAGraph()):
            values.add_(1)
            with pytest.raises(RuntimeError, match="capturing"):
                values.cpu()
        graph.replay()
        graph.replay()
        assert values.tolist() == [3] * 4
    assert [wait.what for wait in gpu.synchronisations][:2] == ["_local_scalar_dense.default", "cpu"]


def test_our_stream_is_non_blocking_and_in_the_devices_own_context(tmp_path, monkeypatch):
    need("cc")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "driver.so", SCRIPTS / "fake_driver.c"], check=True)
    monkeypatch.setattr(driver, "LIBRARY", str(tmp_path / "driver.so"))
    assert [driver.create_stream(index) - (1 << 40) for index in (0, 3)] == [1, 16 * 3 + 1]
    with pytest.raises(OSError, match="cuDeviceGet gave error 101"):
        driver.create_stream(8)


def test_without_the_driver_a_rescue_takes_a_stream_of_torch_and_says_so(tmp_path, monkeypatch):
    job, gpu, said = InProcessJob(tmp_path), Simulated(), []
    monkeypatch.setattr(devices, "remark", said.append)
    monkeypatch.setattr(driver, "LIBRARY", str(tmp_path / "absent.so"))
    gpu.create_stream = lambda device: driver.create_stream(0)
    job.protect(gpu, model=nn.Linear(1, 1)).commit()
    assert job.save().exists() and "must share a stream" in said[0]
