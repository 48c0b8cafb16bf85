"""A write is given up when it stops moving, and never for being long."""

import json

import pytest
from support.launching import RunningLauncher, launch, manifest, write_script

from safelaunch.export import assemble

# Both the agent and the workers import this. `strike` runs before each write of tensors.
DISK = """
    import os

    def before_writes(strike):
        write = os.write

        def planted(descriptor, data):
            if "/__" in (path := os.readlink(f"/proc/self/fd/{descriptor}")) and len(data) > 1000:
                strike(path)
            return write(descriptor, data)

        os.write = planted
        os.fsync = lambda _: None  # the timeouts are short, and a busy disk must add no stalls to the planted ones
"""


def run(tmp_path, agent, script, *flags):
    write_script(tmp_path, DISK, "disk.py")
    arguments = [write_script(tmp_path, agent, "agent.py"), "--run-dir=run", *flags, write_script(tmp_path, script)]
    with RunningLauncher(tmp_path, arguments, "python") as job:
        return job.wait().succeeded()


def events(result, name):
    lines = (json.loads(line) for log in result.run_dir.glob("events/*") for line in log.read_text().splitlines())
    return [line for line in lines if line["event"] == name]


def values(folder):
    return assemble(folder).contents["state"]["table"].unique().tolist()


STALLS_ONCE = """
    import disk
    from safelaunch.launcher.cli import main

    def strike(path, first=[True]):
        if first and first.pop():
            open("go").close()

    disk.before_writes(strike)
    main()
"""
UNTIL_TWO_MORE = """
    import glob, os, torch
    from safelaunch.handlers import protect
    os.mkfifo("go")
    state = {"table": torch.zeros(1 << 20)}
    guard = protect(state=state)

    def train_until(saved):
        while len(glob.glob("run/checkpoints/*/manifest.json")) < saved:
            state["table"] += 1
            guard.commit()

    train_until(2)
    open("go", "w").close()  # the stalled write goes on, from a buffer that has been reused
    train_until(4)
"""


def test_checkpoints_go_on_after_a_write_that_stalls(tmp_path):
    flags = ["--checkpoint-every=0.1s", "--rescue-timeout=2s", "--keep-checkpoints=99"]
    result = run(tmp_path, STALLS_ONCE, UNTIL_TWO_MORE, *flags)
    lost = events(result, "not_saved")[0]
    assert f"checkpoint of step {lost['step']} is not saved: the storage took nothing" in result.stderr
    assert not list(result.run_dir.glob(f"checkpoints/step-{lost['step']:09}-*"))
    assert len(result.checkpoints()) >= 4
    for folder in result.checkpoints():
        assert values(folder) == [manifest(folder)["step"]]


SLOW = """
    import time, disk
    from safelaunch.launcher.cli import main
    disk.before_writes(lambda path: time.sleep(0.25))
    main()
"""
FAILS_ONCE = """
    import glob, time, disk, torch
    from safelaunch.handlers import protect
    state = {"table": torch.zeros(1 << 22)}
    guard = protect(state=state)
    disk.before_writes(lambda path: time.sleep(0.25))
    for step in range(guard.step + 1, 6):
        state["table"] += 1
        guard.commit()
        if step == 4:
            while not any('"event": "checkpoint"' in open(log).read() for log in glob.glob("run/events/*")):
                time.sleep(0.05)
            raise ValueError
"""


@pytest.mark.slow
def test_no_kind_of_save_is_cut_off_while_it_moves(tmp_path):
    result = run(tmp_path, SLOW, FAILS_ONCE, "--checkpoint-every=3steps", "--rescue-timeout=2s")
    saved = events(result, "checkpoint")
    assert [(event["step"], event["reason"]) for event in saved] == [(3, "periodic"), (4, "failure"), (5, "finished")]
    assert all(event["seconds"] > 3 for event in saved)
    assert [values(folder) for folder in result.checkpoints()] == [[3], [4], [5]]


SLOW_DIGESTS = """
    import time, torch, torch.distributed as dist
    from safelaunch.handlers import protect
    from safelaunch.handlers.state.large import LargeState
    dist.init_process_group("gloo")
    state = {str(n): torch.zeros(1 << 18) for n in range(12)}
    guard = protect(state=state)
    for step in range(3):
        for tensor in state.values():
            tensor += 1
        guard.commit()
    digest = LargeState.digest
    LargeState.digest = lambda *arguments: (time.sleep(0.25), digest(*arguments))[1]
    dist.barrier()
"""


def test_a_saves_digests_are_not_cut_off_while_they_move(tmp_path):
    flags = "--nproc-per-node=2", "--run-dir=run", "--rescue-timeout=4s", "--snapshot-every=off"
    (saved,) = events(
        result := launch(tmp_path, *flags, write_script(tmp_path, SLOW_DIGESTS)).succeeded(), "checkpoint"
    )
    assert saved["step"] == 3 and "not saved" not in result.stderr
