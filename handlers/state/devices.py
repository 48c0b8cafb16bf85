"""All that we ask of an accelerator, whose work runs behind the host's.

The rules: a rank waits for its device before it counts as updating, which is the one wait of a step. A commit only
queues its reads, and counts once the device has done them. A rescue copies on a stream of its own, through pinned
memory that was allocated in good times, and launches no kernel, because the training stream may be stuck behind a
collective that will never end.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import xxhash

from safelaunch.tensors import byte_view, host_memory, is_dense

from ..control import groups_adapter
from ..control.remarks import remark
from . import driver
from .late import LateReads
from .settling import Settler

BLOCK_BYTES = 1 << 20  # on the host: small enough to stay in cache from the finiteness check to the write
STAGING_BYTES = 1 << 25
_LANDING_BYTES = 1 << 18


class Devices:
    def __init__(self) -> None:
        self._streams: dict[torch.device, Any] = {}
        self._staging: torch.Tensor | None = None
        self._staging_free = threading.Lock()
        self.settler = Settler(self.beside_capture)
        self._landing: torch.Tensor | None = None  # pinned: where a commit's reads arrive
        self._landed = 0
        self._committing: int | None = None  # the thread, while its update may still be queued

    def is_remote(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_cpu

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor is on the host, where a copy that is still queued on a device may write to it."""
        return tensor.is_cpu and tensor.is_pinned()

    def runtime(self, device: torch.device) -> Any:
        return torch.get_device_module(device.type)

    def allocate_pinned(self, nbytes: int) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def create_stream(self, device: torch.device) -> int:
        if device.type != "cuda" or torch.version.hip:
            raise OSError("the device is not NVIDIA's")
        return driver.create_stream(device.index)

    def new_stream(self, device: torch.device) -> Any:
        """A stream that waits for nothing else. torch deals its own out in turn, to collectives' callbacks too."""
        runtime = self.runtime(device)
        try:
            return runtime.ExternalStream(self.create_stream(device), device)
        except (OSError, RuntimeError, AttributeError) as error:
            remark(f"a rescue must share a stream with torch, where a stuck collective can hold it up: {error}")
            return runtime.Stream(device, priority=-1)  # callbacks take theirs from the pool of the other priority

    def exchange_capture_mode(self, mode: int) -> int:
        return driver.exchange_capture_mode(mode)

    @contextlib.contextmanager
    def beside_capture(self) -> Iterator[None]:
        """Around a wait or a query on a thread of ours, which would else break a capture that the script has begun."""
        before = None
        with contextlib.suppress(OSError):
            before = self.exchange_capture_mode(driver.RELAXED) if self._streams else None
        try:
            yield
        finally:
            if before is not None:
                self.exchange_capture_mode(before)

    def copy_to_host(self, host: torch.Tensor, source: torch.Tensor) -> None:
        host.copy_(source, non_blocking=True)

    def prepare(self, tensors: Iterable[torch.Tensor]) -> None:
        """Allocate what a rescue of these tensors needs: allocating pinned memory waits for the whole device."""
        for device in {tensor.device for tensor in tensors if self.is_remote(tensor)} - self._streams.keys():
            self._streams[device] = self.new_stream(device)
            if self._staging is None:
                self._staging = self.allocate_pinned(STAGING_BYTES)

    def drain(self) -> None:
        """Wait for this thread's queued work and for the last commit, and make sure that no abort released them."""
        if not self._streams:
            return
        for device in self._streams:
            self.runtime(device).current_stream(device).record_event().synchronize()
        self.settler.finish()
        self.refuse_aborted()

    def refuse_aborted(self, only_aborted: bool = False) -> None:
        if (group := groups_adapter.failed_group(only_aborted)) is not None:
            raise RuntimeError(f"NCCL communicator was aborted in process group {group}; this step is not valid")

    def is_capturing(self) -> bool:
        """Whether this thread's work goes into a graph. Then it does not run, and nothing may wait for it."""
        for device in self._streams:
            if (ask := getattr(self.runtime(device), "is_current_stream_capturing", None)) is not None and ask():
                return True
        return False

    def begin_commit(self) -> LateReads | None:
        """What this commit reads with. None if no state is on a device. The commit before must have been settled."""
        if not self._streams:
            return None
        self._landed, self._committing = 0, threading.get_ident()
        return LateReads(self.fetch, self.is_prepared_for, lambda t: self.catch_up() if self.is_pinned(t) else None)

    def end_commit(self) -> Callable[[], None]:
        """Returns what waits, on any thread, for all that the commit has queued, and raises if an abort released it."""
        self._committing, events = None, []
        for device in self._streams:
            runtime = self.runtime(device)
            event = runtime.Event(blocking=True) if device.type == "cuda" else runtime.Event()  # or it spins
            event.record(runtime.current_stream(device))
            events.append((device, event))

        def wait() -> None:
            for device, event in events:
                with self.runtime(device).device(device):  # a new thread's is the first, where it could make a context
                    if not event.query():
                        event.synchronize()
            self.refuse_aborted(only_aborted=True)  # any other error is of work that was queued after the commit

        return wait

    def catch_up(self) -> None:
        """Before a commit reads other than on the training stream, where its update may still be queued."""
        if self._committing == threading.get_ident():
            self._committing = None
            self.drain()

    def fetch(self, source: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Queue a copy of the bytes that `source` makes, behind the update. Returns where they will be."""
        data = source()
        if self._landing is None or self._landed + len(data) > len(self._landing):
            self._landing = self.allocate_pinned(max(_LANDING_BYTES, 2 * (self._landed + len(data))))
        target = self._landing[self._landed : self._landed + len(data)]
        self._landed += len(data)
        self.copy_to_host(target, data)
        return target

    def is_prepared_for(self, tensor: torch.Tensor) -> bool:
        return tensor.device in self._streams and self.is_remote(tensor)

    def marker(self, tensors: Iterable[torch.Tensor]) -> Callable[[], bool]:
        """Returns what tells, without waiting, whether their devices have done the work that is queued by now."""
        if not self._streams:
            return lambda: True
        remote = {tensor.device for tensor in tensors if self.is_remote(tensor)} & self._streams.keys()
        events = {device: self.runtime(device).current_stream(device).record_event() for device in remote}

        def is_reached() -> bool:
            for device, event in events.items():
                with self.beside_capture(), self.runtime(device).device(device):
                    if not event.query():
                        return False
            return True

        return is_reached

    def can_read(self, tensor: torch.Tensor) -> bool:
        """Whether `blocks` can read this tensor with the streams that have been prepared."""
        return not self.is_remote(tensor) or tensor.device in self._streams

    def gather(self, views: Sequence[torch.Tensor]) -> bytes:
        """The bytes of many views on one device, in one kernel. It waits for the training stream."""
        host = torch.cat(list(views)).cpu()
        return bytes(host_memory(host))

    def gather_aside(self, views: Sequence[torch.Tensor]) -> bytes:
        """The same for a rescue. The views are tiny, so all of them fit in the staging memory."""
        self.catch_up()
        with self._staging_free:
            return bytes(host_memory(self._stage(views)))

    def blocks(self, tensor: torch.Tensor) -> Iterator[torch.Tensor]:
        """The tensor's elements as flat byte tensors on the host, each valid until the next is asked for.

        They come in the order of memory if the tensor is dense, and else as if it were contiguous.
        """
        if not is_dense(tensor):
            stretch = torch.cat([block.clone() for block in self.blocks(byte_view(tensor))])
            yield byte_view(stretch.view(tensor.dtype).as_strided(tensor.shape, tensor.stride()).contiguous())
        elif not tensor.numel():
            return
        elif not self.is_remote(tensor):
            view = byte_view(tensor)
            yield from view.split(BLOCK_BYTES) if len(view) > BLOCK_BYTES else (view,)
        else:
            self.catch_up()
            for part in byte_view(tensor).split(STAGING_BYTES):
                with self._staging_free:
                    yield from self._stage([part]).split(BLOCK_BYTES)

    def memories(self, tensor: torch.Tensor) -> Iterator[memoryview]:
        """The memory of each of the `blocks`, with few calls of torch for a plain tensor on the host."""
        if tensor.is_contiguous() and not self.is_remote(tensor):
            tensor = tensor.detach()  # which keeps its memory, should the script give the tensor another
            memory = host_memory(tensor)
            for start in range(0, len(memory), BLOCK_BYTES):
                yield memory[start : start + BLOCK_BYTES]
        else:
            for block in self.blocks(tensor):
                yield host_memory(block)

    def digest(self, tensor: torch.Tensor, wide: bool = False) -> str:
        """A digest of the bytes that `blocks` gives, of 64 bits or else of 128."""
        digest = xxhash.xxh3_128() if wide else xxhash.xxh3_64()
        for block in (tensor,) if tensor.is_contiguous() and not self.is_remote(tensor) else self.blocks(tensor):
            digest.update(host_memory(block))
        return digest.hexdigest()

    def _stage(self, views: Sequence[torch.Tensor]) -> torch.Tensor:
        assert self._staging is not None
        device, used = views[0].device, 0
        runtime = self.runtime(device)
        # A new thread's current device is the first, and leaving a stream's block would make a context on that one.
        with self.beside_capture(), runtime.device(device), runtime.stream(self._streams[device]):
            for view in views:
                self.copy_to_host(self._staging[used : used + len(view)], view)
                used += len(view)
            self._streams[device].synchronize()
        return self._staging[:used]
