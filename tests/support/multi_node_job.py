"""Agents on the hosts of a virtual network, all running `scripts/elastic.py` on one shared directory."""

import contextlib
import fcntl
import json
import os
import signal
from collections import defaultdict

from support.caching_mounts import caching_mount
from support.launching import DEADLINE, SCRIPTS, RunningLauncher, manifest
from support.network import EtcdCluster, VirtualNetwork, follow

SAMPLES = 72
SPARE = "waits as a spare"


def quiet(text):
    """Less torch's warnings about names that do not resolve."""
    return "".join(line for line in text.splitlines(True) if ".cpp:" not in line)


class Notes:
    """What the ranks have noted in a shared directory, and the gate that holds those that were told to wait."""

    def __init__(self, directory, run="run", patience=DEADLINE):
        self.directory, self.run, self._patience = directory, directory / run, patience
        directory.mkdir(exist_ok=True)
        (directory / "notes.jsonl").touch()
        self._gate = (directory / "gate").open("w")
        fcntl.flock(self._gate, fcntl.LOCK_EX)

    def await_note(self, after=0, **fields):
        """The first note of any rank that has these values."""
        line = follow(
            self.directory / "notes.jsonl",
            lambda line: fields.items() <= json.loads(line).items(),
            after,
            self._patience,
        )
        assert line, f"no note with {fields}:\n{self.output()}"
        return json.loads(line)

    def await_training(self, attempt, ranks, steps=3):
        note = self.await_note(attempt=attempt, done=steps)
        assert note["ranks"] == ranks, self.output()

    def host_of(self, rank, attempt=0):
        return self.await_note(attempt=attempt, rank=rank)["host"]

    def open_gate(self):
        self._gate.close()

    def notes(self):
        *whole, _being_written = (self.directory / "notes.jsonl").read_text().split("\n")
        return [json.loads(line) for line in whole]

    def report(self, attempt):
        return json.loads((self.run / f"failures/attempt-{attempt}/report.json").read_text())

    def checkpoints(self):
        found = {}
        for path in self.run.glob("checkpoints/*"):
            with contextlib.suppress(FileNotFoundError):  # not committed yet, or pruned
                found[path.name] = manifest(path)
        return found

    def starts(self):
        """The checkpoint that each attempt began from."""
        records = {int(path.stem[8:]): path.read_text() for path in self.run.glob("attempts/attempt-*.json")}
        return {attempt: json.loads(text)["checkpoint"] for attempt, text in records.items() if text}

    def steps_lost(self):
        lost, finished = 0, 0
        for attempt in sorted({note["attempt"] for note in self.notes()}):
            notes = [note for note in self.notes() if note["attempt"] == attempt]
            if starts := {note["start"] for note in notes if "start" in note}:
                (start,) = starts
                lost, finished = lost + max(0, finished - start), start
            finished = max([finished, *(note["step"] for note in notes if "done" in note)])
        return lost

    def check_training(self, lost=0):
        """The steps that were kept saw each sample once in each epoch, and all ranks ended with the same weights."""
        notes, steps, epochs = self.notes(), defaultdict(dict), defaultdict(list)
        for note in (note for note in notes if "samples" in note):
            steps[note["step"]].setdefault(note["attempt"], []).append(note)
        for tries in steps.values():
            for note in tries[max(tries)]:
                epochs[note["epoch"]] += note["samples"]
        assert len(epochs) >= 2 and all(sorted(seen) == list(range(SAMPLES)) for seen in epochs.values()), self.output()
        assert len({note["weights"] for note in notes if "weights" in note}) == 1
        assert self.steps_lost() == lost, self.output()


class MultiNodeJob(Notes, contextlib.ExitStack):
    def __init__(
        self, directory, nnodes, backend="etcd3", flags=(), script="elastic.py", ipv6=False, caching=False, **config
    ):
        """With `caching`, each host has a caching mount of its own on the run directory."""
        Notes.__init__(self, directory)
        contextlib.ExitStack.__init__(self)
        self.agents, self.script, self.caching, self.mounted = {}, script, caching, set()
        self.config = {"out": str(directory), "samples": SAMPLES, **config}
        self.flags = [f"--nnodes={nnodes}", f"--rdzv-backend={backend}", "--rdzv-id=job", "--node-timeout=4", *flags]
        self.network = self.enter_context(VirtualNetwork(directory / "network", ipv6))
        if backend == "etcd3":
            ports = [(2379 + 10 * n, 2380 + 10 * n) for n in range(3)]
            self.etcd = self.enter_context(EtcdCluster(directory / "network", ports, self.network.switch))
            self.flags.append(f"--rdzv-endpoint={self.etcd.endpoints}")

    def start(self, *names, flags=(), run_dir="run", env=None, directory=None):
        for name in names:
            if self.caching and name not in self.mounted:
                self.run.mkdir(exist_ok=True)
                self.enter_context(caching_mount(self.network.host(name), self.run))
                self.mounted.add(name)
            arguments = [*self.flags, *([f"--run-dir={run_dir}"] if run_dir else []), *flags]
            arguments += [SCRIPTS / self.script, json.dumps(self.config)]
            agent = RunningLauncher(
                directory or self.directory,
                arguments,
                host=self.network.host(name),
                env={"GLOO_SOCKET_IFNAME": None, **(env or {})},
            )
            self.agents[name] = self.enter_context(agent)

    def output(self):
        return "".join(f"--- {name}\n{quiet(agent.stderr())}" for name, agent in self.agents.items())

    def await_said(self, name, text, times=1):
        seen = iter(range(times - 1, -1, -1))
        assert follow(self.agents[name].stderr_path, lambda line: text in line and not next(seen)), self.output()

    def kill(self, name, silently=False):
        """The agent first, so that it cannot report its workers' deaths."""
        if silently:
            self.network.cut(name)
        agent = self.agents.pop(name)
        for pid in (agent.process.pid, *agent.processes()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        agent.process.wait()

    def leave(self, name, status):
        result = self.agents[name].wait()
        assert result.status == status, self.output()
        assert not self.agents.pop(name).processes()
        return result

    def finish(self, status=0):
        """Let the script end with its epoch. Every agent that is left must have this status."""
        (self.directory / "finish").touch()
        self.open_gate()
        return {name: self.leave(name, status) for name in list(self.agents)}
