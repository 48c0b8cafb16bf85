"""Which run directory each of a command's jobs gets, so that none resumes another's checkpoints.

Order says nothing, since scripts skip what they have finished. A job is known by what it runs.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from safelaunch import codec, command_line
from safelaunch.errors import MachineError, UsageError
from safelaunch.messages import Program
from safelaunch.text import say, some

from .environment import ExecOrders, digest

_RECORDS = "exec"  # in a job's run directory: one file for each run of `safelaunch exec` that has used it
_CONFIGURATIONS, _MOST_BYTES = (".yaml", ".yml", ".json", ".toml", ".gin"), 1 << 20
# These say where and on what a job runs, and differ between launches of one job.
_CIRCUMSTANCES = re.compile(
    r"_|SHLVL|(OLD)?PWD|(\w+_)?(PORT|ADDR|HOST|HOSTNAME|PID|TMPDIR|THREADS|VISIBLE_DEVICES)|(PYTHON)?PATH|PS1"
    r"|(PET|LD|LC|NCCL|GLOO|OMP|KMP|MKL|SLURM|SLURMD|SRUN|PMI|PMIX|OMPI|CONDA|_CE|TORCHINDUCTOR|TORCHELASTIC)_\w+"
)


@dataclass(frozen=True)
class JobRecord:
    command: tuple[str, ...]
    features: dict[str, str]  # digests of what else the command has chosen for the job, by name

    @property
    def key(self) -> str:
        return digest(repr((self.command, sorted(self.features.items()))))


def describe(program: Program, environment: Mapping[str, str] | None, orders: ExecOrders) -> JobRecord:
    """With no `environment` the variables are left out: on several nodes, each may have its own."""
    features = {"the working directory": digest(os.path.relpath(".", orders.directory))}
    for name, value in (environment or {}).items():
        chosen = digest(value) != orders.variables.get(name) and not _CIRCUMSTANCES.fullmatch(name)
        if chosen and not command_line.names_a_secret(name):
            features[f"${name}"] = digest(command_line.without_secrets(value))
    for file in (word.rpartition("=")[2] for word in program.arguments if word.endswith(_CONFIGURATIONS)):
        with contextlib.suppress(OSError):
            if os.path.isfile(file) and os.path.getsize(file) <= _MOST_BYTES:
                features[f"the file {file}"] = digest(Path(file).read_bytes())
    return JobRecord(command_line.recorded([program.target, *program.arguments]), features)


def root_for(named: str) -> str:
    """The folder for all of a command's jobs. A job's last words name its own, which stands for the one around it."""
    folder = Path(named).absolute()
    if (folder / _RECORDS).is_dir() and (folder / "events").is_dir():
        return str(folder.resolve().parent)
    if (folder / "events").is_dir():
        raise UsageError(
            f"{named} is the run directory of one job, and this command may start several. Name another folder; "
            f"to resume this run, also set PET_RUN_DIR={shlex.quote(str(folder))} for its job, inside the command"
        )
    return str(folder)


def claim(root: Path, job: JobRecord, exec_id: str) -> Path:
    """The job's folder. A job that the command runs a second time gets a second one."""
    stem = re.sub(r"[^\w.-]", "_", os.path.basename(job.command[0]).removesuffix(".py"))[:40].lstrip(".")
    for number in itertools.count(1):
        folder = root / (f"{stem}-{job.key[:12]}" + f"-{number}" * (number > 1))
        is_new = not os.path.exists(folder / "events")
        try:
            (folder / _RECORDS).mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError), open(folder / _RECORDS / f"{exec_id}.json", "x") as file:
                file.write(codec.dumps(job) + "\n")
                break
        except OSError as error:
            problem = f"the run directory {folder} cannot be written: {error.strerror}"
            raise MachineError(problem, error.errno, str(folder)) from error
    if is_new:
        _point_out_a_changed_job(root, stem, job, exec_id)
    return folder


def _point_out_a_changed_job(root: Path, stem: str, job: JobRecord, exec_id: str) -> None:
    """Whoever has edited the command, and expects a resume, must hear that there is none."""
    with contextlib.suppress(OSError, ValueError):
        left = [
            record
            for record in root.glob(f"{stem}-*/{_RECORDS}/*.json")
            if not record.with_stem(exec_id).exists() and any(record.parents[1].glob("checkpoints/*/manifest.json"))
        ]
        if left:
            newest = max(left, key=os.path.getmtime)
            folder, other = newest.parents[1], codec.decode(JobRecord, json.loads(newest.read_text()))
            say(
                f"warning: this job begins a new run. It does not resume {folder}, whose job differs in "
                f"{_differences(other, job)}. If it should, set PET_RUN_DIR={shlex.quote(str(folder))} for it, "
                "inside the command"
            )


def _differences(then: JobRecord, now: JobRecord) -> str:
    names = [name for name in {**then.features, **now.features} if then.features.get(name) != now.features.get(name)]
    if then.command != now.command:
        names.insert(0, "its command line ({} and {})".format(*command_line.differences(then.command, now.command)))
    return some(names or ["how often the command had run it before"], 5)
