"""Has torch's `LogsSpecs` make each attempt's log folders, without letting a stalled storage hold up a restart."""

from __future__ import annotations

import copy
import dataclasses
from pathlib import Path

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, LogsDest, LogsSpecs

from safelaunch.text import say

from ..clock import Clock
from .interfaces import OPENING_SECONDS
from .run_access import NodeRun

RESTART_SECONDS = 10.0  # for which a restart waits for the files that its output is to go to
_ERROR_FILE = "TORCHELASTIC_ERROR_FILE"

Variables = dict[int, dict[str, str]]  # by local rank


class LogFiles:
    def __init__(self, clock: Clock, access: NodeRun) -> None:
        self._clock, self._access = clock, access
        self._first: tuple[LogsSpecs, LogsDest] | None = None

    def make(self, variables: Variables) -> LogsDest:
        """Adds to `variables` as `LogsSpecs.reify` does."""
        specs, own = self._access.config.logs_specs, copy.deepcopy(variables)
        assert specs is not None
        first = self._first[1] if self._first is not None and self._first[0] is specs else None
        if first is not None and type(specs) is DefaultLogsSpecs and (files := _foreseen(first, variables)):
            self._access.run.later(lambda: specs.reify(own))  # before any traceback is written there
            return files
        try:
            files = self._clock.call(lambda: specs.reify(own), OPENING_SECONDS if first is None else RESTART_SECONDS)
        except OSError as error:
            why = error.strerror or error
            say(f"warning: cannot make this attempt's log files ({why}); output goes to the console")
            return LogsDest()
        for local_rank, found in own.items():
            variables[local_rank].update(found)
        self._first = specs, first or files
        return files


def _foreseen(first: LogsDest, variables: Variables) -> LogsDest | None:
    """What `DefaultLogsSpecs` will answer, by its documented scheme. None if output goes to files, which must exist."""
    errors = {local_rank: Path(path) for local_rank, path in first.error_files.items()}
    outputs = {*first.stdouts.values(), *first.stderrs.values()}
    if not outputs <= {"", "/dev/null"} or not all(path.name == "error.json" for path in errors.values()):
        return None
    for local_rank, path in errors.items():
        attempt = f"attempt_{variables[local_rank]['TORCHELASTIC_RESTART_COUNT']}"
        variables[local_rank][_ERROR_FILE] = str(path.parents[2] / attempt / path.parent.name / path.name)
    return dataclasses.replace(first, error_files={n: variables[n][_ERROR_FILE] for n in errors})
