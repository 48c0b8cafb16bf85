"""A torch or a Lightning whose private names have moved gets one clear message, and status 2."""

import pytest
from support.launching import RunningLauncher, launch, write_script

AGENT = "import torch.distributed.elastic.agent.server.api as api; {}; from safelaunch.launcher import cli; cli.main()"


@pytest.mark.parametrize(
    "change",
    [
        "del api.SimpleElasticAgent._assign_worker_ranks",  # an override of ours would never be called
        pytest.param("del api.SimpleElasticAgent._initialize_workers", marks=pytest.mark.slow),
        pytest.param("del api.RunResult", marks=pytest.mark.slow),
    ],
)
def test_in_the_agent(tmp_path, change):
    with RunningLauncher(tmp_path, ["-c", AGENT.format(change), write_script(tmp_path, "")], "python") as job:
        result = job.wait()
    assert result.status == 2 and "safelaunch knows torch 2.9" in result.stderr and "Traceback" not in result.stderr
    assert change.rpartition(".")[2] in result.stderr


@pytest.mark.slow
def test_the_scripts_own_bad_import_is_not_taken_for_one(tmp_path):
    result = launch(tmp_path, write_script(tmp_path, "from torch._six import inf"))
    assert result.status == 1 and "ModuleNotFoundError" in result.stderr and "safelaunch knows" not in result.stderr


@pytest.mark.slow
def test_in_a_worker(tmp_path):
    script = """
        import lightning.pytorch as pl
        from lightning.pytorch.demos.boring_classes import BoringModel
        from lightning.pytorch.loops import fit_loop

        del fit_loop._FitLoop
        pl.Trainer(accelerator="cpu", max_steps=1).fit(BoringModel())
    """
    result = launch(tmp_path, write_script(tmp_path, script))
    assert result.status == 2 and "_FitLoop" in result.stderr and "or add --no-lightning" in result.stderr


@pytest.mark.slow
def test_the_scripts_own_bad_import_of_torch_is_its_own_error(tmp_path):
    result = launch(tmp_path, write_script(tmp_path, "import torch\nimport torch.no_such_module\n"))
    assert result.status == 1 and "lacks something private" not in result.stderr
    assert "ModuleNotFoundError: No module named 'torch.no_such_module'" in result.stderr
