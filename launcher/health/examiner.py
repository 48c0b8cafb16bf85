"""Runs all of a node's checks at once, off the agent's thread, and sums them up."""

from __future__ import annotations

import functools
import os
import socket
from collections.abc import Callable, Mapping
from concurrent.futures import Future

from safelaunch.locations import is_url

from .. import torch_adapter
from ..clock import Clock
from ..node.local_node import LocalNode
from ..node.processes import ProcessHost
from ..node.run_access import NodeRun
from ..node.setup import WorkerSetup
from ..protocol.health import Health
from ..topic import Topic
from . import space
from .command import CheckCommand
from .infiniband import InfinibandPorts
from .nvml import Gpus, has_one_each
from .symptoms import Probe, Symptom

PROBE_SECONDS = 10.0
_COMMAND = "--health-check"
HINT = " (--no-builtin-checks turns such checks off)"


def attach_checks(node: LocalNode, host: ProcessHost) -> None:
    options, access = host.setup.options, host.access

    def command() -> CheckCommand:
        return CheckCommand(str(options.health_check), options.health_timeout, host.environment())

    examiner = HealthExaminer(host.loop, _builtin_probes(host.setup, access), command if options.health_check else None)
    examiner.doubted.subscribe(lambda text: node.note("health_warning", f"warning: on {socket.gethostname()}, {text}"))
    host.loop.stop_requested.subscribe(examiner.stop)
    node.use_checks(examiner)


def _builtin_probes(setup: WorkerSetup, access: NodeRun) -> dict[str, Probe]:
    """By what they look at."""
    if not setup.options.builtin_checks:
        return {}
    in_bucket = is_url(setup.options.run_dir or "")

    def run_dir() -> str | None:
        return str(access.run.path) if access.opened and not in_bucket else None

    folders = ["/dev/shm", os.path.abspath(setup.environment.get("TMPDIR") or "/tmp")]
    folders += [str(access.run.local)] if in_bucket else []
    probes: dict[str, Probe] = {folder: functools.partial(space.look_at, folder, run_dir) for folder in folders}
    if torch_adapter.is_built_for("gpu"):
        workers, environment = setup.config.nproc_per_node, setup.environment
        uses_gpus = setup.options.torchrun.nproc_per_node in ("gpu", "auto") or has_one_each(workers, environment)
        probes["the GPUs"] = Gpus(workers, environment, uses_gpus)
        if not setup.alone:
            probes["InfiniBand"] = InfinibandPorts(environment, uses_gpus)
    return probes


class HealthExaminer:
    def __init__(self, clock: Clock, probes: Mapping[str, Probe], command: Callable[[], CheckCommand] | None) -> None:
        self.doubted: Topic[[str]] = Topic()  # with each warning, once
        self._clock, self._probes, self._make_command = clock, probes, command
        self._command: CheckCommand | None = None
        self._askers: list[Callable[[Health], None]] = []
        self._waiting: list[Callable[[Health], None]] = []
        self._round = 0
        self._awaited: set[str] = set()
        self._running: set[str] = set()  # also probes that an earlier round has given up
        self._found: dict[str, Health] = {}
        self._warned: set[str] = set()

    def examine(self, then: Callable[[Health], None]) -> None:
        """Whoever asks during a round gets the next one's result, since that round may have looked too early."""
        self._waiting.append(then)
        self._begin_round()

    def _begin_round(self) -> None:
        if self._askers or not self._waiting or self._clock.signals:
            return
        self._askers, self._waiting = self._waiting, []
        self._round += 1
        self._found, self._awaited = {}, self._probes.keys() - self._running
        for name in self._awaited:
            self._running.add(name)
            self._clock.then(functools.partial(self._probe, name), functools.partial(self._note_symptoms, name))
        self._clock.later(PROBE_SECONDS, functools.partial(self._give_up_probes, self._round))
        if self._make_command is not None:
            self._awaited.add(_COMMAND)
            self._command = self._make_command()
            self._clock.then(self._command.run, self._note_command)
        self._answer_if_done()

    def stop(self) -> None:
        if self._command is not None:
            self._command.stop()

    def _probe(self, name: str) -> list[Symptom]:
        try:
            return list(self._probes[name]())
        except Exception as error:  # whatever a driver or a file system does, a check must not end the job
            return [Symptom(f"{name} cannot be checked: {error}", is_sure=False)]

    def _note_symptoms(self, name: str, done: Future[list[Symptom]]) -> None:
        self._running.remove(name)
        if name in self._awaited:
            for symptom in done.result():
                if not symptom.is_sure:
                    self._warn(symptom.text)
            sure = [symptom for symptom in done.result() if symptom.is_sure]
            problem = "; ".join(symptom.text for symptom in sure) or None
            self._note(name, Health(problem, lacks_space=any(symptom.is_of_space for symptom in sure)))

    def _give_up_probes(self, number: int) -> None:
        for name in sorted(self._awaited - {_COMMAND}) if number == self._round else ():
            self._warn(f"{name} cannot be checked: no answer within {PROBE_SECONDS:g} s")
            self._note(name, Health())

    def _note_command(self, done: Future[Health]) -> None:
        self._command = None
        try:
            self._note(_COMMAND, done.result())
        except OSError as error:
            self._note(_COMMAND, Health(f"{_COMMAND} could not be started: {error.strerror or error}"))

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.doubted.emit(text)

    def _note(self, name: str, health: Health) -> None:
        self._awaited.discard(name)
        self._found[name] = health
        self._answer_if_done()

    def _answer_if_done(self) -> None:
        if self._awaited or self._clock.signals:  # a check that the signal has ended says nothing of the node
            return
        names = [name for name in (*self._probes, _COMMAND) if name in self._found and self._found[name].problem]
        problem = "; ".join(str(self._found[name].problem) for name in names) or None
        if problem is not None and _COMMAND not in names:
            problem += HINT
        lacks_space = bool(names) and all(self._found[name].lacks_space for name in names)
        health = Health(problem, names == [_COMMAND] and self._found[_COMMAND].lacks_command, lacks_space)
        askers, self._askers = self._askers, []
        for then in askers:
            then(health)
        self._begin_round()
