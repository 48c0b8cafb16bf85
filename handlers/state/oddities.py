"""Tensors that cannot be checked or written as they lie: those that hold infinities, and conjugate views."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

from safelaunch.tensors import is_finite, is_view_with_sign

from ..torch_adapter import local_part, version_of
from .large import SMALL_BYTES, Held

_PROBED = 256


def _values(tensor: torch.Tensor) -> torch.Tensor:
    local = local_part(tensor).detach().resolve_conj()
    return local.float() if local.element_size() == 1 else local


class _Mask:
    """Where one weight held infinities at first."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.holds = tensor, True
        self._infinite = _values(tensor).isinf()
        self._constant = not tensor.requires_grad and tensor.nbytes > SMALL_BYTES and not tensor.is_inference()
        self._first = (version_of(tensor), self._probe()) if self._constant else None

    def _probe(self) -> list[float]:
        """A sample of the values, to catch a write through `.data`, which leaves the version as it was."""
        flat = local_part(self.tensor).detach().flatten()
        return flat[:: max(1, len(flat) // _PROBED) | 1].tolist()

    def check(self) -> bool:
        """Whether the weight is finite everywhere else. A large constant is not read again."""
        self._constant = self._constant and self._first == (version_of(self.tensor), self._probe())
        if self._constant:
            return True
        values = _values(self.tensor)
        if values.shape != self._infinite.shape:
            return False
        return bool((values.isfinite() | (self._infinite.to(values.device) & ~values.isnan())).all())


class Infinities:
    """Excuses a weight from being finite, for as long as it has only the infinities that it started with."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._started = False
        self.masks: dict[str, _Mask] = {}

    def excuse(self, held: Sequence[Held]) -> list[Held]:
        for item in held:
            if item.kind == "weight" and item.key not in self._seen:
                self._seen.add(item.key)
                # One that turns up in mid-run and is trained may have overflowed already.
                if not (self._started and item.tensor.requires_grad) and self._starts_infinite(item.tensor):
                    self.masks[item.key] = _Mask(item.tensor)
            elif (mask := self.masks.get(item.key)) is not None and mask.tensor is not item.tensor:
                mask.tensor = item.tensor
                mask.holds = mask.check()
        self._started = True
        excused = {key for key, mask in self.masks.items() if mask.holds}
        return [dataclasses.replace(item, kind="buffer") if item.key in excused else item for item in held]

    @staticmethod
    def _starts_infinite(tensor: torch.Tensor) -> bool:
        if not (tensor.is_floating_point() or tensor.is_complex()) or not local_part(tensor).data_ptr():
            return False
        return not is_finite(values := _values(tensor)) and not values.isnan().any()

    def review(self) -> bool:
        """Whether any weight has lost its excuse, or has it back."""
        changed = False
        for mask in self.masks.values():
            before, mask.holds = mask.holds, mask.check()
            changed |= before != mask.holds
        return changed


class Resolved:
    """Copies that stand in for tensors with a conjugate or negative bit, whose memory does not hold their values."""

    def __init__(self) -> None:
        self.pairs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def stand_ins(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        odd = {id(tensor): tensor for tensor in tensors if is_view_with_sign(tensor)}
        with torch.inference_mode(False):
            self.pairs = {key: (tensor, tensor.detach().clone()) for key, tensor in odd.items()}
        return [self.pairs[id(tensor)][1] if id(tensor) in odd else tensor for tensor in tensors]

    def refresh(self) -> bool:
        """Bring the copies up to date. False if one no longer fits its tensor."""
        for tensor, copy in self.pairs.values():
            if (tensor.shape, tensor.dtype) != (copy.shape, copy.dtype):
                return False
            copy.copy_(tensor.detach())
        return True
