"""Recovery on three hosts in network namespaces, with a three-member etcd, beside torchrun on the same hosts."""

import contextlib
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from common import HERE, verdict

sys.path.append(str(HERE.parent / "tests"))
from support.launching import RunningLauncher
from support.network import EtcdCluster, VirtualNetwork

FAULTS, PATIENCE = 5, 60


class Run(contextlib.ExitStack):
    def __init__(self, launcher):
        super().__init__()
        self.launcher, self.jobs = launcher, {}
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(dir=HERE, prefix=".scratch-")))
        self.network = self.enter_context(VirtualNetwork(self.directory / "network"))
        ports = [(2379 + 10 * n, 2380 + 10 * n) for n in range(3)]
        self.etcd = self.enter_context(EtcdCluster(self.directory, ports, self.network.switch))
        (self.directory / "stamps").touch()

    def start(self, *names):
        flags = ["--nnodes=2:3", "--max-restarts=99", "--rdzv-backend=etcd3", f"--rdzv-endpoint={self.etcd.endpoints}"]
        env = {"GLOO_SOCKET_IFNAME": "eth0", "PET_SNAPSHOT_EVERY": None}
        if self.launcher == "torchrun":
            env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # or its restarts fail
        for name in names:
            self.network.publish(name, name)
        for name in names:
            arguments = [*flags, HERE / "nodes_model.py", 0.02]
            job = RunningLauncher(self.directory, arguments, self.launcher, env, prefix=self.network.host(name).prefix)
            self.jobs[name] = self.enter_context(job)

    def stamps(self, event, after=0.0):
        rows = map(str.split, (self.directory / "stamps").read_text().rpartition("\n")[0].splitlines())
        rows = [(float(at), int(ranks), host, int(rank)) for name, at, ranks, host, rank in rows if name == event]
        return [row for row in rows if row[0] > after]

    def resumed(self, ranks, after):
        """When the slowest of that many ranks had finished its first step. None if they never did."""
        while time.monotonic() < after + PATIENCE:
            time.sleep(0.5)
            if len(firsts := [row for row in self.stamps("first", after) if row[1] == ranks]) >= ranks:
                time.sleep(1)
                return max(firsts)[0]
        return None

    def failure(self, rank):
        began = time.monotonic()
        (self.directory / f"fail-{rank}").touch()
        return self.resumed(3, began) - self.stamps("fault", began)[0][0]

    def silent_loss(self, rank):
        host = next(row[2] for row in reversed(self.stamps("first")) if row[3] == rank)
        self.network.cut(host)
        began = time.monotonic()
        self.jobs.pop(host).__exit__()
        return (end := self.resumed(2, began)) and end - began

    def join(self, name):
        began = time.monotonic()
        self.start(name)
        end = self.resumed(3, began)
        return end and end - max(row for row in self.stamps("step", began) if row[1] == 2)[0]


def measure(launcher):
    with Run(launcher) as run:
        began = time.monotonic()
        run.start("a", "b", "c")
        run.resumed(3, began)
        found = {"failure": median(run.failure(n % 3) for n in range(FAULTS)), "loss": run.silent_loss(2)}
        if found["loss"] is not None:
            found["join"] = run.join("d")
            found["leader"] = run.silent_loss(0)
        return found


def show(seconds):
    return f"not within {PATIENCE} s" if seconds is None else f"{seconds:.2f} s"


if __name__ == "__main__":
    ours, theirs = measure("safelaunch"), measure("torchrun")
    ratio = theirs["failure"] / ours["failure"]
    for key, name, target, met in [
        ("failure", "a worker's failure", f"{ratio:.1f}x; 10x", ratio >= 10),
        ("loss", "the silent loss of a node", "15 s", ours["loss"] < 15),
        ("leader", "the silent loss of rank 0's node", "15 s", ours["leader"] < 15),
        ("join", "the pause for a join", "3 s", ours["join"] < 3),
    ]:
        peer = show(theirs[key]) if key in theirs else "not measured"
        print(f"{name}: torchrun {peer}, safelaunch {show(ours[key])} ({target} {verdict(met)})")
