"""What any call of a `Trainer` gets: its exception is shown first, and its exception hooks enter no collective."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safelaunch import messages as m
from safelaunch.export import save_file
from safelaunch.text import say

from ...control import link
from ...failure import capture, faults
from . import lightning_adapter as adapter


class Session:
    catching_up = must_run = False

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.interrupted = False
        self._undo: list[Callable[[], None]] = [adapter.wrap(trainer, "save_checkpoint", self._save_checkpoint)]
        self._answer = m.Proceed()
        adapter.set_session(trainer, self)

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()
        adapter.set_session(self.trainer, None)

    def iterables(self, loaders: list[Any]) -> list[Any]:
        return loaders

    @contextmanager
    def interrupting(self, error: BaseException) -> Iterator[None]:
        """Around the `on_exception` hooks and the loggers' last flush."""
        agent = link.current()
        stopping = agent is not None and agent.end.release is not None and not agent.end.is_quiet
        if self.interrupted or stopping or not faults.is_failure(error) or isinstance(error, KeyboardInterrupt):
            yield
            return
        self.interrupted = True
        fault = faults.describe(error)
        if agent is not None:
            self._answer = agent.end.ask(m.Interrupted(agent.errors.explain(fault)))
        elif not fault.from_peer:
            say(f"rank {self.trainer.global_rank} failed in step {self.trainer.global_step + 1}\n{fault.traceback}")
        self._undo.append(adapter.leave_collectives(self.trainer))
        yield
        if agent is not None:
            agent.send(m.Unwound())

    def _save_checkpoint(
        self, original: Callable[..., None], filepath: Any, weights_only: bool | None = None, *args: Any, **kwargs: Any
    ) -> None:
        if self.interrupted:
            self.save_alone(os.fspath(filepath), bool(weights_only))
            return
        self.before_saving()
        if (agent := link.current()) is not None and agent.end.failure_pending:
            self.owe(os.fspath(filepath), bool(weights_only))
            # Returning would let the caller remove an older checkpoint before this one exists.
            capture.stop_here()
        original(filepath, weights_only, *args, **kwargs)

    def before_saving(self) -> None:
        pass

    def owe(self, path: str, weights_only: bool) -> None:
        say(f"warning: {path} is not written, since another rank has failed")

    def save_alone(self, path: str, weights_only: bool) -> None:
        """With no rescued checkpoint to take it from, the file gets this rank's state as the exception left it."""
        trainer = self.trainer
        strategies = adapter.part(trainer, "strategies")
        local = isinstance(trainer.strategy, strategies.SingleDeviceStrategy | strategies.DDPStrategy)
        sharded = isinstance(trainer.strategy, strategies.DeepSpeedStrategy) or any(
            hasattr(optimizer, "consolidate_state_dict") for optimizer in trainer.optimizers
        )
        if not local or sharded:
            say(f"warning: {path} is not written: this strategy's state cannot be gathered without the other ranks")
        else:
            self.write(adapter.dump_checkpoint(trainer, weights_only), path)

    def write(self, checkpoint: dict[str, Any], path: str) -> None:
        if "://" in path:
            self.trainer.strategy.checkpoint_io.save_checkpoint(checkpoint, path)
        else:
            save_file(checkpoint, Path(path))
