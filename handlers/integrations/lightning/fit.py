"""A protected `Trainer.fit`: where it commits, and how it gets back to a commit.

Lightning's own resume repeats the head of an epoch, and from an epoch's last batch it skips the validation and the
hooks that end the epoch. So we do not use it. The fit starts as a new one, with the counters set, and is led to the
place of the commit without running a batch.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from safelaunch.errors import DamagedError
from safelaunch.locations import location
from safelaunch.saved import Saved
from safelaunch.text import say

from ...control import restoring, run_files
from ...control.protection import Protection
from ...control.remarks import remark
from ...resume.lineage import ProtectCall
from ...state import generators
from ..framework_guard import FrameworkGuard
from . import checkpoint_file, logger_memory, settings
from . import lightning_adapter as adapter
from .data import TrainDataSlot
from .hooked_attributes import HOOKED_ATTRIBUTES
from .hooks import Hooks, HooksSlot
from .loggers_adapter import end_wandb_run
from .progress import FitProgress, ProgressSlot, Schedulers
from .session import Session

Original = Callable[..., Any]


class ProtectedFit(Session):
    def __init__(self, trainer: Any, agent: Protection, call: ProtectCall, seed_batches: bool) -> None:
        super().__init__(trainer)
        self._agent, self._begun, self._call, self.checkpoint = agent, call, call.number, call.checkpoint
        self._data = TrainDataSlot("data", trainer, seed_batches)
        self._behind = self.checkpoint is not None  # until the loop is back at the commit
        self._skip_after_batch = False
        self._callbacks_done = False
        self._batches_used = self._handed_out = 0
        self._owed: dict[str, bool] = {}
        self._guard: FrameworkGuard | None = None
        self._data_facts: dict[str, str] | None = None  # until the loaders are made
        logger_memory.recall(trainer, self._call)
        self._wrap("restore_modules", "run_stage")

    def _wrap(self, *points: str) -> None:
        found = adapter.hook_points(self.trainer)
        self._undo += [adapter.wrap(*found[point], getattr(self, f"_{point}")) for point in points]

    def iterables(self, loaders: list[Any]) -> list[Any]:
        if self._data_facts is None:
            self._data_facts = settings.data_facts(self.trainer, loaders)
            if self._guard is not None:
                self._guard.complete_settings(self._data_facts)
        return self._data.stand_ins(loaders)

    def after_setup(self) -> None:
        """Note where the loggers write. Checkpoint callbacks are set up later, and noted in `_restore_modules`."""
        logger_memory.remember_loggers(self.trainer, self._call)

    @contextlib.contextmanager
    def _saved(self) -> Iterator[Saved]:
        assert self.checkpoint is not None
        with restoring.to_restore(self.checkpoint, self._agent.rank) as reader:
            yield Saved.read(reader, self._agent.rank, self._agent.world_size)

    def _restore_modules(self, original: Original, *args: Any, **kwargs: Any) -> None:
        logger_memory.remember_folders(self.trainer, self._call)
        original(*args, **kwargs)
        self._hooks = HooksSlot("hooks", Hooks(self.trainer))
        self._hooks.target.announce()
        self._holders = settings.holders(self.trainer, self._hooks.name)
        if self.checkpoint is not None:
            with self._saved() as saved:
                if "hooks" in saved.kinds:  # or else the guard will say that it does not fit
                    self._hooks.restore_early(saved)

    def _run_stage(self, original: Original) -> Any:
        trainer, at_start = self.trainer, generators.global_state()
        self._progress = FitProgress(trainer)
        averagers = [callback for callback in trainer.callbacks if adapter.averaged_model(callback) is not None]
        objects = {
            "model": trainer.strategy.model,
            "optimizers": list(trainer.optimizers),
            "schedulers": Schedulers(trainer),
            "averages": [adapter.averaged_model(callback) for callback in averagers],
        }
        try:
            added = self._hooks, ProgressSlot("trainer", self._progress), self._data
            begun = settings.completed(self._begun, trainer, self._holders)
            guard = FrameworkGuard(
                self._agent, begun, objects, added, trainer.global_step, self._farewell, self._has_stepped
            )
            self._guard = guard
        except Exception as error:
            if self.checkpoint is not None or self._begun.skip_batches:
                raise
            # Nobody asked for protection, so a script that we cannot protect must still run.
            remark(f"this fit cannot be protected ({type(error).__name__}: {error}); failures are still reported")
            self.close()
            Session(trainer)
            return original()
        if self._data_facts is not None:  # `estimated_stepping_batches` has made the loaders
            guard.complete_settings(self._data_facts)
        if guard.resumed and self._progress.phase != "fit":
            generators.set_state(at_start)  # the loaders are yet to be made, perhaps from a random split
        self._committed_batches = self._progress.loops.batches
        self._progress.skip.owe(self._progress.saved_skip[0] + self._begun.skip_batches)
        self.must_run = guard.resumed and self._progress.phase != "fit"
        self.catching_up = guard.resumed and self._progress.phase in ("batch", "validation")
        self._wrap("load_training_data", "load_validation_data")
        self._wrap("sanity_check", "epoch_start", "batch", "after_batch", "epoch_end", "train_end")
        self._wrap("validation_is_due")
        self._undo += [adapter.wrap_swap(callback, self._swapper(callback)) for callback in averagers]
        if trainer.is_global_zero:
            self._save_constants()
            if guard.resumed:
                logger_memory.tell_of_missing_files(trainer)
        result = original()
        self._progress.skip.close(guard.tell_of_skip)
        self._agent.finish()  # before the teardown moves the model to the host
        return result

    def _save_constants(self) -> None:
        try:
            checkpoint_file.save_constants(run_files.run_directory(), self._call, adapter.constants(self.trainer))
        except Exception as error:
            remark(f"the hyperparameters could not be saved, so exported files will lack them: {error}")

    def _load_training_data(self, original: Original) -> Any:
        return self._progress.reloads.load("training", original, self._behind)

    def _load_validation_data(self, original: Original) -> Any:
        return self._progress.reloads.load("validation", original, self._behind)

    def _sanity_check(self, original: Original) -> None:
        if not self._behind:
            original()
        elif self.trainer.enable_validation and self.trainer.num_sanity_val_steps:
            self._progress.loops.load_validation_data()  # with the random state that it had at the first start

    def _epoch_start(self, original: Original) -> None:
        if self._behind and not self.catching_up:
            self._catch_up()
        original()

    def _catch_up(self) -> None:
        """The hooks that start training and the epoch have run again. What they did to the state is undone here."""
        assert self._guard is not None
        progress = self._progress
        progress.loops.set_extras(progress.extras)
        progress.note_epoch_start()
        with self._saved() as saved:
            self._data.position(saved)
            self._guard.restore_again(saved)
            if self.catching_up:
                progress.loops.reopen_data(self._data.batches_done(), progress.saved_skip[1])
                self._guard.restore_generators(saved)
        self._skip_after_batch = self.catching_up and progress.phase == "validation"
        self._committed_batches = progress.loops.batches
        self._behind = self.catching_up = self.must_run = False

    def _batch(self, original: Original, *args: Any) -> None:
        if self._behind:
            self._catch_up()
            return
        if self._progress.skip.owed and not self._pass_over():
            return
        self._callbacks_done, self._handed_out = False, self._progress.loops.handed_out
        original(*args)
        self._callbacks_done = False
        self._count_batches()
        if self._has_stepped():
            self._commit("batch")

    def _pass_over(self) -> bool:
        """False if that ends the epoch."""
        assert self._guard is not None
        if self._progress.skip.pass_over(self._data, self.trainer.current_epoch, self._guard.tell_of_skip):
            return True
        self._progress.loops.end_without_batch()
        self._skip_after_batch = True
        return False

    def _validation_is_due(self, original: Original, *args: Any) -> bool:
        return self._progress.loops.validation_is_due(original, *args)

    def _count_batches(self) -> None:
        before, self._handed_out = self._handed_out, self._progress.loops.handed_out
        self._batches_used += self._handed_out - before

    def _has_stepped(self) -> bool:
        """Whether the batch ended a step. Not inside an accumulation window, where gradients are part of the state."""
        assert self._guard is not None
        stepped = self._agent.gate.updating or self.trainer.global_step != self._guard.step
        return stepped or self._progress.batch_in_progress

    def begin_batch(self, batch: Any) -> None:
        if self._guard is not None:
            self._guard.see(batch)

    def after_callbacks(self) -> None:
        self._callbacks_done = True

    def before_saving(self) -> None:
        """Commit a finished step before Lightning saves, which can take minutes and can be what kills a rank."""
        if self._callbacks_done and self._guard is not None and self._has_stepped():
            self._callbacks_done = False
            self._count_batches()
            self._commit("batch", batch_in_progress=True)

    def _after_batch(self, original: Original, *args: Any) -> None:
        if self._skip_after_batch:
            self._skip_after_batch = False
            return
        validated = self._progress.loops.validation_batches
        original(*args)
        if self._progress.loops.validation_batches != validated:
            self._commit_again("validation")

    def _epoch_end(self, original: Original) -> None:
        original()
        self._progress.loops.shorten_epoch(0)
        self._commit_again("epoch")

    def _train_end(self, original: Original) -> None:
        if self._behind:
            self._catch_up()
        original()
        self._commit_again("fit")

    def _commit_again(self, phase: str) -> None:
        """Commit after the hooks between steps, which change weights too, and which a resume must not repeat."""
        if self._progress.loops.batches == self._committed_batches or phase != "validation":
            self._commit(phase)

    def _commit(self, phase: str, batch_in_progress: bool = False) -> None:
        assert self._guard is not None
        # An engine that accumulates by itself carries a short last window over into the next epoch.
        if phase != "fit" and self._guard.is_accumulating():
            return
        self._progress.reach(phase, batch_in_progress)
        self._data.commit(mid_epoch=phase in ("batch", "validation"))
        self._guard.commit_as(self.trainer.global_step, phase != "fit", self._batches_used)
        self._committed_batches = self._progress.loops.batches

    def _swapper(self, callback: Any) -> Callable[..., None]:
        """WeightAveraging trades the weights with their average for validation. We follow them there."""
        swapped = False

        def swap(original: Original, model: Any) -> None:
            nonlocal swapped
            assert self._guard is not None
            average = adapter.averaged_model(callback).module
            ours, theirs = (list(itertools.chain(m.parameters(), m.buffers())) for m in (model, average))
            pairs = [*zip(ours, theirs, strict=False), *zip(theirs, ours, strict=False)]
            swapped = not swapped
            with self._guard.moving({id(home): place for home, place in pairs} if swapped else None):
                original(model)

        return swap

    def owe(self, path: str, weights_only: bool) -> None:
        self._owed[path] = weights_only

    def save_alone(self, path: str, weights_only: bool) -> None:
        if self._answer.checkpoint is not None:
            self._export(location(self._answer.checkpoint), path, weights_only)
        elif self._guard is None or not (self._guard.step or self._guard.resumed):
            remark(f"{path} is not written, since no step had been finished")

    def _export(self, checkpoint: Path, path: str, weights_only: bool) -> None:
        try:
            with restoring.to_export(checkpoint, 0) as reader:
                contents = checkpoint_file.contents(Saved.read(reader, 0), weights_only)
            self._hooks.target.attributes.add_entries(contents, contents.pop(HOOKED_ATTRIBUTES, {}))
            self.write(contents, path)
        except (OSError, DamagedError) as error:  # it must not take the place of the real error
            say(f"warning: {path} could not be written: {getattr(error, 'strerror', None) or error}")

    def _farewell(self, checkpoint: Path | None) -> None:
        """Close the loggers and write the owed files, on a survivor whose main thread may be stuck for good."""
        if self.interrupted:
            return
        for logger in self.trainer.loggers:
            logger.finalize("failed")
            end_wandb_run(logger)
        if checkpoint is not None:
            with restoring.to_export(checkpoint, 0) as reader:
                files = adapter.files_on_exception(self.trainer, reader.manifest.step)
            for path, weights_only in {**files, **self._owed}.items():
                self._export(checkpoint, path, weights_only)
