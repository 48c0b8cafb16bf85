"""A group that is cut off still reaches the storage, while another has begun a later attempt."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.storages import on_storages

from safelaunch import checkpoint as ckpt
from safelaunch.launcher.protocol.membership import Opening
from safelaunch.launcher.storage.checkpoints import Checkpoint, Checkpoints
from safelaunch.launcher.storage.history import Beginning

pytestmark = on_storages("folder", "bucket", "faulty")


@pytest.fixture
def leader(site):
    """Makes one leader's view of the run."""
    storage, root = site
    return lambda: Checkpoints(root / "checkpoints", lambda text: None, storage)


def publish(checkpoints, step):
    folder = ckpt.Folder.new(checkpoints.directory, step, 0, step).path
    checkpoints.begin(folder)
    manifest = ckpt.Manifest(step, step, 0, 1, "periodic", True, (), 0, 0, (), "", {})
    checkpoints.storage.publish(folder / ckpt.MANIFEST, ckpt.manifest_text(manifest).encode())
    return Checkpoint(folder, manifest)


@pytest.fixture
def split(leader):
    stale, live = (leader() for _ in range(2))
    assert stale.history.claim(0)
    start = publish(stale, 5)
    assert live.history.claim(1) and not stale.history.claim(1)
    live.history.record(1, Beginning("launch", start.path.name))
    return stale, live, start


def test_its_later_checkpoint_is_never_loaded(split):
    stale, live, start = split
    publish(stale, 9)
    assert live.newest() == start


def test_it_prunes_nothing(split):
    stale, _, start = split
    stale.prune(publish(stale, 9), keep=1)
    assert stale.storage.exists(start.path / ckpt.MANIFEST)


def test_its_late_record_does_not_pass_over_what_a_later_attempt_began_from(leader):
    stale, live = (leader() for _ in range(2))
    earlier, start, later = (publish(live, step) for step in (3, 5, 9))
    assert stale.history.claim(1) and live.history.claim(2)
    live.history.record(2, Beginning("launch", start.path.name))
    stale.history.record(1, Beginning("launch", earlier.path.name))
    assert live.storage.exists(later.path / ckpt.MANIFEST) and live.newest(verify=False) == start


OPENINGS = [Opening(1, None, "leader"), Opening(2, None, "leader")]


def test_attempts_that_began_unrecorded_can_be_caught_up_on_again_by_an_heir(leader):
    first, heir = leader().history, leader().history
    assert first.catch_up("launch", OPENINGS[:1]) and heir.catch_up("launch", OPENINGS)
    assert leader().history.beginning(2) == Beginning("launch", None, leader="leader") and not heir.claim(2)


@pytest.mark.parametrize("taken", [1, 2, 3])
def test_they_are_not_ours_if_another_leader_has_one_or_a_later(leader, taken):
    rival, theirs = leader().history, Beginning("launch", None)
    assert rival.claim(taken)
    rival.record(taken, theirs)
    assert not leader().history.catch_up("launch", OPENINGS)
    assert leader().history.beginning(taken) == theirs and not rival.superseded()


def test_a_claim_that_does_not_say_whose_it_is_stays_as_it_is(leader):
    late, rival = leader().history, leader().history
    assert rival.claim(1)
    for _ in range(2):
        with pytest.raises(OSError, match="attempt 1 is claimed"):
            late.catch_up("launch", OPENINGS)
    assert late.newest() == 1 and late.beginning(1) is None


def test_of_two_leaders_that_race_for_an_attempt_one_wins(leader):
    start = threading.Barrier(2)

    def race(name):
        history = leader().history
        start.wait()
        if won := history.claim(1):
            history.record(1, Beginning(name, None))
        return name * won

    assert "".join(ThreadPoolExecutor(2).map(race, "ab")) == leader().history.launch_of(1)
