"""`safelaunch exec` runs a command with safelaunch wherever it would have used torchrun."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from support.launching import BIN, STEADY, RunningLauncher, await_exit, launch, manifest, write_script

from safelaunch.errors import UsageError
from safelaunch.launcher.wrapping import folders
from safelaunch.launcher.wrapping.environment import ExecOrders, digest
from safelaunch.launcher.wrapping.supervisor import CommandEnd
from safelaunch.messages import Program

SLOW = pytest.mark.slow
TELL = """
    import json, os, sys
    print(json.dumps([dict(os.environ), sys.argv[1:], getattr(sys, "customized", 0)]))
    sys.exit(int(os.environ.get("FAIL", 0)))
"""
# It adds STRIDE in each step. With WAIT, its first launch stays at step 3 until it is stopped.
COUNT = """
    import os, threading
    from safelaunch.handlers import protect
    guard = protect(state=(state := {"sum": 0}))
    print("from", first := guard.step, state["sum"])
    while guard.step < 5:
        if guard.step == 3 and not first:
            print("waiting")
            threading.Event().wait(int(os.environ.get("WAIT", 0)))
            assert "RAISE" not in os.environ
        state["sum"] += int(os.environ.get("STRIDE", 1))
        guard.commit()
"""


def variables(directory, **more):
    (directory / "tmp").mkdir(exist_ok=True)
    inductor = {"TORCHINDUCTOR_CACHE_DIR": str(directory / "inductor")}
    return {"PATH": f"{BIN}:{os.environ['PATH']}", "TMPDIR": str(directory / "tmp"), **inductor, **more}


def shell(directory, text, *flags):
    write_script(directory, TELL, "tell.py"), write_script(directory, COUNT, "count.py")
    return ["exec", "--local-addr=127.0.0.1", *flags, "--", "bash", write_script(directory, text, "job.sh")]


def run(directory, text, *flags, **more):
    result = launch(directory, *shell(directory, text, *flags), env=variables(directory, **more))
    assert not list(directory.glob("tmp/safelaunch*"))
    return result


def saved_steps(directory):
    return [manifest(path.parent)["step"] for path in directory.glob("run/*/checkpoints/*/manifest.json")]


def test_a_scripts_torchrun_is_safelaunch_whose_workers_see_nothing_of_exec_and_whose_status_is_kept(tmp_path):
    write_script(tmp_path, "import sys; sys.customized = getattr(sys, 'customized', 0) + 1", "own/sitecustomize.py")
    script = """
        python -c 'import sys; sys.exit(sys.customized != 1)' || exit
        export PYTHONPATH=own:more
        FAIL=3 torchrun --role=theirs --max-restarts=5 tell.py --flag 'two words' || true
    """
    result = run(tmp_path, script, "--max-restarts=0", PYTHONPATH="own")
    environment, arguments, customized = json.loads(result.stdout)
    assert (arguments, customized, environment["ROLE_NAME"]) == (["--flag", "two words"], 1, "theirs")
    assert (environment["PYTHONPATH"], environment["PATH"]) == ("own:more", variables(tmp_path)["PATH"])
    added = environment.keys() - os.environ.keys() - STEADY.keys()
    assert {name for name in added if "SAFELAUNCH" in name} == {"SAFELAUNCH_AGENT", "SAFELAUNCH_RUN_DIR"}
    assert result.status == 1 and "the command's own was 0" in result.stderr


@SLOW
@pytest.mark.parametrize(
    ("launcher", "first"),
    [
        (BIN / "torchrun", []),
        ("python -m torch.distributed.run", []),
        ("python -m torch.distributed.launch", ["--local-rank=0"]),
        ("python -c 'from torch.distributed.run import main; main()'", []),
    ],
    ids=["absolute", "module", "launch", "called"],
)
def test_each_way_to_torchrun_is_followed(tmp_path, launcher, first):
    result = run(tmp_path, f"mkdir sub; cd sub; {launcher} ../tell.py x", "--run-dir=run", PYTHONPATH=None).succeeded()
    environment, arguments, _ = json.loads(result.stdout)
    assert environment["SAFELAUNCH_RUN_DIR"].startswith(f"{tmp_path}/run/tell-") and "PYTHONPATH" not in environment
    assert arguments == [*first, "x"]


@SLOW
def test_jobs_of_one_script_resume_only_their_own_checkpoints(tmp_path):
    script = """
        for stride in 1 10; do
            [ -e done-$stride ] && continue
            [ $stride = 10 ] && export RAISE=1
            STRIDE=$stride MASTER_PORT=$((20000 + RANDOM)) torchrun --max-restarts=0 count.py && touch done-$stride
        done
        exit 0
    """
    first = run(tmp_path, script, "--run-dir=run", "--max-restarts=0")
    assert first.status == 1 and first.stdout.count("from 0 0") == 2
    # The job's own folder, which its last words name, does as well as the one around it.
    own = first.stderr.partition("launch again with --run-dir ")[2].split()[0]
    assert run(tmp_path, script, f"--run-dir={own}").succeeded().stdout == "from 3 30\n"


@SLOW
def test_a_launchers_zero_restarts_leave_ours_on_and_its_one_job_has_the_run_directory(tmp_path):
    command = "torchrun", "--max_restarts=0", "--local-addr=127.0.0.1", write_script(tmp_path, COUNT)
    result = launch(tmp_path, "exec", "--run-dir=run", "--", *command, env=variables(tmp_path, RAISE="1")).succeeded()
    assert "from 3 3" in result.stdout and result.report()["root_cause"]["kind"] == "exception"


@SLOW
def test_a_signal_saves_the_job_and_ends_the_script_but_nohup_holds(tmp_path):
    arguments = shell(tmp_path, "WAIT=1000 torchrun count.py\ntouch went-on", "--run-dir=run")
    with RunningLauncher(tmp_path, arguments, env=variables(tmp_path), prefix=["nohup"]) as job:
        job.await_output("waiting")
        job.process.send_signal(signal.SIGHUP)
        job.process.terminate()
        result = job.wait()
        await_exit(job.processes())
        assert not job.processes()
    assert (result.status, saved_steps(tmp_path)) == (143, [3]), result
    assert not (tmp_path / "went-on").exists() and "SIGHUP" not in result.stderr


@SLOW
def test_one_ctrl_c_at_a_terminal_is_one_interrupt(tmp_path):
    arguments = shell(tmp_path, "WAIT=1000 torchrun count.py\ntrue", "--run-dir=run")
    keyboard, terminal = pty.openpty()
    with (
        open(keyboard, "wb", 0) as keys,
        open(terminal, "rb", 0) as stdin,
        RunningLauncher(tmp_path, arguments, env=variables(tmp_path), stdin=stdin, prefix=["setsid", "-c"]) as job,
    ):
        job.await_output("waiting")
        keys.write(b"\x03")
        result = job.wait()
    assert (result.status, saved_steps(tmp_path)) == (130, [3]), result


@SLOW
def test_if_exec_is_killed_the_job_saves_and_nothing_is_left(tmp_path):
    arguments = shell(tmp_path, "WAIT=1000 torchrun count.py\ntrue", "--run-dir=run")
    with RunningLauncher(tmp_path, arguments, env=variables(tmp_path)) as job:
        job.await_output("waiting")
        job.process.kill()
        await_exit(job.processes(), 100)
        assert not job.processes()
    assert saved_steps(tmp_path) == [3] and not list(tmp_path.glob("tmp/safelaunch*"))


def test_a_command_that_starts_no_job_is_told_so(tmp_path):
    result = run(tmp_path, "exit 7")
    assert result.status == 7 and "never started a job" in result.stderr
    assert not (tmp_path / "safelaunch-runs").exists()


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("--checkpoint-every=often -- touch ran", "is not an interval"),
        ("--nnodes=0 -- touch ran", "--nnodes"),
        ("--run-dir -- touch ran", "expected one argument"),
        ("touch ran", "name a command after `--`"),
        ("stray -- touch ran", "stray is not a flag"),
        ("-m -- touch ran", "belongs inside the command"),
        ("--run-dir=run --resume-from=3 -- touch ran", "would apply to every job"),
        ("--run-dir=old -- touch ran", "is the run directory of one job"),
        ("-- no-such-program", "is not an executable program"),
    ],
)
def test_bad_usage_is_refused_before_the_command_starts(tmp_path, words, error):
    (tmp_path / "old/events").mkdir(parents=True)
    result = launch(tmp_path, "exec", *words.split())
    assert result.status == 2 and error in result.stderr and not (tmp_path / "ran").exists(), result


@pytest.mark.parametrize(
    ("command", "jobs", "stopped_by", "status"),
    [(0, (0,), None, 0), (5, (0,), None, 5), (0, (75, 0), None, 75), (1, (2,), None, 2), (0, (None,), 15, 143)],
)
def test_a_failed_jobs_status_wins_over_the_commands(command, jobs, stopped_by, status):
    assert CommandEnd(command, jobs, stopped_by).verdict()[0] == status


def orders(directory, python_path=False):
    return ExecOrders(
        "1", sys.executable, "", (), None, None, False, str(directory), {"A": digest("a")}, python_path, "/s"
    )


@pytest.mark.parametrize("before", [None, "mine"])
@pytest.mark.parametrize("edit", [":", "PYTHONPATH=$PYTHONPATH:src", "PYTHONPATH=src:$PYTHONPATH", "PYTHONPATH=src"])
def test_a_job_has_the_path_that_it_would_have_had(tmp_path, before, edit):
    def edited(environment):
        command = ["/bin/sh", "-c", f'{edit}; printf %s "$PYTHONPATH"']
        path = subprocess.check_output(command, env=environment, text=True)
        return {**environment, "PYTHONPATH": path} if path else environment

    plain = {"PATH": "/bin", **({"PYTHONPATH": before} if before else {})}
    ExecOrders.take_from(wrapped := edited(orders(tmp_path, bool(before)).added_to(plain)))
    assert wrapped == edited(plain)


def test_a_job_is_known_by_what_it_runs_and_a_changed_one_is_pointed_out(tmp_path, monkeypatch, capfd):
    def folder(exec_id, *arguments, **environment):
        job = folders.describe(Program("script", "train.py", arguments), {"A": "a", **environment}, orders(tmp_path))
        return folders.claim(tmp_path / "run", job, exec_id)

    monkeypatch.chdir(tmp_path)
    write_script(tmp_path, "rate: 1", "c.yaml")
    first = [folder("x"), folder("x"), folder("x", "--seed=2"), folder("x", SEED="2"), folder("x", "--config=c.yaml")]
    assert len(set(first)) == 5 and not capfd.readouterr().err
    assert [folder("y", SEED="2", MASTER_PORT="9", HF_TOKEN="new"), folder("y"), folder("y")] == [first[3], *first[:2]]
    write_script(first[4], "", "checkpoints/step-1/manifest.json"), write_script(tmp_path, "rate: 2", "c.yaml")
    assert folder("y", "--config=c.yaml") not in first
    assert f"does not resume {first[4]}, whose job differs in the file c.yaml" in capfd.readouterr().err
    with pytest.raises(UsageError, match="cannot be written"):
        folders.claim(tmp_path / "c.yaml", folders.JobRecord(("train.py",), {}), "z")
