"""`Trainer` keeps its best model in `output_dir`, which a run may have left behind on another machine's disk."""

from __future__ import annotations

import os
from typing import Any

from ...control.remarks import not_exact, remark
from .saving_adapter import of_all_ranks


def _lost(trainer: Any) -> str | None:
    """The best checkpoint's folder, if this rank should have it and does not."""
    best = trainer.state.best_model_checkpoint
    is_needed = trainer.args.should_save or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    return str(best) if best is not None and is_needed and not os.path.isdir(best) else None


def warn_if_lost(trainer: Any) -> None:
    """As a resume begins, while there is time to do something about it."""
    if trainer.is_world_process_zero() and (best := _lost(trainer)) is not None:
        fate = "load_best_model_at_end has nothing to load" if trainer.args.load_best_model_at_end else "it is lost"
        remark(
            f"the best checkpoint so far, {best}, is not on this machine. Unless it is copied here or a better one "
            f"follows, {fate}"
        )


def forget_if_lost(trainer: Any, is_to_load: bool) -> None:
    """On every rank of a resumed training, before `Trainer` would fail on the folder, or quietly do without it."""
    lost = _lost(trainer)
    if is_to_load and (lost := next(filter(None, of_all_ranks(trainer, lost)), None)) is not None:
        not_exact(f"the best checkpoint, {lost}, is missing, so train() ends with the last step's weights")
    if lost is not None:
        trainer.state.best_model_checkpoint = None
