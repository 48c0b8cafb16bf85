"""Finds where a schedule stands at a step, by running it from its start.

Most schedulers compute each rate from the last one, so no formula would serve for all.
"""

from __future__ import annotations

import heapq
import itertools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ..control import pulse
from .values import leaves, plain

Group = dict[str, Any]


class Stand(NamedTuple):
    """An optimizer's groups, without their parameters, and the states of its schedulers."""

    groups: list[Group]
    states: list[Any]

    def rates(self) -> tuple[Any, ...]:
        return tuple(plain(group.get("lr")) for group in self.groups)


def groups_of(optimizer: torch.optim.Optimizer) -> list[Group]:
    return [
        {k: v.clone() if isinstance(v, torch.Tensor) else v for k, v in g.items() if k not in ("params", "param_names")}
        for g in optimizer.param_groups
    ]


def steps_made(state: Any) -> int | None:
    """The count of the scheduler with this state. One that only chains others has that of its first."""
    counts = [(len(place), n, value) for n, (place, value) in enumerate(leaves(state)) if place[-1:] == ("last_epoch",)]
    count = min(counts)[2] if counts else None
    return count if isinstance(count, int) else None


def orders(counts: Sequence[int]) -> list[tuple[bool, bool]]:
    """How a script may have stepped its schedulers: backwards or not, and in turns or one after another."""
    if sum(map(bool, counts)) < 2:
        return [(False, False)]
    return list(itertools.product((False, True), (True,) if len(set(counts) - {0}) == 1 else (True, False)))


def run(
    optimizer: torch.optim.Optimizer,
    schedulers: Sequence[Any],
    start: Stand,
    counts: Sequence[int],
    order: tuple[bool, bool],
) -> Stand:
    """Step the live objects from `start`, which is used up. They are left where the result stands."""
    put(optimizer, schedulers, start)
    numbers = range(len(schedulers))[:: -1 if order[0] else 1]
    if order[1]:
        turns = heapq.merge(*(_spread(number, counts[number]) for number in numbers), key=lambda turn: turn[0])
        sequence: Iterable[int] = (number for _, number in turns)
    else:
        sequence = (number for number in numbers for _ in range(counts[number]))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the optimizer has not stepped
        for number in sequence:
            schedulers[number].step()
            pulse.note_move()  # a long schedule is no hang
    return Stand(groups_of(optimizer), [scheduler.state_dict() for scheduler in schedulers])


def _spread(number: int, count: int) -> Iterable[tuple[float, int]]:
    return (((turn + 1) / count, number) for turn in range(count))


def put(optimizer: torch.optim.Optimizer, schedulers: Sequence[Any], stand: Stand) -> None:
    for live, group in zip(optimizer.param_groups, stand.groups, strict=True):
        for key in live.keys() - group.keys() - {"params", "param_names"}:
            del live[key]
        for key, value in group.items():
            if isinstance(live.get(key), torch.Tensor) and isinstance(value, float | torch.Tensor):
                live[key].copy_(value)  # a captured graph may hold it
            else:
                live[key] = value
    for scheduler, state in zip(schedulers, stand.states, strict=True):
        scheduler.load_state_dict(state)
