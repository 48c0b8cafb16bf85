"""What torch cannot ask of CUDA's driver for us: a stream that is nobody else's, and calls beside a graph's capture."""

from __future__ import annotations

import ctypes
import functools

LIBRARY = "libcuda.so.1"
RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_NON_BLOCKING = 1  # any other stream waits for the default one, on which most scripts train

_load = functools.cache(ctypes.CDLL)


def _call(name: str, *arguments: object) -> None:
    if (function := getattr(_load(LIBRARY), name, None)) is None:
        raise OSError(f"the driver has no {name}")
    if code := function(*arguments):
        raise OSError(f"{name} gave error {code}")


def create_stream(index: int) -> int:
    """The handle of a new stream on the GPU with this index. It lasts as long as the process. Raises OSError."""
    device, context, stream = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)  # the one that torch uses
    _call("cuCtxPushCurrent_v2", context)
    try:
        _call("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(context))
    return stream.value or 0


def exchange_capture_mode(mode: int) -> int:
    """Set what this thread may do while another captures a graph, and return the mode that it had. Raises OSError."""
    value = ctypes.c_int(mode)
    _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(value))
    return value.value
