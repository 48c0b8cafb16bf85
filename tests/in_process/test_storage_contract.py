"""What every kind of storage promises, on a folder and on a bucket's stand-in."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.memory_storage import MemoryStorage

from safelaunch.storage import FILE_SYSTEM, names_in


@pytest.fixture(params=["folder", "memory"])
def storage(request):
    return FILE_SYSTEM if request.param == "folder" else MemoryStorage()


@pytest.fixture
def manifest(storage, tmp_path):
    """The manifest of a folder that has been begun."""
    storage.begin(path := tmp_path / "all/one/manifest")
    return path


def test_put_creates_and_replaces(storage, tmp_path):
    for data in (b"the first", b"next"):
        storage.put(path := tmp_path / "a/b/c", data)
        assert (storage.get(path), storage.size(path), storage.list(path.parent)) == (data, len(data), ["c"])


def test_of_those_who_race_to_put_if_absent_one_wins(storage, tmp_path):
    storage.make_folder(tmp_path / "a")
    start = threading.Barrier(8)

    def race(number):
        start.wait()
        try:
            storage.put_if_absent(tmp_path / "a/b", [b"from ", b"%d" % number])
        except FileExistsError:
            return False
        return True

    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(race, range(8)))
    assert won.count(True) == 1 and storage.get(tmp_path / "a/b") == b"from %d" % won.index(True)


def test_put_whole_shows_nothing_before_its_last_part_and_replaces_nothing(storage, manifest):
    def parts(ending):
        yield bytes(1 << 20)
        assert path.name not in names_in(FILE_SYSTEM, path.parent)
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
def test_a_ranged_get(storage, tmp_path, start, length, expected):
    storage.put(tmp_path / "a", b"012345")
    assert storage.get(tmp_path / "a", start, length) == expected


def test_a_large_object_goes_in_as_parts_and_comes_out_as_blocks(storage, tmp_path):
    parts = [random.Random(n).randbytes(n) for n in (3, 0, 200_000, 200_001, 5, 9_000_000, 7)]
    storage.put_if_absent(tmp_path / "a", parts)
    blocks = [bytes(block) for block in storage.blocks(tmp_path / "a")]
    assert len(blocks) > 1 and b"".join(blocks) == b"".join(parts)


def test_a_listing_has_one_level_and_marks_folders(storage, tmp_path):
    for name in ("a/file", "a/folder/one", "a/folder/deep/two", "ab/other"):
        storage.put(tmp_path / name, b"")
    assert sorted(storage.list(tmp_path / "a")) == ["file", "folder/"]
    assert not names_in(storage, tmp_path / "a/file") and not names_in(storage, tmp_path / "b")


def test_what_is_deleted_is_not_found(storage, tmp_path):
    storage.put(path := tmp_path / "a", b"x")
    assert storage.exists(path)
    storage.delete(path)
    storage.delete(path)
    for use in (storage.get, storage.size, storage.list, lambda p: next(storage.blocks(p))):
        with pytest.raises(FileNotFoundError):
            use(path)
    assert not storage.exists(path)


def test_only_what_was_created_can_be_filled(storage, tmp_path):
    with pytest.raises(FileNotFoundError):
        storage.fill(path := tmp_path / "a", b"text")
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
    assert not names_in(storage, manifest.parent.parent)


def test_a_folder_that_is_not_empty_keeps_its_mark(storage, manifest):
    storage.put(manifest.with_name("notes"), b"")
    storage.remove_folder(manifest)
    assert sorted(storage.list(manifest.parent)) == ["manifest.partial", "notes"]


def test_a_writer_that_turns_up_during_the_removal_brings_the_mark_back(storage, manifest):
    class Overtaken(type(storage)):
        def delete(self, path):
            super().delete(path)
            self.put_if_absent(manifest.with_name("late"))

    overtaken = Overtaken()
    vars(overtaken).update(vars(storage))
    overtaken.remove_folder(manifest)
    assert sorted(storage.list(manifest.parent)) == ["late", "manifest.partial"]


def test_readers_share_a_folder_and_leave_it_free(storage, tmp_path):
    storage.begin(manifest := tmp_path / "all/one/manifest.json")
    storage.publish(manifest, b"{}")
    with storage.reading(manifest.parent), storage.reading(manifest.parent):
        if storage is FILE_SYSTEM:  # a bucket has no locks
            with pytest.raises(BlockingIOError), storage.removing(manifest.parent):
                pass
    with storage.removing(manifest.parent):
        storage.retract(manifest)
    storage.remove_folder(manifest)
    assert not names_in(storage, manifest.parent.parent)
