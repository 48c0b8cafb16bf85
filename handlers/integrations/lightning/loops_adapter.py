"""The private names of Lightning's loops: their counters, their data fetcher and the metrics that they have logged."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from .lightning_adapter import part

_META_FIELDS = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph"),
    *("add_dataloader_idx", "dataloader_idx", "metric_attribute"),
)


def _loops(loop: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    yield prefix, loop
    for name, value in vars(loop).items():
        if hasattr(value, "_restarting"):
            yield from _loops(value, f"{prefix}{name}.")


def _counters(progress: Any) -> dict[str, Any]:
    """A progress tracker as its `state_dict` would be, but made of its live dictionaries where it can be."""
    fields: dict[str, Any] = vars(progress)
    if not any(hasattr(value, "__dict__") for value in fields.values()):
        return fields
    return {name: _counters(value) if hasattr(value, "__dict__") else value for name, value in fields.items()}


class Loops:
    """The fit loop's counters, in the shape that Lightning's checkpoints have. `state_dict` takes 20 times as long."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._trackers = {
            prefix + name: value
            for prefix, loop in _loops(self._fit)
            for name, value in vars(loop).items()
            if hasattr(value, "from_state_dict")
        }
        self._live = {key: _counters(tracker) for key, tracker in self._trackers.items()}
        self._live.update({f"{prefix}state_dict": {} for prefix, _ in _loops(self._fit)})
        self.left_out = 0  # of this epoch's batches. Lightning's counters do not have them
        self._whole_epoch: float | None = None  # its length, while Lightning has the shorter one

    def counters(self, batch_in_progress: bool = False) -> dict[str, Any]:
        live, batches = self._live, self._live["epoch_loop.batch_progress"]
        batches["is_last_batch"] = self._epoch.batch_progress.is_last_batch
        live["epoch_loop.state_dict"]["_batches_that_stepped"] = self._epoch._batches_that_stepped
        if not batch_in_progress:
            return live
        finished = {name: {**batches[name], "completed": batches[name]["ready"]} for name in ("total", "current")}
        return {**live, "epoch_loop.batch_progress": {**batches, **finished}}

    def set_counters(self, counters: dict[str, Any], before_epoch_start: bool) -> None:
        for key, tracker in self._trackers.items():
            tracker.load_state_dict(counters[key])
        self._epoch._batches_that_stepped = counters["epoch_loop.state_dict"]["_batches_that_stepped"]
        if before_epoch_start:  # the loop is about to count this epoch's start again
            self._fit.epoch_progress.total.reset_on_restart()
            self._fit.epoch_progress.current.reset_on_restart()

    @property
    def batches(self) -> int:
        return int(self._epoch.batch_progress.total.ready)

    @property
    def handed_out(self) -> int:
        """The epoch's batches that the fetcher has passed on. A step that takes `dataloader_iter` may use several."""
        fetcher = self._fit._data_fetcher
        return int(fetcher.fetched) - len(getattr(fetcher, "batches", ()))

    @property
    def validation_batches(self) -> int:
        return int(self._epoch.val_loop.batch_progress.total.ready)

    def extras(self) -> dict[str, Any]:
        validation = self._epoch.val_loop._combined_loader
        loaders = validation.flattened if validation is not None else ()
        return {
            "reloaded": (self._fit._last_train_dl_reload_epoch, self._epoch.val_loop._last_val_dl_reload_epoch),
            "val_workers": [getattr(loader, "_iterator", None) is not None for loader in loaders],
        }

    def load_validation_data(self) -> None:
        stage, self._trainer.validating = self._trainer.state.stage, True
        self._epoch.val_loop.setup_data()
        self._trainer.state.stage = stage

    def set_extras(self, extras: dict[str, Any]) -> None:
        """Bring the loaders to where they were, since making them and starting their workers draws random numbers."""
        val_loop = self._epoch.val_loop
        if extras["val_workers"]:
            self.load_validation_data()
            loaders = val_loop._combined_loader.flattened if val_loop._combined_loader is not None else ()
            for loader, started in zip(loaders, extras["val_workers"], strict=False):
                if started and getattr(loader, "_iterator", True) is None:
                    iter(loader)
        self._fit._last_train_dl_reload_epoch, val_loop._last_val_dl_reload_epoch = extras["reloaded"]

    def reopen_data(self, batches_done: int | None, left_out: int) -> None:
        """Make the epoch's iterator anew. `batches_done` replaces the saved count if the epoch has been dealt again."""
        fetcher, progress = self._fit._data_fetcher, self._epoch.batch_progress
        iter(fetcher)
        if batches_done is not None:
            progress.current.reset()
            progress.current.increment_by(min(batches_done, self._trainer.num_training_batches))
            progress.is_last_batch = progress.current.ready >= self._trainer.num_training_batches
        else:
            self.shorten_epoch(left_out)
        fetcher.fetched += progress.current.ready + self.left_out
        if progress.is_last_batch:
            fetcher.done, fetcher.batches = True, []
        self._trainer._logger_connector._first_loop_iter = False

    # Passing over batches.

    @property
    def batches_left(self) -> float:
        length = self._fit._data_fetcher.length
        return math.inf if length is None else float(length - self.handed_out)

    @property
    def data_has_ended(self) -> bool:
        fetcher = self._fit._data_fetcher
        return bool(fetcher.done and not getattr(fetcher, "batches", ()))

    def drop_batch(self) -> bool:
        """False if there was none."""
        fetcher = self._fit._data_fetcher
        return next(getattr(fetcher, "iterator_wrapper", fetcher), None) is not None

    def shorten_epoch(self, left_out: int) -> None:
        """With 0, the epoch has its whole length again."""
        whole = self._fit.max_batches if self._whole_epoch is None else self._whole_epoch
        self.left_out, self._whole_epoch = left_out, whole if left_out else None
        self._fit.max_batches = max(1, whole - left_out) if left_out else whole  # hooks divide by it

    @property
    def _validates_by_place(self) -> bool:
        """Whether the interval is a fraction of the epoch, and no count of batches or time."""
        trainer = self._trainer
        by_fraction = isinstance(trainer.val_check_interval, float) and trainer._val_check_time_interval is None
        return by_fraction and trainer.check_val_every_n_epoch is not None

    def validation_is_due(self, original: Callable[..., bool], *args: Any) -> bool:
        """Stands in for Lightning's own test, so that a shortened epoch still ends with its validation."""
        current, shift = self._epoch.batch_progress.current, self.left_out if self._validates_by_place else 0
        current.ready += shift
        try:
            return original(*args)
        finally:
            current.ready -= shift

    def end_without_batch(self) -> None:
        """The epoch's last batch has been passed over. Do what Lightning does only along with that batch."""
        trainer, epoch = self._trainer, self._epoch
        epoch.batch_progress.is_last_batch = True
        epoch.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if self._validates_by_place and epoch._should_check_val_fx(self._fit._data_fetcher):
            trainer.validating, first = True, trainer._logger_connector._first_loop_iter
            epoch.val_loop.run()
            trainer.training, trainer._logger_connector._first_loop_iter = True, first


# Logged metrics, which schedulers, early stopping and checkpoints decide by.


def logged_values(trainer: Any) -> dict[str, Any]:
    results = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        if result.meta.on_epoch and not result.has_reset and result.meta.sync._group is None:
            meta = result.meta
            values = (result.value, getattr(result, "cumulated_batch_size", None)) if result.is_tensor else None
            fields = [getattr(meta, name) for name in _META_FIELDS]
            results[key] = fields, meta.sync.should, meta.sync.rank_zero_only, values
    return {"results": results, "callback": trainer._logger_connector._callback_metrics}


def set_logged_values(trainer: Any, saved: dict[str, Any]) -> None:
    result = part(trainer, "trainer.connectors.logger_connector.result")
    collection, model = trainer.fit_loop.epoch_loop._results, trainer.lightning_module
    trainer._logger_connector._callback_metrics = saved["callback"]
    for key, (fields, should_sync, rank_zero_only, values) in saved["results"].items():
        if (metric := collection.get(key)) is None:
            meta = result._Metadata(**dict(zip(_META_FIELDS, fields, strict=True)))
            meta.sync = result._Sync(trainer.strategy.reduce, should_sync, rank_zero_only)
            metric = collection[key] = result._ResultMetric(meta, values is not None)
        if values is None:
            metric.value = dict(model.named_modules())[metric.meta.metric_attribute]
        else:
            metric.value = values[0]
            if values[1] is not None:
                metric.cumulated_batch_size = values[1]
        metric._update_count, metric.has_reset = 1, False
