"""A fit that goes back and passes over batches must be the fit whose sampler left them out."""

import itertools
import types

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from support.in_process_job import InProcessJob, InProcessRank
from torch.utils.data import DataLoader, IterableDataset

from safelaunch import messages as m
from safelaunch.handlers import SafeLaunchCallback
from safelaunch.handlers.control import remarks
from safelaunch.handlers.failure import capture
from safelaunch.handlers.resume import lineage

pytestmark = pytest.mark.filterwarnings("ignore")

BATCHES = 6


class Stream(IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return iter(self.values)


class Values:
    def __init__(self, values, loaded):
        self.values, self.loaded = values, loaded

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        self.loaded.append(int(self.values[index]))
        return self.values[index]


class Model(pl.LightningModule):
    """Batch number n of the whole fit holds the value n."""

    def __init__(self, data, left_out=()):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
        self.data, self.left_out, self.events, self.loaded = data, left_out, [], []

    def train_dataloader(self):
        numbers = range(self.current_epoch * BATCHES, (self.current_epoch + 1) * BATCHES)
        values = [torch.tensor([float(number)]) for number in numbers if number not in self.left_out]
        if self.data == "stream":
            return DataLoader(Stream(values))
        if self.data == "combined":
            others = [torch.tensor([float(number % BATCHES % 4)]) for number in numbers if number not in self.left_out]
            # With a generator of its own, the shorter one draws no global seed each time that it starts again.
            cycled = DataLoader(others if self.left_out else others[:4], generator=torch.Generator())
            return CombinedLoader([DataLoader(values), cycled], "max_size_cycle")
        return DataLoader(Values(values, self.loaded))

    def val_dataloader(self):
        return DataLoader(torch.ones(2, 1))

    def training_step(self, batch, batch_idx):
        batch = batch[0] + batch[1] / 10 if self.data == "combined" else batch
        self.events.append((self.current_epoch, batch_idx, round(batch.item(), 1)))
        return self.net(batch / 10).square().mean()

    def validation_step(self, batch, batch_idx):
        self.events.append(("validation", self.global_step, batch_idx))
        self.log("loss", self.net(batch).sum())

    def on_train_epoch_end(self):
        self.events.append(("end", self.current_epoch))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01, 0.9)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["events"] = self.events

    def on_load_checkpoint(self, checkpoint):
        self.events = checkpoint["events"]


class Rank(InProcessRank):
    """It saves each commit, and says how many batches had been used."""

    def __init__(self, job, checkpoint):
        super().__init__(job, 0, checkpoint)
        self.job, self.commits = job, []

    def update_census(self):
        fit = vars(self.trainer)["_safelaunch"]
        if self.saves(fit._progress.phase, self.holder.step):
            self.commits.append((self.job.save(next(self.sequence)), self.holder.batches_used))

    def finish(self):
        pass


@pytest.fixture
def fit(tmp_path, monkeypatch):
    monkeypatch.setenv("SAFELAUNCH_RUN_DIR", str(tmp_path))
    monkeypatch.setattr(remarks, "_remarks", set())
    sequence = itertools.count(1)

    def fit(
        data="sized", left_out=(), checkpoint=None, skip=0, saves=lambda phase, step: False, model=Model, **options
    ):
        job = InProcessJob(tmp_path, checkpoint)
        job.ranks.append(rank := Rank(job, checkpoint))
        monkeypatch.setattr(capture, "attach", lambda: types.SimpleNamespace(protection=rank))
        monkeypatch.setattr(lineage, "begin", lambda *_: lineage.ProtectCall(0, checkpoint, b"", skip))
        torch.manual_seed(0)
        rank.model, rank.saves, rank.sequence = model(data, left_out), saves, sequence
        rank.trainer = pl.Trainer(
            accelerator="cpu",
            callbacks=[] if left_out else [SafeLaunchCallback()],
            reload_dataloaders_every_n_epochs=1,
            num_sanity_val_steps=0,
            **dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"), False),
            **{"max_epochs": 3, **options},
        )
        rank.trainer.fit(rank.model)
        rank.outcome = rank.model.events, [p.tolist() for p in rank.model.parameters()], rank.trainer.global_step
        return rank

    yield fit
    assert not [text for text in remarks._remarks if "not exact" in text]


CASES = {
    "plain": {},
    "accumulating": {"accumulate_grad_batches": 2},
    "validating every 2 batches": {"val_check_interval": 2, "check_val_every_n_epoch": None},
    "up to a step": {"max_steps": 9, "max_epochs": -1, "check_val_every_n_epoch": 2},
    "stream": {"data": "stream", "accumulate_grad_batches": 2},
    "combined": {"data": "combined"},
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("thorough", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_skip_and_each_resume_after_it_give_the_fit_without_those_batches(fit, name, thorough):
    options = CASES[name]
    commits = [(None, 0), *fit(saves=lambda phase, step: step <= 7, **options).commits]
    # From the start, in mid-epoch, up to the epoch's end, over it, and from each commit that lies at that end.
    wanted = {(0, 1), (2, 3), (4, 2), (4, 3), (6, 2)} if thorough else {(4, 3)}
    assert {used for used, _ in wanted} <= {used for _, used in commits}
    for (checkpoint, used), skip in itertools.product(commits, range(1, 4)):
        if (used, skip) in wanted:
            expected = fit(left_out=range(used, used + skip), **options).outcome
            first_two = iter((True, True))
            run = fit(checkpoint=checkpoint, skip=skip, saves=lambda *_, due=first_two: next(due, False), **options)
            assert run.outcome == expected, (used, skip)
            for later, _ in run.commits:
                assert fit(checkpoint=later, **options).outcome == expected, (used, skip, later)


def test_an_epoch_that_is_passed_over_still_ends_and_nothing_of_it_is_loaded(fit):
    ((checkpoint, _),) = fit(saves=lambda phase, step: step == 4).commits
    run = fit(checkpoint=checkpoint, skip=12, saves=lambda phase, step: phase == "epoch")
    validation = [("validation", 4, 0), ("validation", 4, 1)]
    assert run.model.events[4:-3] == [*validation, ("end", 0), *validation, ("end", 1), (2, 0, 16), (2, 1, 17)]
    assert (run.model.loaded, run.trainer.optimizers[0].param_groups[0]["lr"]) == ([16, 17], 0.01 / 8)
    assert [said.said for said in run.said if isinstance(said, m.Checked)] == [
        "",
        "passed over 12 batches of the training data, from epoch 0, index 4 to epoch 2, index 3",
    ]
    assert [used for _, used in run.commits] == [0, 0, 2]
    assert fit(checkpoint=run.commits[0][0]).outcome == run.outcome


def test_a_validation_at_a_fraction_of_the_epoch_keeps_its_place_in_the_data(fit):
    events = fit(skip=1, val_check_interval=0.5, max_epochs=1).model.events
    assert [step for kind, step, batch in events[:-1] if (kind, batch) == ("validation", 0)] == [2, 5]


def test_a_limited_epoch_is_passed_over_only_up_to_its_limit(fit):
    events = fit(skip=5, limit_train_batches=4, limit_val_batches=0, max_epochs=2).model.events
    assert events == [("end", 0), (1, 0, 7), (1, 1, 8), (1, 2, 9), ("end", 1)]


def test_a_step_that_fetches_for_itself(fit):
    class Fetching(Model):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0], None)

    assert fit(model=Fetching, skip=2).outcome == fit(model=Fetching, left_out=range(2)).outcome


def test_a_skip_beyond_the_end_of_the_fit_is_said(fit):
    assert fit(skip=20).trainer.global_step == 0
    assert any("with 2 of its batches still to pass over" in text for text in remarks._remarks)
