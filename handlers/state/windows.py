"""Reads of many tensors at each commit: a sample of each large one, or all of each small buffer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch

from safelaunch.tensors import byte_view, host_memory, is_dense

from .devices import Devices
from .gathering import Gatherer
from .late import LateReads

_address_of = torch.Tensor.data_ptr


def window_start(tensor: torch.Tensor, length: int) -> int:
    return (tensor.nbytes - length) // 32 * 16 if is_dense(tensor) else 0


class Windows:
    """Reads one stretch of bytes from each of many tensors, in a time that does not depend on their sizes.

    The tensors of each device must be together in the list.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], devices: Devices, most: int | None) -> None:
        self._tensors, self._devices, self._most = list(tensors), devices, most
        self._gatherers: list[Gatherer] = []
        self._any_pinned: bool | None = None
        self.aim()

    def length(self, tensor: torch.Tensor) -> int:
        if self._most is None:
            return tensor.nbytes
        return min(self._most, tensor.nbytes) if is_dense(tensor) else min(tensor.element_size(), tensor.nbytes)

    def moved(self) -> bool:
        """Whether any tensor's memory is elsewhere than at the last `aim`, as after `tensor.data = other`."""
        return list(map(_address_of, self._tensors)) != self._addresses

    def read(self) -> bytes:
        """The windows' bytes, read on the training thread. The tensors must not have moved."""
        return b"".join([self._devices.gather(remote) if remote else b"".join(host) for host, remote in self._groups])

    def read_late(self, reads: LateReads) -> Callable[[], bytes]:
        """`read` with no wait. Returns what gives the bytes once `reads` have arrived."""
        if self._any_pinned is None:
            self._any_pinned = any(map(self._devices.is_pinned, self._tensors))
        if self._any_pinned:
            self._devices.catch_up()
        groups = zip(self._groups, self._gatherers, strict=True)
        parts = [reads.read(gatherer) if remote else b"".join(host) for (host, remote), gatherer in groups]
        return lambda: b"".join([reads.value(part) if isinstance(part, int) else part for part in parts])

    def read_aside(self) -> bytes:
        """The same bytes for a rescue, without the training stream. Ask `moved` first."""
        gather = self._devices.gather_aside
        return b"".join([gather(remote) if remote else b"".join(host) for host, remote in self._groups])

    def aim(self) -> None:
        self._addresses = list(map(_address_of, self._tensors))
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]  # or a view could outlive its memory
        self._devices.prepare(self._tensors)
        self._groups: list[tuple[list[memoryview], list[torch.Tensor]]] = []
        for _, group in itertools.groupby(
            self._tensors, key=lambda tensor: (tensor.device, self._devices.is_remote(tensor))
        ):
            host, remote = [], []
            for tensor in group:
                dense, length = is_dense(tensor), self.length(tensor)
                start = window_start(tensor, length)
                if self._devices.is_remote(tensor):
                    remote.append(byte_view(tensor)[start : start + length])
                else:
                    host.append(host_memory(tensor if dense else byte_view(tensor))[start : start + length])
            self._groups.append((host, remote))
        self._any_pinned = None
        self._gatherers = [Gatherer(remote) for _, remote in self._groups]
