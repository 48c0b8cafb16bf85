"""What the agents' memory really held, and the checks of the promises about it."""

import gc
import math
import re
from collections import defaultdict
from typing import NamedTuple

from safelaunch.checkpoint import MANIFEST, parse_manifest

_RESCUED, _SAVED = re.compile(r"rescued step (\d+) from "), re.compile(r"saved step (\d+) from ")
_UNCOPIED = re.compile(r"step (\d+) has no peer copy")
_TIDY_SECONDS = 10.0  # without a fault, after which nothing but the newest checkpoint may be held
_RETRY_SECONDS = 30.0  # the longest pause before a write that has failed is tried again


class Rescue(NamedTuple):
    """One that the console has called rescued, while its leader was in no trouble."""

    name: str
    step: int
    at: float
    holders: tuple
    bearable: int  # how many of them, or of their copies, may be lost


class TierTruth:
    def __init__(self, truth):
        self.files = defaultdict(dict)  # by checkpoint and name, as they were first held
        self.rescues = []
        self.channel_trouble_until = -1.0
        self._truth, self._world = truth, truth.world
        self._flips = []  # of each, the time and the checkpoint, or None for a snapshot's copy
        self._uncopied = set()  # the leaders' machines, with the attempts and steps of which they have said so

    # Faults.

    def note_channel_trouble(self, until):
        self.channel_trouble_until = max(self.channel_trouble_until, until)

    def note_flip(self, name):
        self._flips.append((self._world.now, name))

    def is_flipped(self, name):
        return any(name == spoilt for _, spoilt in self._flips)

    def is_undisturbed(self, since):
        return self.channel_trouble_until < since and all(at < since for at, _ in self._flips)

    # What the agents hold.

    def note_taken(self, machine, folder, name, data):
        truth, files = self._truth, self.files[folder]
        is_new = name not in files
        # A new leader takes the manifest from any node, and only then parses it.
        is_same = files.setdefault(name, data) == data or (name == MANIFEST and self.is_flipped(folder))
        truth.require("whole copies", is_same, f"{machine.node.host} holds other bytes of {folder}/{name}")
        self.check_room(machine)
        if is_new and name == MANIFEST:
            truth.note_held(machine, folder, parse_manifest(data, truth.run_dir / "checkpoints" / folder))

    def check_room(self, machine):
        used, room = machine.host.held.used, machine.setup.room
        self._truth.require("memory budget", used <= room, f"{machine.node.host} uses {used} bytes of {room}")

    def check_freed(self, attempt):
        """While training goes on. A checkpoint that is on the storage may stay until there is a snapshot."""
        truth, since = self._truth, self._world.now - _TIDY_SECONDS
        if attempt.started_at > since or not truth.is_calm(since) or not attempt.is_current:
            return
        if truth.storage_trouble_until + _RETRY_SECONDS >= since:
            return
        allowed = set() if attempt.has_snapshot(before=self._world.now - 3) else {attempt.loads}
        for machine in (machine for machine in attempt.machines if machine.agent.alive):
            memory = machine.host.held
            listing, text = memory.listing(), f"{machine.node.host} still holds"
            truth.require("memory freed", listing.keys() <= allowed, f"{text} {list(listing)}")
            if memory.open_files > (nfiles := sum(map(len, listing.values()))):
                gc.collect()
            truth.require("memory freed", memory.open_files <= nfiles, f"{text} files that it has dropped")
        is_saved = attempt.loads is None or attempt.loads in truth.published or attempt.loads not in self.files
        is_saved = is_saved or truth.has_published_since(attempt.loads) or self.is_flipped(attempt.loads)
        is_saved = is_saved or not all(map(attempt.is_steady, attempt.machines))
        truth.require("written behind", is_saved, f"attempt {attempt.number} trains, and {attempt.loads} is not saved")

    # What the console promises.

    def note_line(self, machine, text):
        truth, attempt = self._truth, machine.attempt
        if (match := _SAVED.match(text)) is not None:
            is_stored = any(found[1] == int(match[1]) for found in truth.published.values())
            truth.require("saved is saved", is_stored, f"{machine.node.host} says {text!r}")
        elif not machine.leads or attempt is None:
            pass
        elif (match := _UNCOPIED.search(text)) is not None:
            self._uncopied.add((machine, attempt, int(match[1])))
        elif (match := _RESCUED.match(text)) and attempt.is_steady(machine) and attempt.is_current:
            step = int(match[1])
            name = next(name for name in reversed(truth.made) if truth.made[name][1:3] == (step, machine))
            holders = tuple(
                found for found in truth.machines if found.agent.alive and name in found.host.held.listing()
            )
            steady = sum(map(attempt.is_steady, attempt.machines))
            is_uncopied = (machine, attempt, step) in self._uncopied
            bearable = 0 if is_uncopied else min(truth.setup.peer_copies, steady - 1)
            self.rescues.append(Rescue(name, step, self._world.now, holders, bearable))
            truth.note_moment("rescued", machine)

    def _is_owed(self, rescue):
        """Whether its holders have suffered no more than its copies are there for."""
        truth = self._truth
        troubled = [found for found in rescue.holders if truth.troubled_at(found, rescue.at) < math.inf]
        flips = sum(name == rescue.name for _, name in self._flips)
        losses = len(troubled) + flips
        has_gone_back = truth.has_rewound or truth.setup.resume_from is not None
        is_spoilt = any(found[1] >= rescue.step for name, found in truth.published.items() if name in truth.damaged)
        return losses <= rescue.bearable and not (has_gone_back or is_spoilt or truth.makers[rescue.name].is_void)

    def is_safe(self, name):
        """Of a held checkpoint: whether it is stored, or no fault that it need not outlive has struck since."""
        truth, rescue = self._truth, next((found for found in self.rescues if found.name == name), None)
        if rescue is not None:
            return self._is_owed(rescue)
        return not self.is_flipped(name) and truth.troubled_at(truth.made[name][2], truth.made[name][3]) == math.inf

    @property
    def last_rescue_at(self):
        return self.rescues[-1].at if self.rescues else 0.0

    def steps_owed(self, chosen_at):
        for rescue in self.rescues:
            if rescue.at < chosen_at and self._is_owed(rescue) and rescue.name not in self._truth.given_up:
                yield "no rescue lost", rescue.step, f"{rescue.name} was rescued, of step"

    def check_parting(self, attempt, leader):
        """The leader's node is about to end its workers, after which the loss of one node must lose nothing."""
        truth = self._truth
        for rescue in (found for found in self.rescues[-1:] if (leader, attempt, found.step) in self._uncopied):
            is_its_own = truth.made[rescue.name][:3] == (attempt.number, rescue.step, leader)
            if is_its_own and truth.storage_trouble_until < attempt.started_at:
                is_safe = rescue.name in truth.published or not self._is_owed(rescue)
                truth.require("written first", is_safe, f"{rescue.name} has no copy, and is not on the storage")

    def check_exit(self, machine):
        """The agent ends of its own accord, so it takes nothing along that a storage in order would have taken."""
        truth = self._truth
        for rescue in (found for found in self.rescues[-1:] if machine in found.holders and not machine.clock.hurried):
            is_stored = any(found[1] >= rescue.step for found in truth.published.values())
            troubled = any(truth.troubled_at(found, rescue.at) < math.inf for found in rescue.holders)
            is_excused = troubled or truth.storage_trouble_until >= rescue.at or not self._is_owed(rescue)
            text = f"{machine.node.host} ends with {machine.status}, and {rescue.name} is not on the storage"
            truth.require("written before the end", is_stored or is_excused, text)
