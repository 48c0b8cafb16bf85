"""Our `ErrorHandler`. The bootstrap uses it on every failure, and `@record` gets it too."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from torch.distributed.elastic.multiprocessing.errors import ErrorHandler

from safelaunch.errorfile import write_error_file

from .faults import describe


class WorkerErrorHandler(ErrorHandler):
    """Writes the traceback file whole or not at all, where torch elastic expects it and in the run directory."""

    def __init__(self, run_copy: str) -> None:
        self._run_copy = run_copy

    def initialize(self) -> None:
        """faulthandler already writes to the agent's memory. torch's version would point it back at stderr."""

    def record_exception(self, e: BaseException) -> None:
        fault = describe(e)
        for path in filter(None, (self._run_copy, os.environ.get("TORCHELASTIC_ERROR_FILE"))):
            with contextlib.suppress(OSError):  # the agent has the fault anyway, and tells of a full disk
                write_error_file(Path(path), fault)
