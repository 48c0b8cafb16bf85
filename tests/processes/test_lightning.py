"""An unchanged Lightning script, against undisturbed runs under torchrun."""

import csv
import subprocess
import sys

import pytest
import torch
from support.launching import (
    OLDER_LIGHTNING,
    ROOT,
    RunningLauncher,
    fault,
    in_turn,
    launch,
    manifest,
    train,
    training_arguments,
    write_script,
)

from safelaunch.export import assemble, save_file

MANY = ["--max-restarts=20"]


@pytest.fixture
def reference(undisturbed):
    return lambda **config: undisturbed("lit.py", launcher="torchrun", **config)


def fit(directory, **config):
    return train(directory, "lit.py", **config)


@pytest.mark.parametrize(
    ("kind", "package"),
    [("exception", "lightning.pytorch"), pytest.param("kill", "pytorch_lightning", marks=pytest.mark.slow)],
)
def test_faults_anywhere_resume_exactly_in_the_same_logs(tmp_path, reference, kind, package):
    # An epoch is four steps of two batches each, and early stopping ends the fourth epoch.
    faults = in_turn(
        fault(kind, 1, 2),
        fault(kind, 0, 3, "first_batch"),
        fault(kind, 1, 4, "validation"),
        fault(kind, 1, 5, "first_batch"),
        fault(kind, 0, 8),
        fault(kind, 1, 8, "epoch_end"),
        fault(kind, 0, 9, "first_batch"),
        fault(kind, 0, 16, "validation"),
    )
    result = fit(tmp_path, flags=MANY, faults=faults, package=package, progress_bar=True).succeeded()

    assert result.finals() == reference()
    assert result.notes("step") == list(range(1, 17))
    assert [entry[0] for entry in result.notes("diary")[0]] == ["start", "validated", "end"] * 4 + ["done"]
    for attempt, planted in enumerate(faults):
        report = result.report(attempt)
        assert report["root_cause"]["rank"] == planted["rank"]
        assert (report["recovery"]["steps_lost"], report["recovery"]["exact"]) == (0, True)
    assert [path.name for path in (tmp_path / "lightning_logs").iterdir()] == ["version_0"]
    assert [str(path) for path in tmp_path.glob("lightning_logs/*/checkpoints/*")] == result.notes("best")
    if kind == "exception":  # a killed rank 0 takes its unwritten rows along
        with open(tmp_path / "lightning_logs/version_0/metrics.csv") as file:
            assert [int(row["step"]) for row in csv.DictReader(file) if row["loss_step"]] == list(range(16))


@pytest.mark.slow
def test_the_save_on_exception_deadlock_under_torchrun(tmp_path):
    config = {"on_exception": True, "timeout": 4, "faults": [fault("exception", 1, 3)]}
    result = fit(tmp_path, launcher="torchrun", **config)
    assert result.status == 1
    # Nothing surfaced until the group timed out, and then as the context of the barrier's error.
    assert "Timed out waiting 4000ms" in result.stderr
    assert "in save_checkpoint" in result.stderr and "barrier" in result.stderr


@pytest.mark.parametrize("kind", ["exception", pytest.param("kill", marks=pytest.mark.slow)])
@pytest.mark.skipif(OLDER_LIGHTNING, reason="its ModelCheckpoint may lack save_on_exception")
def test_the_files_asked_for_on_exception_appear_with_the_consistent_step(tmp_path, reference, kind):
    config = {"on_exception": True, "model_checkpoint": {"save_on_exception": True}, "own_handler": True}
    failed = fit(tmp_path, flags=["--max-restarts=0"], faults=[fault(kind, 1, 7)], **config)
    assert failed.status == 1
    assert failed.report()["root_cause"]["rank"] == 1
    assert failed.stderr.count("ValueError: planted") == (kind == "exception")

    files = [tmp_path / "on_exception.ckpt", tmp_path / "lightning_logs/version_0/checkpoints/epoch=1-step=6.ckpt"]
    for path in [*files, tmp_path / "own.ckpt"] if kind == "exception" else files:
        saved = torch.load(path, weights_only=True)
        assert (saved["global_step"], saved["epoch"], saved["batches"]) == (6, 1, 12)
        assert saved["state_dict"]["net.1.num_batches_tracked"] == 12  # the live one had counted two batches more
    # The run's own checkpoint wins over the file that OnExceptionCheckpoint makes Lightning pick.
    assert fit(tmp_path, **config).succeeded().finals() == reference()


@pytest.mark.slow
def test_the_exception_is_shown_and_the_job_goes_on_though_a_hook_hangs(tmp_path, reference):
    faults = [fault("exception", 1, 3), fault("hang", 1, where="on_exception")]
    with RunningLauncher(tmp_path, training_arguments(tmp_path, "lit.py", faults=faults)) as job:
        job.await_output("hanging")
        assert "ValueError: planted" in job.stderr()
        assert job.wait().succeeded().finals() == reference()


@pytest.mark.slow
def test_two_optimizers_never_resume_from_between_their_updates(tmp_path, reference):
    config = {"manual": True, "trainer": {"max_epochs": 2}}
    faults = in_turn(fault("exception", 0, 6, "first_batch"), fault("exception", None, 12, "between"))
    result = fit(tmp_path, faults=faults, **config).succeeded()
    assert result.finals() == reference(**config)
    assert [result.report(attempt)["recovery"]["resume_step"] for attempt in range(2)] == [4, 4]


@pytest.mark.skipif(OLDER_LIGHTNING, reason="it has no WeightAveraging")
@pytest.mark.slow
def test_validation_with_averaged_weights_loses_nothing(tmp_path, reference):
    config = {"averaging": True, "trainer": {"val_check_interval": 4, "max_steps": 10}}
    faults = in_turn(fault("exception", 1, 2, "validation"), fault("kill", 0, 4, "validation"), fault("kill", 1, 7))
    result = fit(tmp_path, faults=faults, **config).succeeded()
    assert result.finals() == reference(**config)
    assert [result.report(attempt)["recovery"]["resume_step"] for attempt in range(3)] == [2, 4, 6]
    assert result.notes("step") == sorted(set(result.notes("step")))


@pytest.mark.slow
def test_the_second_fit_resumes_without_the_first(tmp_path, reference):
    result = fit(tmp_path, twice=True, second_faults=[fault("kill", 1, 6)]).succeeded()
    assert result.finals() == reference(twice=True)
    assert result.notes("step") == [1, 2, 3, 4, *range(1, 17)]
    assert sorted(path.name for path in (tmp_path / "lightning_logs").iterdir()) == ["version_0", "version_1"]


@pytest.mark.slow
def test_random_loader_workers_get_one_warning_or_are_seeded_on_request(tmp_path, undisturbed):
    config = {"loader": {"num_workers": 1, "persistent_workers": True}, "trainer": {"max_epochs": 2}}
    plain = fit(tmp_path / "plain", faults=[fault("exception", 1, 3)], **config).succeeded()
    assert plain.stderr.count("after a resume the rest of the epoch gets other random numbers") == 1
    assert plain.report()["recovery"]["exact"] is False

    config["by_hand"] = {"seed_batches": True}
    faults = in_turn(fault("exception", 1, 3), fault("kill", 0, 5, "first_batch"))
    assert fit(tmp_path / "seeded", faults=faults, **config).succeeded().finals() == undisturbed("lit.py", **config)


@pytest.mark.slow
def test_an_exported_file_is_an_ordinary_checkpoint(tmp_path):
    fit(tmp_path, flags=["--max-restarts=0"], faults=[fault("exception", 1, 5, "first_batch")])
    launch(tmp_path, "export", "run", "out.ckpt").succeeded()
    assert launch(tmp_path, "export", "run", "out.ckpt").status == 2
    assert b"safelaunch" not in (tmp_path / "out.ckpt").read_bytes()
    (ordinary,) = tmp_path.glob("lightning_logs/version_0/checkpoints/*.ckpt")
    ours, theirs = (torch.load(path, weights_only=True) for path in (tmp_path / "out.ckpt", ordinary))
    assert ours.keys() == theirs.keys()
    torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(*(found["optimizer_states"][0]["state"] for found in (ours, theirs)), rtol=0, atol=0)
    assert (ours["global_step"], ours["hyper_parameters"]) == (4, theirs["hyper_parameters"])

    # Lightning resumes from it, and the new run's own checkpoint then wins over it.
    resumed = fit(tmp_path / "next", ckpt_path=str(tmp_path / "out.ckpt"), faults=[fault("kill", 0, 10)]).succeeded()
    assert resumed.notes("step", 1) == list(range(5, 17))


def test_an_error_that_every_rank_catches_is_left_alone(tmp_path):
    result = fit(tmp_path, catch=True, own_handler=True, faults=[fault("exception", None, 3)]).succeeded()
    assert result.notes("step") == [1, 2]
    assert torch.load(tmp_path / "own.ckpt")["global_step"] == 2


def test_the_switch_turns_it_off(tmp_path):
    result = fit(tmp_path, flags=["--no-lightning"], faults=[fault("exception", 1, 3)])
    assert (result.status, result.checkpoints()) == (1, [])
    assert result.report()["root_cause"]["message"] == "ValueError: planted at last_batch"


def test_without_the_agent_the_callback_shows_the_error_and_stays_out_of_the_barrier(tmp_path):
    faults = [fault("exception", 1, 3), fault("announce", 1, where="on_exception")]
    result = fit(tmp_path, launcher="torchrun", on_exception=True, by_hand={}, faults=faults)
    assert result.status == 1 and "reached on_exception" in result.stdout
    assert "safelaunch: rank 1 failed in step 3\nTraceback" in result.stderr
    assert torch.load(tmp_path / "on_exception.ckpt")["global_step"] == 2


def test_outside_safelaunch_it_adds_nothing():
    code = """
import sys, lightning
trainer = lightning.Trainer(logger=False)
print([name for name in sys.modules if name.startswith("safelaunch")], type(trainer)._run.__module__)
print(hasattr(type(trainer)._run, "__wrapped__"), any("Safe" in type(c).__name__ for c in trainer.callbacks))
"""
    lines = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd="/").stdout.splitlines()
    assert "lightning_entry" in lines[0] and "lightning_adapter" not in lines[0]
    assert lines[1] == "False False"


SMALL = """
    import os
    import torch
    import lightning.pytorch as pl

    class Model(pl.LightningModule):
        def __init__(self, rate: float = 0.1):
            super().__init__()
            self.layer, self.rate = torch.nn.Linear(1, 1), rate

        def training_step(self, batch):
            if (self.global_step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (6, "0"):
                raise ValueError("planted")
            self.log("score", float(self.global_step))  # the first epoch's is the best
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.rate)

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.ones(4, 1))
"""


@pytest.mark.fresh_workers  # so that the template audits every import
def test_lightning_cli(tmp_path):
    script = write_script(
        tmp_path, SMALL + "\n    from lightning.pytorch.cli import LightningCLI\n    LightningCLI(Model)\n"
    )
    result = launch(tmp_path, script, "fit", "--trainer.max_epochs=3", "--model.rate=0.2").succeeded()
    assert "resumed at step 6" in result.stderr and "starting workers cold" not in result.stderr
    (version,) = (tmp_path / "lightning_logs").iterdir()
    assert "rate: 0.2" in (version / "config.yaml").read_text()
    assert [path.name for path in (version / "checkpoints").iterdir()] == ["epoch=2-step=12.ckpt"]


@pytest.mark.slow
def test_hydras_new_folder_does_not_move_the_logs_or_the_best_checkpoint(tmp_path):
    main = """
    import hydra

    @hydra.main(version_base=None)
    def main(_):
        best = pl.callbacks.ModelCheckpoint("checkpoints", monitor="score")
        loggers = [pl.loggers.CSVLogger("."), pl.loggers.WandbLogger(offline=True)]
        loggers[0].log_hyperparams({"used": "before fit"})
        pl.Trainer(max_epochs=3, callbacks=[best], logger=loggers, enable_progress_bar=False).fit(Model())
        print("best", best.best_model_path, best.best_model_score.item(), loggers[1].version)

    main()
    """
    folder = "hydra.run.dir=outputs/${oc.env:TORCHELASTIC_RESTART_COUNT}"
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    # An exception that is slow to surface is taken for caught, and then announced once more.
    agent = "from safelaunch.launcher import cli; from safelaunch.launcher.leader import shutdown; "
    agent += "shutdown._SURFACE_SECONDS = 300; cli.main()"
    arguments = write_script(tmp_path, SMALL + main), folder, "hydra.job.chdir=true"
    result = launch(tmp_path, "-c", agent, *arguments, launcher="python", env=quiet).succeeded()
    path, score, run_id = result.stdout.partition("best ")[2].split()[:3]
    assert (path, score) == (str(tmp_path / "outputs/0/checkpoints/epoch=0-step=4.ckpt"), "3.0")
    assert result.stderr.count("safelaunch: rank 0") == 1 and "ValueError: planted" in result.stderr
    assert not list(tmp_path.glob("outputs/1/*/version_*"))
    assert {found.name for found in tmp_path.rglob("*.wandb")} == {f"run-{run_id}.wandb"}


def test_what_cannot_be_protected_or_positioned_gets_one_warning(tmp_path):
    main = """
    class Unknown(pl.strategies.ParallelStrategy):
        root_device = torch.device("cpu")
        model_to_device = barrier = lambda *args, **kwargs: None
        reduce = broadcast = all_gather = lambda self, value, *args, **kwargs: value

    pl.Trainer(max_epochs=1, logger=False, enable_checkpointing=False).fit(Model(), iter(torch.ones(2, 1)))
    pl.Trainer(max_epochs=3, logger=False, enable_checkpointing=False, strategy=Unknown()).fit(Model())
    """
    result = launch(tmp_path, "--run-dir=run", "--max-restarts=0", write_script(tmp_path, SMALL + main))
    assert result.stderr.count("the training data (tuple_iterator) is an iterator that can be read only once") == 1
    assert result.stderr.count("safelaunch cannot protect Unknown yet") == 1
    assert result.report()["root_cause"]["message"] == "ValueError: planted"


@pytest.mark.slow
def test_protect_takes_what_fabric_sets_up(tmp_path):
    script = """
        import os, sys
        import torch
        from lightning.fabric import Fabric
        from safelaunch.handlers import ResumableLoader, protect
        fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        fabric.seed_everything(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
        model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
        loader = ResumableLoader(fabric.setup_dataloaders(torch.utils.data.DataLoader(torch.randn(8, 2), shuffle=True)))
        guard = protect(model=model, optimizer=optimizer, loader=loader)
        for epoch in range(loader.epoch, 3):
            for batch in loader:
                loss = model(batch).sum()
                assert (guard.step, fabric.global_rank, guard.resumed) != (int(sys.argv[1]), 1, False)
                fabric.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
                guard.commit()
        fabric.print([parameter.tolist() for parameter in model.parameters()])
    """
    faulty, whole = (launch(tmp_path, "--nproc-per-node=2", write_script(tmp_path, script), step) for step in (6, -1))
    assert "resumed at step 6" in faulty.stderr
    assert faulty.succeeded().stdout == whole.succeeded().stdout != ""


@pytest.mark.slow
def test_the_example(tmp_path):
    example = ROOT / "examples/lightning_train.py"
    assert "import safelaunch" not in example.read_text() and "from safelaunch" not in example.read_text()
    result = launch(tmp_path, "--nproc-per-node=2", "--run-dir=run", example, "--steps=12", "--fail-at=7").succeeded()
    assert "resumed at step 6" in result.stderr
    assert manifest(result.checkpoints()[-1])["step"] == 12


@pytest.mark.parametrize("average", [False, True], ids=["fine-tuning", "stochastic averaging"])
@pytest.mark.slow
def test_common_idioms_resume_exactly(tmp_path, average):
    faults = in_turn(
        fault("exception", 0, 3, "step"), fault("kill", 0, 11, "step"), fault("exception", 0, 12, "validation")
    )
    config = {"script": "lit_idioms.py", "ranks": 1, "average": average}
    result = train(tmp_path, flags=["--snapshot-every=1steps"], faults=faults, **config).succeeded()
    assert [result.report(attempt)["recovery"]["resume_step"] for attempt in range(3)] == [2, 10, 12]
    save_file(assemble(result.checkpoints()[-1]).contents, tmp_path / "out.ckpt")
    whole = train(tmp_path / "whole", flags=["--no-lightning"], load=str(tmp_path / "out.ckpt"), **config)
    assert result.finals() == whole.succeeded().finals()
