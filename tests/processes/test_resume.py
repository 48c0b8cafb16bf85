"""A run with faults ends with the state of one without, and redoes no finished step."""

import sys

import pytest
from support.launching import fault, in_turn, launch, manifest, train, write_script

MANY = ["--max-restarts=20"]


def assert_no_step_redone(result, steps, ranks=2):
    for rank in range(ranks):
        # A rank may be killed between its commit and its note of it, so a step can be missing. None may come twice.
        done = result.notes("step", rank)
        assert done == sorted(set(done))
        assert done[-1] == steps


@pytest.mark.fresh
def test_protection_changes_nothing_in_an_undisturbed_run(tmp_path, undisturbed):
    assert train(tmp_path, launcher="torchrun", plain=True).succeeded().finals() == undisturbed()


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["exception", "kill", "segfault"])
def test_faults_on_any_rank_and_batch_resume_exactly(tmp_path, undisturbed, kind, ranks):
    # An epoch is four steps of two batches: mid-epoch, then an epoch's first batch, then an epoch's last.
    faults = in_turn(
        fault(kind, 0, 2),
        fault(kind, ranks - 1, 3, "first_batch"),
        fault(kind, 0, 5, "first_batch"),
        fault(kind, ranks - 1, 8),
        fault(kind, ranks - 1, 9, "first_batch"),
        fault(kind, 0, 12),
    )
    result = train(tmp_path, ranks=ranks, flags=MANY, faults=faults).succeeded()

    assert result.finals() == undisturbed(ranks=ranks)
    assert_no_step_redone(result, 12, ranks)
    for attempt, planted in enumerate(faults):
        report = result.report(attempt)
        cause, recovery = report["root_cause"], report["recovery"]
        assert (cause["rank"], cause["step"]) == (planted["rank"], planted["step"])
        assert cause["kind"] == ("exception" if kind == "exception" else "signal")
        assert (recovery["resume_step"], recovery["steps_lost"], recovery["exact"]) == (planted["step"] - 1, 0, True)
        assert report["other_failures"] == []


def test_faults_outside_the_inner_loop(tmp_path, undisturbed):
    faults = in_turn(
        fault("exception", 1, 1, "first_batch"),
        fault("exit", 0, 4, "epoch_end"),
        fault("exception", 1, 6, "after_commit"),
        fault("exception", 1, where="after_training"),
    )
    result = train(tmp_path, flags=MANY, faults=faults).succeeded()
    assert result.finals() == undisturbed()
    assert_no_step_redone(result, 12)
    assert "started again from step 0" in result.stderr


@pytest.mark.parametrize(
    "loader",
    [{"num_workers": 2}, pytest.param({"num_workers": 1, "persistent_workers": True}, marks=pytest.mark.slow)],
    ids=str,
)
def test_random_augmentation_in_seeded_workers(tmp_path, undisturbed, loader):
    config = {"augment": True, "seed_batches": True, "loader": loader}
    faults = in_turn(fault("kill", 1, 3), fault("exception", 0, 5, "first_batch"), fault("segfault", 0, 11))
    result = train(tmp_path, faults=faults, **config).succeeded()
    assert result.finals() == undisturbed(**config)
    assert all(manifest(folder)["exact"] for folder in result.checkpoints())


def test_unseeded_random_workers_are_called_inexact(tmp_path):
    result = train(tmp_path, augment=True, loader={"num_workers": 1}, faults=[fault("exception", 1, 3)]).succeeded()
    assert result.report()["recovery"]["exact"] is False
    assert result.stderr.count("the resume is not exact: the workers of `loader` draw random numbers") == 1


@pytest.mark.parametrize("flags", [[], pytest.param(["--no-warm-start"], marks=pytest.mark.slow)], ids=["warm", "cold"])
def test_loop_without_epochs(tmp_path, undisturbed, flags):
    faults = in_turn(
        *(fault(*where, "forward") for where in [("exception", 0, 3), ("kill", 1, 6), ("segfault", 0, 10)])
    )
    if flags:  # each cold start takes seconds
        faults = in_turn(faults[1])
    result = train(tmp_path, "steps.py", flags=flags, faults=faults).succeeded()
    assert result.finals() == undisturbed("steps.py")
    assert_no_step_redone(result, 12)
    assert result.notes("at") == [0, *(planted["step"] - 1 for planted in faults)]
    assert result.notes("resumed") == [False] + [True] * len(faults)
    # What the set-up left to chance repeats on each rank, and differs between ranks.
    first, second = (result.notes("unseeded", rank) for rank in range(2))
    assert first == [first[0]] * len(first) and second == [second[0]] * len(second)
    assert first[0][0] != second[0][0]


@pytest.mark.fresh_workers  # a fork cannot take on the hash seed
def test_naming_the_run_directory_again_resumes_it(tmp_path, undisturbed):
    first = train(tmp_path, "steps.py", flags=["--max-restarts=0"], faults=[fault("kill", 0, 4, "forward")])
    assert first.status == 1
    assert f"to resume from step 3, launch again with --run-dir {first.run_dir}" in first.stderr
    # A finished run goes on where it ended if it is given more steps.
    train(tmp_path, "steps.py", steps=7).succeeded()
    last = train(tmp_path, "steps.py", flags=["--keep-checkpoints=2"]).succeeded()

    assert last.finals() == undisturbed("steps.py")
    assert last.notes("at") == [0, 3, 7]
    assert len({tuple(drawn) for drawn in last.notes("unseeded")}) == 1
    kept = [manifest(folder) for folder in last.checkpoints()]
    assert [(m["attempt"], m["step"], m["reason"]) for m in kept] == [(1, 7, "finished"), (2, 12, "finished")]


@pytest.mark.slow
def test_a_launch_without_the_flag_starts_a_new_run(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os
        from safelaunch.handlers import protect
        guard = protect(state={})
        print(guard.step, os.environ["SAFELAUNCH_RUN_DIR"])
        guard.commit()
        """,
    )
    runs = [launch(tmp_path, script).succeeded() for _ in range(2)]
    assert [run.stdout.split()[0] for run in runs] == ["0", "0"]
    assert {run.stdout.split()[1] for run in runs} == {str(path) for path in (tmp_path / "safelaunch-runs").iterdir()}
    assert f"this run is stored in {runs[0].stdout.split()[1]}; --run-dir" in runs[0].stderr


def test_each_call_of_protect_resumes_its_own_phase(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os
        from safelaunch.handlers import protect
        for phase in "ab":
            state = {"sum": 0}
            guard = protect(**{phase: state})
            for step in range(guard.step, 3):
                if (phase, step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("b", 2, "0"):
                    raise ValueError
                state["sum"] += step + 1
                guard.commit()
                print(phase, step)
            print(phase, "sum", state["sum"])
        """,
    )
    result = launch(tmp_path, "--keep-checkpoints=1", script).succeeded()
    assert result.stdout.splitlines() == ["a 0", "a 1", "a 2", "a sum 6", "b 0", "b 1", "a sum 6", "b 2", "b sum 6"]


def test_epochs_cut_short_by_break(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os
        from torch.utils.data import DataLoader
        from safelaunch.handlers import ResumableLoader, protect
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        loader = ResumableLoader(DataLoader(range(10)))
        guard = protect(loader=loader)
        for peeked in loader:
            break
        for epoch in range(loader.epoch, 3):
            for batch in loader:
                if epoch == 1 and loader.index == 2:  # a limit that is tested before the step
                    break
                guard.commit()
                print(epoch, batch.item())
                if (attempt, epoch, loader.index) == (1, 1, 1):
                    raise ValueError("before the limit is seen")
                if epoch != 1 and loader.index == 1:  # and one that is tested after it
                    break
            if (attempt, epoch) == (0, 0):
                raise ValueError("after the break")
            print("end", epoch)
        """,
    )
    result = launch(tmp_path, script).succeeded()
    assert result.stdout.splitlines() == ["0 0", "0 1", "end 0", "1 0", "1 1", "end 1", "2 0", "2 1", "end 2"]


@pytest.mark.slow
def test_a_script_behind_a_shell_wrapper_is_protected(tmp_path, undisturbed):
    wrapper = write_script(tmp_path, f'#!/bin/sh\n{sys.executable} "$@"\n', "wrapper.sh")
    wrapper.chmod(0o755)
    result = train(tmp_path, "steps.py", flags=["--no-python", wrapper], faults=[fault("exception", 1, 4, "forward")])
    assert result.succeeded().finals() == undisturbed("steps.py")
    assert result.stderr.count("ValueError: planted") == 1
    assert [manifest(folder)["step"] for folder in result.checkpoints()] == [3, 12]


def test_a_failure_after_the_last_save_does_not_train_past_the_limit(tmp_path):
    script = write_script(
        tmp_path,
        """
        from torch.utils.data import DataLoader
        from safelaunch.handlers import ResumableLoader, protect
        loader = ResumableLoader(DataLoader(range(10)))
        guard = protect(loader=loader)
        for batch in loader:
            guard.commit()
            if guard.step >= 3:
                break
        protect()  # saves the first phase as finished
        print(guard.step)
        assert guard.resumed
        """,
    )
    assert launch(tmp_path, script).succeeded().stdout == "3\n3\n"
