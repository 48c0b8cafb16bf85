"""Binds each worker to its own GPU before an NCCL group exists, unless the script has chosen one.

Until someone calls `set_device`, the current device is the first on every rank. A bare `barrier()` then runs there, and
NCCL blocks making a second communicator that only some ranks take part in.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

from ..torch_adapter import wrap_function

_C10D, _DISTRIBUTED = "torch.distributed.distributed_c10d", "torch.distributed"

_installed = False
# The process's device. CUDA's own notion of the current one is per thread, and a new thread's is the first again.
_chosen: int | None = None


def own_device(local_rank: int, count: int, current: int, in_use: Sequence[int]) -> int | None:
    """The device for a script that has not called `set_device`. None if there is no safe guess."""
    if current != 0:  # inside `with torch.cuda.device(...)`
        return current
    if in_use:  # it has put tensors somewhere by name
        return in_use[0] if len(in_use) == 1 else None
    if count == 1:  # each rank sees its own, as with --virtual-local-rank
        return 0
    return local_rank if local_rank < count else None


def install() -> None:
    global _installed
    if not _installed:
        _installed = True
        wrap_function("torch.cuda", "set_device", _noting, exported_by="torch.cuda")
        wrap_function("torch.accelerator", "set_device_index", _noting, exported_by="torch.accelerator")
        for name in ("init_process_group", "new_group"):
            wrap_function(_C10D, name, _binding, exported_by=_DISTRIBUTED)
        wrap_function(_C10D, "barrier", _on_own_device, exported_by=_DISTRIBUTED)


def _noting(set_device: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> None:
        global _chosen
        import torch

        set_device(*args, **kwargs)
        if torch.cuda.is_available():
            _chosen = torch.cuda.current_device()

    return wrapper


def _binding(create: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(create).bind_partial(*args, **kwargs).arguments
        backend = given.get("backend")
        # Without a backend the default group takes NCCL for CUDA tensors, and a new group takes the default's.
        uses_nccl = "nccl" in str(backend).lower() or (backend is None and create.__name__ == "init_process_group")
        if uses_nccl and _chosen is None and given.get("device_id") is None:
            _bind()
        return create(*args, **kwargs)

    return wrapper


def _bind() -> None:
    import torch

    cuda = torch.cuda
    if cuda.is_available() and "LOCAL_RANK" in os.environ:
        count, started = cuda.device_count(), cuda.is_initialized()
        in_use = [index for index in range(count) if started and cuda.memory_allocated(index)]
        device = own_device(int(os.environ["LOCAL_RANK"]), count, cuda.current_device() if started else 0, in_use)
        if device is not None:
            cuda.set_device(device)


def _on_own_device(barrier: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(group: Any = None, async_op: bool = False, device_ids: Any = None, *args: Any, **kwargs: Any) -> Any:
        import torch
        import torch.distributed as dist

        target = dist.group.WORLD if group is None else group
        if device_ids is None and _chosen is not None and isinstance(target, dist.ProcessGroup):
            # A group that also has gloo does its barrier on the host.
            only_nccl = str(dist.get_backend(target)).lower() in ("nccl", "cuda:nccl")
            if only_nccl and target.bound_device_id is None:
                device_ids = [torch.cuda.current_device() or _chosen]
        return barrier(group, async_op, device_ids, *args, **kwargs)

    return wrapper
