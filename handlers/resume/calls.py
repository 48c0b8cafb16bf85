"""Which saved call of `protect`, or fit, is the one that the script is making now. Pure functions.

Order says nothing, since scripts skip what they have finished.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from safelaunch.errors import UsageError
from safelaunch.settings import Change
from safelaunch.text import some

DATA = "the data of "  # begins the name of a feature that may differ between ranks
SEED = "the seed"  # among the hints
_LABEL = re.compile(r"[._](name|id|tag|dir|path|folder|file|run)$")  # such a setting may be made up at each start

Difference = tuple[str, str, str]  # a feature's name, and its old and new text, which are empty for a digest


@dataclass(frozen=True)
class Identity:
    name: str | None
    features: dict[str, str]  # of the objects: shapes, hyperparameters, plain attributes and data
    rounds: dict[str, str]  # the variables of the loops around the call
    ranges: dict[str, str]  # what those loops go through
    hints: dict[str, str]  # the callers' arguments and the seed, which may also differ between starts of one call
    source: str  # a digest of the callers' files
    lines: tuple[int, ...]  # in them


@dataclass(frozen=True)
class SavedCall:
    number: int
    identity: Identity
    state: Literal["finished", "training", "unknown"]  # unknown: it stopped between steps, maybe after its last

    @property
    def label(self) -> str:
        return f"call-{self.number + 1}" if self.identity.name is None else self.identity.name


def choose(call: Identity, saved: Sequence[SavedCall], free: Sequence[SavedCall], relaunched: bool) -> SavedCall | None:
    """One of `free`, the saved calls that this start has not made yet, or None for a new call.

    With `relaunched` the user may have changed the script or its settings. Raises UsageError if it cannot be told.
    """
    if call.name is not None and (named := [found for found in free if found.label == call.name]):
        return named[0]
    # A run may get its names only now.
    free = [found for found in free if found.identity.name is None and (call.name is None or relaunched)]
    alike = [found for found in free if not _differing(found.identity.features, call.features)]
    placed = [found for found in free if _same_place(found.identity, call)]
    if both := [found for found in alike if found in placed]:
        return _by_hints(call, both)

    if len(alike) == 1:
        same_round = _same_round(alike[0].identity, call)
        # A script may resume from a line of its own, and a loop over what is left to do counts from 0 again.
        if alike[0].state == "training" and (same_round or _stands_out(alike[0], saved)):
            return alike[0]
        if alike[0].state == "unknown" and same_round:
            raise _cannot_tell("it is like the last one, but is made from another line", alike)
    if len(placed) == 1 and _is_the_only_one_there(placed[0], call, saved, relaunched):
        return placed[0]
    if unfinished := [found for found in free if found.state == "training"]:
        raise _cannot_tell(f"it is not the one that was in training ({changes(unfinished[0].identity, call)})", free)
    return None


def _differing(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A feature of the data is left out where it is not known."""
    both = [name for name in {**then, **now} if (name in then and name in now) or not name.startswith(DATA)]
    return [name for name in both if then.get(name) != now.get(name)]


def _same_round(then: Identity, now: Identity) -> bool:
    return all(now.rounds.get(name, value) == value for name, value in then.rounds.items())


def _same_place(then: Identity, now: Identity) -> bool:
    return _same_round(then, now) and (then.source != now.source or then.lines == now.lines)


def _stands_out(found: SavedCall, saved: Sequence[SavedCall]) -> bool:
    others = [other.identity.features for other in saved if other is not found]
    return bool(others) and all(_differing(other, found.identity.features) for other in others)


def _is_the_only_one_there(found: SavedCall, call: Identity, saved: Sequence[SavedCall], relaunched: bool) -> bool:
    """Whether a call from the same line and round is `found`, though its objects have changed."""
    if any(_same_place(other.identity, call) for other in saved if other is not found):
        return False  # a library's loop makes the calls, as in a search over hyperparameters
    if found.identity.rounds:
        return found.state == "training" or not _differing(found.identity.ranges, call.ranges)
    only_labels = all(map(is_label, _differing(found.identity.features, call.features)))
    return found.state != "finished" or relaunched or len(saved) > 1 or only_labels


def _by_hints(call: Identity, candidates: Sequence[SavedCall]) -> SavedCall:
    left = set(range(len(candidates)))
    for name, value in call.hints.items():
        left &= {n for n, found in enumerate(candidates) if found.identity.hints.get(name) == value} or left
    if len(left) != 1:
        raise _cannot_tell("it looks just like several", candidates)
    return candidates[left.pop()]


def differences(then: Identity, now: Identity) -> list[Difference]:
    old, new = {**then.rounds, **then.features}, {**now.rounds, **now.features}
    return [
        (name, "", "") if name.startswith("the ") else (name, old.get(name, "absent"), new.get(name, "absent"))
        for name in _differing(old, new)
    ]


def changes(then: Identity, now: Identity) -> str:
    """What differs, in words. Empty if nothing does."""
    told = [str(Change.of(*difference, "script")) for difference in differences(then, now)]
    return some(told or ["it is made from another line"] * (not _same_place(then, now)), 5, "; ")


def is_label(name: str) -> bool:
    """Whether the setting of this name only says where something goes, or what it is called."""
    return _LABEL.search(name) is not None


def _cannot_tell(why: str, candidates: Sequence[SavedCall]) -> UsageError:
    labels = [
        f'"{found.label}"' + "".join(f", where {name} was {value}" for name, value in found.identity.rounds.items())
        for found in candidates
    ]
    return UsageError(
        f"safelaunch cannot tell which saved call of protect(), or fit, this is: {why}. Nothing has been changed. "
        'Name each call, as in protect("fold-2", ...) or SafeLaunchCallback("fold-2"), and launch again. '
        f"The saved ones answer to {some(labels, 12, '; ')}"
    )
