"""The run's lock in a bucket. The clock is the test's, and so is each renewal, unless a test says otherwise."""

import dataclasses
import time
import types

import obstore
import pytest
from support.network import DEADLINE

from safelaunch import reading
from safelaunch.errors import NodeError, UsageError
from safelaunch.launcher.bucket import lease
from safelaunch.launcher.bucket.lease import LEASE_SECONDS, LeaseWatch, RunLease
from safelaunch.launcher.storage.lock import DisplacedError


class Hosts:
    def __init__(self, place):
        self.place, self.now, self.alive, self.retaken = place, 0.0, [], []

    def take(self, job=None, proxy=None):
        place = self.place.through(proxy) if proxy else self.place
        return RunLease(place.storage(), place.path, job, self.retaken.append)

    def sleep(self, seconds):
        self.now += seconds
        for agent in self.alive:
            agent.confirm_afresh()


@pytest.fixture
def hosts(bucket, monkeypatch):
    hosts = Hosts(bucket)
    monkeypatch.setattr(lease, "_now", lambda: hosts.now)
    monkeypatch.setattr(lease, "time", types.SimpleNamespace(sleep=hosts.sleep))
    monkeypatch.setattr(lease, "_RELEASE_SECONDS", DEADLINE)
    monkeypatch.setattr(RunLease, "_keep", lambda self: None)
    return hosts


@pytest.mark.parametrize("job", [None, "first"])
def test_a_live_job_keeps_another_out_and_a_released_lock_is_taken_at_once(hosts, job):
    hosts.alive = [first := hosts.take(job)]
    with pytest.raises(UsageError, match=f"in use by another job .{job or 'process'}"):
        hosts.take()
    first.release()
    with pytest.raises(OSError, match="given up"):
        first.storage.put(hosts.place.path / "late", b"")
    before = hosts.now
    hosts.take("second")
    assert hosts.now == before


def test_a_dead_hosts_lock_is_waited_out_and_it_changes_nothing_more(hosts):
    stale, manifest = hosts.take(), hosts.place.path / "checkpoints/one/manifest.json"
    stale.storage.begin(manifest)
    hosts.take().release()
    assert LEASE_SECONDS <= hosts.now < LEASE_SECONDS + 2
    storage, before = stale.storage, hosts.place.names()
    for write in (
        stale.confirm,
        lambda: storage.publish(manifest, b"{}"),
        lambda: storage.retract(manifest),
        lambda: storage.remove_folder(manifest),
        lambda: storage.put_whole(manifest.with_name("data"), [bytes(20 << 20)]),
        lambda: storage.delete(manifest.with_name("manifest.json.partial")),
    ):
        with pytest.raises(DisplacedError, match="process"):
            write()
    assert hosts.place.names() == before


def test_a_write_that_is_being_retried_stops_when_the_lock_has_gone(hosts, proxy):
    stale = hosts.take(proxy=proxy)

    def taken_meanwhile(request):
        if request.writes and request.key.endswith("late"):
            proxy.rule = lambda request: None
            return hosts.take() and "503"

    proxy.rule = taken_meanwhile
    with pytest.raises(DisplacedError):
        stale.storage.put(hosts.place.path / "late", b"")
    assert "late" not in hosts.place.names()


def test_confirming_takes_no_request_and_an_outage_costs_nothing(hosts, proxy, monkeypatch):
    monkeypatch.setattr(reading, "RETRY_SECONDS", 0)
    held, before = hosts.take(proxy=proxy), len(proxy.requests)
    proxy.outage()
    for _ in range(20):
        hosts.sleep(0.5)
        held.confirm()
    assert len(proxy.requests) == before
    hosts.sleep(120)
    with pytest.raises(OSError) as caught:
        held.confirm()
    assert not isinstance(caught.value, DisplacedError)
    with pytest.raises(NodeError, match="cannot take the lock"):
        hosts.take(proxy=proxy)
    proxy.heal()
    held.storage.put(hosts.place.path / "file", b"")
    assert hosts.retaken == []


def test_a_jobs_agents_share_it_and_the_last_to_leave_releases_it(hosts, proxy):
    first, second = (hosts.take("job", proxy) for _ in range(2))
    watch = LeaseWatch(hosts.place.storage(), hosts.place.path)
    assert hosts.now == 0
    proxy.requests.clear()
    hosts.alive = [first, second]
    for _ in range(30):
        hosts.sleep(5)
    assert sum(method == "PUT" and key.endswith("lock") for method, key, _ in proxy.requests) <= 31
    first.release()
    assert watch.is_held()
    second.release()
    assert not watch.is_held() and hosts.place.names() == [".safelaunch-lock"]


def test_an_agent_that_was_killed_long_ago_does_not_keep_it(hosts, monkeypatch):
    monkeypatch.setenv(lease.LEASE_VARIABLE, "0.01")
    hosts.take("job")
    time.sleep(2.1)  # the server's clock is not ours to set
    hosts.take("job").release()
    assert not LeaseWatch(hosts.place.storage(), hosts.place.path).is_held()
    assert hosts.place.names() == [".safelaunch-lock"]


def test_a_watch_believes_in_a_lock_only_while_it_changes(hosts):
    watch = LeaseWatch(hosts.place.storage(), hosts.place.path)
    assert not watch.is_held()
    hosts.alive = [hosts.take()]
    assert all((hosts.sleep(20), watch.is_held())[1] for _ in range(3))
    hosts.alive = []
    assert [(hosts.sleep(20), watch.is_held())[1] for _ in range(2)] == [True, False]


@pytest.mark.parametrize("rival", [False, True])
def test_a_deleted_lock_is_taken_again_unless_another_job_is_quicker(hosts, rival):
    held, manifest = hosts.take(), hosts.place.path / "one/manifest.json"
    held.storage.begin(manifest)
    hosts.place.client().delete(".safelaunch-lock")
    if rival:
        hosts.take("quicker")
        with pytest.raises(DisplacedError, match="quicker"):
            held.storage.publish(manifest, b"{}")
    else:
        held.storage.publish(manifest, b"{}")
    assert hosts.retaken == [True] * (not rival)


def test_of_two_jobs_that_race_for_it_one_wins(hosts, proxy):
    def overtake(request):
        if request.writes and request.key.endswith("lock") and not hosts.alive:
            hosts.alive = [hosts.take("quicker")]

    proxy.rule = overtake
    with pytest.raises(UsageError, match="quicker"):
        hosts.take("slower", proxy)
    assert len(hosts.place.names(".safelaunch-agents")) == 1


def test_it_is_held_through_lost_replies(hosts, proxy):
    proxy.rate = 0.25
    hosts.alive = [hosts.take("job", proxy), hosts.take("job", proxy)]
    for _ in range(12):
        hosts.sleep(5)
    assert proxy.struck["lost"] and hosts.retaken == []


def test_a_killed_agents_uploads_go_with_its_lock_and_no_others_do(hosts):
    place, storage = hosts.place, hosts.place.storage()
    outside = dataclasses.replace(place, prefix=place.prefix + "-2")

    def begin(place, name):
        (writer := obstore.open_writer(place.client(), name, buffer_size=5 << 20)).write(bytes(6 << 20))
        return writer

    def left():
        return sorted(upload.key.split("/")[-1] for upload in storage.open_uploads.below(place.path.parent.key))

    hosts.take("dead")
    writers = [begin(place, "checkpoints/a/killed"), begin(place, "users"), begin(outside, "checkpoints/a/outside")]
    first = hosts.take("job")
    assert left() == ["outside", "users"]
    writers.append(begin(place, "checkpoints/a/live"))
    second = hosts.take("job")
    first.release()
    assert left() == ["live", "outside", "users"]
    second.release()
    assert left() == ["outside", "users"]


def test_it_renews_itself(bucket, proxy, monkeypatch):
    """On the real clock."""
    monkeypatch.setenv(lease.LEASE_VARIABLE, "1.5")
    held = RunLease(bucket.through(proxy).storage(), bucket.path, None, print)
    proxy.rule = lambda request: "lost" if request.writes and proxy.struck["lost"] < 2 else None
    proxy.await_fault("lost", 2)
    held.release()
