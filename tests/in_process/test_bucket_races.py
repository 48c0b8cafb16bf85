"""Writers of one checkpoint in a bucket that overlap, come late, or stand still."""

import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.launching import DEADLINE

from safelaunch import checkpoint as ckpt
from safelaunch.launcher.bucket import connection, manifests, uploading
from safelaunch.launcher.loop import Loop
from safelaunch.launcher.node import storage_relay
from safelaunch.launcher.storage.checkpoints import Checkpoints
from safelaunch.relay import RelayedStorage
from safelaunch.transfer import Transfer

LARGE = random.Random(0).randbytes(9 << 20)
DATA = "__0_0.distcp"


@pytest.fixture
def folder(bucket):
    return ckpt.Folder.new(bucket.path / "checkpoints", 1, 0, 1).path


@pytest.fixture
def pool(proxy):
    with ThreadPoolExecutor() as pool:
        yield pool
        proxy.heal()


def agent(place, folder):
    return Checkpoints(folder.parent, pytest.fail, place.storage())


def names(bucket):
    return {name.rpartition("/")[2] for name in bucket.names()}


def is_manifest(request):
    return request.method == "PUT" and request.key.endswith(ckpt.MANIFEST)


def test_a_node_that_begins_again_leaves_another_s_upload_alone(bucket, proxy, pool, folder):
    first, second = agent(bucket.through(proxy), folder), agent(bucket, folder)
    first.begin_again(folder)
    proxy.once("hang", lambda request: "partNumber" in request.query)
    upload = pool.submit(first.storage.put_whole, folder / DATA, [LARGE])
    proxy.await_fault("hang")
    second.begin_again(folder)
    proxy.heal()
    upload.result()
    assert second.storage.get(folder / DATA) == LARGE


def test_two_nodes_begin_at_once(bucket, proxy, pool, folder):
    proxy.once("hang", lambda request: request.writes)
    slower = pool.submit(agent(bucket.through(proxy), folder).begin_again, folder)
    proxy.await_fault("hang")
    agent(bucket, folder).begin_again(folder)
    proxy.heal()
    slower.result()
    assert names(bucket) == {ckpt.UNPUBLISHED}


def begun(place, folder):
    (checkpoints := agent(place, folder)).begin(folder)
    checkpoints.storage.put_if_absent(folder / DATA, [b"data"])
    return checkpoints


def test_files_stay_while_their_manifest_may_arrive(bucket, proxy, pool, folder, monkeypatch):
    begun(bucket, folder)
    monkeypatch.setattr(connection, "ANSWER_SECONDS", 1)
    checkpoints, transfer = agent(bucket.through(proxy), folder), Transfer()
    proxy.rule = lambda request: "hang" if is_manifest(request) else None
    publishing = pool.submit(transfer.run, lambda: checkpoints.storage.publish(folder / ckpt.MANIFEST, b"manifest"))
    proxy.await_fault("hang")
    transfer.give_up()
    for _ in ("while it is sent", "once the request has been given up"):
        with pytest.raises(BlockingIOError):
            checkpoints.discard(folder)
        assert "given up" in str(publishing.exception())
    proxy.heal()
    proxy.await_idle()
    assert names(bucket) >= {ckpt.MANIFEST, DATA}
    monkeypatch.setattr(manifests, "LATE_SECONDS", 0)
    checkpoints.discard(folder)
    assert not names(bucket)


def test_no_manifest_is_sent_once_a_removal_has_begun(bucket, proxy, pool, folder):
    checkpoints = begun(bucket.through(proxy), folder)
    proxy.once("hang", lambda request: request.method == "DELETE")
    removal = pool.submit(checkpoints.discard, folder)
    proxy.await_fault("hang")
    with pytest.raises(FileNotFoundError):
        checkpoints.storage.publish(folder / ckpt.MANIFEST, b"manifest")
    proxy.heal()
    removal.result()
    assert not names(bucket)


def test_a_manifest_that_comes_after_another_agent_s_removal_is_taken_back(bucket, proxy, pool, folder):
    checkpoints = begun(bucket.through(proxy), folder)
    proxy.once("hang", is_manifest)
    publishing = pool.submit(checkpoints.storage.publish, folder / ckpt.MANIFEST, b"manifest")
    proxy.await_fault("hang")
    agent(bucket, folder).discard(folder)
    proxy.heal()
    assert isinstance(publishing.exception(), FileNotFoundError) and names(bucket) == {ckpt.UNPUBLISHED}


def test_a_worker_that_stands_still_gives_its_upload_s_memory_back(bucket, pool, monkeypatch):
    monkeypatch.setattr(uploading, "_MEMORY", uploading.Allowance(1))  # one upload at a time
    monkeypatch.setattr(storage_relay, "SILENT_SECONDS", 1)
    storage, loop, ended = bucket.storage(), Loop(None), []
    relay = storage_relay.StorageRelay(loop, lambda _: storage, 1)
    (thread := threading.Thread(target=loop.until, args=(lambda: ended,))).start()
    try:
        with (
            contextlib.closing(RelayedStorage(relay.address).writer(bucket.path / "frozen")) as sink,
            pytest.raises(OSError, match=r"sent its agent nothing|has gone|reset by peer"),
        ):
            try:  # on a slow machine, it stands still in this write already
                sink.write(LARGE)  # more than the socket holds, so its upload has the memory
            finally:
                pool.submit(storage.put_whole, bucket.path / "other", [LARGE]).result(DEADLINE)
            sink.finish()
    finally:
        loop.post(lambda: ended.append(relay.close()))
        thread.join()
    assert "frozen" not in names(bucket) or not storage.size(bucket.path / "frozen")
