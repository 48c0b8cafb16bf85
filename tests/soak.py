"""The chaos soak: seeded faults of every kind, at moments that the clock decides. `test_soak.py` is its short form.

.venv/bin/python tests/soak.py [--faults 504] [--nodes 3 1] [--seed 0]
"""

import argparse
import collections
import contextlib
import json
import os
import random
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import ANY

from fleet import SAMPLES, Fleet
from harness import await_exit

from safelaunch.checkpoint import Folder, verify
from safelaunch.launcher.store import reading

MODES = ("ddp", "fsdp2", "lightning")
# The signal that plants each, and the root cause's kind and words.
WORKER_FAULTS = {
    "exception": (signal.SIGUSR1, "exception", "the soak's exception"),
    "exit": (signal.SIGUSR2, "exit", "exited with status 3"),
    "kill": (signal.SIGKILL, "signal", "SIGKILL"),
    "segfault": (signal.SIGSEGV, "signal", "SIGSEGV"),
    "hang": (signal.SIGSTOP, "hang", "is stopped by a signal"),
}
WEIGHTS = {"exception": 9, "exit": 3, "kill": 9, "segfault": 3, "hang": 2, "template": 1, "drain": 1, "agent": 1}
NODE_WEIGHTS = {"node": 1, "partition": 1, "etcd": 1}
FLAGS = [
    "--max-restarts=100000",
    "--hang-timeout=4",
    "--snapshot-every=3steps",
    "--checkpoint-every=20steps",
    "--keep-checkpoints=8",
]


class Soak:
    def __init__(self, fleet, nodes, ranks, seed):
        self.fleet, self.nodes, self.ranks, self.random = fleet, nodes, ranks, random.Random(seed)
        self.planted, self.expected, self.checkpoints = collections.Counter(), {}, {}
        self._mark, self._offset, self._notes, self._usage = 0, 0, [], {}

    def notes(self):
        with open(self.fleet.directory / "notes.jsonl", "rb") as file:
            file.seek(self._offset)
            data = file.read().rpartition(b"\n")[0]
        self._offset += len(data) + bool(data)
        self._notes += map(json.loads, data.splitlines())
        return self._notes

    def starts(self):
        lines = (line for log in self.fleet.run.glob("events/*") for line in log.read_text().splitlines())
        return sorted((json.loads(line) for line in lines if '"attempt_started"' in line), key=lambda e: e["attempt"])

    def settle(self):
        """Wait for an attempt after the last fault, and return its workers."""
        self.fleet.await_note(after=self._mark, start=ANY)
        first = next(n for n, note in enumerate(self.notes()) if n >= self._mark and "start" in note)
        self.fleet.await_note(after=first, done=2)
        workers = {note["rank"]: note for note in self.notes() if "pid" in note}
        self.attempt = self.starts()[-1]["attempt"]
        return workers

    def strike(self, kind):
        fleet, workers = self.fleet, self.settle()
        self.check_checkpoints()
        self.check_usage(workers[0]["host"])
        time.sleep(self.random.uniform(0, 0.3))
        victim = workers[rank := self.random.randrange(self.ranks)]
        host, self._mark = victim["host"], len(self.notes())
        self.planted[kind] += 1
        if kind in ("template", "etcd"):  # neither disturbs training, so a worker's fault follows
            os.kill(victim["parent"], signal.SIGKILL) if kind == "template" else self.restart_etcds_leader()
            kind = "kill"
        if kind in WORKER_FAULTS:
            os.kill(victim["pid"], WORKER_FAULTS[kind][0])
            self.expected[self.attempt] = (rank, *WORKER_FAULTS[kind][1:])
            return
        if kind != "drain" and self.nodes > 1:
            self.expected[self.attempt] = (rank, "node_lost", "")
        if kind == "partition":
            fleet.lab.cut(host)
            await_exit([worker["pid"] for worker in workers.values()], 100)
            fleet.lab.heal(host)
            return
        job = fleet.jobs[host]
        if kind == "drain":
            job.process.terminate()
            fleet.leave(host, 143)
        elif kind == "agent":
            job.process.kill()
            await_exit(job.processes())
            assert not fleet.jobs.pop(host).processes()
        else:
            fleet.kill(host, silently=True)
            host = f"{host[0]}{len(fleet.lab.hosts)}"
        fleet.start(host)

    def restart_etcds_leader(self):
        self.fleet.etcd.kill(self.fleet.etcd.leader())
        self.fleet.etcd.start()

    def check_checkpoints(self):
        """Every one that is seen must verify. One that is pruned meanwhile is no fault."""
        for name, found in self.fleet.checkpoints().items():
            if name not in self.checkpoints:
                self.checkpoints[name] = found
                with contextlib.suppress(FileNotFoundError), reading(path := self.fleet.run / "checkpoints" / name):
                    assert Folder.at(path).never_committed() or verify(path)

    def check_usage(self, leader):
        """In steady training, against what the same agent had in its first few attempts in the same role."""
        for host, job in self.fleet.jobs.items():
            process = Path(f"/proc/{job.process.pid}")
            pages = int((process / "statm").read_text().split()[1])
            usage = len(os.listdir(process / "fd")), len(os.listdir(process / "task")), pages * 4096 >> 20
            history = self._usage.setdefault((job.process.pid, host == leader), [])
            history.append(usage)
            assert len(job.processes()) == 2 + self.ranks // self.nodes, self.fleet.output()
            if len(history) > 8:
                early = [max(column) for column in zip(*history[:5], strict=True)]
                late = [min(column) for column in zip(*history[-3:], strict=True)]
                assert all(b <= a + room for a, b, room in zip(early, late, (3, 2, 24), strict=True)), history

    def check_root_causes(self):
        reports = {int(path.parent.name[8:]) for path in self.fleet.run.glob("failures/*/report.json")}
        assert reports == self.expected.keys(), self.fleet.output()
        for attempt, (rank, kind, words) in self.expected.items():
            root = self.fleet.report(attempt)["root_cause"]
            assert (root["rank"], root["kind"]) == (rank, kind) and words in root["message"], (
                attempt,
                rank,
                kind,
                root,
            )

    def check_resumes(self):
        """Each rank must begin with the state that it had after that step, and see each sample once in each epoch."""
        loaded = [event["checkpoint"] for event in self.starts()]
        exact = inexact = 0
        seen = {}
        for rank in range(self.ranks):
            after, number, first = {}, -1, False
            for note in (note for note in self.notes() if note["rank"] == rank):
                if "pid" in note:
                    number, first = number + 1, True
                elif "after" in note:
                    after[note["after"]] = note
                elif "samples" in note:
                    seen[rank, note["step"]] = note
                    if first and note["step"] > 1:
                        manifest = self.checkpoints[loaded[number]]
                        assert manifest["step"] == note["step"] - 1
                        before = after.get(manifest["step"])
                        if manifest["exact"]:
                            assert (before["state"], before["chance"]) == (note["state"], note["chance"]), (
                                before,
                                note,
                            )
                        else:
                            states = {n["state"] for n in self.notes() if n.get("after") == manifest["step"]}
                            assert note["state"] in states, note
                        exact, inexact = (
                            exact + (manifest["exact"] and not rank),
                            inexact + (not manifest["exact"] and not rank),
                        )
                        after[manifest["step"]] = note
                    first = False
        epochs = collections.defaultdict(list)
        for note in seen.values():
            epochs[note["epoch"]] += note["samples"]
        assert all(sorted(epochs[epoch]) == list(range(SAMPLES)) for epoch in range(max(epochs) - 1))
        return {"exact resumes": exact, "inexact resumes": inexact, "checkpoints verified": len(self.checkpoints)}


def soak(directory, mode, nodes, faults, seed):
    """Returns counts of what was planted and checked."""
    ranks, directory = 3 if nodes > 1 or mode != "lightning" else 2, Path(directory)
    flags = [*FLAGS, f"--nproc-per-node={ranks // nodes}", *(["--local-addr=127.0.0.1"] if nodes == 1 else [])]
    weights = WEIGHTS | (NODE_WEIGHTS if nodes > 1 else {})
    with Fleet(directory, nodes, "etcd3" if nodes > 1 else "c10d", flags, "chaos.py", mode=mode) as fleet:
        run = Soak(fleet, nodes, ranks, seed)
        fleet.start(*"abc"[:nodes])
        for kind in run.random.choices(list(weights), list(weights.values()), k=faults):
            run.strike(kind)
        run.settle()
        run.check_checkpoints()
        for job in fleet.jobs.values():
            job.process.terminate()
        fleet.finish(143)
        run.check_root_causes()
        return run.planted + collections.Counter(run.check_resumes())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=504)
    parser.add_argument("--nodes", type=int, nargs="+", default=[3, 1], choices=[1, 3])
    parser.add_argument("--seed", type=int, default=0)
    arguments, root = parser.parse_args(), Path(tempfile.mkdtemp(prefix="safelaunch-soak-"))
    print(f"the runs are in {root}", flush=True)
    setups = [(mode, nodes) for nodes in arguments.nodes for mode in MODES]

    def one(mode, nodes):
        faults = -(-arguments.faults // len(setups))
        try:
            counts = soak(root / f"{mode}-{nodes}", mode, nodes, faults, f"{arguments.seed}/{mode}/{nodes}")
        except AssertionError as error:
            print(f"{mode} on {nodes} FAILED: {str(error)[-3000:]}", flush=True)
            raise
        print(f"{mode} on {nodes}: {dict(counts)}", flush=True)
        return counts

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(one, *setup) for setup in setups]
    print(dict(sum((future.result() for future in futures), collections.Counter())))
