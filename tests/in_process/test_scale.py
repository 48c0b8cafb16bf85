"""The leader's work grows with the ranks plus the tensors, and a rank that resumes reads nothing of the others'."""

import json
import pickle
import sys
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
import xxhash
from support.in_process_job import InProcessJob
from torch import nn

from safelaunch import checkpoint as ckpt
from safelaunch import codec
from safelaunch import messages as m
from safelaunch.handlers.resume import lineage
from safelaunch.journal import Record
from safelaunch.launcher.node.inventories import NodeInventories, sum_up_files
from safelaunch.launcher.protocol.orders import Allotment, Unshared
from safelaunch.launcher.saving.coverage import Plan, Standing, choose, digests_wanted, share_out
from safelaunch.launcher.saving.evidence import Evidence
from safelaunch.launcher.saving.shares import Share
from safelaunch.launcher.storage import publish
from safelaunch.launcher.storage.small_files import SmallStates, record_orders
from safelaunch.reader import Reader
from safelaunch.saved import Saved
from safelaunch.tensorfile import FileWriter
from safelaunch.tensors import host_memory

PER_NODE = 4


def whole(number, rows):
    return torch.arange(rows * (2 + number % 2), dtype=torch.float32).view(rows, -1) + 1000 * number


def sharded(shards, rows=256):
    """Tensors split as by `torch.chunk`, with one step count for each. With None, each rank has a shard of its own."""

    def hold(rank, size, keys):
        count = shards or size
        length, found = -(-rows // count), {}
        start = min(rows, rank % count * length)
        for number in range(keys):
            found[f"model.w{number}"] = whole(number, rows)[start : start + length], (start, 0), rows
            found[f"optimizer.step{number}"] = torch.tensor(1.0), (), None
        return found

    return hold


def by_hand(rank, size, keys):
    return {f"model.w{number}": (whole(number, 8) + rank, (0, 0), 8) for number in range(keys)}


class Job:
    """Ranks at their first commit, with the real summaries of their nodes. `leader` runs what the leader would."""

    def __init__(self, hold, size, keys, shared=lambda rank: {}, leader=lambda work, *arguments: work(*arguments)):
        self.tensors, self.size, self._leader = [hold(rank, size, keys) for rank in range(size)], size, leader
        self.evidence, self.nodes = Evidence(), defaultdict(lambda: NodeInventories(size))
        self.records = [self._record(rank, shared(rank)) for rank in range(size)]
        self.described = [self.describe(first, 1) for first in range(0, size, PER_NODE)]

    def _ranks(self, first):
        return range(first, min(first + PER_NODE, self.size))

    def _bytes(self, rank, key):
        return bytes(host_memory(self.tensors[rank][key][0].contiguous()))

    def _record(self, rank, shared):
        samples = b"".join(self._bytes(rank, key)[:16] for key in self.tensors[rank])
        return Record(0, 1, 1, 1, 0.0, b"", pickle.dumps({"rank": rank}), pickle.dumps(shared), b"[]", b"", samples)

    def _inventory(self, rank, serial):
        pieces = tuple(
            m.Piece(key, "float32", (rows, *t.shape[1:]) if rows else (), at, (*t.shape,), t.nbytes, min(16, t.nbytes))
            for key, (t, at, rows) in self.tensors[rank].items()
        )
        digests = {key: xxhash.xxh3_64_hexdigest(self._bytes(rank, key)) for key in self.tensors[rank]}
        return m.Inventory(0, serial, pieces, digests)

    def describe(self, first, serial):
        node = self.nodes[first]
        described = node.describe([node.add(rank, self._inventory(rank, serial)) for rank in self._ranks(first)])
        self._leader(self.evidence.add, described)
        return described

    def tell_unshared(self):
        division = self.evidence.division((rank, self.evidence.latest(rank, 0)) for rank in range(self.size))
        for first, node in self.nodes.items():
            node.leave_out(Unshared(tuple(map(division.allot, self._ranks(first))), keep_small=True))

    def sum_up(self, first):
        return self.nodes[first].sum_up({rank: [self.records[rank]] for rank in self._ranks(first)})

    def save(self, directory):
        stamped = [found for first in self.nodes for found in self.sum_up(first).stamped]
        census = {rank: Standing(s.stamps, range(1, 2), asked=True) for s in stamped for rank in s.ranks}
        self._leader(digests_wanted, census, self.evidence)
        plan = self._leader(choose, census, self.evidence)
        assert isinstance(plan, Plan), plan
        copies = self._leader(share_out, [c for c in plan.copies if c.piece.nbytes], plan.division.disjoint_bytes)
        publish.begin(folder := ckpt.Folder.new(directory / "checkpoints", 1, 0, 1).path)
        shares = [self._write(plan, folder, rank, copies.get(rank, [])) for rank in range(self.size)]
        small = SmallStates([(order, self.records[order.source]) for order in record_orders(plan)], ())
        manifest = ckpt.Manifest(1, 1, 0, self.size, "test", True, (), 0, 0, (), "", {})
        self._leader(publish.finish, folder, publish.Contents(plan, shares, small, manifest, 0, {}))
        return folder

    def _write(self, plan, folder, rank, copies):
        allotment = plan.division.allot(rank, (found.piece.key for found in copies))
        grouping = self.nodes[rank - rank % PER_NODE].named(allotment)
        with FileWriter(folder / f"__{rank}_0.distcp") as file:
            for p in grouping.select(allotment.groups, allotment.keys):
                strides = self.tensors[rank][p.key][0].stride()
                file.add_tensor(p.key, p.dtype, p.sizes, strides, p.nbytes, [self._bytes(rank, p.key)])
            files = sum_up_files([(allotment, grouping, file.finish())])
        return Share(files.files[0], files.spots[0], copies)


def lines_run(hold, size, keys, directory):
    """How many lines of Python the leader runs, from the inventories to the manifest."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    def leader(work, *arguments):
        before = sys.gettrace()
        sys.settrace(trace)
        try:
            return work(*arguments)
        finally:
            sys.settrace(before)

    Job(hold, size, keys, leader=leader).save(directory)
    return count


@pytest.mark.parametrize("shards", [None, 2, 1], ids=["FSDP", "HSDP", "DDP"])
def test_what_a_rank_adds_to_the_leaders_work_does_not_grow_with_its_tensors_or_with_the_ranks(tmp_path, shards):
    def each(fewer, more, keys):
        counts = [lines_run(sharded(shards), size, keys, tmp_path) for size in (fewer, more)]
        return (counts[1] - counts[0]) / (more - fewer)

    lines_run(sharded(shards), 8, 4, tmp_path)  # a process's first save also fills caches
    first = each(8, 16, 4)
    assert each(32, 64, 4) < 1.1 * first
    assert each(32, 64, 40) < 1.5 * first


def test_tensors_that_differ_on_every_rank_are_not_compared_in_pairs(tmp_path):
    assert lines_run(by_hand, 64, 4, tmp_path) < 4.2 * lines_run(by_hand, 16, 4, tmp_path)


@pytest.mark.parametrize(("shards", "size"), [(None, 4), (2, 4), (None, 136), (68, 136)])
def test_a_node_sends_nothing_of_shards_that_no_other_rank_holds(shards, size):
    def sizes(keys):
        job = Job(lambda *a: {k: v for k, v in sharded(shards, 272)(*a).items() if v[2]}, size, keys)
        job.tell_unshared()
        first, later, records = job.described[0].digested, job.describe(0, 2).digested, job.sum_up(0)
        assert bool(records.small) == bool(shards)
        return [len(codec.dumps(found)) for found in (first, later, records.stamped)]

    grows = [few < many for few, many in zip(sizes(2), sizes(6), strict=True)]
    assert grows == [bool(shards) or size == 4, bool(shards), bool(shards)]


def test_a_short_shard_that_has_a_copy_keeps_its_digests_when_a_tensor_is_added():
    job = Job(sharded(68, 269), 136, 1)
    job.tell_unshared()
    job.tensors = [sharded(68, 269)(rank, 136, 2) for rank in range(136)]
    assert len(job.tensors[67]["model.w0"][0]) == 1
    assert all(text for found in job.describe(64, 2).digested for text in found.groups.values())


def test_a_node_sends_its_small_state_again_once_its_ranks_hold_other_tensors():
    job = Job(sharded(None), 4, 1)
    job.tell_unshared()
    assert not job.sum_up(0).small
    job.tensors = [sharded(1)(rank, 4, 1) for rank in range(4)]
    job.describe(0, 2)
    assert len(job.sum_up(0).small) == 4


@pytest.mark.parametrize("lost", [False, True])
def test_what_a_node_has_left_out_proves_no_copy(lost):
    """The leader's word that a shard is unshared may be out of date."""
    job = Job(lambda *a: {k: v for k, v in sharded(2, 4)(*a).items() if v[2]}, 4, 1)
    names = [job.evidence.latest(rank, 0).holding.name for rank in range(4)]
    job.nodes[0].leave_out(Unshared(tuple(Allotment(r, name, (0,), ()) for r, name in enumerate(names)), True))
    job.records = [record._replace(serial=2, step=2, inventory=2) for record in job.records]
    job.describe(0, 2)
    census = {rank: Standing(s.stamps, range(2, 3)) for s in job.sum_up(0).stamped for rank in s.ranks}
    plan = choose(census | ({3: Standing((), range(0), "was gone", lost)} if lost else {}), job.evidence)
    assert "no clean rank holds" in plan.reason if lost else {len(found.ranks) for found in plan.copies} == {1}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("shards", [None, 3, 1])
def test_the_catalog_the_index_and_torchs_metadata_all_give_uneven_shards_back(tmp_path, shards):
    folder, expected = Job(sharded(shards, 9), 6, 3).save(tmp_path), {f"w{n}": whole(n, 9) for n in range(3)}
    state = {"model": {key: torch.zeros_like(tensor) for key, tensor in expected.items()}}
    dcp.load(state, checkpoint_id=folder)
    torch.testing.assert_close(state["model"], expected, rtol=0, atol=0)
    for _ in ("by the catalog", "by the index"):
        with Reader(folder, 0) as reader:
            assert all(torch.equal(reader.read(f"model.{key}"), tensor) for key, tensor in expected.items())
            reader.read_into("model.w1", box := torch.empty(4, 2), (3, 1))
            assert torch.equal(box, expected["w1"][3:7, 1:]) and pickle.loads(reader.record(5).own) == {"rank": 5}
        reader.manifest.files.pop(ckpt.CATALOG, None)
        (folder / ckpt.MANIFEST).write_text(ckpt.manifest_text(reader.manifest))
        (folder / ckpt.CATALOG).unlink(missing_ok=True)


def leave_only(folder, rank):
    """Destroy the indexes, and all other ranks' records and lines of the catalog.

    They share blocks with this rank's, so the manifest is made to forget the blocks' checksums.
    """
    index, size = ckpt.read_index(folder), (manifest := ckpt.read_manifest(folder)).world_size
    manifest.files.update({name: ckpt.FileEntry(entry.size, "") for name, entry in manifest.files.items()})
    (folder / ckpt.MANIFEST).write_text(ckpt.manifest_text(manifest))
    for chunk in (index.tensors[ckpt.record_key(other)].chunks[0] for other in range(size) if other != rank):
        with open(folder / chunk.file, "r+b") as file:
            file.seek(chunk.data)
            file.write(b"\xff" * chunk.nbytes)
    first, *lines = (folder / ckpt.CATALOG).read_bytes().splitlines(keepends=True)
    kept = (line if other == rank else b"?" * len(line) for other, line in enumerate(lines))
    (folder / ckpt.CATALOG).write_bytes(first + b"".join(kept))
    (folder / ckpt.INDEX).unlink()
    (folder / ckpt.DCP_METADATA).unlink()


def test_a_rank_that_resumes_reads_only_its_own_small_state(tmp_path):
    job, models = InProcessJob(tmp_path, world_size=4), [nn.Linear(200, 200) for _ in range(4)]
    for rank, model in enumerate(models):
        job.protect(model=model, state={"rank": rank}).commit()
    leave_only(folder := job.save(), 2)
    resumed = InProcessJob(tmp_path, folder, world_size=4)
    resumed.ranks += [None] * 2
    resumed.protect(model=(model := nn.Linear(200, 200)), state=(state := {}))
    assert state == {"rank": 2} and torch.equal(model.weight, models[2].weight)
    agent = SimpleNamespace(rank=2, world_size=4, welcome=SimpleNamespace(resume=[str(folder)], skip_batches=0))
    lineage._Lineage(agent)


def test_under_zero_the_others_state_is_read_only_for_parameters_that_were_theirs(tmp_path):
    def keys(rank):
        return json.dumps([f"optimizer.state.{rank}.exp_avg"]).encode()

    def hold(rank, *_):
        return {json.loads(keys(rank))[0]: (whole(rank, 4), (0, 0), 4)}

    folder = Job(hold, 3, 1, lambda rank: {"optimizer": ("optimizer", ((keys(rank), b""), b"", True))}).save(tmp_path)

    def parts(wanted):
        with Reader(folder, 1) as reader:
            return [part[0] for part in Saved.read(reader, 1, 3).optimizer_parts("optimizer", wanted)]

    assert parts({1, 2}) == [keys(0), keys(1), keys(2)]
    leave_only(folder, 1)
    assert parts({1, 7}) == [keys(1)]  # the other has never had a gradient, and so has no state
