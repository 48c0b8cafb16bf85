"""The elastic agent: start the workers, and after a failure report, rescue and restart."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import shlex
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.distributed.elastic import timer
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerState
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

from safelaunch import codec, errors
from safelaunch import messages as m
from safelaunch.errorfile import write_error_file
from safelaunch.seeds import derive_seed
from safelaunch.text import say

from . import environment, report, torch_adapter
from .attempt import Attempt
from .diagnosis import Diagnosis
from .job import Job
from .logs import AttemptLogs
from .policy import RestartPolicy
from .rendezvous import SingleNodeRendezvous
from .report import Recovery, Report
from .saver import Outcome
from .spawner import KILL_SECONDS

_LOGS_SECONDS = 10.0
_EXIT_SECONDS = 1.0  # of --shutdown-timeout, kept for killing the workers


class Agent(torch_adapter.ElasticAgentBase):
    def __init__(self, job: Job) -> None:
        program = job.options.program
        rendezvous = SingleNodeRendezvous(job.config)
        super().__init__(
            torch_adapter.worker_spec(
                job.config, entrypoint=program.target, args=program.arguments, rdzv_handler=rendezvous
            )
        )
        self.status = errors.INTERNAL_FAULT
        self._job = job
        self._policy = RestartPolicy(job.options.max_restarts)
        self._number = job.run.next_attempt()
        self._protected = job.saver.latest is not None
        self._restart: tuple[str, float] | None = None  # the decision that led to this attempt, and the failure's time
        self._failures: dict[int, Callable[[], ProcessFailure]] = {}
        self._tracebacks: dict[int, str] = {}
        self._closing_logs: list[threading.Thread] = []
        self._timer_file: str | None = None
        self._attempt: Attempt
        self._logs: AttemptLogs

    def supervise(self) -> RunResult:
        torch.set_num_threads(1)  # the agent checks snapshots with torch, and the cores are the workers'
        with self._file_timer():
            while (status := self._run_attempt()) is None:
                self._number += 1
        self.status = status
        self._job.run.event("job_ended", self._number, f"exit status {status}", status=status)
        self._say_how_to_resume()
        written = self._job.run.flush(_EXIT_SECONDS / 2 if self._job.loop.signals else self._job.saver.timeout)
        if status == errors.FINISHED:
            ranks = [worker.global_rank for worker in self.get_worker_group().workers]
            return RunResult(WorkerState.SUCCEEDED, return_values=dict.fromkeys(ranks))
        failures = {rank: read() for rank, read in self._failures.items()} if written else {}
        return RunResult(WorkerState.FAILED, failures=failures)

    def _run_attempt(self) -> int | None:
        """The job's exit status, or None to go again."""
        job = self._job
        if not job.spawner.await_ready():
            return errors.SIGNAL_BASE + job.loop.signals[0]
        self._tracebacks = {}
        self.begin_attempt(self._policy.restarts, self._policy.most(self._protected and self._restart is not None))
        attempt = self._attempt
        try:
            while True:
                attempt.watch()
                self._protected |= attempt.crew.protected
                if attempt.crew.refusal is not None:
                    return self._refuse(attempt.crew.refusal)
                if job.loop.signals:
                    return self._drain(job.loop.signals[0])
                if not attempt.failed:
                    return errors.FINISHED
                diagnosis = attempt.diagnose()
                job.metrics.end_training(diagnosis.failed_at)
                found, lines = self._rescue(diagnosis)
                if not attempt.let_handlers_run(found.root_cause):
                    return self._restart_or_give_up(found, lines, diagnosis.failed_at)
                self._write_report(
                    dataclasses.replace(found, decision="every rank raised; the script may catch it"), lines
                )
        finally:
            self._end_attempt()

    def start_workers(self, group: WorkerGroup) -> dict[int, int]:
        job, restarts = self._job, self._policy.restarts
        variables = {
            w.local_rank: environment.worker_variables(group, w, restarts, job.environment, job.times_collectives)
            for w in group.workers
        }
        self._logs = AttemptLogs(job.config, variables)
        # A script that restarts from scratch gets new random numbers, as it would from torchrun.
        seed = job.saver.seed
        if restarts and not self._protected:
            seed = job.saver.seed = derive_seed(seed, self._number)
        self._attempt = Attempt(job, self._number, [w.global_rank for w in group.workers], seed, self._announce_resume)
        crew = self._attempt.crew
        for worker in group.workers:
            own = {m.AGENT_VARIABLE: f"{crew.address}:{worker.global_rank}"}
            if self._timer_file is not None:
                own["TORCHELASTIC_TIMER_FILE"] = self._timer_file
            job.spawner.spawn(self._order(worker.global_rank, worker.local_rank, variables[worker.local_rank] | own))
        start = self._attempt.start
        job.run.event(
            "attempt_started",
            self._number,
            self._restart[0] if self._restart else "launch",
            checkpoint=start and start.path.name,
            warm=job.spawner.warm,
        )
        if self._restart is not None and not self._protected:
            say(self._restart[0])
        job.loop.until(lambda: all(member.pid for member in crew) or not job.spawner.alive, KILL_SECONDS)
        if not all(member.pid for member in crew):
            raise errors.NodeError("the workers could not be started")
        return {worker.local_rank: crew.members[worker.global_rank].pid or 0 for worker in group.workers}

    def _order(self, rank: int, local_rank: int, variables: dict[str, str]) -> m.Spawn:
        job, files = self._job, self._logs.files
        program = environment.program_for(job.options.program, local_rank)
        try:
            command = environment.cold_command(program, job.python, job.bootstrap)
            command = torch_adapter.with_numa_binding(command, local_rank, job.config)
        except (RuntimeError, AssertionError, OSError) as error:
            raise errors.UsageError(f"--numa-binding failed: {error}") from error
        stdout, stderr = files.stdouts.get(local_rank, ""), files.stderrs.get(local_rank, "")
        hash_seed = job.hash_seed if job.bootstrap else None
        return m.Spawn(rank, program, command, job.environment | variables, stdout, stderr, hash_seed)

    def _announce_resume(self) -> None:
        start, job = self._attempt.start, self._job
        job.metrics.begin_training()
        given = getattr(job.options.torchrun, "shutdown_timeout", None)
        job.loop.stop_seconds = job.saver.timeout if given is None else max(0.0, given - _EXIT_SECONDS)
        where = f"resumed at step {start.manifest.step}" if start is not None else "started again from step 0"
        if self._restart is not None:
            seconds = time.monotonic() - self._restart[1]
            self._job.metrics.observe(self._job.metrics.recoveries, seconds)
            say(f"{self._restart[0]}; {where}, {seconds:.2f} s after the failure")
            self._job.run.event("resumed", self._number, where, seconds=seconds)
        elif start is not None:
            say(f"{where}, from {start.path}")
            self._job.run.event("resumed", self._number, where)
        elif self._job.options.run_dir is None:
            say(f"this run is stored in {self._job.run.path}; --run-dir with that folder resumes it")
        for caveat in start.manifest.inexact_because if start is not None else ():
            self._job.warn(f"the resume is not exact: {caveat}")

    def _refuse(self, reason: str) -> int:
        say(f"error: {reason}")
        self._job.run.event("refused", self._number, reason)
        if self._attempt.crew.protected:
            self._say_outcome(self._attempt.save("failure"))
        self._attempt.stop(None)
        return errors.BAD_USAGE

    def _drain(self, number: signal.Signals) -> int:
        say(f"stopping on {number.name}")
        self._job.run.event("signal", self._number, number.name)
        self._job.metrics.end_training()
        if protected := self._attempt.crew.protected:
            self._say_outcome(self._attempt.save("signal"))
        self._attempt.stop(None if protected else number)
        return errors.SIGNAL_BASE + number

    def _rescue(self, diagnosis: Diagnosis) -> tuple[Report, list[str]]:
        found = self._open_report(diagnosis)
        if not self._protected:
            return found, []
        outcome = self._attempt.save("failure")
        return dataclasses.replace(found, recovery=self._recovery(outcome)), self._say_outcome(outcome)

    def _restart_or_give_up(self, found: Report, lines: list[str], failed_at: float) -> int | None:
        job, attempt = self._job, self._attempt
        decision = self._policy.decide(found.root_cause, self._protected, self._steps_saved(), attempt.seconds)
        restart = decision.restart and not job.loop.signals
        found = dataclasses.replace(found, restarted=restart, decision=decision.reason)
        self._write_report(found, lines)
        attempt.stop(None if self._protected else signal.SIGTERM)
        if job.loop.signals:
            return errors.SIGNAL_BASE + job.loop.signals[0]
        if not restart:
            say(f"giving up: {decision.reason}. The report is in {job.run.failures(self._number)}")
            if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # for whatever launched us, as torchrun does
                job.run.later(lambda: write_error_file(Path(path), found.root_cause.as_fault()))
            return errors.TRAINING_FAILED
        self._restart = decision.reason, failed_at
        job.metrics.restarts[found.root_cause.kind] += 1
        if found.recovery is not None and (lost := found.recovery.steps_lost):
            done = found.recovery.finished_step - (attempt.start.manifest.step if attempt.start else 0)
            job.metrics.lose(lost, (failed_at - attempt.crew.started_at) * lost / max(done, lost))
        if self._protected:
            began = time.monotonic()
            job.saver.refresh(job.loop)
            job.run.event("verified", self._number, "the checkpoint to restart from", seconds=time.monotonic() - began)
        return None

    def _steps_saved(self) -> int:
        start, latest = self._attempt.start, self._job.saver.latest
        if latest is None:
            return 0
        same_call = start is not None and start.manifest.call == latest.manifest.call
        return latest.manifest.step - (start.manifest.step if start is not None and same_call else 0)

    def _say_outcome(self, outcome: Outcome) -> list[str]:
        lines = report.outcome_lines(outcome)
        for line in lines:
            say(line)
        latest = self._job.saver.latest
        return lines + [f"not exact: {caveat}" for caveat in (latest.manifest.inexact_because if latest else ())]

    def _recovery(self, outcome: Outcome) -> Recovery:
        latest = self._job.saver.latest
        caveats = latest.manifest.inexact_because if latest is not None else ()
        step = latest.manifest.step if latest is not None else 0
        notes = tuple(filter(None, (outcome.problem, *caveats)))
        finished = outcome.finished_step if outcome.steps_lost else step
        return Recovery(finished, step, outcome.steps_lost, latest.path.name if latest else None, not caveats, notes)

    def _open_report(self, diagnosis: Diagnosis) -> Report:
        """Leave the traceback files and a first report now, in case the agent does not live through the rescue."""
        verdict, run = diagnosis.verdict, self._job.run
        found = Report(self._number, verdict.root_cause, verdict.victims, verdict.others, diagnosis.waiting)
        if (line := report.bystanders_text(found)) is not None:
            say(line)
        root = verdict.root_cause
        run.event("failure", self._number, root.message, rank=root.rank, kind=root.kind, step=root.step)
        local_ranks = {worker.global_rank: worker.local_rank for worker in self.get_worker_group().workers}
        self._failures = {}
        for failure in (root, *verdict.victims, *verdict.others):
            local_rank, pid = local_ranks[failure.rank], self._attempt.crew.members[failure.rank].pid or 0
            self._tracebacks[local_rank] = failure.traceback
            path, torchs = run.error_file(self._number, failure.rank), self._logs.files.error_files.get(local_rank)
            for file in filter(None, (str(path), torchs)):
                run.later(functools.partial(_write_if_missing, Path(file), failure.as_fault()))
            self._failures[failure.rank] = functools.partial(
                ProcessFailure, local_rank, pid, failure.exit_code, str(path)
            )
        self._write_report(found, [])
        return found

    def _write_report(self, found: Report, lines: list[str]) -> None:
        run = self._job.run
        run.write(run.failures(self._number) / "report.json", codec.dumps(found, indent=1) + "\n")
        run.write(run.failures(self._number) / "report.txt", report.report_text(found, lines))

    def _end_attempt(self) -> None:
        job = self._job
        job.spawner.kill_workers()
        self._attempt.periodic.close()
        self._attempt.crew.close()
        self._closing_logs = [thread for thread in self._closing_logs if thread.is_alive()]
        self._closing_logs.append(self._logs.close(self._tracebacks))
        job.run.later(job.saver.pruning())

    def _say_how_to_resume(self) -> None:
        if self.status not in (errors.FINISHED, errors.BAD_USAGE) and (latest := self._job.saver.latest) is not None:
            folder = shlex.quote(str(self._job.run.path))
            say(f"to resume from step {latest.manifest.step}, launch again with --run-dir {folder}")

    @contextlib.contextmanager
    def _file_timer(self) -> Iterator[None]:
        """torch elastic's own watchdog, for scripts that use `torch.distributed.elastic.timer`."""
        if os.environ.get("TORCHELASTIC_ENABLE_FILE_TIMER") != "1":
            yield
            return
        with tempfile.TemporaryDirectory(prefix="safelaunch-") as directory:
            self._timer_file = os.environ.get("TORCHELASTIC_TIMER_FILE", os.path.join(directory, "timer"))
            server = timer.FileTimerServer(self._timer_file, self._job.config.run_id, max_interval=0.1)
            server.start()
            try:
                yield
            finally:
                server.stop()

    def shut_down(self) -> None:
        self.get_worker_group().spec.rdzv_handler.shutdown()
        for thread in self._closing_logs:
            thread.join(_LOGS_SECONDS)


def _write_if_missing(path: Path, fault: m.Fault) -> None:
    """A rank that was killed could not write its own traceback file."""
    if not path.exists():
        write_error_file(path, fault)
