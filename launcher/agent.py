"""The elastic agent of one node: it takes its place in the job, as leader or follower, until the job ends for it."""

from __future__ import annotations

import contextlib
import os
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.distributed.elastic import timer
from torch.distributed.elastic.agent.server.api import RunResult, Worker, WorkerGroup, WorkerState

from safelaunch import errors
from safelaunch.errorfile import write_error_file
from safelaunch.text import say

from . import termination, torch_adapter
from .cluster import addresses
from .cluster.group import Group
from .cluster.leadership import Place
from .cluster.membership import Membership, UnreachableError
from .cluster.protocol import Ledger, Node
from .cluster.settings import Settings
from .director import Director
from .job import EXIT_SECONDS, Job
from .joining import Joining
from .orders import Start
from .rendezvous import Placement, WorkerStore
from .report import root_cause_text
from .station import Station


class Agent(torch_adapter.ElasticAgentBase):
    def __init__(self, job: Job) -> None:
        program = job.options.program
        self._placement = Placement(job.config, job.node.id)
        super().__init__(
            torch_adapter.worker_spec(
                job.config, entrypoint=program.target, args=program.arguments, rdzv_handler=self._placement
            )
        )
        self.status = errors.INTERNAL_FAULT
        self.station = Station(job, self._begin)
        self._job = job
        self._last_words: list[str] = []
        self._extra_variables: dict[str, str] = {}

    def supervise(self) -> RunResult:
        job = self._job
        torch.set_num_threads(1)  # the agent checks snapshots with torch, and the cores are the workers'
        try:
            with self._file_timer():
                self.status = self._work_alone() if job.joining is None else self._work_with_others(job.joining)
            self.station.close()
        except errors.FatalError as error:
            self.status = error.status
            self._say_last(f"error: {error}")
        written = self.station.ledger is not None and self._sign_off(self.station.ledger)
        self._leave_message()
        if self.status == errors.FINISHED:
            ranks = [worker.global_rank for worker in self.get_worker_group().workers]
            return RunResult(WorkerState.SUCCEEDED, return_values=dict.fromkeys(ranks))
        failures = {rank: read() for rank, read in self.station.failures.items()} if written else {}
        return RunResult(WorkerState.FAILED, failures=failures)

    def _work_alone(self) -> int:
        job, station = self._job, self.station
        group = Group(job.loop, Settings(), job.node, station, station.found(job.node.id))
        status = Director(job, station, group, WorkerStore(job.config, None)).lead()
        assert status is not None
        return status

    def _work_with_others(self, joining: Joining) -> int:
        job, station = self._job, self.station
        try:
            if (connected := joining.connect(job.loop, job.node)) is None:
                return errors.SIGNAL_BASE + job.loop.signals[0]
            job.node, network, seat = connected
            if "GLOO_SOCKET_IFNAME" not in job.environment and (name := addresses.interface_for_gloo(job.node.address)):
                self._extra_variables["GLOO_SOCKET_IFNAME"] = name
            terms = joining.terms(str(job.run.path) if job.has_run else None)
            place = Place(
                job.loop,
                joining.settings,
                job.node,
                terms,
                seat,
                joining.store_name,
                station,
                lambda: job.store.history,
            )
            place.has_leases = job.config.rdzv_backend != "c10d"
            store = WorkerStore(job.config, job.node.address, joining.tcp_store)
            verdict = Membership(
                place, network, lambda term: Director(job, station, term, store).lead(), self._roster
            ).run()
        except UnreachableError as error:
            # If the job has run with this store, the flag is right. Status 2 would have a scheduler end all of it.
            if job.has_run and job.store.history.newest() >= 0:
                raise errors.NodeError(str(error)) from error
            raise
        if verdict.text:
            self._say_last(verdict.text)
        return verdict.status

    def _roster(self) -> tuple[Node, ...] | None:
        return self.station.shift.start.roster if self.station.shift is not None else None

    def _sign_off(self, ledger: Ledger) -> bool:
        """Whether the records are written."""
        job, report = self._job, self.station.report
        reason = next(iter(self._last_words), f"exit status {self.status}").removeprefix("error: ")
        job.run.event("job_ended", ledger.attempt, reason, begun=ledger.begun, status=self.status)
        broken = self.status == errors.TRAINING_FAILED and report is None
        if self.status not in (errors.FINISHED, errors.BAD_USAGE) and ledger.latest is not None and not broken:
            self._say_last(
                f"to resume from step {ledger.step}, launch again with --run-dir {shlex.quote(str(job.run.path))}"
            )
        path = os.environ.get("TORCHELASTIC_ERROR_FILE")  # for whatever launched us, as torchrun does
        if path and report is not None and self.status == errors.TRAINING_FAILED:
            job.run.later(lambda: write_error_file(Path(path), report.root_cause.as_fault()))
        return job.run.flush(EXIT_SECONDS / 2 if job.loop.signals else job.options.rescue_timeout)

    def _say_last(self, text: str) -> None:
        say(text)
        self._last_words.append(text)

    def _leave_message(self) -> None:
        if self.status != errors.FINISHED:
            stopped = [f"stopped on {number.name}" for number in self._job.loop.signals[:1]]
            report = self.station.report
            cause = [root_cause_text(report.root_cause), report.decision] if report is not None else []
            termination.write("\n".join(filter(None, [*stopped, *cause, self.station.last_error, *self._last_words])))

    def _begin(self, start: Start) -> None:
        self._placement.start = start
        self.begin_attempt(start.restarts, start.most_restarts)

    def assign_ranks(self, group_rank: int) -> list[Worker]:
        start = self._placement.start
        assert start is not None
        before, me = start.roster[:group_rank], start.roster[group_rank]
        first, role_first = sum(n.ranks for n in before), sum(n.ranks for n in before if n.role == me.role)
        role_size = sum(node.ranks for node in start.roster if node.role == me.role)
        return [Worker(n, first + n, role_first + n, start.world_size, role_size) for n in range(me.ranks)]

    def start_workers(self, group: WorkerGroup) -> dict[int, int]:
        assert self.station.shift is not None
        return self.station.shift.spawn(group, self._extra_variables)

    @contextlib.contextmanager
    def _file_timer(self) -> Iterator[None]:
        """torch elastic's own watchdog, for scripts that use `torch.distributed.elastic.timer`."""
        if os.environ.get("TORCHELASTIC_ENABLE_FILE_TIMER") != "1":
            yield
            return
        with tempfile.TemporaryDirectory(prefix="safelaunch-") as directory:
            path = os.environ.get("TORCHELASTIC_TIMER_FILE", os.path.join(directory, "timer"))
            self._extra_variables["TORCHELASTIC_TIMER_FILE"] = path
            server = timer.FileTimerServer(path, self._job.config.run_id, max_interval=0.1)
            server.start()
            try:
                yield
            finally:
                server.stop()

    def shut_down(self) -> None:
        with contextlib.suppress(errors.NodeError):  # it has been said, or something worse has
            self.station.close()
