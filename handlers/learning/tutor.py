"""The tutor: a fork of the template that tries a lesson in forks of its own, until one of them can be a template.

Whatever a module does, it does to a trial. The template goes on serving meanwhile, and is still there afterwards.
"""

from __future__ import annotations

import gc
import json
import os
import select
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import NoReturn

from safelaunch import processes
from safelaunch.channel import Channel
from safelaunch.frameworks import frameworks
from safelaunch.lessons import Learn, Learned

from ..startup.audit import NotWarmError, audit_process
from .conduct import ConductToOthers, ProcessConduct
from .installed import Installation
from .reserve import Reserve
from .study import Study
from .tables import Path, Tables

STALL_SECONDS = 60.0  # for the code of one module
_MOST_TRIALS = 24
_KILL_SECONDS = 30.0


@dataclass
class TrialResult:
    refused: dict[str, str] = field(default_factory=dict)
    failed: list[str] = field(default_factory=list)  # with those that import them
    unwatched: list[Path] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)


class Tutor:
    def __init__(self, lesson: Learn, channel: Channel, own: set[str]) -> None:
        """`own` has top-level names that are the user's."""
        self._lesson, self._channel = lesson, channel
        self._installation = Installation({"safelaunch", *own})
        self._refused: dict[str, str] = {}
        self._barred: set[str] = set()
        self._watched: set[Path] = set()

    def teach(self) -> Reserve:
        """Returns only in the process that is to be the new template."""
        processes.die_with_parent()
        processes.adopt_orphans()
        gc.disable()
        examined = False
        for _ in range(_MOST_TRIALS):
            reading, writing = os.pipe()
            if not (pid := os.fork()):
                os.close(reading)
                return self._try(writing, examined)
            os.close(writing)
            result = _await_trial(reading)
            if examined and result.modules and not result.failed:
                self._finish(Learned(os.getpid(), pid, tuple(result.modules), tuple(result.variables), self._refused))
            processes.kill_all(lambda: processes.descendants(os.getpid()), _KILL_SECONDS, last=False)
            self._refused = result.refused | self._refused
            self._barred.update(result.failed)
            self._watched.update(map(tuple, result.unwatched))
            examined = not result.failed and not result.unwatched
            if examined and not result.modules:
                break
        self._finish(Learned(os.getpid(), 0, (), (), self._refused))

    def _finish(self, learned: Learned) -> NoReturn:
        """The agent ends the tutor, once it knows which process to keep."""
        self._channel.send(learned)
        self._channel.close()
        while True:
            signal.pause()

    def _try(self, pipe: int, examined: bool) -> Reserve:
        """An audit hook cannot be taken out again, so the imports are examined in one trial and kept in the next."""

        def announce(what: object) -> None:
            _write(pipe, json.dumps(what).encode() + b"\n")

        os.setsid()
        processes.die_with_parent()
        streams, output = [os.dup(number) for number in range(3)], os.memfd_create("output")
        for number in range(3):  # a module that reads stdin would take it from the workers
            os.dup2(output, number)
        study = Study(self._lesson, self._installation, self._barred)
        result = TrialResult()
        if examined:
            study.run((), announce)
            _audit_forking(study)
        else:
            result.unwatched = self._examine(study, output, announce)
        result.refused, result.failed, result.modules = study.refused, list(study.failed()), list(study.kept)
        result.variables = list({variable for kept in study.kept.values() for variable in kept.variables})
        if not examined or result.failed:
            announce(asdict(result))
            os._exit(0)
        for framework in frameworks():
            framework.fill_caches()
        reserve = study.put_away()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        os.close(output)
        gc.freeze()
        gc.enable()
        processes.die_with_parent(False)
        announce(asdict(result))
        os.close(pipe)
        return reserve

    def _examine(self, study: Study, output: int, announce: Callable[[str | None], None]) -> list[Path]:
        tables = Tables()
        tables.add([name for name in sys.modules if name.partition(".")[0] not in ("safelaunch", "__main__")])
        process = ProcessConduct(study, self._lesson.variables, output)
        others = ConductToOthers(study, tables, self._watched)

        def hand_over(name: str | None) -> None:
            announce(name)
            process.follow_calls()

        process.watch()
        study.run((process, others), hand_over)
        sys.setprofile(None)
        return list(others.conclude())


def _audit_forking(study: Study) -> None:
    try:
        audit_process()
    except NotWarmError as error:
        for name in study.kept:
            study.refuse(str(error), name)


def _write(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _await_trial(pipe: int) -> TrialResult:
    """A trial names each module whose code it is about to run, and ends with its result."""
    poller, rest, current = select.poll(), b"", None
    poller.register(pipe, select.POLLIN)
    with open(pipe, "rb", buffering=0) as source:
        while (ready := poller.poll(STALL_SECONDS * 1000)) and (data := source.read(1 << 16)):
            *lines, rest = (rest + data).split(b"\n")
            for said in map(json.loads, lines):
                if isinstance(said, dict):
                    return TrialResult(**said)
                current = said or current
    if current is None:
        return TrialResult()
    return TrialResult({current: "its import ended the process" if ready else "its import did not end"}, [current])
