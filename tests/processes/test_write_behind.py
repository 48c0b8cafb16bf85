"""A rescue's way from the agent's memory to the storage, with faults while it is under way."""

import contextlib
import json
import os
import re
import shutil
import signal
import textwrap
from pathlib import Path

import pytest
from support.director import DIRECTED, Director
from support.launching import RunningLauncher, await_exit, fault, in_turn, manifest, stopped, train, training_arguments

from safelaunch.checkpoint import verify
from safelaunch.launcher.storage.rundir import RunDirectory

pytestmark = pytest.mark.slow

SCRIPT = "steps.py"
ASKING = fault("ask", 1, None, "forward", attempt=None)


@contextlib.contextmanager
def directed(directory, flags=(), **config):
    """Rank 1 asks the director in every step, and waits in three of them."""
    arguments = training_arguments(directory, SCRIPT, flags=flags, faults=[ASKING], **config)
    with Director(directory, lambda: job.stderr()) as director:
        traps = {step: director.trap("forward", step=step) for step in (3, 6, 9)}
        with RunningLauncher(directory, arguments, env=DIRECTED) as job:
            yield job, director, traps


def fail(trap):
    trap.wait()
    trap.open("exception")


def said(job):
    return [
        (verb, int(step)) for verb, step in re.findall(r"(?m)^safelaunch: (rescued|saved) step (\d+)", job.stderr())
    ]


def published(directory):
    """The steps of the checkpoints, each of which must be whole."""
    return sorted(verify(path.parent).step for path in directory.glob("run/checkpoints/*/manifest.json"))


def held_steps(job):
    links = []
    for path in Path(f"/proc/{job.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(path))
    return {int(step) for step in re.findall(r"safelaunch-held/step-(\d+)", " ".join(links))}


def events(directory, name):
    (log,) = directory.glob("run/events/*.jsonl")
    return [event for event in map(json.loads, log.read_text().splitlines()) if event["event"] == name]


def test_two_more_failures_and_a_signal_during_the_write_lose_nothing(tmp_path, undisturbed):
    with directed(tmp_path) as (job, director, traps):
        writing, resumed = director.trap("store", stage="middle", every=True), director.trap("forward", attempt=3)
        fail(traps[3])
        writing.wait()
        fail(traps[6])
        fail(traps[9])
        resumed.wait()
        job.process.send_signal(signal.SIGTERM)
        job.await_event("signal")
        assert said(job) == [("rescued", 2), ("rescued", 5), ("rescued", 8)]
        assert held_steps(job) == {2, 5, 8} and not published(tmp_path)
        writing.open()
        job.await_event("checkpoint", 3)
        resumed.open()
        stopped = job.wait()
        assert said(job)[3:] == [("saved", 2), ("saved", 5), ("saved", 8)]
    assert stopped.status == 143 and "to resume from step 8" in stopped.stderr and published(tmp_path) == [5, 8]
    assert [(event["attempt"], event["step"]) for event in events(tmp_path, "checkpoint")] == [(0, 2), (1, 5), (2, 8)]
    result = train(tmp_path, SCRIPT).succeeded()
    assert result.notes("at") == [0, 2, 5, 8, 8] and result.finals() == undisturbed(SCRIPT)


def test_a_flipped_byte_is_not_published_and_neither_is_the_write_of_a_killed_agent(tmp_path, undisturbed):
    with directed(tmp_path) as (job, director, traps):
        reading = director.trap("recall", stage="middle")
        fail(traps[3])
        reading.wait()
        traps[6].wait()  # so the checkpoint in its place is of step 5
        reading.open("flip")
        job.await_event("checkpoint")
        assert "does not match its checksum in the memory of" in job.stderr()
        assert "step 2 was lost before it was saved" in job.stderr() and published(tmp_path) == [5]
        writing = director.trap("store", stage="middle", every=True)
        traps[6].open()
        fail(traps[9])
        writing.wait()
        processes = job.processes()
        job.process.kill()
        await_exit(processes)
        assert said(job) == [("rescued", 2), ("rescued", 8)] and published(tmp_path) == [5]
    result = train(tmp_path, SCRIPT).succeeded()
    assert "its save never finished" in result.stderr and "resumed at step 5" in result.stderr
    assert result.finals() == undisturbed(SCRIPT)


def test_a_written_checkpoint_is_freed_once_a_snapshot_is_newer(tmp_path):
    with directed(tmp_path, ["--snapshot-every=7steps"], steps=15) as (job, director, traps):
        fail(traps[3])
        traps[6].wait()
        job.await_event("checkpoint")
        assert held_steps(job) == {2}
        # The ranks wait at step 14 for its snapshot, which is placed only when that of step 7 is whole.
        later = director.trap("forward", step=15)
        traps[6].open()
        traps[9].open()
        later.wait()
        assert held_steps(job) == set()


@pytest.mark.parametrize(
    ("snapshots", "line"),
    [("off", "memory has no room for rescues"), ("2steps", "memory has room for snapshots, but not for rescues")],
)
def test_where_memory_is_short_a_rescue_is_written_first(tmp_path, undisturbed, snapshots, line):
    """The state is nearly all one table of 80,000 bytes. There is room for it once, or for the snapshots' two sets."""
    room = 150_000 if snapshots == "off" else 250_000
    agent = "from safelaunch.launcher import cli; from safelaunch.launcher.node import buffers; "
    agent += f"buffers.SnapshotBuffers.room = lambda self: {room}; cli.main()"
    faults = in_turn(fault("exception", 1, 6, "forward"))
    arguments = training_arguments(tmp_path, SCRIPT, flags=[f"--snapshot-every={snapshots}"], faults=faults)
    with RunningLauncher(tmp_path, ["-c", agent, *arguments], "python") as job:
        result = job.wait().succeeded()
        assert said(job) == [("saved", 5), ("saved", 12)]
    assert result.stderr.count(line) == 1 and result.stderr.index("saved step 5") < result.stderr.index("resumed at")
    assert [manifest(folder)["step"] for folder in result.checkpoints()] == [5, 12]
    assert result.finals() == undisturbed(SCRIPT)


# The write behind begins only when something waits for it.
LATE = """
import errno, glob, os
from safelaunch.launcher import cli
from safelaunch.launcher.leader.starter import Starter
from safelaunch.launcher.node.buffers import SnapshotBuffers
from safelaunch.launcher.saving import backlog
from safelaunch.launcher.storage.checkpoints import Checkpoints
backlog.HEAD_START_SECONDS, backlog.Backlog.end_head_start = 3600, lambda self: None
"""


def written_late(directory, patch, script=SCRIPT, **options):
    agent = f"{LATE}{textwrap.dedent(patch)}\ncli.main()"
    return RunningLauncher(directory, ["-c", agent, *training_arguments(directory, script, **options)], "python")


def test_an_agent_that_ends_on_a_fault_of_its_own_first_saves_the_rescue(tmp_path):
    patch = "Starter.announce_resume = lambda self, start, restart: 1 / (restart is None)"
    with written_late(tmp_path, patch, faults=[fault("exception", 1, 6, "forward")]) as job:
        result = job.wait()
    assert result.status == 70 and published(tmp_path) == [5], result


def test_a_held_checkpoint_is_not_written_into_a_directory_that_another_job_has_taken(tmp_path):
    faults = in_turn(fault("exception", 1, 6, "forward"), fault("hang", 1, 6, "forward"))
    with written_late(tmp_path, "", faults=faults) as job:
        job.await_output("hanging")
        job.await_event("resumed")
        with stopped(job.process):
            shutil.rmtree(run_dir := tmp_path / "run")
            RunDirectory(run_dir, pytest.fail, job="the second")
            before = set(run_dir.rglob("*"))
        result = job.wait()
    assert result.status == 143 and set(run_dir.rglob("*")) == before, result
    assert {verify(folder).step for folder in tmp_path.glob("run.displaced-*/checkpoints/*")} == {5}


def test_a_held_checkpoint_that_a_rewind_finds_unwritable_is_reported_as_lost(tmp_path):
    patch = """
        def refuse(self, folder):
            raise OSError(errno.EIO, "planted")
        Checkpoints.begin_again = refuse
    """
    faults = in_turn(fault("exception", 1, 7, "backward"), fault("rewind", None, 7, "rewind"))
    options = {"flags": ["--keep-every=4steps"], "faults": faults, "rewind": {"steps": 3}}
    with written_late(tmp_path, patch, "spiky.py", **options) as job:
        result = job.wait().succeeded()
    assert result.notes("at") == [0, 6, 4] and "step 6 was lost before it was saved" in result.stderr, result


def test_a_held_checkpoint_does_not_count_against_the_room_that_the_job_says_it_has(tmp_path):
    """There is room for three sets of the state's 80,000 bytes, and not for four."""
    patch = """
        def holds():
            for path in glob.glob("/proc/self/fd/*"):
                try:
                    if "safelaunch-held" in os.readlink(path):
                        return True
                except FileNotFoundError:  # another thread has closed it
                    pass
            return False
        SnapshotBuffers.room = lambda self: 330_000 - 80_000 * holds()
    """
    faults = [fault("exception", 1, 6, "forward")]
    with written_late(tmp_path, patch, flags=["--snapshot-every=2steps"], faults=faults) as job:
        result = job.wait().succeeded()
    assert re.findall(r"memory has (.*) \(", result.stderr) == ["room for snapshots and rescues"]
