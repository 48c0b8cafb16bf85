"""Our arithmetic for where a shard begins agrees with torch's."""

import itertools
from types import SimpleNamespace

from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset
from torch.distributed.tensor.placement_types import _StridedShard

from safelaunch.handlers.state import shard_offsets


def offsets(shape, mesh, coordinate, placements):
    device_mesh = SimpleNamespace(shape=mesh, get_coordinate=lambda: coordinate)
    return shard_offsets.plain_offsets(SimpleNamespace(shape=shape, device_mesh=device_mesh, placements=placements))


def test_on_every_rank_of_even_uneven_and_nested_cuts(monkeypatch):
    monkeypatch.setattr(shard_offsets, "is_dtensor", lambda tensor: True)
    shapes, meshes = itertools.product((1, 2, 5, 7, 12, 13), (3, 8)), ((2, 3), (4, 2), (1, 5))
    cuts = itertools.product((Shard(0), Shard(1), Replicate()), repeat=2)
    for shape, mesh, placements in itertools.product(shapes, meshes, cuts):
        for coordinate in map(list, itertools.product(*map(range, mesh))):
            sizes, theirs = _compute_local_shape_and_global_offset(shape, mesh, coordinate, placements)
            assert offsets(shape, mesh, coordinate, placements) == (theirs if all(sizes) else None)
    for other in (_StridedShard(0, split_factor=2), Partial()):
        assert offsets((8,), (2, 2), [1, 1], (other, Shard(0))) is None
    assert offsets((8,), (2,), None, (Shard(0),)) is None
