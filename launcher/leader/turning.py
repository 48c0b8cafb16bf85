"""Where a job goes back to after a setback, and when it gives up. Pure: the caller supplies the facts."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from safelaunch.checkpoint import Folder
from safelaunch.messages import Setback

from ..protocol.turns import Turn

MOST_TURNS = 10  # that get the job no further
_SAME_TURNS = 3


def newest_allowed(setbacks: Mapping[int, Setback], finished: Mapping[int, int]) -> int:
    """The newest step that every setback lets the job go on from. Both arguments are by rank."""
    return max(0, min(finished[rank] - setback.steps for rank, setback in setbacks.items()))


def may_begin_again(reasons: Sequence[str], allowed: int, step: int, keep: int) -> bool:
    """Whether step 0 stands in for a checkpoint that is old enough, when there is none. `reasons` are the others'.

    It does if no older one can have been pruned, or if that is at most twice as far back as was asked. Otherwise a
    rewind by an hour could throw away a month.
    """
    return allowed <= step - allowed or not reasons or (len(reasons) < keep and set(reasons) == {"periodic"})


def batches_since(used: Sequence[int], steps: int) -> int:
    """The batches of the last `steps` steps. `used` has a running total for each step of the attempt."""
    return used[-1] - (used[-1 - steps] if steps < len(used) else 0)


def skipped_at(turns: Sequence[Turn], checkpoint: str | None, call: int) -> int:
    """The batches that the job passed over there on its way here. Turns that were undone or left since do not count."""
    up_to = math.inf
    for turn in (turn for turn in reversed(turns) if turn.attempt <= up_to):
        if (turn.checkpoint, turn.call) == (checkpoint, call):
            return turn.skip
        if turn.checkpoint is None or (folder := Folder.at(Path(turn.checkpoint))) is None:
            break
        up_to = folder.attempt
    return 0


def remember(turned_at: Sequence[int], step: int) -> tuple[int, ...]:
    """The steps at which the job has turned since it last got further than before."""
    return (step,) if step > max(turned_at, default=-1) else (*turned_at, step)


def why_give_up(turned_at: Sequence[int], changes_nothing: bool) -> str | None:
    if changes_nothing and turned_at.count(turned_at[-1]) >= _SAME_TURNS:
        return f"this is the third Rewind after step {turned_at[-1]}, and without skip_batches the same steps repeat"
    if len(turned_at) > MOST_TURNS:
        return f"the job has gone back {MOST_TURNS} times, and has not got past step {max(turned_at) + 1}"
    return None


def suspects(setbacks: Mapping[int, Setback], world_size: int) -> list[int]:
    """The ranks on which numbers that are not finite first appeared. Empty if it was on all of several, or unknown."""
    ranks = [rank for rank, setback in setbacks.items() if setback.began_here] or list(setbacks)
    return ranks if len(ranks) < world_size or world_size == 1 else []
