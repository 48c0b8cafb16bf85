"""What the run directory says of sick nodes. With no store, it is the only way to learn that its host was one."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
import socket

from safelaunch.errors import FatalError

from ..cluster.joining import Joining
from ..console import Console
from ..node.run_access import NodeRun
from ..options import Options, is_alone, launch_config
from ..storage import event_logs
from ..storage.rundir import RunDirectory

_WRITE_SECONDS = 5.0


def note_unfit(options: Options, problem: str) -> None:
    """Record, if it can be, that this node of several cannot even join."""
    flags = argparse.Namespace(**{**vars(options.torchrun), "nproc_per_node": "1", "log_dir": None})
    options = dataclasses.replace(options, torchrun=flags)
    with contextlib.suppress(FatalError, OSError):
        if options.run_dir is not None and not is_alone(config := launch_config(options, os.devnull)):
            run = NodeRun(options, config, Joining(options, config).identity, Console()).run
            run.event("node_sick", run.last_attempt()[0], problem, hosts=[socket.gethostname()], begun=False)
            run.flush(_WRITE_SECONDS)


def has_had_sick_node(run: RunDirectory) -> bool:
    return any(b'"event": "node_sick"' in log for _, log in event_logs.read_all(run.path, run.storage))
