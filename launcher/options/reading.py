"""Turns a command line into options, and refuses those that cannot work."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from importlib.util import find_spec

from safelaunch import command_line
from safelaunch.errors import UsageError
from safelaunch.frameworks import frameworks
from safelaunch.locations import is_url
from safelaunch.messages import Program

from .. import SUBCOMMANDS
from ..cluster.settings import NODE_SECONDS
from ..diagnosis.hangs import Timeout
from ..node import blame
from ..saving.schedule import Interval
from .flags import make_parser, split


@dataclass(frozen=True)
class Options:
    program: Program
    run_dir: str | None
    max_restarts: int | None  # None: the default policy
    checkpoint_every: Interval
    snapshot_every: Interval
    keep_checkpoints: int
    rescue_timeout: float
    hang_timeout: Timeout
    metrics_port: int | None
    preload: tuple[str, ...]
    warm_start: bool
    frameworks_off: tuple[str, ...]
    signals: tuple[signal.Signals, ...]
    torchrun: argparse.Namespace
    node_timeout: float = NODE_SECONDS
    agent_port: int | None = None
    data_port: int | None = None
    replace_on_oom: bool = False
    strict_resume: bool = False
    keep_every: Interval = field(default_factory=Interval)
    resume_from: int | str | None = None  # a step, an absolute path or a URL
    skip_batches: int = 0
    take_new_settings: bool = False
    on_nonfinite: str = "warn"
    peer_copies: int = 1
    health_check: str | None = None
    health_timeout: float = 60.0
    builtin_checks: bool = True

    @property
    def command(self) -> tuple[str, ...]:
        """The part of the command line that bears on results, with its secrets hidden."""
        program, given = self.program, self.torchrun
        flags = ("nnodes", given.nnodes, "1:1"), ("nproc-per-node", given.nproc_per_node, "1")
        chosen = (*flags, ("on-nonfinite", self.on_nonfinite, "warn"))
        words = [f"--{name}={value}" for name, value, default in chosen if str(value) not in (default, "1")]
        target = ["-m", program.target] if program.mode == "module" else [os.path.normpath(program.target)]
        return command_line.recorded([*words, *target, *program.arguments])


def parse(argv: Sequence[str]) -> Options:
    arguments, rest = split(make_parser(), argv)
    if arguments.max_restarts is not None and arguments.max_restarts < 0:
        raise UsageError("--max-restarts cannot be negative")
    if arguments.skip_batches and arguments.resume_from is None:
        raise UsageError("--skip-batches needs --resume-from, with the step after which the batches are passed over")
    if is_url(arguments.log_dir or "") and not arguments.logs_specs:  # torchrun would make a local folder of it
        raise UsageError("--log-dir must be a folder; logs are not kept in a bucket")
    if isinstance(arguments.resume_from, int) and arguments.run_dir is None:
        raise UsageError("--resume-from with a step needs --run-dir, with the run that has that step")
    with blame.judging(arguments):
        program = _program(arguments, tuple(rest))
    return Options(
        program=program,
        run_dir=arguments.run_dir,
        max_restarts=arguments.max_restarts,
        checkpoint_every=arguments.checkpoint_every,
        snapshot_every=arguments.snapshot_every,
        keep_checkpoints=arguments.keep_checkpoints,
        rescue_timeout=arguments.rescue_timeout,
        hang_timeout=arguments.hang_timeout,
        metrics_port=arguments.metrics_port,
        preload=arguments.preload,
        warm_start=not arguments.no_warm_start,
        frameworks_off=tuple(each.name for each in frameworks() if getattr(arguments, f"no_{each.name}")),
        signals=_signals(arguments.signals_to_handle),
        torchrun=arguments,
        node_timeout=arguments.node_timeout,
        agent_port=arguments.agent_port,
        data_port=arguments.data_port,
        replace_on_oom=arguments.replace_on_oom,
        strict_resume=arguments.strict_resume,
        keep_every=arguments.keep_every,
        resume_from=arguments.resume_from,
        skip_batches=arguments.skip_batches,
        take_new_settings=arguments.take_new_settings,
        on_nonfinite=arguments.on_nonfinite,
        peer_copies=arguments.peer_copies,
        health_check=arguments.health_check,
        health_timeout=arguments.health_timeout,
        builtin_checks=not arguments.no_builtin_checks,
    )


def _program(arguments: argparse.Namespace, rest: tuple[str, ...]) -> Program:
    target = arguments.training_script
    if arguments.no_python and not arguments.run_path:
        if arguments.module:
            raise UsageError("--no-python and --module cannot be used together")
        if shutil.which(target) is None:
            raise blame.missing(f"{target} is not an executable program", target)
        return Program("binary", target, rest)
    if arguments.module and not arguments.run_path:
        root = target.partition(".")[0]
        if python() == sys.executable and not (root and (PathFinder.find_spec(root, [os.getcwd()]) or find_spec(root))):
            raise UsageError(f"there is no module named {target}")
        return Program("module", target, rest)
    if not os.path.exists(target):
        hint = f"; a subcommand comes first, as in `safelaunch {target} ...`" if target in SUBCOMMANDS else ""
        raise blame.missing(f"the script {target} does not exist{hint}", target)
    if not os.access(target, os.R_OK):
        raise UsageError(f"the script {target} cannot be read")
    return Program("run_path" if arguments.run_path else "script", target, rest)


def _signals(text: str) -> tuple[signal.Signals, ...]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    for name in names:
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP", "SIGCHLD"):
            raise UsageError(f"--signals-to-handle: {name} is not a signal that can stop a job")
    # Naming Slurm's SIGUSR1 must not make an ordinary stop lose the state.
    return tuple(dict.fromkeys(signal.Signals[name] for name in (*names, "SIGTERM", "SIGINT")))


def python() -> str:
    return os.environ.get("PYTHON_EXEC", sys.executable)
