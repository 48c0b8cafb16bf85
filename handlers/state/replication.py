"""What torch itself keeps equal across ranks, and how far a rank has come in its collectives.

The private torch names that this takes are all here.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from ..torch_adapter import is_dtensor, local_optimizer

# A script may protect the bare module, which has no reference to its wrapper.
_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def _note_wrapper(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel):
        _wrappers.add(parent)


register_module_module_registration_hook(_note_wrapper)


def wrappers_of(tensors: Iterable[torch.Tensor], known: Iterable[Any]) -> list[DistributedDataParallel]:
    """The DDP wrappers that have any of these tensors as a parameter. `known` may add some, and may hold None."""
    held = set(map(id, tensors))
    found = dict.fromkeys(ddp for ddp in (*known, *_wrappers) if hasattr(ddp, "reducer"))
    return [ddp for ddp in found if not held.isdisjoint(map(id, ddp._module_parameters))]


def uses_join(ddp: DistributedDataParallel) -> bool:
    """Whether the wrapper is, or has been, inside a `Join`."""
    return bool(ddp._join_config.enable)


def _name(ranks: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(ranks).encode())


def group_name(group: Any) -> str:
    """A name that is the same on all of the process group's ranks. Empty once the group has been destroyed."""
    try:
        return _name(dist.get_process_group_ranks(group))
    except (KeyError, ValueError, RuntimeError):
        return ""


def default_group() -> Any:
    return dist.group.WORLD if dist.is_available() else None


def collectives_begun(group: Any) -> int:
    """How many collectives this rank has begun in the group, or 0 if they are not counted. Gloo counts sends too."""
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return 0


def reduced_parameters(ddp: DistributedDataParallel) -> list[torch.Tensor]:
    """The parameters whose gradients the wrapper averages. Empty if that cannot be told."""
    trained: list[torch.Tensor] = [parameter for parameter in ddp._module_parameters if parameter.requires_grad]
    # A hook may reduce nothing, as in local SGD. A parameter that was frozen when DDP was made is never reduced.
    if ddp._comm_hooks or len(trained) != ddp._get_ddp_logging_data().get("num_parameter_tensors"):
        return []
    return trained


def broadcast_buffers(ddp: DistributedDataParallel) -> list[torch.Tensor]:
    return list(ddp.modules_buffers) if ddp.broadcast_buffers else []


def mesh_name(tensor: Any) -> str:
    """Ranks of one mesh that hold the same box of a DTensor are replicas, unless it is a partial sum. Else empty."""
    if not is_dtensor(tensor) or any(placement.is_partial() for placement in tensor.placements):
        return ""
    return _name(tensor.device_mesh.mesh.tolist())


def derived_state(optimizer: torch.optim.Optimizer) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each parameter with each tensor of its state, if the optimizer is torch's, whose state follows from gradients."""
    local = local_optimizer(optimizer)
    kinds = (kind for kind in type(local).__mro__ if kind is not torch.optim.Optimizer)
    if any(kind.__module__.startswith("torch.optim.") for kind in kinds):
        for parameter, state in local.state.items():
            if isinstance(state, dict):
                yield from ((parameter, value) for value in state.values() if isinstance(value, torch.Tensor))
