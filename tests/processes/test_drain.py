"""A signal at any moment stops all ranks at one step, and the next launch goes on from it."""

import os
import random
import signal
import urllib.error
import urllib.request

import pytest
from support.launching import (
    RunningLauncher,
    fault,
    free_port,
    in_turn,
    launch,
    manifest,
    train,
    training_arguments,
    write_script,
)

# The script, how many times it is stopped, its settings, and a place in it that every step passes.
RUNS = {
    "ddp": ("epochs.py", 5, {"epochs": 40, "loader": {"num_workers": 1, "persistent_workers": True}}, "first_batch"),
    "fsdp2": ("sharded.py", 3, {"layout": "fsdp2", "steps": 100}, "forward"),
    "lightning": ("lit.py", 2, {"trainer": {"min_epochs": 12, "max_epochs": 12}}, "last_batch"),
}


@pytest.mark.parametrize("name", ["ddp", "fsdp2", "lightning"])
@pytest.mark.slow
def test_signals_at_seeded_moments(tmp_path, undisturbed, name):
    script, stops, config, place = RUNS[name]
    chooser, flags = random.Random(name), ["--signals-to-handle=SIGUSR1"]
    last = {"ddp": 160, "fsdp2": 100, "lightning": 48}[name]
    for turn in range(stops):
        # Each launch stops at the end of its share of the steps, so that a slow test leaves some for the next.
        limit = fault("hang", 0, (turn + 1) * last // stops, "forward" if name == "fsdp2" else "last_batch")
        faults = [limit, fault("announce", 0, where=place)]
        number = chooser.choice([signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]) if turn else signal.SIGTERM
        with RunningLauncher(
            tmp_path, training_arguments(tmp_path, script, flags=flags, faults=faults, **config)
        ) as job:
            job.await_output("reached", times=chooser.randint(2, 9))
            # Every other time, as from Slurm: the workers and their loaders get it too, and the agent last.
            others = [pid for pid in job.processes() if pid != job.process.pid] if turn % 2 == 0 else []
            for pid in (*sorted(others), job.process.pid):
                os.kill(pid, number)
            result = job.wait()
            assert (result.status, job.processes()) == (128 + number, []), repr(result)
        assert manifest(result.checkpoints()[-1])["exact"]
    result = train(tmp_path, script, **config).succeeded()
    assert result.finals() == undisturbed(script, **config)
    for rank in range(2):
        assert result.notes("step", rank) == sorted(set(result.notes("step", rank)))


@pytest.mark.parametrize("flags", [["--shutdown-timeout=3"], []], ids=["shutdown timeout", "second ctrl-c"])
def test_a_save_that_stalls_does_not_hold_up_the_stop(tmp_path, flags):
    faults = [fault("hang", 1, 6), fault("hang", None, where="write")]  # else the wait would be five minutes
    with RunningLauncher(tmp_path, training_arguments(tmp_path, "epochs.py", flags=flags, faults=faults)) as job:
        job.await_output("hanging")
        job.process.send_signal(signal.SIGINT)
        job.await_output("hanging", times=2)
        if not flags:
            job.process.send_signal(signal.SIGINT)
        result = job.wait()
    assert (result.status, result.checkpoints()) == (130, [])
    assert "step 5 could not be saved" in result.stderr


def get(port, path):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://127.0.0.1:{port}{path}"
        ) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, ""


def test_metrics_and_probes(tmp_path):
    port = free_port()
    faults = in_turn(fault("kill", 0, 3), fault("exception", None, 6, "optimizer"), fault("hang", 1, 3, "first_batch"))
    with RunningLauncher(
        tmp_path, training_arguments(tmp_path, "epochs.py", flags=[f"--metrics-port={port}"], faults=faults)
    ) as job:
        job.await_output("hanging")
        job.await_event("resumed", times=2)
        job.await_event("checkpoint")  # the first rescue's, which is written behind the restart
        samples = dict(line.split() for line in get(port, "/metrics")[1].splitlines() if not line.startswith("#"))
        assert [get(port, path)[0] for path in ("/healthz", "/readyz", "/other")] == [200, 200, 404]
        taken = launch(tmp_path, "--local-addr=127.0.0.1", f"--metrics-port={port}", write_script(tmp_path, ""))
    assert taken.status == 2 and f"cannot listen on port {port}" in taken.stderr
    expected = {
        "step": 2,
        'restarts_total{cause="signal"}': 1,
        'restarts_total{cause="exception"}': 1,
        'restarts_total{cause="hang"}': 0,
        "steps_lost_total": 3,
        "recovery_seconds_count": 2,
        "checkpoint_seconds_count": 1,
    }
    assert {name: float(samples[f"safelaunch_{name}"]) for name in expected} == expected
    assert 0 < float(samples["safelaunch_goodput_ratio"]) < 1
