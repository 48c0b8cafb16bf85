"""What a drill's runs say about a script. Pure functions of what the ranks wrote down."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from safelaunch.drill import GENERATORS, IMPORTS, INPUTS, UNPROTECTED, Entry, Part, PlantedFault, Step
from safelaunch.text import some

_ROUNDING = 0.01  # of what a step changes
_COMPARED = ("batch", "step")
# Two runs need not both have these: a library may not be loaded yet, or a module not be watched yet.
_OPTIONAL = (GENERATORS, INPUTS, IMPORTS)

Place = tuple[Step, str, int]  # with the event and the rank


@dataclass(frozen=True)
class Difference:
    step: int
    rank: int
    owner: str  # the first object that differs
    part: str
    others: tuple[str, ...] = ()  # the other objects that differ by then
    rounding: bool = False
    call: int = 0

    def __str__(self) -> str:
        verb = "differ" if self.owner == GENERATORS else "differs"
        one = len(self.others) == 1 and GENERATORS not in self.others
        also = f", and so {'does' if one else 'do'} {some(self.others)}" if self.others else ""
        at = Step(self.call, self.step)
        return f"after {at}, {_quoted(self.owner)} {verb} on rank {self.rank}, first in {self.part}{also}"


def _quoted(owner: str) -> str:
    return owner if owner in _OPTIONAL or owner.startswith(UNPROTECTED) else f"`{owner}`"


def states(run: Sequence[Entry]) -> dict[Place, Mapping[str, Part]]:
    """The run's state at each step and rank. Where a step was done twice, the second time counts."""
    return {_place(entry): entry.parts for entry in run if entry.event in _COMPARED}


def _place(entry: Entry) -> Place:
    return entry.at, entry.event, entry.rank


def steps_of(run: Sequence[Entry]) -> list[Step]:
    return sorted({entry.at for entry in run if entry.event in _COMPARED})


def _pairs(reference: Sequence[Entry], run: Sequence[Entry]) -> Iterator[tuple[Entry, Mapping[str, Part]]]:
    """Each of the run's steps, also one that it did again later, with the reference's state there."""
    ours = states(reference)
    both = [entry for entry in run if entry.event in _COMPARED and _place(entry) in ours]
    return ((entry, ours[_place(entry)]) for entry in sorted(both, key=_place))


def _differing(ours: Mapping[str, Part], theirs: Mapping[str, Part]) -> dict[str, Part]:
    return {
        name: part
        for name, part in {**theirs, **ours}.items()
        if (
            ours[name].digest != theirs[name].digest if name in ours and name in theirs else part.owner not in _OPTIONAL
        )
    }


def named_by(key: str, run: Sequence[Entry]) -> set[str]:
    """The parts that a key of --ignore names: it is a part's whole name, or some of its dotted pieces."""
    return {name for parts in states(run).values() for name in parts if f".{key}." in f".{name}."}


def noise(first: Sequence[Entry], second: Sequence[Entry]) -> set[str]:
    """Plain values that differ between undisturbed runs, as times and paths do. They say nothing about a resume."""
    return {
        name
        for entry, ours in _pairs(first, second)
        for name, part in _differing(ours, entry.parts).items()
        if not part.tensor and part.owner != GENERATORS
    }


def _first_parts(event: str, run: Sequence[Entry]) -> dict[int, Mapping[str, Part]]:
    return {entry.rank: entry.parts for entry in reversed(run) if entry.event == event}


def _changes(event: str, first: Sequence[Entry], second: Sequence[Entry]) -> dict[str, tuple[str, str]]:
    """Between the ranks' first entries of this event: the parts that differ, with their two digests."""
    ours, theirs = _first_parts(event, first), _first_parts(event, second)
    return {
        name: (ours[rank][name].digest, theirs[rank][name].digest)
        for rank in sorted(ours.keys() & theirs.keys())
        for name in _differing(ours[rank], theirs[rank])
    }


def drawn_at_import(stock: Sequence[Entry], ours: Sequence[Entry]) -> set[str]:
    """Generators that differ before training begins. A preloaded library draws before the seeding, and not after."""
    return set(_changes("call", stock, ours))


def other_imports(stock: Sequence[Entry], ours: Sequence[Entry]) -> dict[str, tuple[str, str]]:
    """The modules that two runs took from different files, with the files."""
    return {name: files for name, files in _changes("imports", stock, ours).items() if name != "sitecustomize"}


def first_difference(reference: Sequence[Entry], run: Sequence[Entry], ignored: Collection[str]) -> Difference | None:
    regroups = any(entry.regroups for entry in run) and any(entry.event == "fault" for entry in run)
    rounding: Difference | None = None
    before: dict[Place, Mapping[str, Part]] = {}
    known = states(reference)
    for one, following in itertools.pairwise(sorted(known, key=lambda place: (place[1:], place[0]))):
        before[following] = known[one] if one[1:] == following[1:] else {}
    for entry, ours in _pairs(reference, run):
        differing = _differing(ours, entry.parts).items()
        # Rounding grows with each step, so from then on only what it cannot touch is compared.
        if found := {name: part for name, part in differing if name not in ignored and (part.steady or not rounding)}:
            earlier = before.get(_place(entry), {})
            if not regroups or not all(
                _is_rounding(earlier.get(name), ours.get(name), entry.parts.get(name)) for name in found
            ):
                return _describe(entry, found)
            rounding = _describe(entry, found, rounding=True)
    return rounding


def _describe(entry: Entry, found: Mapping[str, Part], rounding: bool = False) -> Difference:
    """Name the likeliest cause among the differing parts: a plain value before a tensor, which follows from it."""
    names = sorted(found, key=lambda name: (found[name].owner in _OPTIONAL, found[name].tensor))
    owners = list(dict.fromkeys(found[name].owner for name in names))
    others = tuple(_quoted(owner) for owner in owners[1:])
    return Difference(entry.step, entry.rank, owners[0], names[0], others, rounding, entry.call)


def _is_rounding(before: Part | None, ours: Part | None, theirs: Part | None) -> bool:
    if ours is None or theirs is None or not ours.values or len(ours.values) != len(theirs.values):
        return False
    moved = _distance(ours.values, before.values) if before is not None else 0.0
    return _distance(ours.values, theirs.values) <= max(
        _ROUNDING * moved, 4 * ours.epsilon * max(map(abs, ours.values))
    )


def _distance(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return max((abs(a - b) for a, b in zip(ours, theirs, strict=False)), default=0.0)


def other_course(reference: Sequence[Entry], run: Sequence[Entry], theirs: str = "the undisturbed one") -> str | None:
    """A description of the steps that the run left out or added. None if it took the reference's."""
    wanted, taken = steps_of(reference), steps_of(run)
    if wanted[-1:] != taken[-1:]:
        ends = [f"after {steps[-1]}" if steps else "with no step" for steps in (taken, wanted)]
        return f"the run ended {ends[0]}, and {theirs} {ends[1]}"
    if odd := sorted({*wanted} ^ {*taken}):
        return f"the run {'left out' if odd[0] in wanted else 'took'} {odd[0]}, unlike {theirs}"
    return None


def weights_match(reference: Sequence[Entry], run: Sequence[Entry]) -> bool | None:
    """Whether the runs end at one step, with equal weights at each that both took. None if no weights are protected."""
    pairs = [(ours, entry.parts) for entry, ours in _pairs(reference, run)]
    if not any(part.weight for parts in states(reference).values() for part in parts.values()):
        return None
    differ = any(part.weight for pair in pairs for part in _differing(*pair).values())
    return not differ and steps_of(reference)[-1:] == steps_of(run)[-1:]


def restore_difference(run: Sequence[Entry], ignored: Collection[str] = ()) -> Difference | None:
    """The first tensor that a restore did not give back as this same run had committed it. It needs no determinism."""
    # A fit commits a step again after a validation and at an epoch's end, and those commits are not noted.
    steps = sorted({entry.at: entry for entry in run if entry.event == "step"}.items())
    plain = {at for (at, a), (_, b) in itertools.pairwise(steps) if (a.call, a.epoch, 0) == _course(b)}
    committed: dict[tuple[Step, int], Mapping[str, Part]] = {}
    for entry in run:
        place = entry.at, entry.rank
        if entry.event == "step":
            committed[place] = entry.parts
        elif entry.event == "protected" and place in committed and (not entry.fit or entry.at in plain):
            both = _differing(committed[place], entry.parts).items()
            if found := {n: part for n, part in both if part.tensor and n in entry.parts and n not in ignored}:
                return _describe(entry, found)
    return None


def _course(entry: Entry) -> tuple[int, int | None, int]:
    return entry.call, entry.epoch, entry.evaluations


@dataclass(frozen=True)
class DrillFinding:
    fault: str
    verdict: str  # "exact", "rounding", "inexact", "unknown" or "failed"
    detail: str = ""
    seconds: float | None = None  # from the fault to the next finished step
    steps_lost: int | None = None
    weights_match: bool | None = None  # bit for bit, with the baseline's
    place: str = "commit"
    where: str = ""
    after: Step | None = None
    difference: Difference | None = None
    cause: str = ""  # of an inexact verdict: "resume", "restore", or "launcher" if it differs with no fault too
    said: tuple[str, ...] = ()  # the job's own lines about a resume that is not exact
    other_steps: bool = False  # the run left out steps, or took more


@dataclass(frozen=True)
class References:
    baseline: Sequence[Entry]  # under torchrun
    undisturbed: Sequence[Entry]  # under the agent, where a fit has more state to compare
    ignored: Collection[str] = ()
    deterministic: bool = True


def judge_launcher(references: References, run: Sequence[Entry]) -> DrillFinding:
    """Whether a run under the agent is the baseline's."""
    baseline = references.baseline
    found = DrillFinding("none", "exact", weights_match=weights_match(baseline, run), place="none")
    if not references.deterministic:
        return dataclasses.replace(found, verdict="unknown", weights_match=found.weights_match or None)
    difference = first_difference(baseline, run, {*references.ignored, *drawn_at_import(baseline, run)})
    imports = [
        f"{name} is imported from {ours}, and under torchrun from {theirs}"
        for name, (theirs, ours) in other_imports(baseline, run).items()
        if name not in references.ignored
    ]
    details = [*imports[:1], *filter(None, [difference or other_course(baseline, run, "torchrun's")])]
    if not details:
        return found
    detail = "; ".join(map(str, details))
    return dataclasses.replace(found, verdict="inexact", detail=detail, difference=difference, cause="launcher")


def judge(faults: Sequence[PlantedFault], references: References, run: Sequence[Entry]) -> list[DrillFinding]:
    """A finding for each fault of the run. In a run with several, a difference counts against all of them."""
    struck = [entry for entry in run if entry.event == "fault"]
    order = steps_of(references.undisturbed)
    recoveries = [_recovery(fault, entry, run, order) for fault, entry in itertools.zip_longest(faults, struck)]
    verdict = _verdict(references, run)
    return [
        found
        if found.verdict == "failed"
        else dataclasses.replace(
            verdict, fault=found.fault, after=found.after, seconds=found.seconds, steps_lost=found.steps_lost
        )
        for found in recoveries
    ]


def _recovery(fault: PlantedFault, struck: Entry | None, run: Sequence[Entry], order: Sequence[Step]) -> DrillFinding:
    failed = DrillFinding(fault.kind, "failed", after=fault.after)
    if struck is None:
        return dataclasses.replace(failed, detail="the run ended before the fault")
    restart = next((entry.time for entry in run if entry.event == "start" and entry.time > struck.time), None)
    if restart is None:
        question = "; does the script catch the exception?" if fault.kind == "exception" else ""
        return dataclasses.replace(failed, detail=f"the job did not restart{question}")
    firsts = {entry.rank: entry for entry in reversed(run) if entry.event == "step" and entry.time > restart}
    if not firsts:
        return DrillFinding(fault.kind, "exact", after=fault.after)
    seconds = max(entry.time for entry in firsts.values()) - struck.time
    again = min(entry.at for entry in firsts.values())
    lost = sum(again <= step <= struck.at for step in order)
    if again <= order[0]:
        detail = "nothing was saved, and the job started again from step 0"
        return dataclasses.replace(failed, detail=detail, seconds=seconds, steps_lost=lost)
    return DrillFinding(fault.kind, "exact", "", seconds, lost, after=fault.after)


def _verdict(references: References, run: Sequence[Entry]) -> DrillFinding:
    undisturbed, ignored, weights = references.undisturbed, references.ignored, weights_match(references.baseline, run)
    weights = weights if references.deterministic else weights or None

    def finding(verdict: str, detail: str = "", difference: Difference | None = None, cause: str = "") -> DrillFinding:
        found = DrillFinding("", verdict, detail, weights_match=weights, difference=difference, cause=cause)
        return dataclasses.replace(found, other_steps=other_course(undisturbed, run) is not None)

    if (difference := restore_difference(run, ignored)) is not None:
        return finding("inexact", f"the restore is wrong: {difference}", difference, "restore")
    difference = first_difference(undisturbed, run, ignored) if references.deterministic else None
    if difference is not None and not difference.rounding:
        return finding("inexact", str(difference), difference, "resume")
    if (detail := other_course(undisturbed, run)) is not None:
        return finding("inexact", detail, cause="resume")
    if judge_launcher(references, undisturbed).verdict == "inexact":
        return finding("inexact", "it goes as the run with no fault does, and not as torchrun's", cause="launcher")
    if difference is not None:
        return finding("rounding", str(difference), difference)
    return finding("exact" if references.deterministic else "unknown")
