"""Takes the witness of each commit, and checks a resume against the witness of the commit that it began from."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from safelaunch import messages as m

from ..control.remarks import not_exact, remark
from ..state import generators
from ..state.devices import Devices
from .witness import SeenInputs, difference


class ResumeCheck:
    def __init__(self, send: Callable[[m.Message], None], rank: int, call: int, devices: Devices) -> None:
        self._send, self._rank, self._call, self._devices = send, rank, call, devices
        self._lock = threading.Lock()  # a census asks from another thread
        self._since = self._serial = self._step = self._broken_off = 0
        self._seen: SeenInputs | None = None
        self._wanted = self._sent = False
        self._expected: m.Sight | None = None
        self._checking = self._excused = False
        self._problem: str | None = None
        self._at_commit: generators.State = {}
        # Whether the script draws numbers as it sets up, and none between a commit and the next step's inputs.
        self.draws_only_at_first: bool | None = None

    @property
    def has_seen(self) -> bool:
        """Whether a step has begun since the last commit."""
        return self._seen is not None

    def begin(self, serial: int, step: int, state: generators.State, draws_only_at_first: bool | None) -> None:
        self._since, self._serial, self._step, self._at_commit = serial, serial, step, state
        self.draws_only_at_first = draws_only_at_first

    def resume(self, expected: m.Sight | None, resized: bool) -> None:
        self._expected = expected if expected is not None and expected.generators and not resized else None
        self._checking = not resized
        if self._expected is None:
            self._send(m.Checked("the world size changed" if resized else "no witness"))

    def note_skip(self, said: str = "") -> None:
        """The first step is to get other batches than it did, so its witness says nothing."""
        if self._rank == 0 or not said:
            self._send(m.Checked("batches were passed over", said))

    def note_new_settings(self, alter_run: bool, excuse_inputs: bool) -> None:
        """With `excuse_inputs` the user has asked for settings that may give the first step other inputs."""
        self._excused = excuse_inputs
        if alter_run:
            self._send(m.Checked("the settings changed"))

    def begin_again(self) -> None:
        """The resumed epoch's loop begins, and any call of the model before it was no step."""
        self._seen = self._problem = None

    def committed(self, serial: int, step: int, state: generators.State, is_copied: bool) -> None:
        """Begin the witness of a new commit. With `is_copied` a snapshot has it, and the agent wants the witness."""
        with self._lock:
            # A framework may commit again between two steps, and one witness serves for all those commits.
            if step != self._step or self._seen is not None:
                self._since, self._wanted, self._expected, self._checking = serial, False, None, False
            self._serial, self._step, self._at_commit, self._broken_off = serial, step, state, 0
            self._seen, self._sent, self._wanted = None, False, self._wanted or is_copied

    def note_break(self, broken_off: int) -> None:
        self._broken_off = broken_off

    def see(self, inputs: Any, may_be_set_up: Callable[[], bool]) -> bool:
        """A step has passed these to a protected module. True if its next call is of interest too.

        While `may_be_set_up()`, no backward pass has run yet, so an earlier call may only have tried the model out.
        """
        if self._seen is not None and not (self._problem and may_be_set_up()):
            return False
        first, self._seen = self._seen is None, SeenInputs.now(inputs, self._devices)
        if self._checking and self._expected is not None:
            self._devices.drain()
            self._problem = difference(self._expected, self._seen.digest(self._devices))
        elif first and self.draws_only_at_first is not False:
            self._note_draws(generators.moved(self._at_commit, self._seen.generators))
        if self._wanted:
            self._devices.drain()
            self.testify()
        return self._problem is not None

    def _note_draws(self, drew: bool) -> None:
        if self._checking:
            if drew and self.draws_only_at_first:
                self._problem = "random numbers that the script drew as it set up, as for a batch that it draws ahead"
        elif self._serial == 0:
            self.draws_only_at_first = None if drew else False
        else:
            self.draws_only_at_first = not drew

    def before_update(self) -> None:
        if self._checking and self._seen is not None:
            self._checking = False
            if self._problem is not None and self._excused:
                remark(f"step {self._step + 1} got other inputs or random numbers than before the settings changed")
                self._send(m.Checked("the settings changed"))
            elif self._problem is not None:
                not_exact(f"step {self._step + 1} on rank {self._rank} got {self._problem}", topic="witness")
            elif self._expected is not None:
                self._send(m.Checked("matched"))
            self._problem = None
        if self._wanted and not self._sent:  # the step has called no protected module, and a checkpoint waits
            self._sent = True
            self._send(m.Witnessed(self._call, self._since, self._serial, m.Sight(), self._broken_off))

    def testify(self) -> None:
        """The last commit may be saved. Send its witness, now or as soon as there is one."""
        with self._lock:
            self._wanted, seen = True, self._seen
            expected = None if self._excused else self._expected  # a later resume would not know the excuse
            if self._sent or (seen is None and expected is None):
                return
            self._sent = True
            sight = expected or (seen.digest(self._devices) if seen else m.Sight())
            self._send(m.Witnessed(self._call, self._since, self._serial, sight, self._broken_off))
