"""Every kind of failure, in a script that knows nothing of safelaunch."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from support.launching import SCRIPTS, RunningLauncher, launch, write_script
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

REAL = ("exception", "ValueError: label 1000 is <out> of range", "in real_error")
WAYS = {
    "exception": REAL,
    "hydra": REAL,
    "hard_exit_in_handler": REAL,
    "teardown_first": REAL,
    "mismatched_collective": REAL,
    "recorded": REAL,
    "recorded_segfault": ("signal", "killed by SIGSEGV", "in segfault"),
    "sys_exit": ("exit", "exited with status 7", "in sys_exit"),
    "os_exit": ("exit", "exited with status 9 through os._exit", "in os_exit"),
    "native_exit": ("exit", "exited with status 11", ""),
    "segfault": ("signal", "killed by SIGSEGV", "in segfault"),
    "abort": ("signal", "killed by SIGABRT", "in abort"),
    "sigkill": ("signal", "killed by SIGKILL", ""),
    "sigbus": ("signal", "killed by SIGBUS: /dev/shm may be full", "in sigbus"),
}


def test_each_failure_has_one_root_cause(tmp_path):
    flags = ["--nproc-per-node=3", "--run-dir=run", f"--max-restarts={len(WAYS)}"]
    result = launch(tmp_path, *flags, SCRIPTS / "unchanged.py", *WAYS).succeeded()
    for attempt, (way, (kind, message, frame)) in enumerate(WAYS.items()):
        report, folder = result.report(attempt), result.run_dir / f"failures/attempt-{attempt}"
        cause = report["root_cause"]
        assert (cause["rank"], cause["kind"], cause["step"]) == (1, kind, None), (way, report)
        assert cause["message"].startswith(message) and frame in cause["traceback"], (way, report)
        assert "bootstrap.py" not in cause["traceback"] and "out-of-memory" not in cause["message"]
        assert report["other_failures"] == [], way
        assert all(victim.keys() == cause.keys() and victim["rank"] != 1 for victim in report["victims"])
        assert message in (folder / "report.txt").read_text()
        assert message in ProcessFailure(1, 0, 1, str(folder / "rank-1.json")).message["message"]
    assert result.stderr.count(REAL[1]) == list(WAYS.values()).count(REAL)
    assert "Connection" not in result.stderr
    assert "exit handler after exception\n" in result.stdout


def test_victims_are_summed_up_in_a_line(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os
        import threading
        import torch
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1:
            try:
                raise KeyError("real")
            finally:
                dist.destroy_process_group()
                threading.Event().wait()  # a clean-up that never ends: only the victims speak up
        dist.recv(torch.ones(1), 1)
        """,
    )
    errors = tmp_path / "errors.json"
    result = launch(
        tmp_path, "--nproc-per-node=2", "--run-dir=run", script, env={"TORCHELASTIC_ERROR_FILE": str(errors)}
    )
    assert result.status == 1
    assert result.stderr.startswith("safelaunch: rank 1 (")
    assert "KeyError: 'real'\nsafelaunch: rank 0 failed only because rank 1 did\n" in result.stderr
    assert "restarts only with --max-restarts" in result.stderr
    assert [victim["rank"] for victim in result.report()["victims"]] == [0]
    assert json.loads(errors.read_text())["message"]["message"] == "KeyError: 'real'"


def test_a_syntax_error_on_every_rank_is_shown_once(tmp_path):
    result = launch(tmp_path, "--nproc-per-node=3", write_script(tmp_path, "def broken(:"))
    assert result.status == 1
    assert result.stderr.count("SyntaxError") == 1


@pytest.mark.parametrize("console", ["file", "pipe"])
def test_what_the_console_shows_of_an_awkward_exception(tmp_path, console):
    script = """
        import os, sys
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        print("\\r 50%|##  |", end="\\n" * attempt, file=sys.stderr)
        raise ValueError("head \\x1b[2J" + "x" * 10_000_000 + " tail")
    """
    prefix = ["bash", "-c", 'set -o pipefail; "$@" 2>&1 | cat >&2', "bash"] if console == "pipe" else ()
    result = launch(tmp_path, "--max-restarts=1", "--run-dir=run", write_script(tmp_path, script), prefix=prefix)
    assert result.status == 1
    assert result.stderr.count("|\nsafelaunch: rank 0 (") == 2
    assert result.stderr.count("Traceback") == result.stderr.count("the same traceback as in the last attempt") == 1
    for text in (result.stderr, (result.run_dir / "failures/attempt-1/report.txt").read_text()):
        assert "Traceback" in text and "\x1b" not in text and len(text) < 30_000
        assert re.search(r"ValueError: head \\x1b\[2Jx+ \[\.\.\. 9,990,0\d\d characters cut \.\.\.\] x+ tail", text)


def test_handlers_learn_of_a_failure_and_saves_are_seen_through(tmp_path):
    script = write_script(
        tmp_path,
        """
        import sys
        import torch
        import torch.distributed as dist
        import torch.distributed.checkpoint as dcp
        from safelaunch.handlers import failure_pending, protect
        from safelaunch.handlers.control import link

        class Slow:
            def __reduce__(self):
                dist.barrier()  # rank 1 fails only once this save is under way
                link.current().end.park()  # and it ends only after the attempt is over
                return int, (42,)

        dist.init_process_group("gloo")
        protect()
        assert not failure_pending()
        if dist.get_rank() == 1:
            sys.excepthook = lambda kind, *_: print("the script's own hook saw", kind.__name__)
            log = open("log.txt", "w")
            log.write("buffered")
            dist.barrier()
            try:
                raise ValueError
            finally:
                assert failure_pending()
        torch.save(Slow(), "own.pt")
        assert failure_pending()
        dcp.save({"x": torch.ones(1)}, checkpoint_id="entered")
        """,
    )
    result = launch(tmp_path, "--nproc-per-node=2", "--max-restarts=0", "--run-dir=run", script)
    assert result.report()["root_cause"]["message"] == "ValueError: "
    assert torch.load(tmp_path / "own.pt", weights_only=False) == 42
    assert not (tmp_path / "entered").exists()
    assert (tmp_path / "log.txt").read_text() == "buffered"
    assert result.stdout == "the script's own hook saw ValueError\n"


def test_a_real_out_of_memory_kill(tmp_path):
    own = [line.split(":")[2] for line in Path("/proc/self/cgroup").read_text().splitlines() if ":memory:" in line]
    group = Path(f"/sys/fs/cgroup/memory{own[0] if own else '/none'}/safelaunch-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError:
        pytest.skip("this user cannot make a cgroup v1 memory group")
    try:
        (group / "memory.limit_in_bytes").write_text(str(1 << 30))
        (group / "memory.swappiness").write_text("0")
        script = write_script(tmp_path, "hoard = [b'x' * (1 << 26) for _ in range(32)]")
        enter = ["sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "sh"]
        with RunningLauncher(tmp_path, [script], prefix=enter) as job:
            assert "killed by SIGKILL: the cgroup's counters show an out-of-memory kill" in job.wait().stderr
    finally:
        group.rmdir()
