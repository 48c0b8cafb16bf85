"""The state that DeepSpeed's Adam kernel for the CPU keeps in C++, where no `state_dict` shows it.

The kernel has the powers of the betas as running products. It computes them afresh, with other rounding, when the step
jumps or the betas change. So its calls are followed here, and a new process makes them again on one dummy element.
"""

from __future__ import annotations

import array
import functools
from collections.abc import Callable
from typing import Any

import torch

_Betas = tuple[float, float]
_Run = tuple[int, int, _Betas]  # the step at which the products began, the latest one, and the betas


class RunningPowers:
    """`call` has the kernel take a step with these betas, and changes nothing of the optimizer's."""

    def __init__(self, call: Callable[[int, _Betas], object]) -> None:
        self._call = call
        self.run: _Run | None = None

    def note(self, step: int, beta1: float, beta2: float) -> None:
        beta1, beta2 = array.array("f", (beta1, beta2))  # as the kernel compares them
        first, last, betas = self.run or (step, step, None)
        self.run = first if betas == (beta1, beta2) and step in (last, last + 1) else step, step, (beta1, beta2)

    def repeat(self, run: _Run | None) -> None:
        if run is not None and run != self.run:
            first, last, betas = self.run = run
            self._call(first, (0.0, 0.0))  # other betas end the products that it has
            for step in range(first, last + 1):
                self._call(step, betas)


class _FollowedOps:
    """Stands in for the compiled module of a `DeepSpeedCPUAdam`."""

    def __init__(self, ops: Any, powers: RunningPowers) -> None:
        self._ops, self._powers = ops, powers

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._ops, name)
        return functools.partial(self._update, found) if name.startswith("adam_update") else found

    def _update(self, op: Any, number: int, step: int, rate: float, beta1: float, beta2: float, *more: Any) -> Any:
        self._powers.note(step, beta1, beta2)
        return op(number, step, rate, beta1, beta2, *more)


def _dummies() -> list[torch.Tensor]:
    return [torch.zeros(1, dtype=torch.float32, device="cpu") for _ in range(4)]


def _follow_cpu_adam(optimizer: Any) -> RunningPowers:
    update, number, tensors = optimizer.ds_opt_adam.adam_update, optimizer.opt_id, _dummies()
    powers = RunningPowers(lambda step, betas: update(number, step, 0.0, *betas, 1.0, 0.0, True, *tensors))
    optimizer.ds_opt_adam = _FollowedOps(optimizer.ds_opt_adam, powers)
    return powers


_FUSED: dict[int, RunningPowers] = {}  # by mode: all optimizers of one mode share a kernel


def _follow_fused_adam(optimizer: Any) -> RunningPowers:
    op, mode, lists = optimizer.multi_tensor_adam, optimizer.adam_w_mode, [[tensor] for tensor in _dummies()]
    flag = torch.zeros(1, dtype=torch.int32, device="cpu")
    powers = RunningPowers(lambda step, betas: op(1, flag, lists, 0.0, *betas, 1.0, step, mode, 1, 0.0))
    powers = _FUSED.setdefault(mode, powers)

    def followed(*args: Any) -> Any:
        beta1, beta2, _, step = args[4:8]
        powers.note(step, beta1, beta2)
        return op(*args)

    optimizer.multi_tensor_adam = followed
    return powers


def follow(optimizer: Any, classes: list[str]) -> RunningPowers | None:
    """None unless the optimizer uses that kernel. `classes` names those of DeepSpeed's that it is of."""
    own = vars(optimizer)
    if "_safelaunch_powers" not in own:
        if "DeepSpeedCPUAdam" in classes:
            own["_safelaunch_powers"] = _follow_cpu_adam(optimizer)
        elif "FusedAdam" in classes and optimizer._dummy_overflow_buf.device.type == "cpu":
            own["_safelaunch_powers"] = _follow_fused_adam(optimizer)
    found: RunningPowers | None = own.get("_safelaunch_powers")
    return found
