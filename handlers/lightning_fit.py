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

from safelaunch import export
from safelaunch.checkpoint import read_manifest
from safelaunch.reader import Reader
from safelaunch.saved import Saved
from safelaunch.text import say

from . import generators, logger_memory
from . import lightning_adapter as adapter
from .devices import Devices
from .guard import AgentGuard
from .lightning_data import TrainDataSlot
from .lightning_hooks import Hooks, HooksSlot, overrides
from .lightning_progress import Progress, ProgressSlot, Schedulers
from .lightning_session import Session
from .link import Link, remark
from .state import make_slots

Original = Callable[..., Any]


class _FitGuard(AgentGuard):
    on_farewell: Callable[[Path | None], None]

    def farewell(self, checkpoint: Path | None) -> None:
        self.on_farewell(checkpoint)


class ProtectedFit(Session):
    def __init__(self, trainer: Any, agent: Link, seed_batches: bool) -> None:
        super().__init__(trainer)
        self._agent, self._call = agent, agent.next_call()
        self.checkpoint = agent.checkpoint_for(self._call)
        self._data = TrainDataSlot("data", trainer, seed_batches)
        self._behind = self.checkpoint is not None  # until the loop is back at the commit
        self._skip_after_batch = False
        self._callbacks_done = False
        self._owed: dict[str, bool] = {}
        self._guard: _FitGuard | None = None
        logger_memory.recall(trainer, self._call)
        self._wrap("restore_modules", "run_stage")
        if trainer.reload_dataloaders_every_n_epochs:
            self._wrap("load_data")

    def _wrap(self, *points: str) -> None:
        found = adapter.hook_points(self.trainer)
        self._undo += [adapter.wrap(*found[point], getattr(self, f"_{point}")) for point in points]

    def iterables(self, loaders: list[Any]) -> list[Any]:
        return self._data.stand_ins(loaders)

    def after_setup(self) -> None:
        """Checkpoint callbacks are set up after ours, so their folders are noted in `_restore_modules`."""
        logger_memory.remember_loggers(self.trainer, self._call)

    @contextlib.contextmanager
    def _saved(self) -> Iterator[Saved]:
        assert self.checkpoint is not None
        with Reader(self.checkpoint, self._agent.rank) as reader:
            yield Saved.read(reader, self._agent.rank, self._agent.world_size)

    def _restore_modules(self, original: Original, *args: Any, **kwargs: Any) -> None:
        logger_memory.remember_folders(self.trainer, self._call)
        original(*args, **kwargs)
        self._hooks = HooksSlot("hooks", Hooks(self.trainer))
        if self.checkpoint is not None:
            with self._saved() as saved:
                if "hooks" in saved.kinds:  # or else the guard will say that it does not fit
                    self._hooks.restore_early(saved)

    def _run_stage(self, original: Original) -> Any:
        trainer, at_start = self.trainer, generators.global_state()
        self._progress = Progress(trainer)
        self._progress_slot = ProgressSlot("trainer", self._progress)
        averagers = [callback for callback in trainer.callbacks if adapter.averaged_model(callback) is not None]
        objects = {
            "model": trainer.strategy.model,
            "optimizers": list(trainer.optimizers),
            "schedulers": Schedulers(trainer),
            "averages": [adapter.averaged_model(callback) for callback in averagers],
        }
        try:
            slots = [*make_slots(objects), self._hooks, self._progress_slot, self._data]
            guard = self._guard = _FitGuard(slots, self._agent, self._call, Devices(), trainer.global_step)
        except Exception as error:
            if self.checkpoint is not None:
                raise
            # Nobody asked for protection, so a script that we cannot protect must still run.
            remark(f"this fit cannot be protected ({type(error).__name__}: {error}); failures are still reported")
            self.close()
            Session(trainer)
            return original()
        if guard.resumed and self._progress.phase != "fit":
            generators.set_state(at_start)  # the loaders are yet to be made, perhaps from a random split
        guard.on_farewell = self._farewell
        self._committed_batches = self._progress.loops.batches
        self._ends_batch_itself = overrides(trainer.lightning_module, "on_train_batch_end")
        self.must_run = guard.resumed and self._progress.phase != "fit"
        self.catching_up = guard.resumed and self._progress.phase in ("batch", "validation")
        self._wrap("sanity_check", "epoch_start", "batch", "after_batch", "epoch_end", "train_end")
        self._undo += [adapter.wrap_swap(callback, self._swapper(callback)) for callback in averagers]
        if trainer.is_global_zero:
            self._save_constants()
        result = original()
        self._agent.finish()  # before the teardown moves the model to the host
        return result

    def _save_constants(self) -> None:
        try:
            export.save_constants(logger_memory.run_directory(), self._call, adapter.constants(self.trainer))
        except Exception as error:
            remark(f"the hyperparameters could not be saved, so exported files will lack them: {error}")

    def _load_data(self, original: Original) -> Any:
        before, loader = generators.host_state(), original()
        self._data.drawn_anew = generators.host_state() != before
        return loader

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
        progress.before_epoch_start = False
        with self._saved() as saved:
            self._data.position(saved)
            self._guard.restore_again(saved)
            if self.catching_up:
                progress.loops.reopen_data(self._data.batches_done())
                self._guard.restore_generators(saved)
        self._skip_after_batch = self.catching_up and progress.phase == "validation"
        self._committed_batches = progress.loops.batches
        self._behind = self.catching_up = self.must_run = False

    def _batch(self, original: Original, *args: Any) -> None:
        if self._behind:
            self._catch_up()
            return
        self._callbacks_done = False
        original(*args)
        self._callbacks_done = False
        if self._has_stepped():
            self._commit("batch")

    def _has_stepped(self) -> bool:
        """False inside an accumulation window, where gradients are part of the state."""
        assert self._guard is not None
        stepped = self._agent.gate.updating or self.trainer.global_step != self._guard.step
        return stepped or self._progress.batch_in_progress

    def after_callbacks(self) -> None:
        self._callbacks_done = True

    def before_saving(self) -> None:
        """A save can take minutes and can be what kills a rank, so a step that is done is committed before it."""
        if self._callbacks_done and self._guard is not None and self._has_stepped():
            self._callbacks_done = False
            if self._ends_batch_itself:
                self._progress_slot.note = "the module's on_train_batch_end had not run for this step"
            self._commit("batch", batch_in_progress=True)
            self._progress_slot.note = None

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
        self._commit_again("epoch")

    def _train_end(self, original: Original) -> None:
        if self._behind:
            self._catch_up()
        original()
        self._commit_again("fit")

    def _commit_again(self, phase: str) -> None:
        """Hooks between steps change weights too, and a resume should not run them, or a long validation, twice."""
        if self._progress.loops.batches == self._committed_batches or phase != "validation":
            self._commit(phase)

    def _commit(self, phase: str, batch_in_progress: bool = False) -> None:
        assert self._guard is not None
        self._progress.phase, self._progress.batch_in_progress = phase, batch_in_progress
        self._data.mid_epoch = phase in ("batch", "validation")
        self._guard.commit_as(self.trainer.global_step)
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
            self._export(Path(self._answer.checkpoint), path, weights_only)
        elif self._guard is None or not (self._guard.step or self._guard.resumed):
            remark(f"{path} is not written, since no step had been finished")

    def _export(self, checkpoint: Path, path: str, weights_only: bool) -> None:
        try:
            self.write(export.assemble(checkpoint, weights_only=weights_only), path)
        except OSError as error:  # it must not take the place of the real error
            say(f"warning: {path} could not be written: {error.strerror or error}")

    def _farewell(self, checkpoint: Path | None) -> None:
        """On a survivor, whose main thread may be stuck for good and will run no hook."""
        if self.interrupted:
            return
        for logger in self.trainer.loggers:
            logger.finalize("failed")
            adapter.end_wandb_run(logger)
        if checkpoint is not None:
            files = adapter.files_on_exception(self.trainer, read_manifest(checkpoint).step)
            for path, weights_only in {**files, **self._owed}.items():
                self._export(checkpoint, path, weights_only)
