"""Full digests are taken on the device, equal those that a rescue takes on the host, and are left out for shards."""

import pytest
import torch
import torch.distributed as dist
import xxhash
from support.in_process_job import InProcessJob
from support.simulated_device import Simulated
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from safelaunch.handlers.state import device_digest, digests
from safelaunch.handlers.state.device_digest import LEAF_BYTES, LeafHasher
from safelaunch.launcher.saving.coverage import Plan, Standing
from safelaunch.tensors import host_memory

ELEMENTS = 50_001


@pytest.fixture
def small_passes(monkeypatch):
    monkeypatch.setattr(device_digest, "PASS_LEAVES", 2)
    monkeypatch.setattr(device_digest, "BATCH_LEAVES", 6)


@pytest.fixture
def remarks(monkeypatch):
    monkeypatch.setattr(digests, "remark", (said := []).append)
    return said


class Counting(Simulated):
    copied = 0

    def copy_to_host(self, host, source):
        self.copied += source.nbytes
        super().copy_to_host(host, source)


def test_the_device_computes_the_librarys_xxh3_of_each_leaf(small_passes):
    lengths = 0, 1, 7, LEAF_BYTES - 1, LEAF_BYTES, LEAF_BYTES + 1, 9 * LEAF_BYTES + 5, 0, 3
    views = [torch.randint(256, (length + 1,), dtype=torch.uint8)[1:] for length in lengths]
    views += [torch.full((LEAF_BYTES,), value, dtype=torch.uint8) for value in (0, 128, 255)]
    data = [bytes(view.tolist()) for view in views]
    leaves = [some[at : at + LEAF_BYTES] for some in data for at in range(0, len(some), LEAF_BYTES)]
    expected = b"".join(xxhash.xxh3_128_digest(leaf.ljust(LEAF_BYTES, b"\0")) for leaf in leaves)
    assert LeafHasher(torch.device("cpu")).leaf_digests(views) == expected


def test_its_memory_does_not_grow_with_the_state(small_passes):
    class Largest(TorchDispatchMode):
        nbytes = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.nbytes = max(self.nbytes, 0 if function.is_view else result.nbytes)
            return result

    hasher, view = LeafHasher(torch.device("cpu")), torch.ones(20 * LEAF_BYTES, dtype=torch.uint8)
    with Largest() as largest:
        hasher.leaf_digests([view])
    assert largest.nbytes == 4 * LEAF_BYTES


def test_host_and_device_agree_on_any_blocks_and_zeros_at_the_end_count(remarks):
    found, ones = digests.Digests(Simulated()), torch.ones(LEAF_BYTES + 100, dtype=torch.uint8)
    tensors = {"short": ones, "long": torch.cat([ones, ones.new_zeros(1)]), "empty": ones[:0]}
    taken = found.on_devices(tensors)
    for key, tensor in tensors.items():
        blocks = [host_memory(block) for block in tensor.split(5000)]
        assert found.on_host(key, blocks, True) == (taken[key], xxhash.xxh3_128_hexdigest(host_memory(tensor)))
    assert len(set(taken.values())) == 3 and not remarks


def replicas(tmp_path, edit=lambda rank, step, table: None):
    """Four steps of two ranks, whose tables only digests can show to be copies."""
    job, gpus = InProcessJob(tmp_path, world_size=2), [Counting(), Counting()]
    tables = [torch.arange(float(ELEMENTS)) for _ in gpus]
    guards = [job.protect(gpu, state={"table": table}) for gpu, table in zip(gpus, tables, strict=True)]
    for step in range(1, 5):
        for rank, guard in enumerate(guards):
            edit(rank, step, tables[rank])
            guard.commit()
            gpus[rank].synchronize()
    return job, gpus


def outlives_rank_1(job):
    records = job.ranks[1].stamps()
    job.ranks[1].standing = lambda: Standing(records, range(0), "was gone")
    return isinstance(job.plan(), Plan)


def test_no_commit_copies_the_state_to_the_host_and_a_rescue_finds_the_same_digest(tmp_path, remarks):
    job, gpus = replicas(tmp_path)
    assert gpus[0].copied < 1000 and not remarks
    job.ranks[0].holder.commit(), job.ranks[1].holder.commit()  # which take no digests, so the rescue must
    for gpu in gpus:
        gpu.synchronize()
    assert outlives_rank_1(job)
    assert gpus[0].copied > 4 * ELEMENTS


def test_one_bit_outside_the_samples_tells_two_ranks_apart(tmp_path):
    def flip(rank, step, table):
        table.data.view(torch.int32)[-1] ^= (rank, step) == (1, 3)

    assert not outlives_rank_1(replicas(tmp_path, flip)[0])


@pytest.mark.parametrize("fault", ["wrong", "missing", "memory"])
def test_a_device_that_cannot_do_it_leaves_it_to_the_host(tmp_path, monkeypatch, remarks, fault):
    def fail(*_):
        raise torch.OutOfMemoryError() if fault == "memory" else NotImplementedError("no such kernel")

    def break_rank_1(rank, step, table):
        monkeypatch.setattr(device_digest, "_folded_product", [real, torch.mul if fault == "wrong" else fail][rank])

    real = device_digest._folded_product
    job, gpus = replicas(tmp_path, break_rank_1)
    assert gpus[0].copied < 1000 < gpus[1].copied and len(set(remarks)) == 1
    assert outlives_rank_1(job)


def digested(job, **objects):
    guard, keys = job.protect(**objects), set()
    send = guard._inventories._send
    guard._inventories._send = lambda message: (keys.update(message.digests), send(message))
    guard.commit(), guard.commit()
    return keys


def test_one_rank_alone_digests_only_its_buffers(tmp_path):
    model = nn.Linear(4, 4)
    model.register_buffer("mask", torch.ones(ELEMENTS))
    assert digested(InProcessJob(tmp_path), model=model) == {"model.mask"}


def test_only_shards_that_can_have_a_replica_are_digested(tmp_path):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    try:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
        layouts = {
            "cut": (mesh, [Shard(0), Shard(1)]),
            "hybrid": (mesh, [Replicate(), Shard(0)]),
            "among_some": (mesh["a"], [Shard(0)]),
        }
        model = nn.ParameterDict({key: DTensor.from_local(torch.ones(8, 8), *how) for key, how in layouts.items()})
        assert digested(InProcessJob(tmp_path, world_size=4), model=model) == {"model.hybrid", "model.among_some"}
    finally:
        dist.destroy_process_group()
