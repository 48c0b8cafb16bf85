"""The exceptions on which the job goes back to an earlier step."""

from __future__ import annotations

import operator

from safelaunch.messages import Setback


class SetbackError(Exception):
    """The agent acts on `setback`, in place of an ordinary restart."""

    setback: Setback


class Rewind(SetbackError):
    """Raise it on any rank, and the job goes back by at least `steps` finished steps, to a checkpoint.

    There it passes over `skip_batches` batches on each rank. Without the launcher it is an ordinary exception.
    """

    def __init__(self, steps: int = 0, skip_batches: int = 0) -> None:
        self.steps, self.skip_batches = _count("steps", steps), _count("skip_batches", skip_batches)
        super().__init__(self.steps, self.skip_batches)
        self.setback = Setback("rewind", self.steps, self.skip_batches)

    def __str__(self) -> str:
        return f"steps={self.steps}, skip_batches={self.skip_batches}"


class DivergedError(SetbackError):
    """Weights or optimizer tensors are no longer finite. The script never gets to catch this."""

    def __init__(self, message: str, setback: Setback) -> None:
        super().__init__(message)
        self.setback = setback


def _count(name: str, value: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"Rewind's {name} must be a whole number, not {value!r}") from None
    if number < 0:
        raise ValueError(f"Rewind's {name} cannot be negative")
    return number
