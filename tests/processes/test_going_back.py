"""--resume-from, --skip-batches and Rewind, against runs that never went back."""

import json
import shutil

import pytest
from support.launching import FIXTURES, SCRIPTS, fault, free_port, launch, manifest, train, write_script

from .test_two_agents import together

EVERY = ["--keep-every=4steps"]  # a periodic checkpoint may be left out when steps are this quick


def spiky(directory, *flags, **config):
    return train(directory, "spiky.py", flags=[*EVERY, *flags], **config)


def states(result):
    listing = launch(result.directory, "checkpoints", "run", "--json").succeeded().stdout
    return [(row["step"], row["state"] == "abandoned") for row in json.loads(listing)["checkpoints"]]


def test_going_back_repeats_the_run_and_a_requeued_job_does_not_go_back_again(tmp_path, undisturbed):
    before = set(spiky(tmp_path).succeeded().checkpoints())
    flags = ["--resume-from=4", "--max-restarts=0"]
    stopped = spiky(tmp_path, *flags, faults=[fault("exception", 1, 7, "backward")])
    assert stopped.status == 1 and "going back to step 4; the run had come to step 16" in stopped.stderr
    requeued = spiky(tmp_path, *flags).succeeded()
    assert requeued.notes("at") == [0, 4, 6] and "has been applied to this run before" in requeued.stderr
    assert requeued.finals() == undisturbed("spiky.py") and before <= set(requeued.checkpoints())
    assert {step for step, abandoned in states(requeued) if abandoned} == {8, 12, 16}
    report = launch(tmp_path, "report", "run").succeeded().stdout
    assert "For --resume-from, attempt 1 began from step 4, leaving step 16." in report


def test_batches_are_passed_over_once_whatever_fails_afterwards(tmp_path, undisturbed):
    spiky(tmp_path).succeeded()
    # The first failure comes before there is a newer checkpoint, and the second after.
    faults = [fault("kill", 1, 5, "backward"), fault("exception", 0, 7, "backward", attempt=1)]
    result = spiky(tmp_path, "--resume-from=4", "--skip-batches=5", "--strict-resume", faults=faults).succeeded()
    assert result.notes("at") == [0, 4, 4, 6] and "not exact" not in result.stderr
    assert result.finals() == undisturbed("spiky.py", leave_out=[5, 6, 7, 8, 9])


def test_a_fork_needs_nothing_more_of_its_source_and_is_made_once(tmp_path, undisturbed):
    calls = ["first", "second"]
    source = spiky(tmp_path / "a", calls=calls).succeeded()
    (folder,) = (
        found for found in source.checkpoints() if (manifest(found)["call"], manifest(found)["step"]) == (1, 8)
    )
    flags, faults = [f"--resume-from={folder}", "--max-restarts=0"], [fault("exception", 1, 11, "backward")]
    files = {path: path.read_bytes() for path in source.run_dir.rglob("*") if path.is_file()}
    assert spiky(tmp_path / "b", *flags, calls=calls, faults=faults).status == 1
    assert files == {path: path.read_bytes() for path in source.run_dir.rglob("*") if path.is_file()}
    shutil.rmtree(source.run_dir)
    result = spiky(tmp_path / "b", *flags, calls=calls).succeeded()
    assert result.notes("at") == [16, 8, 16, 10] and result.finals() == undisturbed("spiky.py", calls=calls)


def test_what_does_not_exist_or_fit_is_refused_and_leaves_the_run_as_it_was(tmp_path):
    other = spiky(tmp_path / "other", width=8).succeeded()
    before = spiky(tmp_path).succeeded().checkpoints()
    for flags, config, text in (
        (["--resume-from=5"], {}, "has no checkpoint of step 5"),
        (["--resume-from=run/checkpoints/step-5"], {}, "does not exist"),
        ([f"--resume-from={other.run_dir}"], {}, "does not fit"),
        (["--resume-from=4"], {"width": 8}, "does not fit"),
    ):
        result = spiky(tmp_path, *flags, **config)
        assert result.status == 2 and text in result.stderr and "it has steps 4, 8, 12, 16" in result.stderr, result
        assert result.checkpoints() == before
    assert spiky(tmp_path).succeeded().notes("at")[-1] == 16
    assert spiky(tmp_path, "--resume-from=4").succeeded().notes("at")[-1] == 4


@pytest.mark.parametrize(
    ("rewind", "starts", "left_out"),
    [
        ({"steps": 2, "skip_batches": 3}, [0, 8], [9, 10, 11]),
        pytest.param({"steps": 0, "skip_batches": 1}, [0, 10], [11], marks=pytest.mark.slow),
    ],
)
def test_a_script_rewinds_past_a_bad_batch(tmp_path, undisturbed, rewind, starts, left_out):
    result = spiky(tmp_path, "--max-restarts=0", bad=[11], rewind=rewind).succeeded()
    assert result.notes("at") == starts and result.finals() == undisturbed("spiky.py", leave_out=left_out)
    report = result.report()
    assert (report["recovery"]["resume_step"], report["restarted"]) == (starts[1], True)
    assert "stopped on Rewind: steps=" in result.stderr and "Traceback" not in result.stderr


def test_a_second_rewind_to_the_same_checkpoint_passes_over_more(tmp_path, undisturbed):
    result = spiky(tmp_path, bad=[8], rewind={"steps": 1, "skip_batches": 2}, sharded=True).succeeded()
    assert result.notes("at") == [0, 4, 4]
    assert result.finals() == undisturbed("spiky.py", sharded=True, leave_out=[5, 6, 7, 8])


@pytest.mark.parametrize("calls", [[None], ["first", "second"]])
def test_a_rewind_before_any_checkpoint_goes_to_the_beginning_of_its_call(tmp_path, undisturbed, calls):
    result = spiky(tmp_path, bad=[3], rewind={"steps": 1, "skip_batches": 3}, calls=calls).succeeded()
    assert result.finals() == undisturbed("spiky.py", calls=calls, leave_out=[1, 2, 3])


@pytest.mark.slow
def test_a_rewind_that_changes_nothing_ends_the_job_the_third_time(tmp_path):
    result = spiky(tmp_path, bad=[7], rewind={"steps": 1})
    assert (result.status, result.notes("at")) == (1, [0, 4, 4]) and "third Rewind after step 6" in result.stderr


def test_a_rewind_beyond_the_history_is_refused_and_loses_nothing(tmp_path):
    flags = ["--checkpoint-every=off"]
    train(tmp_path, "spiky.py", flags=[*flags, "--max-restarts=0"], faults=[fault("exception", 1, 14, "backward")])
    faults = [fault("rewind", None, 15, "rewind")]
    result = train(tmp_path, "spiky.py", flags=flags, rewind={"steps": 5}, faults=faults)
    assert result.status == 2 and "back to step 10 or before, and no checkpoint is that old; it has" in result.stderr
    assert manifest(result.checkpoints()[-1])["step"] == 15


def test_a_rewind_to_where_a_finished_run_was_extended_goes_on_in_the_same_epoch(tmp_path):
    train(tmp_path, "rewinding.py", ranks=1, calls=["only"], steps=3).succeeded()
    result = train(tmp_path, "rewinding.py", ranks=1, calls=["only"], steps=6, rewinds=[["only", 5, 2]]).succeeded()
    assert result.notes("used") == [[step, step - 1] for step in (1, 2, 3, 4, 5, 4, 5, 6)]


@pytest.mark.slow
def test_the_rewinds_of_an_earlier_call_do_not_count_against_a_later_one(tmp_path):
    rewinds = [["first", 2, 1], ["first", 2, 1], ["second", 2, 1]]
    train(tmp_path, "rewinding.py", ranks=1, calls=["first", "second"], steps=3, rewinds=rewinds).succeeded()


@pytest.mark.slow
def test_a_checkpoint_keeps_its_skip_though_the_job_has_turned_elsewhere_since(tmp_path, undisturbed):
    # Attempts 0 to 3 find the two bad batches after step 4, and attempt 4 turns at step 8.
    faults = [fault("nan", 1, 10, "loss", attempt=4), fault("rewind", None, 11, "rewind", attempt=5)]
    rewind = {"steps": 6, "skip_batches": 1}
    result = spiky(tmp_path, "--on-nonfinite=rewind", nan=[5, 6], faults=faults, rewind=rewind).succeeded()
    assert result.notes("at") == [0, 4, 4, 4, 4, 8, 4]
    assert result.finals() == undisturbed("spiky.py", leave_out=[5, 6, 7])


@pytest.mark.slow
def test_lightning_rewinds_and_goes_back(tmp_path, undisturbed):
    result = train(tmp_path, "spiky_lit.py", flags=EVERY, bad=[7], rewind={"steps": 1, "skip_batches": 3}).succeeded()
    assert result.finals() == undisturbed("spiky_lit.py", leave_out=[5, 6, 7])
    result = train(tmp_path, "spiky_lit.py", flags=[*EVERY, "--resume-from=4"]).succeeded()
    assert result.finals() == undisturbed("spiky_lit.py")


@pytest.mark.slow
def test_two_nodes_go_back_once_and_then_rewind(tmp_path, undisturbed):
    def run(*flags, **config):
        nodes = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--run-dir=run"]
        command = [*nodes, *EVERY, *flags, SCRIPTS / "spiky.py", json.dumps({"out": str(tmp_path), **config})]
        first, _ = (result.succeeded() for result in together(tmp_path, command, command))
        return first

    run()
    result = run("--resume-from=4", "--skip-batches=1", bad=[12], rewind={"steps": 1, "skip_batches": 3})
    assert result.notes("at") == [0, 4, 8] and result.finals() == undisturbed("spiky.py", leave_out=[5, 10, 11, 12])
    assert run("--resume-from=4", "--skip-batches=1").notes("at")[-1] == 12


REWINDS_ONCE = """
import os, runpy, sys
from torch.optim.optimizer import register_optimizer_step_pre_hook
from safelaunch.handlers import Rewind

calls = []

def hook(*_):
    calls.append(None)
    if len(calls) == 2 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        raise Rewind(steps=1)

register_optimizer_step_pre_hook(hook)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "ranks", "argument"), [("", 2, 6), ("sharded", 2, 6), ("lightning", 1, -1)])
def test_a_run_of_the_first_release_is_forked_and_rewound(tmp_path, kind, ranks, argument):
    source = shutil.copytree(FIXTURES / f"format-1-{kind}".rstrip("-"), tmp_path / "source")
    size, program = f"--nproc-per-node={ranks}", [SCRIPTS / (f"fixture_{kind}".rstrip("_") + ".py"), argument]
    wrapper = write_script(tmp_path, REWINDS_ONCE)
    forked = launch(tmp_path, size, "--run-dir=run", f"--resume-from={source}", wrapper, *program).succeeded()
    assert "going back from step 4 to step 3" in forked.stderr
    assert forked.stdout.splitlines()[-1] == launch(tmp_path, size, *program).succeeded().stdout.splitlines()[-1]
