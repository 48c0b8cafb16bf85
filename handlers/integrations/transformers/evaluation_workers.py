"""The persistent workers of a `Trainer`'s evaluation loaders. A resume starts new ones, with other random numbers."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from typing import Any

from ...control.remarks import remark
from ...data import loader_adapter
from ...data.batches import RandomnessWatch
from . import trainer_adapter as adapter


def watched(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wraps `get_eval_dataloader`, so that the workers tell whether they draw any."""
    loader = original(*args, **kwargs)
    base = adapter.plain_loader(loader)
    is_new = loader_adapter.keeps_workers(base) and not loader_adapter.has_workers(base)
    if is_new and not isinstance(base.collate_fn, RandomnessWatch):
        watch = RandomnessWatch(base, multiprocessing.RawValue("b"), dataset_too=True)
        base.collate_fn, base.worker_init_fn = watch, watch.initialize
    return loader


def caveat(trainer: Any) -> str | None:
    watches = [loader.collate_fn for loader in adapter.evaluation_workers(trainer).values()]
    if not all(isinstance(watch, RandomnessWatch) for watch in watches):
        fact = "began before train(), and may draw random numbers"
    elif any(watch.has_drawn for watch in watches):
        fact = "draw random numbers"
    else:
        return None
    reason = f"the persistent workers of the evaluation {fact}"
    remark(f"{reason}; after a resume its metrics may differ, unless you turn off dataloader_persistent_workers")
    return reason
