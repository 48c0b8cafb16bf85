"""The witness: what the first step after a commit saw. A resume from that commit must see the same."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import xxhash

from safelaunch.messages import Sight
from safelaunch.tensors import dtype_name
from safelaunch.text import some

from ..state import generators
from ..state.devices import Devices
from ..torch_adapter import version_of
from .inputs import is_plain, tensors_in

_OWNERS = {"python": "Python", "numpy": "NumPy", "cuda": "CUDA", "xpu": "XPU"}


class SeenInputs(NamedTuple):
    """A call's inputs, by reference. Most commits are never saved, so they are digested only on request."""

    tensors: Sequence[torch.Tensor]
    versions: Sequence[int | None]
    generators: generators.State
    computed: Callable[[], bool]  # whether their device has got that far

    @classmethod
    def now(cls, inputs: Any, devices: Devices) -> SeenInputs:
        tensors = [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors_in(inputs)]
        return cls(tensors, list(map(_version, tensors)), generators.global_state(), devices.marker(tensors))

    def digest(self, devices: Devices) -> Sight:
        """The witness as it is saved. Safe on any thread, and while the training stream is stuck."""
        known = self.computed()
        shapes = tuple(
            f"{dtype_name(tensor.dtype)} {'nested' if tensor.is_nested else list(tensor.shape)}"
            for tensor in self.tensors
        )
        values = [_digest(tensor, devices) if known else "" for tensor in self.tensors]
        # Afterwards, since the step runs on and may overwrite its inputs.
        kept = [_version(tensor) == version for tensor, version in zip(self.tensors, self.versions, strict=True)]
        states = {name: xxhash.xxh3_64_hexdigest(pickle.dumps(state, 5)) for name, state in self.generators.items()}
        return Sight(shapes, tuple(value * same for value, same in zip(values, kept, strict=True)), states)


def _version(tensor: torch.Tensor) -> int | None:
    try:
        return version_of(tensor)
    except RuntimeError:  # inference mode counts no versions
        return None


def _digest(tensor: torch.Tensor, devices: Devices) -> str:
    if not is_plain(tensor) or not devices.can_read(tensor):
        return ""
    try:
        return devices.digest(tensor)
    except RuntimeError:  # it has no memory of its own, or its device has failed. A census must still be answered
        return ""


def difference(then: Sight, now: Sight) -> str | None:
    """What a step saw after a resume that it had not seen before the failure."""
    found = []
    if then.shapes != now.shapes:
        found.append(f"other inputs ({some(now.shapes) or 'none'}, for {some(then.shapes) or 'none'})")
    elif numbers := [
        n for n, pair in enumerate(zip(then.values, now.values, strict=True)) if all(pair) and len({*pair}) > 1
    ]:
        found.append(f"other values in {some([f'input {number} ({now.shapes[number]})' for number in numbers])}")
    if moved := [name for name, state in then.generators.items() if now.generators.get(name, state) != state]:
        found.append(f"another state of the generator of {' and of '.join(_OWNERS.get(name, name) for name in moved)}")
    return ", and ".join(found) or None
