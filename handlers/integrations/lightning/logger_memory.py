"""Remembers where a Lightning script first wrote, so that every later start of the run writes there too."""

from __future__ import annotations

import functools
import itertools
import json
import os
from pathlib import Path
from typing import Any

from ...control import run_files
from ...control.remarks import remark
from ...startup.importhooks import when_imported
from . import loggers_adapter as adapter
from .lightning_adapter import PACKAGES

FORMAT_VERSION = 1

_loggers: list[Any] = []  # in the order of their making, which is what identifies them from one start to the next
# By id: the fit whose place a logger was given as it was made, and the settings that the script had made it with.
_given: dict[int, tuple[int | None, dict[str, Any]]] = {}
_absent: set[str] = set()  # the loggers' folders that this machine did not have


def _path() -> Path:
    return run_files.run_directory() / "lightning" / "places.json"


@functools.cache
def _places() -> dict[str, Any]:
    """The saved folders. They are read once, before the first barrier, and rank 0 writes only after it."""
    try:
        if (text := run_files.read(_path())) is not None:
            places: dict[str, Any] = json.loads(text)
            return {"loggers": dict(places["loggers"]), "fits": dict(places["fits"])}
    except (OSError, ValueError, KeyError, TypeError):
        remark(f"{_path()} cannot be read, so logging starts in a new version")
    return {"loggers": {}, "fits": {}}


def watch_new_loggers() -> None:
    """Give each logger its earlier folder as it is made, since a script may use it before `fit`."""
    for package in PACKAGES:
        when_imported(package, lambda module: adapter.on_new_logger(module, _recall_logger))


def _recall_logger(logger: Any) -> None:
    if adapter.logger_kind(logger) is not None and not any(known is logger for known in _loggers):
        place = _places()["loggers"].get(str(len(_loggers)))
        _loggers.append(logger)
        if place is not None and place["kind"] == adapter.logger_kind(logger):
            _given[id(logger)] = place.get("call"), adapter.logger_settings(logger)
            adapter.set_logger_place(logger, place["fields"])
            if (folder := adapter.log_folder(logger)) is not None and not os.path.isdir(folder):
                _absent.add(folder)  # before the logger makes it anew


def recall(trainer: Any, call: int) -> None:
    """Give the loggers and checkpoint callbacks their first start's folders, before the `setup` hooks."""
    for logger in trainer.loggers:
        _recall_logger(logger)
    _correct_places(trainer, call)
    if (folders := _places()["fits"].get(str(call))) is not None:
        for callback in trainer.callbacks:
            if hasattr(callback, "best_model_path") and callback.state_key in folders:
                callback.dirpath = folders[callback.state_key]
            if hasattr(callback, "already_saved"):  # LightningCLI refuses to find its own config.yaml
                callback.already_saved = True


def _correct_places(trainer: Any, call: int) -> None:
    """Match the loggers to their folders by fit. Their order misleads if the script has skipped finished fits."""
    ours = [logger for logger in trainer.loggers if adapter.logger_kind(logger) is not None]
    known = [place for place in _places()["loggers"].values() if place.get("call") == call]
    for logger in ours:
        owner, settings = _given.pop(id(logger), (None, {}))
        place = next((place for place in known if place["kind"] == adapter.logger_kind(logger)), None)
        if place is not None:
            known.remove(place)
            adapter.set_logger_place(logger, place["fields"])
        elif owner not in (None, call):
            adapter.reset_logger(logger, settings)


def tell_of_missing_files(trainer: Any) -> None:
    """For a fit that resumes. What Lightning itself wrote is not in the run directory, and may be on a lost disk."""
    for folder in sorted(_absent.intersection(map(adapter.log_folder, trainer.loggers))):
        remark(f"the logger's folder {folder} was not on this machine, so it gets only what is logged from here on")
    for saver in trainer.checkpoint_callbacks:
        best = str(getattr(saver, "best_model_path", ""))
        if best and getattr(saver, "monitor", None) and "://" not in best and not os.path.exists(best):
            remark(
                f"the best checkpoint so far, {best}, is not on this machine. Unless it is copied here or a better one "
                f"follows, {type(saver).__name__}'s best_model_path and ckpt_path='best' name a file that is missing"
            )


def remember_loggers(trainer: Any, call: int) -> None:
    """Save where the loggers write, once they have chosen their versions and LightningCLI has saved its file."""
    if trainer.is_global_zero and str(call) not in _places()["fits"]:
        known = _places()["loggers"]
        for number, logger in enumerate(_loggers):
            if any(logger is used for used in trainer.loggers):
                kind, fields = adapter.logger_kind(logger), adapter.logger_place(logger)
                if all(place["fields"] != fields for place in known.values()):
                    key = next(key for key in map(str, itertools.count(number)) if key not in known)
                    known[key] = {"kind": kind, "fields": fields, "call": call}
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
        text = json.dumps({"format_version": FORMAT_VERSION, **_places()}, indent=1, default=str)
        run_files.write(_path(), text.encode())
    except OSError as error:
        remark(f"{_path()} cannot be written ({error.strerror}), so a restart will log to a new version")
