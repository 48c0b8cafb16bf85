"""Which device a worker and its barriers get, and the barrier that needs none."""

import json

import pytest
from support.launching import OLDER_TORCH, SCRIPTS, launch, write_script


def devices(directory, *ways, flags=(), env=None):
    """For each way of starting: each rank's physical device, and the `device_ids` of its three barriers."""
    arguments = ["--nproc-per-node=3", f"--max-restarts={len(ways)}", *flags, SCRIPTS / "fake_gpus.py", *ways]
    lines = sorted(map(json.loads, launch(directory, *arguments, env=env).succeeded().stdout.splitlines()))
    return {way: [tuple(line[2:]) for line in lines if line[0] == way] for way in ways}


def test_each_rank_gets_its_own_device_unless_the_script_chooses(tmp_path):
    found = devices(tmp_path, "bare", "before", "after", "tensors", "gloo", env={"CUDA_VISIBLE_DEVICES": "7,5,6,4"})
    assert found["bare"] == [("7", [[0], [0], [0]]), ("5", [[1], [1], [0]]), ("6", [[2], [2], [0]])]
    assert found["before"] == found["after"] == found["bare"][::-1]
    assert [device for device, _ in found["tensors"]] == ["4", "6", "5"]
    assert found["gloo"] == [("7", [[], [], [0]])] * 3


@pytest.mark.skipif(OLDER_TORCH, reason="this torchrun may lack the flag")
def test_with_virtual_local_ranks_each_takes_the_one_that_it_sees(tmp_path):
    found = devices(tmp_path, "bare", flags=["--virtual-local-rank"], env={"CUDA_VISIBLE_DEVICES": "7,5,6"})
    assert found["bare"] == [(device, [[0], [0], [0]]) for device in "756"]


def test_the_store_barrier_waits_for_all_and_names_the_missing(tmp_path):
    script = """
        import os
        import torch.distributed as dist
        from safelaunch.handlers import barrier
        rank = int(os.environ["RANK"])
        for round in range(6):
            if round == 3:
                dist.init_process_group("gloo")
            open(f"{round}-{rank}", "w").close()
            barrier()
            assert all(os.path.exists(f"{round}-{peer}") for peer in range(4))
        if rank == 1:
            barrier(timeout=0.5)
        dist.barrier()
    """
    result = launch(tmp_path, "--nproc-per-node=4", "--run-dir=run", write_script(tmp_path, script))
    assert (
        result.report()["root_cause"]["message"] == "TimeoutError: ranks 0, 2-3 did not reach the barrier within 0.5 s"
    )
