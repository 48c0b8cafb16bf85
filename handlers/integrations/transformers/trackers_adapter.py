"""The patches of the callbacks for TensorBoard, W&B and MLflow, which make each go on with its run."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from safelaunch.messages import RUN_DIR_VARIABLE

from ...control.remarks import remark
from ...startup.importhooks import when_imported

_INTEGRATIONS = "transformers.integrations.integration_utils"
_STARTING_ANEW = ("Trackio", "Comet", "ClearML", "SwanLab", "Neptune", "DVCLive")
_WANDB_CHOICES = ("run_id", "resume", "resume_from", "fork_from")

_call: int | None = None  # the number of the latest protected `train`
_rows: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # each callback's call and `SentRows`
_state: Any = None  # the `TrainerState` of that call. Any other is of a `Trainer` that is not protected
_inits = itertools.count()
_script_runs: dict[str, dict[str, Any]] = {}  # by id: what identifies each W&B run that the script started itself
_in_setup = False


@functools.cache
def _places() -> Any:
    from .trackers import TrackerPlaces

    return TrackerPlaces()


def install() -> None:
    when_imported(_INTEGRATIONS, _patch_callbacks)
    when_imported("wandb", lambda wandb: _route(wandb, "init", _wandb_init))


def begin(call: int) -> None:
    """Before the callbacks' `on_train_begin`."""
    global _call, _state
    _call, _state = call if RUN_DIR_VARIABLE in os.environ else None, None


def farewell() -> None:
    """Send what the trackers still hold, on a rank that is about to be killed."""
    for callback in list(_rows):
        with contextlib.suppress(Exception):
            if getattr(callback, "tb_writer", None) is not None:
                callback.tb_writer.close()
            elif hasattr(callback, "_wandb"):
                callback._wandb.finish(exit_code=1)
            elif hasattr(callback, "_ml_flow"):
                callback._ml_flow.flush_async_logging()


def _route(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    if (original := getattr(owner, name, None)) is not None:
        setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def _patch_callbacks(module: Any) -> None:
    starts = {"TensorBoardCallback": _start_tensorboard, "WandbCallback": _start_wandb, "MLflowCallback": _start_mlflow}
    for name, start in starts.items():
        if (kind := getattr(module, name, None)) is not None:
            _route(kind, "on_train_begin", functools.partial(_on_train_begin, name, start))
            _route(kind, "on_log", _on_log)
    for name in _STARTING_ANEW:
        if (kind := getattr(module, f"{name}Callback", None)) is not None:
            _route(kind, "on_train_begin", functools.partial(_warn_of_new_run, name))


def _warn_of_new_run(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    if _call is not None:
        remark(f"after a restart {name} starts a new run, unless its own settings name the run to go on with")
    return original(*args, **kwargs)


def _on_train_begin(
    kind: str, start: Callable[..., str], original: Any, callback: Any, args: Any, state: Any, *rest: Any, **more: Any
) -> None:
    from .trackers import SentRows

    begin_run = functools.cache(lambda: original(callback, args, state, *rest, **more))
    global _state
    _state = state if _state is None else _state
    if _call is not None and state is _state and state.is_world_process_zero and not state.is_hyper_param_search:
        earlier = _places().find(kind, _call)
        if is_lost := kind == "TensorBoardCallback" and _is_missing(earlier):
            remark(f"TensorBoard's folder {earlier} was not on this machine, so it gets only the rows from here on")
        try:
            place = start(callback, earlier, begin_run)
        except AttributeError as error:
            remark(f"{kind} is not as safelaunch knows it ({error}), so after a restart it may start a new run")
        else:
            if earlier not in (None, place):
                remark(f"the script has given {kind} the new run {place}; the rows from before are in {earlier}")
            _places().remember(kind, _call, place, **_script_runs.get(place, {}))
            _rows[callback] = _call, SentRows(place, is_lost)
            return
    begin_run()


def _is_missing(folder: str | None) -> bool:
    return folder is not None and "://" not in folder and not os.path.isdir(folder)


def _on_log(original: Any, callback: Any, args: Any, state: Any, control: Any, *rest: Any, **more: Any) -> None:
    from .trackers import row_digest

    call, sent = _rows.get(callback, (0, None))
    if sent is None:
        original(callback, args, state, control, *rest, **more)
    elif not sent.has(row := row_digest(call, state.global_step, len(state.log_history), more.get("logs") or {})):
        original(callback, args, state, control, *rest, **more)
        sent.add(row)


def _start_tensorboard(callback: Any, earlier: str | None, begin_run: Callable[[], None]) -> str:
    if earlier is not None and callback.tb_writer is None:
        # A log after the training makes a writer too. `on_train_begin` would log the arguments again.
        kind = callback._SummaryWriter
        kind = kind.args[0] if isinstance(kind, functools.partial) and kind.func is _open_writer else kind
        callback._SummaryWriter = functools.partial(_open_writer, kind, earlier)
        callback.tb_writer, callback.logging_dir = callback._SummaryWriter(), earlier
    else:
        begin_run()
    folder: str = os.fspath(getattr(callback.tb_writer, "log_dir", None) or callback.tb_writer.logdir)
    return folder if "://" in folder else os.path.abspath(folder)


def _open_writer(kind: Any, folder: str, log_dir: object = None) -> Any:
    """Without a suffix, tensorboardX names its file by the second, and would overwrite one of the same."""
    return kind(log_dir=folder, filename_suffix=f".{os.urandom(4).hex()}")


def _start_wandb(callback: Any, earlier: str | None, begin_run: Callable[[], None]) -> str:
    from .trainer_adapter import routed

    def init(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(
            *args, **{"id": earlier, "resume": "allow", **kwargs} if earlier and _may_resume(kwargs) else kwargs
        )

    global _in_setup
    _in_setup = True
    try:
        with routed(callback._wandb, "init", init):
            begin_run()
    finally:
        _in_setup = False
    return str(callback._wandb.run.id)


def _may_resume(arguments: dict[str, Any]) -> bool:
    """Whether these arguments of `wandb.init`, and its variables, leave the choice of the run to us."""
    given = {key: arguments.get(key) or os.environ.get(f"WANDB_{key.upper()}") for key in _WANDB_CHOICES}
    return given.pop("resume") != "never" and not arguments.get("id") and not any(given.values())


def _wandb_init(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The script's own `wandb.init` gets the run that a `Trainer` logged to: by its name, or else by its order."""
    is_logging_rank = os.environ.get("RANK", "0") == "0" and RUN_DIR_VARIABLE in os.environ
    if _in_setup or not is_logging_rank or "transformers" not in sys.modules:
        return original(*args, **kwargs)
    identity = {"init": next(_inits), "name": str(kwargs.get("name") or "")}
    free = [place for place in _places().places if "init" in place and place["place"] not in _script_runs]
    named = [place for place in free if identity["name"] and place["name"] == identity["name"]]
    found = named or [place for place in free if place["init"] == identity["init"]]
    if found and _may_resume(kwargs):
        kwargs.update(id=found[0]["place"], resume=kwargs.get("resume") or "allow")
    run = original(*args, **kwargs)
    _script_runs.setdefault(str(getattr(run, "id", "")), identity)
    return run


def _start_mlflow(callback: Any, earlier: str | None, begin_run: Callable[[], None]) -> str:
    from .trainer_adapter import routed

    mlflow = callback._ml_flow
    with contextlib.ExitStack() as patches:
        is_free = mlflow.active_run() is None and "MLFLOW_RUN_ID" not in os.environ
        if earlier is not None and not callback._initialized and is_free:
            patches.enter_context(routed(mlflow, "start_run", lambda start, **kwargs: start(earlier, **kwargs)))
            # It refuses a parameter whose value has changed, as a folder with the time in its name has.
            patches.enter_context(routed(mlflow, "log_params", lambda *args, **kwargs: None))
        begin_run()
    return str(mlflow.active_run().info.run_id)
