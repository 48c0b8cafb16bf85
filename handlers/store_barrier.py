"""A barrier that goes through the store, and so touches no device and no communicator."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from safelaunch.text import name_ranks

from .control.groups_adapter import default_store
from .failure import capture

_rounds: Iterator[int] = itertools.count()
_own_store: Any = None


def barrier(timeout: float | timedelta = 1800) -> None:
    """Wait until every rank has called this. Raises TimeoutError, with the missing ranks, after `timeout` seconds."""
    global _own_store
    limit = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
    if limit.total_seconds() <= 0:
        raise ValueError(f"the barrier's timeout must be above 0, not {timeout}")
    if (store := default_store()) is not None:
        rank, world_size = dist.get_rank(), dist.get_world_size()
    else:
        rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if world_size > 1 and _own_store is None:
            _own_store = next(dist.rendezvous("env://", rank, world_size, timeout=limit))[0]
        store = _own_store
    if world_size == 1:
        return
    capture.note_handled_exception()
    # torchrun keeps one store through its restarts.
    prefix, number = f"safelaunch/barrier/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", next(_rounds)
    store.set(f"{prefix}/{number}/{rank}", "")
    if store.add(f"{prefix}/{number}/count", 1) == world_size:
        store.set(f"{prefix}/{number}/open", "")
    try:
        store.wait([f"{prefix}/{number}/open"], limit)
    except RuntimeError:
        if missing := [peer for peer in range(world_size) if not store.check([f"{prefix}/{number}/{peer}"])]:
            seconds = f"{limit.total_seconds():g} s"
            raise TimeoutError(f"{name_ranks(missing)} did not reach the barrier within {seconds}") from None
    # Every rank has come to this round, so none is still looking at the one before.
    for name in (rank, "count", "open") if rank == 0 else (rank,):
        store.delete_key(f"{prefix}/{number - 1}/{name}")
