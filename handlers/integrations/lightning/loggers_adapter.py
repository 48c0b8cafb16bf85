"""The private names of Lightning's loggers, and the patches of them."""

from __future__ import annotations

import copy
import csv
import os
import sys
from collections.abc import Callable
from typing import Any

from .lightning_adapter import PACKAGES, wrap

# The fields that say where a logger writes. A restart gets the first start's.
_LOGGER_FIELDS = {
    "CSVLogger": ("_root_dir", "_save_dir", "_name", "_version"),
    "TensorBoardLogger": ("_root_dir", "_name", "_version"),
    "WandbLogger": ("_id", "_save_dir"),
    "MLFlowLogger": ("_run_id",),
}


def logger_kind(logger: Any) -> str | None:
    return next((kind.__name__ for kind in type(logger).__mro__ if kind.__name__ in _LOGGER_FIELDS), None)


def on_new_logger(package: Any, callback: Callable[[Any], None]) -> None:
    def construct(original: Any, logger: Any, *args: Any, **kwargs: Any) -> None:
        original(logger, *args, **kwargs)
        callback(logger)

    for name in _LOGGER_FIELDS:
        if (kind := getattr(package.loggers, name, None)) is not None:
            wrap(kind, "__init__", construct)


def logger_place(logger: Any) -> dict[str, Any]:
    kind, version = logger_kind(logger) or "", logger.version
    fields: dict[str, Any] = {name: getattr(logger, name, None) for name in _LOGGER_FIELDS[kind]}
    if kind == "WandbLogger":
        fields["_id"] = version
    return {name: absolute(value) if name.endswith("_dir") else value for name, value in fields.items()}


def log_folder(logger: Any) -> str | None:
    """The local folder of a logger that writes files and has its version."""
    if logger_kind(logger) not in ("CSVLogger", "TensorBoardLogger") or logger._version is None:
        return None
    return None if "://" in (folder := str(logger.log_dir)) else folder


def logger_settings(logger: Any) -> dict[str, Any]:
    """What `set_logger_place` is about to replace."""
    names = (*_LOGGER_FIELDS[logger_kind(logger) or ""], "_wandb_init")
    return {name: copy.copy(vars(logger)[name]) for name in names if name in vars(logger)}


def reset_logger(logger: Any, settings: dict[str, Any]) -> None:
    if vars(logger).get("_experiment") is None:
        vars(logger).update(settings)


def absolute(path: Any) -> Any:
    """A local path made absolute, since Hydra may give the next start another working directory."""
    return os.path.abspath(path) if path is not None and "://" not in str(path) else path


def set_logger_place(logger: Any, fields: dict[str, Any]) -> None:
    if vars(logger).get("_experiment") is not None:
        return
    vars(logger).update(fields)
    if logger_kind(logger) == "WandbLogger":
        logger._wandb_init.update(id=fields["_id"], dir=fields["_save_dir"], resume="allow")
    elif logger_kind(logger) == "CSVLogger":
        _keep_csv_rows(logger)


def _keep_csv_rows(logger: Any) -> None:
    """Keep the logger's new writer from deleting the `metrics.csv` that it finds."""

    def check(original: Any, writer: Any) -> None:
        if writer.log_dir != logger.log_dir:
            original(writer)
        elif writer._fs.isfile(writer.metrics_file_path):
            with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
                writer.metrics_keys = next(csv.reader(file), [])

    for fabric in PACKAGES.values():
        if (module := sys.modules.get(f"{fabric}.loggers.csv_logs")) is not None:
            wrap(module._ExperimentWriter, "_check_log_dir_exists", check)


def end_wandb_run(logger: Any) -> None:
    """Finish a W&B run as failed. The logger's own `finalize` sends nothing after a failure."""
    if logger_kind(logger) == "WandbLogger" and logger._experiment is not None:
        logger._experiment.finish(exit_code=1)
