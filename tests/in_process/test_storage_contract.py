"""What every kind of storage promises, on a folder, a bucket, a bucket that keeps failing, and a stand-in."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.storages import on_storages

from safelaunch.folder_storage import FILE_SYSTEM
from safelaunch.locations import BucketPath
from safelaunch.storage import names_in

pytestmark = on_storages("folder", "memory", "bucket", "faulty")


@pytest.fixture
def storage(site):
    return site[0]


@pytest.fixture
def root(site):
    return site[1]


def objects_below(storage, folder):
    """A bucket's server may go on listing a folder that has become empty. A file system must not."""
    names = names_in(storage, folder)
    return [name for name in names if storage is FILE_SYSTEM or name[-1] != "/" or names_in(storage, folder / name)]


@pytest.fixture
def manifest(storage, root):
    """The manifest of a folder that has been begun."""
    storage.begin(path := root / "all/one/manifest")
    return path


def test_put_creates_and_replaces(storage, root):
    for data in (b"the first", b"next"):
        storage.put(path := root / "a/b/c", data)
        assert (storage.get(path), storage.size(path), storage.list(path.parent)) == (data, len(data), ["c"])


def test_of_those_who_race_to_put_if_absent_one_wins(storage, root):
    storage.make_folder(root / "a")
    start = threading.Barrier(racers := 3 if isinstance(root, BucketPath) else 8)  # SeaweedFS makes each wait 2 s

    def race(number):
        start.wait()
        try:
            storage.put_if_absent(root / "a/b", [b"from ", b"%d" % number])
        except FileExistsError:
            return False
        return True

    with ThreadPoolExecutor(racers) as pool:
        won = list(pool.map(race, range(racers)))
    assert won.count(True) == 1 and storage.get(root / "a/b") == b"from %d" % won.index(True)


def test_put_whole_shows_nothing_before_its_last_part_and_replaces_nothing(storage, manifest):
    def parts(ending):
        yield bytes(1 << 20)
        assert path.name not in names_in(storage, path.parent)
        yield ending()

    path, before = manifest.with_name("data"), storage.list(manifest.parent)
    with pytest.raises(ZeroDivisionError):
        storage.put_whole(path, parts(lambda: 1 / 0))
    assert storage.list(path.parent) == before
    storage.put_whole(path, parts(lambda: b"end"))
    with pytest.raises(FileExistsError):
        storage.put_whole(path, [b"other"])
    assert storage.get(path, 1 << 20) == b"end" and sorted(storage.list(path.parent)) == sorted([*before, "data"])


@pytest.mark.parametrize(
    ("start", "length", "expected"),
    [(0, None, b"012345"), (2, None, b"2345"), (2, 3, b"234"), (4, 9, b"45"), (2, 0, b""), (9, 1, b"")],
)
def test_a_ranged_get(storage, root, start, length, expected):
    storage.put(root / "a", b"012345")
    assert storage.get(root / "a", start, length) == expected


def test_a_large_object_goes_in_as_parts_and_comes_out_as_blocks(storage, root):
    parts = [random.Random(n).randbytes(n) for n in (3, 0, 200_000, 200_001, 5, 9_000_000, 7)]
    storage.put_if_absent(root / "a", parts)
    blocks = [bytes(block) for block in storage.blocks(root / "a")]
    assert len(blocks) > 1 and b"".join(blocks) == b"".join(parts)


def test_a_listing_has_one_level_and_marks_folders(storage, root):
    for name in ("a/file", "a/folder/one", "a/folder/deep/two", "ab/other"):
        storage.put(root / name, b"")
    assert sorted(storage.list(root / "a")) == ["file", "folder/"]
    assert not names_in(storage, root / "a/file") and not names_in(storage, root / "b")


def test_what_is_deleted_is_not_found(storage, root):
    storage.put(path := root / "a", b"x")
    assert storage.exists(path)
    storage.delete(path)
    storage.delete(path)
    for use in (storage.get, storage.size, storage.list, lambda p: next(storage.blocks(p))):
        with pytest.raises(FileNotFoundError):
            use(path)
    assert not storage.exists(path)


def test_only_what_was_created_can_be_filled(storage, root):
    with pytest.raises(FileNotFoundError):
        storage.fill(path := root / "a", b"text")
    storage.put_if_absent(path)
    assert storage.get(path) == b""
    storage.fill(path, b"text")
    assert storage.get(path) == b"text"


def test_a_folder_is_begun_once_and_published_once(storage, manifest):
    assert storage.list(manifest.parent) == ["manifest.partial"]
    with pytest.raises(FileExistsError):
        storage.begin(manifest)
    storage.publish(manifest, b"first")
    with pytest.raises(FileExistsError):
        storage.publish(manifest, b"second")
    with pytest.raises(FileExistsError):
        storage.begin(manifest)
    assert (storage.list(manifest.parent), storage.get(manifest)) == (["manifest"], b"first")


def test_retracting_puts_the_mark_back(storage, manifest):
    storage.publish(manifest, b"text")
    for _ in range(2):
        storage.retract(manifest)
        assert storage.list(manifest.parent) == ["manifest.partial"]


def test_a_removed_folder_cannot_be_published(storage, manifest):
    storage.remove_folder(manifest)
    with pytest.raises(FileNotFoundError):
        storage.publish(manifest, b"late")
    assert not objects_below(storage, manifest.parent.parent)


def test_a_folder_that_is_not_empty_keeps_its_mark(storage, manifest):
    storage.put(manifest.with_name("notes"), b"")
    storage.remove_folder(manifest)
    assert sorted(storage.list(manifest.parent)) == ["manifest.partial", "notes"]


def test_a_writer_that_turns_up_during_the_removal_brings_the_mark_back(storage, manifest):
    class Overtaken(type(storage)):
        def delete(self, path):
            super().delete(path)
            self.put_if_absent(manifest.with_name("late"))

    overtaken = object.__new__(Overtaken)
    vars(overtaken).update(vars(storage))
    overtaken.remove_folder(manifest)
    assert sorted(storage.list(manifest.parent)) == ["late", "manifest.partial"]


def test_readers_share_a_folder_and_leave_it_free(storage, root):
    storage.begin(manifest := root / "all/one/manifest.json")
    storage.publish(manifest, b"{}")
    with storage.reading(manifest.parent), storage.reading(manifest.parent):
        if storage is FILE_SYSTEM:  # a bucket has no locks
            with pytest.raises(BlockingIOError), storage.removing(manifest.parent):
                pass
    with storage.removing(manifest.parent):
        storage.retract(manifest)
    storage.remove_folder(manifest)
    assert not objects_below(storage, manifest.parent.parent)
