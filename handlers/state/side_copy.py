"""Copies a rank's share of a snapshot on a stream of its own, behind the next forward and backward passes.

No hook sees every write to a tensor, so nothing is assumed. The commit has the device sum each piece, and the copy
counts only if the bytes that arrived give the same sums.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from safelaunch.tensors import byte_view, host_memory

from ..control.snapshot_memory import Landing, Mapped
from ..torch_adapter import version_of
from .devices import Devices
from .large import SMALL_BYTES, LargeState
from .pinning import CudaPinner

# The device may do copies to the host one after another. The script's own, as for `.item()`, get in between batches.
BATCH_BYTES = 1 << 25
_BUNDLE_BYTES = 1 << 23  # of small pieces, which one kernel gathers: a copy of each would take the host longer
_COLUMNS = 127  # a prime, so that rows which change places change the sums


def _grid(view: torch.Tensor) -> torch.Tensor:
    """All the 64-bit words in rows, which overlap by as much as it takes to end with the last."""
    words = view.view(torch.int64)
    rows = words.numel() // _COLUMNS
    return words.as_strided((rows, words.numel() - (rows - 1) * _COLUMNS), (_COLUMNS, 1))


class _Stretch(NamedTuple):
    key: str
    host: torch.Tensor
    source: torch.Tensor
    address: int  # of the source


class _Summed(NamedTuple):
    key: str
    host: torch.Tensor
    source: torch.Tensor
    place: slice  # among all the sums


class Route:
    """How some pieces get into one buffer. It serves every snapshot for as long as neither moves."""

    def __init__(
        self, large: LargeState, devices: Devices, own: Mapped, starts: Mapping[str, int], first: frozenset[str]
    ) -> None:
        """The pieces in `first` may be written to by a forward pass, so they are copied before it."""
        self.own, self.starts, self.memory = own, starts, memoryview(own.memory)
        self.device = large.source(next(iter(starts))).device
        self.ahead: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.batches: list[list[_Stretch]] = []
        self.summed: list[_Summed] = []
        self.bundled: list[tuple[slice, torch.Tensor]] = []
        self.direct: list[tuple[int, int]] = []  # the start and the end of what the device writes to
        self.samples = [(key, start, *large.sample_place(key)) for key, start in starts.items()]
        self.proven_for: object = None  # the pins through which a copy has passed its check
        whole, bundled, self._room = torch.frombuffer(own.memory, dtype=torch.uint8), 0, 0
        for key, start in starts.items():
            view = byte_view(large.source(key))
            end = start + view.numel()
            if view.numel() <= SMALL_BYTES and bundled < _BUNDLE_BYTES:
                self.bundled.append((slice(start, end), view))
                bundled += view.numel()
                continue
            self.direct.append((start, end))
            if key in first or view.storage_offset() % 8 or view.numel() < 8 * _COLUMNS:
                self.ahead.append((whole[start:end], view))
                continue
            if odd := view.numel() % 8:
                self.bundled.append((slice(end - odd, end), view[-odd:]))
            self._add_behind(key, whole[start : end - odd], view[: view.numel() - odd])
        self.counted = large.counted([found.key for found in self.summed])
        sums = torch.empty(self.summed[-1].place.stop if self.summed else 1, dtype=torch.int64, device=self.device)
        self.sums = [(found.source, sums[found.place]) for found in self.summed]
        self.gathered = [sums.view(torch.uint8), *(view for _, view in self.bundled)]
        self.bundle = devices.allocate_pinned(sum(view.numel() for view in self.gathered))

    def _add_behind(self, key: str, host: torch.Tensor, view: torch.Tensor) -> None:
        grid, start = _grid(view), self.summed[-1].place.stop if self.summed else 0
        self.summed.append(_Summed(key, _grid(host), grid, slice(start, start + grid.shape[1])))
        for target, source in zip(host.split(BATCH_BYTES), view.split(BATCH_BYTES), strict=True):
            if source.numel() > self._room:
                self.batches.append([])
                self._room = BATCH_BYTES
            self.batches[-1].append(_Stretch(key, target, source, source.data_ptr()))
            self._room -= source.numel()


class SideCopy:
    """One snapshot's copy. The training thread begins it, in the commit, and any thread may `land` it."""

    def __init__(self, route: Route, devices: Devices, stream: Any, samples: bytes) -> None:
        self._route, self._devices, self._stream, self._samples = route, devices, stream, samples
        self._runtime = devices.runtime(route.device)
        self._lock = threading.Lock()
        self._batches = deque(route.batches)
        self._versions: list[int] | None = list(map(version_of, route.counted.values()))  # None once compared
        self._changed = ""
        self._fenced_at: float | None = None
        self._error: RuntimeError | None = None
        for host, view in route.ahead:
            devices.copy_to_host(host, view)
        for grid, sums in route.sums:
            torch.sum(grid, 0, out=sums)
        devices.copy_to_host(route.bundle, torch.cat(route.gathered))
        self._ready = self._last = self._record(self._runtime.current_stream(route.device))
        stream.wait_event(self._ready)

    def _record(self, stream: Any) -> Any:
        return stream.record_event(self._runtime.Event(blocking=True))  # a wait for it leaves the core to others

    def fence(self) -> None:
        """Make this thread's stream wait for the copy. The host does not wait."""
        with self._lock:
            if self._versions is not None:
                self._fenced_at = time.monotonic()
                self._compare_versions()
                while self._batches:
                    self._queue_batch()
                self._runtime.current_stream(self._route.device).wait_event(self._last)

    def _compare_versions(self) -> None:
        if self._versions is not None:
            pairs = zip(self._route.counted.items(), self._versions, strict=True)
            self._changed = self._changed or next((key for (key, t), then in pairs if version_of(t) != then), "")
            self._versions = None

    def _queue_batch(self) -> None:
        with self._runtime.device(self._route.device), self._runtime.stream(self._stream):
            for key, host, source, address in self._batches.popleft():
                # Our view keeps the memory, unless its storage is resized, as by a framework that offloads.
                if source.data_ptr() != address:
                    self._changed = key
                    continue
                try:
                    if not source.is_cpu:
                        source.record_stream(self._stream)  # and from here on the allocator waits for the copy
                    self._devices.copy_to_host(host, source)
                except RuntimeError as error:  # not for the script, and not before what is queued has arrived
                    self._error = error
                    self._batches.clear()
                    break
        self._last = self._record(self._stream)

    def land(self, waited_for: bool) -> Landing:
        """Carry the copy to its end and check it. `waited_for` says that this is the training thread."""
        route = self._route
        with self._devices.beside_capture(), self._runtime.device(route.device):
            self._ready.synchronize()
            ready_at = time.monotonic()
            self._carry()
        if self._error is not None:
            raise self._error
        held_up = 0.0 if self._fenced_at is None else time.monotonic() - max(self._fenced_at, ready_at)
        bundle, position = host_memory(route.bundle), route.gathered[0].numel()
        for place, view in route.bundled:
            route.memory[place] = bundle[position : (position := position + view.numel())]
        if not self._changed and not (waited_for and route.proven_for is route.own.pins):
            self._changed = self._differing()
            route.proven_for = None if self._changed else route.own.pins
        return Landing(self._changed, ready_at, held_up)

    def _carry(self) -> None:
        while True:
            with self._lock:
                if self._batches:
                    self._queue_batch()
                last, is_all = self._last, not self._batches
            last.synchronize()
            if is_all:
                with self._lock:
                    return self._compare_versions()

    def _differing(self) -> str:
        """The key of a piece whose copy is not what was committed."""
        route = self._route
        for key, start, offset, place in route.samples:
            if route.memory[start + offset :][: place.stop - place.start] != self._samples[place]:
                return key
        sums = route.bundle[: route.gathered[0].numel()].view(torch.int64)
        return next((key for key, host, _, place in route.summed if not torch.equal(host.sum(0), sums[place])), "")


class SideCopies:
    """One guard's. If a process has several devices, they are of the one that holds the most."""

    def __init__(self, devices: Devices, modules: Sequence[torch.nn.Module]) -> None:
        self._devices, self._modules = devices, modules
        self._streams: dict[torch.device, Any] = {}
        self._routes: dict[int, Route] = {}  # by side
        self._of: tuple[LargeState, int] | None = None
        self._addresses: list[int] = []
        self._keys = frozenset[str]()

    def follow(self, large: LargeState) -> None:
        """At each commit, since a route keeps memory alive that the script may have let go of."""
        if self._of is not None and self._of != (large, large.moves):
            self._of, self._routes = None, {}

    def keys(self, large: LargeState) -> frozenset[str]:
        """The pieces that `begin` can take."""
        if self._of != (large, large.moves) or (self._keys and large.source_addresses() != self._addresses):
            self._of, self._routes, self._addresses = (large, large.moves), {}, large.source_addresses()
            self._keys = large.on_main_device()
        return self._keys

    def begin(self, large: LargeState, side: int, own: Mapped, starts: Mapping[str, int]) -> SideCopy:
        if (route := self._routes.get(side)) is None or route.own is not own or route.starts != starts:
            with torch.inference_mode(False):
                route = self._routes[side] = Route(large, self._devices, own, starts, self._written_in_forward(large))
        own.pin(route.direct, CudaPinner(self._devices, route.device))
        if route.device not in self._streams:
            self._streams[route.device] = self._devices.new_stream(route.device)
        return SideCopy(route, self._devices, self._streams[route.device], large.samples)

    def _written_in_forward(self, large: LargeState) -> frozenset[str]:
        parts = (part for module in self._modules for part in module.modules())
        tables = (part for part in parts if isinstance(part, torch.nn.Embedding | torch.nn.EmbeddingBag))
        clipped = {id(table.weight) for table in tables if table.max_norm is not None}
        return large.buffers() | {key for key, tensor in large.tensors().items() if id(tensor) in clipped}
