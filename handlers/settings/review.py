"""The settings of one call of `protect`: what its commits record, and how they compare with its checkpoint's.

A checkpoint records the settings that are in force in it, as they were built. Taking new ones is a function of that
record, the saved state and the script, and leaves no other trace. So it has the same result however often the same
checkpoint is resumed, and finds nothing left to do in a later one.
"""

from __future__ import annotations

import ast
import contextlib
import pickle
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from safelaunch import command_line
from safelaunch.saved import NOTES, Saved
from safelaunch.settings import Change, SettingsChanged

from ..data.loader import BareLoaderSlot, LoaderSlot
from ..resume.calls import Difference, is_label
from ..slots.base import Slot, StatefulSlot
from ..slots.optimizer_slot import OptimizerSlot
from ..slots.value_slot import ValueSlot
from .data import BATCHES, loader_facts
from .holders import SettingsHolder
from .schedule import Driver, OptimizerSchedule, drives
from .values import ABSENT, Place, Values, label, plain

SETTINGS = "settings"  # in a commit's notes
_COMMAND = "the command line"
_GUESS = "as the checkpoint has it, which did not record whether training had set it"


@dataclass(frozen=True)
class Surroundings:
    """What is known of a call before its objects are looked at."""

    command: tuple[str, ...] = ()
    take: bool = False  # --take-new-settings
    described: Mapping[str, str] = field(default_factory=dict)  # the features of the saved call
    differences: Sequence[Difference] = ()  # from those of this one
    is_last: bool = True  # False if later calls have been saved, and this one is only passed through
    # A framework adds these:
    holders: Sequence[SettingsHolder] = ()
    facts: Mapping[str, str] = field(default_factory=dict)


class SchedulerList:
    """A protected object whose state is a list of its members' states."""

    def members(self) -> list[Any]:
        raise NotImplementedError


@dataclass
class _Recorded:
    """Checkpoints store its fields, so they are part of the format."""

    command: tuple[str, ...] = ()
    values: dict[str, Values] = field(default_factory=dict)  # by object: those that a checkpoint restores
    facts: dict[str, str] = field(default_factory=dict)  # those that it does not
    origins: dict[str, bytes | None] = field(default_factory=dict)  # by optimizer
    guessed: set[tuple[str, Place]] = field(default_factory=set)  # read off a checkpoint that recorded no settings


class Review:
    """Make it before the slots are restored."""

    def __init__(self, slots: Sequence[Slot], surroundings: Surroundings) -> None:
        self._slots, self._given = {slot.name: slot for slot in slots}, surroundings
        self._schedules, self._holders = _schedules_and_holders(slots)
        self._holders += surroundings.holders
        now = self._now = _Recorded(surroundings.command, facts=dict(surroundings.facts))
        for schedule in self._schedules:
            now.values |= schedule.built
            now.facts |= schedule.facts
            now.origins[schedule.name] = schedule.origin
        now.values.update((holder.name, holder.built) for holder in self._holders)
        for slot in slots:
            if isinstance(slot, LoaderSlot | BareLoaderSlot):
                loader = slot.tracker.passes.loader if isinstance(slot, LoaderSlot) else slot.target
                now.facts |= loader_facts(slot.name, loader)
        self._then: _Recorded | None = None
        self._changes: list[Change] = []
        self._amended: dict[str, Any] = {}
        self._step = 0
        self._resized = self._quiet = self._tells_command = False
        self.record = self._pack()

    def _pack(self) -> bytes:
        return zlib.compress(pickle.dumps(vars(self._now), 5))

    def add_facts(self, facts: Mapping[str, str]) -> None:
        """Settings that no checkpoint restores, and that a framework learns only after the restore."""
        self._now.facts |= facts
        self.record = self._pack()

    def restore(self, saved: Saved, rank: int, restore: Callable[[Saved], None]) -> None:
        """Call `restore` so that the settings which are to be in force come back. Raises UsageError."""
        reader = saved.reader
        source = rank if rank < reader.manifest.world_size else 0
        source = reader.facts.donors.get(source, source)  # the record must be the one that goes with the state
        own = saved.own if source == rank else pickle.loads(reader.record(source).own)
        data = own.get(NOTES, {}).get(SETTINGS)
        then = self._then = _Recorded(**_known_fields(data)) if data else _Recorded()
        # What another rank built may differ without any change.
        self._step, self._resized, self._quiet = reader.manifest.step, saved.resized, rank not in (0, source)
        self._tells_command = self._given.is_last
        known = None if data else _literals(self._given.described)
        for schedule in self._schedules:
            if saved.kinds.get(schedule.name) == OptimizerSlot.kind:  # or else the restore says what does not fit
                self._settle_schedule(schedule, then, saved, known)
        restore(saved)
        for holder in (holder for holder in self._holders if holder.slot in saved.kinds):
            old, doubtful = (then.values.get(holder.name, holder.built), []) if known is None else holder.infer(known)
            changes, self._now.values[holder.name] = holder.settle(old, self._given.take)
            self._changes += changes + doubtful
            if any(found.verdict == "taken" for found in changes):
                self._amended[holder.slot] = self._slots[holder.slot].capture()
        self.amend(saved)
        self.record = self._pack()

    def _settle_schedule(
        self, schedule: OptimizerSchedule, then: _Recorded, saved: Saved, known: dict[str, Any] | None
    ) -> None:
        stand, name, now = schedule.read(saved), schedule.name, self._now
        if known is None:
            old = {owner: dict(then.values.get(owner, built)) for owner, built in schedule.built.items()}
            for place in schedule.trained(stand, old):
                if (name, place) in then.guessed and place in schedule.built[name]:
                    old[name][place] = schedule.built[name][place]  # so it was no setting that had changed
        else:
            old = schedule.infer(stand, known)
        if self._given.take:
            if known is not None:
                schedule.check_inferred(stand, old)
            stirred = known is not None or bool(self._others())
            changes, merged = schedule.take(old, then.facts, then.origins.get(name), stand, stirred)
            if merged is not None:
                self._amended.update((slot, saved.shared[slot]) for slot in schedule.amend(saved, merged))
            self._changes += changes
            return
        differing, changes = schedule.differing(old, stand), schedule.kept(old, stand)
        for (owner, place), found in zip(differing, changes, strict=True):
            if is_guess := owner == name and (known is not None or (owner, place) in then.guessed):
                now.guessed.add((owner, place))
            self._changes.append(replace(found, note=_GUESS) if is_guess and not schedule.drivers else found)
        if differing:
            for owner, built in schedule.built.items():
                absent = {place for other, place in differing if other == owner} - old[owner].keys()
                now.values[owner] = {p: old[owner].get(p, value) for p, value in built.items() if p not in absent}
            is_remade = any(then.facts.get(fact, text) != text for fact, text in schedule.facts.items())
            now.origins[name] = None if is_remade else then.origins.get(name)

    def amend(self, saved: Saved) -> None:
        """Put the settings that were taken into another reading of the same checkpoint."""
        saved.shared.update(self._amended)

    def _others(self) -> list[Change]:
        """The differences in all that no checkpoint restores."""
        then, now = self._then, self._now
        if then is None:
            return []
        found = {}
        if then.command and now.command and then.command != now.command:
            found[_COMMAND] = Change(_COMMAND, *command_line.differences(then.command, now.command), "script")
        for name, new in now.facts.items():
            if (old := then.facts.get(name, new)) != new and not (self._resized and name.startswith(BATCHES)):
                is_digest = name.startswith("the code ")
                found[name] = Change(name, "", "", "script") if is_digest else Change.of(name, old, new, "script")
        for name, old, new in self._given.differences:
            if name not in found and not self._covers(name, old, new):
                found[name] = Change.of(name, old, new, "script")
        return list(found.values())

    def _covers(self, feature: str, old: str, new: str) -> bool:
        """Whether a feature of the call's identity is among the values here, which know what is in force."""
        whole = [name for schedule in self._schedules for name in schedule.built]
        whole += [name for name, slot in self._slots.items() if isinstance(slot, ValueSlot)]
        if feature.startswith(tuple(f"{name}." for name in whole)):
            return True
        if feature in whole and self._then is not None and self._then.facts:
            return True  # its class is among the facts
        for holder in (holder for holder in self._holders if feature.startswith(f"{holder.name}.")):
            if any(f"{label(holder.name, place)}.".startswith(f"{feature}.") for place in holder.built):
                return True
            if any(c.name.startswith(f"{holder.name}.") and (c.old, c.new) == (old, new) for c in self._changes):
                return True  # its state has the attribute under another name
        return False

    def message(self, call: int) -> SettingsChanged | None:
        changes = tuple(c for c in (*self._changes, *self._others()) if self._tells_command or c.name != _COMMAND)
        return SettingsChanged(call, self._step, changes) if changes and not self._quiet else None

    def _new_in_force(self) -> list[str]:
        return [found.name for found in (*self._changes, *self._others()) if found.verdict in ("taken", "script")]

    def alters_run(self) -> bool:
        """Whether the run is known to go on otherwise than it would have."""
        bearing = [name for name in self._new_in_force() if name != _COMMAND and not is_label(name)]
        return bool(bearing) and self._given.is_last and not self._quiet

    def excuses_inputs(self) -> bool:
        """Whether the user has asked for new settings that may give the next step other inputs."""
        optimizing = tuple(f"{name}." for schedule in self._schedules for name in schedule.built)
        return self._given.take and any(not name.startswith(optimizing) for name in self._new_in_force())


def _schedules_and_holders(slots: Sequence[Slot]) -> tuple[list[OptimizerSchedule], list[SettingsHolder]]:
    candidates, holders = [], []
    for slot in slots:
        if isinstance(slot, ValueSlot):
            holders.append(SettingsHolder(slot.name, slot.target, slot.name))
        elif type(slot) is StatefulSlot and isinstance(slot.target, SchedulerList):
            candidates += [
                Driver(f"{slot.name}.{n}", member, slot, n) for n, member in enumerate(slot.target.members())
            ]
        elif type(slot) is StatefulSlot:
            candidates.append(Driver(slot.name, slot.target, slot))
    schedules = [
        OptimizerSchedule(slot, [driver for driver in candidates if drives(driver.scheduler, slot.target)])
        for slot in slots
        if isinstance(slot, OptimizerSlot)
    ]
    driving = {driver.name for schedule in schedules for driver in schedule.drivers}
    others = [driver for driver in candidates if driver.name not in driving and driver.index is None]
    return schedules, holders + [SettingsHolder(other.name, other.scheduler, other.name) for other in others]


def _known_fields(data: bytes) -> dict[str, Any]:
    return {key: value for key, value in pickle.loads(zlib.decompress(data)).items() if key in vars(_Recorded())}


def _literals(features: Mapping[str, str]) -> dict[str, Any]:
    found = {}
    for name, text in features.items():
        with contextlib.suppress(ValueError, SyntaxError):
            if (value := plain(ast.literal_eval(text))) is not ABSENT:
                found[name] = value
    return found
