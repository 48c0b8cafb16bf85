"""A simulated GPU. Work is queued on streams, and runs as late as it may: only when something waits for it.

So code that lacks a wait reads wrong bytes. Every tensor counts as the device's, but for pinned memory and for those
from `torch.frombuffer`. Inside `with gpu.running():` torch's own operations are queued too.
"""

import collections
import contextlib
import enum
import functools
import sys
import threading

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from safelaunch.handlers.state import devices, driver

POOL_STREAMS = 32
DEADLINE = 60

# `thread` waited in `what`, which the module `caller` asked for. torch's own frames do not count as callers.
Synchronisation = collections.namedtuple("Synchronisation", "what caller thread")


class Blocked:
    """A kernel that runs until the test lets it end, like a collective whose peer is missing."""

    def __init__(self):
        self.running, self.ended = threading.Event(), threading.Event()

    def __call__(self):
        self.running.set()
        self.ended.wait()


@contextlib.contextmanager
def stuck_in(work, kernel):
    """Runs `work` on a thread, and gives way once `kernel` holds it up. Afterwards both end."""
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    assert kernel.running.wait(DEADLINE)
    try:
        yield thread
    finally:
        kernel.ended.set()
    thread.join(DEADLINE)
    assert not thread.is_alive()


class Event:
    def __init__(self, gpu, **_):
        self._gpu, self.stream, self.place = gpu, None, 0

    def record(self, stream=None):
        self.stream = stream or self._gpu.current_stream()
        self.place = self.stream.done + len(self.stream.queue)

    def query(self):
        self._gpu.check_call("query")
        return self.stream is None or self.stream.done >= self.place

    def synchronize(self):
        self._gpu.note_synchronisation("Event.synchronize")
        if self.stream is not None:
            self.stream.run_to(self.place)

    def wait(self, stream=None):
        (stream or self._gpu.current_stream()).wait_event(self)


class Stream:
    def __init__(self, gpu):
        self.queue, self.done, self.graph = [], 0, None
        self._gpu, self._busy, self._moved = gpu, False, threading.Condition()

    def launch(self, kernel):
        with self._moved:
            (self.queue if self.graph is None else self.graph.kernels).append(kernel)

    def record_event(self, event=None):
        event = event or Event(self._gpu)
        with self._moved:
            event.record(self)
        return event

    def wait_event(self, event):
        if event.stream not in (None, self):
            self.launch(functools.partial(event.stream.run_to, event.place))

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def query(self):
        return self.record_event().query()

    def synchronize(self):
        self._gpu.note_synchronisation("Stream.synchronize")
        self.run()

    def run(self):
        """Let the device do all that is queued here, which is no synchronisation. Other streams stay behind."""
        self.run_to(self.record_event().place)

    def run_to(self, place):
        while True:
            with self._moved:
                self._moved.wait_for(lambda: self.done >= place or not self._busy)
                if self._gpu.error is not None:
                    raise self._gpu.error
                if self.done >= place:
                    return
                self._busy, kernel = True, self.queue[0]
            try:
                with _on_the_device():
                    kernel()
            except RuntimeError as error:
                self._gpu.error = error  # as in CUDA, every later call fails too
            finally:
                with self._moved:
                    self.queue.pop(0)
                    self._busy, self.done = False, self.done + 1
                    self._moved.notify_all()


_kernel = threading.local()


@contextlib.contextmanager
def _on_the_device():
    """A kernel is not queued again, and is seen by no autograd and by no version counter."""
    before, _kernel.running = getattr(_kernel, "running", False), True
    try:
        with torch.autocast("cpu", enabled=False), torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
            yield
    finally:
        _kernel.running = before


def _graph_class(gpu):
    class CUDAGraph:
        """What is launched during its capture does not run, and a replay launches it with no Python of its own."""

        def capture_begin(self, pool=None, capture_error_mode="global"):
            self.kernels, self.mode, self.thread = [], capture_error_mode, threading.current_thread()
            gpu.current_stream().graph = gpu.capture = self

        def capture_end(self):
            gpu.current_stream().graph = gpu.capture = None

        def replay(self):
            for kernel in self.kernels:
                gpu.launch(kernel)

    return CUDAGraph


class Simulated(devices.Devices):
    """Treats host tensors as a device's, and is its own `torch.cuda`."""

    def __init__(self):
        super().__init__()
        self.training, self.pool, self.external = Stream(self), [Stream(self) for _ in range(POOL_STREAMS)], []
        self.allocations, self.synchronisations, self.launches = 0, [], 0
        self.error = self.capture = None
        self.pinned = []  # (address, bytes)
        self.CUDAGraph, self.Event = _graph_class(self), functools.partial(Event, self)
        self._taken, self._local, self._kept = 0, threading.local(), []

    # For a test.

    def launch(self, kernel):
        self.launches += 1
        self.current_stream().launch(kernel)

    @contextlib.contextmanager
    def running(self):
        """This thread's operations are queued, and its `.item()`, `.cpu()` and the like wait and are counted."""
        if getattr(self._local, "running", False):
            yield
            return
        self._local.running = True
        try:
            with _Reads(self), _Queueing(self):
                yield
        finally:
            self._local.running = False

    def waits(self):
        """The synchronisations that safelaunch has made on this thread."""
        here = threading.current_thread()
        return [s for s in self.synchronisations if s.thread is here and s.caller.startswith("safelaunch")]

    def run_in_any_order(self, random):
        """Let the device do all its work, in an order that `random` draws from those which the events allow."""
        while busy := [stream for stream in (self.training, *self.pool, *self.external) if stream.queue]:
            stream = random.choice(busy)
            stream.run_to(stream.done + 1)

    def pin(self, address, nbytes):
        self.pinned.append((address, nbytes))

    def is_pinned(self, tensor):
        return any(0 <= tensor.data_ptr() - address < nbytes for address, nbytes in self.pinned)

    def check_call(self, what):
        if self.error is not None:
            raise self.error
        if (graph := self.capture) is None:
            return
        is_relaxed = getattr(self._local, "mode", 0) == driver.RELAXED
        if graph.thread is threading.current_thread() or (graph.mode == "global" and not is_relaxed):
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({what})")

    def note_synchronisation(self, what):
        self.check_call(what)
        frame = sys._getframe(1)
        while frame.f_globals["__name__"].partition(".")[0] in ("torch", "contextlib") or frame.f_globals is globals():
            frame = frame.f_back
        self.synchronisations.append(Synchronisation(what, frame.f_globals["__name__"], threading.current_thread()))

    def block(self, what):
        self.note_synchronisation(what)
        self.current_stream().run()

    # As `torch.cuda`.

    def Stream(self, device=None, priority=0):
        self._taken += 1
        return self.pool[(self._taken - 1) % POOL_STREAMS]

    def ExternalStream(self, handle, device=None):
        return self.external[handle - 1]

    def device(self, device):
        return contextlib.nullcontext()

    def current_stream(self, device=None):
        return getattr(self._local, "stream", self.training)

    @contextlib.contextmanager
    def stream(self, stream):
        before, self._local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._local.stream = before

    def synchronize(self, device=None):
        self.note_synchronisation("synchronize")
        for stream in (self.training, *self.pool, *self.external):
            stream.run()

    def is_current_stream_capturing(self):
        return self.current_stream().graph is not None

    @contextlib.contextmanager
    def graph(self, graph, capture_error_mode="global"):
        self.synchronize()
        with self.stream(self.Stream()):
            graph.capture_begin(capture_error_mode=capture_error_mode)
            try:
                yield
            finally:
                graph.capture_end()

    # As `Devices`.

    def is_remote(self, tensor):
        return not self.is_pinned(tensor)

    def runtime(self, device):
        return self

    def create_stream(self, device):
        self.external.append(Stream(self))
        return len(self.external)

    def exchange_capture_mode(self, mode):
        before, self._local.mode = getattr(self._local, "mode", 0), mode
        return before

    def allocate_pinned(self, nbytes):
        self.allocations += 1
        with _on_the_device():
            self._kept.append(memory := torch.full((nbytes,), 255, dtype=torch.uint8))
        self.pin(memory.data_ptr(), nbytes)
        return memory

    def copy_to_host(self, host, source):
        self.launch(lambda: host.copy_(source))
        if not self.is_pinned(host):
            self.block("a copy to pageable memory")

    def gather(self, views):
        with self.running():
            return super().gather(views)

    def fetch(self, source):
        with self.running():
            return super().fetch(source)


class _Reads(TorchFunctionMode):
    """The calls that wait on a GPU, and that on the host reach no dispatcher."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = "" if getattr(_kernel, "running", False) else getattr(function, "__name__", "")
        is_move = name == "to" and any(isinstance(a, str) and a == "cpu" for a in (*args, *(kwargs or {}).values()))
        if (is_move or name in ("cpu", "tolist", "numpy")) and not self._gpu.is_pinned(args[0]):
            self._gpu.block(name)
            if name == "cpu" or is_move:
                with _on_the_device():
                    return function(*args, **(kwargs or {})).clone()
        return function(*args, **(kwargs or {}))


class _Queueing(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        gpu, kwargs, tags, name = self._gpu, kwargs or {}, function.tags, function.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        at_once = torch.Tag.inplace_view in tags or torch.Tag.nondeterministic_seeded in tags
        at_once = at_once or getattr(_kernel, "running", False)
        if at_once or function.is_view or not tensors or name.startswith(("empty", "new_empty", "_unsafe_view")):
            return function(*args, **kwargs)
        if torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags:
            gpu.block(name)
            return function(*args, **kwargs)
        same, more = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        if function._schema.is_mutable and (not function._schema.returns or function._schema.returns[0].alias_info):
            gpu.launch(lambda: function(*same, **more))
            if name.startswith("copy_") and self._is_blocking(*args, **kwargs):
                gpu.block(name)
            return kwargs.get("out", args[0]) if function._schema.returns else None
        copies, more_copies = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        result = function(*copies, **more_copies)  # only for its shapes
        outputs = [leaf.detach() if isinstance(leaf, torch.Tensor) else None for leaf in tree_leaves(result)]
        for output in outputs:
            if output is not None:
                output.fill_(float("nan") if output.is_floating_point() else 0)

        def kernel():
            for output, value in zip(outputs, tree_leaves(function(*same, **more)), strict=True):
                if output is not None:
                    output.copy_(value)

        gpu.launch(kernel)
        return result

    def _is_blocking(self, target, source, non_blocking=False):
        if self._gpu.is_pinned(target):
            return not non_blocking
        return not target.untyped_storage().resizable()  # pageable memory of the host


ErrorType = enum.Enum("ErrorType", "SUCCESS TIMEOUT COMM_ERROR REMOTE_ERROR")


class Group:
    """A process group, and its own NCCL backend. `join` makes torch list it."""

    _device_types = (torch.device("cuda"),)

    def __init__(self, gpu, name="0"):
        self.group_name, self.error, self._gpu, self._kernels = name, ErrorType.SUCCESS, gpu, []

    def join(self, monkeypatch):
        monkeypatch.setitem(torch.distributed.distributed_c10d._world.pg_map, self, ("nccl", None))
        return self

    def _get_backend(self, device):
        return self

    def get_error(self):
        return self.error

    def collective(self):
        """Queue a collective whose peer is missing, and return its kernel."""
        self._kernels.append(kernel := Blocked())
        self._gpu.launch(kernel)
        return kernel

    def fail(self, error=ErrorType.COMM_ERROR):
        """As NCCL's watchdog on a network error: the state is set, and the kernels spin on."""
        self.error = error

    def abort(self):
        """Releases the kernels, and with them all that is queued behind."""
        self.fail()
        for kernel in self._kernels:
            kernel.ended.set()
