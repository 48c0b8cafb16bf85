"""Has CUDA lock pages of the agent's buffers, so that a device can write to them while the host goes on."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from .devices import Devices

_PORTABLE = 1  # cudaHostRegisterPortable


class CudaPinner:
    """For the training thread, inside a commit. The driver may wait for the device, and hold up all other callers.

    On another thread that could fall behind a collective which never ends, and keep a rescue from copying.
    """

    def __init__(self, devices: Devices, device: torch.device) -> None:
        self._devices, self._device = devices, device

    def pin(self, address: int, nbytes: int) -> None:
        self._call("cudaHostRegister", lambda cudart: cudart.cudaHostRegister(address, nbytes, _PORTABLE))

    def unpin(self, address: int) -> None:
        self._devices.drain()
        self._call("cudaHostUnregister", lambda cudart: cudart.cudaHostUnregister(address))

    def _call(self, name: str, function: Callable[[Any], Any]) -> None:
        runtime = self._devices.runtime(self._device)
        if not hasattr(runtime, "cudart"):
            raise OSError("only CUDA can pin the agent's memory")

        def call() -> int:
            with runtime.device(self._device):
                return int(function(runtime.cudart()))

        # A failure stays behind as its thread's last error, which torch would raise at that thread's next kernel.
        with ThreadPoolExecutor(1, "safelaunch-pin") as thread:
            if code := thread.submit(call).result():
                raise OSError(f"{name} gave error {code}")
