"""The slot of a module under the first FSDP, `FullyShardedDataParallel`."""

from __future__ import annotations

import json
from typing import Any

import torch

from safelaunch.messages import SAME_SIZE
from safelaunch.saved import Saved, flat_parts

from ..state.large import Held, is_large
from ..torch_adapter import flat_shards, unsharded_tensors
from .base import Slot, load, misfit, same_objects
from .modes import Modes


class FlatSlot(Slot):
    """Its `state_dict` is a collective. So each rank saves its shards of the flat parameters, as they lie."""

    kind = "flat module"

    def __init__(self, name: str, module: torch.nn.Module) -> None:
        super().__init__(name)
        self.target = module
        self._tensors: list[torch.Tensor] = []
        self._layout = b""
        self._modes = Modes(module.parameters(), module)

    def tie(self) -> int:
        return SAME_SIZE

    def capture(self) -> Any:
        shards, others = flat_shards(self.target), unsharded_tensors(self.target)
        tensors = [*(shard for shard, _ in shards), *others.values()]
        if not same_objects(tensors, self._tensors):
            self._tensors = tensors
            self.large = [Held(f"{self.name}.flat.{n}", shard, "weight") for n, (shard, _) in enumerate(shards)]
            self.buffers = []
            for name, tensor in others.items():
                if isinstance(tensor, torch.nn.Parameter):
                    self.large.append(Held(f"{self.name}.{name}", tensor, "weight"))
                elif is_large(tensor) or not tensor.is_contiguous():
                    self.large.append(Held(f"{self.name}.{name}", tensor, "buffer"))
                else:
                    self.buffers.append((f"{self.name}.{name}", tensor))
            self._layout = json.dumps({"flat": [layout for _, layout in shards], "others": list(others)}).encode()
        return self._layout, self._modes.capture()

    def misfits(self, saved: Saved) -> list[str]:
        if saved.resized:
            return [f"`{self.name}` is under FullyShardedDataParallel, which resumes only at the same world size"]
        pairs = [*((held.key, held.tensor) for held in self.large), *self.buffers]
        problems = [problem for key, tensor in pairs if (problem := misfit(saved, key, tensor))]
        if not problems and flat_parts(saved.shared[self.name])[0] != self._layout:
            problems.append(f"`{self.name}` has other parameters, or is wrapped otherwise, than in the checkpoint")
        return problems

    def restore(self, saved: Saved) -> None:
        for held in self.large:
            load(saved, held.key, held.tensor)
        self.reapply(saved)

    def reapply(self, saved: Saved) -> None:
        for key, tensor in self.buffers:
            tensor.detach().copy_(saved.buffers[key])
        if (modes := flat_parts(saved.shared[self.name])[1]) is not None:
            self._modes.apply(modes)
