"""What all attempts of one launch share on this node."""

from __future__ import annotations

import dataclasses
import os
import secrets
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from safelaunch import drill
from safelaunch import messages as m
from safelaunch.errors import UsageError
from safelaunch.text import say

from . import options as options_module
from . import torch_adapter
from .cluster.protocol import Ledger, Node
from .joining import Joining
from .loop import Loop
from .metrics import Metrics, serve
from .options import Options
from .rundir import RunDirectory
from .spawner import Spawner
from .store import Store

EXIT_SECONDS = 1.0  # of --shutdown-timeout, kept for killing the workers
_PROBE_SECONDS = 60
_HASH_SEEDS = 1 << 32


class Job:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.say: Callable[[str], None] = say  # on every node, while this one leads
        self._warned: set[str] = set()
        self.config = options_module.launch_config(options, os.devnull)  # refuse bad flags before anything is written
        self.joining = None if options_module.is_alone(self.config) else Joining(options, self.config)
        self.node = Node(
            secrets.token_hex(4),
            socket.gethostname(),
            self.config.nproc_per_node,
            self.config.role,
            secret=secrets.token_hex(16),
        )
        self.shutdown_timeout: float = getattr(self.config, "shutdown_timeout", options.torchrun.shutdown_timeout or 30)
        self.environment = dict(os.environ)
        if hasattr(self.config, "signals_to_handle"):
            self.environment["TORCHELASTIC_SIGNALS_TO_HANDLE"] = self.config.signals_to_handle
        torch_adapter.turn_on_recorder(self.environment)
        self.has_run = False  # on several nodes the leader names the run directory, unless the user has
        self.shares_run = True
        self.run: RunDirectory
        self.store: Store
        start = None
        if self.alone or options.run_dir is not None:
            self._use(RunDirectory.open(options.run_dir, self._identity))
            start = self.store.newest(verify=self.alone)  # otherwise it is for the leader to read it all
        self.verified = start if self.alone else None
        rehearsal = drill.Orders.given()
        # A resumed run starts with the seeds of its first launch, so whatever its set-up left to chance repeats.
        self.seed = start.manifest.seed if start is not None else rehearsal.seed if rehearsal else secrets.randbits(62)
        self.python = sys.executable if options.program.mode == "run_path" else options_module.python()
        self.bootstrap = options.program.mode != "binary" and self._python_has_us()
        self.times_collectives = self.bootstrap and torch_adapter.records_collectives(self.environment)

        self.loop = Loop(options.signals)
        self.metrics, self.step = Metrics(), 0
        self.metrics.step = lambda: self.step
        if options.metrics_port is not None:
            serve(self.metrics, self.config.local_addr, options.metrics_port, lambda: self.loop.turned_at)
        prepare = m.Prepare(options.program, options.warm_start and self.bootstrap, options.preload)
        if prepare.warm and (reason := self._why_cold()) is not None:
            say(f"starting workers cold, which is slower: {reason}")
            prepare = dataclasses.replace(prepare, warm=False)
        self.spawner = Spawner(self.loop, prepare, self._template_environment())

    @property
    def alone(self) -> bool:
        return self.joining is None

    @property
    def _identity(self) -> str | None:
        return self.joining.identity if self.joining is not None else None

    @property
    def hash_seed(self) -> str | None:
        return None if "PYTHONHASHSEED" in os.environ else str(self.seed % _HASH_SEEDS)

    def _template_environment(self) -> dict[str, str]:
        return self.environment | ({"PYTHONHASHSEED": self.hash_seed} if self.hash_seed is not None else {})

    def _use(self, run: RunDirectory) -> None:
        self.run, self.has_run = run, True
        self.store = Store(run.checkpoints, self.warn)
        self.config = options_module.launch_config(self.options, str(run.logs))
        self.environment[m.RUN_DIR_VARIABLE] = str(run.path)

    def found(self, launch: str) -> Ledger:
        if not self.has_run:
            self._use(RunDirectory.open(None, self._identity))
        if not self.alone:
            self.run.mark(launch)
        attempt, succeeded = self.run.last_attempt()
        start = self.verified if self.alone else self.store.newest(verify=False)
        ledger = Ledger(launch, self.seed, str(self.run.path), attempt, succeeded, protected=start is not None)
        # At a size that --nnodes rules out, waiting is in vain, and the workers can say what does not fit.
        sizes = [nodes * self.node.ranks for nodes in range(self.config.min_nodes, self.config.max_nodes + 1)]
        if start is not None and not start.manifest.resizable and len(sizes) > 1 and start.manifest.world_size in sizes:
            return dataclasses.replace(ledger, world_size=start.manifest.world_size)
        return ledger

    def take_part(self, ledger: Ledger) -> None:
        """In a launch that another node began."""
        theirs = Path(ledger.run_dir)
        self.shares_run = RunDirectory.is_marked(theirs, ledger.launch)
        problem = f"the run directory {theirs} is not on storage that all nodes share: {self.node.host} has another"
        if (self.options.run_dir is not None or ledger.protected) and not self.shares_run:
            raise UsageError(problem)
        if self.shares_run and not (self.has_run and self.run.path == theirs):
            self._use(RunDirectory.open(str(theirs), self._identity))
        elif not self.has_run:
            self._use(RunDirectory.open(None, self._identity))
        if not self.shares_run:
            self.run.unprotectable = f"the script protects its state, but {problem}; name a shared one with --run-dir"
        self.use_seed(ledger.seed)

    def use_seed(self, seed: int) -> None:
        """Only while there are no workers."""
        hash_seed, self.seed = self.hash_seed, seed
        if self.hash_seed != hash_seed:  # or a set would be in another order on each node, and after a resume
            self.spawner.start_again(self._template_environment())

    def limit_drain(self) -> None:
        given = self.options.torchrun.shutdown_timeout
        self.loop.stop_seconds = self.options.rescue_timeout if given is None else max(0.0, given - EXIT_SECONDS)

    def warn(self, text: str, topic: str | None = None) -> None:
        """Once for each topic, which is the text itself unless that varies."""
        if (topic or text) not in self._warned:
            self._warned.add(topic or text)
            self.say(f"warning: {text}")

    def _why_cold(self) -> str | None:
        if self.python != sys.executable:
            return "PYTHON_EXEC names another interpreter"
        if torch_adapter.binds_numa(self.config):
            return "--numa-binding must apply before a worker allocates any memory"
        return None

    def _python_has_us(self) -> bool:
        if self.python == sys.executable:
            return True
        if shutil.which(self.python) is None:
            raise UsageError(f"PYTHON_EXEC names {self.python}, which is not an executable program")
        probe = [self.python, "-c", "import safelaunch.handlers"]
        try:
            found = subprocess.run(probe, cwd="/", capture_output=True, timeout=_PROBE_SECONDS).returncode == 0
        except subprocess.TimeoutExpired:
            found = False
        if not found:
            self.warn(f"safelaunch is not installed for {self.python}, so reports will have no tracebacks")
        return found
