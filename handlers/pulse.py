"""Tells the agent twice a second how far this rank has come and, if it has come no further, where it is."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from safelaunch import messages as m

from . import faults, torch_adapter

_restores: list[Callable[[], int]] = []


@contextmanager
def restoring(bytes_read: Callable[[], int]) -> Iterator[None]:
    _restores.append(bytes_read)
    try:
        yield
    finally:
        _restores.remove(bytes_read)


class Pulse:
    def __init__(
        self, send: Callable[[m.Message], None], commits: Callable[[], int], restored: Callable[[], int]
    ) -> None:
        self._send, self._commits, self._restored = send, commits, restored
        self._steps = 0
        self._sections = self._moves = 0
        self._batch: tuple[int, int] | None = None
        self._last: tuple[int, int] | None = None
        self._collective: m.Collective | None = None
        self._looked = False
        self._taking = threading.Lock()
        self._stopped = threading.Event()
        torch_adapter.on_optimizer_step(self._count_step)
        threading.Thread(target=self._beat, name="safelaunch-pulse", daemon=True).start()

    def _count_step(self) -> None:
        self._steps += 1

    def stop(self) -> None:
        """Before the interpreter shuts down: torch must not be called while it is being unloaded."""
        with self._taking:
            self._stopped.set()

    @contextmanager
    def long_section(self) -> Iterator[None]:
        self._sections += 1
        self._take()  # the section may hold the GIL, and then no later pulse could tell of it
        try:
            yield
        finally:
            self._sections -= 1
            self._moves += 1
            self._take()

    def _beat(self) -> None:
        # All ranks of a node look at the same instants, which is what shows who waits for whom.
        while not self._stopped.wait(m.PULSE_SECONDS - time.monotonic() % m.PULSE_SECONDS):
            self._take()

    def _take(self) -> None:
        with self._taking:
            if self._stopped.is_set():
                return
            main = threading.main_thread().ident or 0
            frames = (
                [frame for frame, _ in traceback.walk_stack(top)] if (top := sys._current_frames().get(main)) else []
            )
            collectives, pending = torch_adapter.collective_counts()
            steps, place = max(self._steps, self._commits()), torch_adapter.waiting_in(frames)
            if (batch := torch_adapter.awaited_batch(frames)) not in (None, self._batch):
                self._batch, self._moves = batch, self._moves + 1
            moves = self._steps + self._commits() + self._moves
            stalled, self._last = self._last == (moves, collectives), (moves, collectives)
            if not stalled or not pending:
                self._collective, self._looked = None, False
            elif not self._looked:
                self._collective, self._looked = torch_adapter.oldest_pending_collective(), True
            if pending:
                # gloo's counts alone mislead, since its threads finish out of order. The full record is dear, so it
                # is read once for each standstill. Until then the stack decides, unless the host runs ahead of a GPU.
                pending = self._collective is not None if stalled else bool(place) or torch_adapter.uses_gpu()
            # A backward pass, or the pickling in a collective of objects, may only be slow.
            may_work = place in (None, "backward", "DistributedDataParallel") or "object" in (place or "")
            waits = pending or not may_work
            self._send(
                m.Pulse(
                    beat=round(time.monotonic() / m.PULSE_SECONDS),
                    steps=steps,
                    collectives=collectives,
                    waiting_in=(place or "a collective") if waits else None,
                    collective=self._collective,
                    stack=faults.stack_text(frames) if stalled else "",
                    loading=batch is not None,
                    moves=moves,
                    trained=self._steps > 0 or self._commits() > self._restored(),
                    handling=faults.handled_in(main) if waits and stalled else None,
                    in_long_section=self._sections > 0,
                    restored=next((bytes_read() for bytes_read in _restores[:]), None),
                )
            )
