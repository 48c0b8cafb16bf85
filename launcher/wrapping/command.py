"""The command line of `safelaunch exec`."""

from __future__ import annotations

import os
import secrets
import shlex
import shutil
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from safelaunch.entry import EXEC_JOB_COMMAND
from safelaunch.errors import UsageError
from safelaunch.locations import is_url
from safelaunch.text import say

from . import environment, folders
from .supervisor import Supervisor, hold_signals

if TYPE_CHECKING:
    from ..options import Options

_USAGE = "safelaunch exec [flags] -- COMMAND [its arguments]"
_OF_THE_PROGRAM = ("module", "no_python", "run_path")


def run(argv: Sequence[str]) -> int:
    variables, held = dict(os.environ), hold_signals()
    cut = argv.index("--") if "--" in argv else len(argv)
    flags, command = list(argv[:cut]), argv[cut + 1 :]
    given = _check(flags, command)
    variables.pop("PET_RUN_DIR", None)  # a job that has one was given it by the command
    one_job, run_dir, exec_id = _is_a_launcher(command), given.run_dir, secrets.token_hex(8)
    if run_dir is not None and is_url(run_dir) and not one_job:
        raise UsageError(
            f"this command may start several jobs, and only a folder can hold a run for each; set "
            f"PET_RUN_DIR={shlex.quote(run_dir)} for one of them, inside the command"
        )
    if run_dir is not None:
        run_dir = (run_dir if is_url(run_dir) else os.path.abspath(run_dir)) if one_job else folders.root_for(run_dir)
        flags.append(f"--run-dir={run_dir}")
    if given.resume_from is not None and not one_job:
        raise UsageError(
            "--resume-from would apply to every job that this command starts; "
            "set PET_RESUME_FROM for one of them, inside the command"
        )
    # The command may change its directory.
    flags += [f"--resume-from={given.resume_from}"] if given.resume_from is not None else []
    flags += [f"--log-dir={os.path.abspath(given.torchrun.log_dir)}"] if given.torchrun.log_dir else []
    spare_run_dir = None if one_job else _spare_run_dir(exec_id)
    with environment.shims() as shims:
        orders = environment.ExecOrders(
            id=exec_id,
            python=sys.executable,
            entry=EXEC_JOB_COMMAND,
            flags=tuple(flags),
            run_dir=run_dir,
            spare_run_dir=spare_run_dir,
            one_job=one_job,
            directory=os.getcwd(),
            variables={name: environment.digest(value) for name, value in variables.items()},
            had_python_path=bool(variables.get("PYTHONPATH")),
            shims=shims,
        )
        end = Supervisor(orders.address, held, given.signals).run(command, orders.added_to(variables))
    status, remark = end.verdict()
    if remark is not None:
        say(remark)
    return status


def _check(flags: Sequence[str], command: Sequence[str]) -> Options:
    """Read the flags as each job will, with this file in the place of its script."""
    from .. import options

    parser = options.make_parser()
    parser.prog, parser.usage = "safelaunch exec", _USAGE
    parser.description = "Run a command with safelaunch wherever it would have used torchrun. These flags win over its."
    if not command and not {"-h", "--help"}.intersection(flags):
        raise UsageError(f"name a command after `--`, as in `{_USAGE}`")
    # The script may have --nnodes, so any --node-rank may be right. Nor can a flag take this for its value.
    words = [*flags, "--node-rank=0", __file__]
    arguments, rest = options.split(parser, words)
    if rest:
        raise UsageError(f"{arguments.training_script} is not a flag; write `{_USAGE}`")
    for name in _OF_THE_PROGRAM:
        if getattr(arguments, name):
            raise UsageError(f"--{name.replace('_', '-')} describes a script, so it belongs inside the command")
    if environment.VARIABLE in os.environ:
        raise UsageError("this is already running under `safelaunch exec`, which covers every job inside it")
    if shutil.which(command[0]) is None:
        raise UsageError(f"{command[0]} is not an executable program")
    options.launch_config(given := options.parse(words), os.devnull)
    return given


def _is_a_launcher(command: Sequence[str]) -> bool:
    match [os.path.basename(command[0]), *(word for word in command[1:] if word != "-u")]:
        case [python, "-m", module, *_] if python.startswith("python"):
            return module.startswith("torch.distributed.") or module.partition(".")[0] in environment.launchers()
    return os.path.basename(command[0]) in environment.launchers()


def _spare_run_dir(exec_id: str) -> str | None:
    from ..storage.local_folder import DEFAULT_PARENT

    if not os.access(DEFAULT_PARENT if os.path.exists(DEFAULT_PARENT) else ".", os.W_OK):
        return None
    return os.path.abspath(os.path.join(DEFAULT_PARENT, time.strftime("%Y%m%d-%H%M%S-") + exec_id[:6]))
