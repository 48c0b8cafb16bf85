"""Which run directory this node uses. On several nodes the first leader names it, unless the user has."""

from __future__ import annotations

import dataclasses
import secrets
import socket
from concurrent import futures

from torch.distributed.launcher.api import LaunchConfig

from safelaunch import drill
from safelaunch.errors import NodeError, UsageError
from safelaunch.locations import location

from ..cluster.service import StrayLeaderError
from ..console import Console
from ..loop import in_thread
from ..options import Options, launch_config
from ..protocol.membership import Ledger
from ..storage.checkpoints import Checkpoint
from ..storage.opening import storage_for
from ..storage.rundir import RunDirectory
from .interfaces import OPENING_SECONDS, UNANSWERED

_PATIENCE = 1.25  # times --rescue-timeout, so that a save is given up as stalled before its requests fail


class NodeRun:
    def __init__(self, options: Options, config: LaunchConfig, job: str | None, console: Console) -> None:
        """`job` names a job of several nodes. It is None on one node."""
        self.opened = False
        self.shared = True
        self.run: RunDirectory
        self.config = config  # once the directory is open, its logs go there
        self._options, self._job, self._console = options, job, console
        self._not_shared: str | None = None
        start = None
        if job is None or options.run_dir is not None:
            if not futures.wait([opening := in_thread(self._find_start)], OPENING_SECONDS).done:
                raise NodeError(UNANSWERED.format(OPENING_SECONDS))
            start = opening.result()
        rehearsal = drill.Orders.given()
        # A resumed run starts with the seeds of its first launch, so whatever its set-up left to chance repeats.
        self.seed = start.manifest.seed if start is not None else rehearsal.seed if rehearsal else secrets.randbits(62)

    @property
    def unprotectable(self) -> str | None:
        """Why `protect` must refuse."""
        return self._not_shared or self.run.unprotectable

    def _find_start(self) -> Checkpoint | None:
        self._open(self._options.run_dir)
        # It is for the leader to have it read.
        return self.run.checkpoints.newest(verify=False, busy=self._job is not None)

    def _open(self, named: str | None) -> None:
        self.use(self.open(named))

    def open(self, named: str | None) -> RunDirectory:
        return RunDirectory.open(named, self._job, self._console.warn, _PATIENCE * self._options.rescue_timeout)

    def use(self, run: RunDirectory) -> None:
        self.run, self.opened = run, True
        self.config = launch_config(self._options, str(self.run.logs))

    def found(self, launch: str) -> Ledger:
        if not self.opened:
            self._open(None)
        if self._job is not None:
            self.run.mark(launch)
            self.run.note_launch(launch)
        attempt, succeeded = self.run.last_attempt()
        start = self.run.checkpoints.newest(verify=False)
        ledger = Ledger(launch, self.seed, str(self.run.path), attempt, succeeded, protected=start is not None)
        # At a size that --nnodes rules out, waiting is in vain, and the workers can say what does not fit.
        config = self.config
        sizes = [nodes * config.nproc_per_node for nodes in range(config.min_nodes, config.max_nodes + 1)]
        if start is not None and not start.manifest.resizable and len(sizes) > 1 and start.manifest.world_size in sizes:
            return dataclasses.replace(ledger, world_size=start.manifest.world_size)
        return ledger

    def join(self, ledger: Ledger) -> None:
        theirs, host = location(ledger.run_dir), socket.gethostname()
        self.shared = RunDirectory.is_marked(theirs, ledger.launch, storage_for(theirs))
        problem = f"the run directory {theirs} is not on storage that all nodes share: {host} has another"
        if (self._options.run_dir is not None or ledger.protected) and not self.shared:
            if ledger.attempt >= 0:  # the run is there, so this node lacks a mount
                raise NodeError(problem)
            if self.opened and self.run.last_attempt()[0] >= 0:
                raise StrayLeaderError(f"{problem}, which holds the run, while the leader's is new")
            raise UsageError(problem)
        if self.shared and not (self.opened and self.run.path == theirs):
            self._open(str(theirs))
        elif not self.opened:
            self._open(None)
        if self.shared:
            self.run.note_launch(ledger.launch)
        refusal = f"the script protects its state, but {problem}; name a shared one with --run-dir"
        self._not_shared = None if self.shared else refusal
