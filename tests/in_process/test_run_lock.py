"""Two jobs never both write to one run directory, whatever is deleted under the first."""

import errno
import fcntl
import shutil

import pytest

from safelaunch.errors import UsageError
from safelaunch.launcher.storage import lock
from safelaunch.launcher.storage.history import Beginning
from safelaunch.launcher.storage.lock import DisplacedError, is_held
from safelaunch.launcher.storage.rundir import RunDirectory
from safelaunch.messages import Fault

DELETIONS = {"directory": shutil.rmtree, "lock": lambda path: (path / ".safelaunch-lock").unlink()}


@pytest.fixture(params=DELETIONS)
def delete(request, monkeypatch):
    monkeypatch.setattr(lock, "_LOCK_SECONDS", 0.0)
    return DELETIONS[request.param]


def tree(path):
    return {found: found.is_file() and found.read_bytes() for found in path.rglob("*")}


@pytest.mark.parametrize("job", [None, "first"])
def test_the_first_takes_the_lock_again_before_it_writes(tmp_path, delete, job, capfd):
    agents = [RunDirectory(path := tmp_path / "run", pytest.fail, job=job) for _ in range(2 if job else 1)]
    delete(path)
    assert not is_held(path)
    for agent in agents:
        agent.checkpoints.begin(agent.checkpoints.new_folder(1, 0, 1))
        agent.event("checkpoint", 0, "periodic")
        assert agent.flush(60)
    assert capfd.readouterr().err.count("was deleted while this job uses it") == 1
    assert len(next(path.glob("events/*")).read_text().splitlines()) == len(agents)
    with pytest.raises(UsageError, match="in use by another job"):
        RunDirectory(path, pytest.fail, job="second")


@pytest.mark.parametrize("job", [None, "first"])
def test_the_first_writes_nothing_once_a_second_has_got_in(tmp_path, delete, job):
    first = RunDirectory(path := tmp_path / "run", pytest.fail, job=job)
    checkpoints = first.checkpoints
    checkpoints.begin(folder := checkpoints.new_folder(1, 0, 1))
    assert checkpoints.history.claim(0)
    delete(path)
    second = RunDirectory(path, pytest.fail, job="second")
    before = tree(path)
    for write in (
        lambda: checkpoints.begin(checkpoints.new_folder(2, 0, 2)),
        lambda: first.storage.publish(folder / "manifest.json", b"{}"),
        lambda: checkpoints.discard(folder),
        lambda: checkpoints.history.claim(1),
        lambda: checkpoints.history.record(0, Beginning("launch", None)),
    ):
        with pytest.raises(DisplacedError, match="second"):
            write()
    first.event("checkpoint", 0, "periodic")
    first.write_traceback(0, 0, Fault("exception", "planted", ""))
    assert first.flush(60) and tree(path) == before
    second.lock.confirm()


def test_where_there_are_no_locks_the_first_gives_way(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    first = RunDirectory(tmp_path, pytest.fail)
    first.lock.confirm()
    RunDirectory(tmp_path, pytest.fail, job="second").lock.confirm()
    with pytest.raises(DisplacedError):
        first.lock.confirm()
