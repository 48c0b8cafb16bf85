"""Runs a generated script under torchrun or safelaunch, and reads what it left.

Imports are most of a small job's time, so a launcher's real `main` runs in a fork of this process, which has done
them. torchrun then forks its workers too, by its own flags. safelaunch starts its template as it always does.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

from ..preloaded import HUGGING_FACE
from .data import OFFLINE

ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1", **OFFLINE}
_MAINS = {"torchrun": "torch.distributed.run", "safelaunch": "safelaunch.launcher.cli"}
_PRELOADED = (*_MAINS.values(), "torch._dynamo", "safelaunch.launcher.agent")
_GRACE_SECONDS = 10


@dataclass(frozen=True)
class Run:
    status: int | None  # None if it did not end in time
    output: str
    seen: dict[str, str]  # values as JSON, in which a NaN equals itself
    points: list[list]  # rank, phase, step and place
    fired: list[str]


def prepare(fresh, hf):
    """Call it once, before `launch`, in a process that has no threads."""
    for name in [name for name in os.environ if name.startswith("PET_") or name == "FAULTS"]:
        del os.environ[name]
    os.environ.update(ENVIRONMENT)
    if not fresh:
        for name in (*_PRELOADED, *(HUGGING_FACE if hf else ["lightning"])):
            importlib.import_module(name)
        gc.freeze()


def launch(launcher, flags, text, folder, faults, fresh, seconds):
    """With `fresh`, the launcher is the installed command, in a new interpreter."""
    folder.mkdir(parents=True)
    script = folder / "train.py"
    script.write_text(text)
    if launcher == "torchrun" and not fresh:
        flags = [*flags, "--run-path", "--start-method=fork"]
    command = [str(Path(sys.executable).with_name(launcher)), *flags, str(script)]
    if not (pid := os.fork()):
        _become(launcher, command, folder, faults, fresh)
    status = _wait(pid, seconds)
    seen = {name: json.dumps(value, sort_keys=True) for name, value in _records(folder, "seen")}
    fired = [path.name.removeprefix("fired at ") for path in folder.glob("fired at *")]
    return Run(status, (folder / "output.txt").read_text(errors="replace"), seen, _records(folder, "points"), fired)


def _records(folder, name):
    return [
        json.loads(line) for path in sorted(folder.glob(f"{name}-*.jsonl")) for line in path.read_text().splitlines()
    ]


def _become(launcher, command, folder, faults, fresh):
    status = 1
    try:
        os.setsid()
        os.chdir(folder)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        output = os.open("output.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.environ["FAULTS"] = json.dumps(faults)
        if fresh:
            os.execv(command[0], command)
        sys.argv = command
        importlib.import_module(_MAINS[launcher]).main()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _wait(pid, seconds):
    with open(os.pidfd_open(pid), "rb", buffering=0) as handle:
        try:
            if not (ended := select.select([handle], [], [], seconds)[0]):
                os.kill(pid, signal.SIGTERM)  # either launcher then ends its workers, which have their own sessions
                select.select([handle], [], [], _GRACE_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return status if ended else None
