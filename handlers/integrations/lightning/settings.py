"""The settings of a fit, beside those of its optimizers and schedulers and its hyperparameters."""

from __future__ import annotations

import contextlib
import pickle
from dataclasses import replace
from typing import Any

from safelaunch.saved import Saved

from ...control import restoring
from ...resume import calls
from ...resume.identity import identify
from ...resume.lineage import ProtectCall
from ...settings.data import loader_facts
from ...settings.holders import SettingsHolder
from . import checkpoint_file
from . import lightning_adapter as adapter
from .hooks import overrides

_LIMITS = (
    *("max_steps", "max_epochs", "min_steps", "min_epochs", "limit_train_batches", "limit_val_batches"),
    *("val_check_interval", "check_val_every_n_epoch", "reload_dataloaders_every_n_epochs"),
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "precision"),
)


def completed(call: ProtectCall, trainer: Any, holders: list[SettingsHolder]) -> ProtectCall:
    """The call, with what Lightning adds to its surroundings."""
    around = replace(call.surroundings, holders=holders, facts=_limits(trainer))
    if call.checkpoint is not None and not around.described:
        # The first release described no fit, but kept its hyperparameters for exports. They may no longer unpickle.
        unfit = contextlib.suppress(KeyError, AttributeError, ImportError, TypeError, pickle.UnpicklingError)
        with restoring.to_restore(call.checkpoint, 0) as reader, unfit:
            saved = checkpoint_file.read_constants(Saved.read(reader, 0))["hyper_parameters"]
            then, now = (identify(None, {"hparams": dict(h)}) for h in (saved, trainer.lightning_module.hparams))
            around = replace(around, described=then.features, differences=calls.differences(then, now))
    return replace(call, surroundings=around)


def _limits(trainer: Any) -> dict[str, str]:
    """The arguments of the `Trainer` that bear on results. No checkpoint restores them."""
    values = {name: getattr(trainer, name, None) for name in _LIMITS}
    if trainer.max_steps != -1 and values["max_epochs"] == -1:
        values["max_epochs"] = None  # as it was given
    return {f"trainer.{name}": str(getattr(value, "value", value)) for name, value in values.items()}


def holders(trainer: Any, slot: str) -> list[SettingsHolder]:
    """The scaler, the datamodule and the callbacks, which `slot` saves. Ask before that slot is restored."""
    savers = trainer.checkpoint_callbacks  # whose state names files
    callbacks = [c for c in trainer.callbacks if c not in savers and adapter.averaged_model(c) is None]
    found: dict[str, SettingsHolder] = {}
    for owner in (trainer.precision_plugin, trainer.datamodule, *(c for c in callbacks if overrides(c, "state_dict"))):
        if owner is not None:
            name = getattr(owner, "state_key", type(owner).__qualname__)
            found[name] = SettingsHolder(name, owner, slot)
    return list(found.values())


def data_facts(trainer: Any, loaders: list[Any]) -> dict[str, str]:
    if trainer.reload_dataloaders_every_n_epochs:  # they may rightly differ from epoch to epoch
        return {}
    names = ["data"] if len(loaders) == 1 else [f"data.{number}" for number in range(len(loaders))]
    return {key: text for pair in zip(names, loaders, strict=True) for key, text in loader_facts(*pair).items()}
