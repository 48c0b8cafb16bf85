"""The patches by which a drill follows a `Trainer`, at the same places under torchrun and under the agent.

A callback would not see the batches, and would be one more for the script and for our protection to find.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

from safelaunch.drill import Part

from ...drill import fingerprints, rehearsal
from ...slots.slot_making import make_slots

Original = Callable[..., Any]


def follow(module: Any) -> None:
    """`module` is `transformers.trainer`."""
    follower = _TrainerFollower()
    _wrap(module.Trainer, "train", follower.train)
    _wrap(module.Trainer, "get_batch_samples", follower.fetch)
    _wrap(module.CallbackHandler, "call_event", follower.event)


def _wrap(kind: type, name: str, wrapper: Original) -> None:
    if (original := getattr(kind, name, None)) is not None:
        setattr(kind, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


class _TrainerFollower:
    def __init__(self) -> None:
        self._trainer: Any = None
        self._inputs: dict[str, Part] = {}  # of this step

    def train(self, original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if (drill := rehearsal.current) is None or not drill.fit_began():
            return original(trainer, *args, **kwargs)
        self._trainer = trainer
        try:
            return original(trainer, *args, **kwargs)
        finally:
            self._trainer = None
            drill.fit_ended()

    def fetch(self, original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        fetched = original(trainer, *args, **kwargs)
        if trainer is self._trainer:
            self._inputs = fingerprints.of_inputs("batch", fetched[0])
        return fetched

    def event(self, original: Original, handler: Any, event: str, *args: Any, **kwargs: Any) -> Any:
        control, drill = original(handler, event, *args, **kwargs), rehearsal.current
        if drill is not None and self._trainer is not None and handler is self._trainer.callback_handler:
            if event == "on_evaluate" and self._trainer.state.global_step:
                drill.validated()
            elif event == "on_step_end":
                self._stepped(drill, self._trainer)
        return control

    def _stepped(self, drill: rehearsal.Rehearsal, trainer: Any) -> None:
        state, parts = trainer.state, self._inputs
        objects = {
            "model": trainer.model_wrapped,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "trainer": {"epoch": state.epoch, "losses": [row["loss"] for row in state.log_history if "loss" in row]},
        }
        with contextlib.suppress(TypeError):  # a Trainer whose state does not pickle is not protected, and is told so
            parts = parts | fingerprints.take_without_guard(make_slots(objects))
        try:
            steps = math.ceil(len(trainer.callback_handler.train_dataloader) / trainer.args.gradient_accumulation_steps)
        except (TypeError, NotImplementedError):
            steps = None
        drill.fit_stepped(state.global_step, parts, max(0, math.ceil(state.epoch) - 1), steps)
