"""What NVIDIA's management library says of the workers' GPUs. It makes no CUDA context."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Mapping
from ctypes import byref, c_uint, c_ulonglong, c_void_p

from .symptoms import Symptom

LIBRARY = "libnvidia-ml.so.1"
_CONTROL_DEVICE = "/dev/nvidiactl"
_ABSENT = (3, 13)  # this GPU, or this version of the library, has no such figure
_FATAL = {15: "has fallen off the bus", 16: "needs a reset"}
_UNCORRECTED, _VOLATILE = 1, 0
_TEXT_BYTES = 96


class NvmlError(Exception):
    def __init__(self, function: str, code: int) -> None:
        super().__init__(f"{function} gives NVML's error {code}")
        self.code = code


def _visible(environment: Mapping[str, str]) -> list[str] | None:
    """CUDA reads the list up to its first entry that names no device, such as -1."""
    if (text := environment.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    entries = [entry.strip() for entry in text.split(",")]
    ends = (n for n, entry in enumerate(entries) if not (entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))))
    return entries[: next(ends, None)]


def has_one_each(workers: int, environment: Mapping[str, str]) -> bool:
    """Whether the job has been given GPUs, and no more than it has workers."""
    return 0 < len(_visible(environment) or ()) <= workers


class Gpus:
    """Worker N is taken to use the Nth visible GPU. The library stays open, since opening it can take seconds."""

    def __init__(self, workers: int, environment: Mapping[str, str], uses_gpus: bool) -> None:
        """Without `uses_gpus` the script may train on the CPU, or pick other GPUs."""
        self._workers, self._environment = workers, environment
        self._library: ctypes.CDLL | None = None
        self._indices: list[int] | None = None  # NVML's, which are those of nvidia-smi
        self._is_certain = uses_gpus  # that those are the workers'
        self._errors: dict[int, int] = {}  # uncorrected ones, as of the launch

    def __call__(self) -> Iterator[Symptom]:
        if self._indices is None:
            self._indices = self._choose() if self._open() else []
        for index in self._indices:
            try:
                yield from self._look_at(index)
            except NvmlError as error:
                what = _FATAL.get(error.code, f"cannot be checked: {error}")
                yield Symptom(f"GPU {index} {what}", self._is_certain and error.code in _FATAL)

    def _open(self) -> bool:
        """False if the workers have no NVIDIA GPU."""
        if _visible(self._environment) == []:
            return False
        try:
            self._library = ctypes.CDLL(LIBRARY)
        except OSError:
            if os.path.exists(_CONTROL_DEVICE):
                raise
            return False
        self._call("nvmlInit_v2")
        return True

    def _call(self, function: str, *arguments: object) -> bool:
        """False if there is no such figure."""
        if (found := getattr(self._library, function, None)) is None or (code := found(*arguments)) in _ABSENT:
            return False
        if code:
            raise NvmlError(function, code)
        return True

    def _handle(self, index: int) -> c_void_p:
        self._call("nvmlDeviceGetHandleByIndex_v2", c_uint(index), byref(handle := c_void_p()))
        return handle

    def _texts(self, function: str, count: int) -> dict[int, str]:
        """By index, of the GPUs that answer."""
        found = {}
        for index in range(count):
            text = ctypes.create_string_buffer(_TEXT_BYTES)
            try:
                self._call(function, self._handle(index), text, c_uint(_TEXT_BYTES))
            except NvmlError:
                continue
            found[index] = text.value.decode(errors="replace")
        return found

    def _choose(self) -> list[int]:
        self._call("nvmlDeviceGetCount_v2", byref(count := c_uint()))
        entries = (_visible(self._environment) or list(map(str, range(count.value))))[: self._workers]
        if all(entry.isdecimal() for entry in entries):
            indices = [int(entry) for entry in entries if int(entry) < count.value]
            # NVML counts by the bus. CUDA puts the fastest first, unless it is told otherwise or all are alike.
            self._is_certain &= (
                len(indices) == count.value
                or self._environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
                or len(set(self._texts("nvmlDeviceGetName", count.value).values())) <= 1
            )
            return indices
        uuids = self._texts("nvmlDeviceGetUUID", count.value)
        indices = [index for entry in entries for index, uuid in uuids.items() if uuid.startswith(entry)]
        if len(indices) != len(entries):
            raise LookupError("CUDA_VISIBLE_DEVICES names a MIG instance, or a GPU that NVML does not find")
        return indices

    def _look_at(self, index: int) -> Iterator[Symptom]:
        handle, name = self._handle(index), f"GPU {index}"
        if self._call("nvmlDeviceGetTotalEccErrors", handle, _UNCORRECTED, _VOLATILE, byref(errors := c_ulonglong())):
            # The count starts again when the driver is loaded anew.
            before = self._errors[index] = min(self._errors.get(index, errors.value), errors.value)
            if new := errors.value - before:
                yield Symptom(f"{name} has had uncorrected ECC errors since the launch ({new})", self._is_certain)
        corrected, uncorrected, pending, failed = (c_uint() for _ in range(4))
        if not self._call("nvmlDeviceGetRemappedRows", handle, *map(byref, (corrected, uncorrected, pending, failed))):
            self._call("nvmlDeviceGetRetiredPagesPendingStatus", handle, byref(pending))  # before Ampere
        if failed.value:
            yield Symptom(f"{name} has failed to remap a bad row of its memory", self._is_certain)
        elif pending.value:
            yield Symptom(f"{name} has bad memory that its next reset will take out of use", is_sure=False)
