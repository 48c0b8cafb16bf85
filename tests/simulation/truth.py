"""What really happened in a history, and the checks of the promises against it.

Nothing here is taken from the leader. It is what the simulated ranks did, what reached the storage, and what the
consoles showed.
"""

import math
import re
import traceback
from collections import Counter, defaultdict
from pathlib import Path

from safelaunch import messages as m
from safelaunch.checkpoint import MANIFEST, Folder, read_manifest, verify
from safelaunch.errors import DamagedError
from safelaunch.reading import Unreadable
from safelaunch.tiers import CheckpointFiles

from . import loading, model
from .rank import ProcessGroup
from .tier_truth import TierTruth

_ROOT_CAUSE = re.compile(r"rank (\d+) \((\S+)\) failed(?: in step \d+)?(?:\n|, with the exception above)")
_SETBACK = re.compile(r"rank \d+ \(\S+\) stopped on Rewind")
# A save that the leader's own storage fails is no outcome of a rank's death, and may end before that can be known.
_OWN_STORAGE = r": step \d+ could not be saved: (?:Input/output error|No space left on device)$"
_OUTCOME = re.compile(rf"last state is not saved(?!{_OWN_STORAGE})|steps? lost|^giving up|only because|waited in")
_UNSAVED = re.compile(r"step (\d+) was rescued, but is not saved")
_DAMAGE = re.compile(r"skipping the checkpoint (\S+): (?!its save never finished|attempt \d+ went on)")
_COPY_SECONDS = 2.5  # in which a whole snapshot is copied to other nodes, over a channel with no planted fault
_RECOVERY_SECONDS = 20.0  # from the notice of a rank's exception until the next attempt has its state from memory
_DELIVERY_SECONDS = 1.5  # in which a rank's word reaches the leader and the heirs, over links with no planted fault


class BrokenPromiseError(AssertionError):
    def __init__(self, promise, text):
        super().__init__(f"{promise}: {text}")
        self.promise = promise


class Truth:
    def __init__(self, world, setup, fabric, run_dir, moments):
        self.world, self.setup, self.fabric, self.run_dir = world, setup, fabric, run_dir
        self.attempts, self.machines, self.log = {}, [], []
        self.faults, self.checks = Counter(), Counter()  # the faults are by kind, and by whether in a recovery
        self.broken = None  # the first promise that was
        self.storage_trouble_until = -math.inf  # of the kinds that are an excuse for not saving
        self.tiers = TierTruth(self)
        self.published = {}  # by name: the attempt, the step, the machine and the time
        self.made = {}  # the same of those that were held too, as they first had a manifest
        self.makers = {}  # and the attempt in which each was made
        self.damaged = set()  # the names of those with a wrong byte on the storage
        self.spoilt = set()  # and of those that have been removed
        self.given_up = set()  # of held ones that a job has ended without, and has said so
        self._any_storage_trouble_until = self._faulted_at = -1.0
        self.forks = set()  # the names of those that are copies of another run's
        self._moments, self._claims, self._troubles = moments, {}, defaultdict(list)
        self._periodic = {}  # by name: whether it is periodic, for each that is published
        self._rosters_at, self._sealed = {}, False
        self._begun = {}  # by number and leader, also the attempts whose number another leader has claimed

    def note(self, text):
        if not self._sealed:
            self.log.append(f"{self.world.now:8.3f} {text}".replace(str(self.run_dir), "RUN"))

    def require(self, promise, holds, text):
        if self._sealed or self.broken is not None:
            return
        self.checks[promise] += 1
        if not holds:
            self.note(f"BROKEN {promise}: {text}")
            self.broken = BrokenPromiseError(promise, text)

    def note_crash(self, error):
        self.require("no crash", False, "".join(traceback.format_exception(error)))

    def seal(self):
        """The history is over. What the threads do as they are unwound is no part of it."""
        self._sealed = True

    @property
    def newest(self):
        return self.attempts[max(self.attempts)] if self.attempts else None

    @property
    def has_rewound(self):
        return any(attempt.has_rewound for attempt in self.attempts.values())

    def is_current(self, attempt):
        return attempt >= max([*self._claims, *self.attempts])

    # Faults.

    def note_fault(self, kind, where):
        recovering = self.newest is not None and self.newest.in_recovery
        self.faults[kind, recovering] += 1
        self.note(f"FAULT {kind}: {where}")
        if "storage" not in kind and kind not in ("read error", "full disk"):
            self._faulted_at = self.world.now

    def is_calm(self, since, but_for_storage=False):
        """Whether no fault has struck since then, and none from before can still be felt."""
        is_storage_calm = but_for_storage or self._any_storage_trouble_until < since
        in_reach = all(self.troubled_at(m, since) == math.inf and not m.clock.signals for m in self._living())
        return is_storage_calm and in_reach and self._faulted_at < since and self.tiers.is_undisturbed(since)

    def _living(self):
        return [machine for machine in self.machines if machine.agent.alive]

    def note_trouble(self, machine, seconds):
        """The machine is out of some other's reach for this long."""
        self._troubles[machine].append((self.world.now, self.world.now + seconds))

    def troubled_at(self, machine, since):
        """When the first trouble began that could still be felt after `since`."""
        margin = self.setup.node_seconds + 2
        return min((began for began, ended in self._troubles[machine] if ended + margin >= since), default=math.inf)

    def note_storage_trouble(self, until, excuses=True):
        self._any_storage_trouble_until = max(self._any_storage_trouble_until, until)
        if excuses:
            self.storage_trouble_until = max(self.storage_trouble_until, until)

    def note_damage(self, name):
        self.damaged.add(name)
        self.spoilt.add(name)

    def note_moment(self, name, machine):
        if name == "claim":
            self._rosters_at[machine.node.id] = self.world.now
        self._moments.emit(name, machine)

    # Attempts.

    def note_claim(self, number, machine, is_late):
        """A late claim is of an attempt that has begun. Any other takes the number from such an attempt."""
        self._claims[number] = self.world.now, machine.node.id
        if not is_late and number in self.attempts:
            for later in [found for found in self.attempts if found >= number and not self.attempts[found].is_claimed]:
                self.attempts.pop(later).is_void = True

    def note_start(self, machine, start):
        leader = start.roster[0].id
        if (attempt := self._begun.get((start.attempt, leader))) is None:
            attempt = self._begun[start.attempt, leader] = self._begin(start, leader)
        same = (start.resume, start.roster) == (attempt.start.resume, attempt.start.roster)
        self.require("one checkpoint", same, f"the nodes of attempt {start.attempt} were given different starts")
        if self.setup.checks_health:
            last = machine.host.workers
            is_checked = machine.passed_at is not None and (
                last is None or machine.passed_at >= last.attempt.started_at
            )
            self.require("health", is_checked, f"{machine.node.host} is in attempt {start.attempt}, and has not passed")
        attempt.machines.append(machine)
        return attempt

    def _begin(self, start, leader):
        number, now = start.attempt, self.world.now
        claimed_at, claimant = self._claims.get(number, (now, None))
        is_claimed = self.setup.most == 1 or claimant == leader
        roster_at = self._rosters_at.get(leader, now) if is_claimed else now
        attempt = AttemptTruth(self, start, roster_at, claimed_at if is_claimed else now, is_claimed)
        self.note(f"attempt {number} starts from {attempt.loads} on {[node.host for node in start.roster]}")
        if not is_claimed:  # no other leader can have the very nodes of the last attempt, so their claim may wait
            last = self._begun.get((number - 1, leader))
            holds = last is not None and last.start.roster == start.roster
            self.require("fencing", holds, f"attempt {number} starts, though nobody has claimed its number")
            attempt.is_void = claimant is not None or last is None or last.is_void
        if not attempt.is_void:
            before = [found for found in self.attempts.values() if found.started_at <= attempt.chosen_at]
            if before and (last := max(before, key=lambda found: found.number)).number < number:
                self._check_choice(last, attempt)
            self.attempts[number] = attempt
        return attempt

    def _check_choice(self, last, attempt):
        name, step = attempt.loads, attempt.start.step or 0
        if attempt.skipped != last.skipped:
            return self._check_turn(last, attempt)
        fenced = name != last.loads and (name is None or self.made[name][0] < last.number)
        if not self.is_stored(last.loads, attempt.chosen_at):  # then any is right that led to it
            fenced = fenced and name is not None and not self._is_on_line(name)
        fenced = fenced or (self.makers.get(name) is not None and self.makers[name].is_void)
        text = f"attempt {attempt.number} loads {name}, though attempt {last.number} went on from {last.loads}"
        self.require("fencing", not fenced, text)
        leader = next(machine for machine in self.machines if machine.node.id == attempt.start.roster[0].id)
        for promise, owed, why in [
            *last.steps_owed(leader, attempt.chosen_at),
            *self.tiers.steps_owed(attempt.chosen_at),
        ]:
            self.require(promise, step >= owed, f"attempt {attempt.number} starts at step {step}, though {why} {owed}")

    def _check_turn(self, last, attempt):
        """The job goes back once, far enough, on its own line, and never returns to what it has left."""
        rewind, text = self.setup.rewind, f"attempt {attempt.number} loads {attempt.loads}"
        once = (last.skipped, attempt.skipped) == (0, rewind.skip_batches)
        self.require("going back", once, f"{text}, with {attempt.skipped} batches passed over after {last.skipped}")
        if (wanted := self.setup.resume_from) is not None:
            step = wanted if isinstance(wanted, int) else Folder.at(Path(wanted)).step
            return self.require("going back", attempt.start.step == step, f"{text}, and not step {step}")
        is_old = self.has_rewound and (attempt.start.step or 0) <= max(0, self.setup.bad_batch - 1 - rewind.steps)
        self.require("going back", is_old, f"{text}, which no Rewind has asked for")
        self.require("going back", attempt.loads in (None, *self.line()), f"{text}, which had been left behind")

    # Checkpoints.

    def is_stored(self, name, by):
        """Whether it was whole on the storage by then, if it is a checkpoint at all."""
        return name is None or (name in self.published and self.published[name][3] < by and name not in self.damaged)

    def has_published_since(self, name):
        return any(Folder.at(Path(other)) > Folder.at(Path(name)) for other in self.published)

    def note_held(self, machine, name, manifest):
        self.made[name] = manifest.attempt, manifest.step, machine, self.world.now
        self.makers[name] = machine.host.workers.attempt
        self.note(f"{machine.node.host} holds {name} ({manifest.reason}, exact {manifest.exact})")
        self._check_whole(self.run_dir / "checkpoints" / name, manifest, loading.KnownFiles(self.tiers.files[name]))
        self.note_moment("hold", machine)

    def note_publish(self, machine, folder):
        manifest, was_held = read_manifest(folder), folder.name in self.made
        self.published.setdefault(folder.name, (manifest.attempt, manifest.step, machine, self.world.now))
        self.made.setdefault(folder.name, self.published[folder.name])
        if not was_held:
            begun = (found for found in self._begun.values() if machine in found.machines)
            self.makers[folder.name] = next((found for found in begun if found.number == manifest.attempt), None)
        self._periodic[folder.name] = manifest.reason == "periodic"
        self.forks.update([folder.name] if manifest.forked_from else [])
        self.note(f"{machine.node.host} publishes {folder.name} ({manifest.reason}, exact {manifest.exact})")
        if self.setup.most > 1 and not manifest.forked_from:
            text = f"{folder.name} is published, though its leader has no claim to its attempt"
            self.require("fencing", manifest.attempt in self._claims and not self.makers[folder.name].is_void, text)
        if not (self.is_current(manifest.attempt) or (was_held and self._is_on_line(folder.name))):
            self.checks["published after a later claim"] += 1
        elif was_held:
            self._check_copy(folder)
        else:
            self._check_whole(folder, manifest)

    def _check_copy(self, folder):
        files = self.tiers.files[folder.name]
        try:
            is_same = (folder / MANIFEST).read_bytes() == files[MANIFEST] and verify(folder) is not None
        except DamagedError as error:
            self.require("whole checkpoints", folder.name in self.spoilt, f"{folder.name} is written behind: {error}")
        else:
            self.require("whole checkpoints", is_same, f"{folder.name} has another manifest than it had in memory")

    def note_exit(self, machine):
        self.tiers.check_exit(machine)

    def note_line(self, machine, text):
        if "has failed a health check" in text:
            self.require("only the sick are left out", machine.sickness, f"{machine.node.host} is well, but: {text}")
        self.tiers.note_line(machine, text)
        if (match := _UNSAVED.search(text)) is not None and self.storage_trouble_until > self.tiers.last_rescue_at:
            self.given_up.update(name for name, found in self.made.items() if found[1] <= int(match[1]))
        if (match := _DAMAGE.search(text)) is not None:
            self.require("only damage is damage", match[1] in self.spoilt, f"it is whole, but: {text}")

    def note_removal(self, machine, folder):
        self.note(f"{machine.node.host} removes {folder.name}")
        attempt, stored = self.newest, [name for name in self.line() if name not in self.spoilt]
        self.spoilt.add(folder.name)
        successors = [name for name, found in self.published.items() if found[0] >= attempt.number]
        needed = folder.name == attempt.loads and not successors and folder.name not in self.damaged
        needed = needed or (attempt.loads not in (None, *self.published) and stored[-1:] == [folder.name])
        self.require("pruning", not needed, f"{machine.node.host} removed {folder.name}, which a restart would need")
        self._check_periodic(folder.name)

    def _check_periodic(self, name):
        """Promise 7. Only newer periodic checkpoints push one out, and a rescue in its place leaves no gap."""
        line, keep, every = self.line(), self.setup.keep, self.setup.checkpoint_every.steps
        if name not in line or self.damaged:
            return
        newer = line[line.index(name) + 1 :]
        if self._periodic[name]:
            holds = sum(self._periodic[other] for other in newer) >= keep
            self.require("periodic ones stay", holds, f"{name} is removed, and is among the newest periodic ones")
        if every and (period := self.published[name][1] // every):
            periods = {other: self.published[other][1] // every for other in line}
            is_first = next(other for other in line if periods[other] == period) == name
            stays = any(periods[other] == period and self._periodic[other] for other in newer)
            later = {periods[other] for other in newer} - {period}
            # A periodic checkpoint that cannot be saved has an earlier step in its place, in the period before.
            stays = stays or sum(self._periodic[other] for other in newer) >= keep
            text = f"{name} is removed, though it was saved when a periodic one was due"
            self.require("periodic ones stay", not is_first or stays or len(later) >= keep, text)

    def line(self):
        """The checkpoints on the storage that led to the newest attempt's, oldest first."""
        return list(filter(self._is_on_line, sorted(self.published, key=lambda name: Folder.at(Path(name)))))

    def _is_on_line(self, name):
        """Whether no attempt has passed over it."""
        later = [found.loads for number, found in self.attempts.items() if number > self.made[name][0]]
        return all(loads is not None and Folder.at(Path(loads)) >= Folder.at(Path(name)) for loads in later)

    def _check_whole(self, folder, manifest, *tiers):
        for rank in range(manifest.world_size):
            try:
                loaded = loading.load(CheckpointFiles(folder, tiers), self.setup.layout, rank, manifest.world_size)
            except (DamagedError, OSError) as error:
                return self.require("whole checkpoints", False, f"{folder.name} is partial: {error}")
            self.check_loaded(folder.name, loaded, rank, manifest.world_size)

    def check_loaded(self, name, loaded, rank, world_size):
        manifest = loaded.manifest
        flaw = loading.flaw(manifest.step, loaded.tensors, self.setup.layout, rank, world_size)
        self.require("whole checkpoints", flaw is None, f"in {name}, {flaw}")
        text = f"in {name}, rank {rank}'s scheduler is at step {loaded.scheduler}"
        self.require("whole checkpoints", loaded.scheduler == manifest.step, text)
        if manifest.exact and world_size == manifest.world_size and not manifest.forked_from:
            held = self.makers[name].randoms.get((rank, manifest.step))
            text = f"{name} is called exact, and lacks rank {rank}'s random state"
            self.require("exactness", held is not None and loaded.random == held, text)


class AttemptTruth:
    def __init__(self, truth, start, roster_at, chosen_at, is_claimed):
        self.is_claimed, self.is_void = is_claimed, False  # before it began; and by another leader, before or after
        self.start, self.number, self.loads = start, start.attempt, start.resume[-1] if start.resume else None
        self.chosen_at, self.started_at = chosen_at, truth.world.now  # its checkpoint was chosen between the two
        self.group = ProcessGroup(truth.world, truth.fabric, start.world_size)
        self.machines, self.ranks, self.randoms, self.finishers = [], {}, {}, set()
        self._truth, self._world, self._roster_at = truth, truth.world, roster_at
        self._causes, self._shown = defaultdict(list), defaultdict(list)
        self._first_commits, self._copies, self._held, self._closed = {}, {}, {}, {}
        self._noticed_at, self._ending, self._poisoned, self._planned_end = None, False, False, False
        self._lines_before_cause, self.has_rewound = {}, False
        self.restored, self._held_up, self._snapshots = set(), set(), {}
        writer = truth.makers.get(self.loads)
        before = 0 if writer is None or self.loads in truth.forks else writer.skipped
        self.skipped = before + start.skip_batches  # batches, on the whole way to its steps

    @property
    def is_current(self):
        return not self.is_void and self._truth.is_current(self.number)

    @property
    def in_recovery(self):
        """From the notice of a failure, or the end of the workers, until all ranks of the next attempt have a step."""
        return self._ending or (self.number > 0 and len(self._first_commits) < self.start.world_size)

    @property
    def has_hang(self):
        return any(kind == "hang" for causes in self._causes.values() for kind, _ in causes)

    @property
    def has_abort(self):
        return any(("signal", "SIGABRT") in causes for causes in self._causes.values())

    # What the ranks do.

    def add(self, rank):
        self.ranks[rank.rank] = rank

    def note_restore(self, rank, outcome):
        truth, name = self._truth, self.loads
        if not isinstance(outcome, m.Refused):
            self.restored.add(rank.rank)
            return truth.check_loaded(name, outcome, rank.rank, self.start.world_size)
        self.note_planned_end()
        truth.note(f"rank {rank.rank} cannot load {name}: {outcome.reason}")
        if self.is_current and not isinstance(outcome, Unreadable):
            is_removed = name in truth.spoilt and name not in truth.damaged
            truth.require("pruning", not is_removed, f"{name} was removed before attempt {self.number} could load it")
            is_excused = name in truth.damaged or truth.tiers.is_flipped(name) or not truth.is_calm(self.chosen_at - 1)
            truth.require("readable", is_excused, f"rank {rank.rank} cannot load {name}: {outcome.reason}")

    def note_held_up(self, rank):
        """The storage keeps it from loading, which the others may take for a hang."""
        self._held_up.add(rank.rank)

    def note_moment(self, name, machine):
        self._truth.note_moment(name, machine)

    def note_order(self, machine, message):
        if isinstance(message, m.Notice):
            if message.failure and not self._ending:
                self._expect_recovery()
            self._noticed_at = self._noticed_at or self._world.now
            self._ending |= message.failure
        elif isinstance(message, m.Reopen):
            self._noticed_at = None
        elif isinstance(message, m.Assign) and not self._truth.setup.has_two_buffers:
            self._copies.clear()
        self.note_moment(type(message).__name__, machine)

    def note_commit(self, rank):
        self._first_commits.setdefault(rank.rank, self._world.now)
        self.randoms[rank.rank, rank.state.step] = rank.state.random
        if rank.rank == 0 and not self._ending:
            self._truth.tiers.check_freed(self)

    def note_copy(self, rank, order):
        self._copies[rank.rank, order.buffer] = order
        if order.step not in self._snapshots and self._is_whole(order.step):
            self._snapshots[order.step] = self._world.now

    def _is_whole(self, step):
        """Whether the buffers have all of a snapshot of that step."""
        keys = {rank: order.keys for (rank, _), order in self._copies.items() if order.step == step}
        return len(keys) == self.start.world_size and model.is_covered(self._truth.setup.layout, keys, len(keys))

    def has_snapshot(self, before):
        is_kept = self._truth.setup.has_two_buffers and not self._poisoned
        return is_kept and any(at < before for at in self._snapshots.values())

    def note_cause(self, rank, kind, message=""):
        if not self._causes:
            self._lines_before_cause = {machine: len(lines) for machine, lines in self._shown.items()}
        self._causes[rank.rank].append((kind, message))

    def meets_bad_batch(self, rank):
        setup = self._truth.setup
        is_bad = rank.state.step + 1 == setup.bad_batch and not self.skipped
        is_bad = is_bad and (setup.recurs or not self._truth.has_rewound)
        if meets := is_bad and rank.rank == self.start.world_size - 1:
            self.has_rewound = True
            self.note_moment("rewind", rank.machine)
        return meets

    def note_victim(self, rank):
        self._truth.checks["victims"] += 1

    def note_poison(self):
        self._poisoned = True

    def note_result(self, rank):
        self.finishers.add(rank.rank)
        setup = self._truth.setup
        flaw = loading.flaw(setup.steps, rank.state.tensors, setup.layout, rank.rank, self.start.world_size)
        self._truth.require("final state", flaw is None, f"at the end of attempt {self.number}, {flaw}")

    def note_planned_end(self):
        """It is ended for a signal or for a change of nodes, so a failure that comes too late is not looked into."""
        self._planned_end = True

    def note_close(self, machine, ranks):
        """The agent is about to kill these ranks."""
        self._ending = True
        if machine.clock.hurried:
            return
        if machine.leads:
            self._truth.tiers.check_parting(self, machine)
        leaders = [other for other in self.machines if other.leads and self.is_steady(other)]
        if leaders and self.is_steady(machine):
            self._closed[machine] = self._world.now
            for rank in ranks:
                if rank.runs and rank.is_clean and not rank.cannot_write:
                    self._held[rank.rank] = rank.state.step
            has_failed = self._causes or not all(other.agent.alive for other in self.machines)
            if has_failed and not self._planned_end and len(self.finishers) < self.start.world_size:
                text = f"{machine.node.host} shows no root cause for attempt {self.number}"
                shown = any(_ROOT_CAUSE.match(line) or _SETBACK.match(line) for line in self._shown[machine])
                self._truth.require("root cause", shown, text)

    def is_steady(self, machine):
        return self._truth.troubled_at(machine, self._roster_at) == math.inf

    # Promise 1.

    def note_line(self, machine, text):
        earlier, truth = self._shown[machine], self._truth
        if (match := _ROOT_CAUSE.match(text)) is not None:
            where = f"{machine.node.host} shows {text!r} in attempt {self.number}"
            truth.require("root cause", self._is_planted(int(match[1]), match[2], text), f"{where}: nothing planted")
            if all(map(self.is_steady, filter(lambda other: other.has_led, self.machines))):
                truth.require("root cause", not any(map(_ROOT_CAUSE.match, earlier)), f"{where} as a second one")
                # What the leader said before the fault may reach this node after it.
                old = {line for m, count in self._lines_before_cause.items() for line in self._shown[m][:count]}
                since = [line for line in earlier[self._lines_before_cause.get(machine, 0) :] if line not in old]
                first = self._planned_end or not self._causes or not any(map(_OUTCOME.search, since))
                first = first or any(map(_SETBACK.match, since))  # that was the cause, and this is an error beside it
                truth.require("root cause", first, f"{where} after {earlier}")
            truth.require("root cause", text not in earlier, f"{where} again")
        earlier.append(text)

    def _is_planted(self, rank, host, text):
        if "its node is lost" in text:
            suspects = [m for m in self._truth.machines if m.node.host == host or (m.has_led and m in self.machines)]
            named = next(machine for machine in suspects if machine.node.host == host)
            return not self.is_steady(named) or any(m.agent.alive and not self.is_steady(m) for m in suspects)
        body = text.partition("\n")[2].strip()
        causes = [*self._causes.get(rank, ()), *[("hang", "")] * (rank in self._held_up)]
        return any(body.startswith(f"rank {rank} ") if kind == "hang" else mark in body for kind, mark in causes)

    # Promise 4.

    def steps_owed(self, next_leader, chosen_at):
        """The steps that the next attempt must start at or beyond, each with the promise and the reason.

        Only nodes count that nothing kept from their leader. Nothing is owed if the storage failed the rescue.
        """
        truth = self._truth
        if not self.is_steady(next_leader) or self.has_rewound:
            return
        for name, (attempt, step, machine, at) in truth.published.items():
            sound = self.is_steady(machine) or not any(other.has_led for other in self.machines if other is not machine)
            is_ours = (attempt == self.number or name == self.loads) and not truth.damaged
            if is_ours and sound and truth.storage_trouble_until < at < chosen_at:
                yield "no checkpoint lost", step, "a checkpoint was published of step"
        troubled_at = min(truth.troubled_at(machine, self._roster_at) for machine in self.machines)
        # Of a rank that has made no step, nobody knows what it holds.
        known = len(self._first_commits) == self.start.world_size
        known = known and max(self._first_commits.values()) + _DELIVERY_SECONDS < troubled_at
        noticed_at = self._noticed_at or self.started_at
        if self._poisoned or not known or truth.storage_trouble_until >= noticed_at or not self._is_rescue_safe():
            return
        in_time = {machine for machine, at in self._closed.items() if at <= self._world.now}
        for step in sorted(set(self._held.values())):
            holders = [
                rank for rank, held in self._held.items() if held == step and self.ranks[rank].machine in in_time
            ]
            keys = {rank: self.ranks[rank].state.tensors for rank in holders}
            if model.is_covered(truth.setup.layout, keys, self.start.world_size):
                yield "no step lost", step, f"ranks {holders} were clean, and held all of step"
        if len(in_time) == len(self.start.roster):
            for step in sorted({order.step for order in self._copies.values()}):
                if self._is_whole(step):
                    yield "no snapshot lost", step, "the nodes held a whole snapshot of step"
        elif 0 < len(self.start.roster) - len(in_time) <= min(truth.setup.peer_copies, len(in_time) and math.inf):
            is_copied = truth.setup.has_two_buffers and truth.tiers.is_undisturbed(self.started_at)
            for step, at in self._snapshots.items() if is_copied and truth.setup.snapshot_every.steps else ():
                if at + _COPY_SECONDS < min(troubled_at, noticed_at):
                    yield "no copied snapshot lost", step, "other nodes held copies of the snapshot of step"

    def _is_rescue_safe(self):
        """Whether what it has saved, if anything, has since met no more faults than it was meant to outlive."""
        truth = self._truth
        made = [name for name, found in truth.made.items() if found[0] == self.number]
        held = [name for name in made if name in truth.tiers.files]
        return truth.damaged.isdisjoint(made) and all(map(truth.tiers.is_safe, held))

    def _expect_recovery(self):
        """An exception between updates leaves all ranks clean. Then no storage is needed until they train again."""
        truth, setup, now = self._truth, self._truth.setup, self._world.now
        causes = [message for found in self._causes.values() for _, message in found]
        is_plain = len(causes) == 1 and causes[0].startswith("ValueError") and not self._poisoned
        needs_storage = not setup.has_room or setup.keep_every or setup.request_seconds or setup.bad_batch
        if needs_storage or not is_plain or len(self._first_commits) < self.start.world_size:
            return
        step = min(rank.state.step for rank in self.ranks.values())

        def look():
            following = truth.attempts.get(self.number + 1)
            has_ended = not all(machine.agent.alive for machine in self.machines)
            # A step that has gone straight to the storage is not rescued, and has to be read from there.
            stored = (found for name, found in truth.published.items() if name not in truth.tiers.files)
            is_new = all(found[1] < step for found in stored if found[3] < now + 3) and step > (self.start.step or 0)
            is_same = len([machine for machine in truth.machines if machine.agent.alive]) == len(self.machines)
            is_well = not any(machine.sickness or machine.check_seconds for machine in self.machines)
            is_alone = is_well and all(map(self.is_steady, self.machines)) and truth.is_calm(now, but_for_storage=True)
            if (
                is_new
                and is_same
                and is_alone
                and not has_ended
                and not any(r.cannot_write for r in self.ranks.values())
            ):
                holds = following is not None and len(following.restored) == following.start.world_size
                truth.require("recovery without storage", holds, f"attempt {self.number} failed at {now:.1f} s")

        self._world.after(_RECOVERY_SECONDS, look)
