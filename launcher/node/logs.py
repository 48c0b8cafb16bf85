"""`--redirects`, `--tee` and their kin, through torch's `LogsSpecs`."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import sys
import threading
from collections.abc import Mapping
from string import Template
from typing import TextIO

from torch.distributed.elastic.multiprocessing import LogsDest
from torch.distributed.elastic.multiprocessing.tail_log import TailLog
from torch.distributed.launcher.api import LaunchConfig

from safelaunch.text import printable


class AttemptLogs:
    def __init__(self, config: LaunchConfig, variables: dict[int, dict[str, str]], files: LogsDest) -> None:
        """`variables` are by local rank."""
        self.files = files
        prefixes = None
        if config.log_line_prefix_template:
            template = Template(config.log_line_prefix_template)
            common = {"role_name": config.role, "hostname": socket.gethostname()}
            prefixes = {
                local_rank: template.safe_substitute(common, rank=found["RANK"], local_rank=local_rank)
                for local_rank, found in variables.items()
            }
        self._copies: list[TextIO] = []
        self._tails = []
        for name, teed, console in (
            ("stdout", self.files.tee_stdouts, sys.stdout),
            ("stderr", self.files.tee_stderrs, sys.stderr),
        ):
            self._tails.append(TailLog(config.role, teed, console, prefixes).start())
            if teed and (needles := getattr(config, f"duplicate_{name}_filters", None)):
                path = getattr(self.files, f"filtered_{name}")
                self._copies.append(open(path, "w", errors="replace", buffering=1))  # noqa: SIM115
                wanted = functools.partial(_holds_any, needles)
                self._tails.append(
                    TailLog(config.role, teed, self._copies[-1], prefixes, log_line_filter=wanted).start()
                )

    def close(self, tracebacks: Mapping[int, str]) -> threading.Thread:
        """End the logs on a thread, which is returned: a tail takes up to 0.1 s to notice the end."""
        thread = threading.Thread(target=self._close, args=(tracebacks,), name="safelaunch-logs", daemon=True)
        thread.start()
        return thread

    def _close(self, tracebacks: Mapping[int, str]) -> None:
        for tail in self._tails:
            tail.stop()
        for copy in self._copies:
            copy.close()
        # The console has had the root cause already, so a traceback goes into its rank's log once the tail is gone.
        for local_rank, text in tracebacks.items():
            if (path := self.files.stderrs.get(local_rank)) and path != os.devnull:
                with contextlib.suppress(OSError), open(path, "a", errors="backslashreplace") as log:
                    log.write(printable(text))


def _holds_any(needles: list[str], line: str) -> bool:
    return any(needle in line for needle in needles)
