"""Strikes a job that runs `scripts/chaos.py` with one fault after another, and checks what becomes of it."""

import collections
import contextlib
import json
import os
import random
import re
import signal
import time
from pathlib import Path

from safelaunch.checkpoint import Folder, verify
from safelaunch.folder_storage import FILE_SYSTEM

from .launching import await_exit
from .multi_node_job import SAMPLES
from .network import DEADLINE, follow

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
SHARDED_MODES = ("fsdp2", "zero")
STORAGE_TROUBLE = re.compile(r"has \d+ bytes|its checksum|is missing|keeps failing|cannot (be )?(read|writ|prune)")
FROM_A_PEER = re.compile(r"cannot read \S+ from \S+ \([\d.]+, port \d+\)")  # the reason follows
# By which an agent may grow. The emptied buffers of a write that was given up stay open until Python collects them.
ROOM = {"descriptors": 3, "buffers": 12, "threads": 2, "MiB resident": 24, "KiB in memfds": 64}
_EARLY_ROUNDS = 4


def memfds(pid):
    """The name of each that the process has open, with the bytes of its pages."""
    found = []
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if (name := os.readlink(descriptor)).startswith("/memfd:"):
                found.append((name, descriptor.stat().st_blocks * 512))
    return found


def usage(pid):
    """In the order of ROOM."""
    process = Path(f"/proc/{pid}")
    resident = int((process / "statm").read_text().split()[1]) * 4096 >> 20
    descriptors, files = len(os.listdir(process / "fd")), memfds(pid)
    buffers = sum("-snapshot" in name or "-mirror" in name for name, _ in files)
    # One snapshot or both may have a label at a time. A leak of those shows in the descriptors.
    shared = sum(nbytes for name, nbytes in files if "-label" not in name) >> 10
    return descriptors - buffers, buffers, len(os.listdir(process / "task")), resident, shared


def least_usage(pids):
    """Of each, over several looks, since a checkpoint that is being written or pruned takes more for a moment."""
    looks = []
    for _ in range(8):
        looks.append([usage(pid) for pid in pids])
        time.sleep(0.05)
    return {pid: tuple(map(min, *found)) for pid, *found in zip(pids, *looks, strict=True)}


class Soak:
    def __init__(self, job, nodes, ranks, seed):
        self.job, self.nodes, self.ranks, self.random = job, nodes, ranks, random.Random(seed)
        self.counts, self.checkpoints = collections.Counter(), {}
        self.causes = collections.defaultdict(list)  # by attempt, of which its report must name one
        self.may_not_fail = set()  # of those attempts
        self.attempt, self.workers, self.began = -1, {}, 0  # of the last attempt that was seen training
        self._doomed, self._owed = -1, 0  # the last attempt that a fault ends, and the step that the next must have
        self._offset, self._notes, self._rounds = 0, [], 0
        self._usage, self._early = collections.defaultdict(list), collections.defaultdict(list)

    def start(self, host):
        self.job.start(host)

    def draw(self, faults):
        weights = WEIGHTS | (NODE_WEIGHTS if self.nodes > 1 else {})
        return self.random.choices(list(weights), list(weights.values()), k=faults)

    # What the job shows.

    def notes(self):
        with open(self.job.directory / "notes.jsonl", "rb") as file:
            file.seek(self._offset)
            data = file.read().rpartition(b"\n")[0]
        self._offset += len(data) + bool(data)
        self._notes += map(json.loads, data.splitlines())
        return self._notes

    def await_note(self, wanted):
        if (note := next(filter(wanted, self.notes()), None)) is not None:
            return note
        line = follow(self.job.directory / "notes.jsonl", lambda line: wanted(json.loads(line)), len(self._notes))
        assert line, f"the job hangs:\n{self.job.output()}"
        return json.loads(line)

    def noted(self, field):
        return [note[field] for note in self.notes() if note["attempt"] == self.attempt and field in note]

    def recorded(self, name):
        """This attempt's events of that name."""
        lines = (line for log in self.job.run.glob("events/*") for line in log.read_text().split("\n")[:-1])
        events = (json.loads(line) for line in lines if f'"event": "{name}"' in line)
        return [event for event in events if event["attempt"] == self.attempt]

    def copied_step(self):
        """That of a snapshot of this attempt which the leader has said to be on other nodes, or 0."""
        return max((event["step"] for event in self.recorded("copied")), default=0)

    def await_state(self, holds, text):
        """For what raises no event."""
        deadline = time.monotonic() + DEADLINE
        while not holds():
            assert time.monotonic() < deadline, f"{text}:\n{self.job.output()}"
            time.sleep(0.05)

    def settle(self):
        """Wait until an attempt after the last fault trains. It must have lost no more than it may."""
        trains = self.await_note(lambda note: note["attempt"] > self._doomed and note.get("done") == 2)
        self.attempt = trains["attempt"]
        self.workers = {n["rank"]: n for n in self.notes() if n["attempt"] == self.attempt and "pid" in n}
        (self.began,) = set(self.noted("start"))
        assert self.began >= self._owed, f"attempt {self.attempt} lacks step {self._owed}:\n{self.job.output()}"

    def rest(self):
        """Wait until the job is over the last fault: its checkpoint is saved, and no agent holds it any more."""
        self.settle()
        agents = [agent.process.pid for agent in self.job.agents.values()]
        self.await_state(
            lambda: not any("safelaunch-held" in name for pid in agents for name, _ in memfds(pid)),
            "a held checkpoint is never freed",
        )
        self.check_checkpoints()
        assert not self.began or self.workers[0]["loads"] in self.checkpoints, self.job.output()
        self.check_storage()
        self.check_usage()

    # Faults.

    def strike(self, kind):
        self.rest()
        time.sleep(self.random.uniform(0, 0.3))
        self.plant(kind)

    def plant(self, kind, rank=None, meanwhile=lambda: None):
        """`meanwhile` is called as soon as the fault has struck."""
        victim = self.workers[self.random.randrange(self.ranks) if rank is None else rank]
        self.counts[kind] += 1
        if kind in ("template", "etcd"):  # neither disturbs training, so a worker's fault follows
            os.kill(victim["parent"], signal.SIGKILL) if kind == "template" else self._restart_etcds_leader()
            kind = "kill"
        self._owed = self._step_owed(kind)
        if kind in WORKER_FAULTS:
            self.signal(victim, kind)
            meanwhile()
        else:
            self._strike_node(victim, kind, meanwhile)

    def _step_owed(self, kind):
        stored = max((found["step"] for found in self.job.checkpoints().values()), default=0)
        if kind == "agent" and self.nodes == 1:
            return stored
        is_whole = kind == "drain" or (kind in WORKER_FAULTS and self.job.config["mode"] not in SHARDED_MODES)
        finished = self.began + max(self.noted("done"))
        return max(stored, self.began, self.copied_step(), finished if is_whole else 0)

    def signal(self, worker, kind):
        self._doomed = worker["attempt"]
        self.causes[worker["attempt"]].append((worker["rank"], *WORKER_FAULTS[kind][1:]))
        os.kill(worker["pid"], WORKER_FAULTS[kind][0])

    def _strike_node(self, victim, kind, meanwhile):
        job, host = self.job, victim["host"]
        agent = job.agents[host]
        # Records are written behind a restart. The checks need the last report, and a new number for the next attempt.
        self.await_state(lambda: self.recorded("attempt_started"), "the attempt is never recorded")
        if kind != "drain" and self.nodes > 1:
            self.causes[self.attempt].append((victim["rank"], "node_lost", ""))
        if kind == "partition":
            job.network.cut(host)
        elif kind == "drain":
            agent.process.terminate()
            job.leave(host, 143)
        elif kind == "agent":
            agent.process.kill()
            await_exit(agent.processes())
            assert not job.agents.pop(host).processes()
        else:
            job.kill(host, silently=True)
        meanwhile()
        # There is no spare, so no attempt trains without this node.
        self._doomed = max(note["attempt"] for note in self.notes())
        if kind == "partition":
            await_exit([worker["pid"] for worker in self.workers.values()], 100)
            job.network.heal(host)
        else:
            self.start(f"{host[0]}{len(job.network.hosts)}" if kind == "node" else host)

    def _restart_etcds_leader(self):
        self.job.etcd.kill(self.job.etcd.leader())
        self.job.etcd.start()

    # Checks between the faults.

    def check_checkpoints(self):
        """Every one that is seen must verify. One that is pruned meanwhile is no fault."""
        for name, found in self.job.checkpoints().items():
            if name not in self.checkpoints:
                self.checkpoints[name] = found
                path = self.job.run / "checkpoints" / name
                with contextlib.suppress(FileNotFoundError), FILE_SYSTEM.reading(path):
                    assert Folder.at(path).unpublished() or verify(path)

    def check_storage(self):
        """No fault spoils a byte or fails a call, so no agent may find damage, or fail to read or write.

        Only a lost node can break off a read from another's memory.
        """
        said = self.job.output()
        has_lost_node = self.nodes > 1 and any(self.counts[kind] for kind in ("agent", "node", "partition"))
        assert not STORAGE_TROUBLE.search(FROM_A_PEER.sub("", said) if has_lost_node else said), said

    def check_usage(self):
        """The least of an agent's last three rounds, against the most that any had in that role in the first few."""
        self._rounds += 1
        self.await_note(lambda note: note["attempt"] == self.attempt and note.get("done") == 10)  # all buffers exist
        used = least_usage([agent.process.pid for agent in self.job.agents.values()])
        for host, agent in self.job.agents.items():
            leads, workers = host == self.workers[0]["host"], self.ranks // self.nodes  # and as many standbys
            assert 2 + workers <= len(agent.processes()) <= 2 + 2 * workers, self.job.output()
            (history := self._usage[agent.process.pid, leads]).append(used[agent.process.pid])
            if self._rounds <= _EARLY_ROUNDS:
                self._early[leads].append(history[-1])
            elif len(history) >= 3:
                early, late = map(max, zip(*self._early[leads], strict=True)), map(min, *history[-3:])
                for (what, room), before, now in zip(ROOM.items(), early, late, strict=True):
                    assert now <= before + room, f"{host} has grown from {before} {what} to {now}: {history}"
                self.counts["agents measured"] += 1

    # Checks at the end.

    def check_root_causes(self):
        reports = {int(path.parent.name[8:]) for path in self.job.run.glob("failures/*/report.json")}
        assert self.causes.keys() - self.may_not_fail <= reports <= self.causes.keys(), (reports, self.causes)
        for attempt in reports:
            report, causes = self.job.report(attempt), self.causes[attempt]
            root = report["root_cause"]
            is_planted = any(
                (root["rank"], root["kind"]) == (rank, kind) and words in root["message"]
                for rank, kind, words in causes
            )
            assert is_planted, (attempt, causes, root)
            self._check_witness(report["recovery"])

    def _check_witness(self, recovery):
        """These scripts protect all of their state, so a resume from an exact checkpoint must pass its own check."""
        if self.checkpoints.get(recovery["checkpoint"], {}).get("exact"):
            assert recovery["exact"], recovery
            self.counts[f"check: {recovery['check']}"] += 1

    def check_resumes(self):
        """Each rank must begin with the state that it had after that step, in the attempt that saved it."""
        loads, firsts, after = {}, {}, collections.defaultdict(dict)
        for note in self.notes():
            attempt, rank = note["attempt"], note["rank"]
            if "pid" in note:
                assert loads.setdefault(attempt, note["loads"]) == note["loads"], note
            elif "after" in note:
                after[attempt, note["after"]][rank] = note
            elif "samples" in note and firsts.setdefault((attempt, rank), note) is note:
                after[attempt, note["step"] - 1][rank] = note
        for (attempt, rank), note in firsts.items():
            if not loads[attempt]:
                assert note["step"] == 1, note
                continue
            folder, manifest = Folder.at(Path(loads[attempt])), self.checkpoints.get(loads[attempt])
            assert folder.step == note["step"] - 1, (folder, note)
            before = after[folder.attempt, folder.step]
            if manifest is not None and manifest["exact"]:
                assert all(before[rank][what] == note[what] for what in ("state", "chance")), (before, note)
            else:
                sources = [before[rank]] if self.job.config["mode"] in SHARDED_MODES else before.values()
                assert note["state"] in {source["state"] for source in sources}, (before, note)
            kind = "resumes never saved" if manifest is None else f"{'' if manifest['exact'] else 'in'}exact resumes"
            self.counts[kind] += not rank
        self.counts["checkpoints verified"] = len(self.checkpoints)
        consoles = (path.read_text() for path in self.job.directory.glob("stderr-*"))
        stand_ins = {line for text in consoles for line in text.splitlines() if "standing in for" in line}
        self.counts["rescues from a peer's copy"] = sum("rescued step" in line for line in stand_ins)

    def check_samples(self):
        """The steps that were kept see each sample once in each epoch."""
        kept = {(note["rank"], note["step"]): note for note in self.notes() if "samples" in note}
        epochs = collections.defaultdict(list)
        for note in kept.values():
            epochs[note["epoch"]] += note["samples"]
        assert all(sorted(epochs[epoch]) == list(range(SAMPLES)) for epoch in range(max(epochs) - 1))
