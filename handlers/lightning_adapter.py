"""Every private Lightning name that workers use, and every patch of Lightning. Nothing here imports Lightning itself.

`lightning.pytorch` and `pytorch_lightning` are two copies of one code, so all of this takes the package by name.
"""

from __future__ import annotations

import csv
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

PACKAGES = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}

# The fields that say where a logger writes. A restart gets the first start's.
_LOGGER_FIELDS = {
    "CSVLogger": ("_root_dir", "_save_dir", "_name", "_version"),
    "TensorBoardLogger": ("_root_dir", "_name", "_version"),
    "WandbLogger": ("_id", "_save_dir"),
    "MLFlowLogger": ("_run_id",),
}
_CHECKPOINT_FIELDS = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")
_META_FIELDS = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph"),
    *("add_dataloader_idx", "dataloader_idx", "metric_attribute"),
)


def package_of(trainer: Any) -> str:
    return next(name for kind in type(trainer).__mro__ for name in PACKAGES if kind.__module__.startswith(f"{name}."))


def part(trainer: Any, module: str) -> Any:
    return importlib.import_module(f"{package_of(trainer)}.{module}")


def version(trainer: Any) -> str:
    return str(sys.modules[package_of(trainer)].__version__)


# Fabric.


def _is_fabric(value: object, name: str) -> bool:
    modules = (sys.modules.get(f"{fabric}.wrappers") for fabric in PACKAGES.values())
    return any(module is not None and isinstance(value, getattr(module, name)) for module in modules)


def unwrap_fabric(value: Any) -> Any:
    if _is_fabric(value, "_FabricModule"):
        return value._forward_module
    return value.optimizer if _is_fabric(value, "_FabricOptimizer") else value


def unwrap_fabric_loader(loader: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The `DataLoader`, and what the wrapper does to each batch."""
    if not _is_fabric(loader, "_FabricDataLoader"):
        return loader, _unchanged
    if loader.device is None:
        return loader._dataloader, _unchanged
    move = sys.modules[type(loader).__module__].move_data_to_device
    return loader._dataloader, functools.partial(move, device=loader.device)


def _unchanged(batch: Any) -> Any:
    return batch


# Patches of classes. They do nothing for a trainer that has no session.


class Session(Protocol):
    """What the patches call."""

    catching_up: bool  # the loops must not take themselves for done
    must_run: bool  # nor the whole fit

    def interrupting(self, error: BaseException) -> AbstractContextManager[None]: ...

    def iterables(self, loaders: list[Any]) -> list[Any]: ...


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Route a method or function through `wrapper(original, ...)`. Returns what undoes it on an instance."""
    original, had_own = getattr(owner, name), name in vars(owner)

    @functools.wraps(original)
    def routed(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, routed)
    return lambda: setattr(owner, name, original) if had_own else delattr(owner, name)


def session_of(trainer: Any) -> Session | None:
    session: Session | None = vars(trainer).get("_safelaunch")
    return session


def set_session(trainer: Any, session: Session | None) -> None:
    vars(trainer)["_safelaunch"] = session


_patched: set[str] = set()
_training: list[Any] = []  # the trainer that is at work, if any


def is_at_work() -> bool:
    return bool(_training)


def patch_package(package: str, run: Callable[..., Any]) -> None:
    """`run(original, trainer, model, ...)` stands in for the method behind `fit`, `test` and the others."""
    if package in _patched:
        return
    _patched.add(package)

    def load(module: str) -> Any:
        return importlib.import_module(f"{package}.{module}")

    def tracked(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if _training:  # called from a hook of another call, as by a probe that a callback trains
            return original(trainer, *args, **kwargs)
        _training.append(trainer)
        try:
            return run(original, trainer, *args, **kwargs)
        finally:
            _training.pop()

    def interrupt(original: Any, trainer: Any, error: BaseException) -> None:
        session = None if _training else session_of(trainer)
        with session.interrupting(error) if session is not None else nullcontext():
            original(trainer, error)

    def iterate(original: Any, combined: Any) -> Any:
        trainer = next((t for t in _training if t.fit_loop._combined_loader is combined), None)
        if trainer is None or (session := session_of(trainer)) is None:
            return original(combined)
        # Only the iterator sees our stand-ins, so `trainer.train_dataloader` stays the user's own.
        loaders, combined._flattened = combined._flattened, session.iterables(combined._flattened)
        try:
            return original(combined)
        finally:
            combined._flattened = loaders

    wrap(load("trainer.trainer").Trainer, "_run", tracked)
    wrap(load("trainer.call"), "_interrupt", interrupt)
    wrap(load("utilities.combined_loader").CombinedLoader, "__iter__", iterate)
    fit_loop, epoch_loop = load("loops.fit_loop")._FitLoop, load("loops.training_epoch_loop")._TrainingEpochLoop
    for kind, name, flag in (
        (fit_loop, "done", "catching_up"),
        (epoch_loop, "done", "catching_up"),
        (fit_loop, "skip", "must_run"),
    ):
        setattr(kind, name, _false_while(getattr(kind, name), flag))


def _false_while(original: property, flag: str) -> property:
    return property(lambda loop: not getattr(session_of(loop.trainer), flag, False) and original.__get__(loop))


CONNECTORS = {
    **{f"{package}.trainer.connectors.accelerator_connector": "_AcceleratorConnector" for package in PACKAGES},
    **{f"{fabric}.connector": "_Connector" for fabric in PACKAGES.values()},
}


def choose_num_nodes(module: Any, choose: Callable[[bool, int, object], int | None]) -> None:
    """`choose(one device, num_nodes, strategy)` comes before the strategy is picked. None leaves it all as it is."""

    def check(original: Any, connector: Any, devices: Any, num_nodes: Any) -> None:
        one = devices in (1, "1") or (isinstance(devices, list) and len(devices) == 1)
        one = one or (devices == "auto" and connector._accelerator_flag == "cpu")
        if (
            nodes := choose(one, num_nodes, connector._strategy_flag)
        ) is not None and connector._strategy_flag == "auto":
            connector._strategy_flag = "ddp"  # also on one rank, or it would get no sampler that can be dealt again
        original(connector, devices, nodes or num_nodes)

    wrap(getattr(module, CONNECTORS[module.__name__]), "_check_device_config_and_set_final_flags", check)


def hook_points(trainer: Any) -> dict[str, tuple[Any, str]]:
    """The methods that a protected fit wraps."""
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    return {
        "restore_modules": (trainer._checkpoint_connector, "_restore_modules_and_callbacks"),
        "load_data": (fit_loop._data_source, "dataloader"),
        "run_stage": (trainer, "_run_stage"),
        "sanity_check": (trainer, "_run_sanity_check"),
        "epoch_start": (fit_loop, "on_advance_start"),
        "batch": (epoch_loop, "advance"),
        "after_batch": (epoch_loop, "on_advance_end"),
        "epoch_end": (fit_loop, "on_advance_end"),
        "train_end": (fit_loop, "on_run_end"),
    }


def is_tuning(trainer: Any) -> bool:
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)


def starts_own_processes(trainer: Any) -> bool:
    return getattr(trainer.strategy, "_start_method", "popen") != "popen"


def leave_collectives(trainer: Any) -> Callable[[], None]:
    """Let this rank's hooks run alone. Returns what undoes it."""
    alone = {
        "barrier": lambda _, *args, **kwargs: None,
        "broadcast": lambda _, obj, *args, **kwargs: obj,
        "reduce": lambda _, tensor, *args, **kwargs: tensor,
        "reduce_boolean_decision": lambda _, decision, *args, **kwargs: decision,
    }
    undo = [wrap(trainer.strategy, name, wrapper) for name, wrapper in alone.items()]
    # As in mid-batch, reading the metrics then takes cached values, and computes none across ranks.
    trainer._logger_connector._first_loop_iter = False

    def rejoin() -> None:
        while undo:
            undo.pop()()

    return rejoin


def dump_checkpoint(trainer: Any, weights_only: bool) -> dict[str, Any]:
    checkpoint: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(weights_only)
    return checkpoint


def constants(trainer: Any) -> dict[str, Any]:
    """The entries of a checkpoint that no step changes."""
    found: dict[str, Any] = {"loops": trainer._checkpoint_connector._get_loops_state_dict()}
    containers = getattr(sys.modules.get("omegaconf"), "Container", ())
    for owner in (trainer.lightning_module, trainer.datamodule):
        if owner is not None and owner.hparams:
            if hasattr(owner, "_hparams_name"):
                found[owner.CHECKPOINT_HYPER_PARAMS_NAME] = owner._hparams_name
            if isinstance(owner.hparams, containers):
                found[owner.CHECKPOINT_HYPER_PARAMS_KEY] = owner.hparams
                found[owner.CHECKPOINT_HYPER_PARAMS_TYPE] = type(owner.hparams)
            else:
                found[owner.CHECKPOINT_HYPER_PARAMS_KEY] = dict(owner.hparams)
    return found


def files_on_exception(trainer: Any, step: int) -> dict[str, bool]:
    """The files that the save-on-exception callbacks would write, and whether each holds weights only."""
    files = {}
    for callback in trainer.callbacks:
        if isinstance(callback, part(trainer, "callbacks").OnExceptionCheckpoint):
            files[callback.ckpt_path] = False
        elif getattr(callback, "save_on_exception", False) and callback._last_global_step_saved != step:
            metrics = {**trainer._logger_connector._callback_metrics, "epoch": trainer.current_epoch, "step": step}
            files[callback.format_checkpoint_name(metrics)] = callback.save_weights_only
    return files


# The loops' state.


def _loops(loop: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    yield prefix, loop
    for name, value in vars(loop).items():
        if hasattr(value, "_restarting"):
            yield from _loops(value, f"{prefix}{name}.")


def _counters(progress: Any) -> dict[str, Any]:
    """A progress tracker as its `state_dict` would be, but made of its live dictionaries where it can be."""
    fields: dict[str, Any] = vars(progress)
    if not any(hasattr(value, "__dict__") for value in fields.values()):
        return fields
    return {name: _counters(value) if hasattr(value, "__dict__") else value for name, value in fields.items()}


class Loops:
    """The fit loop's counters, in the shape that Lightning's checkpoints have. `state_dict` takes 20 times as long."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._trackers = {
            prefix + name: value
            for prefix, loop in _loops(self._fit)
            for name, value in vars(loop).items()
            if hasattr(value, "from_state_dict")
        }
        self._live = {key: _counters(tracker) for key, tracker in self._trackers.items()}
        self._live.update({f"{prefix}state_dict": {} for prefix, _ in _loops(self._fit)})

    def counters(self, batch_in_progress: bool = False) -> dict[str, Any]:
        live, batches = self._live, self._live["epoch_loop.batch_progress"]
        batches["is_last_batch"] = self._epoch.batch_progress.is_last_batch
        live["epoch_loop.state_dict"]["_batches_that_stepped"] = self._epoch._batches_that_stepped
        if not batch_in_progress:
            return live
        finished = {name: {**batches[name], "completed": batches[name]["ready"]} for name in ("total", "current")}
        return {**live, "epoch_loop.batch_progress": {**batches, **finished}}

    def set_counters(self, counters: dict[str, Any], before_epoch_start: bool) -> None:
        for key, tracker in self._trackers.items():
            tracker.load_state_dict(counters[key])
        self._epoch._batches_that_stepped = counters["epoch_loop.state_dict"]["_batches_that_stepped"]
        if before_epoch_start:  # the loop is about to count this epoch's start again
            self._fit.epoch_progress.total.reset_on_restart()
            self._fit.epoch_progress.current.reset_on_restart()

    @property
    def batches(self) -> int:
        return int(self._epoch.batch_progress.total.ready)

    @property
    def validation_batches(self) -> int:
        return int(self._epoch.val_loop.batch_progress.total.ready)

    def extras(self) -> dict[str, Any]:
        validation = self._epoch.val_loop._combined_loader
        loaders = validation.flattened if validation is not None else ()
        return {
            "reloaded": (self._fit._last_train_dl_reload_epoch, self._epoch.val_loop._last_val_dl_reload_epoch),
            "val_workers": [getattr(loader, "_iterator", None) is not None for loader in loaders],
        }

    def load_validation_data(self) -> None:
        stage, self._trainer.validating = self._trainer.state.stage, True
        self._epoch.val_loop.setup_data()
        self._trainer.state.stage = stage

    def set_extras(self, extras: dict[str, Any]) -> None:
        """Bring the loaders to where they were, since making them and starting their workers draws random numbers."""
        val_loop = self._epoch.val_loop
        if extras["val_workers"]:
            self.load_validation_data()
            loaders = val_loop._combined_loader.flattened if val_loop._combined_loader is not None else ()
            for loader, started in zip(loaders, extras["val_workers"], strict=False):
                if started and getattr(loader, "_iterator", True) is None:
                    iter(loader)
        self._fit._last_train_dl_reload_epoch, val_loop._last_val_dl_reload_epoch = extras["reloaded"]

    def reopen_data(self, batches_done: int | None) -> None:
        """Make the epoch's iterator anew. `batches_done` replaces the saved count if the epoch has been dealt again."""
        fetcher, progress = self._fit._data_fetcher, self._epoch.batch_progress
        iter(fetcher)
        if batches_done is not None:
            progress.current.reset()
            progress.current.increment_by(min(batches_done, self._trainer.num_training_batches))
            progress.is_last_batch = progress.current.ready >= self._trainer.num_training_batches
        fetcher.fetched += progress.current.ready
        if progress.is_last_batch:
            fetcher.done, fetcher.batches = True, []
        self._trainer._logger_connector._first_loop_iter = False


# Logged metrics, which schedulers, early stopping and checkpoints decide by.


def logged_values(trainer: Any) -> dict[str, Any]:
    results = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        if result.meta.on_epoch and not result.has_reset and result.meta.sync._group is None:
            meta = result.meta
            values = (result.value, getattr(result, "cumulated_batch_size", None)) if result.is_tensor else None
            fields = [getattr(meta, name) for name in _META_FIELDS]
            results[key] = fields, meta.sync.should, meta.sync.rank_zero_only, values
    return {"results": results, "callback": trainer._logger_connector._callback_metrics}


def set_logged_values(trainer: Any, saved: dict[str, Any]) -> None:
    result = part(trainer, "trainer.connectors.logger_connector.result")
    collection, model = trainer.fit_loop.epoch_loop._results, trainer.lightning_module
    trainer._logger_connector._callback_metrics = saved["callback"]
    for key, (fields, should_sync, rank_zero_only, values) in saved["results"].items():
        if (metric := collection.get(key)) is None:
            meta = result._Metadata(**dict(zip(_META_FIELDS, fields, strict=True)))
            meta.sync = result._Sync(trainer.strategy.reduce, should_sync, rank_zero_only)
            metric = collection[key] = result._ResultMetric(meta, values is not None)
        if values is None:
            metric.value = dict(model.named_modules())[metric.meta.metric_attribute]
        else:
            metric.value = values[0]
            if values[1] is not None:
                metric.cumulated_batch_size = values[1]
        metric._update_count, metric.has_reset = 1, False


def torchmetrics_of(model: Any) -> dict[str, Any]:
    kind = getattr(sys.modules.get("torchmetrics"), "Metric", ())
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def metric_state(metric: Any) -> dict[str, Any] | None:
    """None if it has seen nothing since its last reset."""
    return (
        {name: getattr(metric, name) for name in (*metric._defaults, "_update_count")} if metric._update_count else None
    )


def checkpoint_fields(callback: Any) -> dict[str, Any]:
    """What `ModelCheckpoint` decides by, and leaves out of its `state_dict`."""
    return {name: vars(callback)[name] for name in _CHECKPOINT_FIELDS if name in vars(callback)}


# WeightAveraging.


def averaged_model(callback: Any) -> Any:
    return getattr(callback, "_average_model", None) if hasattr(callback, "_swap_models") else None


def wrap_swap(callback: Any, wrapper: Callable[..., Any]) -> Callable[[], None]:
    return wrap(callback, "_swap_models", wrapper)


# Loggers.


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


def absolute(path: Any) -> Any:
    """Hydra may give the next start another working directory."""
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
    """A new writer deletes the `metrics.csv` that it finds."""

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
    """Its `finalize` sends nothing after a failure."""
    if logger_kind(logger) == "WandbLogger" and logger._experiment is not None:
        logger._experiment.finish(exit_code=1)
