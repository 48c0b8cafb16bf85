"""Copies held files to the storage. It waits for the storage, so it is for a thread other than the agent's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import xxhash

from safelaunch.checkpoint import MISSING, FileEntry
from safelaunch.errors import DamagedError
from safelaunch.locations import location
from safelaunch.still_files import STILL_FILE, Heritage
from safelaunch.storage import SizedParts, Storage

from ..protocol.held import FilesStored, StoreFiles
from ..saving.shares import cause


def store_files(memory: Storage, storage: Storage, order: StoreFiles) -> FilesStored:
    flaws, folder = dict[str, str](), location(order.folder)
    heritage = Heritage(folder, order.basis, storage)

    def store(name: str) -> None:
        path, entry = folder / name, order.files[name]
        try:
            if not storage.exists(path) and not (STILL_FILE.fullmatch(name) and heritage.link_whole(name, entry)):
                with contextlib.suppress(FileExistsError):  # another holder has been quicker
                    storage.put_whole(path, SizedParts(_checked(memory, path, entry), entry.size))
        except DamagedError as flaw:
            flaws[name] = str(flaw)

    try:
        storage.each(store, order.files)
    except OSError as error:
        return FilesStored(dict(flaws), cause(error))
    return FilesStored(flaws)


def _checked(memory: Storage, path: Path, entry: FileEntry) -> Iterator[bytes]:
    """The file's bytes. Raises DamagedError, at the latest in place of their end, unless they match `entry`."""
    checksum = xxhash.xxh3_128()
    try:
        if (size := memory.size(path)) != entry.size:
            raise DamagedError(f"has {size} bytes, not {entry.size}")
        for block in map(bytes, memory.blocks(path)):
            checksum.update(block)
            yield block
    except FileNotFoundError as error:
        raise DamagedError(MISSING) from error
    if checksum.hexdigest() != entry.checksum:
        raise DamagedError("does not match its checksum")
