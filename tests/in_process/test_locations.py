"""A bucket's location is never taken for a file."""

import os
import pickle
from pathlib import Path

import pytest

from safelaunch.checkpoint import list_folders, read_manifest
from safelaunch.errors import UsageError
from safelaunch.folder_storage import FILE_SYSTEM
from safelaunch.locations import BucketPath, MisplacedError, location, parse_location

RUN = parse_location("s3://bucket/a run/é/")


def test_a_url_is_joined_and_taken_apart_as_a_path():
    path = (RUN / "checkpoints" / "one").with_name("two").absolute().resolve()
    assert (str(path), f"{path.parent.parent}") == ("s3://bucket/a run/é/checkpoints/two", "s3://bucket/a run/é")
    assert (path.scheme, path.bucket, path.key) == ("s3", "bucket", "a run/é/checkpoints/two")
    assert path.is_relative_to(RUN)
    for same in (location(str(path)), pickle.loads(pickle.dumps(path))):
        assert (type(same), same, hash(same)) == (BucketPath, path, hash(path))
    assert location("runs/s3://x") == Path("runs/s3:/x")


@pytest.mark.parametrize("use", [Path.exists, Path.is_dir, Path.mkdir, Path.read_bytes, os.path.lexists, open])
def test_the_system_refuses_a_bucket(use):
    with pytest.raises(MisplacedError):
        use(RUN)


@pytest.mark.parametrize("path", [RUN, Path(str(RUN))], ids=["itself", "made a plain path"])
def test_a_folder_s_storage_refuses_a_bucket(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for use in (list_folders, read_manifest, FILE_SYSTEM.begin, FILE_SYSTEM.exists, lambda p: FILE_SYSTEM.put(p, b"")):
        with pytest.raises(MisplacedError):
            use(path)
    assert not os.listdir()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("s3://", "names no bucket"),
        ("s3:/bucket/run", "two slashes"),
        ("runs/s3://bucket/run", "nearly a URL"),
        ("s3://bucket//run", "empty"),
        ("s3://bucket/../run", "only dots"),
        ("ftp://bucket/run", "neither a folder nor"),
        ("s3://key:SECRET@bucket/run", "come from the environment"),
        ("https://bucket/run?token=SECRET", "come from the environment"),
    ],
)
def test_a_bad_url_is_refused(text, words):
    with pytest.raises(UsageError, match=words) as refusal:
        parse_location(text)
    assert "SECRET" not in str(refusal.value)
