"""How long a resumed training is, and where it goes on, under this launch's arguments and number of ranks."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from safelaunch.saved import Saved

from ...control.remarks import not_exact, remark
from .progress import PROGRESS, LoopPlace, saved_fields, saved_place
from .train_data import TrainerData


@dataclass(frozen=True)
class TrainingPlan:
    """What the loop has worked out from the arguments and the loader."""

    epochs: int
    epoch_steps: int
    steps: int


@dataclass(frozen=True)
class AmendedPlan:
    place: LoopPlace
    steps: int  # of the whole training
    is_extended: bool  # whether the saved training was to be shorter


def amend(plan: TrainingPlan, saved: Saved, args: Any, data: TrainerData) -> AmendedPlan:
    """`data` must be at the saved place already."""
    place, then, captured = saved_place(saved), saved_fields(saved), saved.shared[PROGRESS]
    step, planned = then["global_step"], captured["planned"]
    if saved.resized:
        place.is_irregular = True
        if args.max_steps <= 0 and data.length is not None:
            batches = data.length - data.taken if place.phase != "epoch" else 0
            left = math.ceil(batches / args.gradient_accumulation_steps)
            place.added_steps = step + left - (place.epoch + 1) * plan.epoch_steps
            if step >= planned and plan.epochs <= then["num_train_epochs"]:
                place.added_steps = step - plan.steps
            elif not place.ending:
                total = plan.steps + place.added_steps
                remark(f"the epochs now end at step {total}, not {planned}, and the schedule follows")
    steps = plan.steps + (place.added_steps if args.max_steps <= 0 else 0)
    was_cut_short = step < planned and captured["control"]["should_training_stop"]
    is_extended = steps > max(step, planned) and not was_cut_short
    if is_extended:
        if "best" in place.ending:
            not_exact("the training goes on from the best model, which it had loaded at its end", proven=False)
        if place.phase == "epoch" and step >= planned and data.has_more:
            place.phase = "step"
        place.ending, place.summary = (), None
    return AmendedPlan(place, steps, is_extended)


def pretended_step(plan: TrainingPlan, place: LoopPlace, windows: int) -> int:
    """The step that the loop's own reckoning would put into the commit's epoch, after so many `windows` of it."""
    last = plan.epoch_steps - 1
    return place.epoch * plan.epoch_steps + (last if place.phase == "epoch" else min(windows, last))
