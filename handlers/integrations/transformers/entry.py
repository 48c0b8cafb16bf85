"""Puts each call of `Trainer.train` under our protection, or says why it cannot."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from safelaunch.saved import Saved
from safelaunch.text import some

from ...control import restoring
from ...control.protection import Protection
from ...control.remarks import remark
from ...failure import capture
from ...guard import AgentGuard
from ...resume import lineage
from . import arguments, saving_adapter
from . import trainer_adapter as adapter
from .progress import PROGRESS, saved_fields, saved_place
from .training import ProtectedTraining

_BATCH_SIZE_FACTOR = 0.9  # by which `auto_find_batch_size` goes down
_at_work: list[Any] = []


def patch(module: Any) -> None:
    adapter.wrap(module.Trainer, "train", _train)
    saving_adapter.install(module)


def _train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if _at_work or (agent := capture.attach()) is None:  # a callback may train a probe
        return original(trainer, *args, **kwargs)
    given = dict(zip(("resume_from_checkpoint", "trial", "ignore_keys_for_eval"), args, strict=False)) | kwargs
    if (reason := _why_unprotected(trainer, given.get("trial"), agent.protection.holder)) is not None:
        remark(f"{reason}, so this Trainer will not resume by itself; failures are still reported")
        return original(trainer, *args, **kwargs)
    call = _TrainCall(trainer, agent.protection)
    if call.begun.checkpoint is not None:  # the run's own is newer than whatever the script started from
        given["resume_from_checkpoint"] = None
    undo = adapter.wrap(trainer, adapter.METHODS["loop"], call.loop)
    _at_work.append(trainer)
    try:
        return original(trainer, **given)
    finally:
        _at_work.pop()
        undo()


def _why_unprotected(trainer: Any, trial: object, holder: object) -> str | None:
    if lacking := adapter.missing():
        return f"transformers {adapter.version()} lacks something private that safelaunch relies on ({some(lacking)})"
    owners = trainer, *trainer.callback_handler.callbacks
    if type(holder) is AgentGuard or any("protect" in adapter.names_used_by(owner) for owner in owners):
        return "the script calls protect() itself"
    if adapter.has_own_loop(trainer):
        return f"{type(trainer).__name__} has a training loop of its own"
    if trial is not None:
        return "safelaunch cannot protect the trials of a hyperparameter search"
    if "layerwise" in str(getattr(trainer.args.optim, "value", trainer.args.optim)):
        return "a layerwise optimizer keeps its state where safelaunch cannot reach it"
    if trainer.args.device.type == "xla":
        return "safelaunch cannot protect a Trainer on XLA"
    return None


class _TrainCall:
    """`auto_find_batch_size` enters the loop again after running out of memory. Each entry is a training of its own."""

    def __init__(self, trainer: Any, agent: Protection) -> None:
        self._trainer, self._agent = trainer, agent
        self._training: ProtectedTraining | None = None
        self._batch_size: int | None = None  # that `auto_find_batch_size` had come down to
        self.begun = self._begin()

    def _begin(self) -> lineage.ProtectCall:
        while True:
            begun = lineage.begin(self._agent, None, arguments.describing(self._trainer))
            if begun.checkpoint is None or not self._trainer.args.auto_find_batch_size:
                return begun
            with self._read(begun) as saved:
                if saved is None or PROGRESS not in saved.kinds:
                    return begun
                if self._agent.is_newest(begun.checkpoint) or saved_place(saved).ending:
                    self._batch_size = saved_fields(saved)["train_batch_size"]
                    return begun

    @contextlib.contextmanager
    def _read(self, begun: lineage.ProtectCall) -> Iterator[Saved | None]:
        if begun.checkpoint is None:
            yield None
            return
        with restoring.to_restore(begun.checkpoint, self._agent.rank) as reader:
            yield Saved.read(reader, self._agent.rank, self._agent.world_size)

    def loop(self, original: Callable[..., Any], batch_size: int, **given: Any) -> Any:
        if self._training is not None:
            if self._training.has_commits:
                self.begun = self._begin()
            else:
                self._agent.finish()
            if self._batch_size is not None:
                self._batch_size = max(1, int(self._batch_size * _BATCH_SIZE_FACTOR))
        begun = self.begun
        self._training = ProtectedTraining(self._trainer, self._agent, begun, lambda: self._read(begun))
        return self._training.run(original, min(batch_size, self._batch_size or batch_size), given)
