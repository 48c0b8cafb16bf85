"""A copy of one commit, spread over the memory of the nodes' agents, and how it becomes a checkpoint."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from safelaunch.checkpoint import Folder
from safelaunch.journal import Record
from safelaunch.messages import Message, Witnessed
from safelaunch.still_files import basis_of
from safelaunch.text import some
from safelaunch.transfer import why_congested

from ..cluster.peers import Peer
from ..leader.context import LeaderContext
from ..protocol.orders import FlushShares, SharesFlushed
from ..storage.checkpoints import Checkpoint
from ..storage.publish import Contents
from .copies import Copies
from .coverage import Plan
from .demands import Label
from .destination import Destination
from .holdings import Holdings
from .latest import IN_TRAINING, LatestCheckpoint
from .movement import STALLED, Movement
from .shares import RescueError, Share, cause
from .small_state import SmallStateWrite
from .witnesses import belongs

_WITNESS_SECONDS = 2.0  # and the time of a step: how long a written checkpoint waits for the next step to begin


@dataclass(frozen=True, eq=False)
class Snapshot:
    plan: Plan
    parts: Mapping[int, Sequence[Copies]]  # by rank, what its buffer holds besides its disjoint groups
    small: Mapping[int, Record]  # the records that their nodes have not kept
    side: int  # which of the two sets of buffers it is in
    stand_ins: Mapping[Peer, Peer] = field(default_factory=dict)  # for each lost node, the holder of its copy

    def keeper(self, home: Peer) -> Peer:
        """The node that has the shares of the ranks on `home`."""
        return self.stand_ins.get(home, home)

    @property
    def description(self) -> str:
        """What a checkpoint was made from, for the user."""
        holders, lost = ([peer.node.host for peer in peers] for peers in (self.stand_ins.values(), self.stand_ins))
        return f"a snapshot, with {some(holders)} standing in for {some(lost)}" if lost else "a snapshot"


class SnapshotWrite:
    """Makes a checkpoint of a snapshot while the leader does other things. Each stage starts the next.

    The folder is made, each node writes its own parts, the witnesses are awaited, and the manifest is published.
    If nothing moves for the timeout it is done, and has failed. What its writers do after that stays in its own folder,
    which is removed when the last of them has ended, unless it is whole and has its manifest by then.
    """

    def __init__(
        self,
        context: LeaderContext,
        latest: LatestCheckpoint,
        holdings: Holdings,
        snapshot: Snapshot,
        reason: str,
        label: Label,
        held: bool = False,
    ) -> None:
        """With `held`, the files go into the nodes' memory."""
        self.snapshot, self._ranks, witnesses = snapshot, holdings.ranks, holdings.witnesses
        self.reason, self.label = reason, label
        self._clock, self._checkpoints, self._latest = context.clock, context.checkpoints, latest
        timeout, self._began = context.settings.rescue_timeout, context.clock.now()
        self.folder, self._manifest = latest.draft(snapshot.plan, reason)
        self._published: Future[Checkpoint] = Future()
        self._witnesses = witnesses.of(snapshot.plan)
        self._listening = witnesses.added.subscribe(self._add_witness)
        step_seconds = max(record.seconds for record in snapshot.plan.records.values())
        self._patience = min(_WITNESS_SECONDS + step_seconds, timeout / 2) if reason in IN_TRAINING else 0.0
        self._writing: dict[Peer, list[int]] = {}
        self._small: SmallStateWrite | None = None
        self._shares: list[Share] = []
        self._problem: str | None = None
        self._written = self._ending = False
        self._destination, self._group, self._timeout = Destination(context, latest, held), context.group, timeout
        self._movement: Movement
        self._destination.turn().add_done_callback(self._begin)

    def _begin(self, _: object) -> None:
        self._movement = Movement(self._group, self.folder, self._timeout)
        self._movement.stopped.subscribe(self._give_up)
        try:
            if (problem := self._problem or (None if self._destination.held else why_congested())) is not None:
                raise RescueError(problem)
            self._destination.check(self._manifest)
        except RescueError as error:
            self._fail(error)
        else:
            self._clock.then(self._movement.watched(lambda: self._destination.begin(self.folder)), self._flush)

    @property
    def done(self) -> bool:
        return self._published.done()

    def result(self) -> Checkpoint | str:
        """Wait for the checkpoint. Returns it, or what went wrong."""
        try:
            return self._clock.result(self._published, math.inf)
        except (RescueError, OSError) as error:
            self.abandon()
            return cause(error)

    def conclude(self) -> Checkpoint | str:
        """As `result`, and take the checkpoint, which is on the storage, as the latest."""
        if isinstance(outcome := self.result(), Checkpoint):
            self._latest.take(outcome, self._clock.now() - self._began)
        self.label.end(outcome)
        return outcome

    def go_without_witnesses(self) -> None:
        """The ranks have stopped, so their next step will not come."""
        self._patience = 0.0
        self._publish_if_ready()

    def abandon(self) -> None:
        self._problem = self._problem or "it was given up"
        self._publish_if_ready()

    def _give_up(self) -> None:
        self._problem = self._problem or STALLED
        self._fail(RescueError(self._problem))
        self._publish_if_ready()

    def _fail(self, error: BaseException) -> None:
        self._listening.cancel()
        self._movement.close()
        if not self.done:
            self._published.set_exception(error)

    def _flush(self, begun: Future[None]) -> None:
        if (error := begun.exception()) is not None or self._problem is not None:
            self._discard(error or RescueError(self._problem))
            return
        plan, parts, side = self.snapshot.plan, self.snapshot.parts, self.snapshot.side
        for rank in parts:
            self._writing.setdefault(self.snapshot.keeper(self._ranks[rank].peer), []).append(rank)
        held = self._destination.held
        for peer, ranks in list(self._writing.items()):
            allotments = tuple(plan.division.allot(rank, (c.piece.key for c in parts[rank])) for rank in ranks)
            call = peer.call(FlushShares(str(self.folder), side, allotments, basis_of(self._manifest), held))
            call.add_done_callback(functools.partial(self._note_flushed, peer))
        small, keeper = self.snapshot.small, self.snapshot.keeper
        self._small = SmallStateWrite(self._ranks, plan, small, self.folder, side, held, keeper)
        self._small.ended.subscribe(self._await_witnesses)
        self._await_witnesses()

    def _note_flushed(self, peer: Peer, call: Future[Message | None]) -> None:
        del self._writing[peer]
        self._movement.note()
        if not isinstance(result := call.result(), SharesFlushed):
            self._problem = self._problem or f"a part of it went with {peer.node.host}"
        elif result.problem is not None:
            self._problem = self._problem or result.problem
        else:
            files, spots = result.written.files, result.written.spots
            self._shares += (Share(file, spots[file.spots], self.snapshot.parts[file.rank]) for file in files)
        self._await_witnesses()

    def _await_witnesses(self) -> None:
        if self._writing or self._small is None or not self._small.done:
            return  # all must have ended before the folder can be cleared
        self._written, self._problem = True, self._problem or self._small.problem
        self._publish_if_ready()
        if not self._ending:
            self._clock.later(self._patience, self.go_without_witnesses)

    def _add_witness(self, rank: int, witness: Witnessed) -> None:
        if belongs(self.snapshot.plan, rank, witness):
            self._witnesses[rank] = witness
            self._publish_if_ready()

    def _publish_if_ready(self) -> None:
        plan = self.snapshot.plan
        if not self._written or self._small is None or self._ending:
            return
        if self._problem is not None:
            self._discard(RescueError(self._problem))
        elif not self._patience or len(self._witnesses) == len(plan.records):
            self._end()
            shares = sorted(self._shares, key=lambda share: share.written.rank)
            broken_off = 0  # a loop that was left after this commit has no next step, and so no witness to say so
            for found in self._ranks.progress():
                broken_off |= found.broken_off if (found.call, found.serial) == (plan.call, plan.serial) else 0
            manifest = self.label.put_on(self._manifest)
            contents = Contents(plan, shares, self._small.result(), manifest, broken_off, self._witnesses)
            publish = self._movement.watched(lambda: self._destination.publish(self.folder, contents))
            release = self._checkpoints.pruner.spare(self.folder.name)
            self._clock.then(publish, functools.partial(self._note_published, release))

    def _note_published(self, release: Callable[[], None], published: Future[Checkpoint]) -> None:
        release()
        if (error := published.exception()) is not None:
            self._discard(error, unless_whole=self._problem is not None and not self._destination.held)
        elif not self.done:
            self._movement.close()
            self._published.set_result(published.result())

    def _discard(self, error: BaseException, unless_whole: bool = False) -> None:
        """If the manifest has appeared in a write that was given up, a restart may since have resumed from it."""
        self._end()
        self._problem = self._problem or str(error)

        def discard() -> None:
            folder = Folder.at(self.folder)
            if not unless_whole or folder is None or folder.unpublished(self._checkpoints.storage):
                self._destination.discard(self.folder)

        self._clock.then(discard if self.done else self._movement.watched(discard), lambda _: self._fail(error))

    def _end(self) -> None:
        self._ending = True
        self._listening.cancel()
