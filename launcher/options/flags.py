"""The parser: torchrun's flags, and ours."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from typing import Any, NoReturn

from torch.distributed import run
from torch.distributed.argparse_util import check_env, env

from safelaunch import __version__
from safelaunch.errors import UsageError
from safelaunch.frameworks import frameworks

from .. import torch_adapter
from ..cluster.settings import NODE_SECONDS
from ..health.command import shell_command
from . import values

_STOP_SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"


def make_parser() -> argparse.ArgumentParser:
    try:
        parser = run.get_args_parser()
        _add_our_flags(parser)
    except ValueError as error:
        raise UsageError(f"a PET_* variable for an on/off flag must be 0 or 1: {error}") from error
    parser.prog = "safelaunch"
    parser.usage = (
        "safelaunch [flags] script [the script's arguments]\n"
        "       safelaunch exec [flags] -- COMMAND\n"
        "       safelaunch {report,checkpoints,export,save,drill} ..."
    )
    parser.description = "A drop-in torchrun that shows the real error, rescues the training state and restarts warm."
    parser.set_defaults(max_restarts=os.environ.get("PET_MAX_RESTARTS"))

    def error_instead_of_exit(message: str) -> NoReturn:
        raise UsageError(message)

    parser.error = error_instead_of_exit  # type: ignore[method-assign]
    return parser


def _add_our_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("safelaunch's own flags")

    def add(name: str, text: str, **details: Any) -> None:
        spellings = dict.fromkeys((f"--{name}", f"--{name.replace('-', '_')}"))
        group.add_argument(*spellings, help=text, **{"action": env, **details})

    add(
        "run-dir",
        "Where the run is stored: a folder, or a URL such as s3://bucket/run. Naming the same one again resumes it. "
        "Default: a new folder in ./safelaunch-runs.",
        type=values.folder,
        metavar="DIR",
    )
    add(
        "checkpoint-every",
        "Write a checkpoint while training goes on: 10m, 500steps or off. Default: 10m.",
        type=values.interval,
        default="10m",
        metavar="INTERVAL",
    )
    add(
        "snapshot-every",
        "Copy the state to memory that outlives a worker: an interval, off, or auto, which costs 1%% of training time.",
        type=values.interval_or_auto,
        default="auto",
        metavar="INTERVAL",
    )
    add(
        "peer-copies",
        "How many other nodes keep a copy of the state in a node's memory, if there is room. 0 for none. Default: 1.",
        type=values.count,
        default="1",
        metavar="N",
    )
    add(
        "keep-checkpoints",
        "How many periodic checkpoints to keep. Default: 3.",
        type=values.positive,
        default=3,
        metavar="N",
    )
    add(
        "keep-every",
        "Write a milestone, which is never pruned: 2h, 10000steps or off. Default: off.",
        type=values.interval,
        default="off",
        metavar="INTERVAL",
    )
    add(
        "resume-from",
        "Go back to this step, or begin from a checkpoint's folder, which may be another run's. It applies once.",
        type=values.step_or_folder,
        metavar="STEP|CHECKPOINT",
    )
    add("skip-batches", "With --resume-from, pass over this many batches.", type=values.count, default="0", metavar="N")
    add("take-new-settings", "The script's changed hyperparameters win over the checkpoint's.", action=check_env)
    add(
        "on-nonfinite",
        "What to do when weights are no longer finite: warn, rewind or stop. Default: warn.",
        type=values.on_nonfinite,
        default="warn",
        metavar="ACTION",
    )
    add(
        "rescue-timeout",
        "Give up a save that has not moved for this long; also the limit of a save on a signal. Default: 5m.",
        type=values.duration,
        default="5m",
        metavar="DURATION",
    )
    add(
        "preload",
        "More installed modules, comma-separated, to import once before workers are forked.",
        type=values.modules,
        default="",
        metavar="MODULES",
    )
    add(
        "hang-timeout",
        "How long all ranks may make no progress: a duration, off, or auto, which learns from the run. Default: auto.",
        type=values.hang_timeout,
        default="auto",
        metavar="DURATION",
    )
    add("metrics-port", "Serve /metrics, /healthz and /readyz on this port.", type=values.port, metavar="N")
    add(
        "node-timeout",
        f"How long a node may be silent before the others go on without it. Default: {NODE_SECONDS:g}s.",
        type=values.node_timeout,
        default=f"{NODE_SECONDS:g}",
        metavar="DURATION",
    )
    add(
        "agent-port",
        "Where this node's agent listens for the others. Default: a free port.",
        type=values.port,
        metavar="N",
    )
    add(
        "data-port",
        "Where other nodes read the state in this node's memory. Default: a free port.",
        type=values.port,
        metavar="N",
    )
    add(
        "health-check",
        "A shell command that each node runs before each attempt. A node on which it fails exits with 75.",
        type=shell_command,
        metavar="COMMAND",
    )
    add(
        "health-timeout",
        "How long --health-check may take. Default: 60s.",
        type=values.duration,
        default="60",
        metavar="DURATION",
    )
    add("no-builtin-checks", "Do not check free space, the GPUs and InfiniBand before each attempt.", action=check_env)
    add("replace-on-oom", "After the rescue, a node that ran out of memory exits with 75.", action=check_env)
    add("strict-resume", "A resume that fails its own check ends the job with status 2.", action=check_env)
    add("no-warm-start", "Start each worker in a new interpreter.", action=check_env)
    for framework in frameworks():
        add(f"no-{framework.name}", framework.when_off or f"Leave {framework.name} as it is.", action=check_env)
    # Newer versions of torchrun have these themselves.
    theirs = torch_adapter.destinations(parser)
    if "signals_to_handle" not in theirs:
        add("signals-to-handle", "The signals that stop the job.", default=_STOP_SIGNALS, metavar="NAMES")
    if "shutdown_timeout" not in theirs:
        add("shutdown-timeout", "How long a stop may take.", type=values.duration, metavar="SECONDS")
    if "log_line_prefix_template" not in theirs:
        add(
            "log-line-prefix-template", "What --tee puts before each line, such as ${hostname}:${rank}.", metavar="TEXT"
        )
    group.add_argument("--version", action="version", version=f"safelaunch {__version__}")


def split(parser: argparse.ArgumentParser, argv: Sequence[str]) -> tuple[argparse.Namespace, Sequence[str]]:
    """Parse the shortest head that holds the script's name, so that argparse never sees the script's arguments."""
    for length in range(len(argv) + 1):
        try:
            return parser.parse_args(argv[:length]), argv[length:]
        except UsageError as error:
            wants_script = "training_script" in str(error)
            wants_value = length > 0 and argv[length - 1].startswith("-") and "expected one" in str(error)
            if wants_script and length == len(argv):
                raise UsageError(f"name a script to run; see {parser.prog} --help") from None
            if not (wants_script or wants_value) or length == len(argv):
                raise UsageError(f"{error}; see {parser.prog} --help") from None
    raise AssertionError("the last round returns or raises")
