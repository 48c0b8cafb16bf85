"""The callback by which a drill follows a Lightning fit, at the same hooks under torchrun and under the agent."""

from __future__ import annotations

import contextlib
import math
import sys
from typing import TYPE_CHECKING, Any

from safelaunch.drill import Part

from ...drill import fingerprints, rehearsal
from ...state.protected import make_slots
from .lightning_adapter import PACKAGES

if TYPE_CHECKING:
    _Callback = object
else:  # a trainer of either package takes it
    _Callback = type("Callback", tuple(sys.modules[name].Callback for name in PACKAGES if name in sys.modules), {})


class DrillCallback(_Callback):
    def __init__(self) -> None:
        self._following = False
        self._step = 0  # as the batch began
        self._batches: list[dict[str, Part]] = []  # of this step

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if rehearsal.current is not None and stage == "fit":
            seeds_batches = any(getattr(callback, "seed_batches", False) for callback in trainer.callbacks)
            self._following, self._batches = rehearsal.current.fit_began(seeds_batches), []

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._let_go()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._let_go()  # the script may catch it, and go on to another fit

    def _let_go(self) -> None:
        if rehearsal.current is not None and self._following:
            self._following = False
            rehearsal.current.fit_ended()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if rehearsal.current is not None and self._following and not trainer.sanity_checking:
            rehearsal.current.validated()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._following:
            self._step = trainer.global_step
            self._batches.append(fingerprints.of_inputs(f"batch.{batch_idx}", batch))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if rehearsal.current is None or not self._following or trainer.global_step == self._step:
            return
        objects = {
            "model": trainer.strategy.model,
            "optimizers": list(trainer.optimizers),
            "schedulers": [config.scheduler for config in trainer.lr_scheduler_configs],
            "trainer": {"epoch": trainer.current_epoch, "batch": batch_idx},
        }
        parts = {path: part for found in self._batches for path, part in found.items()}
        with contextlib.suppress(TypeError):  # a fit whose state does not pickle is not protected, and is told so
            parts |= fingerprints.take_without_guard(make_slots(objects))
        self._batches = []
        length = trainer.num_training_batches / trainer.accumulate_grad_batches
        steps = math.ceil(length) if math.isfinite(length) else None
        rehearsal.current.fit_stepped(trainer.global_step, parts, trainer.current_epoch, steps)
