"""The checkpoint format: the manifest, the index, and how to tell that a checkpoint is whole."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from . import codec
from .errors import DamagedError, UsageError
from .tensorfile import file_checksum

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
# Made first and renamed last. Its presence tells a save that never ended from a checkpoint that lost its manifest.
UNCOMMITTED = "manifest.json.partial"
INDEX = "index.json"
DCP_METADATA = ".metadata"
DATA_SUFFIX = ".distcp"

_NAME = re.compile(r"step-(\d{9,})-a(\d+)n(\d+)x[0-9a-f]{6}")


@dataclass(frozen=True)
class FileEntry:
    size: int
    checksum: str  # XXH3, 128 bits


@dataclass(frozen=True)
class Manifest:
    step: int
    serial: int  # of the commit, as in `Record`
    attempt: int
    world_size: int
    reason: str
    exact: bool
    inexact_because: tuple[str, ...]
    seed: int
    call: int  # which call of `protect` in the script
    earlier: tuple[str | None, ...]  # the last checkpoint of each call before it
    created: str
    files: dict[str, FileEntry]
    format_version: int = FORMAT_VERSION
    resizable: bool = True  # False if it is known to load, in general, only at this world size
    lockstep: tuple[str, ...] = ()  # the random state that all ranks had alike, so that one's can stand for another's

    @property
    def nbytes(self) -> int:
        return sum(entry.size for entry in self.files.values())


@dataclass(frozen=True)
class Chunk:
    """A box of a tensor, and where its bytes are."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    file: str
    start: int
    data: int
    nbytes: int


@dataclass(frozen=True)
class TensorEntry:
    dtype: str
    shape: tuple[int, ...]
    chunks: tuple[Chunk, ...]


@dataclass(frozen=True)
class Index:
    tensors: dict[str, TensorEntry]
    donors: dict[int, int]  # for a rank with no record of the step, the rank whose shared small state it takes
    broken_off: int  # as in `Progress`
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True, order=True)
class Folder:
    """A checkpoint's folder. Folders sort by attempt, then by order of saving."""

    attempt: int
    sequence: int
    step: int
    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @classmethod
    def new(cls, parent: Path, step: int, attempt: int, sequence: int) -> Folder:
        return cls(attempt, sequence, step, parent / f"step-{step:09d}-a{attempt}n{sequence}x{secrets.token_hex(3)}")

    @classmethod
    def at(cls, path: Path) -> Folder | None:
        """None if that is not a name of ours."""
        if (match := _NAME.fullmatch(path.name)) is None:
            return None
        step, attempt, sequence = map(int, match.groups())
        return cls(attempt, sequence, step, path)

    def never_committed(self) -> bool:
        names = {path.name for path in self.path.iterdir()}
        return MANIFEST not in names and (UNCOMMITTED in names or not names)


def plain_key(key: str) -> str:
    """A state dict's key as it would be had no part of the module been compiled."""
    return key.replace("_orig_mod.", "")


def rank_key(rank: int, key: str) -> str:
    """The key of a tensor that is not the same on all ranks."""
    return f"rank-{rank}/{key}"


def is_rank_key(key: str) -> bool:
    return re.match(r"rank-\d+/", key) is not None


def record_key(rank: int) -> str:
    return f"safelaunch/record-{rank}"


def list_folders(parent: Path) -> list[Folder]:
    """Newest first. Whatever else is in `parent` is not ours."""
    found = map(Folder.at, parent.iterdir() if parent.is_dir() else ())
    return sorted((folder for folder in found if folder is not None and folder.path.is_dir()), reverse=True)


def _seal(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())


def manifest_text(manifest: Manifest) -> str:
    fields = json.loads(codec.dumps(manifest))
    return json.dumps({**fields, "checksum": _seal(fields)}, indent=1) + "\n"


def read_manifest(folder: Path) -> Manifest:
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        version = fields["format_version"]
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{folder} has checkpoint format version {version}, and this safelaunch reads up to version "
                f"{FORMAT_VERSION}; upgrade safelaunch"
            )
        if fields.pop("checksum") != _seal(fields):
            raise DamagedError(f"{MANIFEST} does not match its checksum")
        return codec.decode(Manifest, fields)
    except OSError as error:
        raise DamagedError(f"{MANIFEST} cannot be read: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{MANIFEST} is not a manifest") from error


def read_index(folder: Path) -> Index:
    return codec.decode(Index, json.loads((folder / INDEX).read_bytes()))


def verify(folder: Path, on_read: Callable[[int], None] = lambda nbytes: None) -> Manifest:
    """Read every byte. Raises DamagedError with the first thing that is wrong."""
    manifest = read_manifest(folder)
    for name, entry in manifest.files.items():
        try:
            if (found := (folder / name).stat().st_size) != entry.size:
                raise DamagedError(f"{name} has {found} bytes, not {entry.size}")
            if file_checksum(folder / name, on_read) != entry.checksum:
                raise DamagedError(f"{name} does not match its checksum")
        except OSError as error:
            raise DamagedError(f"{name} cannot be read: {error.strerror}") from error
    return manifest
