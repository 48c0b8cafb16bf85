"""Where a rank's part of a DTensor begins. To say so, torch builds a tensor of all its indices along the dimension."""

from __future__ import annotations

from typing import Any

from ..torch_adapter import is_dtensor


def plain_offsets(tensor: Any) -> tuple[int, ...] | None:
    """None unless it is a DTensor that is only cut as by `torch.chunk`, and this rank has a piece of each cut."""
    if not is_dtensor(tensor) or (coordinate := tensor.device_mesh.get_coordinate()) is None:
        return None
    from torch.distributed.tensor import Replicate, Shard

    offsets, sizes = [0] * len(tensor.shape), list(tensor.shape)
    for placement, parts, number in zip(tensor.placements, tensor.device_mesh.shape, coordinate, strict=True):
        if type(placement) is Shard:  # a subclass may cut otherwise
            length = -(-sizes[dim := placement.dim] // parts)
            offsets[dim], sizes[dim] = offsets[dim] + number * length, min(length, sizes[dim] - number * length)
            if sizes[dim] <= 0:
                return None
        elif type(placement) is not Replicate:
            return None
    return tuple(offsets)
