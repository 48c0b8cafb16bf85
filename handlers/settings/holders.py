"""The settings in protected data, and in the state of objects such as a gradient scaler."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
from typing import Any

import torch

from safelaunch.settings import Change

from ..resume.identity import is_stamp
from ..state.kinds import has_state_dict
from .values import ABSENT, Place, Values, assign, label, leaves, look_up, plain, refusal, same, show

_MOST_VALUES = 512  # every commit copies them
_DOUBT = "or it is a setting: the checkpoint did not record which. To change it, set it after protect()"
_NEVER_TRAINED = ("growth_factor", "backoff_factor", "growth_interval", "patience")


class SettingsHolder:
    """Make it before its target is restored. `slot` is the name of the slot that saves the target."""

    def __init__(self, name: str, target: Any, slot: str) -> None:
        self.name, self.slot, self._target = name, slot, target
        self._given: Values = {}
        with contextlib.suppress(Exception):  # an odd object has no settings, and must not stop a healthy script
            found = (leaf for leaf in leaves(self._state()) if _is_setting(*leaf))
            self._given = {place: copy.copy(value) for place, value in itertools.islice(found, _MOST_VALUES)}
        self.built: Values = {place: plain(value) for place, value in self._given.items()}

    def _state(self) -> Any:
        return self._target.state_dict() if has_state_dict(self._target) else self._target

    def infer(self, known: dict[str, Any]) -> tuple[Values, list[Change]]:
        """After the restore of a checkpoint that recorded no settings: what they were, as far as can be told.

        Also returns the values that differ and may be either settings or progress. They stay.
        """
        then, state, doubtful = dict(self.built), self._state() if self.built else None, []
        for place, new in self.built.items():
            saved = plain(look_up(state, place))
            if place[-1] in _NEVER_TRAINED and has_state_dict(self._target):
                then[place] = saved
            elif label(self.name, place) in known:
                then[place] = known[label(self.name, place)]
            elif new and new not in (-1, math.inf, -math.inf) and not same(saved, new):  # else it is a counter's start
                doubtful.append(Change.of(label(self.name, place), show(saved), show(new), "progress", _DOUBT))
        return then, doubtful if not has_state_dict(self._target) else []

    def settle(self, then: Values, take: bool) -> tuple[list[Change], Values]:
        """After the restore: merge what was built `then`, what was saved and what is built now.

        Returns the differences, and the settings that are in force.
        """
        differing = [place for place, new in self.built.items() if not same(then.get(place, ABSENT), new)]
        changes, in_force, taken = [], dict(self.built), []
        state = self._state() if differing else None
        for place in differing:
            old, new, saved = then.get(place, ABSENT), self.built[place], look_up(state, place)
            texts = label(self.name, place), show(old), show(new)
            if (old is ABSENT and saved is not ABSENT) or same(plain(saved), new):
                continue  # it was not recorded, or the script has loaded the same progress from a file of its own
            if not same(plain(saved), old) or look_up(state, place[:-1]) is ABSENT:
                changes.append(Change.of(*texts, "progress", f"it has reached {show(plain(saved))}"))
            elif take:
                changes.append(Change.of(*texts, "taken"))
                taken.append(place)
            else:
                changes.append(Change.of(*texts, "kept"))
                in_force[place] = old
        if taken:
            self._take(state, taken)
        return changes, in_force

    def _take(self, state: Any, places: list[Place]) -> None:
        try:
            for place in places:
                assign(state, place, self._given[place])
            if state is not self._target:
                self._target.load_state_dict(state)
        except Exception as error:
            raise refusal(self.name, f"it refused the new values ({type(error).__name__}: {error})") from error


def _is_setting(place: Place, value: Any) -> bool:
    if not place or isinstance(value, torch.Tensor) or str(place[-1]).startswith("_"):
        return False
    if isinstance(value, list | tuple) and any(isinstance(item, torch.Tensor) for item in value[:1]):
        return False
    # A run's id or starting time is protected just so that the first one stays.
    return plain(value) is not ABSENT and not is_stamp(str(place[-1]), value)
