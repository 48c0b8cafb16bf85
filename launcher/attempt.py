"""One attempt, from the start of its workers to their end."""

from __future__ import annotations

import signal
import sys
import time
from collections.abc import Callable

from safelaunch import messages as m

from .census import Census
from .cluster.peers import Peer
from .cluster.protocol import Finish
from .crew import Crew
from .diagnosis import Diagnosis, Inquest
from .evidence import Evidence
from .failures import Failure
from .meter import Meter
from .orders import Signal, Start
from .periodic import Periodic
from .saver import Outcome
from .term import Term
from .watchdog import Hang, Watchdog

# How long a `torch.save` of the script's, and a failed rank's exit handlers, get once the rescue is over.
FAREWELL_SECONDS = 10.0
# On top of that, the rank that turns the checkpoint into the files that the script asked for gets time at this rate.
_SLOW_EXPORT_BYTES_PER_SECOND = 20e6
_SURFACE_SECONDS = 1.0


class Attempt:
    def __init__(
        self, term: Term, start: Start, on_resumed: Callable[[], None], evidence: Evidence | None = None
    ) -> None:
        self.number, self.start = start.attempt, start
        self._term, self._job, self._on_resumed = term, term.job, on_resumed
        self._files_owed = True
        self._census: Census | None = None
        self._tried_final: tuple[int, int] | None = None
        self._no_newcomers_until = 0.0
        self._settled = self._closed = False
        self.crew = Crew(term.group, start, self._on_message, evidence)
        self.periodic = Periodic(term, self.crew, self.number, self._pause_and_save)
        self.watchdog = Watchdog(term, self.crew, self.number)
        self._inquest = Inquest(self.crew, self.watchdog, start.step, term.say)
        self.hang: Hang | None = None
        self._meter: Meter | None = None
        self._restored = dict.fromkeys(self.crew.members, 0)

    def _on_message(self, message: m.Message) -> None:
        if isinstance(message, m.Remark):
            self._job.warn(message.text)
        elif isinstance(message, m.Protected) and self.resumed:
            self._end_meter()
            on_resumed, self._on_resumed = self._on_resumed, lambda: None
            on_resumed()

    def _end_meter(self) -> None:
        if self._meter is not None:
            self._meter.close()

    def watch(self) -> None:
        """Returns when all workers have succeeded, when one has failed, or when the nodes are to change."""
        crew, loop = self.crew, self._job.loop

        def over() -> bool:
            return bool(crew.failed or self.leavers() or self.finished or self._must_regroup())

        def finishing() -> bool:
            return any(member.finished for member in crew)

        while not over() and self.hang is None:
            if finishing():
                self._save_finished()
                continue
            seconds = self.periodic.advance()
            self.hang = self.watchdog.look()
            if self.hang is None:
                self._note_training()
                seconds = min(seconds, self.watchdog.seconds_to_next_look())
                loop.until(lambda: over() or finishing() or self.periodic.has_news(), seconds)

    @property
    def failed(self) -> bool:
        return self.crew.failed or self.hang is not None

    @property
    def finished(self) -> bool:
        return not any(member.running for member in self.crew)

    def leavers(self) -> dict[Peer, signal.Signals]:
        """The nodes that have had a signal. Another node whose workers have all succeeded can just go."""
        found = {self._term.group.me: self._job.loop.signals[0]} if self._job.loop.signals else {}
        for member in self.crew:
            if member.peer.leaving is not None and member.exit_code != 0:
                found[member.peer] = signal.Signals(member.peer.leaving)
        return found

    def is_draining(self) -> bool:
        """A node is leaving, and no failure elsewhere has to be shown first."""
        leavers = self.leavers()
        failed = (member for member in self.crew if member.failed_at is not None and member.peer not in leavers)
        return bool(leavers) and all(member.fault is not None and member.fault.from_peer for member in failed)

    @property
    def resumed(self) -> bool:
        return all(member.protected is not None and member.protected.call >= self.start.call for member in self.crew)

    def _must_regroup(self) -> bool:
        crew, group = self.crew, self._term.group
        if group.deposed:
            return True
        if not group.newcomers() or time.monotonic() < self._no_newcomers_until:
            return False
        if any(member.ended or member.finished or not member.running for member in crew):
            return False
        # Only a first commit shows whether the state would load on another number of ranks.
        protects = group.ledger.protected or crew.protected
        return not protects or (crew.evidence.knows(crew.members) and crew.evidence.tie() == m.FREE)

    def carry_on(self, seconds: float) -> None:
        """After a save for newcomers that are not taken in."""
        self._no_newcomers_until = time.monotonic() + seconds
        self._reopen()

    def _reopen(self) -> None:
        self._settled = False
        self.crew.reopen()

    def _note_training(self) -> None:
        pulses = [member.pulse for member in self.crew if member.pulse is not None]
        if not self._job.bootstrap or any(pulse.steps or pulse.collectives for pulse in pulses):
            self._term.begin_training()
        if self._meter is None and not self.resumed and any(pulse.restored is not None for pulse in pulses):
            self._meter = Meter(f"restoring step {self.start.step}", None, lambda: sum(self._restored.values()))
        self._restored |= {m.rank: m.pulse.restored for m in self.crew if m.pulse and m.pulse.restored is not None}
        if self.crew.evidence.tie() != m.FREE and self._term.group.ledger.world_size is None:
            self._term.amend(world_size=self.start.world_size)

    def _pause_and_save(self) -> None:
        """A periodic checkpoint when there is no memory for a copy."""
        if (problem := self.save("periodic").problem) is not None:
            self._job.warn(f"a periodic checkpoint is not saved: {problem}", "periodic checkpoint")
        if not self.crew.failed:
            self._reopen()

    def _save_finished(self) -> None:
        """A rank whose loop is over holds on to its state until the last step is saved, or cannot be."""
        crew = self.crew
        position = max((member.finished.call, member.finished.serial) for member in crew if member.finished)
        crew.refresh()
        if crew.failed:
            return
        furthest = max((found.call, found.began) for found in crew.progress())
        done = [member.progress for member in crew if member.finished and member.progress]
        if any(found.began > found.serial for found in done):
            when = "after its last commit()" if any(found.serial for found in done) else "and never called commit()"
            self._job.warn(f"the script updated its state {when}, so that state is not saved")
        elif position == furthest and position != self._tried_final and not self._term.saver.has(*position):
            self._tried_final = position
            outcome = self.save("finished", Census(crew, False, self._term.saver.timeout))
            if crew.failed:
                return
            if outcome.summary is not None:
                self._term.say(outcome.summary)
            if outcome.problem is not None:
                self._term.say(f"warning: the run's last state is not saved: {outcome.problem}")
            self._reopen()
        for member in crew:
            if member.finished is not None and (member.finished.call, member.finished.serial) <= position:
                member.finished = None
                crew.send(member, m.Proceed())

    def save(self, reason: str, census: Census | None = None) -> Outcome:
        saver = self._term.saver
        census = census or self._census or Census(self.crew, False, saver.timeout)
        outcome = saver.save(self.crew, census, self.periodic, self.number, reason)
        self.watchdog.excuse()
        self._settled = not outcome.steps_lost
        if outcome.summary is not None:
            self._term.note_checkpoint(self.number, reason)
        elif outcome.problem is not None:
            self._job.run.event("not_saved", self.number, outcome.problem, steps_lost=outcome.steps_lost)
        return outcome

    def diagnose(self) -> Diagnosis:
        """Tell the workers, find the root cause and show it, and ask where the other ranks are."""
        if self.hang is not None:
            self.crew.refresh()  # the ranks of a node that has fallen silent look as if they hung
            self.hang = None if any(peer.lost for peer in self.crew.roster) and self.crew.failed else self.hang
        before = self.watchdog.ranks()
        self._census = Census(self.crew, True, self._term.saver.timeout, stuck=self.hang is not None)
        return (
            self._inquest.of_hang(self.hang)
            if self.hang is not None
            else self._inquest.of_failure(self._census, before)
        )

    def let_handlers_run(self, root: Failure) -> bool:
        """Let interrupted ranks run their exception hooks. True if all were, and the script may be about to go on.

        The job lives under torchrun if every rank catches the error, as a search over hyperparameters does.
        """
        crew, loop = self.crew, self._job.loop

        def all_interrupted() -> bool:
            return all(m.interrupted and m.unwound and m.fault and not m.fault.from_peer for m in crew)

        def asked() -> bool:
            return any(member.awaits_answer for member in crew)

        def settled() -> bool:
            return asked() or all_interrupted() or loop.hurried or not any(member.interrupted for member in crew)

        deadline = time.monotonic() + FAREWELL_SECONDS + self._export_seconds()
        while loop.until(settled, deadline - time.monotonic()) and asked():
            for member in sorted(crew, key=lambda member: member.rank != root.rank):
                if member.awaits_answer:
                    crew.send(member, m.Proceed(self._checkpoint_for_files()))
                    member.awaits_answer = self._files_owed = False
        # Most scripts do not catch it, and then it is about to surface.
        if loop.until(lambda: not all_interrupted() or loop.signals, _SURFACE_SECONDS):
            return False
        for member in crew:
            member.fault, member.failed_at, member.interrupted = None, None, False
        self._census, self._files_owed = None, True
        self.watchdog.shown.add(root.message)
        self._reopen()
        return True

    def _export_seconds(self) -> float:
        latest = self._term.saver.latest
        return min(self._term.saver.timeout, latest.manifest.nbytes / _SLOW_EXPORT_BYTES_PER_SECOND) if latest else 0.0

    def _checkpoint_for_files(self) -> str | None:
        latest = self._term.saver.latest
        call = max((found.call for found in self.crew.progress()), default=None)
        return str(latest.path) if self._files_owed and latest is not None and latest.manifest.call == call else None

    def stop(self, forward: signal.Signals | None) -> None:
        """End the workers. A script gets the signal `forward` first, and time to handle it, as under torchrun."""
        crew, loop = self.crew, self._job.loop
        if self._abandoning():
            return
        census = self._census
        # A protected job has been saved. A handler of its own could only train on, or hang in a collective.
        quiet = not self.leavers() or census is not None or forward is None
        crew.release(quiet, self._checkpoint_for_files() if census is not None else None)
        if quiet:
            heard = [member for member in crew if member.fault or census is None or census.answer(member)]
            seconds = FAREWELL_SECONDS + self._export_seconds()
            loop.until(lambda: loop.hurried or all(m.idle or m.interrupted or not m.connected for m in heard), seconds)
        if forward is not None:
            self._term.group.tell_roster(Signal(forward))
            loop.until(lambda: loop.hurried or not any(m.running for m in crew), self._job.shutdown_timeout)
        self.close()

    def close(self) -> None:
        """A leader that must go before it has saved leaves the other nodes' workers to its heir."""
        if self._closed:
            return
        self._closed, term = True, self._term
        self.periodic.close()
        self._end_meter()
        if self._abandoning():
            term.station.obey(Finish())
            return
        here = tuple(peer.node.id for peer in self.crew.roster if peer.lost is None and peer.leaving is None)
        term.amend(running=False, settled=self._settled, members=here, longest_pause=term.longest_pause)
        self.crew.finish()
        term.owes_pruning = True
        if not self.crew.in_doubt:
            term.prune()

    def _abandoning(self) -> bool:
        unplanned = self._job.loop.hurried or sys.exc_info()[1] is not None
        return unplanned and not self._settled and not self._job.alone

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.crew.started_at
