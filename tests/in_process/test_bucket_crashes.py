"""A kill between any two requests of a run, or a failure of any, loses nothing that was reported as saved."""

import itertools
import threading

import pytest
from support.faulty_proxy import FaultyProxy
from support.run_life import Life, Reported, next_launch_flaw

from safelaunch import checkpoint as ckpt
from safelaunch import reading
from safelaunch.errors import DamagedError, FatalError
from safelaunch.handlers.state import committed
from safelaunch.launcher.bucket.storage import BucketStorage
from safelaunch.launcher.storage.checkpoints import Checkpoints
from safelaunch.launcher.storage.opening import storage_for
from safelaunch.launcher.storage.rundir import release_leases

pytestmark = pytest.mark.slow


class Onlooker:
    """Before each write reaches the server, it does what a launch would if the job had been killed there."""

    def __init__(self, bucket):
        self.storage, self.reported = bucket.storage(), Reported(bucket.path)
        self.looks, self.flaws, self._alone = 0, [], threading.Lock()

    def promise(self, reported):
        self.reported = reported

    def look(self):
        self.looks += 1
        try:
            self.flaws += filter(None, [next_launch_flaw(self.storage, self.reported)])
        except Exception as error:  # on the proxy's thread it would pass for a broken connection
            self.flaws.append(repr(error))

    def watch(self, proxy):
        forward = proxy.forward

        def forward_after_a_look(request, *arguments):
            with self._alone:
                if request.writes and "/.safelaunch-" not in request.key:
                    self.look()
                return forward(request, *arguments)

        proxy.forward = forward_after_a_look


@pytest.fixture
def proxy(bucket, monkeypatch, tmp_path):
    """The ranks are in this process, and so write through its client."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(committed, "RelayedStorage", lambda address: storage_for(bucket.path))
    with FaultyProxy(bucket) as proxy:
        bucket.through(proxy).give_to(monkeypatch)
        yield proxy
        release_leases()


@pytest.mark.parametrize("rate", [0, 0.2])
def test_a_kill_between_any_two_requests(bucket, proxy, rate):
    (onlooker := Onlooker(bucket)).watch(proxy)
    proxy.rate = rate
    last = Life(onlooker, bucket.path).train()
    fork = Life(onlooker, bucket.path.with_name("fork"))
    fork.fork(last)
    fork.checkpoints.discard(last.path)
    onlooker.look()
    assert onlooker.flaws == [] and onlooker.looks > 100


def test_the_onlooker_sees_a_removal_in_the_wrong_order(bucket, proxy, monkeypatch):
    life = Life(onlooker := Onlooker(bucket), bucket.path)
    first, second = life.save(), life.save()
    onlooker.watch(proxy)
    monkeypatch.setattr(BucketStorage, "retract", BucketStorage.delete)
    life.prune(second, first)
    assert "damaged" in onlooker.flaws[0]


@pytest.mark.parametrize("fault", ["500", "lost"])
def test_a_failure_for_good_of_each_write_of_a_save_and_a_pruning(bucket, proxy, monkeypatch, fault):
    """The job lives on, and its next save and pruning must leave one whole checkpoint and nothing else."""
    monkeypatch.setattr(reading, "RETRY_SECONDS", 0)
    life = Life(onlooker := Onlooker(bucket), bucket.path)
    saved = life.save()
    for doomed in itertools.count():
        counter, before = itertools.count(), proxy.struck[fault]

        def strike(request, doomed=doomed, counter=counter):
            return fault if request.writes and "/.safelaunch-" not in request.key and next(counter) == doomed else None

        proxy.rule = strike
        try:
            life.prune(life.save(), saved)
        except (OSError, AssertionError) as error:
            assert proxy.struck[fault] > before, error
        proxy.rule = lambda request: None
        onlooker.look()
        life.report(saved=())
        life.prune(saved := life.save())
        if proxy.struck[fault] == before:
            break
    assert onlooker.flaws == [] and doomed > 12


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:9] + b"\xa5" + data[10:], None])
def test_damage_to_any_object_is_found(bucket, proxy, damage):
    life, client = Life(Onlooker(bucket), bucket.path), bucket.client()
    older, newer = life.save(), life.save()
    for name in bucket.names(f"checkpoints/{newer.path.name}"):
        whole = bucket.read(name)
        client.put(name, damage(whole)) if damage else client.delete(name)
        with pytest.raises(DamagedError):
            ckpt.verify(newer.path, life.checkpoints.storage)
        assert Checkpoints(newer.path.parent, print, bucket.storage()).newest() == older
        client.put(name, whole)
    for found in (older, newer):
        client.delete(f"checkpoints/{found.path.name}/{ckpt.MANIFEST}")
    with pytest.raises(FatalError, match="will not start such a run from scratch"):
        Checkpoints(newer.path.parent, print, bucket.storage()).newest()
