"""One attempt, from the start of its workers to their end."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable

from safelaunch import messages as m
from safelaunch import processes
from safelaunch.text import say

from .census import Census
from .crew import Crew
from .diagnosis import Diagnosis, Inquest
from .failures import Failure
from .job import Job
from .periodic import Periodic
from .saver import Outcome
from .watchdog import Hang, Watchdog

# How long a `torch.save` of the script's, and a failed rank's exit handlers, get once the rescue is over.
FAREWELL_SECONDS = 10.0
# On top of that, the rank that turns the checkpoint into the files that the script asked for gets time at this rate.
_SLOW_EXPORT_BYTES_PER_SECOND = 20e6
_SURFACE_SECONDS = 1.0


class Attempt:
    def __init__(self, job: Job, number: int, ranks: list[int], seed: int, on_resumed: Callable[[], None]) -> None:
        self.number = number
        self.start = job.saver.latest
        self._job, self._seed, self._on_resumed = job, seed, on_resumed
        self._extending, job.extending = job.extending, False
        self._files_owed = True
        self._census: Census | None = None
        self._tried_final: tuple[int, int] | None = None
        self.crew = Crew(job.loop, ranks, self._welcome, self._on_message)
        self.periodic = Periodic(job, self.crew, number, self._pause_and_save)
        self.watchdog = Watchdog(job, self.crew, number)
        self._inquest = Inquest(self.crew, self.watchdog, self.start.manifest.step if self.start is not None else None)
        self.hang: Hang | None = None
        self._step = self.start.manifest.step if self.start is not None else 0
        job.metrics.step = self.step
        job.spawner.on_message = self.crew.on_process

    def _welcome(self, rank: int) -> m.Welcome:
        run = self._job.run
        lineage = self.start.lineage if self.start is not None else ()
        resume = tuple(name and str(run.checkpoints / name) for name in lineage)
        options = self._job.options
        return m.Welcome(
            world_size=len(self.crew.members),
            seed=self._seed,
            error_file=str(run.error_file(self.number, rank)),
            resume=resume,
            unprotectable=run.unprotectable,
            extending=self._extending,
            lightning=options.lightning,
            every=tuple(filter(None, (options.snapshot_every.steps, options.checkpoint_every.steps))),
            signals=tuple(map(int, options.signals)),
        )

    def _on_message(self, message: m.Message) -> None:
        if isinstance(message, m.Remark):
            self._job.warn(message.text)
        elif isinstance(message, m.Cold):
            self._job.spawner.go_cold(message.reason)
        elif isinstance(message, m.Protected):
            call = self.start.manifest.call if self.start is not None else 0
            if all(member.protected is not None and member.protected.call >= call for member in self.crew):
                on_resumed, self._on_resumed = self._on_resumed, lambda: None
                on_resumed()

    def watch(self) -> None:
        """Returns when all workers have succeeded, when one has failed, or when we are told to stop."""
        crew, loop = self.crew, self._job.loop

        def over() -> bool:
            return bool(crew.failed or loop.signals or not any(member.running for member in crew))

        def finished() -> bool:
            return any(member.finished for member in crew)

        while not over() and self.hang is None:
            if finished():
                self._save_finished()
                continue
            seconds = self.periodic.advance()
            self.hang = self.watchdog.look()
            if self.hang is None:
                self._note_training()
                seconds = min(seconds, self.watchdog.seconds_to_next_look())
                loop.until(lambda: over() or finished() or self.periodic.has_news(), seconds)

    @property
    def failed(self) -> bool:
        return self.crew.failed or self.hang is not None

    def step(self) -> int:
        """For the metrics' thread, so it reads no journal: that may be closed meanwhile."""
        return self._step

    def _note_training(self) -> None:
        steps = [found.step for member in self.crew if (found := member.journal.progress())]
        pulses = [member.pulse for member in self.crew if member.pulse is not None]
        self._step = max(steps or [pulse.steps for pulse in pulses], default=self._step)
        if not self._job.bootstrap or any(pulse.steps or pulse.collectives for pulse in pulses):
            self._job.metrics.begin_training()

    def _pause_and_save(self) -> None:
        """A periodic checkpoint when there is no memory for a copy."""
        if (problem := self.save("periodic").problem) is not None:
            self._job.warn(f"a periodic checkpoint is not saved: {problem}", "periodic checkpoint")
        if not self.crew.failed:
            self.crew.reopen()

    def _save_finished(self) -> None:
        """A rank whose loop is over holds on to its state until the last step is saved, or cannot be."""
        crew = self.crew
        position = max((member.finished.call, member.finished.serial) for member in crew if member.finished)
        furthest = max((found.call, found.began) for member in crew if (found := member.journal.progress()))
        done = [found for member in crew if member.finished and (found := member.journal.progress())]
        if any(found.began > found.serial for found in done):
            self._job.warn("the script updated its state after its last commit(), so that state is not saved")
        elif position == furthest and position != self._tried_final and not self._job.saver.has(*position):
            self._tried_final = position
            outcome = self.save("finished", Census(crew, False, self._job.saver.timeout))
            if crew.failed:
                return
            if outcome.summary is not None:
                say(outcome.summary)
            if outcome.problem is not None:
                say(f"warning: the run's last state is not saved: {outcome.problem}")
            crew.reopen()
        for member in crew:
            if member.finished is not None and (member.finished.call, member.finished.serial) <= position:
                member.finished = None
                crew.send(member, m.Proceed())

    def save(self, reason: str, census: Census | None = None) -> Outcome:
        saver = self._job.saver
        census = census or self._census or Census(self.crew, False, saver.timeout)
        outcome = saver.save(self.crew, census, self.periodic, self.number, reason)
        self.watchdog.excuse()
        if outcome.summary is not None:
            self._job.note_checkpoint(self.number, reason)
        elif outcome.problem is not None:
            self._job.run.event("not_saved", self.number, outcome.problem, steps_lost=outcome.steps_lost)
        return outcome

    def diagnose(self) -> Diagnosis:
        """Tell the workers, find the root cause and show it, and ask where the other ranks are."""
        before = self.watchdog.ranks()
        self._census = Census(self.crew, True, self._job.saver.timeout, stuck=self.hang is not None)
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
        crew.reopen()
        return True

    def _export_seconds(self) -> float:
        latest = self._job.saver.latest
        return min(self._job.saver.timeout, latest.manifest.nbytes / _SLOW_EXPORT_BYTES_PER_SECOND) if latest else 0.0

    def _checkpoint_for_files(self) -> str | None:
        latest = self._job.saver.latest
        call = max((found.call for member in self.crew if (found := member.journal.progress())), default=None)
        return str(latest.path) if self._files_owed and latest is not None and latest.manifest.call == call else None

    def stop(self, forward: signal.Signals | None) -> None:
        """End the workers. A script gets the signal `forward` first, and time to handle it, as under torchrun."""
        crew, loop = self.crew, self._job.loop
        census = self._census
        # A protected job has been saved. A handler of its own could only train on, or hang in a collective.
        quiet = not loop.signals or census is not None or forward is None
        crew.release(quiet, self._checkpoint_for_files() if census is not None else None)
        if quiet:
            heard = [member for member in crew if member.fault or census is None or census.answer(member)]
            seconds = FAREWELL_SECONDS + self._export_seconds()
            loop.until(
                lambda: loop.hurried or all(m.idle or m.interrupted or m.channel is None for m in heard), seconds
            )
        if forward is not None:
            for member in crew:
                if member.running and member.pid is not None:
                    processes.signal_group(member.pid, forward)
                    processes.signal_group(member.pid, signal.SIGCONT)
            loop.until(lambda: loop.hurried or not any(m.running for m in crew), self._job.shutdown_timeout)
        self._job.spawner.kill_workers()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.crew.started_at
