"""The checkpoints that must not be left out: milestones, and those that the script or a user has asked for.

A demand is met by the first checkpoint at or beyond its commit, whatever that is saved for. If that one must be kept,
it is written as a milestone, or pinned where it is too late for that.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from safelaunch import messages as m
from safelaunch.asking import SaveNeeded, SaveTaken, SaveWanted
from safelaunch.checkpoint import Folder, Manifest, list_folders, read_manifest
from safelaunch.errors import DamagedError, FatalError
from safelaunch.journal import Progress

from ..cluster.peers import Peer
from ..leader.context import LeaderContext
from ..leader.rank_state import RankState
from ..leader.ranks import Ranks
from ..storage.checkpoints import Checkpoint, Checkpoints
from ..storage.pins import Pins
from .coverage import Plan
from .held import HeldCheckpoint
from .latest import LatestCheckpoint
from .shares import cause

MOST_TRIES = 3


class Commit(NamedTuple):
    call: int
    step: int
    serial: int  # 0 stands for any commit of the step

    @classmethod
    def of(cls, found: Plan | Manifest | Progress | SaveWanted) -> Commit:
        return cls(found.call, found.step, found.serial)


@dataclass(eq=False)
class Demand:
    what: str  # for the user
    reason: str  # for the manifest
    keep: bool
    commit: Commit | None = None  # without one it is for the newest, once the ranks have been asked which that is
    on_end: Callable[[Folder | str], None] | None = None  # gets the checkpoint or the problem, and tells the user
    named: bool = False  # whether the user expects this very step
    label: Label | None = None  # of the write that will meet it
    held: Checkpoint | None = None  # that meets it, once it is on the storage
    tries: int = 0
    tried_at: Commit | None = None  # where the ranks were when they were last stopped for it
    problem: str | None = None
    given_up: bool = False  # nothing more is done for it, but the next checkpoint is kept in its place
    waiting: dict[int, int] = field(default_factory=dict)  # by rank, the number of its `SaveWanted`

    def is_met_by(self, commit: Commit) -> bool:
        return self.commit is not None and self.commit.call == commit.call and self.commit <= commit


class Label:
    """Ties a checkpoint that is being written to the demands that it will meet."""

    def __init__(self, demands: Demands, commit: Commit, since_milestone: float) -> None:
        self.commit, self._demands, self._since_milestone = commit, demands, since_milestone

    @property
    def demanded(self) -> list[Demand]:
        return self._demands.carried_by(self)

    def put_on(self, manifest: Manifest) -> Manifest:
        """As late as can be, since a demand may come while the checkpoint is being written."""
        milestone = manifest.milestone or any(demand.keep for demand in self.demanded)
        return dataclasses.replace(manifest, milestone=milestone, since_milestone=self._since_milestone)

    def end(self, outcome: Checkpoint | str) -> None:
        """The write has ended with this checkpoint, or with this problem. It may wait for the storage."""
        self._demands.note_end(self, outcome)


class Demands:
    def __init__(self, context: LeaderContext, latest: LatestCheckpoint, ranks: Ranks) -> None:
        self.pending: list[Demand] = []
        self.news = False
        self._context, self._latest, self._ranks, self._clock = context, latest, ranks, context.clock
        self._every = context.settings.keep_every
        self._labels: list[Label] = []
        self._passed: dict[int, int] = {}  # by call, the step up to which the milestones have been demanded
        # The time counts on from the checkpoint that is resumed, and only while the ranks train.
        self._counted = latest.checkpoint.manifest.since_milestone if latest.checkpoint is not None else 0.0
        self._counting_from: float | None = None
        self._pinned: set[str] = set()
        self._saved: set[str] = set()  # the held checkpoints that have been written during this attempt
        self._subscriptions = [
            ranks.heard.subscribe(self._hear),
            context.group.heard.subscribe(self._hear_node),
            latest.backlog.saved.subscribe(self._note_saved),
            latest.backlog.lost.subscribe(self._replace_lost),
        ]

    # Where they come from.

    def add(self, demand: Demand) -> None:
        self.pending.append(demand)
        self.news = True

    def withdraw(self, demand: Demand) -> None:
        if demand in self.pending:
            self.pending.remove(demand)

    def _hear(self, state: RankState, message: m.Message) -> None:
        if isinstance(message, SaveWanted):
            commit = Commit.of(message)
            if (demand := next((d for d in self.pending if d.named and d.commit == commit), None)) is None:
                what = f"the checkpoint that the script asked for at step {commit.step}"
                self.add(demand := Demand(what, "requested", message.keep, commit, named=True))
            demand.keep |= message.keep
            demand.waiting[state.rank], self.news = message.number, True
        elif isinstance(message, m.Protected) and message.call not in self._passed:
            self._counting_from = self._clock.now() if self._counting_from is None else self._counting_from
            saved = self._latest.saved(message.call)[1]
            # The step that is resumed counts too: it may have been saved by a launch without the flag.
            self._passed[message.call] = saved - 1 if 0 < saved >= message.step else message.step
            self.note_step(message.call, saved)

    def _hear_node(self, _: Peer, message: m.Message) -> None:
        if isinstance(message, SaveNeeded) and all(demand.what != message.what for demand in self.pending):
            self.add(Demand(message.what, "requested", keep=False))

    def _note_saved(self, held: HeldCheckpoint) -> None:
        self._saved.add(held.name)
        self.news = True

    def _replace_lost(self, _: str) -> None:
        if self._counting_from is not None and not self._ranks.failed:
            self.add(Demand("the checkpoint in place of a lost one", "requested", keep=False))

    def note_step(self, call: int, step: int) -> bool:
        """The ranks have come this far. True if a milestone has become due by that."""
        if not (every := self._every.steps) or (due := step // every * every) <= self._passed.get(call, step):
            return False
        self._passed[call] = due
        self.add(Demand(f"the milestone of step {due}", "milestone", True, Commit(call, due, 0), named=True))
        return True

    def note_time(self) -> float:
        """Demand a milestone if its time has come. Returns the seconds until the next one's."""
        if not (every := self._every.seconds) or self._counting_from is None:
            return math.inf
        if (left := every - self._since_milestone()) > 0:
            return left
        self._counted, self._counting_from = 0.0, self._clock.now()
        if not any(demand.reason == "milestone" and demand.commit is None for demand in self.pending):
            self.add(Demand("a milestone", "milestone", keep=True))
        return every

    def _since_milestone(self) -> float:
        if not self._every.seconds or self._counting_from is None:
            return self._counted
        return self._counted + self._clock.now() - self._counting_from

    def furthest(self) -> Commit:
        return max(map(Commit.of, self._ranks.progress()), default=Commit(0, 0, 0))

    def place(self) -> None:
        """Fix the commit of those that are for the newest. The ranks' progress must have just been read."""
        unplaced = [demand for demand in self.pending if demand.commit is None]
        if unplaced and (furthest := self.furthest()).serial:
            latest = self._latest.checkpoint  # which is further while the script goes through its earlier calls
            for demand in unplaced:
                demand.commit = furthest if latest is None else max(furthest, Commit.of(latest.manifest))

    # The writes that meet them.

    def label(self, plan: Plan) -> Label:
        """For each checkpoint, before it is begun."""
        self.note_step(plan.call, plan.step)
        commit, seconds = Commit.of(plan), self._since_milestone()
        owed = (d for d in self.pending if d.reason == "milestone" and d.label is None and not d.is_met_by(commit))
        if self._every.seconds and any(owed):  # so it is still due after a resume from this checkpoint
            seconds = self._every.seconds
        self._labels.append(label := Label(self, commit, seconds))
        self._distribute()
        return label

    def _distribute(self) -> None:
        for demand in (demand for demand in self.pending if demand.label is None and demand.held is None):
            able = (label for label in self._labels if demand.is_met_by(label.commit))
            demand.label = min(able, key=lambda label: label.commit, default=None)

    def carried_by(self, label: Label) -> list[Demand]:
        self._distribute()
        return [demand for demand in self.pending if demand.label is label]

    def unmet(self) -> list[Demand]:
        """Those for which something has to be done."""
        self._distribute()
        placed = (d for d in self.pending if d.commit is not None and not d.given_up)
        return [demand for demand in placed if demand.label is None and demand.held is None]

    def await_storage(self) -> None:
        """The attempt is ending. Those that a held checkpoint meets cannot wait for the next."""
        self.reconcile()
        if any(demand.held is not None for demand in self.pending):
            self._latest.backlog.flush()

    def _meet_with(self, demand: Demand, found: Checkpoint) -> None:
        """A held checkpoint must be on the storage before it is pinned, or a user is told of it."""
        needs_files = demand.on_end is not None or (demand.keep and not found.manifest.milestone)
        if needs_files and self._latest.held.is_unsaved(found.path.name):
            demand.label, demand.held = None, found
            self.let_go(demand)
        else:
            self._meet(demand, found.path.name, found.manifest.milestone)

    def note_end(self, label: Label, outcome: Checkpoint | str) -> None:
        carried = self.carried_by(label)
        self._labels.remove(label)
        for demand in carried:
            if isinstance(outcome, Checkpoint):
                self._meet_with(demand, outcome)
            else:
                demand.label, demand.problem, self.news = None, outcome, True

    def reconcile(self) -> None:
        """Meet those whose commit is saved already, and give up those that have had their tries."""
        if (latest := self._latest.stored) is not None:
            self.note_step(latest.manifest.call, latest.manifest.step)
        self._distribute()
        for demand in [demand for demand in self.pending if demand.label is None]:
            if (held := demand.held) is not None and self._latest.held.is_unsaved(held.path.name):
                demand.problem = self._latest.backlog.problem
                self.let_go(demand)
                continue
            demand.held = None
            if held is not None and held.path.name in self._saved:
                self._meet_with(demand, held)
            elif latest is not None and demand.is_met_by(Commit.of(latest.manifest)):
                self._meet_with(demand, latest)
            elif latest is not None and demand.commit is not None and demand.commit.call < latest.manifest.call:
                if (name := latest.lineage[demand.commit.call]) is not None:
                    self._meet(demand, name, is_milestone=False)
                else:
                    self._fail(demand, "its training has ended unsaved", for_good=True)
            elif demand.tries >= MOST_TRIES and not demand.given_up:
                self._fail(demand, demand.problem or "", for_good=not demand.keep or demand.on_end is not None)

    def _meet(self, demand: Demand, name: str, is_milestone: bool) -> None:
        context, checkpoints = self._context, self._context.checkpoints
        folder = Folder.at(checkpoints.directory / name)
        assert folder is not None
        self.withdraw(demand)  # first, since the same may be asked for anew while we wait for the storage
        self.let_go(demand)
        if demand.keep and not is_milestone and name not in self._pinned:
            try:
                context.clock.call(
                    lambda: _keep(checkpoints, folder, any_of_step=demand.reason == "milestone"),
                    context.settings.rescue_timeout,
                )
            except (OSError, FatalError, DamagedError) as error:
                self._fail(demand, f"{name} could not be pinned: {cause(error)}", for_good=True)
                return
            self._pinned.add(name)
        if demand.on_end is not None:
            demand.on_end(folder)
        elif demand.named and demand.commit is not None and folder.step != demand.commit.step:
            why = demand.problem or "the ranks did not all hold that step"
            context.console.warn(f"{demand.what} is of step {folder.step} instead: {why}")

    def _fail(self, demand: Demand, problem: str, for_good: bool) -> None:
        context = self._context
        self.let_go(demand)
        if for_good:
            self.withdraw(demand)
        if demand.on_end is not None:
            demand.on_end(problem)
        elif not demand.given_up:
            instead = "" if for_good else "; the next checkpoint is kept in its place"
            context.console.warn(f"{demand.what} is not saved: {problem}{instead}")
            context.run.event("left_out", context.ledger.attempt, f"{demand.what}: {problem}")
        demand.given_up = True

    def let_go(self, demand: Demand) -> None:
        """Let the ranks that have asked for it train on."""
        while demand.waiting:
            rank, number = demand.waiting.popitem()
            self._ranks.send(rank, SaveTaken(number))

    def close(self) -> None:
        """The attempt is over. Whoever gave an `on_end` may ask again in the next."""
        for subscription in self._subscriptions:
            subscription.cancel()
        for demand in [demand for demand in self.pending if demand.on_end is None and demand.commit is not None]:
            self._fail(demand, demand.problem or "the attempt ended first", for_good=True)
        self.pending = []


def _keep(checkpoints: Checkpoints, folder: Folder, any_of_step: bool) -> None:
    """Pin a checkpoint unless it is a milestone. With `any_of_step`, another milestone of its step will do."""
    storage, others = checkpoints.storage, list[Folder]()
    manifest = read_manifest(folder.path, storage)
    if any_of_step:
        past, folders = checkpoints.history.read(), list_folders(checkpoints.directory, storage)
        others = [f for f in folders if f.step == folder.step and f != folder and past.passed_over_by(f) is None]
    for other in others:
        try:
            found = read_manifest(other.path, storage)
        except (DamagedError, OSError):  # it was never published, or has been pruned
            continue
        if found.milestone and found.call == manifest.call:
            return
    if not manifest.milestone:
        Pins(checkpoints.directory.parent, storage).pin(folder)
