"""Runs a test on several kinds of storage. Its `site` fixture is a storage, and a folder in that."""

import contextlib

import pytest

from safelaunch.folder_storage import FILE_SYSTEM

from .faulty_proxy import FaultyProxy
from .memory_storage import MemoryStorage


def on_storages(*kinds):
    return pytest.mark.parametrize("site", kinds, indirect=True)


@contextlib.contextmanager
def site_for(request):
    if request.param in ("folder", "memory"):
        yield FILE_SYSTEM if request.param == "folder" else MemoryStorage(), request.getfixturevalue("tmp_path")
        return
    place = request.getfixturevalue("bucket")
    with FaultyProxy(place, seed=request.node.name, rate=0.25) as proxy:
        yield (place.through(proxy) if request.param == "faulty" else place).storage(), place.path
