"""The private names of Lightning's trainer and of Fabric, and the patches of them.

Those of its loops and loggers are in the two other adapters. None of the three imports Lightning by itself.
`lightning.pytorch` and `pytorch_lightning` are two copies of one code, so all of this takes the package by name.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from safelaunch.frameworks import Unwrapped

PACKAGES = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}

_CHECKPOINT_FIELDS = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")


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


def unwrap_fabric_loader(loader: Any) -> Unwrapped | None:
    if not _is_fabric(loader, "_FabricDataLoader"):
        return None
    if loader.device is None:
        return Unwrapped(loader._dataloader, lambda batch: batch)
    move = sys.modules[type(loader).__module__].move_data_to_device
    return Unwrapped(loader._dataloader, functools.partial(move, device=loader.device))


# Patches of classes. They do nothing for a trainer that has no session.


class PatchTarget(Protocol):
    """A trainer's session, as the patches use it."""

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


def session_of(trainer: Any) -> PatchTarget | None:
    session: PatchTarget | None = vars(trainer).get("_safelaunch")
    return session


def set_session(trainer: Any, session: PatchTarget | None) -> None:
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
        "load_training_data": (fit_loop._data_source, "dataloader"),
        "load_validation_data": (epoch_loop.val_loop._data_source, "dataloader"),
        "run_stage": (trainer, "_run_stage"),
        "sanity_check": (trainer, "_run_sanity_check"),
        "epoch_start": (fit_loop, "on_advance_start"),
        "batch": (epoch_loop, "advance"),
        "after_batch": (epoch_loop, "on_advance_end"),
        "validation_is_due": (epoch_loop, "_should_check_val_fx"),
        "epoch_end": (fit_loop, "on_advance_end"),
        "train_end": (fit_loop, "on_run_end"),
    }


def training_data(trainer: Any) -> Any:
    """What was passed to `fit`: loaders, or the module or datamodule that makes them."""
    return trainer.fit_loop._data_source.instance


def batches_ahead(trainer: Any) -> int:
    return len(getattr(trainer.fit_loop._data_fetcher, "batches", ()))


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


def call_checkpoint_hook(trainer: Any, owner: Any, name: str, checkpoint: dict[str, Any]) -> None:
    """`owner` is a callback or the module."""
    is_callback = isinstance(owner, part(trainer, "callbacks").Callback)
    getattr(owner, name)(*((trainer, trainer.lightning_module) if is_callback else ()), checkpoint)


def attributes_of_any_module(trainer: Any) -> set[str]:
    return set(vars(part(trainer, "core").LightningModule()))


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


# Metrics and checkpoint callbacks.


def torchmetrics_of(model: Any) -> dict[str, Any]:
    kind = getattr(sys.modules.get("torchmetrics"), "Metric", ())
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def metric_state(metric: Any) -> dict[str, Any] | None:
    """A torchmetrics metric's state. None if it has seen nothing since its last reset."""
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


def scaler_behind(plugin: Any) -> Any:
    """The gradient scaler whose `state_dict` is all that a precision plugin's is. None for anything else."""
    module = str(getattr(getattr(plugin, "state_dict", None), "__module__", ""))
    return getattr(plugin, "scaler", None) if module.endswith((".precision.amp", ".precision.fsdp")) else None
