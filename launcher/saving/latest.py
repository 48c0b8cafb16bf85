"""The checkpoint that a restart would load now: choosing it, replacing it, and pruning behind it."""

from __future__ import annotations

from datetime import datetime, timezone
from pathlib import Path

from safelaunch.checkpoint import Folder, Manifest
from safelaunch.errors import FatalError, NodeError
from safelaunch.text import size

from ..leader.accounts import Accounts
from ..leader.context import LeaderContext
from ..storage.checkpoints import Checkpoint
from ..storage.pruning import Sweep
from .coverage import Plan
from .doubts import Doubts
from .finder import CheckpointFinder
from .held import HeldCheckpoint
from .memory_tier import LAST_TRIES, MemoryTier

IN_TRAINING = ("periodic", "milestone", "requested")  # the reasons of the checkpoints after which the ranks go on
_HEIRS_LEAD = 1000  # so that an heir's checkpoints sort after those that the lost leader may still publish


class LatestCheckpoint:
    """It is the newest held checkpoint, or else the newest on the storage. The ledger's `latest` is the second."""

    def __init__(self, context: LeaderContext, accounts: Accounts) -> None:
        self.durable: Checkpoint | None = None
        self.memory = MemoryTier(context, lambda: self.checkpoint)
        self.held, self.backlog = self.memory.held, self.memory.backlog
        self.doubts = Doubts(context.group, context.console)
        self._context, self._accounts = context, accounts
        self._finder = CheckpointFinder(context)
        self._sequence = 0
        self._unusable: str | None = None  # the newest on the storage, if an heir could read none of them
        self._seconds = 0.0  # that it took to write
        self._periodic_at = context.clock.now()  # of the last periodic checkpoint, or of one in its place
        self._owes_pruning = False
        self._prunes_when_written = False  # a sweep would take a folder that is being written for debris
        self.backlog.saved.subscribe(self._note_saved)
        self.backlog.emptied.subscribe(self._prune_if_put_off)

    @property
    def checkpoint(self) -> Checkpoint | None:
        held, durable = self.held.newest, self.durable
        return held.checkpoint if held and (durable is None or held.checkpoint.order > durable.order) else durable

    @property
    def name(self) -> str | None:
        return None if self.checkpoint is None else self.checkpoint.path.name

    @property
    def stored(self) -> Checkpoint | None:
        """The checkpoint, unless it has been deleted and so must be saved again."""
        found = self.checkpoint
        return found if found is not None and self._context.checkpoints.holds(found) else None

    def has(self, call: int, serial: int) -> bool:
        """Whether a restart would begin at this commit, or beyond it."""
        return not serial or (self.stored is not None and self.stored.position >= (call, serial))

    def saved(self, call: int) -> tuple[int, int]:
        """The serial and the step that a restart would give this call of `protect`."""
        manifest = self.stored.manifest if self.stored is not None else None
        return (manifest.serial, manifest.step) if manifest is not None and manifest.call == call else (0, 0)

    def in_memory(self) -> HeldCheckpoint | None:
        """The checkpoint, if the roster's nodes hold all of it and the next attempt is to begin from it."""
        ledger, held = self._context.ledger, self.held.find(self.stored.path.name if self.stored else None)
        if held is None or ledger.turning or self.doubts.affect(held.checkpoint):
            return None
        return held if held.is_on(self._context.group.roster) else None

    # Finding it.

    def choose(self) -> bool:
        """Settle the checkpoint that the next attempt will load, and fall back if it is found damaged.

        Returns False if there is none because another leader has taken over, and has pruned what this one knew of.
        """
        self._context.checkpoints.pruner.stop()  # until the ranks have resumed, the storage is theirs
        self._prunes_when_written = False
        try:
            self._choose()
        except FatalError as error:
            if isinstance(error, NodeError) or not self._finder.read(self._context.checkpoints.history.superseded):
                raise
            self._context.group.supersede()
            return False
        return True

    def _choose(self) -> None:
        context, began = self._context, self._context.clock.now()
        self.held.gather()
        self.backlog.give_up_broken()
        self.held.drop_strays()
        self._write_doubted()
        if context.ledger.held and self.in_memory() is None:  # the ranks will look for a part of it on the storage
            self.backlog.flush()
        ledger = context.ledger
        knows_durable = ledger.latest == (self.durable.path.name if self.durable else None)
        if self.in_memory() is not None and (context.group.unrivalled or (ledger.settled and knows_durable)):
            return
        if ledger.protected or not ledger.begun or not context.settings.alone:
            self._search()
            if ledger.protected:
                seconds = context.clock.now() - began
                context.run.event("verified", ledger.attempt, "the checkpoint to restart from", seconds=seconds)

    def _write_doubted(self) -> None:
        """Its holders check a held checkpoint as they write it, and the ranks then have one more tier to try."""

        def doubted() -> list[str]:
            return [h.name for h in self.held if self.held.is_unsaved(h.name) and self.doubts.affect(h.checkpoint)]

        if doubted() and not self.backlog.flush(LAST_TRIES) and not self._context.clock.signals:
            for name in doubted():
                self.memory.lose(name, f"the ranks cannot read it, and it cannot be written: {self.backlog.problem}")

    def _search(self) -> None:
        """Another leader may have saved more, and may have passed over what the nodes hold."""
        checkpoints, ledger = self._context.checkpoints, self._context.ledger
        try:
            found = self._newest_stored()
        except FatalError as error:
            if isinstance(error, NodeError) or not ledger.held:
                raise
            self._write_held()  # nothing on the storage is usable, but what the nodes hold will be
            ledger, found = self._context.ledger, self._newest_stored()
        self._unusable = None
        if ledger.held:
            past = self._finder.read(checkpoints.history.read)
            for name in self._context.ledger.held:
                if (folder := Folder.at(Path(name))) is not None and past.passed_over_by(folder) is not None:
                    self.backlog.drop(name)
        is_news = self._context.ledger.latest != ledger.latest  # a held one has been written meanwhile
        if not is_news or (found is not None and self.durable is not None and found.order > self.durable.order):
            self.durable = found
        self.doubts.settle(found.lineage if found is not None else ())
        if self.in_memory() is None:
            self._write_held()

    def _newest_stored(self) -> Checkpoint | None:
        checkpoints, ledger = self._context.checkpoints, self._context.ledger
        for name in ledger.held:
            checkpoints.overlook(name)
        # If our newest holds all that the last attempt finished, no other node's can be better.
        found = self._finder.newest((ledger.latest, *ledger.held)[-1] if ledger.settled else None, self.doubts.names)
        if found is None and ledger.latest is not None:
            gone = checkpoints.directory / ledger.latest
            raise FatalError(f"{gone} is gone, and safelaunch will not start the run from scratch")
        return found

    def _write_held(self) -> None:
        if (held := self.held.newest) is not None and not self.backlog.flush():
            raise NodeError(f"step {held.checkpoint.manifest.step} is not on the storage: {self.backlog.problem}")

    def go_back(self, checkpoint: Checkpoint | None) -> None:
        """Make an earlier checkpoint, which has been verified, the one that a restart loads."""
        self.memory.leave_all()
        self.durable, self._unusable = checkpoint, None
        folder = Folder.at(checkpoint.path) if checkpoint is not None else None
        if (
            folder is not None and folder.attempt == self._context.ledger.attempt
        ):  # a fork's copy, which ours must follow
            self._sequence = max(self._sequence, folder.sequence)

    def inherit(self) -> None:
        """Go on from the checkpoints that an earlier leader had announced in this attempt."""
        checkpoints, ledger = self._context.checkpoints, self._context.ledger
        checkpoints.history.take_over(ledger.attempt)
        held = (folder for name in ledger.held if (folder := Folder.at(Path(name))) is not None)
        last = max((folder.sequence for folder in held if folder.attempt == ledger.attempt), default=0)
        self._sequence = max(last, self._finder.read(lambda: checkpoints.last_sequence(ledger.attempt))) + _HEIRS_LEAD
        if ledger.latest is not None:
            for name in ledger.held:
                checkpoints.overlook(name)
            try:
                self.durable = self._finder.read(lambda: checkpoints.newest(ledger.latest, verify=False))
            except FatalError as error:  # the nodes or the ranks may have a whole one. If not, `choose` says so
                if isinstance(error, NodeError):
                    raise
                self._unusable = ledger.latest
        self.held.gather()

    # Replacing it.

    def draft(self, plan: Plan, reason: str, milestone: bool = False) -> tuple[Path, Manifest]:
        """The folder of a new checkpoint, and its manifest without the files."""
        self._sequence += 1
        ledger, latest = self._context.ledger, self.checkpoint
        # A later call's checkpoint must not say that the earlier calls had none, if theirs are damaged.
        before, lineage = (latest.manifest, latest.lineage) if latest else (None, (self._unusable,) * plan.call)
        # One rank gives no evidence of which random state all have alike, and the job may grow again.
        inherits = before is not None and before.call == plan.call and len(plan.records) == 1
        return self._context.checkpoints.new_folder(plan.step, ledger.attempt, self._sequence), Manifest(
            step=plan.step,
            serial=plan.serial,
            attempt=ledger.attempt,
            world_size=len(plan.records),
            reason=reason,
            exact=not plan.caveats,
            inexact_because=plan.caveats,
            seed=ledger.seed,
            call=plan.call,
            earlier=(*lineage, *[None] * plan.call)[: plan.call],
            created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            files={},
            previous=latest.path.name if latest is not None else None,
            resizable=plan.resizable and (before is None or before.resizable),  # a restart loads earlier calls too
            lockstep=before.lockstep if before is not None and inherits else plan.lockstep,
            milestone=milestone,
            due=reason != "periodic" and self._periodic_is_due(plan),
        )

    def _periodic_is_due(self, plan: Plan) -> bool:
        """A failure drops the periodic checkpoint that is on its way, and a restart begins the interval anew."""
        every = self._context.settings.checkpoint_every
        if every.steps:
            return plan.step // every.steps > self.saved(plan.call)[1] // every.steps
        return bool(every.seconds and self._context.clock.now() >= self._periodic_at + every.seconds)

    def take(self, published: Checkpoint, seconds: float) -> None:
        """Make this the newest on the storage, unless a later commit has been saved while it was being written."""
        durable = self.durable
        if durable is None or not self._context.checkpoints.holds(durable) or durable.position < published.position:
            self.durable, self._seconds = published, seconds
        self._note_due(published.manifest)
        self.memory.note_published(published)

    def _note_due(self, manifest: Manifest) -> None:
        if manifest.due or manifest.reason == "periodic":
            self._periodic_at = self._context.clock.now()

    def announce(self, reason: str) -> None:
        """Put the newest checkpoint on the storage into the events, the metrics and the ledger."""
        assert self.durable is not None
        self._note_written(self.durable, reason, self._seconds)
        self._context.group.amend(latest=self.durable.path.name, step=self.durable.manifest.step, **self._binding())
        if reason in IN_TRAINING:  # any other waits for the end of the attempt, when no writer is left
            self._prune()

    def _note_written(self, checkpoint: Checkpoint, reason: str, seconds: float) -> None:
        manifest, name = checkpoint.manifest, checkpoint.path.name
        self._context.run.event(
            "checkpoint", manifest.attempt, reason, step=manifest.step, folder=name, seconds=seconds
        )
        self._accounts.note_checkpoint(seconds)

    def _binding(self) -> dict[str, object]:
        """What the ledger says of the next attempt, now that this one has a checkpoint."""
        latest = self.checkpoint
        assert latest is not None
        tied = None if latest.manifest.resizable else latest.manifest.world_size
        return {"protected": True, "extending": False, "world_size": tied}

    def hold(self, checkpoint: Checkpoint, source: str, began: float) -> None:
        """Make this one, which the nodes have just put into their memory, the latest. Raises RescueError."""
        self.memory.hold(checkpoint, source, began)
        self._context.group.amend(**self._binding())
        self._note_due(checkpoint.manifest)

    def _note_saved(self, held: HeldCheckpoint) -> None:
        context, checkpoint, manifest = self._context, held.checkpoint, held.checkpoint.manifest
        if self.durable is None or checkpoint.order > self.durable.order:
            self.durable = checkpoint
        self.held.note_saved(held.name, latest=self.durable.path.name, step=self.durable.manifest.step)
        seconds = context.clock.now() - held.began
        context.console.announce(summary("saved", manifest, held.source, seconds))
        self._note_written(checkpoint, manifest.reason, seconds)
        self.memory.free()

    def conclude(self) -> None:
        self.memory.conclude()

    def close(self) -> None:
        self.memory.close()

    # Pruning.

    def end_attempt(self, still_leading: bool) -> None:
        """A leader that may be the one that is cut off prunes only once it has claimed the next attempt."""
        self.memory.end_attempt()
        self._owes_pruning, self._prunes_when_written = True, False
        if still_leading:
            self._prune(saving=False)

    def note_resumed(self) -> None:
        """The ranks have resumed. `choose` may have cut the last attempt's pruning short."""
        self.backlog.end_head_start()
        if self._owes_pruning:
            self._owes_pruning = False
            self._prune(saving=False)

    def _prune_if_put_off(self) -> None:
        context, group, latest = self._context, self._context.group, self.durable
        if self._prunes_when_written and not group.deposed and all(peer.lost is None for peer in group.roster):
            self._prune(context.ledger.running and latest is not None and latest.order[0] == context.ledger.attempt)

    def _prune(self, saving: bool = True) -> None:
        context, checkpoints, latest = self._context, self._context.checkpoints, self.durable
        self._prunes_when_written = self.backlog.owes
        if self._prunes_when_written:
            return

        def look_for_successor() -> None:
            if checkpoints.history.superseded():
                context.clock.post(context.group.supersede)

        def warn(error: OSError) -> None:
            context.console.warn(f"cannot prune {checkpoints.directory}: {error.strerror or error}", "pruning")

        context.run.later(look_for_successor)
        may_be_left = context.ledger.turning or self.doubts.affect(latest)  # an heir's is the one that a turn leaves
        if latest is not None and self._sequence and not may_be_left:
            sweep = Sweep(latest.path, latest.manifest, context.settings.keep_checkpoints, saving)
            checkpoints.pruner.start(sweep, context.clock, warn)


def summary(verb: str, manifest: Manifest, source: str, seconds: float) -> str:
    return f"{verb} step {manifest.step} from {source} ({size(manifest.nbytes)}, {seconds:.2f} s)"
