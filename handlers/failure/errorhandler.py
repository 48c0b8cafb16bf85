"""Our `ErrorHandler`, which `@record` gets."""

from __future__ import annotations

from collections.abc import Callable

from torch.distributed.elastic.multiprocessing.errors import ErrorHandler


class WorkerErrorHandler(ErrorHandler):
    """Records an exception as the bootstrap does."""

    def __init__(self, record: Callable[[BaseException], None]) -> None:
        self._record = record

    def initialize(self) -> None:
        """Do nothing. faulthandler already writes to the agent's memory, and torch would point it at stderr."""

    def record_exception(self, e: BaseException) -> None:
        self._record(e)
