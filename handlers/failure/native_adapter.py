"""What torch's native libraries can say of an error, and torch does not pass on. Nothing here loads a library."""

from __future__ import annotations

import ctypes
import os
import queue
import threading
from collections.abc import Callable

from safelaunch.text import say

# The driver's errors after which every call in the process fails: of ECC and NVLink, illegal accesses, asserts and
# failed launches. Running out of memory is not one of them.
_STICKY = frozenset({214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719})
_CAPTURE_MODE_RELAXED, _STREAM_PER_THREAD = 2, 2
_TerminateHandler = ctypes.CFUNCTYPE(None)


def _loaded(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
    except OSError:
        return None


def last_nccl_warning() -> str:
    """NCCL keeps one for the process, whatever NCCL_DEBUG is. It is what torch prints as "Last error"."""
    if (read := getattr(_loaded("libnccl.so.2"), "ncclGetLastError", None)) is None:
        return ""
    read.restype = ctypes.c_char_p
    return str((read(None) or b"").decode(errors="replace").strip())


class DeviceProbe:
    """Asks CUDA's driver whether a GPU of this process has an error that will never clear.

    It asks on a thread of its own, since a call may block while another thread is inside the driver.
    """

    def __init__(self) -> None:
        self._error: str | None = None
        self._questions: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()
        self._started = threading.Lock()

    def error(self, seconds: float) -> str | None:
        """The driver's words for the error. An answer that takes longer than `seconds` is kept for the next call."""
        if self._error is None and (driver := _loaded("libcuda.so.1")) is not None:
            if self._started.acquire(blocking=False):
                threading.Thread(target=self._probe, args=(driver,), name="safelaunch-probe", daemon=True).start()
            self._questions.put(answered := threading.Event())
            answered.wait(seconds)
        return self._error

    def _probe(self, driver: ctypes.CDLL) -> None:
        try:
            while True:
                answered = self._questions.get()
                # In the default mode, a query from any thread spoils a graph that the script is capturing.
                mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
                if driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)) in (0, *_STICKY):
                    self._error = self._error or _sticky_error(driver)
                answered.set()
        except AttributeError as error:
            say(f"warning: a CUDA error will be seen only once the script meets it: {error}")
        while True:
            self._questions.get().set()


def _sticky_error(driver: ctypes.CDLL) -> str | None:
    count, device, flags, active = (ctypes.c_int() for _ in range(4))
    context, text = ctypes.c_void_p(), ctypes.c_char_p()
    driver.cuDeviceGetCount(ctypes.byref(count))
    for index in range(count.value):
        failed = driver.cuDeviceGet(ctypes.byref(device), index)
        if failed or driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active)):
            continue
        if not active.value:  # retaining its context would make one, on another rank's GPU
            continue
        if not (code := driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)):
            code = driver.cuCtxSetCurrent(context) or driver.cuStreamQuery(ctypes.c_void_p(_STREAM_PER_THREAD))
            driver.cuDevicePrimaryCtxRelease_v2(device)
        if code in _STICKY:
            driver.cuGetErrorString(code, ctypes.byref(text))
            return (text.value or b"error %d" % code).decode(errors="replace")
    return None


_handlers: list[object] = []  # the C++ runtime holds their addresses


def before_terminate(callback: Callable[[], None]) -> Callable[[], None]:
    """Call `callback` before an exception that no C++ thread catches aborts this process. Returns what undoes that."""
    if (set_terminate := getattr(_loaded("libstdc++.so.6"), "_ZSt13set_terminatePFvvE", None)) is None:
        return lambda: None
    set_terminate.restype, pid = _TerminateHandler, os.getpid()

    def handle() -> None:
        try:
            if os.getpid() == pid:
                callback()
        finally:
            previous()

    _handlers.append(handler := _TerminateHandler(handle))
    previous = set_terminate(handler)
    return lambda: set_terminate(previous)
