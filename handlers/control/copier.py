"""Copies this rank's share of the large state into the agent's memory, at the steps that the agent names."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future

from safelaunch import messages as m
from safelaunch.tensorfile import aligned

from .snapshot_memory import CommonMemory, Flight, Mapped, Placed, Source

# The agent answers as soon as every rank has finished the snapshot before. Past this, training matters more.
ANSWER_SECONDS = 10.0
LANDING_SECONDS = 2.0  # that a census gives a copy in flight. The agent waits 5 s for its answer
_FLIGHT_SHARE = 0.1  # of a copy's time counts as lost to training, with which it shares the bus, a core and the GIL

_Memories = Future[tuple[Mapped, CommonMemory]]


class Copier:
    def __init__(
        self, send: Callable[[m.Message], None], every: Sequence[int], complete: Callable[[bytes], bytes] = bytes
    ) -> None:
        """`complete` adds the appendix to the record of a commit that is copied."""
        self._send, self._every, self._complete = send, every, complete
        self._changed = threading.Condition()
        self._order: tuple[m.Assign, _Memories] | None = None
        self._skip: tuple[int, int] | None = None
        self._interrupted = False
        self._copying = threading.Lock()  # a later order may come while a copy is being made
        self._source: Source | None = None
        self._maps: dict[int, tuple[int, Mapped]] = {}  # by side, with the buffer's inode
        self._common: tuple[int, CommonMemory] | None = None
        self._mapping: _Memories | None = None  # for the last order
        self._flight: Flight | None = None  # until its `Copied` has been sent
        self._land_by: float | None = None
        self._waits = False  # since a tensor has changed in flight
        self._unpinnable: str | None = None  # why copies from a device no longer go straight into the buffers
        self._pinned: dict[int, Mapped] = {}  # by side

    def follow(self, source: Source | None) -> None:
        """Take snapshots of this state from now on."""
        self._has_landed(ANSWER_SECONDS)
        self._source = source

    def fence(self) -> None:
        """Before large state is written to: the device is to finish a copy in flight first."""
        if (flight := self._flight) is not None:
            flight.fence()

    def await_landing(self) -> None:
        """Before a census is answered, since the snapshot in flight may be the last that the attempt gets."""
        if self._flight is not None:
            land_by = self._land_by = self._land_by or time.monotonic() + LANDING_SECONDS
            self._has_landed(land_by - time.monotonic())

    def _has_landed(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._flight is None, seconds)

    def assign(self, order: m.Assign, own: int, common: int) -> None:
        """Accept an order for a snapshot, with the descriptors of its buffers."""
        before, self._mapping = self._mapping, Future()
        arguments = order, own, common, before, self._mapping
        threading.Thread(target=self._map, args=arguments, name="safelaunch-map", daemon=True).start()
        with self._changed:
            self._order = order, self._mapping
            self._changed.notify_all()

    def _map(self, order: m.Assign, own: int, common: int, before: _Memories | None, result: _Memories) -> None:
        """A new buffer's pages are made now, so that the step does not wait."""
        try:
            if before is not None:
                before.exception()
            if self._common is None or self._common[0] != os.fstat(common).st_ino:
                self._common = os.fstat(common).st_ino, CommonMemory(common)
            if self._maps.get(order.buffer, (None,))[0] != os.fstat(own).st_ino:
                self._maps[order.buffer] = _, mapped = os.fstat(own).st_ino, Mapped(own)
                if (source := self._source) is not None and (sizes := _fitting(source, order)) is not None:
                    with self._copying:
                        self._common[1].prepare(mapped, sizes, source.guess_still())
            result.set_result((self._maps[order.buffer][1], self._common[1]))
        except Exception as error:  # a commit waits for the result, and takes this for a missed snapshot
            result.set_exception(error)
        finally:
            os.close(own)
            os.close(common)

    def skip(self, order: m.Skip) -> None:
        with self._changed:
            self._skip = order.call, order.step
            self._changed.notify_all()

    def interrupt(self, interrupted: bool) -> None:
        """While interrupted, a commit does not wait for the agent's answer, since a census waits for the commit."""
        with self._changed:
            self._interrupted = interrupted
            self._changed.notify_all()

    def wanted(self, before: int, step: int) -> bool:
        return self._order is not None or (bool(self._every) and self._due(before, step) is not None)

    def is_due(self, call: int, before: int, step: int) -> bool:
        """Whether `at_commit` has work to do. An order may come many steps ahead."""
        order = self._order
        is_reached = order is not None and (order[0].call, order[0].step) <= (call, step)
        return is_reached or self._due(before, step) is not None

    def _due(self, before: int, step: int) -> int | None:
        return max((due for every in self._every if (due := step // every * every) > before), default=None)

    def at_commit(self, call: int, before: int, step: int, record: bytes) -> bool:
        """True if it copies `step`, which follows `before`."""
        began = time.monotonic()
        with self._changed:
            if (due := self._due(before, step)) is not None and not self._answered(call, due):
                self._send(m.Due(call, due))
                self._changed.wait_for(lambda: self._interrupted or self._answered(call, due), ANSWER_SECONDS)
            if self._order is None or (self._order[0].call, self._order[0].step) > (call, step):
                return False
            (order, mapping), self._order = self._order, None
        placed, copying, record, source = None, began, self._complete(record), self._source
        if order.call == call and order.step > before and source is not None and mapping.exception() is None:
            copying = time.monotonic()
            if self._has_landed(ANSWER_SECONDS):
                own = mapping.result()[0]
                self._unpin(order.buffer, own)
                placed = self._copy(order, mapping, source, record, () if self._unpinnable else source.on_device())
                if placed is not None and placed.left and self._fly(order, own, source, placed, len(record), copying):
                    return True
        self._send(m.Copied(order.number, placed.stored() if placed else None, len(record), time.monotonic() - copying))
        return placed is not None

    def _unpin(self, side: int, own: Mapped) -> None:
        """Unpin the buffer that `own` replaces on this side, or all if they are of no more use."""
        for old in [n for n, mapped in self._pinned.items() if self._unpinnable or (n == side and mapped is not own)]:
            with contextlib.suppress(OSError):
                self._pinned.pop(old).unpin()
        if self._unpinnable:
            self._send(m.Remark(f"snapshots are synchronous and not pinned, which is slower: {self._unpinnable}"))

    def _fly(self, order: m.Assign, own: Mapped, source: Source, placed: Placed, record: int, began: float) -> bool:
        """Have the device copy the pieces that are left. False if that fails, and they are copied the plain way."""
        self._pinned[order.buffer] = own
        try:
            flight = source.begin_copy(order.buffer, own, placed.left)
        except (OSError, RuntimeError) as error:
            self._unpinnable = _first_line(error)
        else:
            if not (order.wait or self._waits or self._interrupted):
                self._flight, self._land_by = flight, None
                arguments = flight, order, placed, record, began
                threading.Thread(target=self._land, args=arguments, name="safelaunch-snapshot", daemon=True).start()
                return True
            if not (changed := self._try_landing(flight)):
                return False
            self._unpinnable = changed
        self._unpin(order.buffer, own)
        memory, sizes = memoryview(own.memory), source.sizes(order.keys) or {}
        for key, start in placed.left.items():
            source.copy(key, memory[start : start + sizes[key]])
        return False

    @staticmethod
    def _try_landing(flight: Flight) -> str:
        """On the training thread, so no tensor changes meanwhile. Returns what went wrong."""
        try:
            return "a copy did not arrive as it was sent" if flight.land(waited_for=True).changed else ""
        except RuntimeError as error:
            return _first_line(error)

    def _land(self, flight: Flight, order: m.Assign, placed: Placed, record: int, began: float) -> None:
        stored, changed, seconds = None, "", 0.0
        try:
            changed, ready_at, held_up = flight.land(waited_for=False)
            stored, self._waits = None if changed else placed.stored(), bool(changed)
            seconds = ready_at - began + held_up + _FLIGHT_SHARE * (time.monotonic() - ready_at)
        except (
            Exception
        ) as error:  # said at the next snapshot: if the device has failed, the script's error comes first
            self._unpinnable = _first_line(error)
        finally:
            self._send(m.Copied(order.number, stored, record, seconds, changed))
            with self._changed:
                self._flight = None
                self._changed.notify_all()

    def at_rest(self, record: bytes, is_clean: Callable[[], bool]) -> None:
        """Carry out the last order on the control thread, while the gate is closed and the training thread runs on."""
        with self._changed:
            if self._order is None:
                return
            (order, mapping), self._order = self._order, None
        stored, copying = None, time.monotonic()
        try:
            if (
                self._source is not None
                and mapping.exception() is None
                and self._has_landed(ANSWER_SECONDS)
                and is_clean()
            ):
                copying = time.monotonic()
                placed = self._copy(order, mapping, self._source.aside(is_clean), record, later=())
                stored = placed.stored() if placed is not None and is_clean() else None
        except Exception:  # a tensor has changed, or a device has failed. The rescue that follows will say which
            pass
        finally:
            self._send(m.Copied(order.number, stored, len(record), time.monotonic() - copying))

    def _copy(
        self, order: m.Assign, mapping: _Memories, source: Source, record: bytes, later: Collection[str]
    ) -> Placed | None:
        own, common = mapping.result()
        if len(record) > order.nbytes - order.record_at or (sizes := _fitting(source, order)) is None:
            return None
        if order.digest:  # first, so that the copy can use them
            source.announce(order.digest)
        with self._copying:
            placed = common.copy(order.buffer, own, sizes, source, later)
        own.memory[order.record_at : order.record_at + len(record)] = record
        return placed

    def _answered(self, call: int, step: int) -> bool:
        """Whether the agent has decided on this step. A later `Skip` will do: ranks can be an interval apart."""
        assigned = self._order is not None and (self._order[0].call, self._order[0].step) == (call, step)
        return assigned or (self._skip is not None and self._skip >= (call, step))


def _first_line(error: Exception) -> str:
    return (str(error) or type(error).__name__).splitlines()[0]


def _fitting(source: Source, order: m.Assign) -> dict[str, int] | None:
    """The sizes of the order's pieces. None if they are gone, or do not fit."""
    sizes = source.sizes(order.keys)
    return sizes if sizes is not None and sum(map(aligned, sizes.values())) <= order.record_at else None
