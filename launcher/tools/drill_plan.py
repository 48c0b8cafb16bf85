"""Where a drill plants its faults. Pure functions of an undisturbed run's steps."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from safelaunch.drill import Entry, PlantedFault

PLACES = ("mid-step", "epoch", "validation", "later-call")

_Pair = tuple[Entry, Entry]  # a step and the next of the same call


@dataclass(frozen=True)
class Planned:
    place: str  # one of PLACES, or "commit"
    where: str  # in words
    fault: PlantedFault


@dataclass(frozen=True)
class Missed:
    place: str
    reason: str  # and how to reach it, if it can be


def plan(
    steps: Sequence[Entry], places: Collection[str], kind: str, cut_short: bool
) -> tuple[list[Planned], list[Missed]]:
    """Choose a step for a fault at each of `places`, and say which places the script never reached.

    `steps` are the commits of the rank that has the faults. `cut_short`: --steps ended the run, not the script.
    """
    pairs = [(a, b) for a, b in itertools.pairwise(steps) if a.call == b.call]
    found: dict[str, list[tuple[str, Entry, bool]]] = {place: [] for place in PLACES}
    if edge := next(((a, b) for a, b in pairs if a.epoch != b.epoch), None):
        found["epoch"].append(("at an epoch's end", edge[0], False))
        found["epoch"] += [("in an epoch's first step", edge[0], True)] * edge[1].backward
    if validation := _first_validation(steps, pairs):
        # A resume from the commit before it must still do it, and one from the commit after must have its effects.
        found["validation"].append(("at the first validation", validation[0], validation[1].backward))
        found["validation"] += [("a step past the first validation", validation[1], False)] * (
            validation[1] is not steps[-1]
        )
    if later := [a for a, _ in pairs if a.call != steps[0].call]:
        found["later-call"].append(("in a later protect() or fit", later[len(later) // 2], False))
    if inner := [a for a, b in pairs if b.backward]:
        taken = {entry.at for spots in found.values() for _, entry, _ in spots}
        free = [entry for entry in inner if entry.at not in taken] or inner  # so that it can share a run with those
        found["mid-step"].append(("in mid-step", free[len(free) // 3], True))
    planned = [
        Planned(place, where, PlantedFault(kind, entry.at, mid_step))
        for place in PLACES
        if place in places
        for where, entry, mid_step in found[place]
    ]
    one_call = steps[0].call == steps[-1].call  # then nothing says that the script has another
    missed = [place for place in PLACES if place in places and not found[place]]
    return planned, [
        Missed(place, _why_missed(place, steps, cut_short)) for place in missed if place != "later-call" or not one_call
    ]


def _first_validation(steps: Sequence[Entry], pairs: Sequence[_Pair]) -> _Pair | None:
    """The steps around the first validation. Evaluations that every step has, such as a teacher's, do not count."""
    usual = min(entry.evaluations for entry in steps)
    return next(((a, b) for a, b in pairs if b.evaluations > usual), None)


def _why_missed(place: str, steps: Sequence[Entry], cut_short: bool) -> str:
    if place == "mid-step":
        return "no step after the first called backward()"
    if place == "epoch" and all(entry.epoch is None for entry in steps):
        return "the script protects no ResumableLoader, so a drill sees no epochs"
    if not cut_short:
        return "the script ends with no step after one"
    length = steps[0].epoch_steps
    if place != "later-call" and length is not None and 2 * length + 2 > len(steps):
        # Two epochs, since what a resume gets wrong may show only at the next edge.
        what = "one" if place == "epoch" else "one that follows an epoch, if the script has that"
        return f"none came in {len(steps)} steps; --steps={2 * length + 2} reaches {what}"
    return f"none came in {len(steps)} steps; if the script has one, set --steps 2 or more beyond it"


def share_runs(faults: Collection[PlantedFault]) -> list[list[PlantedFault]]:
    """Share the faults among few runs, which take them in turn. A commit lies between any two faults of a run."""
    runs: list[list[PlantedFault]] = []
    for fault in sorted(set(faults), key=lambda fault: (fault.after, fault.mid_step)):
        if (run := next((run for run in runs if run[-1].after < fault.after), None)) is None:
            runs.append(run := [])
        run.append(fault)
    return runs
