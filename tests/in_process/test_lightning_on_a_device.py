"""A fit on a simulated GPU, with a scaler, logged values and a list of outputs."""

import contextlib
import itertools
import types

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from support.in_process_job import InProcessJob, InProcessRank
from support.simulated_device import Simulated
from torch.utils.data import DataLoader

from safelaunch.handlers import SafeLaunchCallback
from safelaunch.handlers.failure import capture
from safelaunch.handlers.integrations import framework_guard
from safelaunch.handlers.resume import lineage

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(pl.LightningModule):
    def __init__(self, before_step):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)
        self.outputs, self.before_step = [], before_step

    def training_step(self, batch, batch_idx):
        self.before_step(batch_idx)
        with torch.autocast("cpu", enabled=False):
            loss = self.net(batch).square().mean()
        self.log("loss", loss, on_step=True, on_epoch=True)
        self.outputs.append(loss.detach())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, 0.9)


def test_a_step_of_a_fit_waits_once_and_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setenv("SAFELAUNCH_RUN_DIR", str(tmp_path))

    def fit(job, before_step=lambda index: None):
        job.ranks.append(rank := InProcessRank(job, 0, job.checkpoint))
        rank.finish = lambda: None
        monkeypatch.setattr(capture, "attach", lambda: types.SimpleNamespace(protection=rank))
        monkeypatch.setattr(lineage, "begin", lambda *_: lineage.ProtectCall(0, job.checkpoint, b""))
        torch.manual_seed(0)
        model, scaler = Model(before_step), torch.amp.GradScaler("cpu", growth_interval=3)
        trainer = pl.Trainer(
            accelerator="cpu",
            max_epochs=1,
            callbacks=[SafeLaunchCallback()],
            plugins=[MixedPrecision("16-mixed", "cpu", scaler)],
            **dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"), False),
        )
        trainer.fit(model, DataLoader(torch.arange(10.0)[:, None] / 10))
        return model.state_dict(), model.outputs, scaler.state_dict(), trainer.callback_metrics["loss_epoch"]

    job, gpu, counts, saved = InProcessJob(tmp_path), Simulated(), [], []

    def count_and_save(index):
        if index == 0:
            running.enter_context(gpu.running())
        counts.append(len(gpu.waits()))
        if index == 8:
            running.close()
            gpu.training.run()
            saved.append(job.save())

    with monkeypatch.context() as patch, contextlib.ExitStack() as running:
        patch.setattr(framework_guard, "Devices", lambda: gpu)
        fit(job, count_and_save)
    assert [after - before for before, after in itertools.pairwise(counts[4:9])] == [1] * 4
    torch.testing.assert_close(fit(InProcessJob(tmp_path, saved[0])), fit(InProcessJob(tmp_path)), rtol=0, atol=0)
