"""The Slurm script, with real agents, and stand-ins for srun and scontrol."""

import json
import os
import signal

import pytest
from support.launching import BIN, ROOT, SCRIPTS, RunningLauncher, fault, free_port, write_script

pytestmark = pytest.mark.slow

# It ends with 1, as the real one does after any out-of-memory kill in the step.
SRUN = """
    #!/bin/bash
    [ -e refused ] && exit 1
    while [[ $1 == --* ]]; do shift; done
    for ((n = 0; n < SLURM_JOB_NUM_NODES; n++)); do
        SLURM_PROCID=$n env --default-signal=INT,QUIT "$@" &
        echo $! > "task-$n"
    done
    wait
    exit 1
    """
SCONTROL = """
    #!/bin/sh
    rm "busy-$1-$2" 2> /dev/null && exit 1
    case "$1 $2" in
        "show hostnames") printf '127.0.0.1\\nother\\n' ;;
        "show job") printf 'JobId=7 JobName=x\\n   JobState=%s Reason=None\\n' "$(cat state)" ;;
        *) echo "$*" >> requests ;;
    esac
    """


def submit(directory, *arguments, state="RUNNING", restarts=0):
    for name, text in {"srun": SRUN, "scontrol": SCONTROL}.items():
        write_script(directory, text, f"bin/{name}").chmod(0o755)
    (directory / "state").write_text(state)
    (directory / "requests").write_text("")
    slurm = {
        "JOB_ID": 7,
        "JOB_NODELIST": "n[1-2]",
        "JOB_NUM_NODES": 2,
        "SUBMIT_DIR": directory,
        "RESTART_COUNT": restarts,
    }
    env = {f"SLURM_{name}": str(value) for name, value in slurm.items()}
    env |= {"PATH": f"{directory}/bin:{BIN}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    here = ["--nproc-per-node=1", "--local-addr=127.0.0.1", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    return RunningLauncher(directory, [ROOT / "examples/slurm.sbatch", *here, *arguments], "/bin/bash", env)


def outcome(job):
    return job.wait().status, (job.directory / "requests").read_text() == "requeue 7\n"


def signal_tasks(job, number):
    for path in job.directory.glob("task-*"):
        os.kill(int(path.read_text()), number)


def test_a_job_is_requeued_until_it_has_finished_but_not_after_scancel(tmp_path, undisturbed):
    def arguments(*faults):
        return SCRIPTS / "epochs.py", json.dumps({"out": str(tmp_path), "faults": faults})

    endings = [
        (signal.SIGUSR1, "RUNNING", True),
        (signal.SIGTERM, "RUNNING", True),
        (signal.SIGTERM, "COMPLETING", False),
    ]
    for count, (number, state, is_requeued) in enumerate(endings):
        hangs = fault("hang", 1, 3 + 2 * count, "first_batch", None)
        with submit(tmp_path, *arguments(hangs), state=state, restarts=count) as job:
            job.await_output("hanging")
            if number == signal.SIGTERM:
                job.process.terminate()
            signal_tasks(job, number)
            assert outcome(job) == (128 + number, is_requeued), job.stderr()
    with submit(tmp_path, *arguments(), restarts=3) as job:
        result = job.wait().succeeded()
    assert "resumed at step 6" in result.stderr and result.finals() == undisturbed()
    assert not (tmp_path / "requests").read_text()


@pytest.mark.parametrize(
    ("flag", "restarts", "expected"),
    [
        ("--max-restarts=0", 0, (1, False)),
        ("--max-restarts=few", 0, (2, False)),
        ("--health-check=false", 0, (75, True)),
        ("--health-check=false", 50, (75, False)),
    ],
)
def test_only_a_fault_of_the_nodes_is_requeued(tmp_path, flag, restarts, expected):
    script = write_script(tmp_path, "raise ValueError")
    patience = (
        ["--rdzv-conf=join_timeout=1,read_timeout=300"] if "health" in flag else []
    )  # for a node in the sick one's place
    with submit(tmp_path, flag, *patience, script, restarts=restarts) as job:
        assert outcome(job) == expected, job.stderr()


def stand_in_for_agents(directory, text):
    write_script(directory, f"#!/bin/bash\n{text}\n", "bin/safelaunch").chmod(0o755)


@pytest.mark.parametrize(
    ("agents", "files", "expected"),
    [
        ("exit $((SLURM_PROCID ? 2 : 75))", [], (75, True)),
        ("exit $((SLURM_PROCID ? 1 : 75))", [], (1, False)),
        ("exit 138", ["busy-show-job", "busy-requeue-7"], (138, True)),
        ("exit 75", ["refused"], (1, False)),
    ],
    ids=["sick head node", "failed", "busy controller", "no task starts"],
)
def test_what_the_script_makes_of_an_end(tmp_path, agents, files, expected):
    stand_in_for_agents(tmp_path, agents)
    for name in files:
        (tmp_path / name).touch()
    with submit(tmp_path) as job:
        assert outcome(job) == expected, job.stderr()


@pytest.mark.parametrize("name", ["INT", "HUP"])
def test_any_stop_signal_reaches_the_agent(tmp_path, name):
    """Each stand-in signals its task, once that is waiting for it and so has set its traps."""
    waits = (
        "until grep -q '^State:.S' /proc/$PPID/status && (($(sed -n 's/^SigCgt:./0x/p' /proc/$PPID/status) & 0x4000))"
    )
    stand_in_for_agents(
        tmp_path, f"trap 'exit 143' TERM; {waits}; do :; done; kill -{name} $PPID; while [ -e /proc/$PPID ]; do :; done"
    )
    with submit(tmp_path) as job:
        assert outcome(job) == (143, True), job.stderr()
