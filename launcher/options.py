"""The command line: torchrun's flags, and ours."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shutil
import signal
import sys
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any, NoReturn

from torch.distributed import run
from torch.distributed.argparse_util import check_env, env
from torch.distributed.launcher.api import LaunchConfig

from safelaunch import __version__, command_line
from safelaunch.errors import MachineError, NodeError, UsageError
from safelaunch.frameworks import frameworks
from safelaunch.locations import BucketPath, is_url, parse_location
from safelaunch.messages import Program
from safelaunch.text import shorten

from . import SUBCOMMANDS, torch_adapter
from .cluster.settings import NODE_SECONDS
from .diagnosis.hangs import Timeout
from .health.command import shell_command
from .node import blame
from .saving.schedule import Interval

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}
_MOST_SECONDS = 10**9  # 31 years. Much more overflows the clocks of locks and sockets
_MOST_STEPS = 10**12
_BACKENDS = ("static", "c10d", "etcd3")  # for several nodes
_ON_NONFINITE = ("warn", "rewind", "stop")
_STOP_SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"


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


def duration(text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)([smh]?)", text.strip())
    if match is None or float(match[1]) <= 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration; write 90, 90s, 10m or 2h")
    if (seconds := float(match[1]) * _SECONDS[match[2]]) > _MOST_SECONDS:
        raise argparse.ArgumentTypeError(_too_long(text))
    return seconds


def _too_long(text: str) -> str:
    return f"{shorten(text, 40)!r} is not a duration of at most {_MOST_SECONDS:,} seconds"


def interval(text: str) -> Interval:
    text = text.strip().lower()
    if text == "off":
        return Interval()
    if match := re.fullmatch(r"0*([1-9]\d*) ?steps?", text):
        if float(match[1]) > _MOST_STEPS:
            raise argparse.ArgumentTypeError(f"{shorten(text, 40)!r} is more than {_MOST_STEPS:,} steps")
        return Interval(steps=int(match[1]))
    if re.fullmatch(r"[\d.]+[smh]", text):
        return Interval(seconds=duration(text))
    raise argparse.ArgumentTypeError(f"{text!r} is not an interval; write it with its unit, as 10m or 500steps, or off")


def _interval_or_auto(text: str) -> Interval:
    return Interval(auto=True) if text.strip().lower() == "auto" else interval(text)


def _hang_timeout(text: str) -> Timeout:
    word = text.strip().lower()
    return Timeout(auto=word == "auto") if word in ("auto", "off") else Timeout(duration(word))


def _node_timeout(text: str) -> float:
    if (seconds := duration(text)) < 2:
        raise argparse.ArgumentTypeError(f"{text!r} is below 2 s, the shortest lease that etcd grants")
    return seconds


def _port(text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) < 65536:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _folder(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError(f"{text!r} is not the path of a folder")
    found = parse_location(text)
    return str(found) if isinstance(found, BucketPath) else os.path.expanduser(text)


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,12}", text.strip()):
        raise argparse.ArgumentTypeError(f"{shorten(text, 40)!r} is not a whole number of at most 12 digits")
    return int(text)


def _step_or_folder(text: str) -> int | str:
    if re.fullmatch(r"[-+]?[0-9]+", text.strip()):
        return _count(text)
    return place if is_url(place := _folder(text)) else os.path.abspath(place)


def _on_nonfinite(text: str) -> str:
    if (word := text.strip().lower()) not in _ON_NONFINITE:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(_ON_NONFINITE)}")
    return word


def _modules(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(",") if name.strip())
    for name in names:
        if not all(part.isidentifier() for part in name.split(".")) or find_spec(name.partition(".")[0]) is None:
            raise argparse.ArgumentTypeError(f"{name!r} is not an installed module")
    return names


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
        "Where the run is stored. Naming the same folder again resumes it. Default: a new one in ./safelaunch-runs.",
        type=_folder,
        metavar="DIR",
    )
    add(
        "checkpoint-every",
        "Write a checkpoint while training goes on: 10m, 500steps or off. Default: 10m.",
        type=interval,
        default="10m",
        metavar="INTERVAL",
    )
    add(
        "snapshot-every",
        "Copy the state to memory that outlives a worker: an interval, off, or auto, which costs 1%% of training time.",
        type=_interval_or_auto,
        default="auto",
        metavar="INTERVAL",
    )
    add(
        "peer-copies",
        "How many other nodes keep a copy of the state in a node's memory, if there is room. 0 for none. Default: 1.",
        type=_count,
        default="1",
        metavar="N",
    )
    add("keep-checkpoints", "How many periodic checkpoints to keep. Default: 3.", type=positive, default=3, metavar="N")
    add(
        "keep-every",
        "Write a milestone, which is never pruned: 2h, 10000steps or off. Default: off.",
        type=interval,
        default="off",
        metavar="INTERVAL",
    )
    add(
        "resume-from",
        "Go back to this step, or begin from a checkpoint's folder, which may be another run's. It applies once.",
        type=_step_or_folder,
        metavar="STEP|CHECKPOINT",
    )
    add("skip-batches", "With --resume-from, pass over this many batches.", type=_count, default="0", metavar="N")
    add("take-new-settings", "The script's changed hyperparameters win over the checkpoint's.", action=check_env)
    add(
        "on-nonfinite",
        "What to do when weights are no longer finite: warn, rewind or stop. Default: warn.",
        type=_on_nonfinite,
        default="warn",
        metavar="ACTION",
    )
    add(
        "rescue-timeout",
        "Give up a save that has not moved for this long; also the limit of a save on a signal. Default: 5m.",
        type=duration,
        default="5m",
        metavar="DURATION",
    )
    add(
        "preload",
        "More installed modules, comma-separated, to import once before workers are forked.",
        type=_modules,
        default="",
        metavar="MODULES",
    )
    add(
        "hang-timeout",
        "How long all ranks may make no progress: a duration, off, or auto, which learns from the run. Default: auto.",
        type=_hang_timeout,
        default="auto",
        metavar="DURATION",
    )
    add("metrics-port", "Serve /metrics, /healthz and /readyz on this port.", type=_port, metavar="N")
    add(
        "node-timeout",
        f"How long a node may be silent before the others go on without it. Default: {NODE_SECONDS:g}s.",
        type=_node_timeout,
        default=f"{NODE_SECONDS:g}",
        metavar="DURATION",
    )
    add("agent-port", "Where this node's agent listens for the others. Default: a free port.", type=_port, metavar="N")
    add(
        "data-port",
        "Where other nodes read the state in this node's memory. Default: a free port.",
        type=_port,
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
        type=duration,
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
        add("shutdown-timeout", "How long a stop may take.", type=duration, metavar="SECONDS")
    if "log_line_prefix_template" not in theirs:
        add(
            "log-line-prefix-template", "What --tee puts before each line, such as ${hostname}:${rank}.", metavar="TEXT"
        )
    group.add_argument("--version", action="version", version=f"safelaunch {__version__}")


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


def launch_config(options: Options, default_log_dir: str) -> LaunchConfig:
    """torchrun's own reading of its flags, after the defaults that it fills in outside its parser."""
    arguments = argparse.Namespace(**vars(options.torchrun))
    arguments.max_restarts = options.max_restarts or 0
    if (nodes := re.fullmatch(r"\s*0*([1-9]\d*)(?::(\d+))?\s*", arguments.nnodes)) is None or int(
        nodes[2] or nodes[1]
    ) < int(nodes[1]):
        raise UsageError(f"--nnodes: {arguments.nnodes!r} is not N or MIN:MAX, with 1 <= MIN <= MAX")
    arguments.log_dir = arguments.log_dir or default_log_dir
    no_endpoint = arguments.rdzv_backend == "static" and not arguments.rdzv_endpoint and arguments.master_port is None
    if arguments.standalone or (no_endpoint and int(nodes[2] or nodes[1]) == 1):
        arguments.rdzv_backend, arguments.rdzv_endpoint, arguments.rdzv_id = "c10d", "localhost:0", str(uuid.uuid4())
    if arguments.master_port is None:
        arguments.master_port = 29500
    if arguments.rdzv_backend not in (known := sorted({*torch_adapter.rendezvous_backends(), *_BACKENDS})):
        raise UsageError(f"--rdzv-backend: {arguments.rdzv_backend!r} is not one of {', '.join(known)}")
    try:
        config = torch_adapter.launch_config(arguments)
    except OSError as error:  # torch makes --log-dir
        raise blame.judged(MachineError(f"bad flag: {error}", error.errno, arguments.log_dir), arguments) from error
    except (ValueError, RuntimeError, AssertionError) as error:
        if (kind := arguments.nproc_per_node) in ("gpu", "xpu") and "is not available" in str(error):
            if torch_adapter.is_built_for(kind):
                raise NodeError(f"--nproc-per-node={kind}: this node has no device whose driver works") from error
            raise UsageError(f"--nproc-per-node={kind}: this build of torch supports no such device") from error
        raise UsageError(f"bad flag: {error}") from error
    config.log_line_prefix_template = arguments.log_line_prefix_template or config.log_line_prefix_template
    _check_durations(config, arguments)
    if config.nproc_per_node < 1 or config.monitor_interval <= 0:
        raise UsageError("--nproc-per-node and --monitor-interval must be above 0")
    if config.rdzv_backend == "static" and config.max_nodes == 1 and arguments.node_rank != 0:
        raise UsageError("with --nnodes=1, --node-rank must be 0")
    if not is_alone(config) and config.rdzv_backend not in _BACKENDS:
        advice = ", and etcd3 is the one for etcd" if config.rdzv_backend.startswith("etcd") else ""
        raise UsageError(f"on several nodes, --rdzv-backend must be one of {', '.join(_BACKENDS)}{advice}")
    return config


def _check_durations(config: LaunchConfig, arguments: argparse.Namespace) -> None:
    """torchrun takes any number for its own."""
    given = {
        "--monitor-interval": config.monitor_interval,
        "--shutdown-timeout": getattr(config, "shutdown_timeout", arguments.shutdown_timeout),
        **{f"--rdzv-conf {k}": v for k, v in config.rdzv_configs.items() if k.endswith(("timeout", "interval"))},
    }
    for flag, value in given.items():
        with contextlib.suppress(ValueError):  # what is no number at all is for the setting's reader to refuse
            if not abs(float(str(value))) <= _MOST_SECONDS:
                raise UsageError(f"{flag}: {_too_long(str(value))}")


def is_alone(config: LaunchConfig) -> bool:
    """Whether no other node could come. With etcd even a job of one node can have spares."""
    unknown_port = config.min_nodes == 1 and config.rdzv_endpoint.endswith(":0")
    return config.rdzv_backend != "etcd3" and (config.max_nodes == 1 or unknown_port)
