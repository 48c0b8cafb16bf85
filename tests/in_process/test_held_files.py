"""A node's held files, and their way to the storage."""

import errno
import os
import random
import resource
import threading
from types import SimpleNamespace

import pytest
import torch
from support.holding_job import order_for, rescue, write_behind
from support.in_process_job import InProcessJob
from support.launching import open_files

from safelaunch import checkpoint as ckpt
from safelaunch import tensorfile, transfer
from safelaunch.export import assemble
from safelaunch.folder_storage import FILE_SYSTEM, FolderStorage
from safelaunch.launcher.console import Console
from safelaunch.launcher.loop import Loop
from safelaunch.launcher.memory.held_files import HeldFiles
from safelaunch.launcher.memory.storing import store_files
from safelaunch.launcher.metrics import Metrics
from safelaunch.launcher.node.local_node import LocalNode
from safelaunch.launcher.protocol.held import DropHeld, FilesStored
from safelaunch.launcher.protocol.membership import Call, Ledger, Node, Opening
from safelaunch.launcher.storage import publish
from safelaunch.launcher.storage.checkpoints import Checkpoints
from safelaunch.memfiles import MemoryFile

DATA = "__0_0.distcp"
DEADLINE = 60


@pytest.fixture
def job(tmp_path):
    job, state = InProcessJob(tmp_path), {"table": torch.zeros(1 << 19)}
    guard = job.protect(state=state)
    state["table"] += 7
    guard.commit()
    return job


def is_loadable(folder):
    ckpt.verify(folder)
    return assemble(folder).contents["state"]["table"].unique().tolist() == [7]


class Gated(FolderStorage):
    """Each write of the data file stops in its middle, until `gate` is set."""

    def __init__(self):
        self.reached, self.gate = threading.Semaphore(0), threading.Event()

    def put_whole(self, path, parts):
        parts = iter(parts)

        def gated():
            yield next(parts)
            self.reached.release()
            assert self.gate.wait(DEADLINE)
            yield from parts

        super().put_whole(path, gated() if path.name == DATA else parts)


class Holder:
    """An agent with no workers, which holds the job's files and owes them to the storage."""

    def __init__(self, job, held, storage=FILE_SYSTEM, **ledger):
        self.loop, self.said, self.replies, self.held = Loop(None), [], [], held
        run = SimpleNamespace(checkpoints=Checkpoints(held.path.parent, print, storage), event=lambda *_, **__: None)
        host = SimpleNamespace(held=job.held, use_seed=lambda seed: None)
        access, me = SimpleNamespace(run=run, join=lambda ledger: None), Node("me", "here", 1)
        self.node = LocalNode(self.loop, me, host, access, Console(self.said.append), Metrics())
        self.node.adopt(Ledger("launch", 0, str(job.directory), 0, False, held=(held.path.name,), **ledger))

    def store(self):
        self.node.obey(Call(0, order_for(self.held)), lambda reply: self.replies.append(reply.result))

    def await_replies(self, number):
        assert self.loop.until(lambda: len(self.replies) >= number, DEADLINE)
        return self.replies


def test_a_rescue_touches_no_storage_and_has_the_bytes_of_a_direct_write(job):
    held = rescue(job)
    assert not list(job.directory.iterdir())
    assert is_loadable(folder := write_behind(job, held))
    assert sorted(os.listdir(folder)) == sorted(job.held.list(folder))
    assert (folder / DATA).read_bytes() == (job.save(2) / DATA).read_bytes()


@pytest.mark.parametrize("granted", [0, 2, 99])
def test_huge_pages_change_no_byte_wherever_the_kernel_stops_granting_them(tmp_path, monkeypatch, granted):
    answers, make, handed = iter(range(99)), tensorfile.make_huge_pages, []
    monkeypatch.setattr(tensorfile, "make_huge_pages", lambda *where: [make(*where), next(answers) < granted][1])
    monkeypatch.setattr(tensorfile, "free_memory", lambda: 1 << 32)
    source = random.Random(granted)
    parts = [source.randbytes(size) for size in (2**21 - 1, 1, 1, 2**18, 5 * 2**20, 9, 2**21, 3 * 2**20 + 1)]
    in_memory = tensorfile.MemoryWriter(tmp_path / DATA, lambda _, __, file: handed.append(file))
    for writer in (in_memory, tensorfile.FileWriter(tmp_path / DATA)):
        with writer:
            for part in parts:
                writer.add(part)
            writer.finish()
    handed[0].seal()
    assert next(answers) == min(granted + 1, 3)
    assert os.pread(handed[0].descriptor, 1 << 30, 0) == (tmp_path / DATA).read_bytes()


def test_a_limit_on_file_sizes_refuses_only_the_pages_beyond_a_file_that_fits(tmp_path):
    handed, limits = [], resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, limits[1]))
    try:
        with tensorfile.MemoryWriter(tmp_path / DATA, lambda _, __, file: handed.append(file)) as writer:
            writer.add(bytes(5 << 19))
            written = writer.finish()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert handed[0].nbytes == written.size


def test_no_process_can_change_a_held_file(job):
    file = job.held.find(rescue(job).path.name, DATA)
    with open(f"/proc/self/fd/{file.descriptor}", "r+b", buffering=0) as again:
        for change in (lambda: again.write(b"x"), lambda: again.truncate(9), lambda: again.truncate(1 << 30)):
            with pytest.raises(PermissionError):
                change()


def test_a_drop_frees_the_files_once_their_readers_end_and_refuses_a_late_writer(job):
    name = rescue(job).path.name
    job.held.drop(name, keep=[DATA])
    assert job.held.listing() == {name: (DATA,)} and job.held.nbytes() == job.held.find(name, DATA).nbytes
    being_read = job.held.find(name, DATA)
    job.held.drop(name)
    assert len(open_files(name)) == 1 and os.pread(being_read.descriptor, 9, 0)
    del being_read
    with pytest.raises(FileNotFoundError):
        job.held.take(name, DATA, MemoryFile.create(name, DATA))
    assert (job.held.listing(), job.held.nbytes(), open_files(name)) == ({}, 0, set())


def test_a_writer_stops_when_memory_runs_short_and_leaves_nothing(job, monkeypatch):
    monkeypatch.setattr(tensorfile, "free_memory", lambda: 1 << 20)
    with pytest.raises(AssertionError, match=r"WriteFailed.*it needs .* of memory, and 0.0 KiB is free"):
        rescue(job)
    assert job.held.listing() == {}
    with pytest.raises(OSError, match="of memory") as refusal:
        HeldFiles(lambda: 1 << 30).check_room(1 << 30)
    assert refusal.value.errno == errno.ENOMEM


@pytest.mark.parametrize(
    ("spoil", "flaw"),
    [
        (lambda data: bytes([data[0] ^ 1]) + data[1:], "does not match its checksum"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "does not match its checksum"),
        (lambda data: data[:9], "has 9 bytes"),
        (lambda data: None, "is missing"),
    ],
    ids=["first", "last", "short", "gone"],
)
def test_a_damaged_copy_never_gets_its_name_and_another_holders_can(job, spoil, flaw):
    held, damaged = rescue(job), HeldFiles(lambda: 1 << 40)
    for name in held.manifest.files:
        data = job.held.get(held.path / name)
        if (data := spoil(data) if name == DATA else data) is not None:
            damaged.put(held.path / name, data)
    publish.begin(held.path)
    stored = store_files(damaged, FILE_SYSTEM, order_for(held))
    assert stored.problem is None and list(stored.flaws) == [DATA] and stored.flaws[DATA].startswith(flaw)
    assert not list(held.path.glob(f"{DATA}*"))
    assert is_loadable(write_behind(job, held))


def test_a_full_disk_is_the_storages_fault_and_leaves_no_draft(job, monkeypatch):
    def full(descriptor, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    publish.begin((held := rescue(job)).path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", full)
        assert store_files(job.held, FILE_SYSTEM, order_for(held)) == FilesStored({}, "No space left on device")
    assert os.listdir(held.path) == [ckpt.UNPUBLISHED]


def test_a_copy_that_stalls_and_wakes_does_no_harm_to_the_one_that_overtook_it(job):
    publish.begin((held := rescue(job)).path)
    (stalled := Holder(job, held, storage := Gated())).store()
    assert storage.reached.acquire(timeout=DEADLINE) and not (held.path / DATA).exists()
    published = (write_behind(job, held) / DATA).stat()
    storage.gate.set()
    assert stalled.await_replies(1) == [FilesStored({})]
    assert os.path.samestat(published, (held.path / DATA).stat()) and is_loadable(held.path)
    assert not list(held.path.glob("*.partial"))


def test_stalled_copies_take_a_bounded_number_of_threads_and_a_drop_ends_them(job, monkeypatch):
    monkeypatch.setattr(transfer, "MOST_STALLED", len(transfer._stalled) + 2)
    publish.begin((held := rescue(job)).path)
    holder = Holder(job, held, storage := Gated())
    for _ in range(2):
        holder.store()
        assert storage.reached.acquire(timeout=DEADLINE)
    holder.store()
    assert "earlier writes are still stalled" in holder.replies[0].problem
    holder.node.obey(DropHeld(held.path.name), print)
    storage.gate.set()
    assert [reply.problem for reply in holder.await_replies(3)[1:]] == ["it was given up"] * 2
    assert not list(held.path.glob(f"{DATA}*"))


def test_a_discard_removes_the_draft_of_a_holder_that_died(job):
    publish.begin((held := rescue(job)).path)
    (holder := Holder(job, held, storage := Gated())).store()
    assert storage.reached.acquire(timeout=DEADLINE) and list(held.path.glob(f"{DATA}.*"))
    Checkpoints(held.path.parent, print).discard(held.path)
    storage.gate.set()
    assert holder.await_replies(1)[0].problem and not held.path.exists()


def test_an_agent_that_ends_without_a_leader_saves_what_it_owes(job):
    holder = Holder(job, held := rescue(job))
    assert holder.node.busy
    holder.node.write_owed(DEADLINE)
    assert is_loadable(held.path) and "saved step 1 from this node's memory" in holder.said[0]
    assert holder.node.ledger.latest == held.path.name
    holder.node.obey(DropHeld(held.path.name), print)
    assert not holder.node.busy


@pytest.mark.parametrize("is_taken", [False, True])
def test_an_agents_last_write_publishes_nothing_of_an_attempt_that_is_not_recorded_as_its_own(job, is_taken):
    holder = Holder(job, held := rescue(job), unrecorded=(Opening(0, None, "me"),))
    rival = Checkpoints(held.path.parent, print).history
    if is_taken:
        assert rival.catch_up("launch", [Opening(0, None, "another")])
    holder.node.write_owed(DEADLINE)
    assert rival.beginning(0).leader == ("another" if is_taken else "me")
    assert ckpt.Folder.at(held.path).unpublished() == is_taken == ("is not saved: another leader" in holder.said[0])


def test_an_agent_with_a_part_of_a_checkpoint_writes_that_and_publishes_nothing(job):
    job.held.delete((held := rescue(job)).path / ckpt.CATALOG)
    (holder := Holder(job, held)).node.write_owed(DEADLINE)
    assert (held.path / DATA).exists() and ckpt.Folder.at(held.path).unpublished() and not holder.said


def test_an_agents_last_write_is_given_up_when_it_stops_moving(job):
    holder = Holder(job, held := rescue(job), storage := Gated())
    start, writes = holder.loop.start, []
    holder.loop.start = lambda *arguments: writes.append(start(*arguments)) or writes[-1]
    holder.node.write_owed(0.1)
    assert "is not saved: the storage took nothing" in holder.said[0] and not (held.path / ckpt.MANIFEST).exists()
    storage.gate.set()
    writes[0].exception(DEADLINE)  # or a later test would count it among the stalled ones
