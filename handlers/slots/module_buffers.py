"""A module's buffers, which training may resize, set, unset or add, and which its `state_dict` may leave out."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
import xxhash

from safelaunch.checkpoint import plain_key
from safelaunch.saved import Saved
from safelaunch.tensors import host_memory, overwrite

from ..state.large import is_raw
from ..torch_adapter import is_dtensor, local_part, module_tables, version_of
from .base import load

# A buffer that is not persistent is mostly a constant or a cache. One of this size is copied at every commit anyway,
# since a write through `.data` or by a fused kernel leaves no trace. A larger one is saved once it has been changed.
ALWAYS_BYTES = 1 << 10


def _digest(tensor: torch.Tensor) -> str:
    host = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return xxhash.xxh3_64_hexdigest(f"{host.dtype}{host.shape}".encode() + bytes(host_memory(host)))


def _stamp(tensor: torch.Tensor) -> tuple[int, int]:
    return local_part(tensor).data_ptr(), 0 if tensor.is_inference() else version_of(tensor)


class ModuleBuffers:
    def __init__(self, name: str, module: torch.nn.Module) -> None:
        self._name, self._module = name, module
        self._scanned = False
        self._names: list[str] = []
        self._unset: list[str] = []
        self._unlisted: list[str] = []
        self._first: dict[str, str] = {}  # digests of the tiny unlisted buffers as the script made them
        self._dormant: dict[str, tuple[torch.Tensor, tuple[int, int]]] = {}  # the larger ones, while unchanged

    def _owners(self) -> dict[str, torch.nn.Module]:
        # The outermost of a compiled module and its wrapper has no buffers, so the inner one wins.
        found = self._module.named_modules(remove_duplicate=False)
        return {plain_key(f"{path}." if path else ""): child for path, child in found}

    def _all(self) -> Iterator[tuple[str, torch.Tensor | None]]:
        for prefix, owner in self._owners().items():
            yield from ((prefix + name, tensor) for name, tensor in module_tables(owner)[1].items())

    def scan(self, listed: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Returns the buffers that are to be saved although the module's `state_dict`, `listed`, lacks them."""
        everything = dict(self._all())
        shown = set(map(id, listed.values()))
        unlisted = {
            name: tensor
            for name, tensor in everything.items()
            if tensor is not None and name not in listed and id(tensor) not in shown and is_raw(tensor)
        }
        for name, tensor in unlisted.items() if not self._scanned else ():
            if tensor.nbytes <= ALWAYS_BYTES and tensor.is_contiguous() and not is_dtensor(tensor):
                self._first[name] = _digest(tensor)
            else:
                self._dormant[name] = tensor, _stamp(tensor)
        self._scanned = True
        self._dormant = {
            name: (tensor, stamp)
            for name, (tensor, stamp) in self._dormant.items()
            if unlisted.get(name) is tensor and _stamp(tensor) == stamp
        }
        self._names = [name for name, tensor in everything.items() if name in listed and tensor is not None]
        self._unset = [name for name, tensor in everything.items() if tensor is None]
        self._unlisted = [name for name in unlisted if name not in self._dormant]
        return {name: unlisted[name] for name in self._unlisted}

    def woke(self) -> bool:
        """Whether a buffer that `scan` left out has been changed."""
        return bool(self._dormant) and any(_stamp(tensor) != stamp for tensor, stamp in self._dormant.values())

    def layout(self) -> dict[str, Any]:
        return {
            "buffers": self._names,
            "unset": self._unset,
            "unlisted": {n: self._first.get(n) for n in self._unlisted},
        }

    def placeable(self, layout: Mapping[str, Any]) -> set[str]:
        """The names of the buffers, here or in a checkpoint with this `layout`, that `restore` can make agree."""
        owners = self._owners()
        return {*self._names, *(name for name in layout["buffers"] if _split(name)[0] in owners)}

    def restore(self, saved: Saved, layout: Mapping[str, Any], skipped: Container[str]) -> set[str]:
        """Returns the names of the buffers that now have their saved values."""
        if layout:
            owners = self._owners()
            for name in {*self._names} - {*layout["buffers"], *layout["unset"], *layout["unlisted"]}:
                prefix, leaf = _split(name)
                module_tables(owners[prefix])[1].pop(leaf, None)
        return self._place(saved, layout, skipped, small_only=False)

    def reapply(self, saved: Saved, layout: Mapping[str, Any]) -> None:
        self._place(saved, layout, (), small_only=True)

    def _place(self, saved: Saved, layout: Mapping[str, Any], skipped: Container[str], small_only: bool) -> set[str]:
        owners, placed = self._owners(), set()
        unlisted = layout.get("unlisted", {})
        claimed = {local_part(p).data_ptr() for p in self._module.parameters() if is_raw(p)}
        for name in layout.get("unset", ()):
            prefix, leaf = _split(name)
            if prefix in owners and leaf in (table := module_tables(owners[prefix])[1]):
                table[leaf] = None
        for name in (*layout.get("buffers", self._names), *unlisted):
            key, (prefix, leaf) = f"{self._name}.{name}", _split(name)
            small = saved.buffers.get(key)
            if name in skipped or prefix not in owners or not saved.has_tensor(key) or (small_only and small is None):
                continue
            if small is not None and unlisted.get(name) is not None and unlisted[name] == _digest(small):
                continue  # it has never changed, and this rank or this script may have made it otherwise
            present = module_tables(owners[prefix])[1].get(leaf)
            if present is not None and not is_raw(present):
                continue
            address = 0 if present is None else local_part(present).data_ptr()
            shares = bool(address) and address in claimed
            value = small if small is not None else load(saved, key, None if shares else present)
            if present is None or (shares and not is_dtensor(present) and not _equal(present, value)):
                device = self._device_for(owners[prefix]) if present is None else present.device
                owners[prefix].register_buffer(leaf, value.to(device, copy=True), persistent=name not in unlisted)
            elif value is not present and not shares:
                overwrite(present, value)
            claimed.add(address)
            placed.add(name)
            self._dormant.pop(name, None)
        return placed

    def _device_for(self, owner: torch.nn.Module) -> torch.device:
        """Where a buffer goes that the script has not made yet: beside the nearest other tensor."""
        tensors = (t for module in (owner, self._module) for t in (*module.parameters(), *module.buffers()))
        return next((tensor.device for tensor in tensors), torch.device("cpu"))


def _equal(present: torch.Tensor, value: torch.Tensor) -> bool:
    return present.dtype == value.dtype and torch.equal(present, value.to(present.device))


def _split(name: str) -> tuple[str, str]:
    path, dot, leaf = name.rpartition(".")
    return path + dot, leaf
