"""What a drill's runs say about a script. Pure functions of what the ranks wrote down."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from safelaunch.drill import GENERATORS, UNPROTECTED, Entry, Part
from safelaunch.text import some

_ROUNDING = 0.01  # of what a step changes

Place = tuple[int, int]  # a step and a rank


@dataclass(frozen=True)
class Difference:
    step: int
    rank: int
    owner: str  # the first object that differs
    part: str
    others: tuple[str, ...] = ()  # the other objects that differ by then
    rounding: bool = False

    def __str__(self) -> str:
        name = _quoted(self.owner)
        also = f", and so {'does' if len(self.others) == 1 else 'do'} {some(self.others)}" if self.others else ""
        return f"after step {self.step}, {name} differs on rank {self.rank}, first in {self.part}{also}"


def _quoted(owner: str) -> str:
    return owner if owner == GENERATORS or owner.startswith(UNPROTECTED) else f"`{owner}`"


def states(run: Sequence[Entry]) -> dict[Place, Mapping[str, Part]]:
    """Where a step was done twice, the second time counts."""
    return {(entry.step, entry.rank): entry.parts for entry in run if entry.event == "step"}


def _differing(ours: Mapping[str, Part], theirs: Mapping[str, Part]) -> dict[str, Part]:
    both = {**theirs, **ours}
    return {
        name: part
        for name, part in both.items()
        if name not in ours or name not in theirs or ours[name].digest != theirs[name].digest
    }


def noise(first: Sequence[Entry], second: Sequence[Entry]) -> set[str]:
    """Plain values that differ between undisturbed runs, as times and paths do. They say nothing about a resume."""
    ours, theirs = states(first), states(second)
    return {
        name
        for place in ours.keys() & theirs.keys()
        for name, part in _differing(ours[place], theirs[place]).items()
        if not part.tensor and part.owner != GENERATORS
    }


def first_difference(reference: Sequence[Entry], run: Sequence[Entry], ignored: Collection[str]) -> Difference | None:
    ours, theirs = states(reference), states(run)
    regroups = any(entry.regroups for entry in run)
    rounding: Difference | None = None
    for place in sorted(ours.keys() & theirs.keys()):
        differing = _differing(ours[place], theirs[place]).items()
        # Rounding grows with each step, so from then on only what it cannot touch is compared.
        if found := {name: part for name, part in differing if name not in ignored and (part.steady or not rounding)}:
            before = ours.get((place[0] - 1, place[1]), {})
            if not regroups or not all(
                _is_rounding(before.get(name), ours[place].get(name), theirs[place].get(name)) for name in found
            ):
                return _describe(place, found)
            rounding = _describe(place, found, rounding=True)
    return rounding


def _describe(place: Place, found: Mapping[str, Part], rounding: bool = False) -> Difference:
    """A plain value is likelier to be the cause than a tensor, which follows from all the rest."""
    names = sorted(found, key=lambda name: (found[name].owner == GENERATORS, found[name].tensor))
    owners = list(dict.fromkeys(found[name].owner for name in names))
    others = tuple(_quoted(owner) for owner in owners[1:])
    return Difference(*place, owners[0], names[0], others, rounding)


def _is_rounding(before: Part | None, ours: Part | None, theirs: Part | None) -> bool:
    if ours is None or theirs is None or not ours.values or len(ours.values) != len(theirs.values):
        return False
    moved = _distance(ours.values, before.values) if before is not None else 0.0
    return _distance(ours.values, theirs.values) <= max(
        _ROUNDING * moved, 4 * ours.epsilon * max(map(abs, ours.values))
    )


def _distance(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return max((abs(a - b) for a, b in zip(ours, theirs, strict=False)), default=0.0)


def restore_difference(run: Sequence[Entry]) -> Difference | None:
    """Whether the tensors came back as this very run had committed them, which needs no determinism."""
    committed: dict[Place, Mapping[str, Part]] = {}
    for entry in run:
        place = entry.step, entry.rank
        if entry.event == "step":
            committed[place] = entry.parts
        elif entry.event == "protected" and place in committed:
            both = _differing(committed[place], entry.parts)
            if found := {name: part for name, part in both.items() if part.tensor and name in entry.parts}:
                return _describe(place, found)
    return None


@dataclass(frozen=True)
class Finding:
    fault: str
    verdict: str  # "exact", "rounding", "inexact", "unknown" or "failed"
    detail: str = ""
    seconds: float | None = None  # from the fault to the next finished step
    steps_lost: int | None = None


def judge(
    fault: str, reference: Sequence[Entry], run: Sequence[Entry], ignored: Collection[str], deterministic: bool
) -> Finding:
    struck = next((entry for entry in run if entry.event == "fault"), None)
    if struck is None:
        return Finding(fault, "failed", "the run ended before the fault")
    restores = [entry for entry in run if entry.event == "protected" and entry.time > struck.time]
    if not restores:
        return Finding(
            fault,
            "failed",
            "the job did not restart; does the script catch the exception?"
            if fault == "exception"
            else "the job did not restart",
        )
    firsts = {e.rank: e.time for e in reversed(run) if e.event == "step" and e.time > restores[0].time}
    seconds = max(firsts.values()) - struck.time if firsts else None
    lost = max(0, struck.step - restores[-1].step)
    if not restores[-1].step:
        return Finding(fault, "failed", "nothing was saved, and the job started again from step 0", seconds, lost)
    ends = [max(states(found), default=(0, 0))[0] for found in (run, reference)]
    if (difference := restore_difference(run)) is not None:
        return Finding(fault, "inexact", f"the restore is wrong: {difference}", seconds, lost)
    if deterministic and (difference := first_difference(reference, run, ignored)) is not None:
        return Finding(fault, "rounding" if difference.rounding else "inexact", str(difference), seconds, lost)
    if ends[0] != ends[1]:
        detail = f"the run ended after step {ends[0]}, and the undisturbed one after step {ends[1]}"
        return Finding(fault, "inexact", detail, seconds, lost)
    return Finding(fault, "exact" if deterministic else "unknown", "", seconds, lost)
