"""A start that fails for a fault of one node ends with 75. One that would fail on any node ends with 2."""

import errno
import fcntl
import os
import socket

import pytest
import torch
from support.launching import write_script

from safelaunch.launcher import cli
from safelaunch.launcher.node import blame
from safelaunch.launcher.storage import lock
from safelaunch.launcher.storage.rundir import RunDirectory

SEVERAL = "--nnodes=2 --master-addr=127.0.0.1 --local-addr=127.0.0.1"


@pytest.fixture
def start(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_script(tmp_path, "", "ok.py")
    write_script(tmp_path, '{"event": "attempt_started", "attempt": 0}\n', "used/events/host.jsonl")
    (tmp_path / "unmounted").mkdir()
    is_on_root = blame._is_on_root  # the test's folder stands for a volume
    monkeypatch.setattr(blame, "_is_on_root", lambda folder: is_on_root(folder) and not folder.is_relative_to(tmp_path))

    def run(arguments, said):
        status = cli.run(arguments.split())
        assert said in capsys.readouterr().err
        return status

    return run


@pytest.mark.parametrize(("built", "status"), [(True, 75), (False, 2)])
def test_no_gpu(start, monkeypatch, built, status):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    assert start("--nproc-per-node=gpu ok.py", "driver" if built else "this build of torch") == status


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (f"{SEVERAL} unmounted/code/train.py", 75),
        ("--run-dir=used unmounted/train.py", 75),
        (f"{SEVERAL} --no-python unmounted/train", 75),
        ("--rdzv-backend=etcd3 --rdzv-conf=ca_cert=unmounted/ca.pem ok.py", 75),
        ("unmounted/train.py", 2),
        (f"{SEVERAL} mistyped/train.py", 2),
        ("--run-dir=used mistyped.py", 2),
    ],
)
def test_a_file_that_is_missing(start, arguments, status):
    assert start(arguments, " not ") == status


@pytest.mark.parametrize(
    ("arguments", "code", "status"),
    [
        ("--run-dir=used", errno.EROFS, 75),
        ("--run-dir=used", errno.EACCES, 75),
        ("--run-dir=new", errno.ENOSPC, 75),
        (f"{SEVERAL} --run-dir=new", errno.EROFS, 75),
        (f"{SEVERAL} --run-dir=unmounted/run", errno.EACCES, 75),
        (f"{SEVERAL} --run-dir=new", errno.EACCES, 2),
        (f"{SEVERAL} --run-dir=/safelaunch-mistyped/run", errno.EROFS, 2),
        (f"{SEVERAL} --run-dir=/etc/safelaunch-mistyped/run", errno.EROFS, 2),
        ("--run-dir=new", errno.EROFS, 2),
    ],
)
def test_a_run_directory_that_cannot_be_written(start, monkeypatch, arguments, code, status):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "mkdir", refuse)
    monkeypatch.setattr(os, "open", refuse)
    monkeypatch.setattr("pathlib.Path.mkdir", lambda *_, **__: refuse())
    assert start(f"{arguments} ok.py", f"cannot be written: {os.strerror(code)}") == status


@pytest.mark.parametrize(("flags", "status"), [(SEVERAL, 75), ("", 2)])
def test_a_log_folder_on_a_read_only_volume(start, monkeypatch, flags, status):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "read-only")

    monkeypatch.setattr(os, "makedirs", refuse)
    assert start(f"{flags} --log-dir=logs ok.py", "read-only") == status


@pytest.mark.parametrize("job", [None, "another job"])
def test_a_lock_is_bad_usage_only_if_its_holder_lives_here(start, tmp_path, monkeypatch, job):
    monkeypatch.setattr(lock, "_LOCK_SECONDS", 0.0)
    RunDirectory(tmp_path / "held", pytest.fail, job=job)
    assert start("--run-dir=held ok.py", "is in use by another job") == 2

    def as_a_file_server(*_):
        raise BlockingIOError

    write_script(tmp_path, job or f"process 1 on {socket.gethostname()}", "dead/.safelaunch-lock")
    monkeypatch.setattr(fcntl, "flock", as_a_file_server)
    assert start("--run-dir=dead ok.py", "its lock will lapse") == 75


@pytest.mark.parametrize("program", ["train.py", "--no-python no-such-program"])
def test_an_empty_working_directory_is_no_missing_mount(start, monkeypatch, program):
    monkeypatch.chdir("unmounted")
    assert start(f"{SEVERAL} {program}", " not ") == 2


def test_an_empty_volume_is_no_missing_mount(start, monkeypatch):
    monkeypatch.setattr(os.path, "ismount", lambda path: path.name == "unmounted")
    assert start(f"{SEVERAL} unmounted/train.py", " not ") == 2
