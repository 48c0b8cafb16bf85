"""What the leader knows of one rank. Only `RankState` writes it, and every time is on the leader's clock."""

from __future__ import annotations

from dataclasses import dataclass

from safelaunch import messages as m
from safelaunch.journal import Progress

from ..cluster.peers import Peer
from ..protocol import orders


@dataclass(slots=True)
class Heartbeat:
    """The rank's signs of life."""

    heard_at: float
    progress_at: float
    pulse: m.Pulse | None = None
    stopped: bool = False  # by SIGSTOP or a terminal
    waited: m.Pulse | None = None  # the last pulse in which it waited


@dataclass(slots=True)
class ProcessState:
    connected: bool = False
    started: bool = False  # it has connected once
    ended: bool = False  # its script has returned
    idle: bool = False  # it has answered `Release`
    left_at: float | None = None  # when its socket closed, which comes before its exit is known
    exit_code: int | None = None
    crash_stack: str = ""
    out_of_memory: bool = False


@dataclass(slots=True)
class TrainingState:
    """How far the rank has come in its protected loop."""

    progress: Progress | None = None  # as of its last message, or the last reading of its journal
    seconds: tuple[float, ...] = ()  # that its last steps took
    protected: m.Protected | None = None
    active: bool = False  # from a call of `protect` until that call is over
    finished: m.Finished | None = None  # until it is told to proceed
    status: m.Status | None = None


@dataclass(slots=True)
class FailureState:
    failed_at: float | None = None
    fault: m.Fault | None = None  # what it reported
    interrupted: bool = False  # its fault ended a framework's loop, and has not left the script yet
    awaits_answer: bool = False  # after `Interrupted`
    unwound: bool = False  # the framework's exception hooks have returned
    handling: m.Fault | None = None  # the exception that it was handling when it last entered a collective


class RankState:
    def __init__(self, rank: int, peer: Peer, now: float) -> None:
        self.rank, self.peer = rank, peer
        self.heartbeat = Heartbeat(now, now)
        self.process = ProcessState()
        self.training = TrainingState()
        self.failure = FailureState()

    @property
    def lost(self) -> bool:
        """With its node."""
        return self.peer.lost is not None

    @property
    def running(self) -> bool:
        return self.process.exit_code is None and not self.lost

    @property
    def connected(self) -> bool:
        return self.process.connected

    @property
    def is_exiting(self) -> bool:
        """Whether the rank's socket has closed, and its exit status has yet to come."""
        return self.running and self.process.left_at is not None

    @property
    def failed(self) -> bool:
        return self.failure.failed_at is not None

    @property
    def can_write_files(self) -> bool:
        """Whether the rank would write the script's own files on its release. One that has parked would not."""
        return self.connected and (self.failure.fault is None or self.failure.fault.aside)

    def hear_pulse(self, pulse: m.Pulse, progress: Progress | None, now: float) -> None:
        beat, self.training.progress = self.heartbeat, progress
        before, beat.pulse, beat.heard_at, beat.stopped = beat.pulse, pulse, now, False
        if pulse.waiting_in is not None:
            beat.waited = pulse
        counts = (before.moves, before.collectives) if before is not None else (0, 0)
        if counts != (pulse.moves, pulse.collectives):
            beat.progress_at = now

    def hear(self, message: m.Message, progress: Progress | None, now: float) -> None:
        self.training.progress = progress
        self._note_process(message, now)
        self._note_failure(message, now)
        self._note_training(message)

    def _note_process(self, message: m.Message, now: float) -> None:
        process, beat = self.process, self.heartbeat
        match message:
            case orders.Connected():
                process.connected = process.started = True
                process.left_at, process.ended, beat.heard_at = None, False, now
            case orders.Disconnected():
                process.connected = False
                if message.left:
                    process.left_at, beat.pulse = now, None
            case orders.Stopped():
                beat.stopped = True
            case m.Ended():
                # It is progress too: the last collective of a rank that ends may never show in a pulse.
                process.ended, beat.progress_at = True, now
            case m.Idle():
                process.idle = True
            case orders.Gone():
                process.connected, process.exit_code = False, message.code
                process.crash_stack, process.out_of_memory = message.crash_stack, message.out_of_memory
                if not process.ended:
                    beat.progress_at = now

    def _note_failure(self, message: m.Message, now: float) -> None:
        failure = self.failure
        match message:
            case m.Failed():
                if not failure.interrupted:
                    failure.fault, failure.failed_at = message.fault, now
                failure.interrupted = False
            case m.Interrupted():
                failure.fault, failure.failed_at = message.fault, now
                failure.interrupted, failure.awaits_answer, failure.unwound = True, True, False
            case m.Unwound():
                failure.unwound = True
            case m.Handling():
                failure.handling = message.fault
            case orders.Gone():
                failure.interrupted = False
                if message.code and failure.failed_at is None:
                    failure.failed_at = self.process.left_at or now

    def _note_training(self, message: m.Message) -> None:
        training = self.training
        match message:
            case m.Protected():
                training.protected, training.active = message, True
            case m.Finished():
                training.finished, training.active = message, False
            case m.Status():
                training.status = message
            case orders.Gone():
                training.finished = None

    def read(self, page: orders.Page) -> None:
        self.training.progress, self.training.seconds = page.progress, page.seconds

    def lose(self, now: float) -> None:
        """Note that the rank's node is lost."""
        failure = self.failure
        self.process.connected = failure.interrupted = failure.awaits_answer = False
        self.heartbeat.pulse = self.training.finished = None
        if self.process.exit_code is None and failure.failed_at is None:
            failure.fault, failure.failed_at = m.Fault("node_lost", f"its node is lost: {self.peer.lost}", ""), now

    def wake(self, now: float) -> None:
        """Note that the rank has had SIGCONT, so that it can answer a census."""
        self.heartbeat.heard_at = now

    def excuse(self, now: float, seconds: float) -> None:
        """Do not count the rank's silence in the last `seconds`."""
        beat = self.heartbeat
        beat.heard_at, beat.progress_at = now, min(now, beat.progress_at + seconds)

    def leave_loop(self) -> None:
        """Note that the rank's `Finished` has been answered."""
        self.training.finished = None

    def unwind(self) -> None:
        """Note that the rank's `Interrupted` has been answered."""
        self.failure.awaits_answer = False

    def recover(self) -> None:
        """Forget the rank's failure, since its script has caught the exception."""
        self.failure.fault, self.failure.failed_at, self.failure.interrupted = None, None, False
