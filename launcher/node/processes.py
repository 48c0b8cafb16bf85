"""Workers as real processes: the `WorkerHost` and the `WorkerSet` of an agent."""

from __future__ import annotations

import dataclasses
import functools
import gc
import math
import os
import threading
from collections.abc import Callable
from pathlib import Path

from torch.distributed.elastic.agent.server.api import WorkerGroup
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

from safelaunch import errors
from safelaunch import messages as m
from safelaunch.borrowing import Borrow, Lent, Whereabouts
from safelaunch.checkpoint import MANIFEST
from safelaunch.errorfile import Traceback, write_if_missing
from safelaunch.journal import Progress
from safelaunch.lessons import Imported, Learned
from safelaunch.locations import BucketPath
from safelaunch.notes import Noted
from safelaunch.text import say

from .. import torch_adapter
from ..bulk.interfaces import BulkChannel
from ..diagnosis.report import Report
from ..loop import Loop
from ..memory.held_files import HeldFiles
from ..protocol import orders
from . import cgroup, environment
from .buffers import SnapshotBuffers
from .log_files import LogFiles
from .logs import AttemptLogs
from .mirrors import SnapshotMirrors
from .run_access import NodeRun
from .setup import WorkerSetup
from .spawner import KILL_SECONDS, Spawner
from .storage_relay import StorageRelay
from .teacher import standby_delay
from .workers import Workers

_HASH_SEEDS = 1 << 32
_LOGS_SECONDS = 10.0


class ProcessHost:
    def __init__(
        self,
        loop: Loop,
        setup: WorkerSetup,
        access: NodeRun,
        node: str,
        place: Callable[[orders.Start], None],
        channel: BulkChannel,
    ) -> None:
        """`place` has torch's agent assign the ranks, and call `launch` on `workers`."""
        self.loop, self.setup, self.access, self.place = loop, setup, access, place
        self.workers: ProcessWorkers | None = None  # of the latest attempt
        self.channel = channel
        channel.serve(lambda shelf, name: None if self.workers is None else self.workers.copies.find(shelf, name))
        self.held = HeldFiles(lambda: cgroup.free_memory())
        self.log_files = LogFiles(loop, access)
        self._node, self._seed = node, access.seed
        self._closing_logs: list[threading.Thread] = []
        options = setup.options
        prepare = m.Prepare(options.program, options.warm_start and setup.bootstrap, options.preload)
        if prepare.warm and (reason := setup.why_cold()) is not None:
            say(f"starting workers cold, which is slower: {reason}")
            prepare = dataclasses.replace(prepare, warm=False)
        self.spawner = Spawner(loop, prepare, self._template_environment())
        self.spawner.learned.subscribe(self._note_lesson)

    def _note_lesson(self, learned: Learned) -> None:
        attempt, count = self.workers.attempt if self.workers is not None else 0, len(learned.modules)
        self.access.run.event("template_learned", attempt, f"{count} modules", refused=learned.refused)

    @property
    def warm(self) -> bool:
        return self.spawner.warm

    @property
    def hash_seed(self) -> str | None:
        return None if "PYTHONHASHSEED" in os.environ else str(self._seed % _HASH_SEEDS)

    def environment(self) -> dict[str, str]:
        run = {m.RUN_DIR_VARIABLE: str(self.access.run.local)} if self.access.opened else {}
        return {**self.setup.environment, **run}

    def _template_environment(self) -> dict[str, str]:
        return self.environment() | ({"PYTHONHASHSEED": self.hash_seed} if self.hash_seed is not None else {})

    def use_seed(self, seed: int) -> None:
        hash_seed, self._seed = self.hash_seed, seed
        if self.hash_seed != hash_seed:  # or a set would be in another order on each node, and after a resume
            self.spawner.start_again(self._template_environment())

    def await_ready(self) -> bool:
        return self.spawner.await_ready()

    def open(self, start: orders.Start, on_message: Callable[[int, m.Message], None]) -> ProcessWorkers:
        self._closing_logs = self._open_logs()
        self.access.run.notes.begin(start.attempt, [node.id for node in start.roster])
        self.workers = ProcessWorkers(self, start, start.ranks()[self._node], on_message)
        return self.workers

    def _open_logs(self) -> list[threading.Thread]:
        last = self.workers.closing_logs if self.workers is not None else None
        return [thread for thread in (*self._closing_logs, last) if thread is not None and thread.is_alive()]

    def await_logs(self) -> None:
        for thread in self._open_logs():
            thread.join(_LOGS_SECONDS)


class ProcessWorkers:
    def __init__(
        self, host: ProcessHost, start: orders.Start, ranks: range, on_message: Callable[[int, m.Message], None]
    ) -> None:
        self.failures: dict[int, Callable[[], ProcessFailure]] = {}  # each reads a traceback file, once it is written
        self.attempt, self._closed = start.attempt, False
        self._untrained = set(ranks)
        self._from_learned = self._may_restart = False
        self.closing_logs: threading.Thread | None = None
        self._host, self._start, self._ranks, self._on_message = host, start, ranks, on_message
        self._workers = Workers(host.loop, ranks, self._welcome, self._hear, host.held.take)
        self._buffers = SnapshotBuffers()
        self._relay: StorageRelay | None = None
        if isinstance(host.access.run.path, BucketPath):
            self._relay = StorageRelay(host.loop, lambda _: host.access.run.storage, len(ranks))
        self.copies = SnapshotMirrors(host.loop, host.channel, self._buffers, start.attempt)
        self._whereabouts = {found.checkpoint: found for found in start.held}
        self._logs: AttemptLogs | None = None
        self._tracebacks: dict[int, str] = {}
        self._following = host.spawner.processes.subscribe(self._workers.on_process)

    @property
    def busy(self) -> bool:
        return any(worker.exit_code != 0 for worker in self._workers)

    def spawn(self) -> None:
        self._host.place(self._start)
        gc.collect()  # the last attempt is a web of callbacks, with every rank's records in it

    def launch(self, group: WorkerGroup, extra: dict[str, str]) -> dict[int, int]:
        """Start the processes, and return their ids by local rank."""
        host, common = self._host, self._host.environment()
        restarts, nccl = self._start.restarts, host.setup.nccl_variables
        variables = {
            worker.local_rank: environment.worker_variables(group, worker, restarts, common) | nccl
            for worker in group.workers
        }
        self._logs = logs = AttemptLogs(host.access.config, variables, host.log_files.make(variables))
        self._from_learned = host.spawner.has_learned
        if restarts < self._start.most_restarts or not host.setup.alone:
            self._expect_restart()
        for local_rank, rank in enumerate(self._ranks):
            own = {m.AGENT_VARIABLE: f"{self._workers.address}:{rank}", **extra}
            host.spawner.spawn(self._order(rank, local_rank, common | variables[local_rank] | own, logs))
        host.loop.until(lambda: all(worker.pid for worker in self._workers) or not host.spawner.alive, KILL_SECONDS)
        if not all(worker.pid for worker in self._workers):
            raise errors.NodeError("the workers could not be started")
        return {local_rank: worker.pid or 0 for local_rank, worker in enumerate(self._workers)}

    def _order(self, rank: int, local_rank: int, variables: dict[str, str], logs: AttemptLogs) -> m.Spawn:
        setup, files = self._host.setup, logs.files
        program = environment.program_for(setup.options.program, local_rank)
        try:
            command = environment.cold_command(program, setup.python, setup.bootstrap)
            command = torch_adapter.with_numa_binding(command, local_rank, setup.config)
        except (RuntimeError, AssertionError, OSError) as error:
            raise errors.UsageError(f"--numa-binding failed: {error}") from error
        stdout, stderr = files.stdouts.get(local_rank, ""), files.stderrs.get(local_rank, "")
        hash_seed = self._host.hash_seed if setup.bootstrap else None
        return m.Spawn(rank, program, command, variables, stdout, stderr, hash_seed)

    def _welcome(self, rank: int) -> m.Welcome:
        access, setup, start = self._host.access, self._host.setup, self._start
        return m.Welcome(
            world_size=start.world_size,
            seed=start.seed,
            error_file=str(access.run.error_file(start.attempt, rank)),
            resume=tuple(name and str(access.run.checkpoints.directory / name) for name in start.resume),
            unprotectable=access.unprotectable,
            extending=start.extending,
            frameworks_off=setup.options.frameworks_off,
            every=start.every,
            signals=tuple(map(int, setup.options.signals)),
            nodes=None if setup.alone else len(start.roster),
            strict=setup.options.strict_resume,
            relaunched=start.relaunched,
            skip_batches=start.skip_batches,
            take_new_settings=start.take_new_settings,
            command=start.command,
            on_nonfinite=start.on_nonfinite,
            replay=start.replay,
            notes=access.run.notes.for_rank(rank),
            run_dir=str(access.run.path),
            relay=self._relay.address if self._relay is not None else "",
            handles_nccl_errors=environment.leaves_errors_to_script(setup.environment),
        )

    def _hear(self, rank: int, message: m.Message) -> None:
        if isinstance(message, m.Cold):
            self._host.spawner.go_cold(message.reason)
            return
        if isinstance(message, Borrow):
            self._lend(rank, message)
            return
        if isinstance(message, Traceback):
            self._host.access.run.write_sent(message)
            return
        if isinstance(message, Imported):
            self._host.spawner.teacher.hear(self._ranks.index(rank), len(self._ranks), message)
            return
        if isinstance(message, Noted) and message.how != "written":
            self._host.access.run.notes.hear(rank, message)
            return
        if isinstance(message, m.Protected):
            self._host.loop.limit_stop(self._host.setup.drain_seconds)
            self._expect_restart()  # which the attempt's budget could not know
        if isinstance(message, m.Inventory) or (isinstance(message, m.Pulse) and message.trained):
            self._note_step(rank)
        self._on_message(rank, message)

    def _expect_restart(self) -> None:
        self._may_restart = True
        self._host.spawner.teacher.expect_restart()

    def _note_step(self, rank: int) -> None:
        """Once all train, get ready for the next attempt."""
        last = self._untrained == {rank}
        self._untrained.discard(rank)
        if last and (delay := standby_delay(self._start.restarts)) < math.inf:
            self._host.loop.later(delay, self._stand_by)

    def _stand_by(self) -> None:
        if not self._closed and self._may_restart:
            self._host.spawner.stand_by(len(self._ranks))

    def _lend(self, rank: int, request: Borrow) -> None:
        file = self._host.held.find(request.checkpoint, request.file)
        elsewhere = self._whereabouts.get(request.checkpoint) if request.file == MANIFEST else None
        answer = Lent(request.number, file is not None, elsewhere)
        self._workers.send(self._workers.by_rank[rank], answer, () if file is None else [file.descriptor])

    def send(self, rank: int, message: m.Message) -> None:
        worker = self._workers.by_rank[rank]
        if isinstance(message, m.Assign):
            own, common = self._buffers.provide(rank, message, worker.journal.room())
            descriptors = own.descriptor, common.descriptor
            self._workers.send(worker, dataclasses.replace(message, nbytes=own.nbytes), descriptors)
        elif isinstance(message, Whereabouts):
            self._whereabouts[message.checkpoint] = message
        else:
            self._workers.send(worker, message)

    def signal(self, number: int) -> None:
        self._workers.signal(number)

    def progress(self, rank: int) -> Progress | None:
        return self._workers.by_rank[rank].journal.progress()

    def read(self, rank: int, with_records: bool) -> orders.Page:
        return self._workers.read(self._workers.by_rank[rank], with_records)

    def dump(self, order: orders.Dump) -> str:
        return self._workers.dump(order)

    def room(self) -> int:
        return self._buffers.room()

    def copied_record(self, rank: int, reply: m.Copied) -> bytes:
        return self._buffers.record(rank, reply)

    def writing(self, order: orders.Flush) -> Callable[[], orders.Flushed]:
        memory, storage = self._host.held if order.held else None, self._host.access.run.storage
        return self.copies.checking(order, self._buffers.writing(order, memory, storage))

    def note_failures(self, report: Report) -> None:
        run, self.failures = self._host.access.run, {}
        torchs = self._logs.files.error_files if self._logs is not None else {}
        if self._from_learned and self._untrained & {own.rank for own in (report.root_cause, *report.other_failures)}:
            self._host.spawner.teacher.unlearn()  # the audit may have missed something, and each restart would fail
        for failure in report.failures:
            if failure.rank in self._ranks:
                local_rank, pid = self._ranks.index(failure.rank), self._workers.by_rank[failure.rank].pid or 0
                self._tracebacks[local_rank] = failure.traceback
                run.write_traceback(report.attempt, failure.rank, failure.as_fault())
                if file := torchs.get(local_rank):
                    run.later(functools.partial(write_if_missing, Path(file), failure.as_fault()))
                path = str(run.error_file(report.attempt, failure.rank))
                self.failures[failure.rank] = functools.partial(
                    ProcessFailure, local_rank, pid, failure.exit_code, path
                )

    def close(self) -> None:
        self._following.cancel()
        self._closed = True
        self._host.spawner.kill_workers(w.pid for w in self._workers if w.pid and w.exit_code is None)
        self.copies.clear()
        self._buffers.close()
        self._workers.close()
        if self._relay is not None:
            self._relay.close()
        self.closing_logs = self._logs.close(self._tracebacks) if self._logs is not None else None
