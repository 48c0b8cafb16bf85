"""Saves the newest consistent step of an attempt, from its live ranks or else from a snapshot."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from safelaunch.still_files import basis_of
from safelaunch.text import count

from ..cluster.peers import Peer
from ..leader.context import LeaderContext
from ..meter import metered
from ..storage.publish import Contents
from .census import Census
from .copies import Copies
from .coverage import Plan, Standing, Uncovered, choose, share_out
from .demands import Demands
from .destination import Destination
from .digests import collect_digests
from .holdings import Holdings
from .latest import LatestCheckpoint, summary
from .movement import STALLED, Movement
from .outcome import Outcome
from .periodic import Periodic
from .rescue import Rescue
from .shares import RescueError, cause
from .small_state import SmallStateWrite
from .snapshot import Snapshot, SnapshotWrite
from .stand_ins import SnapshotSearch

_CLEANUP_SECONDS = 5.0
_BEFORE_A_RESTART = "failure", "resize"


class Saver:
    def __init__(
        self, context: LeaderContext, latest: LatestCheckpoint, holdings: Holdings, periodic: Periodic, demands: Demands
    ) -> None:
        self._demands = demands
        self._context, self._latest, self._holdings, self._periodic = context, latest, holdings, periodic
        self._clock, self._ranks, self._timeout = context.clock, holdings.ranks, context.settings.rescue_timeout

    def save(self, census: Census, reason: str, up_to: int | None = None) -> Outcome:
        """No step after `up_to` is saved."""
        clock, ranks, latest, began = self._clock, self._ranks, self._latest, self._clock.now()
        search = SnapshotSearch(self._holdings, self._context.settings.peer_copies)
        search.recover_records()
        standings = census.settle(self._holdings)
        self._periodic.settle(wait=False)
        progress = ranks.progress()
        call = max((found.call for found in progress), default=0)
        serial, finished = max(((r.serial, r.step) for s in standings.values() for r in s.records), default=(0, 0))
        if latest.has(call, serial):
            return Outcome(finished, finished, None, None)
        if ranks.not_whole:
            return Outcome(finished, latest.saved(call)[1], None, "a rank's state is only partly restored")

        # A turn reads the storage, and a node that leaves takes its memory along.
        is_leaving = clock.signals or ranks.group.deposed or any(peer.lost is None for peer in ranks.group.leaving)
        may_hold = reason in _BEFORE_A_RESTART and up_to is None and not is_leaving

        def saved(source: str, problem: str | None) -> Outcome:
            found = latest.checkpoint
            assert found is not None
            held = latest.held.find(found.path.name) is not None
            text = summary("rescued" if held else "saved", found.manifest, source, clock.now() - began)
            return Outcome(finished, found.manifest.step, text, problem, held)

        # Half of the time, so that the others can still write if a rank never answers.
        standings = collect_digests(self._holdings, standings, self._timeout / 2)
        problem = None
        while isinstance(plan := choose(standings, self._holdings.evidence, latest.saved(call)[0]), Plan):
            if up_to is not None and plan.step > up_to:
                break
            # A framework commits a step several times, and an exact commit is worth more than a later one.
            has_exact = latest.checkpoint is not None and latest.checkpoint.manifest.exact
            if plan.donors and latest.saved(call)[1] == finished and has_exact:
                return Outcome(finished, finished, None, None)
            broken_off = 0
            for found in progress:
                broken_off |= found.broken_off if (found.call, found.serial) == (call, plan.serial) else 0
            try:
                source = self._rescue(plan, reason, broken_off, may_hold, began)
            except (RescueError, OSError) as error:
                problem = f"step {plan.step} could not be saved: {cause(error)}"
            else:
                behind = f"step {finished} was not held whole by clean ranks" if plan.step < finished else None
                return saved(source, problem or behind)
            # If writers have died, the others may still hold an earlier step.
            if not (dead := [rank for rank in plan.writers if not ranks[rank].connected]) or clock.hurried:
                break
            standings |= {rank: Standing(standings[rank].records, range(0), "was gone") for rank in dead}
        problem = problem or (plan.reason if isinstance(plan, Uncovered) else "")

        if may_hold:
            self._periodic.await_writes()
        else:
            self._periodic.settle(wait=True)

        def is_wanted(call: int, serial: int, step: int) -> bool:
            return (up_to is None or step <= up_to) and not latest.has(call, serial)

        for snapshot in search.newest_first(self._periodic.snapshots, is_wanted):
            why = self._save_snapshot(snapshot, reason, may_hold, began)
            if why is None:
                return saved(snapshot.description, problem if snapshot.plan.step < finished else None)
            problem += f"; nor could the snapshot of step {snapshot.plan.step}: {why}" if why else ""
        return Outcome(finished, latest.saved(call)[1], None, "; ".join(filter(None, (problem, search.problem))))

    def _make_room(
        self, plan: Plan, parts: Mapping[int, Sequence[Copies]], keeper: Callable[[Peer], Peer] = lambda home: home
    ) -> bool:
        shares: Counter[Peer] = Counter()
        for rank, nbytes in plan.division.disjoint_bytes.items():
            shares[keeper(self._ranks[rank].peer)] += nbytes
        for rank, copies in parts.items():
            shares[keeper(self._ranks[rank].peer)] += sum(found.piece.nbytes for found in copies)
        return self._latest.memory.make_room(shares, self._ranks.room)

    def _save_snapshot(self, snapshot: Snapshot, reason: str, may_hold: bool, began: float) -> str | None:
        """Returns what went wrong, which is nothing but an empty text if a periodic checkpoint has taken its place."""
        context, latest, plan = self._context, self._latest, snapshot.plan
        if may_hold and self._make_room(plan, snapshot.parts, snapshot.keeper):
            write = SnapshotWrite(context, latest, self._holdings, snapshot, reason, self._demands.label(plan), True)
            try:
                if isinstance(made := write.result(), str):
                    raise RescueError(made)
                latest.hold(made, snapshot.description, began)
            except RescueError as error:
                latest.held.drop(write.folder.name)
                write.label.end(cause(error))
            else:
                write.label.end(made)
                return None
        self._periodic.settle(wait=True)
        if latest.has(plan.call, plan.serial):
            return ""
        outcome = SnapshotWrite(context, latest, self._holdings, snapshot, reason, self._demands.label(plan)).conclude()
        return outcome if isinstance(outcome, str) else None

    def _rescue(self, plan: Plan, reason: str, broken_off: int, may_hold: bool, began: float) -> str:
        """Have the live ranks write the plan's step, into memory if it can be. Returns who wrote, for the user."""
        loads = {rank: plan.division.disjoint_bytes[rank] for rank in plan.writers}
        if may_hold and self._make_room(plan, share_out(plan.copies, loads)):
            try:
                return self._write(plan, reason, broken_off, began, held=True)
            except (RescueError, OSError) as error:
                is_intact = all(self._ranks[rank].connected for rank in plan.writers)
                if self._clock.hurried or not is_intact or STALLED in str(error):  # the storage would do no better
                    raise
        return self._write(plan, reason, broken_off, began, held=False)

    def _write(self, plan: Plan, reason: str, broken_off: int, began: float, held: bool) -> str:
        clock, latest, destination = self._clock, self._latest, Destination(self._context, self._latest, held)
        turn = destination.turn()
        clock.until(lambda: turn.done() or clock.hurried)
        writing_since = clock.now()
        folder, manifest = latest.draft(plan, reason)
        destination.check(manifest)
        label, movement = self._demands.label(plan), Movement(self._context.group, folder, self._timeout)
        try:
            movement.call(lambda: destination.begin(folder))
            with metered(f"{'rescuing' if held else 'saving'} step {plan.step}", plan.nbytes, lambda: movement.nbytes):
                small = SmallStateWrite(self._ranks, plan, self._holdings.small_state(plan), folder, None, held)
                say = self._context.console.announce
                shares = Rescue(self._holdings, plan, folder, basis_of(manifest), movement, say, held).run()
                small.wait(movement)
            manifest = label.put_on(manifest)
            contents = Contents(plan, shares, small.result(), manifest, broken_off, self._holdings.witnesses.of(plan))
            published = movement.call(lambda: destination.publish(folder, contents))
            source = count(len({share.written.rank for share in shares}) or len(plan.writers), "rank")
            if held:
                latest.hold(published, source, began)
            else:
                latest.take(published, clock.now() - writing_since)
        except (RescueError, OSError) as error:
            movement.close()
            label.end(cause(error))
            if held:
                latest.held.drop(folder.name)
            with contextlib.suppress(OSError):  # on a full disk, the next attempt needs the room
                clock.call(lambda: destination.discard(folder), min(self._timeout, _CLEANUP_SECONDS))
            raise
        movement.close()
        label.end(published)
        return source
