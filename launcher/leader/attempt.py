"""One attempt as the leader sees it, from the start of its workers to their end."""

from __future__ import annotations

import signal
import sys

from safelaunch import messages as m

from ..cluster.peers import Peer
from ..diagnosis.diagnoser import Diagnoser, Diagnosis
from ..diagnosis.failures import Failure
from ..diagnosis.watchdog import Hang, Watchdog
from ..protocol.orders import Start
from ..saving.census import Census
from ..saving.demands import Demands
from ..saving.evidence import Evidence
from ..saving.final import FinalSave
from ..saving.holdings import Holdings
from ..saving.latest import IN_TRAINING, LatestCheckpoint
from ..saving.on_demand import OnDemand
from ..saving.outcome import Outcome
from ..saving.periodic import Periodic
from ..saving.saver import Saver
from .accounts import Accounts
from .context import LeaderContext
from .ranks import Ranks
from .resumption import Resumption
from .shutdown import Shutdown

_LOOK_AGAIN_SECONDS = 0.1


class Attempt:
    """Holds the attempt's parts, and gives each its turn."""

    def __init__(
        self,
        context: LeaderContext,
        latest: LatestCheckpoint,
        accounts: Accounts,
        start: Start,
        evidence: Evidence | None = None,
    ) -> None:
        """An heir brings the `evidence` that it has been sent."""
        self.number, self.start = start.attempt, start
        self.ranks = ranks = Ranks(context.group, start)
        self.resumption = Resumption(context, accounts, ranks, start)
        self._context, self._latest = context, latest
        self._holdings = Holdings(ranks, evidence)
        self.demands = Demands(context, latest, ranks)
        self._periodic = Periodic(context, latest, self._holdings, self.demands, self._pause_and_save)
        self._on_demand = OnDemand(self.demands, ranks, self._periodic, self._take_on_demand)
        self._saver = Saver(context, latest, self._holdings, self._periodic, self.demands)
        self._final = FinalSave(context, latest, ranks, self._save, self._reopen)
        self._watchdog = Watchdog(context, ranks)
        self.diagnoser = Diagnoser(context, ranks, self._watchdog, start)
        self._shutdown = Shutdown(context, latest, ranks)
        self._census: Census | None = None  # of the failure
        self._hang: Hang | None = None
        self._no_newcomers_until = 0.0
        self._settled = False  # whether a checkpoint holds every finished step
        self._settled_by: str | None = None  # which one. If that is held, it may yet be lost
        self._closed = False

    def watch(self) -> None:
        """Returns when all workers have succeeded, when one has failed, or when the nodes are to change."""
        ranks, clock = self.ranks, self._context.clock

        def over() -> bool:
            return bool(self.failed or self.leavers() or not ranks.running or self._must_regroup())

        while not over():
            if ranks.finishing:
                self._final.save()
                continue
            seconds = min(self._periodic.advance(), self._on_demand.advance())
            if self._watchdog.seconds_to_next_look() <= 0:
                if (hang := self._watchdog.look()) is not None:
                    self._hang = hang
                    return
                self.resumption.look()
            if self._context.ledger.world_size is None and self._holdings.evidence.tie() != m.FREE:
                self._context.group.amend(world_size=len(ranks))
            seconds = min(seconds, self._watchdog.seconds_to_next_look())
            clock.until(lambda: over() or ranks.finishing or self._periodic.has_news() or self.demands.news, seconds)

    @property
    def failed(self) -> bool:
        return self.ranks.failed or self._hang is not None

    def leavers(self) -> dict[Peer, signal.Signals]:
        """The nodes that have had a signal. Another node whose workers have all succeeded can just go."""
        group, signals = self._context.group, self._context.clock.signals
        found = {group.me: signals[0]} if signals else {}
        for peer in group.leaving:
            if peer.leaving is not None and any(state.process.exit_code != 0 for state in self.ranks.on(peer)):
                found[peer] = signal.Signals(peer.leaving)
        return found

    def is_draining(self) -> bool:
        """A node is leaving, and no failure elsewhere has to be shown first."""
        leavers = self.leavers()
        faults = (state.failure.fault for state in self.ranks if state.failed and state.peer not in leavers)
        return bool(leavers) and all(fault is not None and fault.from_peer for fault in faults)

    def _must_regroup(self) -> bool:
        group = self._context.group
        if group.deposed:
            return True
        if not group.newcomers() or group.clock.now() < self._no_newcomers_until:
            return False
        if self._can_grow():
            return True
        self._no_newcomers_until = group.clock.now() + _LOOK_AGAIN_SECONDS  # not through all ranks after every event
        return False

    def _can_grow(self) -> bool:
        ranks, group, evidence = self.ranks, self._context.group, self._holdings.evidence
        if ranks.finishing or any(state.process.ended or not state.running for state in ranks):
            return False
        # Only a first commit shows whether the state would load on another number of ranks.
        protects = group.ledger.protected or ranks.protected
        return not protects or (evidence.knows(len(ranks)) and evidence.tie() == m.FREE)

    # Saving.

    def save(self, reason: str, up_to: int | None = None) -> Outcome:
        """Bring the ranks to rest, unless a failure has, and save their newest consistent step up to that one."""
        census = self._census or Census(self.ranks, False, self._context.settings.rescue_timeout)
        return self._save(reason, census, up_to)

    def _save(self, reason: str, census: Census, up_to: int | None = None) -> Outcome:
        began = self._context.clock.now()
        outcome = self._saver.save(census, reason, up_to)
        if outcome.summary is not None and not outcome.held:
            self._latest.announce(reason)
        if reason not in IN_TRAINING:
            self._finish_demanded()
        self.diagnoser.await_exits()
        self._watchdog.excuse(self._context.clock.now() - began)
        self._settled, self._settled_by = not outcome.steps_lost, self._latest.name
        if outcome.summary is None and outcome.problem is not None:
            self._context.run.event("not_saved", self.number, outcome.problem, steps_lost=outcome.steps_lost)
        return outcome

    def _pause_and_save(self, reason: str) -> None:
        """A scheduled checkpoint when there is no memory for a copy."""
        if (problem := self.save(reason).problem) is not None:
            self._context.console.warn(f"a {reason} checkpoint is not saved: {problem}", f"{reason} checkpoint")
        if not self.ranks.failed:
            self._reopen()

    def _take_on_demand(self, reason: str) -> str | None:
        clock, problem = self._context.clock, None
        began, census = clock.now(), Census(self.ranks, False, self._context.settings.rescue_timeout)
        copied = self._periodic.copy_at_rest(census.settle(self._holdings))
        self._watchdog.excuse(clock.now() - began)
        if not copied and not self.ranks.failed:
            problem = self._save(reason, census).problem
        if not self.ranks.failed:
            self._reopen()
        return problem

    def _finish_demanded(self) -> None:
        self._periodic.finish_demanded()
        self.demands.place()
        self.demands.await_storage()
        self.demands.reconcile()

    def carry_on(self, seconds: float) -> None:
        """Train on after a save for newcomers that are not taken in, and ignore them for this long."""
        self._no_newcomers_until = self._context.clock.now() + seconds
        self._reopen()

    def _reopen(self) -> None:
        self._settled = False
        self.ranks.tell_all(m.Reopen())

    # A failure, and the end.

    def diagnose(self) -> Diagnosis:
        """Tell the workers, find the root cause and show it, and ask where the other ranks are."""
        ranks = self.ranks
        if self._hang is not None:
            ranks.refresh()  # the ranks of a node that has fallen silent look as if they hung
            self._hang = None if any(peer.lost for peer in ranks.roster) and ranks.failed else self._hang
        before, hang = self._watchdog.ranks(), self._hang
        self._census = Census(ranks, True, self._context.settings.rescue_timeout, hang)
        return self.diagnoser.of_hang(hang) if hang is not None else self.diagnoser.of_failure(self._census, before)

    def let_handlers_run(self, root: Failure) -> bool:
        """Returns True if every rank's script has caught its exception, and the attempt goes on."""
        if caught := self._shutdown.let_handlers_run(root.rank):
            self._census = None
            self._watchdog.note_shown(root.message)
            self._reopen()
        return caught

    def stop(self, forward: signal.Signals | None) -> None:
        """End the workers. A script gets the signal `forward` first, and time to handle it, as under torchrun."""
        if not self._abandoning():
            self._latest.memory.write_if_uncopied()
            # A protected job has been saved. A handler of its own could only train on, or hang in a collective.
            quiet = not self.leavers() or self._census is not None or forward is None
            self._shutdown.release(self._census, quiet, forward)
            self.close()

    def close(self) -> None:
        """A leader that must go before it has saved leaves the other nodes' workers to its heir."""
        if self._closed:
            return
        self._closed, ranks = True, self.ranks
        if not self.failed and not self.ranks.in_doubt and sys.exc_info()[1] is None:  # or a save has seen to it
            self._finish_demanded()
        self._periodic.close()
        self.demands.close()
        self.resumption.close()
        if self._abandoning():
            ranks.close()
            self._context.node.end_attempt()
            return
        here = tuple(peer.node.id for peer in ranks.roster if peer.lost is None and peer.leaving is None)
        pause = self._watchdog.longest_pause
        self._latest.doubts.note(ranks.not_whole)
        settled = self._settled and self._latest.name == self._settled_by
        self._context.group.amend(running=False, settled=settled, members=here, longest_pause=pause)
        ranks.finish()
        self._latest.end_attempt(still_leading=not ranks.in_doubt)

    def _abandoning(self) -> bool:
        unplanned = self._context.clock.hurried or sys.exc_info()[1] is not None
        return unplanned and not self._settled and not self._context.settings.alone
