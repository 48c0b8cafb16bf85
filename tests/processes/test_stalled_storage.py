"""Failures are recovered while no call on the run directory returns."""

import json
import re

import pytest
from support.launching import fault, training_arguments, write_script
from support.slow_storage import launch_with_stall

from .test_still_files import LAYER, bytes_on_disk, check_with_torch
from .test_two_agents import static, together

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is")]


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_two_restarts_need_no_storage_and_all_is_written_when_it_returns(tmp_path, undisturbed, layout):
    """Under FSDP the second restart is from a snapshot. The frozen base is still stored once."""
    faults = [
        fault("announce", 0, 1, "forward"),
        fault("wait", None, 5, "forward"),
        fault("exception", 0, 6, "forward"),
        fault("kill", 1, 8, "forward", attempt=1),
        fault("announce", 0, 9, "forward", attempt=2),
    ]
    flags = ["--checkpoint-every=4steps", "--snapshot-every=1steps", "--keep-checkpoints=99"]
    arguments = training_arguments(tmp_path, "frozen.py", flags=flags, layout=layout, steps=9, faults=faults)

    def nothing_is_written():
        assert [path.name[:14] for path in tmp_path.glob("run/checkpoints/*")] == ["step-000000004"]

    result = launch_with_stall(tmp_path, arguments, lambda job: job.await_event("checkpoint"), nothing_is_written)
    assert result.succeeded().finals() == undisturbed("frozen.py", layout=layout, steps=9)
    assert re.findall(r"saved step (\d)", result.stderr) == ["5", "7", "9"]
    check_with_torch(result)
    assert 4 * LAYER < bytes_on_disk(result) < 5 * LAYER
    for file in (result.run_dir / "failures/attempt-0/rank-0.json", *result.run_dir.glob("logs/*/attempt_0/0/*")):
        assert "planted at forward" in json.loads(file.read_text())["message"]["message"]
    assert len(list(result.run_dir.glob("logs/*/attempt_*/0"))) == 3


def test_a_lightning_fit_finds_its_logs_again_without_the_storage(tmp_path, undisturbed):
    faults = [
        fault("announce", 0, 1),
        fault("wait", None, 2),
        fault("exception", 1, 6),
        fault("announce", 0, 7, attempt=1),
    ]
    result = launch_with_stall(tmp_path, training_arguments(tmp_path, "lit.py", faults=faults)).succeeded()
    assert result.finals() == undisturbed("lit.py", launcher="torchrun")
    assert [path.name for path in (tmp_path / "lightning_logs").iterdir()] == ["version_0"]


NOTES = """
    import os, pathlib, torch.distributed as dist
    from safelaunch.handlers.control import run_files
    dist.init_process_group("gloo")
    path = pathlib.Path(os.environ["SAFELAUNCH_RUN_DIR"], "note")
    print("found", found := run_files.read(path), flush=True)
    dist.barrier()
    if found is None and dist.get_rank() == 1:
        run_files.write(path, b"news")
        path.unlink()
        raise ValueError
    dist.barrier()
"""


def test_every_node_remembers_what_a_rank_on_one_has_written(tmp_path):
    script = write_script(tmp_path, NOTES)
    for result in together(tmp_path, *([*flags, "--run-dir=run", "--max-restarts=1", script] for flags in static())):
        assert result.succeeded().stdout.splitlines() == ["found None", "found b'news'"]
