"""The state of a `Trainer` that decides what its loop does next, and what it logs."""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

import torch

from safelaunch.saved import Saved, load_plain

from ...control.remarks import remark
from ...slots.base import Slot
from ...state import late
from . import evaluation_workers
from . import trainer_adapter as adapter
from .callback_edits import CallbackEdits
from .changed_attributes import ChangedAttributes, ChangedModules
from .growing_lists import GrowingLists, packed, sealed_items

PROGRESS = "trainer"  # the slot's name
_HISTORY = "log_history"
# The fields of `TrainerState` that follow from the arguments and the rank. A resume keeps the script's.
_LENGTHS = ("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps")
_GIVEN = (*_LENGTHS, "train_batch_size", "is_local_process_zero", "is_world_process_zero", "stateful_callbacks")
# Of the model. The first evaluation of a `Seq2SeqTrainer` fills in the second, so later ones generate differently.
_CONFIGS = ("config", "generation_config")


@dataclass
class LoopPlace:
    """Where the loop is. Checkpoints store its fields, so they are part of the format."""

    phase: str = "start"  # what was last finished, but for the chores that `TrainerControl` owes: "step" or "epoch"
    epoch: int = 0
    epoch_began: tuple[int, float | None] = (0, None)  # `global_step` and `epoch` as `on_epoch_begin` saw them
    ending: tuple[str, ...] = ()  # what has been done after the last epoch: "log", "best" and "end", in any order
    loss: float = 0.0  # this rank's sum since the last log
    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    grad_norm: Any = None  # saved as a number, though the loop may have given a tensor
    learning_rate: float | None = None
    summary: dict[str, Any] | None = None  # the metrics of the last log
    added_steps: int = 0  # to `max_steps`, so that the epochs stay whole on another number of ranks
    is_irregular: bool = False  # whether an epoch has had another number of steps than the loop reckons with
    evaluation_workers: tuple[str, ...] = ()  # the evaluation loaders whose persistent workers have been started

    @property
    def has_no_epoch(self) -> bool:
        """Whether the training came to its end without entering an epoch."""
        return self.phase == "start" and bool(self.ending)


class TrainerProgress(Slot):
    kind = "trainer progress"

    def __init__(self, trainer: Any, lists: GrowingLists) -> None:
        super().__init__(PROGRESS)
        self.place = LoopPlace()
        self.earlier_seconds = 0.0  # that the training took before this process
        self.began = time.time()
        self._trainer, self._lists, self._version = trainer, lists, adapter.version()
        self.edits = CallbackEdits(trainer)
        self._extended = False
        self._loss: torch.Tensor | None = None  # not read before a commit, since that would wait for its device
        lists.expect_growth(_HISTORY)

    def note_settings(self) -> None:
        """Call it before any callback has seen this training."""
        trainer, args = self._trainer, self._trainer.args
        names = [name for name in vars(args) if not name.startswith("_") and name != "ignore_data_skip"]
        self._settings = {"args": ChangedAttributes(args, names), "state": ChangedAttributes(trainer.state, _LENGTHS)}
        for name in _CONFIGS:
            if hasattr(config := getattr(trainer.model, name, None), "__dict__"):
                self._settings[name] = ChangedAttributes(config, vars(config))
        self._modules = ChangedModules(trainer.model)

    def note(self, loss: torch.Tensor) -> None:
        """Bring the place up to date with the loop."""
        self.place.evaluation_workers = tuple(adapter.evaluation_workers(self._trainer))
        self._loss, self.place.sums = loss, adapter.sums(self._trainer)

    def _place_now(self) -> dict[str, Any]:
        place = {**vars(self.place), **({} if self._loss is None else {"loss": self._loss})}
        return {key: late.number(value) if isinstance(value, torch.Tensor) else value for key, value in place.items()}

    def capture(self) -> dict[str, Any]:
        trainer = self._trainer
        fields = dict(vars(trainer.state))
        history = fields.pop(_HISTORY)
        sealed = self._lists.seal(_HISTORY, history, _packed_rows)
        return {
            "state": _packed_rows([fields, *history[sealed:]]),
            "sealed": sealed,
            "control": dict(vars(trainer.control)),
            "place": packed(self._place_now()),
            "planned": self._settings["state"].as_built["max_steps"],
            "changed": {name: settings.capture() for name, settings in self._settings.items()},
            "modules": self._modules.capture(),
            "edits": self.edits.capture(),
            "flos": trainer.current_flos,
            "seconds": self.earlier_seconds + time.time() - self.began,
            "version": self._version,
        }

    def caveat(self) -> str | None:
        workers = evaluation_workers.caveat(self._trainer) if self.place.evaluation_workers else None
        return "\n".join(filter(None, (workers, self.edits.caveat()))) or None

    def comparable(self) -> Any:
        state, loss = self._trainer.state, self._place_now()["loss"]
        return {"epoch": state.epoch, "best": state.best_metric, "loss": loss, **vars(self._trainer.control)}

    def go_on(self, place: LoopPlace, extended: bool) -> None:
        """Resume at `place`, which is the saved one as the script's arguments and the world size have amended it."""
        self.place, self._extended, self._loss = place, extended, None

    def reapply(self, saved: Saved) -> None:
        trainer, captured, fields = self._trainer, saved.shared[self.name], trainer_state(saved)
        trainer.state.log_history[:] = fields.pop(_HISTORY)
        self._lists.expect_growth(_HISTORY)
        vars(trainer.state).update((name, value) for name, value in fields.items() if name not in _GIVEN)
        exported, then = trainer.state.stateful_callbacks, fields.get("stateful_callbacks") or {}
        exported.update((name, then[name]) for name in exported.keys() & then.keys())  # as of Trainer's last save
        vars(trainer.control).update(captured["control"])
        for name, settings in self._settings.items():
            settings.apply(captured["changed"].get(name, {}))
        self._modules.apply(captured.get("modules", {}))
        self.edits.apply(captured.get("edits"))
        if self._extended:
            trainer.control.should_training_stop = False
        elif trainer.state.global_step >= trainer.state.max_steps:  # which may be fewer than they were
            trainer.control.should_training_stop = True
        adapter.set_sums(trainer, self.place.sums)
        share = saved.reader.manifest.world_size / trainer.args.world_size if saved.resized else 1
        trainer.current_flos, self.earlier_seconds = captured["flos"] * share, captured["seconds"]


def saved_place(saved: Saved) -> LoopPlace:
    known = {field.name for field in dataclasses.fields(LoopPlace)}
    return LoopPlace(
        **{key: value for key, value in load_plain(saved.shared[PROGRESS]["place"]).items() if key in known}
    )


def saved_fields(saved: Saved) -> dict[str, Any]:
    """The fields of the saved `TrainerState`, less its log history."""
    fields: dict[str, Any] = load_plain(saved.shared[PROGRESS]["state"])[0]
    return fields


def trainer_state(saved: Saved) -> dict[str, Any]:
    """All the fields of the saved `TrainerState`."""
    captured = saved.shared[PROGRESS]
    fields, *rows = load_plain(captured["state"])
    return {**fields, _HISTORY: sealed_items(saved, _HISTORY, captured["sealed"]) + rows}


def _packed_rows(rows: list[Any]) -> bytes | None:
    if (data := packed(rows)) is not None:
        return data
    remark("the Trainer's state or log history has values that cannot be pickled, and that a resume will lack")
    mappings = (row if isinstance(row, dict) else {} for row in rows)
    return packed([{key: value for key, value in row.items() if packed(value) is not None} for row in mappings])
