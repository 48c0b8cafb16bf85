"""Launches the runs of a drill, under stock torchrun and under the agent."""

from __future__ import annotations

import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from safelaunch import codec, drill, errors, processes
from safelaunch.drill import Entry, Orders, PlantedFault, Step
from safelaunch.entry import AGENT_COMMAND

from .. import options

_SHOWN_LINES = 30

# torchrun starts the script itself, so Python's start-up is our only way in. The first process to pass is torchrun.
_SITECUSTOMIZE = """\
import importlib.util, os, sys

here = os.path.dirname(__file__)
sys.path.remove(here)
ours = sys.modules.pop("sitecustomize")
if importlib.util.find_spec("sitecustomize") is not None:
    import sitecustomize
sys.modules.setdefault("sitecustomize", ours)
if (torchrun := os.environ.pop("SAFELAUNCH_DRILL_TORCHRUN", None)) is None:
    os.environ["SAFELAUNCH_DRILL_TORCHRUN"] = str(os.getpid())
else:
    if rest := os.environ.pop("PYTHONPATH").partition(os.pathsep)[2]:
        os.environ["PYTHONPATH"] = rest
    from safelaunch.handlers.drill import rehearsal

    rehearsal.begin_under_torchrun(int(torchrun))
"""


@dataclass(frozen=True)
class Run:
    entries: list[Entry]
    problem: str | None  # why it did not end well
    output: str
    began: float
    seconds: float

    def tail(self) -> str:
        """The output's end, less what the agent says about a run directory that is about to be removed."""
        lines = self.output.splitlines()
        kept = [line for line in lines if not line.startswith(("safelaunch: giving up", "safelaunch: to resume"))]
        return "\n".join(f"  {line}" for line in kept[-_SHOWN_LINES:])

    def lines_with(self, text: str) -> tuple[str, ...]:
        """The lines of safelaunch's own output that hold `text`."""
        ours = (line.partition("safelaunch: ")[2].strip() for line in self.output.splitlines())
        return tuple(dict.fromkeys(line for line in ours if text in line))


class Runner:
    """Launches the script for a drill. Every run has the same seeds and the same paths; state may hold a path."""

    def __init__(self, directory: Path, flags: list[str], script: list[str], steps: int) -> None:
        self._directory, self._flags, self._script, self._steps = directory, flags, script, steps
        self._options = options.parse([*flags, *script])
        self._place = directory / "run"
        self._inherited = processes.descendants(os.getpid())
        self._seed = secrets.randbits(32)  # so small that the agent takes it for PYTHONHASHSEED as it is
        self._seeded = self._options.program.mode != "binary"

    def under_torchrun(self, last: Step | None = None) -> Run:
        """Run the script under stock torchrun, with those of the user's flags whose effect a worker can see."""
        given, site = self._options.torchrun, self._directory / "site"
        site.mkdir(exist_ok=True)
        (site / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        flags = ["--standalone", "--max-restarts=0", f"--log-dir={self._place / 'logs'}"]
        for name in ("nproc_per_node", "role", "local_addr", "numa_binding", "virtual_local_rank"):
            if value := getattr(given, name, None):
                flags.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
        flags += {"module": ["--module"], "binary": ["--no-python"]}.get(self._options.program.mode, [])
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, (str(site), os.environ.get("PYTHONPATH")))),
            "SAFELAUNCH_RUN_DIR": str(self._place),
        }
        if self._seeded and "PYTHONHASHSEED" not in os.environ:
            variables["PYTHONHASHSEED"] = str(self._seed)
        command = [sys.executable, "-m", "torch.distributed.run", *flags, "--", *self._script]
        return self._launch(command, variables, (), last, None)

    def under_agent(
        self,
        last: Step | None,
        faults: Sequence[PlantedFault] = (),
        flags: Sequence[str] = (),
        seconds: float | None = None,
    ) -> Run:
        # The default goes by the clock, and would make no snapshot in so short a run.
        defaults = ["--snapshot-every=2steps"] if self._options.snapshot_every.auto else []
        forced = [f"--run-dir={self._place}", f"--max-restarts={len(faults)}", *flags]
        command = [sys.executable, "-c", AGENT_COMMAND, *self._flags, *defaults, *forced, *self._script]
        return self._launch(command, {}, tuple(faults), last, seconds)

    def _launch(
        self,
        command: list[str],
        variables: dict[str, str],
        faults: tuple[PlantedFault, ...],
        last: Step | None,
        seconds: float | None,
    ) -> Run:
        shutil.rmtree(self._place, ignore_errors=True)
        (notes := self._place / "drill").mkdir(parents=True)
        orders = Orders(str(notes), self._seed, self._steps, faults, last, self._seeded)
        environment = {**os.environ, **variables, drill.VARIABLE: codec.dumps(orders)}
        (log := self._directory / "output").write_bytes(b"")
        began = time.monotonic()
        for _ in range(1 + sum(fault.kind == "sigterm" for fault in faults)):
            if (status := self._call(command, environment, log, seconds)) != errors.SIGNAL_BASE + signal.SIGTERM:
                break
        entries = drill.read(notes)
        ended_by_ranks = status == -signal.SIGKILL and (
            any(notes.glob("done-*")) or any(entry.event == "unprotected" for entry in entries)
        )
        problem = None
        if status != errors.FINISHED and not ended_by_ranks:
            problem = "the job did not end in time" if status is None else f"the job ended with status {status}"
        return Run(entries, problem, log.read_text(errors="replace"), began, time.monotonic() - began)

    def _call(self, command: list[str], environment: dict[str, str], path: Path, seconds: float | None) -> int | None:
        processes.adopt_orphans()  # so that the next run begins only when this one's workers have let go of the GPUs
        with open(path, "ab") as log:
            launcher = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            return launcher.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            processes.kill_all(lambda: processes.descendants(os.getpid(), self._inherited), 30, last=True)
            launcher.wait()
