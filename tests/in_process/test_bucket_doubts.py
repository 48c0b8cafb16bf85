"""Replies that seem final and are not: a gateway's 404 or page, a credential service's hiccup, a late write."""

import contextlib

import pytest
from support.faulty_proxy import IMPOSTORS

from safelaunch import checkpoint as ckpt
from safelaunch import reading
from safelaunch.errors import NodeError, StorageError, UsageError
from safelaunch.launcher.bucket.check import check_bucket
from safelaunch.storage import names_in

PAGES = [name for name, (status, _) in IMPOSTORS.items() if status == 200]


@pytest.fixture
def storage(bucket, proxy):
    check_bucket(storage := bucket.through(proxy).storage(), bucket.path, writing=False)
    return storage


@pytest.fixture
def folder(bucket):
    """The run's one checkpoint."""
    folder = ckpt.Folder.new(bucket.path / "checkpoints", 1, 0, 1)
    for name in (".safelaunch-lock", f"checkpoints/{folder.name}/{ckpt.MANIFEST}"):
        bucket.client().put(name, b"{}")
    return folder


@contextlib.contextmanager
def impatience():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "RETRY_SECONDS", 0)
        yield


def strike(proxy, fault, times, wanted=lambda request: True):
    left = iter([fault] * times)
    proxy.rule = lambda request: next(left, None) if wanted(request) else None


def lists(request):
    return "list-type" in request.query


@pytest.mark.parametrize("fault", ["bare 404", "page"])
def test_a_gateway_s_reply_is_an_outage(storage, proxy, folder, fault):
    manifest = folder.path / ckpt.MANIFEST
    for read, right in (
        (storage.get, b"{}"),
        (storage.size, 2),
        (lambda _: storage.list(folder.path), [ckpt.MANIFEST]),
    ):
        strike(proxy, fault, 3)
        assert read(manifest) == right
        proxy.outage(fault)
        with impatience(), pytest.raises(StorageError, match="not a bucket's server"):
            read(manifest)
        proxy.heal()


@pytest.mark.parametrize("method", ["HEAD", "DELETE"])
def test_a_bare_404_does_not_pass_for_a_deletion(bucket, storage, proxy, folder, method):
    strike(proxy, "bare 404", 1, lambda request: request.method == method)
    storage.delete(folder.path / ckpt.MANIFEST)
    assert bucket.names("checkpoints") == [] and not storage.exists(folder.path / ckpt.MANIFEST)


@pytest.mark.parametrize("fault", PAGES)
def test_a_bad_listing_is_no_empty_run(bucket, storage, proxy, folder, fault):
    reads = {
        lambda: ckpt.list_folders(folder.path.parent, storage): [folder],
        lambda: folder.unpublished(storage): False,
        lambda: len(storage.list(bucket.path)): 2,
    }
    for read, right in reads.items():
        for times in (1, 2, 4):
            strike(proxy, fault, times, lists)
            assert read() == right
        proxy.rule = lambda request: fault if lists(request) else None
        with impatience(), pytest.raises(StorageError):
            read()
    proxy.rule, before = lambda request: None, len(proxy.requests)
    assert names_in(storage, bucket.path / "pins") == () and len(proxy.requests) == before + 2


@pytest.mark.parametrize("fault", IMPOSTORS)
def test_no_web_server_passes_for_a_bucket(bucket, proxy, fault):
    proxy.outage(fault)
    with impatience(), pytest.raises(NodeError, match="not a bucket's server"):
        check_bucket(bucket.through(proxy).storage(), bucket.path, writing=False)


def test_a_credential_service_s_hiccup_is_an_outage(bucket, proxy):
    """The client has keys. A request for credentials is known by its path, so one for this object stands in."""
    storage, path = bucket.through(proxy).storage(), bucket.path / "latest/api/token"
    bucket.client().put("latest/api/token", b"token")
    proxy.outage("reset")
    with pytest.raises(StorageError, match="has no credentials"):
        storage.get(path)
    for status in ("429", "503"):
        proxy.outage(status)
        with impatience(), pytest.raises(StorageError, match=f"gives credentials answers with status {status}"):
            storage.get(path)
    proxy.heal()
    for fault in ("503", "reset"):  # the second only once a request has succeeded
        strike(proxy, fault, 4)
        assert storage.get(path) == b"token"


@pytest.mark.parametrize(("fault", "kind"), [("429", NodeError), ("500", NodeError), ("reset", UsageError)])
def test_at_launch_a_credential_service_that_fails_is_the_node_s_fault(bucket, proxy, fault, kind):
    def as_asked_for(request):
        return None if lists(request) else fault

    proxy.rule = as_asked_for
    with impatience(), pytest.raises(kind, match="credentials"):
        check_bucket(bucket.through(proxy).storage(), bucket.path / "latest/meta-data")


@pytest.mark.parametrize("fault", [None, "reset"])
@pytest.mark.parametrize("late", ["put", "delete"])
def test_a_put_outlives_a_late_write_that_comes_after_its_look(bucket, storage, proxy, late, fault):
    path, held = bucket.path / "segment", []
    storage.put(path, b"old")
    proxy.rule = lambda request: (held.append(request) or "reset") if request.writes else None
    with impatience(), pytest.raises(OSError, match="broke"):
        storage.put(path, b"short") if late == "put" else storage.delete(path)

    def arrive_first(request):
        if request.writes and held:
            assert proxy.forward(first := held.pop(), f"/{first.key}", False)[0] < 300
            return fault

    proxy.rule = arrive_first
    storage.put(path, b"short and more")
    assert not held and bucket.read("segment") == b"short and more"
