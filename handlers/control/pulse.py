"""Tells the agent twice a second how far this rank has come and, if it has come no further, where it is."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from safelaunch import messages as m

from .. import torch_adapter
from ..failure import faults
from ..failure.error_watch import ErrorWatch, MainThread
from ..failure.recorder_adapter import Recorders
from ..gc_pause import without_gc
from ..learning import diary
from ..state import graphs
from . import groups_adapter

_IDLE_SECONDS = 0.002  # of processor time between two pulses, which a blocked thread stays below
_REREAD_PULSES = 4

_restores: list[Callable[[], int]] = []
_other_moves = 0


def note_move() -> None:
    """Count as progress what no step or collective shows, such as a batch that is passed over."""
    global _other_moves
    _other_moves += 1


@contextmanager
def restoring(bytes_read: Callable[[], int]) -> Iterator[None]:
    _restores.append(bytes_read)
    try:
        yield
    finally:
        _restores.remove(bytes_read)


@dataclass(frozen=True)
class Look:
    """What a thread's stack showed."""

    position: tuple[int, int]  # of the innermost frame
    waiting_in: str | None
    batch: tuple[int, int] | None
    may_block_on_peers: bool
    stack: str
    leaving_group: bool


def look_at(thread: int) -> Look:
    """Read another thread's stack without letting go of the GIL, which a garbage collection could do.

    If the thread ran on, its frames would keep their variables until we drop them. torch keeps guards of thread-local
    state in such variables, and their end on our thread would corrupt that state.
    """
    return without_gc(lambda: _look_at(thread))


def _look_at(thread: int) -> Look:
    frames = [frame for frame, _ in traceback.walk_stack(top)] if (top := sys._current_frames().get(thread)) else []
    may_block = bool(frames) and groups_adapter.may_block_on_peers(frames[0])
    position = (id(frames[0]), frames[0].f_lasti) if frames else (0, 0)
    return Look(
        position,
        groups_adapter.waiting_in(frames),
        torch_adapter.awaited_batch(frames),
        may_block,
        faults.stack_text(frames),
        groups_adapter.is_leaving_group(frames),
    )


class PulseSender:
    def __init__(
        self,
        send: Callable[[m.Message], None],
        commits: Callable[[], int],
        restored: Callable[[], int],
        errors: ErrorWatch | None = None,
    ) -> None:
        self._send, self._commits, self._restored, self._errors = send, commits, restored, errors
        self._recorders = Recorders()
        self._steps = 0
        self._sections = self._moves = 0
        self._batch: tuple[int, int] | None = None
        self._last: tuple[int, int] | None = None
        self._collective: m.Collective | None = None
        self._pulses_since_read: int | None = None  # of the full record, in this standstill
        self._position, self._used = (0, 0), 0.0
        self._taking = threading.Lock()
        self._stopped = threading.Event()
        torch_adapter.on_optimizer_step(self._count_step)
        threading.Thread(target=self._beat, name="safelaunch-pulse", daemon=True).start()

    @property
    def steps(self) -> int:
        return self._steps

    def _count_step(self) -> None:
        self._steps += 1

    def stop(self) -> None:
        """Before the interpreter shuts down: torch must not be called while it is being unloaded."""
        with self._taking:
            self._stopped.set()
            if self._errors is not None:
                self._errors.stop()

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
            if self._has_trained() and (imported := diary.news()) is not None:
                self._send(imported)

    def _has_trained(self) -> bool:
        return self._steps > 0 or self._commits() > self._restored()

    def _is_blocked(self, main: int, look: Look) -> bool:
        """Whether the main thread has stood still since the last pulse, in a call that a collective can hold up.

        A collective in flight does not show that: it may be asynchronous, or another thread's.
        """
        used = time.clock_gettime(time.pthread_getcpuclockid(main))
        still, idle = look.position == self._position, used - self._used < _IDLE_SECONDS
        self._position, self._used = look.position, used
        if not still:
            return False
        in_torch = look.may_block_on_peers
        if self._collective is not None and groups_adapter.uses_gpu():
            # Any call may spin until the stream moves, once the stream has been made to wait for the collective.
            return in_torch or not groups_adapter.has_unawaited_collective()
        return in_torch and idle

    def _read_record(self, doubtful: bool) -> None:
        """Once for each standstill. Where the counts may not show that a collective has ended, again now and then."""
        if graphs.is_capturing():  # a read queries the entries' events, which can invalidate the capture
            return
        since = self._pulses_since_read
        if since is None or (doubtful and self._collective is not None and since >= _REREAD_PULSES):
            is_timed = self._errors is None or not self._errors.ignores_timeouts()
            self._collective, since = self._recorders.oldest_pending(is_timed), 0
        self._pulses_since_read = since + 1

    def _watch_errors(self, main: int, look: Look, moves: int) -> bool:
        """Returns whether the rank has an NCCL group."""
        if self._errors is None:
            return False
        excused = look.leaving_group or self._sections > 0
        progress = moves + groups_adapter.calls_entered()  # not the recorder's: it counts a failed collective as ended
        thread = MainThread(look.position, progress, look.stack, lambda: excused or faults.is_handling(main))
        return self._errors.look(thread, time.monotonic())

    def _take(self) -> None:
        with self._taking:
            if self._stopped.is_set():
                return
            main = threading.main_thread().ident or 0
            look = look_at(main)
            counts = self._recorders.counts()
            collectives, pending = counts.total + groups_adapter.calls_entered(), counts.pending
            steps, place = max(self._steps, self._commits()), look.waiting_in
            if (batch := look.batch) not in (None, self._batch):
                self._batch, self._moves = batch, self._moves + 1
            moves = self._steps + self._commits() + self._moves + _other_moves
            stalled, self._last = self._last == (moves, collectives), (moves, collectives)
            on_nccl = self._watch_errors(main, look, moves)
            pending = pending or (counts.doubtful and stalled and look.position == self._position)
            if not stalled or not (pending or counts.doubtful):
                self._collective, self._pulses_since_read = None, None
            elif pending or self._collective is not None:
                self._read_record(counts.doubtful)
            blocked = self._is_blocked(main, look)
            if pending:
                # gloo's counts alone mislead, since its threads finish out of order. The full record is dear, so it
                # is read once for each standstill. Until then the stack decides, unless the host runs ahead of a GPU.
                in_flight = self._collective is not None
                pending = in_flight and blocked if stalled else bool(place) or groups_adapter.uses_gpu()
            # A backward pass, or the pickling in a collective of objects, may only be slow.
            may_work = place in (None, "backward", "DistributedDataParallel", "Future.wait") or "object" in (
                place or ""
            )
            waits = pending or not may_work
            self._send(
                m.Pulse(
                    beat=round(time.monotonic() / m.PULSE_SECONDS),
                    steps=steps,
                    collectives=collectives,
                    waiting_in=(place or "a collective") if waits else None,
                    collective=self._collective,
                    stack=look.stack if stalled else "",
                    loading=batch is not None,
                    moves=moves,
                    trained=self._has_trained(),
                    handling=faults.handled_in(main) if waits and stalled else None,
                    in_long_section=self._sections > 0,
                    on_nccl=on_nccl,
                    restored=next((bytes_read() for bytes_read in _restores[:]), None),
                )
            )
