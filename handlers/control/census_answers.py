"""Answers the agent's census, and answers again whenever this rank's position changes while the census is open."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable

from safelaunch import messages as m

from ..failure import faults
from .gate import Gate
from .holder import Holder
from .pulse import look_at

# The control thread and the writers take the GIL thousands of times, and a busy main thread keeps it this long.
_RESCUE_SWITCH_SECONDS = 1e-4


class CensusAnswers:
    def __init__(self, send: Callable[[m.Message], None], gate: Gate) -> None:
        self._send, self._gate = send, gate
        self._number: int | None = None
        self._switch_interval = sys.getswitchinterval()

    @property
    def is_open(self) -> bool:
        return self._number is not None

    def open(self, number: int) -> None:
        if self._number is None:
            self._switch_interval = sys.getswitchinterval()
            sys.setswitchinterval(_RESCUE_SWITCH_SECONDS)
        self._number = number

    def close(self) -> None:
        self._number = None
        sys.setswitchinterval(self._switch_interval)

    def answer(self, holder: Holder | None, device_error: str | None) -> None:
        if (number := self._number) is None:
            return
        serial, updating = self._gate.position()
        if holder is None:
            dirty: str | None = "had protected nothing yet"
        elif device_error is not None:
            dirty = f"had a device error ({device_error})"
        else:
            dirty = "was between the start of an update and commit()" if updating else holder.why_dirty()
            holder.testify()
        main = threading.main_thread().ident or 0
        waiting_in = look_at(main).waiting_in
        call, since = (holder.call, holder.since) if holder else (-1, 0)
        self._send(m.Status(number, call, serial, since, dirty, updating, waiting_in, faults.handled_in(main)))
