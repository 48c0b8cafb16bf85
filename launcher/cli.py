"""The `safelaunch` command."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

from safelaunch import errors, versions
from safelaunch.text import say

from . import SUBCOMMANDS
from .node import termination

GC_THRESHOLD = 100_000  # collections would take a fifth of the time of importing torch


def main() -> NoReturn:
    if os.getpid() == 1:  # the kernel drops its signals unless it has a handler, and the imports take seconds
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, lambda number, _: os._exit(errors.SIGNAL_BASE + number))
    gc.set_threshold(GC_THRESHOLD)
    leave(run(sys.argv[1:]))


def leave(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    # A thread may be stuck on dead storage, and unloading torch takes longer than a recovery.
    os._exit(status)


def run(argv: Sequence[str], launch: Callable[[Sequence[str]], int] | None = None) -> int:
    try:
        return (launch or _launch)(argv)
    except errors.FatalError as error:
        return _fail(f"error: {error}", error.status)
    except BrokenPipeError:  # a subcommand's output went to `head`
        return errors.SIGNAL_BASE + signal.SIGPIPE
    except KeyboardInterrupt:
        return errors.SIGNAL_BASE + signal.SIGINT
    except Exception as error:
        if (reason := versions.explain(error)) is not None:
            return _fail(f"error: {reason}", errors.BAD_USAGE)
        text = f"internal error; this is a bug in safelaunch, not in your script:\n{traceback.format_exc()}"
        return _fail(text, errors.INTERNAL_FAULT)


def _fail(text: str, status: int) -> int:
    say(text)
    termination.write(text)
    return status


def _launch(argv: Sequence[str]) -> int:
    if argv and argv[0] in SUBCOMMANDS and not os.path.isfile(argv[0]):
        if argv[0] == "drill":
            from .tools import drill

            return drill.run(argv[1:])
        if argv[0] == "exec":
            from .wrapping import command

            return command.run(argv[1:])
        from . import subcommands

        return subcommands.run(argv)
    return train(argv)


def train(argv: Sequence[str], once_handling_signals: Callable[[], None] = lambda: None) -> int:
    from .agent import Agent
    from .node import blame
    from .options import parse
    from .storage.rundir import release_leases

    options = parse(argv)
    with contextlib.ExitStack() as ending:
        ending.callback(release_leases)
        with blame.judging(options.torchrun):
            agent = Agent(options)
        ending.callback(agent.close)
        once_handling_signals()
        gc.freeze()  # so that a collection looks only at what the attempts leave behind
        agent.run()
        agent.record_end(agent.status == errors.FINISHED)
        return agent.status
