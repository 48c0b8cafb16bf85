"""What the objects of one `protect` call know of each other, so that a reference between them comes back as one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Iterable
from typing import Any, Protocol

import torch

from safelaunch.checkpoint import plain_key
from safelaunch.errors import MisfitError
from safelaunch.smallstate import Link

from ..state.large import Held, is_raw
from ..torch_adapter import local_part, unwrap_module


class TensorOwner(Protocol):
    """The slot of a module or an optimizer."""

    large: list[Held]
    buffers: list[tuple[str, torch.Tensor]]


def place_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    local = local_part(tensor)
    return local.data_ptr(), local.dtype, local.shape, local.stride(), local.is_conj(), local.is_neg()


def storage_address(tensor: torch.Tensor) -> int:
    return local_part(tensor).untyped_storage().data_ptr() if is_raw(tensor) else 0


class Peers:
    def __init__(self) -> None:
        self._owners: list[TensorOwner] = []
        self._objects: dict[str, object] = {}
        self._names: dict[int, tuple[str, str]] = {}  # for an object's id: its slot's name, and its own
        self._lists: list[Any] = []
        self._tensors: dict[str, torch.Tensor] = {}
        self._keys: dict[tuple[Any, ...], str] = {}

    def add(self, name: str, value: object) -> None:
        """Note an object that has a slot of its own."""
        parts: dict[str, object] = {name: value}
        if isinstance(value, torch.nn.Module):
            inner = unwrap_module(value)
            parts.update((f"{name}:{plain_key(path)}", child) for path, child in inner.named_modules())
        for key, part in parts.items():
            self._objects[key] = part
            self._names.setdefault(id(part), (name, key))

    def add_owners(self, slots: Iterable[TensorOwner]) -> None:
        """Note the slots that own the weights and buffers."""
        self._owners += slots

    def name_of(self, value: object) -> str | None:
        found = self._names.get(id(value))
        return found and found[1]

    def named(self, name: str) -> object:
        if name not in self._objects:
            raise MisfitError(f"the saved state refers to `{name}`, which is not protected now")
        return self._objects[name]

    def _follow(self) -> None:
        lists = [found for slot in self._owners for found in (slot.large, slot.buffers)]
        if len(lists) != len(self._lists) or not all(map(operator.is_, lists, self._lists)):
            self._lists = lists
            self._tensors = {h.key: h.tensor for s in self._owners for h in s.large if h.kind in ("weight", "buffer")}
            self._tensors.update(item for slot in self._owners for item in slot.buffers)
            self._keys = {place_of(tensor): key for key, tensor in self._tensors.items() if tensor.numel()}

    def link_of(self, tensor: torch.Tensor) -> Link | None:
        """Which weight or buffer `tensor` is, or is a view of, as the values of a module's `state_dict` are."""
        self._follow()
        key = self._keys.get(place := place_of(tensor))
        if key is None or place_of(self._tensors[key]) != place:
            return None
        return key, self._tensors[key] is tensor

    def original(self, tensor: torch.Tensor) -> torch.Tensor:
        link = self.link_of(tensor)
        return tensor if link is None else self._tensors[link[0]]

    def linked(self, link: Link) -> torch.Tensor | None:
        self._follow()
        tensor = self._tensors.get(link[0])
        return tensor if tensor is None or link[1] else tensor.detach()

    def restored_elsewhere(self, slots: Container[str], has_tensor: Callable[[str], bool]) -> Callable[[Any], bool]:
        """A test for the objects and the memory that other slots restore, from a checkpoint with these in it."""
        self._follow()
        addresses = {storage_address(tensor) for key, tensor in self._tensors.items() if has_tensor(key)} - {0}

        def is_foreign(value: Any) -> bool:
            if isinstance(value, torch.Tensor):
                return storage_address(value) in addresses
            return id(value) in self._names and self._names[id(value)][0] in slots

        return is_foreign
