"""The same promises on real GPUs. Ranks share a GPU through gloo; NCCL needs one each."""

import pytest
import torch
from support.in_process_job import InProcessJob
from support.launching import ROOT, fault, in_turn, launch, train
from torch import nn

pytestmark = [pytest.mark.fresh, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
NCCL = pytest.param("nccl", marks=pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs"))


@pytest.mark.parametrize("backend", ["gloo", NCCL])
def test_faults_resume_exactly(tmp_path, undisturbed, backend):
    config = {"device": "cuda", "backend": backend}
    faults = in_turn(fault("exception", 1, 3), fault("kill", 0, 6), fault("segfault", 1, 9))
    waiting = {"SAFELAUNCH_WAIT_AT_COMMIT": "1"}  # or a kill may come before the device has finished the step before
    result = train(tmp_path, faults=faults, env=waiting, **config).succeeded()
    assert result.finals() == undisturbed(**config)
    assert [result.report(attempt)["recovery"]["resume_step"] for attempt in range(3)] == [2, 5, 8]
    assert "starting workers cold" not in result.stderr


def test_a_rescue_does_not_wait_for_the_training_stream(tmp_path):
    job, model = InProcessJob(tmp_path), nn.Linear(4096, 4096).cuda()
    job.protect(model=model).commit()
    torch.cuda._sleep(40_000_000_000)  # cycles: longer than any rescue of 64 MiB
    busy = torch.cuda.current_stream().record_event()
    saved = job.save()
    assert not busy.query()
    InProcessJob(tmp_path, saved).protect(model=(restored := nn.Linear(4096, 4096).cuda()))
    assert torch.equal(restored.weight, model.weight)


def test_the_example_runs_on_a_gpu(tmp_path):
    result = launch(tmp_path, ROOT / "examples/train.py", "--device=cuda", "--fault=exception:0:25").succeeded()
    assert "resumed at step 24" in result.stderr and "done: 60 steps" in result.stdout
