"""The slots of plain data: a dictionary, a list, a tensor, an array and the like."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

import torch

from safelaunch.errors import MisfitError
from safelaunch.saved import Saved

from ..state.large import Held
from .base import StatefulSlot
from .filling import are_alike, fill
from .originals import Originals
from .peers import Peers


class ValueSlot(StatefulSlot):
    """Data that is its own state. It is filled in place, with all that it holds."""

    def __init__(self, name: str, target: Any, peers: Peers | None = None) -> None:
        super().__init__(name, target, peers)
        self._originals: Originals | None = None

    def state(self) -> Any:
        return self.target

    def comparable(self) -> Any:
        """The data, or the state of a generator, whose `repr` is only its address."""
        state = getattr(self.target, "bit_generator", self.target) if type(self) is ValueSlot else self.state()
        return state.__getstate__() if type(state).__module__.startswith(("random", "numpy.random")) else state

    def capture(self) -> Any:
        if self._originals is None:  # not sooner: it holds references, which only commits let go of
            self._originals = Originals(self.target, self.peers.name_of if self.peers else lambda _: None)
        return *super().capture(), self._originals.spared()

    def hold(self, key: str, tensor: torch.Tensor) -> Held:
        """Hold the tensor through a view, so that `Originals` does not take our references for the script's."""
        plain = type(tensor) is torch.Tensor and not (self.peers and self.peers.link_of(tensor))
        return super().hold(key, tensor.detach() if plain else tensor)

    def runs_script_code(self) -> bool:
        return self._pickles_script_code()

    def take_back(self, state: Any) -> None:
        pass

    def reapply(self, saved: Saved) -> None:
        captured = saved.shared[self.name]
        spared = self._originals.ids(captured[2]) if self._originals and len(captured) > 2 else set()
        elsewhere = self.peers.restored_elsewhere(saved.kinds, saved.has_tensor) if self.peers else lambda _: False
        target, state = self.target, self.saved_state(saved, captured)
        if (
            not self._accepts(target, state)
            or fill(target, state, lambda v: id(v) in spared or elsewhere(v)) is not target
        ):
            raise MisfitError(f"`{self.name}` is not of the type or shape that it has in the checkpoint")

    def _accepts(self, target: Any, state: Any) -> bool:
        return are_alike(target, state)


class DictSlot(ValueSlot):
    """Only the items are saved, so the mapping itself need not pickle, as a `defaultdict` with a lambda does not."""

    def state(self) -> Any:
        return dict(self.target)

    def _accepts(self, target: Any, state: Any) -> bool:
        return isinstance(state, dict)


class ListSlot(ValueSlot):
    """Older checkpoints have no entry for a list: nothing for an empty one, and one for each dictionary in it."""

    def saved_as(self, saved: Saved) -> list[str] | None:
        if self.name in saved.kinds:
            return [self.name]
        names = [name for name, _ in self._dictionaries(self.name, self.target)]
        blank = all(item is None for item in self.target)
        return names if (names or blank) and all(name in saved.kinds for name in names) else None

    def _dictionaries(self, name: str, value: Any) -> list[tuple[str, Any]]:
        if isinstance(value, list | tuple):
            return [found for n, item in enumerate(value) for found in self._dictionaries(f"{name}.{n}", item)]
        return [(name, value)] if isinstance(value, MutableMapping) else []

    def misfits(self, saved: Saved) -> list[str]:
        return super().misfits(saved) if self.name in saved.kinds else []

    def reapply(self, saved: Saved) -> None:
        if self.name in saved.kinds:
            super().reapply(saved)
            return
        for name, target in self._dictionaries(self.name, self.target):
            DictSlot(name, target, self.peers).reapply(saved)
