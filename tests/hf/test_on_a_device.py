"""A `Trainer` and an `Accelerator` on a simulated GPU."""

import contextlib
import itertools

import pytest
import torch
from support.in_process_job import InProcessJob
from support.simulated_device import Simulated

from safelaunch.handlers.integrations import framework_guard

from .test_accelerate_in_process import new_accelerator  # noqa: F401
from .test_trainer_places import running  # noqa: F401

pytestmark = pytest.mark.hf


def test_a_step_of_a_trainer_waits_once_and_resumes_exactly(running, tmp_path, monkeypatch):  # noqa: F811
    gpu, counts, jobs, saved = Simulated(), [], [], []
    settings = {"size": 40, "num_train_epochs": 1, "logging_steps": 100, "save_strategy": "no", "optim": "sgd"}

    class Queueing(running.transformers.Trainer):
        def training_step(self, *args, **kwargs):
            if len(counts) == 0:
                queued.enter_context(gpu.running())
            counts.append(len(gpu.waits()))
            if len(counts) == 17:  # two for each step
                queued.close()
                gpu.training.run()
                files = running.shutil.copytree("out", tmp_path / "files")
                saved.append(running.Commit(jobs[0].save(), 0, files))
            return super().training_step(*args, **kwargs)

    def job(*arguments):
        jobs.append(InProcessJob(*arguments))
        return jobs[-1]

    with monkeypatch.context() as patch, contextlib.ExitStack() as queued:
        patch.setattr(framework_guard, "Devices", lambda: gpu)
        patch.setattr(running, "InProcessJob", job)
        whole = running.TrainerRun(tmp_path, saves=0, kind=Queueing, **settings)
    assert [after - before for before, after in itertools.pairwise(counts[8:17:2])] == [1] * 4
    resumed = running.TrainerRun(tmp_path, saved[0], saves=0, kind=Queueing, **settings)
    assert resumed.outcome == whole.outcome == running.TrainerRun(**settings).outcome


def test_the_scaler_of_an_accelerator_costs_no_wait(new_accelerator, tmp_path):  # noqa: F811
    def protect(job, gpu=None):
        accelerator = new_accelerator()
        accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        model = accelerator.prepare(torch.nn.Linear(1, 1))
        return accelerator, job.protect(gpu, model=model), model

    job, gpu = InProcessJob(tmp_path), Simulated()
    accelerator, guard, _ = protect(job, gpu)
    scaler, weight = accelerator.scaler, torch.nn.Parameter(torch.ones(1))
    with gpu.running():
        for _ in range(5):
            gpu.synchronisations.clear()
            scaler.scale(weight.sum()).backward()
            scaler.step(torch.optim.SGD([weight]))
            scaler.update()
            guard.commit()
    assert len(gpu.waits()) == 1
    state = protect(InProcessJob(tmp_path, job.save()))[0].scaler.state_dict()
    assert (state["scale"], state["_growth_tracker"]) == (2.0**18, 1)
