"""The same command under torchrun and under safelaunch."""

import json
import re
import socket
import sys

import pytest
from support.launching import MARK, OLDER_TORCH, SCRIPTS, free_port, launch, without_gloo, write_script

pytestmark = pytest.mark.fresh_workers

DESCRIBE = SCRIPTS / "describe.py"
AWKWARD = ["--checkpoint", "x", "--run-dir=y", "-h", "--", "", "a b", "--nproc", "-m", "${local_rank}", "é$HOME"]


def observe(directory, launcher, arguments, env, differing):
    out = directory / launcher
    out.mkdir()
    env = {"OUT": str(out), "PET_LOCAL_ADDR": "127.0.0.1", "PET_LOG_DIR": str(out / "logs"), **env}
    result = launch(directory, *arguments, launcher=launcher, env=env).succeeded()
    facts = {path.name: json.loads(path.read_text()) for path in out.glob("facts-*")}
    for found in facts.values():
        variables = found["environment"]
        for name in ("OUT", "PET_LOG_DIR", "TORCHELASTIC_ERROR_FILE", MARK, *differing):
            variables[name] = bool(variables[name])
        for name in ("PET_MASTER_PORT", "TORCH_FR_BUFFER_SIZE") if OLDER_TORCH else ():
            variables.pop(name, None)
        # The agent enforces the group's timeout itself, wherever its bootstrap runs.
        watchdog = "0" if launcher == "safelaunch" and "--no-python" not in arguments else "1"
        assert variables.pop("TORCH_NCCL_ASYNC_ERROR_HANDLING") == watchdog
        for name in ("TORCH_NCCL_ENABLE_MONITORING", "TORCH_NCCL_RETHROW_CUDA_ERRORS") if watchdog == "0" else ():
            assert variables.pop(name) == "0"
        found["environment"] = {name: value for name, value in variables.items() if not name.startswith("SAFELAUNCH_")}
    logs = {re.sub(r".*/attempt_", "", str(path)): sorted(path.read_text().splitlines()) for path in out.rglob("*.log")}
    console = [sorted(re.findall(r".*(?:apple|pear)$", text, re.MULTILINE)) for text in (result.stdout, result.stderr)]
    assert facts
    return {"facts": facts, "logs": logs, "console": console}


FILTERS = [] if OLDER_TORCH else ["--duplicate-stdout-filters=2 apple"]
RANDOM = ("MASTER_PORT", "TORCHELASTIC_RUN_ID")
CASES = {
    "script": (["--nproc_per_node=2", DESCRIBE, *AWKWARD], {}),
    "cold": (["--nproc-per-node", "auto", DESCRIBE], {"PET_NO_WARM_START": "1", "OMP_NUM_THREADS": "3"}),
    "module": (["--standalone", "--role=r", "--max-restarts=2", "-m", "describe", "-m"], {"PYTHONPATH": str(SCRIPTS)}),
    "no python": (["--nproc-per-node=2", "--no-python", sys.executable, DESCRIBE, "--tee"], {}),
    "tee": (
        ["--nproc-per-node=3", "--tee=3", "--local-ranks-filter=0,2", *FILTERS, DESCRIBE],
        {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "<${role_name} ${rank}>"},
    ),
    "variables": (
        [DESCRIBE],
        {"PET_NPROC_PER_NODE": "3", "PET_REDIRECTS": "0:1,1:2", "PET_TEE": "2:1", "PET_MAX_RESTARTS": "5"}
        | {"PET_VIRTUAL_LOCAL_RANK": "1", "CUDA_VISIBLE_DEVICES": "4,2,7", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
    ),
}


@pytest.mark.parametrize("case", [pytest.param(case, marks=[pytest.mark.fresh] * (case == "script")) for case in CASES])
def test_workers_cannot_tell_the_launchers_apart(tmp_path, case):
    theirs, ours = (observe(tmp_path, launcher, *CASES[case], RANDOM) for launcher in ("torchrun", "safelaunch"))
    assert ours == theirs


def test_a_static_endpoint(tmp_path):
    arguments = ["--nnodes=1", "--node-rank=0", "--rdzv-id=job", f"--master-port={free_port()}", DESCRIBE]
    theirs, ours = (observe(tmp_path, launcher, arguments, {}, ()) for launcher in ("torchrun", "safelaunch"))
    assert ours == theirs


def test_run_path(tmp_path):
    arguments = ["--run-path", "--start-method=spawn", DESCRIBE, "x"]
    theirs, ours = (observe(tmp_path, name, arguments, {}, RANDOM) for name in ("torchrun", "safelaunch"))
    for key in ("argv", "name", "file", "environment"):
        assert ours["facts"]["facts-0.json"][key] == theirs["facts"]["facts-0.json"][key]


def test_restarts_on_a_fixed_port_get_a_fresh_store_and_keep_their_logs(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        if dist.get_rank() == 3:
            print("attempt", attempt)
            assert attempt == "2"
        dist.barrier()
        """,
    )
    flags = ["--nproc-per-node=4", "--max-restarts=2", f"--master-port={free_port()}", "-r3", "--run-dir=run"]
    result = launch(tmp_path, *flags, script).succeeded()
    logs = sorted(result.run_dir.glob("logs/*/attempt_*/3"))
    assert [without_gloo((folder / "stdout.log").read_text()) for folder in logs] == [
        f"attempt {n}\n" for n in range(3)
    ]
    assert ["AssertionError" in (folder / "stderr.log").read_text() for folder in logs] == [True, True, False]


def test_the_hostname_in_the_log_prefix(tmp_path):
    flags = ["--tee=1", "--log-line-prefix-template=${hostname}:${rank}: "]
    result = launch(tmp_path, *flags, write_script(tmp_path, "print('hello')")).succeeded()
    assert result.stdout == f"{socket.gethostname()}:0: hello\n"


def test_a_gloo_thread_that_waits_for_the_gil_does_not_abort_a_finished_script(tmp_path):
    script = """
        import sys, time
        import torch, torch.distributed as dist

        dist.init_process_group("gloo")
        sys.setswitchinterval(100)
        dist.group.WORLD.allreduce_coalesced([torch.ones(1) for _ in range(50_000)])
        end = time.monotonic() + 0.5
        while time.monotonic() < end:  # the thread is left with the tensors, and without the GIL
            pass
    """
    assert "terminate called" not in launch(tmp_path, write_script(tmp_path, script)).succeeded().stderr
