"""However the agent ends, it leaves no process behind. And when it gives up."""

import os
import signal
from pathlib import Path

import pytest
from support.launching import (
    RunningLauncher,
    await_exit,
    fault,
    in_turn,
    manifest,
    train,
    training_arguments,
    write_script,
)
from support.network import need

from safelaunch.launcher.node import termination

BROOD = """
    import os, signal, subprocess, sys
    from torch.utils.data import DataLoader
    batches = iter(DataLoader(range(100), num_workers=2))
    next(batches)
    # A daemon: no parent, no shared session. It speaks once it is past `exec`, during which /proc shows no variables.
    daemon = "import signal; print(flush=True); signal.pause()"
    shell = subprocess.Popen(["sh", "-c", '"$0" -c "$1" &', sys.executable, daemon], stdout=-1, start_new_session=True)
    shell.stdout.readline(), shell.wait()
    os.write(1, b"up\\n")
    if os.environ["RANK"] == "0" and sys.stdin.readline():
        os.kill(os.getpid(), signal.SIGKILL)
    signal.pause()
"""


def template_of(job):
    (pid,) = [p for p in job.processes() if f"PPid:\t{job.process.pid}\n" in Path(f"/proc/{p}/status").read_text()]
    return pid


@pytest.mark.parametrize(
    "end", [pytest.param("SIGKILL", marks=pytest.mark.fresh), "SIGTERM", "SIGINT", "failure", "template, then SIGTERM"]
)
def test_nothing_outlives_the_agent(tmp_path, end):
    reader, writer = os.pipe()
    with RunningLauncher(tmp_path, ["--nproc-per-node=2", write_script(tmp_path, BROOD)], stdin=reader) as job:
        job.await_output("up", times=2)
        assert len(job.processes()) == 10  # agent, template, and for each rank a worker, two loaders and a daemon
        if end.startswith("template"):
            os.kill(template_of(job), signal.SIGKILL)
        if end == "failure":
            os.write(writer, b"fail\n")
        else:
            job.process.send_signal(number := signal.Signals[end.split()[-1]])
        job.process.wait(60)
        if end == "SIGKILL":
            await_exit(job.processes())
        assert job.processes() == []
        assert job.wait().status == (1 if end == "failure" else -9 if end == "SIGKILL" else 128 + number)
    os.close(reader)
    os.close(writer)


def test_training_survives_the_loss_of_the_template(tmp_path, undisturbed):
    with RunningLauncher(tmp_path, training_arguments(tmp_path, "epochs.py", faults=[fault("hang", 1, 6)])) as job:
        worker = int(job.await_output("hanging ").split()[1])
        os.kill(template := template_of(job), signal.SIGKILL)
        await_exit([template])
        os.kill(worker, signal.SIGKILL)
        result = job.wait().succeeded()
    assert result.finals() == undisturbed()
    assert result.report()["recovery"]["resume_step"] == 5


@pytest.mark.fresh
def test_a_signal_saves_before_it_stops_the_job(tmp_path, undisturbed):
    with RunningLauncher(tmp_path, training_arguments(tmp_path, "epochs.py", faults=[fault("hang", 1, 6)])) as job:
        job.await_output("hanging")
        job.process.terminate()
        stopped = job.wait()
    assert stopped.status == 143
    assert [(manifest(folder)["step"], manifest(folder)["reason"]) for folder in stopped.checkpoints()] == [
        (5, "signal")
    ]
    assert train(tmp_path).succeeded().finals() == undisturbed()


def test_a_script_gets_the_signal_and_nohup_is_respected(tmp_path):
    script = """
        import signal, sys, time
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(print("handled")))
        print("up")
        while True:
            time.sleep(1)
    """
    arguments = ["--signals-to-handle=SIGHUP,SIGUSR1", write_script(tmp_path, script)]
    with RunningLauncher(tmp_path, arguments, prefix=["nohup"]) as job:
        job.await_output("up\n")
        job.process.send_signal(signal.SIGHUP)
        job.process.send_signal(signal.SIGUSR1)
        result = job.wait()
    assert (result.status, result.stdout) == (128 + signal.SIGUSR1, "up\nhandled\n")


def test_the_third_identical_failure_ends_the_job(tmp_path):
    result = train(tmp_path, flags=["--max-restarts=50"], faults=[fault("exception", 1, 4, attempt=None)])
    assert result.status == 1
    assert [result.report(attempt)["restarted"] for attempt in range(3)] == [True, True, False]
    assert "giving up: this is the third time that step 4 has failed in the same way" in result.stderr


def test_the_default_budget_is_three_and_attempts_count_on_across_launches(tmp_path):
    result = train(tmp_path, faults=in_turn(*(fault("exception", 0, step) for step in (2, 3, 4, 5))))
    assert result.status == 1 and "giving up: all 3 restarts are spent" in result.stderr
    again = train(tmp_path, faults=[fault("kill", 1, 9)]).succeeded()
    assert [again.report(attempt)["root_cause"]["step"] for attempt in range(5)] == [2, 3, 4, 5, 9]


def test_as_process_one_it_reaps_orphans_takes_signals_and_leaves_a_message(tmp_path):
    """The script fails unless its orphan is reaped."""
    script = write_script(
        tmp_path,
        """
        import os, select, signal, subprocess
        orphan = int(subprocess.check_output("cat fifo > /dev/null & echo $!", shell=True))
        handle = os.pidfd_open(orphan)
        open("fifo", "w").close()
        select.select([handle], [], [])
        while os.path.exists(f"/proc/{orphan}"):
            os.sched_yield()
        print("reaped by", open("/proc/1/cmdline").read().count("bin/safelaunch"))
        signal.pause()
        """,
    )
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "message").write_text("the script's own\n")
    need("unshare")
    container = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    with RunningLauncher(tmp_path, [script], prefix=container, env={termination.VARIABLE: "message"}) as job:
        job.await_output("reaped by 1")
        os.kill(template_of(job), signal.SIGTERM)  # the only child of `unshare` is the agent
        assert job.wait().status == 143
    assert (tmp_path / "message").read_text() == "the script's own\nstopped on SIGTERM\n"
