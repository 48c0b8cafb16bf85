"""A turn: the job goes back to an earlier checkpoint on purpose. The ledger and the run directory both record it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Cause = Literal["flag", "rewind", "nonfinite"]


@dataclass(frozen=True)
class Turn:
    cause: Cause
    attempt: int  # the first that follows it; -1 until that is recorded
    checkpoint: str | None  # that the job went back to. None: its beginning
    step: int  # of that checkpoint
    left_at: int  # the step that the job had come to
    seed: int
    skip: int = 0  # batches that every attempt which begins there passes over
    request: str = ""  # what --resume-from named, so that a requeued job does not go back again
    replay: int | None = None  # the step that was not finite, if the job runs it again to see whether it recurs
    suspects: str = ""  # the ranks on which that began
    call: int = 0  # of `protect`. If `checkpoint` is of an earlier one, the job went back to this call's beginning
    forked: bool = False  # `checkpoint` is a copy of another run's, made for this attempt
    extending: bool = False  # as in `Welcome`, for every attempt that begins there

    @property
    def why(self) -> str:
        return {"flag": "--resume-from", "rewind": "Rewind", "nonfinite": "weights that were not finite"}[self.cause]
