"""Hosts that each cache the sizes and names in the folder that they share."""

import contextlib
import json
import subprocess
import sys

import pytest
from soak import soak
from support.caching_mounts import caching_mount
from support.launching import fault, launch
from support.multi_node_job import MultiNodeJob
from support.network import VirtualNetwork

pytestmark = pytest.mark.nodes

_READER = """
import json, os, sys
from pathlib import Path
from safelaunch.folder_storage import FILE_SYSTEM as storage
folder = Path(sys.argv[1])
files = [folder / name for name in ("size", "get", "blocks")]
assert [os.stat(path).st_size for path in files] == [1, 1, 1] and not os.path.exists(folder / "new")
print(flush=True), input()
cached = [os.stat(path).st_size for path in files]
blocks = b"".join(map(bytes, storage.blocks(files[2])))
found = [cached, storage.size(files[0]), storage.get(files[1]).decode(), blocks.decode()]
print(json.dumps([*found, os.path.exists(folder / "new"), storage.get(folder / "new/file").decode()]))
"""


def test_reads_get_past_cached_sizes_and_cached_absence(tmp_path):
    (folder := tmp_path / "shared").mkdir()
    for name in ("size", "get", "blocks"):
        (folder / name).write_text("1")
    with VirtualNetwork(tmp_path / "network") as network, caching_mount(host := network.host("a"), folder, seconds=6):
        command = [*host.prefix, sys.executable, "-c", _READER, folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as reader:
            assert reader.stdout.readline()
            for name in ("size", "get", "blocks"):
                (folder / name).write_text("12345")
            (folder / "new").mkdir()
            (folder / "new/file").write_text("here")
            found = json.loads(reader.communicate("\n")[0])
    assert found == [[1, 1, 1], 5, "12345", "12345", False, "here"]
    assert str(tmp_path) not in open("/proc/self/mounts").read()  # noqa: SIM115


_LOCKER = """
import os, sys
from pathlib import Path
from safelaunch.launcher.storage.lock import RunLock
folder = Path(sys.argv[1])
os.stat(folder / ".safelaunch-lock")
print(flush=True), input()
lock = RunLock(folder, "the job", print)
print("held", flush=True), input()
"""


def test_a_node_sees_that_its_own_job_has_signed_the_lock(tmp_path):
    (folder := tmp_path / "shared").mkdir()
    (folder / ".safelaunch-lock").touch()
    with VirtualNetwork(tmp_path / "network") as network, contextlib.ExitStack() as stack:
        agents = []
        for host in map(network.host, "ab"):
            stack.enter_context(caching_mount(host, folder, seconds=60))
            command = [*host.prefix, sys.executable, "-c", _LOCKER, folder]
            agents.append(stack.enter_context(subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1)))
            assert agents[-1].stdout.readline()
        for agent in agents:
            agent.stdin.write("\n")
            assert agent.stdout.readline() == "held\n"
        for agent in agents:
            agent.stdin.write("\n")


def test_a_host_outside_the_job_asks_for_checkpoints(tmp_path):
    with MultiNodeJob(tmp_path, 2, caching=True, faults=[fault("wait", None, 5, "forward")]) as job:
        job.start("a", "b")
        job.await_note(waiting=True)
        job.enter_context(caching_mount(host := job.network.host("c"), job.run, seconds=60))
        for flags in ([], ["--keep"]):
            result = launch(tmp_path, "save", "run", *flags, host=host).succeeded()
            assert "saved step 4" in result.stderr and (tmp_path / result.stdout.strip() / "manifest.json").exists()
        assert not list(job.run.glob("requests/*.asked"))
        job.finish()
        job.check_training()


@pytest.mark.parametrize("mode", ["fsdp2", "lightning"])
def test_the_soaks_faults_with_a_caching_mount_on_each_node(tmp_path, mode):
    counts = soak(tmp_path, mode, 3, 6, f"caching/{mode}", caching=True)
    assert counts["exact resumes"] and counts["check: matched"] and counts["caching mounts"] >= 3
