"""The gate, which keeps a rescue and an update of the large state apart."""

from __future__ import annotations

import math
import threading


class Gate:
    """The training thread enters for an update and leaves at the commit. The control thread closes and opens.

    On a device a commit returns before the update is done. The rank is then `settling`, until another thread leaves
    for it. Once the gate is closed and the rank is neither, the state stays that of commit `serial`.
    """

    def __init__(self) -> None:
        self.serial = 0
        self.updating = self.settling = False
        self._limit = math.inf
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)

    def enter(self) -> bool:
        """Wait until the next update may begin. False if it had begun already.

        The wait has the agent's deadline: it opens the gate or ends this process, and so does its death.
        """
        if self.updating:
            return False
        with self._lock:
            while self.serial >= self._limit:
                self._changed.wait()
            self.updating = True
        return True

    def hand_over(self) -> None:
        """The training thread has committed, and goes on. It must not enter again before the commit is settled."""
        with self._lock:
            self.updating, self.settling = False, True

    def leave(self, serial: int) -> None:
        with self._lock:
            self.serial, self.updating, self.settling = serial, False, False

    def close(self) -> None:
        self.allow(-1)

    def open(self) -> None:
        self.allow(math.inf)

    def allow(self, serial: float) -> None:
        with self._lock:
            self._limit = serial
            self._changed.notify_all()

    def position(self) -> tuple[int, bool]:
        with self._lock:
            return self.serial, self.updating or self.settling
