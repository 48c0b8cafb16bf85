"""The elastic agent of one node: it takes its place in the job, as leader or follower, until the job ends for it."""

from __future__ import annotations

import contextlib
import os
import secrets
import shlex
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.distributed.elastic import timer
from torch.distributed.elastic.agent.server.api import RunResult, Worker, WorkerGroup, WorkerState

from safelaunch import errors
from safelaunch.errorfile import write_error_file
from safelaunch.locations import BucketPath
from safelaunch.text import say

from . import torch_adapter
from .bulk.tcp_channel import TcpChannel
from .cluster import addresses
from .cluster.context import ClusterContext
from .cluster.group import Group
from .cluster.joining import Joining
from .cluster.membership import Membership, UnreachableError
from .cluster.rendezvous import Placement, WorkerStore
from .cluster.settings import Settings
from .console import Console
from .diagnosis.report import root_cause_text
from .health.examiner import attach_checks
from .health.record import has_had_sick_node, note_unfit
from .leader.context import LeaderContext, LeaderSettings
from .leader.leader import Leader
from .loop import Loop
from .metrics import Metrics, serve
from .node import blame, termination
from .node.local_node import LocalNode
from .node.processes import ProcessHost
from .node.recipe_watch import RecipeWatch
from .node.run_access import NodeRun
from .node.run_watch import RunWatch
from .node.setup import EXIT_SECONDS, WorkerSetup
from .options import Options, is_alone, launch_config
from .protocol.membership import Ledger, Node
from .protocol.orders import Start

_RECORDS_SECONDS = 5.0
_PRUNING_SECONDS = 10.0  # at the job's end. What is left waits for the next launch


class Agent(torch_adapter.ElasticAgentBase):
    """Makes the node's parts, and joins them to torch's agent."""

    def __init__(self, options: Options) -> None:
        try:
            config = launch_config(options, os.devnull)  # refuse bad flags before anything is written
        except errors.NodeError as error:
            note_unfit(options, str(error))
            raise
        self.status = errors.INTERNAL_FAULT
        self._options, self._console = options, Console()
        self._joining = None if is_alone(config) else Joining(options, config)
        host, secret = socket.gethostname(), secrets.token_hex(16)
        self._me = Node(secrets.token_hex(4), host, config.nproc_per_node, config.role, secret=secret)
        self._bulk = TcpChannel(secret, options.node_timeout)
        self._access = NodeRun(options, config, self._joining.identity if self._joining else None, self._console)
        self._config = config = self._access.config
        self._setup = WorkerSetup.read(options, config, self._joining is None, self._console)
        self._placement, program = Placement(config, self._me.id), options.program
        super().__init__(
            torch_adapter.worker_spec(
                config, entrypoint=program.target, args=program.arguments, rdzv_handler=self._placement
            )
        )
        self._loop, metrics = Loop(options.signals), Metrics()
        if options.metrics_port is not None:
            serve(metrics, config.local_addr, options.metrics_port, lambda: self._loop.turned_at)
        self._host = ProcessHost(self._loop, self._setup, self._access, self._me.id, self._place, self._bulk)
        self._node = LocalNode(self._loop, self._me, self._host, self._access, self._console, metrics)
        RunWatch(self._loop, self._access, self._node, self._me.id, alone=self._joining is None)
        RecipeWatch(self._loop, self._node)
        attach_checks(self._node, self._host)
        self._has_concluded = False  # as the leader, which has then done all it can for the held checkpoints
        self._last_words: list[str] = []
        self._extra_variables: dict[str, str] = {}

    def supervise(self) -> RunResult:
        torch.set_num_threads(1)  # the agent checks snapshots with torch, and the cores are the workers'
        try:
            with self._file_timer(), blame.judging(self._options.torchrun):
                self.status = self._work_alone() if self._joining is None else self._work_with_others(self._joining)
            self._end_workers()
        except errors.FatalError as error:
            self.status = error.status
            self._say_last(f"error: {error}")
        finally:
            if not self._has_concluded:
                self._node.write_owed(self._options.rescue_timeout)
        written = self._node.ledger is not None and self._sign_off(self._node.ledger)
        self._leave_message()
        self._await_pruning()
        if self.status == errors.FINISHED:
            ranks = [worker.global_rank for worker in self.get_worker_group().workers]
            return RunResult(WorkerState.SUCCEEDED, return_values=dict.fromkeys(ranks))
        failures = self._host.workers.failures if written and self._host.workers is not None else {}
        return RunResult(WorkerState.FAILED, failures={rank: read() for rank, read in failures.items()})

    def _lead(self, group: Group, store: WorkerStore) -> int | None:
        options, setup = self._options, self._setup
        settings = LeaderSettings(
            max_restarts=options.max_restarts,
            checkpoint_every=options.checkpoint_every,
            snapshot_every=options.snapshot_every,
            peer_copies=options.peer_copies,
            keep_checkpoints=options.keep_checkpoints,
            rescue_timeout=options.rescue_timeout,
            hang_timeout=options.hang_timeout,
            shutdown_timeout=setup.shutdown_timeout,
            replace_on_oom=options.replace_on_oom,
            named_run_dir=options.run_dir is not None,
            bootstrap=setup.bootstrap,
            alone=setup.alone,
            keep_every=options.keep_every,
            resume_from=options.resume_from,
            skip_batches=options.skip_batches,
            take_new_settings=options.take_new_settings,
            command=options.command,
            on_nonfinite=options.on_nonfinite,
            checks_health=options.builtin_checks or options.health_check is not None,
        )
        try:
            status = Leader(LeaderContext(settings, group, self._node), store).lead()
        except errors.FatalError:
            self._has_concluded = True
            raise
        self._has_concluded = status is not None
        return status

    def _work_alone(self) -> int:
        self._node.found(self._me.id)
        status = self._lead(Group(self._loop, Settings(), self._me, self._node), WorkerStore(self._config, None))
        assert status is not None
        return status

    def _work_with_others(self, joining: Joining) -> int:
        loop, access = self._loop, self._access
        try:
            if (connected := joining.connect(loop, self._me, self._bulk.listen)) is None:
                return errors.SIGNAL_BASE + loop.signals[0]
            me, network, election = connected
            self._node.use_channel(self._bulk)
            if "GLOO_SOCKET_IFNAME" not in os.environ and (name := addresses.interface_for_gloo(me.address)):
                self._extra_variables["GLOO_SOCKET_IFNAME"] = name
            flags = joining.flags(str(access.run.path) if access.opened else None)
            leases, named = self._config.rdzv_backend != "c10d", self._options.run_dir is not None
            context = ClusterContext(
                loop, joining.settings, me, flags, election, joining.store_name, self._node, leases, named
            )
            store = WorkerStore(self._config, me.address, joining.tcp_store)
            verdict = Membership(context, network, lambda group: self._lead(group, store)).run()
        except UnreachableError as error:
            # The flag is right if the job has run with this store, and may be if its host has left as sick.
            # Status 2 would have a scheduler end all of the job.
            if access.opened and (self._node.history.newest() >= 0 or has_had_sick_node(access.run)):
                raise errors.NodeError(str(error)) from error
            raise
        if verdict.text:
            self._say_last(verdict.text)
        return verdict.status

    def _sign_off(self, ledger: Ledger) -> bool:
        """Record the job's end, and say how to resume it. Returns whether all records are written."""
        run, report = self._access.run, self._node.report
        reason = next(iter(self._last_words), f"exit status {self.status}").removeprefix("error: ")
        run.event("job_ended", ledger.attempt, reason, begun=ledger.begun, status=self.status)
        broken = self.status == errors.TRAINING_FAILED and report is None
        if self.status not in (errors.FINISHED, errors.BAD_USAGE) and ledger.latest is not None and not broken:
            folder = shlex.quote(str(run.path))
            self._say_last(f"to resume from step {ledger.step}, launch again with --run-dir {folder}")
        path = os.environ.get("TORCHELASTIC_ERROR_FILE")  # for whatever launched us, as torchrun does
        if path and report is not None and self.status == errors.TRAINING_FAILED:
            run.later(lambda: write_error_file(Path(path), report.root_cause.as_fault()))
        return run.flush(EXIT_SECONDS / 2 if self._loop.signals else self._options.rescue_timeout)

    def _await_pruning(self) -> None:
        """A signal ends the wait, and one that has ended the job shortens it."""
        if self._access.opened:
            loop, pruner, signals = self._loop, self._access.run.checkpoints.pruner, len(self._loop.signals)
            seconds = EXIT_SECONDS / 2 if signals else _PRUNING_SECONDS
            loop.until(lambda: not pruner.busy or loop.hurried or len(loop.signals) > signals, seconds)
            pruner.stop()

    def _say_last(self, text: str) -> None:
        self._console.say(text)
        self._last_words.append(text)

    def _leave_message(self) -> None:
        if self.status != errors.FINISHED:
            stopped = [f"stopped on {number.name}" for number in self._loop.signals[:1]]
            report = self._node.report
            cause = [root_cause_text(report.root_cause), report.decision] if report is not None else []
            termination.write("\n".join(filter(None, [*stopped, *cause, self._console.last_error, *self._last_words])))

    def _place(self, start: Start) -> None:
        self._placement.place(start)
        self.begin_attempt(start.restarts, start.most_restarts)

    def assign_ranks(self, group_rank: int) -> list[Worker]:
        start = self._placement.start
        assert start is not None
        before, me = start.roster[:group_rank], start.roster[group_rank]
        first, role_first = sum(n.ranks for n in before), sum(n.ranks for n in before if n.role == me.role)
        role_size, size = sum(node.ranks for node in start.roster if node.role == me.role), start.world_size
        return [Worker(n, first + n, role_first + n, size, role_size) for n in range(me.ranks)]

    def start_workers(self, group: WorkerGroup) -> dict[int, int]:
        assert self._host.workers is not None
        return self._host.workers.launch(group, self._extra_variables)

    @contextlib.contextmanager
    def _file_timer(self) -> Iterator[None]:
        """torch elastic's own watchdog, for scripts that use `torch.distributed.elastic.timer`."""
        if os.environ.get("TORCHELASTIC_ENABLE_FILE_TIMER") != "1":
            yield
            return
        with tempfile.TemporaryDirectory(prefix="safelaunch-") as directory:
            path = os.environ.get("TORCHELASTIC_TIMER_FILE", os.path.join(directory, "timer"))
            self._extra_variables["TORCHELASTIC_TIMER_FILE"] = path
            server = timer.FileTimerServer(path, self._config.run_id, max_interval=0.1)
            server.start()
            try:
                yield
            finally:
                server.stop()

    def _end_workers(self) -> None:
        try:
            self._node.end_attempt()
        finally:
            self._host.await_logs()

    def shut_down(self) -> None:
        with contextlib.suppress(errors.NodeError):  # it has been said, or something worse has
            self._end_workers()

    def close(self) -> None:
        """End the template, and give the last records a moment to be written."""
        self._host.spawner.close()
        if self._access.opened:
            run = self._access.run
            if not run.flush(0 if self._loop.hurried else _RECORDS_SECONDS) and isinstance(run.path, BucketPath):
                say(f"warning: this agent's last events and reports may not have reached {run.path}")
