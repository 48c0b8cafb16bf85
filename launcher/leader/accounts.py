"""Keeps the job's metrics, and sends them to the other nodes, since each serves them."""

from __future__ import annotations

from .context import LeaderContext


class Accounts:
    def __init__(self, context: LeaderContext) -> None:
        self._context, self._metrics = context, context.node.metrics

    @property
    def training(self) -> bool:
        return self._metrics.training

    def begin_training(self) -> None:
        if not self._metrics.training:
            self._context.run.event("training", self._context.ledger.attempt, "the ranks are at work")
            self._metrics.begin_training()
            self._share()

    def end_training(self, at: float | None = None) -> None:
        self._metrics.end_training(at)
        self._share()

    def note_checkpoint(self, seconds: float) -> None:
        self._metrics.note_checkpoint(seconds)
        self._share()

    def note_recovery(self, seconds: float) -> None:
        self._metrics.note_recovery(seconds)  # the others get it when training begins

    def note_restart(self, cause: str, steps_lost: int, seconds_lost: float) -> None:
        self._metrics.note_restart(cause)
        self._metrics.lose(steps_lost, seconds_lost)
        self._share()

    def _share(self) -> None:
        self._context.group.tell_others(self._metrics.gauges())
