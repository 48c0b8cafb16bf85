"""A restore through the three tiers, with bytes flipped in each tier and in each kind of file."""

import json
import os
import random
import shutil
import socket
from types import SimpleNamespace

import pytest
import torch
from support.in_process_job import InProcessJob
from support.launching import open_files
from torch import nn

from safelaunch import checkpoint as ckpt
from safelaunch import messages as m
from safelaunch.block_sums import BLOCK_BYTES, FileSums, body_bytes
from safelaunch.borrowing import Borrow, Lent, NotWhole, Whereabouts
from safelaunch.errors import DamagedError
from safelaunch.handlers.control import link, remarks, restore_storage, restoring
from safelaunch.handlers.control.memory_tiers import Borrower
from safelaunch.launcher.bulk.server import BulkServer
from safelaunch.launcher.bulk.shelves import peer_shelves
from safelaunch.launcher.memory.held_files import HeldFiles
from safelaunch.launcher.protocol.membership import Node
from safelaunch.reader import Reader
from safelaunch.tiers import CheckpointFiles

KINDS = ["__0_*", "still-*", ckpt.SMALL_STATE, ckpt.CATALOG, ckpt.MANIFEST]
PLACES = ["its agent's memory", "the memory of peer", "the storage"]


class ParkedError(BaseException):
    pass


def build():
    return nn.Sequential(nn.Linear(400, 400).requires_grad_(False), nn.Linear(400, 500))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Two checkpoints whose files have the same names and sizes, and the state of the second."""
    job, model, folders = InProcessJob(tmp_path_factory.mktemp("run")), build(), []
    guard, optimizer = job.protect(model=model), torch.optim.SGD(model[1].parameters(), 0.1)
    for step in range(1, 5):
        model(torch.ones(400)).sum().backward()
        optimizer.step()
        guard.commit()
        folders.append(job.save(step))
    return SimpleNamespace(folder=folders[-1], before=folders[-2], state=model.state_dict())


@pytest.fixture(scope="module")
def peer():
    listener, found = socket.create_server(("127.0.0.1", 0)), SimpleNamespace(held=None)
    found.node = Node("peer", "peer", address="127.0.0.1", secret="secret", data_port=listener.getsockname()[1])
    BulkServer(listener, found.node.secret, lambda *key: found.held.find(*key), 60)
    return found


class Tiers:
    """A rank whose agent and peer hold the checkpoint, which is on the storage too. `files` has each tier's bytes."""

    def __init__(self, saved, peer, directory):
        self.folder, self.said, self.rank = directory / saved.folder.name, [], 0
        self.files = [{path.name: path.read_bytes() for path in saved.folder.iterdir()} for _ in PLACES]
        self.borrower, self.end = Borrower(self.send), SimpleNamespace(fail=self.said.append, park=self._park)
        self._saved, self._peer = saved, peer

    def name(self, pattern):
        return next(self._saved.folder.glob(pattern)).name

    def flip(self, tier, name, position):
        data = bytearray(self.files[tier][name])
        data[position] ^= 1
        self.files[tier][name] = bytes(data)

    def lay_out(self):
        self._held, self._peer.held = HeldFiles(lambda: 1 << 40), HeldFiles(lambda: 1 << 40)
        for held, files in zip((self._held, self._peer.held), self.files, strict=False):
            for name, data in files.items():
                held.put(self.folder / name, data)
        for name, data in self.files[2].items():
            self.folder.mkdir(exist_ok=True)
            (self.folder / name).write_bytes(data)

    def restore(self):
        """Whether it came to its end, with the state as it was saved."""
        self.lay_out()
        try:
            InProcessJob(self.folder.parent, self.folder).protect(model=(model := build()))
        except ParkedError:
            return False
        torch.testing.assert_close(model.state_dict(), self._saved.state, rtol=0, atol=0)
        return True

    def send(self, message):
        if not isinstance(message, Borrow):
            return self.said.append(message)
        shelves = peer_shelves(message.checkpoint, {name: [self._peer.node] for name in self.files[1]}, "", 60)
        where = Whereabouts(message.checkpoint, (self._saved.folder / ckpt.MANIFEST).stat().st_size, shelves)
        file = self._held.find(message.checkpoint, message.file)
        self.borrower.hear(Lent(message.number, file is not None, where), file and os.dup(file.descriptor))

    def _park(self):
        raise ParkedError

    def fallbacks(self, name, wrong, right):
        text = f"{name} of {self.folder.name} has wrong bytes in {{}}, so they were read from {PLACES[right]}"
        return [m.Remark(text.format(PLACES[tier])) for tier in wrong]


@pytest.fixture
def tiers(saved, peer, tmp_path, monkeypatch):
    monkeypatch.setattr(link, "_link", found := Tiers(saved, peer, tmp_path))
    monkeypatch.setattr(remarks, "_remarks", set())
    return found


@pytest.mark.parametrize("only", range(3))
def test_each_tier_is_enough(tiers, only):
    tiers.files = [files if tier == only else {} for tier, files in enumerate(tiers.files)]
    assert tiers.restore() and not tiers.said


def test_a_restore_from_memory_touches_no_storage_and_keeps_no_descriptor(tiers, monkeypatch):
    def held():
        return len(open_files("safelaunch-held"))

    monkeypatch.setattr(restore_storage.STORAGE, "_open", lambda path, *_: pytest.fail(f"{path} was opened"))
    del tiers.files[0][ckpt.SMALL_STATE]
    tiers.lay_out()
    before = held()
    with restoring.to_restore(tiers.folder, 0) as reader:
        assert reader.record(0).step == 4 and held() > before
    assert reader.read("model.1.weight").shape == (500, 400) and held() <= before


@pytest.mark.parametrize("position", [0.5, 0.99999], ids=["middle", "table"])
@pytest.mark.parametrize("spoilt", [1, 2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_a_flipped_byte_falls_back_to_the_next_tier_and_at_last_ends_the_rank(tiers, kind, spoilt, position):
    name = tiers.name(kind)
    for tier in range(spoilt):
        tiers.flip(tier, name, int(position * len(tiers.files[tier][name])) - 4)
    if spoilt < 3:
        assert tiers.restore() and tiers.said == tiers.fallbacks(name, range(spoilt), spoilt)
    else:
        assert not tiers.restore() and [(type(said), said.checkpoint) for said in tiers.said] == [
            (NotWhole, tiers.folder.name)
        ]
        assert tiers.said[0].reason.startswith(name)


def test_a_byte_that_is_wrong_only_once_is_reported_too(tiers, monkeypatch):
    """A network that flips bytes does so in the gradients as well."""
    name, sendfile = tiers.name("__0_*"), os.sendfile

    def flip_once(target, source, offset, nbytes):
        monkeypatch.setattr(os, "sendfile", sendfile)
        return os.write(target, bytes([os.pread(source, 1, offset)[0] ^ 1]))

    del tiers.files[0][name]
    monkeypatch.setattr(os, "sendfile", flip_once)
    text = f"wrong bytes of {name} of {tiers.folder.name} came from {PLACES[1]}, and were right when read again"
    assert tiers.restore() and tiers.said == [m.Remark(text)]


def test_copies_that_are_damaged_in_different_blocks_make_a_whole_one(tiers):
    for tier in range(3):
        for block in {2, 3, 4} - {2 + tier}:
            tiers.flip(tier, tiers.name("__0_*"), block * BLOCK_BYTES)
    assert tiers.restore()


@pytest.mark.parametrize("kind", [KINDS[0], ckpt.SMALL_STATE])
def test_a_whole_file_of_another_checkpoint_does_not_pass(tiers, saved, kind):
    other = (saved.before / (name := tiers.name(kind))).read_bytes()
    assert len(other) == len(tiers.files[0][name])
    tiers.files[0][name] = tiers.files[1][name] = other
    assert tiers.restore() and tiers.said == tiers.fallbacks(name, [0, 1], 2)
    tiers.files[2][name] = other
    assert not tiers.restore()


@pytest.mark.parametrize("kind", KINDS)
def test_a_short_or_missing_file_falls_back_too(tiers, kind):
    name = tiers.name(kind)
    tiers.files[0][name] = tiers.files[0][name][:-9]
    del tiers.files[1][name]
    assert tiers.restore()
    tiers.files[2][name] = tiers.files[0][name]
    assert not tiers.restore()


def test_an_export_gets_an_error_and_does_not_end_the_rank(tiers):
    for tier in range(3):
        tiers.flip(tier, tiers.name("__0_*"), 5 * BLOCK_BYTES)
    tiers.lay_out()
    with pytest.raises(DamagedError, match="does not match"), restoring.to_export(tiers.folder, 0) as reader:
        reader.read("model.1.weight")
    assert not tiers.said


def test_each_byte_is_read_once_and_only_the_rows_that_are_wanted(saved):
    with Reader(saved.folder, 0) as reader:
        reader.record(0)
        for key in filter(reader.entry, (f"model.{key}" for key in saved.state)):
            reader.read(key)
        needed = [entry for name, entry in reader.manifest.files.items() if entry.table]
        assert reader.manifest.has_block_sums and reader.bytes_read == sum(map(body_bytes, needed))
    with Reader(saved.folder, 0) as reader:
        reader.read_into("model.1.weight", rows := torch.empty(100, 400), (200, 0))
        assert torch.equal(rows, saved.state["1.weight"][200:300])
        assert reader.bytes_read < rows.nbytes + 2 * BLOCK_BYTES


def test_the_catalog_is_still_lines_of_json(saved):
    assert [type(json.loads(line)) for line in (saved.folder / ckpt.CATALOG).open()] == [dict, dict, str]


@pytest.mark.parametrize("size", [0, 1, BLOCK_BYTES - 1, BLOCK_BYTES, BLOCK_BYTES + 1, 9 * BLOCK_BYTES + 17])
def test_any_range_is_given_back_or_refused_however_the_file_was_written(saved, tmp_path, size):
    chance, sums = random.Random(size), FileSums()
    data, cuts = chance.randbytes(size), sorted(chance.randint(0, size) for _ in range(4))
    for start, end in zip([0, *cuts], [*cuts, size], strict=True):
        sums.add(data[start:end])
    (path := tmp_path / "file").write_bytes(whole := data + sums.finish())
    assert (sums.entry.size, sums.entry.checksum, body_bytes(sums.entry)) == (len(whole), ckpt.checksum([whole]), size)
    shutil.copy(saved.folder / ckpt.MANIFEST, tmp_path)

    def read(start, end):
        (files := CheckpointFiles(tmp_path)).manifest.files["file"] = sums.entry
        files.close()
        return files.get(path, start, end - start)

    for _ in range(20 if size else 0):
        start, flipped, last = sorted(chance.randrange(size) for _ in range(3))
        path.write_bytes(whole)
        assert read(start, last + 1) == data[start : last + 1]
        path.write_bytes(whole[:flipped] + bytes([whole[flipped] ^ 1]) + whole[flipped + 1 :])
        with pytest.raises(DamagedError):
            read(start, last + 1)
