"""A worker's part in `safelaunch drill`: note the state after each step, plant the fault, and end the run."""

from __future__ import annotations

import ctypes
import os
import resource
import signal
import socket
import struct
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from safelaunch import drill

from .torch_adapter import on_optimizer_step

if TYPE_CHECKING:
    from .slots import Slot

# Optimizer steps with no commit, after which the script is taken to protect nothing.
_UNPROTECTED_STEPS = 1000


class Rehearsal:
    def __init__(self, orders: drill.Orders, rank: int, world_size: int, agent_pid: int) -> None:
        self._orders, self._rank, self._world_size, self._agent_pid = orders, rank, world_size, agent_pid
        self._first: int | None = None  # the step that the script began at, as from a checkpoint of its own
        self._uncommitted = 0
        self._strays: list[Any] | None = None
        on_optimizer_step(self._count_update)

    def _count_update(self) -> None:
        self._uncommitted += 1
        if self._uncommitted > _UNPROTECTED_STEPS:
            drill.append(self._orders.directory, drill.Entry("unprotected", time.monotonic(), self._rank))
            self._end(signal.SIGKILL)

    def protected(self, slots: Sequence[Slot], first: int, step: int) -> None:
        from . import fingerprints

        self._first, now = first, time.monotonic()
        entry = drill.Entry("protected", now, self._rank, step - first, fingerprints.take(slots))
        drill.append(self._orders.directory, entry)

    def committed(self, slots: Sequence[Slot], step: int, by_hand: bool) -> None:
        from . import fingerprints

        orders, now, self._uncommitted = self._orders, time.monotonic(), 0
        step -= self._first or 0
        unprotected: list[str] = []
        if by_hand and self._strays is None:
            self._strays = fingerprints.strays(slots)
            unprotected += [f"a {type(stray).__name__}" for stray in self._strays if stray.state_dict()]
            unprotected += ["a DataLoader, which needs a ResumableLoader"] * fingerprints.lacks_loader(slots)
        regroups = self._world_size > 2 and fingerprints.regroups_gradients(slots)
        parts = fingerprints.take(slots, self._strays or ())
        entry = drill.Entry("step", now, self._rank, step, parts, tuple(unprotected), regroups)
        drill.append(orders.directory, entry)
        if step >= orders.steps:
            self.finish()
        struck = Path(orders.directory, "struck")
        if orders.fault and step >= orders.fault_step and self._rank == self._world_size - 1 and not struck.exists():
            struck.touch()
            drill.append(orders.directory, drill.Entry("fault", time.monotonic(), self._rank, step))
            self._strike(orders.fault)

    def finish(self) -> NoReturn:
        """The last rank to get here ends the run."""
        Path(self._orders.directory, f"done-{self._rank}").touch()
        everyone = len(list(Path(self._orders.directory).glob("done-*"))) == self._world_size
        self._end(signal.SIGKILL if everyone else 0)

    def _strike(self, fault: str) -> NoReturn:
        if fault == "exception":
            raise DrillError("safelaunch drill planted this")
        if fault == "segfault":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        if fault == "sigkill":
            os.kill(os.getpid(), signal.SIGKILL)
        self._end(signal.SIGTERM if fault == "sigterm" else 0)

    def _end(self, number: int) -> NoReturn:
        """Send the agent this signal, if any, and wait to be killed."""
        os.kill(self._agent_pid, number)
        while True:
            threading.Event().wait()


class DrillError(RuntimeError):
    pass


current: Rehearsal | None = None


def begin(to_agent: socket.socket, rank: int, world_size: int) -> None:
    """Does nothing outside a drill."""
    global current
    if (orders := drill.Orders.given()) is not None:
        agent_pid = struct.unpack("3i", to_agent.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        current = Rehearsal(orders, rank, world_size, agent_pid)
