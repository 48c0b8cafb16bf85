"""The callback that puts a Lightning `Trainer` under our protection."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ...control import link
from ...control.remarks import remark
from ...failure import capture
from ...guard import AgentGuard, Guard
from ...resume import lineage
from ...state import binding
from . import lightning_adapter as adapter
from .fit import ProtectedFit
from .session import Session


def _packages() -> list[str]:
    if imported := [package for package in adapter.PACKAGES if package in sys.modules]:
        return imported
    return ["lightning.pytorch" if importlib.util.find_spec("lightning") else "pytorch_lightning"]


if TYPE_CHECKING:
    _Callback = object
else:  # a trainer of either package takes it
    _Callback = type("Callback", tuple(importlib.import_module(package).Callback for package in _packages()), {})


class SafeLaunchCallback(_Callback):
    """safelaunch adds this to every `Trainer` by itself. Add it by hand for its arguments, or for another launcher.

    Without the agent it prints an exception at once, keeps the save-on-exception hooks out of their collectives, and
    binds the device. With `seed_batches`, loader workers are seeded for each batch, so random augmentation resumes.
    `name` says which fit this is, in a script that makes several and may skip those that it has finished.
    """

    name: str | None = None

    def __init__(self, name: str | None = None, *, seed_batches: bool = False) -> None:
        lineage.check_name(name, "SafeLaunchCallback(seed_batches=True)")
        self.name, self.seed_batches = name, seed_batches
        binding.install()
        for package in _packages():
            adapter.patch_package(package, _run)

    def save(self, keep: bool = False) -> None:
        """`Guard.save` for the fit that is training, from any hook. In `on_train_batch_end` it saves that step."""
        if (agent := link.current()) is None:
            Guard([]).save(keep)
        elif isinstance(guard := agent.protection.holder, Guard):
            guard.save(keep)
        else:
            remark("save() saves nothing while no protected fit is training; a fit's last step is saved by itself")

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        binding.install()
        if (device := trainer.strategy.root_device).type == "cuda":
            torch.cuda.set_device(device)
        if (session := adapter.session_of(trainer)) is None and not adapter.is_at_work():
            # The callback was pickled and sent here, as Ray may do, so `fit` began before we could patch it.
            adapter.patch_package(adapter.package_of(trainer), _run)
            Session(trainer)
        elif isinstance(session, ProtectedFit):
            session.after_setup()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *args: Any) -> None:
        if isinstance(session := adapter.session_of(trainer), ProtectedFit):
            session.begin_batch(batch)

    def on_train_batch_end(self, trainer: Any, *args: Any) -> None:
        if isinstance(session := adapter.session_of(trainer), ProtectedFit):
            session.after_callbacks()


def _run(original: Callable[..., Any], trainer: Any, model: Any, ckpt_path: Any = None, **kwargs: Any) -> Any:
    ours = [callback for callback in trainer.callbacks if isinstance(callback, SafeLaunchCallback)]
    if isinstance(earlier := adapter.session_of(trainer), Session):
        earlier.close()
    if not ours:
        return original(trainer, model, ckpt_path, **kwargs)
    agent = capture.attach()
    if agent is None or trainer.state.fn != "fit" or adapter.is_tuning(trainer):
        Session(trainer)
    elif (reason := _why_unprotected(trainer, agent.protection.holder)) is not None:
        remark(f"{reason}, so this fit will not resume by itself; failures are still reported")
        Session(trainer)
    else:
        name = next((callback.name for callback in ours if callback.name is not None), None)
        call = lineage.begin(agent.protection, name, _describing(trainer, model))
        session = ProtectedFit(trainer, agent.protection, call, any(callback.seed_batches for callback in ours))
        if session.checkpoint is not None:  # the run's own is newer than whatever the script started from
            ckpt_path = None
    # After an exception the session stays, for the hooks and for the script's own handler.
    result = original(trainer, model, ckpt_path, **kwargs)
    if isinstance(last := adapter.session_of(trainer), Session):
        last.close()
    return result


def _describing(trainer: Any, model: Any) -> dict[str, object]:
    """What tells this fit from another. Its optimizers, and often its loaders, are yet to be made."""
    data, datamodule = adapter.training_data(trainer), trainer.datamodule
    return {
        "model": model,
        "hparams": dict(model.hparams),
        "data": None if data is model else data,
        "data hparams": None if datamodule is None else dict(datamodule.hparams),
    }


def _why_unprotected(trainer: Any, holder: object) -> str | None:
    strategies, strategy = adapter.part(trainer, "strategies"), trainer.strategy
    known = (
        strategies.SingleDeviceStrategy,
        strategies.DDPStrategy,
        strategies.ModelParallelStrategy,
        strategies.FSDPStrategy,
    )
    foreign = strategies.XLAStrategy, strategies.SingleDeviceXLAStrategy
    if not isinstance(strategy, known) or isinstance(strategy, foreign) or adapter.starts_own_processes(trainer):
        return f"safelaunch cannot protect {type(strategy).__name__} yet"
    if any(isinstance(callback, adapter.part(trainer, "callbacks").ModelPruning) for callback in trainer.callbacks):
        return "ModelPruning changes the model's parameters in a way that safelaunch cannot restore yet"
    if type(holder) is AgentGuard:
        return "the script has called protect() itself"
    return None
