"""One job of a command: the agent that stands in for a call of `torch.distributed.run`."""

from __future__ import annotations

import contextlib
import functools
import gc
import json
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from safelaunch import errors, processes

from .. import cli
from . import folders
from .environment import ExecOrders

_ECHO_SECONDS = 0.5


def main() -> NoReturn:
    """The arguments are the caller's process id, torchrun's parsed flags as JSON, the script and its arguments."""
    caller, flags, *program = sys.argv[1:]
    processes.die_with_parent(number=signal.SIGTERM)
    if os.getppid() != int(caller):
        os._exit(errors.SIGNAL_BASE + signal.SIGTERM)
    gc.set_threshold(cli.GC_THRESHOLD)
    orders = ExecOrders.take_from(os.environ)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # there is nothing to save yet
    line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    # A job in the background may begin after `safelaunch exec` has ended. It runs all the same.
    with contextlib.suppress(OSError):
        line.connect(orders.address)
        line.recv(1)  # if the command has been told to stop, the signal comes first
        threading.Thread(target=_stop_when_closed, args=(line,), name="safelaunch-exec", daemon=True).start()
    status = cli.run(program, functools.partial(_launch, orders, json.loads(flags)))
    with contextlib.suppress(OSError):
        line.send(str(status).encode())
    cli.leave(status)


def _stop_when_closed(line: socket.socket) -> None:
    with contextlib.suppress(OSError):
        line.recv(1)
    os.kill(os.getpid(), signal.SIGTERM)


def _launch(orders: ExecOrders, given: Mapping[str, Any], program: Sequence[str]) -> int:
    from .. import options
    from ..node import blame

    environment = dict(os.environ)  # torch adds to it
    script, *arguments = program
    if not given.get("use_env", True):  # as `torch.distributed.launch` does
        arguments.insert(0, "--local-rank=${local_rank}")
    flags = [*_as_flags(given), *orders.flags]
    parsed = options.parse([*flags, script, *arguments])
    if (own := environment.get("PET_RUN_DIR")) is not None:
        run_dir: str | None = own
    elif orders.one_job:
        run_dir = orders.run_dir
    else:
        alone = options.is_alone(options.launch_config(parsed, os.devnull))
        if (run_dir := orders.run_dir or (orders.spare_run_dir if alone else None)) is not None:
            job = folders.describe(parsed.program, environment if alone else None, orders)
            with blame.judging(parsed.torchrun):
                run_dir = str(folders.claim(Path(run_dir), job, orders.id))
    flags += [f"--run-dir={run_dir}"] if run_dir is not None else []
    return cli.train([*flags, script, *arguments], _hear_each_interrupt_once)


def _as_flags(given: Mapping[str, Any]) -> list[str]:
    """Those that differ from torchrun's defaults."""
    from torch.distributed import run

    from ..torch_adapter import destinations

    parser, flags = run.get_args_parser(), []
    for name, value in given.items():
        if name not in destinations(parser) or value is None or value is False or value == parser.get_default(name):
            continue
        if (name, str(value)) == ("max_restarts", "0"):  # launchers pass that when their user has said nothing
            continue
        if isinstance(value, list):
            value = ",".join(item.replace(",", ",,") for item in value)
        flags.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    return flags


def _hear_each_interrupt_once() -> None:
    """One Ctrl-C reaches the agent by several ways, and a second would end the job without its save."""
    handler: Any = signal.getsignal(signal.SIGINT)
    heard = -math.inf

    def hear(number: int, frame: object) -> None:
        nonlocal heard
        if time.monotonic() - heard > _ECHO_SECONDS:
            heard = time.monotonic()
            handler(number, frame)

    signal.signal(signal.SIGINT, hear)
