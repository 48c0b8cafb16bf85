"""Which checkpoints a run keeps, and why. Pure: the caller has read the storage."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

OTHERS = 2  # rescues, and saves for a signal, for a change of nodes or at the end
CUT_OFF = "cut off"


@dataclass(frozen=True)
class Candidate:
    """What is known of one checkpoint's folder."""

    name: str
    state: str = "published"  # or "unpublished", "damaged", or "unknown" if the storage gave an error
    reason: str = ""
    due: bool = False  # as in `Manifest`
    earlier: tuple[str | None, ...] = ()
    milestone: bool = False  # and not released
    pinned: bool = False
    abandoned: str | None = None  # the cause of the turn that left it behind, or CUT_OFF
    place: tuple[int, int] | None = None  # its call of `protect`, and its step


def retained(candidates: Iterable[Candidate], keep: int) -> dict[str, str]:
    """The reason for each that stays, by name. `candidates` are newest first, and `keep` is --keep-checkpoints."""
    kept: dict[str, str] = {}
    counts: Counter[str] = Counter()
    unknown = last_due = None
    for found in candidates:
        series = _series(found)
        counts.update(series)
        if "due" in series:  # a step that was saved while its periodic checkpoint was on its way counts once
            counts["due"] -= found.place is not None and found.place == last_due
            last_due = found.place
        recent = next((name for name in series if counts[name] <= (OTHERS if name == "other" else keep)), None)
        if unknown is not None:
            kept[found.name] = f"{unknown} may build on it"
        elif (why := _for_good(found) or recent) is not None:
            kept[found.name] = why
        if found.state == "unknown":
            unknown = found.name
        if found.name in kept:
            for name in filter(None, found.earlier):
                kept.setdefault(name, f"{found.name} builds on it")
    return kept


def _for_good(found: Candidate) -> str | None:
    if found.pinned:
        return "pinned"
    if found.milestone:
        return "milestone"
    if found.state in ("damaged", "unknown"):  # someone may want to look at it
        return found.state
    return "left by --resume-from" if found.abandoned == "flag" and found.state == "published" else None


def _series(found: Candidate) -> tuple[str, ...]:
    """The series that it belongs to. A checkpoint is only ever pushed out by newer ones of its own series.

    One that was saved in place of a periodic one is kept as long as that would have been, and yet pushes none out.
    """
    if found.state != "published" or found.abandoned in (CUT_OFF, "flag"):
        return ()
    if found.abandoned is not None:
        return ("rewound",)
    own = found.reason if found.reason in ("periodic", "milestone", "requested") else "other"
    series = () if found.milestone and own != "periodic" else (own,)
    return (*series, "due") if found.due or found.reason in ("periodic", "fork") else series
