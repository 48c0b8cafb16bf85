"""Runs real launchers on the scripts in `scripts/`, and reads back what they left."""

import contextlib
import functools
import json
import os
import re
import secrets
import select
import signal
import socket
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from .preloaded import MARK, MARK_LENGTH

ROOT = Path(__file__).parents[2]
SCRIPTS, FIXTURES = ROOT / "tests/scripts", ROOT / "tests/fixtures"
BIN = Path(sys.executable).parent
DEADLINE = 300  # only a hang comes near it
OLDER_TORCH, OLDER_LIGHTNING = (
    tuple(map(int, version(name).split(".")[:2])) < pinned
    for name, pinned in (("torch", (2, 13)), ("lightning", (2, 6)))
)
# `auto` goes by the clock, which would make the step that a test falls back to depend on the machine's load.
# So does the template's learning, which would add processes to a job that happens to be slow.
STEADY = {"PET_SNAPSHOT_EVERY": "off", "SAFELAUNCH_LEARN_AFTER": "86400"}


def fault(kind, rank, step=None, where="last_batch", attempt=0):
    """None as the rank, the step or the attempt means every one."""
    return {"kind": kind, "rank": rank, "step": step, "where": where, "attempt": attempt}


def hold_until_saved(saved, step, where="last_batch", attempt=0):
    """Holds all ranks in `step` until step `saved` is stored. A slow write would have later snapshots left out."""
    return fault(f"awaits {saved}", None, step, where, attempt)


def in_turn(*faults):
    """One fault for each attempt."""
    return [{**planted, "attempt": attempt} for attempt, planted in enumerate(faults)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def marked_processes(mark):
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"{MARK}={mark}".encode() in (entry / "environ").read_bytes().split(b"\0"):
                found.append(int(entry.name))
    return found


def open_files(name, pid="self"):
    """The descriptors whose target has `name` in it. Another thread may close one while they are listed."""
    found = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if name in os.readlink(descriptor):
                found.add(descriptor)
    return found


def readable(file, seconds):
    poller = select.poll()
    poller.register(file, select.POLLIN)
    return bool(poller.poll(1000 * seconds))


def without_gloo(text):
    """torch 2.9 greets on the standard output, in pieces that the ranks interleave."""
    greeting = r"(\[Gloo\] Rank | is connected to | peer ranks\. |Expected number of connected peer ranks is : )\d*"
    return re.sub(rf"(?m)^({greeting})+\n+", "", text) if OLDER_TORCH else text


@contextlib.contextmanager
def stopped(*children):
    """SIGSTOP only asks: a process's threads run on until the kernel reports that it has stopped."""
    try:
        for child in children:
            child.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, child.pid, os.WSTOPPED)
        yield
    finally:
        for child in children:
            child.send_signal(signal.SIGCONT)


def await_exit(pids, seconds=30):
    deadline = time.monotonic() + seconds
    for pid in pids:
        with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(pid), "rb", buffering=0) as handle:
            readable(handle, max(0, deadline - time.monotonic()))


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str
    directory: Path

    def __repr__(self):
        return f"status {self.status}\n--- stdout\n{self.stdout}--- stderr\n{self.stderr}"

    def succeeded(self):
        assert self.status == 0, repr(self)
        return self

    @property
    def run_dir(self):
        return self.directory / "run"

    def report(self, attempt=0):
        return json.loads((self.run_dir / f"failures/attempt-{attempt}/report.json").read_text())

    def checkpoints(self):
        """Oldest first."""
        found = self.run_dir.glob("checkpoints/*/manifest.json")
        return sorted((path.parent for path in found), key=lambda path: (manifest(path)["attempt"], path.name))

    def notes(self, key, rank=0):
        path = self.directory / f"rank-{rank}.jsonl"
        lines = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
        return [line[key] for line in lines if key in line]

    def finals(self):
        return [self.notes("final", rank)[-1] for rank in range(len(list(self.directory.glob("rank-*.jsonl"))))]


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def inherited_environment():
    dropped = ("PET_", "OMP_", "PYTHONDONTWRITEBYTECODE")
    return {key: value for key, value in os.environ.items() if not key.startswith(dropped)}


class RunningLauncher:
    """A launcher that is running. Leaving the block ends whatever is left of it.

    It is the installed command in a new interpreter, unless the test has set `preloaded`, as conftest.py does for most.
    """

    preloaded = None  # stands in for `subprocess.Popen`: see preloaded.py

    def __init__(
        self, directory, arguments, launcher="safelaunch", env=None, stdin=subprocess.DEVNULL, prefix=(), host=None
    ):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.mark = secrets.token_hex(MARK_LENGTH // 2)
        inherited = inherited_environment()
        self.stderr_path = self.directory / f"stderr-{self.mark}"
        self._stderr = open(self.stderr_path, "w+", errors="replace")  # noqa: SIM115
        if OLDER_TORCH:  # whose torchrun has one default port for all jobs
            inherited["PET_MASTER_PORT"] = str(free_port())
        env = {**inherited, "GLOO_SOCKET_IFNAME": "lo", **STEADY, MARK: self.mark, **(env or {})}
        self._seen, self._hostname = b"", host.name if host else socket.gethostname()
        if self.preloaded is None or prefix or os.path.isabs(launcher):
            start, command = subprocess.Popen, [*(host.prefix if host else ()), *prefix, BIN / launcher]
        else:
            start = functools.partial(self.preloaded, namespaces_of=host and host.keeper.pid)
            command = [sys.executable] if launcher == "python" else [sys.executable, BIN / launcher]
        self.process = start(
            [*map(str, command), *map(str, arguments)],
            cwd=self.directory,
            env={key: value for key, value in env.items() if value is not None},
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            bufsize=0,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()
        self.process.stdout.close()
        self._stderr.close()

    def processes(self):
        return marked_processes(self.mark)

    def stderr(self):
        return self.stderr_path.read_text(errors="replace")

    def await_output(self, text, times=1):
        while self._seen.count(text.encode()) < times:
            assert readable(self.process.stdout, DEADLINE), f"no {text!r}:\n{self.stderr()}"
            data = self.process.stdout.read(65536)
            assert data, f"the job ended before it printed {text!r}:\n{self.stderr()}"
            self._seen += data
        return without_gloo(self._seen.decode())

    def await_event(self, name, times=1):
        """Follows the event log of the run directory `run`, which the agent may have yet to make."""
        log = self.directory / f"run/events/{self._hostname}.jsonl"
        log.parent.mkdir(parents=True, exist_ok=True)
        log.touch()
        with subprocess.Popen(["timeout", str(DEADLINE), "tail", "-n+1", "-f", log], stdout=subprocess.PIPE) as tail:
            events = (line for line in tail.stdout if json.loads(line)["event"] == name)
            found = all(next(events, None) for _ in range(times))
            tail.terminate()
        assert found, f"no {name} event:\n{self.stderr()}"

    def wait(self):
        try:
            rest = self.process.communicate(timeout=DEADLINE)[0]
        except subprocess.TimeoutExpired:
            raise AssertionError(f"the job hangs:\n{self.stderr()}") from None
        return Result(
            self.process.returncode, without_gloo((self._seen + rest).decode()), self.stderr(), self.directory
        )


def launch(directory, *arguments, launcher="safelaunch", **options):
    with RunningLauncher(directory, arguments, launcher, **options) as job:
        result = job.wait()
        if launcher == "safelaunch":
            assert not job.processes(), f"processes outlived the agent\n{result!r}"
        return result


def training_arguments(directory, script, ranks=2, flags=(), launcher="safelaunch", **config):
    ours = ["--run-dir", "run"] if launcher == "safelaunch" else []
    config = json.dumps({"out": str(directory), **config})
    return [f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1", *ours, *flags, SCRIPTS / script, config]


def train(directory, script="epochs.py", ranks=2, flags=(), launcher="safelaunch", env=None, **config):
    arguments = training_arguments(directory, script, ranks, flags, launcher, **config)
    return launch(directory, *arguments, launcher=launcher, env=env)


def write_script(directory, text, name="script.py"):
    path = Path(directory) / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path
