"""Catches each way in which a script can fail, tells the agent, and parks."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import gc
import io
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from safelaunch import messages as m
from safelaunch import versions
from safelaunch.errorfile import Traceback, write_error_file
from safelaunch.errors import UsageError

from .. import torch_adapter
from ..control import groups_adapter, link
from ..data import loader_workers
from ..drill import rehearsal
from ..state import binding, graphs
from . import faults, gloo_adapter

_exit = os._exit
_noted = False


def install() -> None:
    """Patch this process. The patches do nothing where there is no link, as in a forked child."""
    os._exit = _exit_and_tell
    atexit.register(_wind_down)  # after the script's own exit handlers, which can hang too
    binding.install()
    graphs.install()
    loader_workers.install()
    torch_adapter.use_error_handler(_error_handler)
    groups_adapter.on_collective_entry(note_handled_exception)
    groups_adapter.show_waits()
    torch_adapter.wrap_function("torch.serialization", "save", _awaited, exported_by="torch")
    for name in ("save", "async_save"):
        package = "torch.distributed.checkpoint"
        torch_adapter.wrap_function(f"{package}.state_dict_saver", name, _unless_failing, exported_by=package)


def connect() -> link.AgentLink | None:
    """Make the link to the agent, and join a drill if this is one. None without an agent."""
    if (agent := link.connect()) is not None:
        rehearsal.begin(agent.connection.agent_pid, agent.rank, agent.welcome.world_size)
    return agent


def attach() -> link.AgentLink | None:
    """The link to the agent. Under `--no-python` our bootstrap has not run, and the first `protect` makes it."""
    if (agent := link.current()) is None and (agent := connect()) is not None:
        install()
        script_hook = torch_adapter.without_rank_prefix(sys.excepthook)

        def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
            sys.excepthook = _show_unless_reported if script_hook is sys.__excepthook__ else script_hook
            sys.stderr = sys.__stderr__  # torch's hook, which may be calling this one, holds the output back
            fail(error)

        sys.excepthook = excepthook
        atexit.register(_end)
        atexit.register(agent.protection.finish)
    return agent


def run(script: Callable[[], object]) -> None:
    """Run the script. Returns, or raises SystemExit, only if it succeeds."""
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = _show_unless_reported
    try:
        script()
    except BaseException as error:
        if link.current() is None:
            raise
        if faults.exit_code(error):
            fail(error)
    finish()


def finish() -> None:
    if (agent := link.current()) is not None and not agent.end.failed:
        try:
            if (holder := agent.protection.holder) is not None:
                holder.settle()
        except Exception as error:  # of the last step, which its device finished after the script
            fail(error)
        agent.protection.finish()
        atexit.register(_end)  # the first to run, and only once the script's other threads have ended


def _end() -> None:
    if (agent := link.current()) is not None:
        agent.send(m.Ended())


def _wind_down() -> None:
    if (agent := link.current()) is not None:
        agent.pulse.stop()
        if not agent.end.failed:
            gloo_adapter.await_idle_threads()


def report(error: BaseException) -> None:
    """Tell the agent that this rank is going down with `error`."""
    if (agent := link.current()) is not None and not agent.end.failed:
        reason = str(error) if isinstance(error, UsageError) else versions.explain(error)
        if (holder := agent.protection.holder) is not None:
            holder.note_error(error)
        outside = holder is not None and holder.is_outside_training(error)
        fault = dataclasses.replace(agent.errors.explain(faults.describe(error)), outside_training=outside)
        agent.end.fail(m.Refused(reason) if reason is not None else m.Failed(fault))
        _record(error)


def _record(error: BaseException) -> None:
    """See to the traceback file: in the run directory, and where torch elastic expects it."""
    agent, fault, run_dir = link.current(), faults.describe(error), os.environ.get(m.RUN_DIR_VARIABLE)
    for path in filter(None, (agent.welcome.error_file if agent else "", os.environ.get("TORCHELASTIC_ERROR_FILE"))):
        if agent is not None and run_dir and Path(path).is_relative_to(run_dir) and agent.connection.is_intact():
            agent.send(Traceback(path, fault))
        else:
            with contextlib.suppress(OSError):  # the agent has the fault anyway, and tells of a full disk
                write_error_file(Path(path), fault)


def fail(error: BaseException) -> NoReturn:
    """Report, park until the agent has saved what it can, run the exit handlers, and exit.

    The interpreter is not finalized: it would wait for the script's threads, and for collectives that never end.
    """
    report(error)
    try:
        if (agent := link.current()) is not None:
            agent.end.park()
        if not isinstance(error, SystemExit):
            sys.excepthook(type(error), error, error.__traceback__)
        torch_adapter.skip_library_teardown()
        atexit._run_exitfuncs()
        _flush_open_files()
        if agent is not None and agent.end.is_quiet:
            agent.send(m.Idle())  # unmapping torch takes long, and the other ranks can be killed meanwhile
    finally:
        _exit(faults.exit_code(error))


def _show_unless_reported(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    agent = link.current()
    if agent is None or not agent.end.is_quiet:
        sys.__excepthook__(kind, error, trace)


def _flush_open_files() -> None:
    for candidate in (*gc.get_objects(), sys.stdout, sys.stderr):
        if issubclass(type(candidate), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                candidate.flush()


def _error_handler() -> Any:
    from .errorhandler import WorkerErrorHandler

    return WorkerErrorHandler(_record)


def _exit_and_tell(status: int) -> NoReturn:
    try:
        if status & 0xFF and (agent := link.current()) is not None:
            if (holder := agent.protection.holder) is not None:
                holder.allow_settling()
            behind = sys.exc_info()[1]
            if behind is not None and faults.is_failure(behind):
                agent.end.fail(m.Failed(faults.describe(behind)))
            else:
                agent.end.fail(m.Failed(faults.describe_exit(status & 0xFF, sys._getframe(1))))
    finally:
        _exit(status)


def note_handled_exception() -> None:
    """Tell the agent of an exception that is being handled: a collective may crash the rank before it is shown."""
    global _noted
    error = sys.exc_info()[1]
    handling = error is not None and faults.is_failure(error)
    if (handling or _noted) and (agent := link.current()) is not None:
        agent.send(m.Handling(faults.describe(error) if error is not None and handling else None))
        _noted = handling


def _awaited(save: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        agent = link.current()
        with agent.saves.saving() if agent is not None else contextlib.nullcontext():
            return save(*args, **kwargs)

    return wrapper


def stop_here() -> None:
    """Never returns. The agent ends this rank, as a failed one if it is handling an exception."""
    if (error := sys.exc_info()[1]) is not None and faults.is_failure(error):
        fail(error)
    threading.Event().wait()


def _unless_failing(save: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        agent = link.current()
        if agent is not None and agent.end.failure_pending and not kwargs.get("no_dist"):
            # The peers will never join. Returning would tell the script that its checkpoint exists.
            stop_here()
        return save(*args, **kwargs)

    return wrapper
