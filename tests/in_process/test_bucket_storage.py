"""What a bucket adds to the storage's contract: lost and late requests, large objects, and secrets in replies."""

import dataclasses
import errno
import random
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import obstore
import pytest

from safelaunch import checkpoint as ckpt
from safelaunch import reading
from safelaunch.errors import StorageError
from safelaunch.launcher.bucket import connection, sending, uploading
from safelaunch.launcher.bucket import storage as bucket_storage
from safelaunch.locations import MisplacedError
from safelaunch.storage import SizedParts
from safelaunch.transfer import Transfer

MIB = 1 << 20
LARGE = random.Random(0).randbytes(20 * MIB + 5)


def in_parts(data=LARGE):
    return SizedParts((data[start : start + MIB] for start in range(0, len(data), MIB)), len(data))


def is_part(request):
    return "partNumber" in request.query


def completes(request):
    return request.method == "POST" and "uploadId" in request.query


@pytest.fixture
def storage(bucket, proxy):
    return bucket.through(proxy).storage()


@pytest.fixture
def direct(bucket):
    """Someone else, whose requests all get through."""
    return bucket.storage()


@pytest.fixture
def path(bucket):
    return bucket.path / "a b+é%"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(reading, "RETRY_SECONDS", 0)
    monkeypatch.setattr(connection, "PART_RETRIES", 0)


def after_first_write(proxy, fault, meanwhile):
    """The first write meets `fault`, and `meanwhile` happens before its client's next request."""
    steps = iter([lambda: fault, lambda: meanwhile() and None])
    proxy.rule = lambda request: next(steps, lambda: None)() if request.writes or proxy.struck else None


@pytest.mark.parametrize("data", [b"", b"same"])
@pytest.mark.parametrize("fault", ["lost", "lost as 500", "409", "reset"])
def test_a_claim_is_won_or_lost_whatever_becomes_of_its_reply(storage, direct, proxy, path, fault, data):
    proxy.once(fault, lambda request: request.writes)
    storage.put_if_absent(path, [data])
    assert direct.get(path) == data

    proxy.once(fault, lambda request: request.writes)
    direct.put_if_absent(theirs := path.with_name("theirs"), [data])
    with pytest.raises(FileExistsError):
        storage.put_if_absent(theirs, [data])
    assert proxy.struck[fault] == 2


def test_a_repeated_put_does_not_undo_a_later_one(storage, direct, proxy, path):
    direct.put(path, b"old")
    after_first_write(proxy, "lost", lambda: direct.put(path, b"later"))
    storage.put(path, b"ours")
    assert direct.get(path) == b"later"


def test_a_repeated_delete_spares_what_was_created_since(storage, direct, proxy, path):
    direct.put(path, b"a pin")
    after_first_write(proxy, "lost", lambda: direct.put_if_absent(path, [b"a pin"]))
    storage.delete(path)
    assert direct.exists(path)


def test_a_put_that_arrives_long_after_it_was_given_up_changes_nothing(bucket, direct, proxy, path, monkeypatch):
    monkeypatch.setattr(connection, "ANSWER_SECONDS", 0.5)
    storage = bucket.through(proxy).storage()
    direct.put(path, b"old")
    proxy.once("hang", lambda request: request.writes)
    storage.put(path, b"first")
    storage.put(path, b"second")
    proxy.await_fault("hang")
    proxy.heal()
    proxy.await_idle()
    assert direct.get(path) == b"second"


def test_a_broken_read_goes_on_where_it_was_and_never_mixes_two_versions(storage, direct, proxy, path):
    direct.put(path, old := LARGE[: 8 * MIB])
    proxy.once("cut", lambda request: True)
    assert storage.get(path, 3) == old[3:]

    steps = iter([lambda: "cut", lambda: direct.put(path, old[::-1])])
    proxy.rule = lambda request: next(steps, lambda: None)()
    assert storage.get(path) == old[::-1]


@pytest.mark.parametrize("fault", ["500", "503", "reset", "403"])
def test_an_outage_is_an_error_that_shows_no_secret_and_never_passes_for_absence(bucket, proxy, path, impatient, fault):
    with pytest.MonkeyPatch.context() as patch:
        bucket.through(proxy).give_to(patch)
        patch.setenv("AWS_SESSION_TOKEN", "the-session-token")
        storage = bucket_storage.BucketStorage("s3", bucket.bucket)
        proxy.outage(fault)
        reads = [storage.get, storage.exists, storage.list, lambda path: next(storage.blocks(path))]
        writes = [storage.delete, storage.put_if_absent, lambda path: storage.put_whole(path, [bytes(MIB)])]
        for use in reads + writes:
            with pytest.raises(StorageError if use in reads else OSError) as caught:
                use(path)
            assert not isinstance(caught.value, FileNotFoundError | FileExistsError) and str(path) in str(caught.value)
            error, shown = caught.value, "".join(traceback.format_exception(caught.value))
            while error is not None:
                error, shown = error.__context__, shown + str(error)
            assert not [secret for secret in (bucket.key, "the-session-token", "Signature=") if secret in shown]


@pytest.mark.slow
def test_a_listing_of_more_than_a_thousand_names(bucket, storage, proxy):
    names = [*(f"file-{n}" for n in range(1001)), *(f"folder-{n}/" for n in range(50))]
    client = bucket.client()
    for name in names:
        client.put(f"many/{name}{'inner' * name.endswith('/')}", b"")
    proxy.once("503", lambda request: "continuation-token" in request.query)
    assert sorted(storage.list(bucket.path / "many")) == sorted(names) and proxy.struck["503"] == 1
    proxy.once("page", lambda request: "continuation-token" in request.query)
    assert sorted(storage.list(bucket.path / "many")) == sorted(names) and proxy.struck["page"] == 1


@pytest.mark.parametrize(("fault", "wanted"), [("reset", is_part), ("lost", completes), ("500", completes)])
def test_a_large_object_gets_through_a_fault(storage, direct, proxy, path, fault, wanted):
    proxy.once(fault, wanted)
    (transfer := Transfer()).run(lambda: storage.put_if_absent(path, in_parts()))
    assert proxy.struck[fault] == 1 and len(LARGE) <= transfer.take_moved() < len(LARGE) + 1000
    proxy.once("cut", lambda request: request.method == "GET")
    assert b"".join(storage.blocks(path)) == LARGE
    for put in (storage.put_if_absent, storage.put_whole):
        with pytest.raises(FileExistsError):
            put(path, in_parts(LARGE[::-1]))
    assert direct.get(path, 0, 9) == LARGE[:9]


def test_of_two_who_put_a_large_object_if_absent_one_wins(storage, direct, path):
    def parts():
        yield LARGE
        with pytest.raises(FileExistsError):
            direct.put_if_absent(path, [LARGE[::-1]])

    storage.put_if_absent(path, parts())
    assert direct.get(path) == LARGE


@pytest.mark.slow
@pytest.mark.parametrize("put", ["put_if_absent", "put_whole"])
@pytest.mark.parametrize("failure", ["source", "given up", "part", "last part", "stall"])
def test_a_failed_upload_leaves_nothing(bucket, storage, direct, proxy, path, monkeypatch, put, failure):
    transfer = Transfer()

    def parts():
        yield from in_parts()
        assert direct.open_uploads.of(path.key)
        if failure == "source":
            raise KeyError("the caller's own")
        if failure == "given up":
            transfer.give_up()

    monkeypatch.setattr(connection, "PART_RETRIES", 1)
    wanted = {"part": "partNumber=1", "last part": "partNumber=3", "stall": "partNumber"}.get(failure, "none")

    def strike():
        if failure != "stall":
            return "500"
        monkeypatch.setattr(sending, "STALL_SECONDS", 0.5)
        return "hang"

    proxy.rule = lambda request: strike() if wanted in request.query else None
    with pytest.raises(KeyError if failure == "source" else OSError) as caught:
        transfer.run(lambda: getattr(storage, put)(path, SizedParts(parts(), len(LARGE))))
    number = {"source": None, "given up": errno.ECANCELED, "stall": errno.ETIMEDOUT}.get(failure, errno.EIO)
    assert getattr(caught.value, "errno", None) == number
    assert direct.open_uploads.below(bucket.prefix) == []
    assert bucket.names() == [] or (failure == "stall" and put == "put_if_absent" and not direct.size(path))


@pytest.mark.slow
def test_a_failed_upload_spares_another_writers_of_the_same_object(bucket, storage, direct, proxy, path, impatient):
    def parts():
        yield LARGE
        proxy.rule = lambda request: "500" if is_part(request) else None
        with pytest.raises(OSError, match="status 500"):
            ThreadPoolExecutor(1).submit(storage.put_whole, path, in_parts()).result()

    direct.put_whole(path, parts())
    assert direct.get(path) == LARGE


@pytest.mark.slow
def test_a_transfer_that_moves_is_never_too_long(bucket, proxy, path, monkeypatch):
    """Each part takes several times as long as a stall may. What the kernel's buffers hold takes much less."""
    monkeypatch.setattr(sending, "STALL_SECONDS", 8)
    monkeypatch.setattr(connection, "ANSWER_SECONDS", 8)
    monkeypatch.setattr(uploading, "PART_BYTES", 40 * MIB)
    storage, data, moves = bucket.through(proxy).storage(), LARGE * 2, []
    proxy.bytes_per_second = 2 * MIB
    proxy.outage("slow")
    Transfer(lambda transfer: moves.append(transfer.take_moved())).run(lambda: storage.put_whole(path, [data]))
    assert moves.count(1) > 5
    before = len(proxy.requests)
    assert storage.get(path, 0, 20 * MIB) == data[: 20 * MIB] and len(proxy.requests) == before + 1


@pytest.mark.slow
def test_uploads_share_one_bound_on_memory(storage, proxy, path, monkeypatch):
    monkeypatch.setattr(uploading, "MEMORY_BYTES", 24 * MIB)
    monkeypatch.setattr(uploading, "_MEMORY", uploading.Allowance(24 * MIB))
    counts, held, lock = [0, 0], [], threading.Lock()

    def parts():
        for _ in range(48):
            with lock:
                counts[0] += MIB
                held.append(counts[0] - counts[1])
            yield bytes(MIB)

    def note_sent(request):
        with lock:
            counts[1] += len(request.body) * is_part(request)

    proxy.rule = note_sent
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: storage.put_whole(path / f"{n}", SizedParts(parts(), 48 * MIB)), range(4)))
    assert max(held) <= (24 + 3 * 2) * MIB and counts[0] == 4 * 48 * MIB


@pytest.mark.parametrize("nbytes", [1, 40 << 30, 1 << 40, 5 << 40])
def test_parts_grow_with_the_object(nbytes):
    assert 5 * MIB <= (part := uploading.part_size(nbytes)) <= 4000 * MIB and part * 10_000 >= 2 * nbytes


@pytest.mark.slow
def test_a_link_is_the_servers_copy_up_to_its_limit(storage, direct, proxy, path, monkeypatch):
    direct.put_whole(path, [LARGE])
    for copy in (storage.link, storage.clone):
        copy(path, target := path.with_name(copy.__name__))
        assert direct.get(target) == LARGE
        with pytest.raises(FileExistsError):
            copy(path, target)
        with pytest.raises(FileNotFoundError):
            copy(path.with_name("none"), path.with_name("other"))
    assert "GET" not in {method for method, key, _ in proxy.requests if key.endswith(path.name)}

    monkeypatch.setattr(bucket_storage, "LARGEST_COPY", len(LARGE) - 1)
    with pytest.raises(OSError, match="cannot copy"):
        storage.clone(path, target := path.with_name("huge"))
    storage.link(path, target)
    direct.delete(path)
    assert direct.get(target) == LARGE


def test_a_late_writer_does_not_make_a_removed_checkpoint_look_damaged(bucket, direct):
    folder = ckpt.Folder.new(bucket.path / "checkpoints", 1, 0, 1)
    direct.begin(manifest := folder.path / ckpt.MANIFEST)
    writer = obstore.open_writer(bucket.client(), f"checkpoints/{folder.name}/killed", buffer_size=5 * MIB)
    writer.write(LARGE[: 6 * MIB])
    assert direct.open_uploads.below(bucket.prefix)
    direct.remove_folder(manifest)
    assert direct.open_uploads.below(bucket.prefix) == []
    with pytest.raises(FileNotFoundError):
        direct.put_if_absent(folder.path / "__0_0.distcp", [b"late"])
    assert folder.unpublished(direct)


def test_uploads_are_found_at_the_top_of_a_bucket(bucket, direct):
    top = dataclasses.replace(bucket, prefix=bucket.prefix.split("/")[0])
    (writer := obstore.open_writer(top.client(), "a+b &c", buffer_size=5 * MIB)).write(LARGE[: 6 * MIB])
    assert [upload.key for upload in direct.open_uploads.below(top.prefix)] == [f"{top.prefix}/a+b &c"]
    assert direct.open_uploads.below(top.prefix[:-1]) == []
    direct.open_uploads.abort(direct.open_uploads.of(f"{top.prefix}/a+b &c"))
    assert direct.open_uploads.below(top.prefix) == [] and not writer.closed()


def test_a_path_of_another_place_is_a_bug(direct, tmp_path, bucket):
    for path in (tmp_path, type(bucket.path)("s3://other/run")):
        with pytest.raises(MisplacedError):
            direct.exists(path)
