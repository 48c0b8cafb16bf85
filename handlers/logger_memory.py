"""Remembers where a Lightning script first wrote, so that every later start of the run writes there too."""

from __future__ import annotations

import functools
import json
import os
from pathlib import Path
from typing import Any

from safelaunch.files import replace_text
from safelaunch.messages import RUN_DIR_VARIABLE

from . import lightning_adapter as adapter
from .importhooks import when_imported
from .link import remark

FORMAT_VERSION = 1

_loggers: list[Any] = []  # in the order of their making, which is what identifies them from one start to the next


def run_directory() -> Path:
    return Path(os.environ[RUN_DIR_VARIABLE])


def _path() -> Path:
    return run_directory() / "lightning" / "places.json"


@functools.cache
def _places() -> dict[str, Any]:
    """Read once, before the first barrier. Rank 0 writes only after it, so all ranks read the same."""
    try:
        places: dict[str, Any] = json.loads(_path().read_bytes())
        return {"loggers": dict(places["loggers"]), "fits": dict(places["fits"])}
    except FileNotFoundError:
        pass
    except (OSError, ValueError, KeyError, TypeError):
        remark(f"{_path()} cannot be read, so logging starts in a new version")
    return {"loggers": {}, "fits": {}}


def watch_new_loggers() -> None:
    """A script may use its logger before `fit`, so the place is set as the logger is made."""
    for package in adapter.PACKAGES:
        when_imported(package, lambda module: adapter.on_new_logger(module, _recall_logger))


def _recall_logger(logger: Any) -> None:
    if adapter.logger_kind(logger) is not None and not any(known is logger for known in _loggers):
        place = _places()["loggers"].get(str(len(_loggers)))
        _loggers.append(logger)
        if place is not None and place["kind"] == adapter.logger_kind(logger):
            adapter.set_logger_place(logger, place["fields"])


def recall(trainer: Any, call: int) -> None:
    """Before the trainer's `setup` hooks."""
    for logger in trainer.loggers:
        _recall_logger(logger)
    if (folders := _places()["fits"].get(str(call))) is not None:
        for callback in trainer.callbacks:
            if hasattr(callback, "best_model_path") and callback.state_key in folders:
                callback.dirpath = folders[callback.state_key]
            if hasattr(callback, "already_saved"):  # LightningCLI refuses to find its own config.yaml
                callback.already_saved = True


def remember_loggers(trainer: Any, call: int) -> None:
    """In our `setup` hook, when the loggers have chosen their versions and LightningCLI has saved its configuration."""
    if trainer.is_global_zero and str(call) not in _places()["fits"]:
        for number, logger in enumerate(_loggers):
            if any(logger is used for used in trainer.loggers):
                place = {"kind": adapter.logger_kind(logger), "fields": adapter.logger_place(logger)}
                _places()["loggers"].setdefault(str(number), place)
        _places()["fits"][str(call)] = {}
        _save()


def remember_folders(trainer: Any, call: int) -> None:
    savers = [callback for callback in trainer.callbacks if hasattr(callback, "best_model_path")]
    for saver in savers:  # it forgets its best score if its folder is spelled differently after a restart
        saver.dirpath = adapter.absolute(saver.dirpath)
    if trainer.is_global_zero and savers and not _places()["fits"].get(str(call)):
        _places()["fits"][str(call)] = {saver.state_key: saver.dirpath for saver in savers}
        _save()


def _save() -> None:
    try:
        replace_text(_path(), json.dumps({"format_version": FORMAT_VERSION, **_places()}, indent=1, default=str))
    except OSError as error:
        remark(f"{_path()} cannot be written ({error.strerror}), so a restart will log to a new version")
