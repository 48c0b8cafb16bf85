"""A protected run of `Trainer`'s loop: where it commits, and how it gets back to a commit.

It commits after each step and each epoch, and again after each of the chores that follow: the log, the evaluation and
the save. `TrainerControl` says which are still owed. A resume enters the commit's epoch, and at the first fetch it
puts the state back and does those chores.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from safelaunch.errors import MisfitError
from safelaunch.saved import Saved

from ...control.protection import Protection
from ...control.remarks import remark
from ...resume.lineage import ProtectCall
from ...torch_adapter import is_dtensor
from . import best_model, evaluation_workers, planning, saving_adapter, trackers_adapter
from . import trainer_adapter as adapter
from .callback_state import CallbackState
from .commits import TrainerCommits
from .ending import TrainingEnd
from .growing_lists import GrowingLists
from .progress import PROGRESS, LoopPlace, TrainerProgress
from .train_data import IteratorStandIn, LoaderStandIn, TrainerData

Original = Callable[..., Any]


class ProtectedTraining:
    def __init__(
        self,
        trainer: Any,
        agent: Protection,
        call: ProtectCall,
        read: Callable[[], AbstractContextManager[Saved | None]],
    ) -> None:
        self._trainer, self._call, self._read = trainer, call, read
        self._lists = GrowingLists()
        self._progress = TrainerProgress(trainer, self._lists)
        self._commits = TrainerCommits(trainer, agent, call, self._progress)
        self._undo = contextlib.ExitStack()
        self._resuming = contextlib.ExitStack()  # open until the loop is back at the commit
        self._behind = call.checkpoint is not None
        self._stage = "planning"  # then "starting"; "training", "chores" and a "chore" in turn; and "ending"
        self._skips_epoch_end = False  # the commit came after it
        self._has_fetched = self._has_stepped = False  # in this epoch, in this process
        self._has_gradients = False  # of a window that is not over
        self._is_due = False  # whether something has been finished since the last commit
        self._stops = False  # whether the training was to stop, as of the last fetch
        self._norm: torch.Tensor | None = None

    @property
    def has_commits(self) -> bool:
        return self._commits.has_any

    @property
    def _place(self) -> LoopPlace:
        return self._progress.place

    def run(self, loop: Original, batch_size: int, given: dict[str, Any]) -> Any:
        trainer, args = self._trainer, self._trainer.args
        self._ignore_keys, self._ignores_skip = given.get("ignore_keys_for_eval"), args.ignore_data_skip
        if adapter.disarm_jit_checkpoint(trainer):
            remark("in place of the JIT checkpoint, SIGTERM saves all ranks at one step, in the run directory")
        with self._undo, self._resuming:
            self._take_over()
            if self._behind:
                folder = self._resuming.enter_context(adapter.pretended_checkpoint(trainer, self._pretended_step))
                given = {**given, "resume_from_checkpoint": folder}
                self._resuming.callback(setattr, args, "ignore_data_skip", self._ignores_skip)
                args.ignore_data_skip = False
            result = loop(batch_size, **given)
        if self._commits.is_active:
            self._data.close(self._commits.tell_of_skip)
        self._commits.end()
        return result

    def _take_over(self) -> None:
        trainer, undo = self._trainer, self._undo.callback
        # A training that resumes from Trainer's checkpoint of its last step ends without entering an epoch.
        end = TrainingEnd(trainer, self._progress, self._commits, lambda: self._stage in ("starting", "ending"))
        methods: dict[str, Original] = {
            "make_loader": self._make_loader,
            "make_evaluation_loader": evaluation_workers.watched,
            "plan": self._make_plan,
            "fetch": self._fetch,
            "chores": self._chores,
            "evaluate": self._evaluate,
            "save": self._chore,
            "log": end.log,
            "load_best": end.load_best,
        }
        for point, method in methods.items():
            undo(adapter.wrap(trainer, adapter.METHODS[point], method))
        for event in adapter.EVENTS:
            method = end.on_train_end if event == "on_train_end" else getattr(self, f"_{event}")
            undo(adapter.wrap(trainer.callback_handler, event, method))
        undo(adapter.wrap(trainer.callback_handler, "call_event", self._progress.edits.call_event))
        undo(adapter.wrap(trainer.accelerator, "clip_grad_norm_", self._clip))
        undo(adapter.take_over_skipping(self._skip))
        undo(adapter.hide_empty_epochs(self._expects_empty_epoch))

    def _give_up(self, reason: str | Exception) -> None:
        """Nobody asked for protection, so a script that we cannot protect must still run."""
        if self._behind or self._call.skip_batches:
            raise reason if isinstance(reason, Exception) else MisfitError(f"this Trainer cannot resume: {reason}")
        why = f"{type(reason).__name__}: {reason}" if isinstance(reason, Exception) else reason
        remark(f"this Trainer cannot be protected ({why}); failures are still reported")
        self._commits.end()

    # Before the first step.

    def _make_loader(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        loader = original(*args, **kwargs)
        if self._stage != "planning" or not adapter.is_called_by_loop():
            return loader
        try:
            self._data = TrainerData(loader, adapter.collators(self._trainer), self._call.skip_batches)
        except Exception as error:
            self._give_up(error)
            self._undo.close()
            return loader
        return LoaderStandIn(self._data)

    def _make_plan(self, original: Original, args: Any, loader: Any, *more: Any, **kwargs: Any) -> Any:
        if self._stage != "planning" or not adapter.is_called_by_loop():
            return original(args, loader, *more, **kwargs)
        if not isinstance(loader, LoaderStandIn):
            self._give_up("its loop does not train on what get_train_dataloader returns")
            self._undo.close()
            return original(args, loader, *more, **kwargs)
        values = original(args, self._data.loader, *more, **kwargs)
        self._plan = planning.TrainingPlan(*adapter.read_plan(values))
        with self._read() as saved:
            steps = self._plan.steps if saved is None else self._find_place(saved)
        place = self._place
        place.is_irregular |= bool(self._data.owed)
        # With `max_steps` the loop reckons how many epochs that takes. It stops at that step in any case.
        epochs = sys.maxsize if place.is_irregular and args.max_steps > 0 else self._plan.epochs
        return adapter.amend_plan(values, place.epoch if place.has_no_epoch else max(epochs, place.epoch + 1), steps)

    def _find_place(self, saved: Saved) -> int:
        """Returns the number of steps of the whole training."""
        if saved.kinds.get(PROGRESS) != TrainerProgress.kind:
            raise MisfitError(
                f"the checkpoint {self._call.checkpoint} is not of a transformers Trainer. It is untouched. "
                "Restore the script, or name another --run-dir to start afresh."
            )
        args = self._trainer.args
        self._data.position(saved, args.gradient_accumulation_steps, self._call.skip_batches)
        amended = planning.amend(self._plan, saved, args, self._data)
        self._progress.go_on(amended.place, amended.is_extended)
        return amended.steps

    def _pretended_step(self) -> int:
        windows = self._data.handed // self._trainer.args.gradient_accumulation_steps
        return planning.pretended_step(self._plan, self._place, windows)

    def _skip(self, original: Original, loader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(loader, LoaderStandIn):
            return original(loader, *args, **kwargs)
        if not self._behind:
            self._data.leave_out_head(next(iter((*args, *kwargs.values()))))
        return loader

    def _on_train_begin(self, original: Original, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        self._loss = adapter.running_loss(trainer)
        trainer.callback_handler.train_dataloader = self._data.loader
        state.num_train_epochs = self._plan.epochs
        self._progress.note_settings()
        callbacks = CallbackState(trainer, self._lists)
        if self._behind:
            with self._read() as saved:
                assert saved is not None
                self._progress.reapply(saved)
            self._loss.fill_(self._place.loss)
            if "best" not in self._place.ending:
                best_model.warn_if_lost(trainer)
        else:
            self._progress.note(self._loss)
            self._place.epoch = state.global_step // self._plan.epoch_steps
            self._data.set_epoch(self._place.epoch)
        self._stage = "starting"
        trackers_adapter.begin(self._call.number)
        saving_adapter.tidy(trainer)
        ignores, args.ignore_data_skip = args.ignore_data_skip, self._ignores_skip  # trackers note the arguments
        trainer.control = original(args, state, control, **kwargs)
        args.ignore_data_skip = ignores
        try:
            self._commits.begin(self._data, callbacks, self._lists)
        except Exception as error:
            self._give_up(error)
        self._data.has_begun = True
        if self._place.has_no_epoch:
            self._catch_up()
        return trainer.control

    def _on_epoch_begin(self, original: Original, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        place, self._stage = self._place, "training"
        self._has_fetched = self._has_stepped = False
        if not self._behind:
            place.epoch_began = state.global_step, state.epoch
            return original(args, state, control, **kwargs)
        if place.phase == "start":  # this epoch had not begun
            self._catch_up()
            return self._on_epoch_begin(original, args, state, control, **kwargs)
        if place.phase == "epoch" and not self._owes_chores():
            return control
        # The callbacks may set up for this epoch what is not part of the state. What they do to the state is undone.
        now = state.global_step, state.epoch
        state.global_step, state.epoch = place.epoch_began
        control = original(args, state, control, **kwargs)
        state.global_step, state.epoch = now
        return control

    def _owes_chores(self) -> bool:
        control = self._trainer.control
        return adapter.owes_log(self._trainer) or bool(control.should_evaluate or control.should_save)

    def _catch_up(self) -> None:
        adapter.start_evaluation_workers(self._trainer, self._place.evaluation_workers)
        with self._read() as saved:
            assert saved is not None
            self._commits.restore_again(saved)
        self._behind, self._trainer.args.ignore_data_skip = False, self._ignores_skip

    # The steps.

    def _fetch(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if not args or not isinstance(args[0], IteratorStandIn):  # a subclass may fetch for its evaluation
            return original(*args, **kwargs)
        trainer, data, (_, count, *more) = self._trainer, self._data, args
        self._has_fetched = True
        if self._behind:
            self._catch_up()
            self._skips_epoch_end = self._place.phase == "epoch"
            if not self._skips_epoch_end and self._owes_chores():
                adapter.do_chores(trainer, self._loss, self._place.epoch, self._ignore_keys, self._progress.began)
        self._stops = trainer.control.should_training_stop
        is_over = self._stops or trainer.control.should_epoch_stop or not data.has_more
        if self._skips_epoch_end or (self._has_been_led and is_over):
            return [], None
        batches = data.batches(self._commits.tell_of_skip)
        if self._has_been_led and data.length is not None:
            # The loop's count may be off. Reading past the last batch would run code that it otherwise does not.
            count = min(trainer.args.gradient_accumulation_steps, data.length - data.taken)
        fetched = original(batches, count, *more, **kwargs)
        self._commits.see(fetched[0])
        return fetched

    @property
    def _has_been_led(self) -> bool:
        """Whether this epoch was entered in the middle, or has lost batches."""
        return self._data.is_resumed or self._data.has_left_out or bool(self._data.owed)

    def _clip(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Reading a sharded norm is a collective, which must come before the update."""
        norm = original(*args, **kwargs)
        self._norm = norm.detach().full_tensor() if is_dtensor(norm) else None
        return norm

    def _on_step_begin(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if not self._has_fetched:
            self._give_up("something stands between its loader and its loop, so the place in the data is unknown")
        return original(*args, **kwargs)

    def _on_substep_end(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._has_gradients = True
        return original(*args, **kwargs)

    def _on_step_end(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._has_gradients, self._has_stepped = False, True
        self._place.phase, self._place.epoch, self._is_due = "step", self._data.epoch, True
        return original(*args, **kwargs)

    def _expects_empty_epoch(self) -> bool:
        return not self._has_stepped and (self._has_been_led or self._skips_epoch_end)

    def _on_epoch_end(self, original: Original, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        if self._expects_empty_epoch():  # the loop takes it for the end of the data
            control.should_training_stop = self._stops
        self._resuming.close()
        if self._skips_epoch_end:
            self._skips_epoch_end = False
            return control
        self._place.phase, self._place.epoch, self._is_due = "epoch", self._data.epoch, True
        self._data.end_epoch(may_go_on=state.global_step >= state.max_steps)
        return original(args, state, control, **kwargs)

    # The chores.

    def _chores(self, original: Original, loss: torch.Tensor, grad_norm: Any, *args: Any, **kwargs: Any) -> Any:
        place, self._loss = self._place, loss
        if self._has_stepped:
            if isinstance(grad_norm, torch.Tensor):
                place.grad_norm = self._norm if is_dtensor(grad_norm) else grad_norm.detach()
            else:
                place.grad_norm = grad_norm
            place.learning_rate = kwargs.get("learning_rate")
        elif self._has_been_led or self._call.checkpoint is not None:
            grad_norm, kwargs = place.grad_norm, {**kwargs, "learning_rate": place.learning_rate}
        if self._is_due:
            self._commit()
        self._stage, self._is_due = "chores", adapter.owes_log(self._trainer)
        result = original(loss, grad_norm, *args, **kwargs)
        if self._is_due:
            self._commit()
        self._stage = "ending" if place.phase == "epoch" else "training"
        return result

    def _evaluate(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if self._stage == "starting":  # for `eval_on_start`. Every commit comes after it
            if self._call.checkpoint is not None:
                return {}
            metrics = original(*args, **kwargs)
            if not self._trainer.state.global_step:  # or else the loop has yet to finish a resume of its own
                self._commit()
            return metrics
        return self._chore(original, *args, **kwargs)

    def _chore(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if self._stage != "chores":  # a callback's doing
            return original(*args, **kwargs)
        if self._is_due:
            self._commit()
        self._stage = "chore"
        result = original(*args, **kwargs)
        self._stage, self._is_due = "chores", True
        return result

    def _commit(self) -> None:
        self._is_due = False
        self._progress.note(self._loss)
        if not self._has_gradients:  # a short epoch can end inside a window, and gradients are not saved
            self._commits.commit()
