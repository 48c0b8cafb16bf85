"""Health checks on one node."""

import json
import os
import signal

import pytest
from support.fake_nvml import build_nvml
from support.launching import (
    RunningLauncher,
    await_exit,
    fault,
    free_port,
    launch,
    train,
    training_arguments,
    write_script,
)
from support.network import follow, need

FAULT = [fault("exception", 1, 6)]
SICK_AFTER_A_FAILURE = "if [ -e $SAFELAUNCH_RUN_DIR/../checked ]; then {}; fi; touch checked"
WITH_CUDA = "import torch; torch.backends.cuda.is_built = lambda: True; from safelaunch.launcher import cli; cli.main()"


def test_a_node_that_falls_sick_saves_its_rescue_and_another_goes_on(tmp_path, undisturbed):
    flags = ["--health-check", SICK_AFTER_A_FAILURE.format("echo GPU 3 is on fire; exit 4")]
    env = {"SAFELAUNCH_TERMINATION_LOG": str(tmp_path / "message")}
    sick = train(tmp_path, flags=flags, env=env, faults=FAULT)
    reason = "--health-check ended with status 4: GPU 3 is on fire"
    assert sick.status == 75 and sick.stderr.count(reason) == 1 and "to resume from step 5" in sick.stderr, sick
    assert reason in (tmp_path / "message").read_text()
    events = map(json.loads, next(tmp_path.glob("run/events/*.jsonl")).read_text().splitlines())
    assert [event["reason"] for event in events if event["event"] == "node_sick"] == [reason]
    well = train(tmp_path, env={"PET_HEALTH_CHECK": "touch again"}).succeeded()
    assert "resumed at step 5" in well.stderr and well.finals() == undisturbed() and (tmp_path / "again").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        (["--health-check=no-such-check"], 2, "no-such-check: not found"),
        (["--health-check=echo 'open"], 2, "the shell cannot read it"),
        (["--health-check=setsid sleep 999 & sleep 999", "--health-timeout=0.5"], 75, "did not end within 0.5 s"),
    ],
)
def test_no_worker_starts(tmp_path, flags, status, said):
    result = launch(tmp_path, *flags, write_script(tmp_path, "print('ran')"))
    assert (result.status, result.stdout) == (status, "") and result.stderr.count(said) == 1, result


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_check_ends_with_its_agent(tmp_path, number):
    check = SICK_AFTER_A_FAILURE.format("setsid sleep 999 & echo begun > log; sleep 999")
    flags = ["--health-check", check, "--health-timeout=1h"]
    with RunningLauncher(tmp_path, training_arguments(tmp_path, "epochs.py", flags=flags, faults=FAULT)) as job:
        assert follow(tmp_path / "log", bool)
        job.process.send_signal(number)
        result = job.wait()
        await_exit(job.processes())
        assert not job.processes() and "health check" not in result.stderr
    assert number == signal.SIGKILL or (result.status == 143 and "saved step 5" in result.stderr), result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "flags", "status", "said"),
    [
        ("fill /dev/shm", [], 75, "/dev/shm is full: 0.0 KiB of 4.0 MiB are free"),
        ("fill $TMPDIR", [], 75, "scratch is full: 0.0 KiB of 4.0 MiB are free"),
        ("mount -t tmpfs -o nr_inodes=1 none /dev/shm", [], 75, "/dev/shm is full: it has no inode left"),
        ("fill /dev/shm", ["--no-builtin-checks"], 0, ""),
        ("mount -t tmpfs -o size=64k none /dev/shm", [], 0, ""),
        ("fill $TMPDIR; truncate -s -256k $TMPDIR/all", ["--run-dir=scratch/run"], 0, "scratch is full\n"),
    ],
)
def test_a_full_tmpfs(tmp_path, setup, flags, status, said):
    need("unshare")
    (tmp_path / "scratch").mkdir()
    fill = 'fill() { mount -t tmpfs -o size=4m none "$1"; head -c 4m /dev/zero > "$1/all"; }'
    prefix = ["unshare", "-rm", "sh", "-ec", f'{fill}; {setup}; exec "$@"', "sh"]
    script, env = write_script(tmp_path, "print('ran')"), {"TMPDIR": str(tmp_path / "scratch")}
    result = launch(tmp_path, "--no-warm-start", *flags, script, prefix=prefix, env=env)
    assert (result.status, result.stdout) == (status, "" if status else "ran\n") and said in result.stderr, result
    assert said or "full" not in result.stderr


@pytest.mark.slow
@pytest.mark.fresh
@pytest.mark.parametrize(("visible", "status", "runs"), [("0", 75, 1), (None, 1, 2)])
def test_a_gpu_with_new_errors_is_found_after_the_failure(tmp_path, visible, status, runs):
    """A job that was given no GPU may use none."""
    build_nvml(tmp_path)
    script = write_script(tmp_path, "print('ran'); open('ecc-0', 'w').write('4'); raise SystemExit(1)")
    (tmp_path / "ecc-0").write_text("3")
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    env = {"LD_LIBRARY_PATH": paths, "FAKE_GPUS": str(tmp_path), "CUDA_VISIBLE_DEVICES": visible}
    result = launch(tmp_path, "-c", WITH_CUDA, "--max-restarts=1", script, launcher="python", env=env)
    assert (result.status, result.stdout) == (status, "ran\n" * runs), result
    assert "GPU 0 has had uncorrected ECC errors since the launch (1)" in result.stderr


@pytest.mark.slow
@pytest.mark.fresh
@pytest.mark.parametrize("flag", ["--health-check=false", "--nproc-per-node=gpu"])
def test_a_store_whose_host_has_left_at_the_first_launch_is_no_bad_flag(tmp_path, flag):
    job = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    job += ["--run-dir=run", write_script(tmp_path, "")]
    env = {"CUDA_VISIBLE_DEVICES": ""}
    host = launch(tmp_path, "-c", WITH_CUDA, flag, *job, launcher="python", env=env)
    other = launch(tmp_path, "--rdzv-conf=is_host=0,read_timeout=1,join_timeout=1", *job)
    assert (host.status, other.status) == (75, 75) and "gave up after 1 s" in other.stderr, (host, other)
