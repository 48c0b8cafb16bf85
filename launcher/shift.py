"""This node's part in one attempt: start its workers, carry the leader's orders to them, and their words back."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

from torch.distributed.elastic.agent.server.api import WorkerGroup
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

from safelaunch import errors
from safelaunch import messages as m
from safelaunch.errorfile import write_if_missing
from safelaunch.journal import SLOTS

from . import environment, orders, torch_adapter
from .buffers import Buffers
from .evidence import Evidence
from .job import Job
from .logs import AttemptLogs
from .report import Report
from .spawner import KILL_SECONDS
from .workers import Worker, Workers

# The last of each kind describes a worker to a new leader.
_LASTING = (
    *(m.Protected, m.Ended, m.Failed, m.Interrupted, m.Unwound, m.Refused, m.Handling, m.Finished),
    *(orders.Connected, orders.Disconnected, orders.Gone),
)
_ANSWERS: dict[type, tuple[type, ...]] = {m.Proceed: (m.Finished,), m.Reopen: (m.Interrupted, m.Unwound)}


class Shift:
    def __init__(self, job: Job, start: orders.Start, report: Callable[[m.Message], None]) -> None:
        self.start = start
        self.evidence = Evidence()  # on all ranks, if this node is an heir
        self.failures: dict[int, Callable[[], ProcessFailure]] = {}
        self.failed = False  # as far as the leader has said
        self._job, self._report = job, report
        self._ranks = start.ranks()[job.node.id]
        self.workers = Workers(job.loop, self._ranks, self._welcome, self._on_message)
        self._buffers = Buffers()
        self._logs: AttemptLogs | None = None
        self._tracebacks: dict[int, str] = {}
        self._said: dict[int, dict[type, m.Message]] = {rank: {} for rank in self._ranks}
        self._inventories: dict[int, deque[m.Message]] = {rank: deque(maxlen=SLOTS + 1) for rank in self._ranks}
        job.spawner.on_message = self.workers.on_process

    def spawn(self, group: WorkerGroup, extra: dict[str, str]) -> dict[int, int]:
        job, restarts = self._job, self.start.restarts
        variables = {
            w.local_rank: environment.worker_variables(group, w, restarts, job.environment, job.times_collectives)
            for w in group.workers
        }
        self._logs = logs = AttemptLogs(job.config, variables)
        for local_rank, rank in enumerate(self._ranks):
            own = {m.AGENT_VARIABLE: f"{self.workers.address}:{rank}", **extra}
            job.spawner.spawn(self._order(rank, local_rank, variables[local_rank] | own, logs))
        job.loop.until(lambda: all(worker.pid for worker in self.workers) or not job.spawner.alive, KILL_SECONDS)
        if not all(worker.pid for worker in self.workers):
            raise errors.NodeError("the workers could not be started")
        return {local_rank: worker.pid or 0 for local_rank, worker in enumerate(self.workers)}

    def _order(self, rank: int, local_rank: int, variables: dict[str, str], logs: AttemptLogs) -> m.Spawn:
        job, files = self._job, logs.files
        program = environment.program_for(job.options.program, local_rank)
        try:
            command = environment.cold_command(program, job.python, job.bootstrap)
            command = torch_adapter.with_numa_binding(command, local_rank, job.config)
        except (RuntimeError, AssertionError, OSError) as error:
            raise errors.UsageError(f"--numa-binding failed: {error}") from error
        stdout, stderr = files.stdouts.get(local_rank, ""), files.stderrs.get(local_rank, "")
        hash_seed = job.hash_seed if job.bootstrap else None
        return m.Spawn(rank, program, command, job.environment | variables, stdout, stderr, hash_seed)

    def refuse(self, reason: str) -> None:
        self._on_message(next(iter(self.workers)), m.Refused(reason))

    def _welcome(self, rank: int) -> m.Welcome:
        run, options, start = self._job.run, self._job.options, self.start
        return m.Welcome(
            world_size=start.world_size,
            seed=start.seed,
            error_file=str(run.error_file(start.attempt, rank)),
            resume=tuple(name and str(run.checkpoints / name) for name in start.resume),
            unprotectable=run.unprotectable,
            extending=start.extending,
            lightning=options.lightning,
            every=start.every,
            signals=tuple(map(int, options.signals)),
            nodes=None if self._job.alone else len(start.roster),
        )

    def _on_message(self, worker: Worker, message: m.Message) -> None:
        job, progress = self._job, worker.journal.progress()
        if isinstance(message, m.Cold):
            job.spawner.go_cold(message.reason)
            return
        if isinstance(message, m.Protected):
            job.limit_drain()
        elif isinstance(message, m.Inventory):
            self._inventories[worker.rank].append(message)
        elif isinstance(message, m.Pulse) and (progress is not None or self.start.step is None):
            job.step = message.steps if progress is None else progress.step
        if isinstance(message, _LASTING):
            self._said[worker.rank].pop(type(message), None)
            self._said[worker.rank][type(message)] = message
        record = self._buffers.record(worker.rank, message) if isinstance(message, m.Copied) else b""
        self._report(orders.Heard(self.start.attempt, worker.rank, message, progress, record))

    def tell(self, rank: int | None, message: m.Message) -> None:
        if isinstance(message, m.Notice | m.Reopen):
            self.failed = isinstance(message, m.Notice) and (self.failed or message.failure)
        for worker in self.workers if rank is None else [self.workers.by_rank[rank]]:
            for kind in _ANSWERS.get(type(message), ()):
                self._said[worker.rank].pop(kind, None)
            if isinstance(message, m.Assign):
                buffer = self._buffers.provide(worker.rank, message, worker.journal.room())
                self.workers.send(worker, dataclasses.replace(message, nbytes=buffer.nbytes), [buffer.descriptor])
            else:
                self.workers.send(worker, message)

    def answer(self, request: m.Message, reply: Callable[[m.Message], None]) -> None:
        match request:
            case orders.Recall():
                for worker in self.workers:
                    for message in (*self._inventories[worker.rank], *self._said[worker.rank].values()):
                        self._report(orders.Heard(self.start.attempt, worker.rank, message, worker.journal.progress()))
                self.answer(orders.Read(False), reply)
            case orders.Read():
                pages = tuple(self.workers.read(worker, request.records) for worker in self.workers)
                reply(orders.Reading(pages, self._buffers.room() if request.records else 0))
            case orders.Dump():
                reply(orders.Stacks(self.workers.dump(request)))
            case orders.Flush():
                loop = self._job.loop
                writing = loop.start(self._buffers.writing(request))
                writing.add_done_callback(lambda done: loop.post(lambda: reply(done.result())))

    def note_failures(self, found: Report) -> None:
        """A rank that was killed could not write its own traceback file."""
        run, self.failures = self._job.run, {}
        torchs = self._logs.files.error_files if self._logs is not None else {}
        for failure in found.failures:
            if failure.rank in self._ranks:
                local_rank, pid = self._ranks.index(failure.rank), self.workers.by_rank[failure.rank].pid or 0
                self._tracebacks[local_rank] = failure.traceback
                path = str(run.error_file(found.attempt, failure.rank))
                for file in filter(None, (path, torchs.get(local_rank))):
                    run.later(functools.partial(write_if_missing, Path(file), failure.as_fault()))
                self.failures[failure.rank] = functools.partial(
                    ProcessFailure, local_rank, pid, failure.exit_code, path
                )

    def close(self) -> threading.Thread | None:
        """Returns the thread that is finishing the logs."""
        self._job.spawner.on_message = lambda message: None
        self._buffers.close()
        self._job.spawner.kill_workers()
        self.workers.close()
        return self._logs.close(self._tracebacks) if self._logs is not None else None
