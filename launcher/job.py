"""What all attempts of one launch share."""

from __future__ import annotations

import dataclasses
import os
import secrets
import shutil
import subprocess
import sys

from safelaunch import messages as m
from safelaunch.errors import UsageError
from safelaunch.text import say

from . import options as options_module
from . import torch_adapter
from .loop import Loop
from .metrics import Metrics, serve
from .options import Options
from .rundir import RunDirectory
from .saver import Saver
from .spawner import Spawner
from .store import Store

_PROBE_SECONDS = 60


class Job:
    def __init__(self, options: Options) -> None:
        self.options = options
        self._warned: set[str] = set()
        options_module.launch_config(options, os.devnull)  # refuse bad flags before anything is written
        self.run = RunDirectory.open(options.run_dir)
        self.config = options_module.launch_config(options, str(self.run.logs))
        self.shutdown_timeout: float = getattr(self.config, "shutdown_timeout", 30)
        self.environment = {
            **os.environ,
            "TORCHELASTIC_SIGNALS_TO_HANDLE": getattr(self.config, "signals_to_handle", ""),
            m.RUN_DIR_VARIABLE: str(self.run.path),
        }
        self.extending = self.run.had_succeeded()
        self.store = Store(self.run.checkpoints, self.warn)
        start = self.store.newest()
        # A resumed run starts with the seeds of its first launch, so whatever its set-up left to chance repeats.
        self.seed = start.manifest.seed if start is not None else secrets.randbits(62)
        self.hash_seed = None if "PYTHONHASHSEED" in os.environ else str(self.seed % (1 << 32))
        self.saver = Saver(self.store, self.seed, options.keep_checkpoints, options.rescue_timeout, start)
        self.python = sys.executable if options.program.mode == "run_path" else options_module.python()
        self.bootstrap = options.program.mode != "binary" and self._python_has_us()

        self.times_collectives = self.bootstrap and torch_adapter.records_collectives(self.environment)
        self.longest_pause = 0.0  # without progress, that the job has come back from

        self.loop = Loop(options.signals)
        self.metrics = Metrics()
        if options.metrics_port is not None:
            serve(self.metrics, self.config.local_addr, options.metrics_port, lambda: self.loop.turned_at)
        prepare = m.Prepare(options.program, options.warm_start and self.bootstrap, options.preload)
        if prepare.warm and (reason := self._why_cold()) is not None:
            say(f"starting workers cold, which is slower: {reason}")
            prepare = dataclasses.replace(prepare, warm=False)
        hashing = {"PYTHONHASHSEED": self.hash_seed} if self.hash_seed is not None else {}
        self.spawner = Spawner(self.loop, prepare, {**self.environment, **hashing})

    def warn(self, text: str, topic: str | None = None) -> None:
        """Once for each topic, which is the text itself unless that varies."""
        if (topic or text) not in self._warned:
            self._warned.add(topic or text)
            say(f"warning: {text}")

    def note_checkpoint(self, attempt: int, reason: str) -> None:
        latest = self.saver.latest
        assert latest is not None
        self.metrics.observe(self.metrics.checkpoints, self.saver.last_seconds)
        self.run.event("checkpoint", attempt, reason, step=latest.manifest.step, folder=latest.path.name)
        if reason == "periodic":  # otherwise the end of the attempt prunes, when no writer is left
            self.run.later(self.saver.pruning())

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
