"""Launches a workload until a deadline, ends all of its processes, and reads back what it left."""

import contextlib
import json
import os
import secrets
import shlex
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

WORKLOADS = Path(__file__).parent / "workloads"
MARK = "GPU_CHECK_JOB"  # the variable that every process of one job has, whichever session it has moved to
KILL_SECONDS = 10
TAIL_LINES = 30


class CheckError(Exception):
    """Why a check cannot go on."""


class DeadlineError(CheckError):
    pass


@dataclass(frozen=True)
class Job:
    """A launch that has ended."""

    folder: Path
    output: str

    def stamps(self, event=None, **wanted):
        lines = (json.loads(line[6:]) for line in self.output.splitlines() if line.startswith("stamp {"))
        wanted |= {"event": event} if event else {}
        return [found for found in lines if wanted.items() <= found.items()]

    def stamp(self, event, **wanted):
        if not (found := self.stamps(event, **wanted)):
            raise CheckError(f"the workload never came to `{event}` {wanted or ''}\n{self.tail()}")
        return found[-1]

    def report(self, attempt):
        try:
            return json.loads((self.folder / f"run/failures/attempt-{attempt}/report.json").read_text())
        except FileNotFoundError:
            raise CheckError(f"attempt {attempt} has no failure report\n{self.tail()}") from None

    def events(self):
        """The agent's, on the stamps' clock."""
        shift = time.monotonic() - time.time()
        found = [json.loads(line) for log in self.folder.glob("run/events/*") for line in log.read_text().splitlines()]
        return [{**event, "time": event["time"] + shift} for event in found]

    def said(self, start):
        """safelaunch's lines that begin so."""
        lines = (line.partition("safelaunch: ")[2] for line in self.output.splitlines())
        return list(dict.fromkeys(line for line in lines if line.startswith(start)))

    def tail(self):
        """The end of the output, and how far each rank came."""
        lines = [line for line in self.output.splitlines() if line.strip() and not line.startswith("stamp {")]
        last = {found["rank"]: found for found in self.stamps()}
        places = [f"rank {n} last came to `{at['event']}` in attempt {at['attempt']}" for n, at in sorted(last.items())]
        return "\n".join([*(f"| {line[:240]}" for line in lines[-TAIL_LINES:]), *places, f"see {self.folder}"])


def processes_of(mark):
    found = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if f"\0{MARK}={mark}\0".encode() in b"\0" + Path("/proc", pid, "environ").read_bytes():
                found.append(int(pid))
    return found


def end_processes(mark):
    """Returns those that outlive SIGKILL, as one that is stuck in the GPU's driver may."""
    deadline = time.monotonic() + KILL_SECONDS
    while (found := processes_of(mark)) and time.monotonic() < deadline:
        for pid in found:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.05)
    return found


class Launches:
    """All the jobs of one run of the script. The checks' threads share it."""

    def __init__(self, machine, out):
        self.machine, self.out = machine, out
        self._lock = threading.Lock()
        self._marks, self._stopped = set(), False
        self._undisturbed = {}

    def stop(self):
        with self._lock:
            self._stopped, marks = True, list(self._marks)
        for mark in marks:
            end_processes(mark)

    def run(self, name, deadline, script, *arguments, launcher="safelaunch", ranks=2, flags=(), env=None, **config):
        """`config` goes to the workload, unless it has `arguments`. Raises CheckError unless the job succeeds."""
        (folder := self.out / name).mkdir(parents=True)
        head = ["-m", "torch.distributed.run"] if launcher == "torchrun" else [self.machine.command, "--run-dir=run"]
        head += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]  # torch 2.11's default is one port for all jobs
        config = json.dumps({"cuda": bool(self.machine.gpus), "deadline": deadline, **config})
        line = [sys.executable, *head, f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1", *flags]
        line = list(map(str, [*line, WORKLOADS / script, *(arguments or [config])]))
        mark, env = secrets.token_hex(8), env or {}
        (folder / "command.txt").write_text(shlex.join([*map("=".join, env.items()), *line]) + "\n")
        environment = {**self.machine.environment, **env, MARK: mark}
        with self._lock, open(folder / "output.txt", "ab") as log:
            if self._stopped:
                raise CheckError("interrupted")
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(line, cwd=folder, env=environment, start_new_session=True, **streams)
            self._marks.add(mark)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        status = process.poll()
        left = processes_of(mark) if status == 0 and launcher == "safelaunch" else []
        process.kill()
        stuck = end_processes(mark)
        process.poll()
        for tensors in (*folder.glob("run/checkpoints/*/*.distcp*"), *folder.glob("*.pt"), *folder.glob("*.ckpt")):
            tensors.unlink()  # gigabytes, which tell a reader nothing
        job = Job(folder, (folder / "output.txt").read_text(errors="replace"))
        if stuck:
            raise CheckError(f"the processes {stuck} outlived SIGKILL, and may disturb later checks\n{job.tail()}")
        if status is None:
            raise DeadlineError(f"{launcher} had not ended by the deadline\n{job.tail()}")
        if status or left:
            how = f"exited with {status}" if status else f"left the processes {left} behind"
            raise CheckError(f"{launcher} {how}\n{job.tail()}")
        return job

    def undisturbed(self, deadline, script, **config):
        """The workload with no fault, under torchrun. It runs once, for all the checks that ask."""
        name = "-".join(["undisturbed", Path(script).stem, *sorted(config)])
        mine = Future()
        if (shared := self._undisturbed.setdefault(name, mine)) is mine:
            try:
                mine.set_result(self.run(name, deadline, script, launcher="torchrun", **config))
            except CheckError as error:
                blame = "the undisturbed run fails under torchrun, so look at the machine or at the check"
                mine.set_exception(type(error)(f"{blame}: {error}"))
            except Exception as error:
                mine.set_exception(error)
        return shared.result()  # its deadline is that of a check which began no later
