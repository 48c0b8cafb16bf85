"""A run directory that really stalls, or is really slow, for every process of a job and for no other.

The job sees the folder through a FUSE mount in a namespace of its own. The test sees the folder itself.

    with slow_storage(tmp_path / "run") as storage, RunningLauncher(tmp_path, arguments, host=storage.host) as job:
        with storage.stalled():
            ...
"""

import contextlib
import fcntl
import subprocess

from .caching_mounts import caching_mount
from .launching import RunningLauncher, stopped
from .network import Host, need


class SlowStorage:
    def __init__(self, hosts, daemons):
        self.host = hosts[0]  # a command that begins with its `prefix` sees the mount
        self._daemons = daemons

    def stalled(self):
        """No call on the folder returns, not even a `stat`. A process that has a file open there cannot end."""
        return stopped(*self._daemons)


@contextlib.contextmanager
def slow_storage(folder, megabytes_per_second=None, hosts=None):
    """The rate holds for each host's reads, and for its writes. Without `hosts`, it makes one with only loopback."""
    need("ip", "unshare", "nsenter")
    folder.mkdir(parents=True, exist_ok=True)
    rates = [f"--{way}-rate={megabytes_per_second * 1e6:.0f}" for way in ("read", "write") if megabytes_per_second]
    with contextlib.ExitStack() as stack:
        if hosts is None:
            hosts = [Host("localhost", "127.0.0.1", ["unshare", "-rnum"])]
            stack.callback(subprocess.Popen.communicate, hosts[0].keeper)
            hosts[0].run("ip link set lo up; hostname localhost")
        yield SlowStorage(hosts, [stack.enter_context(caching_mount(host, folder, 0, rates)) for host in hosts])


def launch_with_stall(directory, arguments, before=lambda job: None, during=lambda: None, **options):
    """Stalls `run` from the script's first planted `announce` to its second. Its `wait` comes after the first."""
    with open(directory / "gate", "w") as gate, slow_storage(directory / "run") as storage:
        fcntl.flock(gate, fcntl.LOCK_EX)
        with RunningLauncher(directory, arguments, host=storage.host, **options) as job:
            job.await_output("reached ")
            before(job)
            with storage.stalled():
                fcntl.flock(gate, fcntl.LOCK_UN)
                job.await_output("reached ", times=2)
                assert not (directory / "run/failures").exists()
                during()
            return job.wait()
