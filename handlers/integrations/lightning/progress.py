"""The state of a Lightning fit that decides what its loop does next."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from ...settings.review import SchedulerList
from ...slots.base import StatefulSlot
from ...state.large import is_large
from . import lightning_adapter as adapter
from .accumulators import Accumulator
from .hooks import overrides
from .loops_adapter import Loops, logged_values, set_logged_values
from .reloads import Reloads
from .skipping import FitSkip

_requires_grad, _training = operator.attrgetter("requires_grad"), operator.attrgetter("training")


class Schedulers(SchedulerList):
    """The list is read anew each time, since StochasticWeightAveraging replaces its scheduler halfway."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def members(self) -> list[Any]:
        return [config.scheduler for config in self._trainer.lr_scheduler_configs]

    def state_dict(self) -> list[Any]:
        return [scheduler.state_dict() for scheduler in self.members()]

    def load_state_dict(self, states: list[Any]) -> None:
        for config, state in zip(self._trainer.lr_scheduler_configs, states, strict=False):
            config.scheduler.load_state_dict(state)


class FitProgress:
    """The loops' counters, the logged metrics, and all else of the trainer's that decides what happens next."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.loops = Loops(trainer)
        self.reloads = Reloads(trainer, self.loops)
        self.skip = FitSkip(self.loops)
        self.saved_skip = 0, 0  # of the restored commit: the batches still owed, and those left out of its epoch
        self.phase = "epoch"  # what was last finished: "batch", "validation", "epoch" or "fit"
        self.batch_in_progress = False
        self.caveats: set[str] = set()
        self._before_epoch_start = True
        self._version = adapter.version(trainer)
        self._metrics = adapter.torchmetrics_of(trainer.lightning_module)
        self._savers = {c.state_key: c for c in trainer.callbacks if hasattr(c, "best_model_path")}
        self._model = model = trainer.lightning_module
        self._parameters, self._modules = list(model.parameters()), list(model.modules())
        self._lists = [name for name, value in vars(model).items() if type(value) is list and not value]
        self._accumulators: dict[str, Accumulator] = defaultdict(Accumulator)

    def reach(self, phase: str, batch_in_progress: bool) -> None:
        """The fit is about to commit here. With `batch_in_progress`, the batch's last hooks have yet to run."""
        self.phase, self.batch_in_progress = phase, batch_in_progress

    def note_epoch_start(self) -> None:
        """After a restore, the loop has counted the epoch's start again."""
        self._before_epoch_start = False

    def unfinished_hook(self) -> str | None:
        if self.batch_in_progress and overrides(self._model, "on_train_batch_end"):
            return "the module's on_train_batch_end had not run for this step"
        return None

    def state_dict(self) -> dict[str, Any]:
        self.caveats = set()
        return {
            "lists": {name: self._capture_list(name, getattr(self._model, name, None)) for name in self._lists},
            # Fine-tuning thaws layers once, in a hook that a resume does not run again.
            "modes": (bytes(map(_requires_grad, self._parameters)), bytes(map(_training, self._modules))),
            "version": self._version,
            "phase": self.phase,
            "epoch": self._trainer.current_epoch,
            "counters": self.loops.counters(self.batch_in_progress),
            "extras": self.loops.extras(),
            "reloads": self.reloads.circumstances,
            "skip": (self.skip.owed, self.loops.left_out),
            "should_stop": self._trainer.should_stop,
            "logged": logged_values(self._trainer),
            "metrics": dict(self._metric_states()),
            "savers": {key: adapter.checkpoint_fields(saver) for key, saver in self._savers.items()},
        }

    def _capture_list(self, name: str, values: object) -> list[bytes] | None:
        if not isinstance(values, list):
            return None
        items = self._accumulators[name].capture(values)
        if not self._accumulators[name].whole:
            self.caveats.add(f"the list `{name}` is too large to copy at every step, so only its head is kept")
        return items

    def _metric_states(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, metric in self._metrics.items():
            if (state := adapter.metric_state(metric)) is None:
                continue
            if any(isinstance(value, torch.Tensor) and is_large(value) for value in state.values()):
                self.caveats.add(f"the metric `{name}` is too large to copy at every step, and restarts in mid-epoch")
            else:
                lists = {k: self._capture_list(f"{name}.{k}", v) for k, v in state.items() if isinstance(v, list)}
                yield name, {**state, **lists}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.phase = state["phase"]
        self.loops.set_counters(state["counters"], self._before_epoch_start and self.phase in ("batch", "validation"))
        self._trainer.should_stop = state["should_stop"]
        for key, saver in self._savers.items():
            vars(saver).update(state["savers"].get(key, {}))
        for name, metric in self._metrics.items():
            if name in state["metrics"]:
                found = state["metrics"][name]
                vars(metric).update({k: Accumulator.restore(v) if isinstance(v, list) else v for k, v in found.items()})
        if not self._before_epoch_start or self.phase == "fit":
            self._load_model_attributes(state)
        set_logged_values(self._trainer, state["logged"])
        self.extras, self.reloads.circumstances = state["extras"], state.get("reloads", {})
        self.saved_skip = state.get("skip", (0, 0))

    def _load_model_attributes(self, state: dict[str, Any]) -> None:
        for name, items in state["lists"].items():
            if isinstance(present := getattr(self._model, name, None), list) and items is not None:
                present[:] = Accumulator.restore(items)
        thawed, training = state["modes"]
        if (len(thawed), len(training)) == (len(self._parameters), len(self._modules)):
            for parameter, flag in zip(self._parameters, thawed, strict=True):
                parameter.requires_grad_(bool(flag))
            for module, flag in zip(self._modules, training, strict=True):
                module.training = bool(flag)


class ProgressSlot(StatefulSlot):
    def comparable(self) -> Any:
        """The loops' counters are Lightning's own business. What they get wrong shows in all the rest."""
        return {key: value for key, value in self.state().items() if key in ("epoch", "should_stop", "modes")}

    def caveat(self) -> str | None:
        return "\n".join(filter(None, (self.target.unfinished_hook(), *sorted(self.target.caveats)))) or None
