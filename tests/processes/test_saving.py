"""`guard.save`, `--keep-every` and `safelaunch save`, with real workers."""

import hashlib
import json
import os
import shutil

import pytest
from support.launching import (
    FIXTURES,
    SCRIPTS,
    RunningLauncher,
    fault,
    free_port,
    launch,
    manifest,
    train,
    training_arguments,
    write_script,
)

from safelaunch.errors import FatalError
from safelaunch.export import assemble
from safelaunch.folder_storage import FILE_SYSTEM
from safelaunch.launcher.storage.pins import Pins
from safelaunch.launcher.tools import save

NO_MEMORY = "from safelaunch.launcher import cli; from safelaunch.launcher.node import cgroup; "
NO_MEMORY += "cgroup.free_memory = lambda: 1000; cli.main()"


def kept(result):
    pinned = Pins(result.run_dir, FILE_SYSTEM).read().pinned
    return [f for f in result.checkpoints() if manifest(f)["milestone"] or f.name in pinned]


def steps(folders):
    return [manifest(folder)["step"] for folder in folders]


def assert_hold_their_steps(result, folders, key="model"):
    """By the digests that the script noted, as `planted.digest` makes them."""

    def short(value):
        return hashlib.sha256(repr(value).encode()).hexdigest()[:16]

    noted = dict(result.notes("weights"))
    for folder in folders:
        state = assemble(folder).contents[key]
        found = short([(name, short((str(t.dtype), t.tolist()))) for name, t in sorted(state.items())])
        assert found == noted[manifest(folder)["step"]] and manifest(folder)["exact"]


@pytest.mark.parametrize("memory", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_each_way_to_call_it_saves_that_very_step(tmp_path, undisturbed, memory):
    saves = [
        ["start", 0, None, True],
        ["commit", 1, 0, True],
        ["commit", 2, None, True],
        *(["commit", 3, 1, keep] for keep in (False, True, True)),
        ["commit", 4, None, False],
        ["commit", 5, 0, True],  # and then it fails
        ["start", 6, 0, True],  # after a rescue of that step
        ["end", 8, 0, True],
    ]
    faults = [fault("exception", 0, 5, "commit"), fault("exception", 1, 6, "commit", attempt=1)]
    arguments = training_arguments(tmp_path, "saving.py", flags=["--keep-checkpoints=9"], saves=saves, faults=faults)
    command = (arguments,) if memory else (["-c", NO_MEMORY, *arguments], "python")
    with RunningLauncher(tmp_path, *command) as job:
        result = job.wait().succeeded()
    assert result.finals() == undisturbed("saving.py") and result.notes("at") == [0, 5, 6]
    requested = [folder for folder in result.checkpoints() if manifest(folder)["reason"] == "requested"]
    assert steps(kept(result)) == [1, 2, 3, 5, 6, 8] and steps(requested)[:5] == [1, 2, 3, 4, 5]
    assert_hold_their_steps(result, result.checkpoints())
    assert "before the first commit" in result.stderr and "instead" not in result.stderr


def test_in_the_middle_of_an_update_it_is_an_error(tmp_path):
    result = train(tmp_path, "saving.py", 1, ["--max-restarts=0"], saves=[["update", 2, 0, False]])
    assert result.status == 1 and "save() was called in the middle of an update" in result.stderr


@pytest.mark.slow
def test_without_the_launcher_the_script_runs(tmp_path):
    config = json.dumps({"out": str(tmp_path), "saves": [["commit", 1, 0, True], ["commit", 2, 0, False]]})
    result = launch(tmp_path, SCRIPTS / "saving.py", config, launcher="python").succeeded()
    assert result.stderr.count("saves nothing without the safelaunch launcher") == 1 and result.notes("final")


AHEAD = """
    import os, torch, torch.distributed as dist
    from safelaunch.handlers import protect
    dist.init_process_group("gloo")
    rank, state = dist.get_rank(), {"table": torch.zeros(200, 100)}
    guard = protect(state=state)
    for step in range(1, 6):
        with guard.updating():
            state["table"] += rank + 1
        guard.commit()
        if step == (2, 4)[rank]:
            dist.barrier()
            if rank == 0:
                guard.save(keep=True)
        if step == 4:
            dist.barrier()
"""


def test_if_another_rank_has_gone_on_it_saves_that_ranks_step_and_says_so(tmp_path):
    result = launch(tmp_path, "--nproc-per-node=2", "--run-dir=run", write_script(tmp_path, AHEAD)).succeeded()
    assert steps(kept(result)) == [4] and "asked for at step 2 is of step 4 instead" in result.stderr


SWAPS = """
    import glob, time, torch
    from safelaunch.handlers import protect
    model = torch.nn.Linear(2, 2).requires_grad_(False)
    model.weight.fill_(0)
    guard = protect(model=model)
    while not glob.glob("run/checkpoints/*/manifest.json"):
        with guard.updating():
            model.weight += 1
        guard.commit()
        if guard.step == 1:
            model.weight.neg_()
            guard.save(keep=True)
            model.weight.neg_()
        time.sleep(0.01)
"""


@pytest.mark.slow
def test_weights_that_are_swapped_out_are_not_saved_as_the_commits(tmp_path):
    result = launch(tmp_path, "--run-dir=run", write_script(tmp_path, SWAPS)).succeeded()
    ((folder,), (step,)) = kept(result), steps(kept(result))
    assert step > 1 and assemble(folder).contents["model"]["weight"].unique().tolist() == [step]
    assert f"asked for at step 1 is of step {step} instead" in result.stderr


BREAKS = """
    import glob, time, torch
    from safelaunch.handlers import ResumableLoader, protect
    loader, state = ResumableLoader(torch.utils.data.DataLoader(range(9))), {"sum": torch.zeros(1)}
    guard = protect(state=state, loader=loader)
    for batch in loader:
        state["sum"] += batch
        guard.commit()
        if guard.step == 3:
            break
    guard.save()
    while not glob.glob("run/checkpoints/*/manifest.json"):
        time.sleep(0.05)
    assert guard.resumed
    print(guard.step, state["sum"].item())
"""


@pytest.mark.slow
def test_a_loop_that_was_left_before_the_save_is_not_taken_up_again(tmp_path):
    assert launch(tmp_path, "--run-dir=run", write_script(tmp_path, BREAKS)).succeeded().stdout == "3 3.0\n"


HELD_DISK = """
    import os
    from safelaunch.launcher.cli import main
    fsync = os.fsync

    def held(descriptor):
        if "step-000000001-" in (path := os.readlink(f"/proc/self/fd/{descriptor}")) and "/__1_" in path:
            open("go").close()
        fsync(descriptor)

    os.fsync = held
    main()
"""
GOES_ON = """
    import torch, torch.distributed as dist
    from safelaunch.handlers import protect
    dist.init_process_group("gloo")
    rank, state = dist.get_rank(), {"table": torch.zeros(200, 100)}
    guard = protect(state=state)
    for step in range(1, 6):
        dist.barrier()
        state["table"] += rank + 1
        guard.commit()
        if step == 1 and rank == 0:
            guard.save(keep=True)
    if rank == 0:
        open("go", "w").close()
"""


def test_training_goes_on_while_it_is_written(tmp_path):
    """The agent's write cannot end before the last step has, and rank 1 is in a collective when it is asked."""
    os.mkfifo(tmp_path / "go")
    agent, script = write_script(tmp_path, HELD_DISK, "agent.py"), write_script(tmp_path, GOES_ON)
    with RunningLauncher(tmp_path, [agent, "--nproc-per-node=2", "--run-dir=run", script], "python") as job:
        (folder,) = kept(job.wait().succeeded())
    assert assemble(folder).contents["state"]["table"].unique().tolist() == [1]


@pytest.mark.slow
def test_a_lightning_fit(tmp_path, undisturbed):
    faults = [fault("exception", 1, 6, "batch")]
    result = train(tmp_path, "saving_lit.py", flags=["--keep-every=5steps"], faults=faults).succeeded()
    assert result.finals() == undisturbed("saving_lit.py") and steps(kept(result)) == [2, 4, 5, 10]
    assert_hold_their_steps(result, kept(result), "state_dict")
    assert "no protected fit is training" in result.stderr


@pytest.mark.slow
def test_a_run_of_the_release_keeps_the_step_that_it_resumes_if_that_is_a_multiple(tmp_path):
    (old,) = (shutil.copytree(FIXTURES / "format-1", tmp_path / "run") / "checkpoints").iterdir()
    step = manifest(old)["step"]
    flags = "--nproc-per-node=2", "--run-dir=run", f"--keep-every={step}steps"
    result = launch(tmp_path, *flags, SCRIPTS / "fixture.py", 2 * step + 1).succeeded()
    assert Pins(result.run_dir, FILE_SYSTEM).read().pinned == {old.name}
    assert [manifest(f)["step"] for f in result.checkpoints() if manifest(f).get("milestone")] == [2 * step]


def test_the_command_saves_a_job_of_two_nodes_that_stands_between_two_steps(tmp_path, undisturbed):
    os.mkfifo(tmp_path / "go")
    flags = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    arguments, env = training_arguments(tmp_path, "saving.py", 1, flags, hold=3), {"OMP_NUM_THREADS": "1"}
    with RunningLauncher(tmp_path, arguments, env=env) as one, RunningLauncher(tmp_path, arguments, env=env) as other:
        one.await_output("holding")
        printed = [launch(tmp_path, "save", "run", *flags).succeeded() for flags in ([], ["--keep", "--timeout=2m"])]
        assert not list(tmp_path.glob("run/requests/*.asked"))
        open(tmp_path / "go", "w").close()
        result, _ = one.wait().succeeded(), other.wait().succeeded()
    (folder,) = kept(result)
    assert {found.stdout for found in printed} == {f"run/checkpoints/{folder.name}\n"}
    assert "saved step 3" in printed[0].stderr and result.finals() == undisturbed("saving.py")
    assert_hold_their_steps(result, [folder])


@pytest.mark.slow
def test_the_command_and_a_job_that_protects_nothing(tmp_path):
    script = write_script(tmp_path, "import time\nprint('up', flush=True)\ntime.sleep(1000)")
    with RunningLauncher(tmp_path, ["--run-dir=run", script]) as job:
        job.await_output("up")
        result = launch(tmp_path, "save", "run")
    assert result.status == 1 and "protected nothing" in result.stderr


@pytest.mark.parametrize(
    ("locked", "timeout", "said"), [(False, None, "no job is running"), (True, 0.3, "the request is withdrawn")]
)
def test_the_command_leaves_no_request_behind(tmp_path, monkeypatch, locked, timeout, said):
    monkeypatch.setattr(save, "ABSENT_SECONDS", 0.1)
    with pytest.raises(FatalError, match=said):
        save.request(tmp_path, False, timeout, FILE_SYSTEM, lambda: locked)
    assert not os.listdir(tmp_path / "requests")
