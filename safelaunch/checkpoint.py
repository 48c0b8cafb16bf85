"""The checkpoint format: the manifest, the index, and how to tell that a checkpoint is whole."""

from __future__ import annotations

import json
import operator
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import xxhash

from . import codec
from .errors import DamagedError, UsageError
from .folder_storage import FILE_SYSTEM
from .messages import Sight
from .reading import ABSENT
from .storage import MANIFEST_NAME, PARTIAL, Storage, names_in

FORMAT_VERSION = 1
MANIFEST = MANIFEST_NAME
# The mark of `Storage.begin`. Its presence tells a save that never ended from a checkpoint that lost its manifest.
UNPUBLISHED = MANIFEST + PARTIAL
INDEX = "index.json"
CATALOG = "catalog.jsonl"
DCP_METADATA = ".metadata"
DATA_SUFFIX = ".distcp"
SMALL_STATE = f"small{DATA_SUFFIX}"
MISSING = "is missing"  # the flaw of a file that is not there

_NAME = re.compile(r"step-(\d{9,})-a(\d+)n(\d+)x[0-9a-f]{6}")
_OWNED = re.compile(r"rank-(\d+)/|safelaunch/record-(\d+)$")


@dataclass(frozen=True)
class FileEntry:
    size: int
    checksum: str  # XXH3, 128 bits
    table: str = ""  # the same of its table of block checksums, if it has one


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
    milestone: bool = False  # it is never pruned
    forked_from: str | None = None  # the folder of another run's checkpoint, which this is a copy of
    due: bool = False  # it was saved for another reason, in place of a periodic checkpoint
    since_milestone: float = 0.0  # the seconds of training that a --keep-every in time had counted by then
    previous: str | None = None  # the latest checkpoint as this one was begun. It is not needed to load this one
    spent: tuple[str, ...] = ()  # the still files that it uses less than half of, and that are not to be taken over

    @property
    def nbytes(self) -> int:
        return sum(entry.size for entry in self.files.values())

    @property
    def has_block_sums(self) -> bool:
        """Whether the ranks check all that they read of it. They read neither index if there is a catalog."""
        unread = (INDEX, DCP_METADATA)
        return CATALOG in self.files and all(entry.table for name, entry in self.files.items() if name not in unread)


class Readable(Protocol):
    """The part of `Storage` with which a checkpoint's catalog is read."""

    def get(self, path: Path, start: int = 0, length: int | None = None) -> bytes: ...

    def blocks(self, path: Path) -> Iterator[bytes | memoryview]: ...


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
    witnesses: dict[int, Sight] = field(default_factory=dict)  # by rank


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
        """The folder at `path`, or None if its name is not a checkpoint's."""
        if (match := _NAME.fullmatch(path.name)) is None:
            return None
        step, attempt, sequence = map(int, match.groups())
        return cls(attempt, sequence, step, path)

    def unpublished(self, storage: Storage = FILE_SYSTEM) -> bool:
        """Whether its save, or its removal, has begun and not ended. Raises FileNotFoundError if it is gone."""
        names = storage.list(self.path)
        return MANIFEST not in names and (UNPUBLISHED in names or not names)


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


def owner_of(key: str) -> int | None:
    """The rank in a `rank_key` or a `record_key`. None for any other key."""
    return int(match[1] or match[2]) if (match := _OWNED.match(key)) else None


def small_state_file(first_rank: int) -> str:
    """The name of the file in which a node writes its own ranks' small state."""
    return f"small-{first_rank}{DATA_SUFFIX}"


def list_folders(parent: Path, storage: Storage = FILE_SYSTEM) -> list[Folder]:
    """The checkpoints' folders in `parent`, newest first. Whatever else is there is not ours."""
    found = (Folder.at(parent / name) for name in names_in(storage, parent) if name.endswith("/"))
    return sorted(filter(None, found), key=operator.attrgetter("attempt", "sequence", "step", "name"), reverse=True)


def checksum(blocks: Iterable[bytes | memoryview], on_read: Callable[[int], None] = lambda nbytes: None) -> str:
    """The checksum that a manifest records for a file of these bytes. `on_read` gets the length of each block."""
    state = xxhash.xxh3_128()
    for block in blocks:
        state.update(block)
        on_read(len(block))
    return state.hexdigest()


def _seal(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())


def manifest_text(manifest: Manifest) -> str:
    fields = json.loads(codec.dumps(manifest))
    return json.dumps({**fields, "checksum": _seal(fields)}, indent=1) + "\n"


def read_manifest(folder: Path, storage: Storage = FILE_SYSTEM) -> Manifest:
    """Raises DamagedError, StorageError, or UsageError if a later safelaunch wrote the checkpoint."""
    try:
        return parse_manifest(storage.get(folder / MANIFEST), folder)
    except ABSENT as error:
        raise DamagedError(f"{MANIFEST} {MISSING}") from error


def parse_manifest(text: bytes, folder: Path) -> Manifest:
    """Raises DamagedError or UsageError, as `read_manifest` does."""
    try:
        fields = json.loads(text)
        version = fields["format_version"]
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{folder} has checkpoint format version {version}, and this safelaunch reads up to version "
                f"{FORMAT_VERSION}; upgrade safelaunch"
            )
        if fields.pop("checksum") != _seal(fields):
            raise DamagedError(f"{MANIFEST} does not match its checksum")
        return codec.decode(Manifest, fields)
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{MANIFEST} is not a manifest") from error


def read_index(folder: Path, storage: Readable = FILE_SYSTEM) -> Index:
    return codec.decode(Index, json.loads(storage.get(folder / INDEX)))


def verify(
    folder: Path, storage: Storage = FILE_SYSTEM, on_read: Callable[[int], None] = lambda nbytes: None
) -> Manifest:
    """Read every byte of a checkpoint. Raises DamagedError with the first thing that is wrong, or StorageError."""
    manifest = read_manifest(folder, storage)
    for name, entry in manifest.files.items():
        if (flaw := flaw_of(folder / name, entry, storage, on_read)) is not None:
            raise DamagedError(f"{name} {flaw}")
    return manifest


def flaw_of(path: Path, entry: FileEntry, storage: Storage, on_read: Callable[[int], None]) -> str | None:
    """What is wrong with a file, as the end of a sentence, or None. An error of the storage is raised."""
    try:
        if (found := storage.size(path)) != entry.size:
            return f"has {found} bytes, not {entry.size}"
        return None if checksum(storage.blocks(path), on_read) == entry.checksum else "does not match its checksum"
    except ABSENT:
        return MISSING
