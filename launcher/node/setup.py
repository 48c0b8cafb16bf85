"""How this node starts its workers, as far as the command line and the machine settle it at launch."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from torch.distributed.launcher.api import LaunchConfig

from .. import torch_adapter
from ..console import Console
from ..options import Options, python
from . import blame
from .environment import nccl_variables

EXIT_SECONDS = 1.0  # of --shutdown-timeout, kept for killing the workers
_PROBE_SECONDS = 60


@dataclass(frozen=True)
class WorkerSetup:
    options: Options
    config: LaunchConfig
    alone: bool  # the job has no other node
    environment: Mapping[str, str]
    python: str
    bootstrap: bool  # whether workers run under our bootstrap, and so talk to the agent

    @classmethod
    def read(cls, options: Options, config: LaunchConfig, alone: bool, console: Console) -> WorkerSetup:
        environment = dict(os.environ)
        if hasattr(config, "signals_to_handle"):
            environment["TORCHELASTIC_SIGNALS_TO_HANDLE"] = config.signals_to_handle
        torch_adapter.turn_on_recorder(environment)
        interpreter = sys.executable if options.program.mode == "run_path" else python()
        bootstrap = options.program.mode != "binary" and _has_safelaunch(interpreter, console)
        return cls(options, config, alone, environment, interpreter, bootstrap)

    @property
    def nccl_variables(self) -> dict[str, str]:
        timed = self.bootstrap and torch_adapter.records_collectives(self.environment)
        ends_hangs = self.options.hang_timeout.auto or self.options.hang_timeout.seconds is not None
        return nccl_variables(self.environment, timed, torch_adapter.shows_nccl_errors(), ends_hangs)

    @property
    def shutdown_timeout(self) -> float:
        return float(getattr(self.config, "shutdown_timeout", self.options.torchrun.shutdown_timeout or 30))

    @property
    def drain_seconds(self) -> float:
        """How long a protected job may go on saving after a signal."""
        given = self.options.torchrun.shutdown_timeout
        return self.options.rescue_timeout if given is None else max(0.0, given - EXIT_SECONDS)

    def why_cold(self) -> str | None:
        """Why workers cannot be forked from a template, if the command line shows that already."""
        if self.python != sys.executable:
            return "PYTHON_EXEC names another interpreter"
        if torch_adapter.binds_numa(self.config):
            return "--numa-binding must apply before a worker allocates any memory"
        return None


def _has_safelaunch(interpreter: str, console: Console) -> bool:
    if interpreter == sys.executable:
        return True
    if shutil.which(interpreter) is None:
        raise blame.missing(f"PYTHON_EXEC names {interpreter}, which is not an executable program", interpreter)
    probe = [interpreter, "-c", "import safelaunch.handlers"]
    try:
        found = subprocess.run(probe, cwd="/", capture_output=True, timeout=_PROBE_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        found = False
    if not found:
        console.warn(f"safelaunch is not installed for {interpreter}, so reports will have no tracebacks")
    return found
