"""What a `Trainer` does after its last epoch: the last log, loading the best model, and `on_train_end`.

Each is committed, so a resume leaves it out.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import best_model
from . import trainer_adapter as adapter
from .commits import TrainerCommits
from .progress import TrainerProgress

Original = Callable[..., Any]


class TrainingEnd:
    def __init__(
        self, trainer: Any, progress: TrainerProgress, commits: TrainerCommits, is_outside_epoch: Callable[[], bool]
    ) -> None:
        self._trainer, self._progress, self._commits = trainer, progress, commits
        self._is_outside_epoch = is_outside_epoch
        self._may_lack_best = commits.has_any  # as the loop begins, only a resumed one has

    def log(self, original: Original, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        place = self._progress.place
        if not self._is_outside_epoch() or "train_loss" not in logs:
            original(logs, *args, **kwargs)
            return
        if place.summary is not None:
            logs.clear()  # a callback may have taken items out
            logs.update(place.summary)
        else:
            _count_earlier_time(logs, self._progress.earlier_seconds)
            original(logs, *args, **kwargs)
            place.summary = dict(logs)
            self._commit("log")
        if self._may_lack_best:
            self._may_lack_best = False  # a callback may log such a row too, and on one rank only
            is_to_load = self._trainer.args.load_best_model_at_end and "best" not in place.ending
            best_model.forget_if_lost(self._trainer, is_to_load)

    def load_best(self, original: Original, *args: Any, **kwargs: Any) -> None:
        if not self._is_outside_epoch():
            original(*args, **kwargs)
        elif "best" not in self._progress.place.ending:
            with self._commits.replacing_weights():
                original(*args, **kwargs)
            self._commit("best")

    def on_train_end(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        trainer, handler = self._trainer, self._trainer.callback_handler
        if "end" not in self._progress.place.ending:
            trainer.control = original(*args, **kwargs)
            self._commit("end")
            return trainer.control
        # The script's callbacks have done this. Those of transformers have a progress bar or a run to close.
        callbacks = handler.callbacks
        handler.callbacks = [callback for callback in callbacks if adapter.is_library_code(type(callback))]
        try:
            return original(*args, **kwargs)
        finally:
            handler.callbacks = callbacks

    def _commit(self, part: str) -> None:
        """The sums of the loss stay as they were, since the loop adds the last part to them whenever it ends."""
        self._progress.place.ending += (part,)
        self._commits.commit()


def _count_earlier_time(metrics: dict[str, Any], seconds: float) -> None:
    """The loop has divided all the steps by this process's time alone."""
    if seconds and (own := metrics.get("train_runtime")) is not None:
        metrics["train_runtime"] = round(own + seconds, 4)
        for name in metrics:
            if name.startswith("train_") and name.endswith("_per_second"):
                metrics[name] = round(metrics[name] * own / (own + seconds), 3)
