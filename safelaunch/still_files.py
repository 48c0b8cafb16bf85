"""Still files: the data files for pieces that have not been changing, which later checkpoints take over as clones.

A still file keeps its name in every folder that has it, so on a disk a name stands for one copy. After its pieces
comes a label for each, which covers all of the piece's bytes. A writer that computes the same label has proved that the
file holds what it would write.
"""

from __future__ import annotations

import contextlib
import json
import re
import secrets
import struct
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from .block_sums import body_bytes
from .catalog import CatalogReader
from .checkpoint import DATA_SUFFIX, Chunk, FileEntry, Manifest, rank_key, read_manifest
from .dcp_format import header
from .errors import DamagedError, UsageError
from .folder_storage import FILE_SYSTEM, FolderStorage
from .messages import Basis, Ingredient, Piece, Recipe
from .storage import Storage, names_in

STILL_FILE = re.compile(rf"still-[0-9a-f]{{16}}{re.escape(DATA_SUFFIX)}")
SECOND_COPY_SECONDS = 3600.0  # the most work that is staked on a single copy

_RETIRED = "damaged"  # the folder in the run directory that has an empty file for each that must not be linked again
_LABEL_BYTES = 16
_COUNT = struct.Struct("<q")
_UNREADABLE = OSError, DamagedError, UsageError, ValueError, LookupError, TypeError, struct.error
_IN_A_HURRY = "failure", "signal", "resize"


class _ImpatientStorage(FolderStorage):
    """A save does not wait for an earlier checkpoint that cannot be read, since it can do without."""

    def _pause(self, seconds: float) -> None:
        pass


SOURCES = _ImpatientStorage()


def for_saving(storage: Storage) -> Storage:
    """The same objects, as a save reads earlier checkpoints and writes its data files."""
    return SOURCES if isinstance(storage, FolderStorage) else storage


def new_name() -> str:
    return f"still-{secrets.token_hex(8)}{DATA_SUFFIX}"


def label(piece: Piece, strides: Sequence[int], start: int, digest: str) -> bytes:
    """Stands for a piece with this digest at this place in a file, and for whether it was checked to be finite."""
    return _label(header(piece.dtype, piece.sizes, strides, piece.nbytes), start, piece.finite, digest)


def _label(described: bytes, start: int, finite: bool, digest: str) -> bytes:
    return xxhash.xxh3_128_digest(described + f"{start} {finite} {digest}".encode())


def is_labelled(part: Ingredient, stored: bytes) -> bool:
    """Whether these are the header and the bytes that the label stands for."""
    length = part.data - part.start
    digest = xxhash.xxh3_128_hexdigest(memoryview(stored)[length:])
    return any(_label(stored[:length], part.start, finite, digest) == part.label for finite in (True, False))


def _split_labels(labels: bytes) -> list[bytes]:
    return [labels[n : n + _LABEL_BYTES] for n in range(0, len(labels), _LABEL_BYTES)]


def place(piece: Piece) -> str:
    """Names a piece in a `Recipe`."""
    return f"{piece.key} {','.join(map(str, piece.offsets))}"


def footer(parts: Sequence[Ingredient]) -> bytes:
    """It is read from its end: the number of labels, the labels, the length of the pieces' places, and those."""
    places = json.dumps([(part.place, part.start, part.data, part.end) for part in parts]).encode()
    return places + _COUNT.pack(len(places)) + b"".join(part.label for part in parts) + _COUNT.pack(len(parts))


def _read_back(path: Path, end: int, unit: int, storage: Storage) -> tuple[bytes, int]:
    """The part of a footer whose count of units ends at `end`, and where that part begins."""
    length = unit * _COUNT.unpack(storage.get(path, end - _COUNT.size, _COUNT.size))[0]
    if not 0 < length < end - _COUNT.size:
        raise ValueError(length)
    return storage.get(path, start := end - _COUNT.size - length, length), start


def _read_labels(path: Path, entry: FileEntry, storage: Storage) -> tuple[bytes, int]:
    """Raises one of `_UNREADABLE` for a file that has not the size that it should, or that ranks could not check."""
    if not entry.table or storage.size(path) != entry.size:
        raise ValueError(path)
    return _read_back(path, body_bytes(entry), _LABEL_BYTES, storage)


def read_recipe(path: Path, entry: FileEntry, storage: Storage) -> Recipe | None:
    with contextlib.suppress(*_UNREADABLE):
        labels, end = _read_labels(path, entry, storage)
        text, end = _read_back(path, end, 1, storage)
        found = zip(json.loads(text), _split_labels(labels), strict=True)
        parts = tuple(Ingredient(str(name), int(a), int(b), int(c), label) for (name, a, b, c), label in found)
        if [part.start for part in parts] == [0, *(part.end for part in parts[:-1])] and parts[-1].end == end:
            return Recipe(path.name, entry.size, entry.checksum, entry.table, parts)
    return None


def basis_of(manifest: Manifest) -> Basis:
    """What the writers of the checkpoint that is to get this manifest may take over."""
    return Basis(manifest.previous, renew=manifest.reason not in _IN_A_HURRY)


def retire(folder: Path, storage: Storage = FILE_SYSTEM) -> None:
    """This checkpoint is damaged. See to it that none of its still files is linked again, in any launch."""
    with contextlib.suppress(OSError):  # then nothing can be saved here either
        for name in filter(STILL_FILE.fullmatch, names_in(storage, folder)):
            storage.put(_retirement(folder, name), b"")


def _retirement(folder: Path, name: str) -> Path:
    return folder.parent.parent / _RETIRED / name


class Match(NamedTuple):
    """A piece, as an earlier checkpoint has it."""

    chunk: Chunk
    file: FileEntry
    linked: bool  # whether its file is now in the new folder


class _Earlier:
    """A published checkpoint. Its catalog only says where to look, and the labels decide."""

    def __init__(self, folder: Path, storage: Storage) -> None:
        self.folder, self.manifest, self._storage = folder, read_manifest(folder, storage), storage
        self._has_any = any(map(STILL_FILE.fullmatch, self.manifest.files))
        self._catalog: CatalogReader | None = None
        self._labels: dict[str, frozenset[bytes]] = {}

    def find(self, rank: int, piece: Piece, strides: Sequence[int], digest: str) -> Chunk | None:
        # The catalog has not been verified, so all that is taken from it must follow from the label.
        form = tuple(strides), len(header(piece.dtype, piece.sizes, strides, piece.nbytes)), piece.nbytes
        try:
            for chunk in self._chunks(rank, piece) if self._has_any else ():
                if STILL_FILE.fullmatch(chunk.file) and (chunk.strides, chunk.data - chunk.start, chunk.nbytes) == form:
                    if chunk.file not in self._labels:
                        self._labels[chunk.file] = self._read_labels(chunk.file)
                    if label(piece, strides, chunk.start, digest) in self._labels[chunk.file]:
                        return chunk
        except _UNREADABLE:
            self._has_any = False
        return None

    def _chunks(self, rank: int, piece: Piece) -> Iterator[Chunk]:
        catalog = self._catalog = self._catalog or CatalogReader(self.folder, self.manifest, self._storage)
        for key in (piece.key, rank_key(rank, piece.key)):
            if catalog.entry(key) is not None:
                yield from catalog.chunks(key, piece.offsets, piece.sizes)

    def _read_labels(self, name: str) -> frozenset[bytes]:
        with contextlib.suppress(*_UNREADABLE):
            labels, _ = _read_labels(self.folder / name, self.manifest.files[name], self._storage)
            return frozenset(_split_labels(labels))
        return frozenset()


class Heritage:
    """The still files that the checkpoint in `folder` can take over. The writers in one process share one of these.

    Where there are two copies, checkpoints use them in turn, so that one bad sector never takes the newest two.
    """

    def __init__(self, folder: Path, basis: Basis, storage: Storage = FILE_SYSTEM) -> None:
        self._folder, self._basis, self.storage = folder, basis, for_saving(storage)
        self._lock = threading.Lock()
        self._sources: list[_Earlier] | None = None
        self._linked: dict[tuple[Path, str], bool] = {}

    def take(self, rank: int, piece: Piece, strides: Sequence[int], digest: str) -> Match | None:
        """Link a file that holds these very bytes, if one may be. None if no earlier checkpoint has them."""
        match = None
        with self._lock:
            sources = self._sources = self._open() if self._sources is None else self._sources
            for source in sources:
                chunk = source.find(rank, piece, strides, digest)
                # A file that both have is the latest's to offer.
                if chunk is not None and (source is sources[-1] or chunk.file not in sources[-1].manifest.files):
                    if (name := (source.folder, chunk.file)) not in self._linked:
                        self._linked[name] = self._link(source, chunk.file, is_latest=source is sources[-1])
                    if (match := Match(chunk, source.manifest.files[chunk.file], self._linked[name])).linked:
                        break
        return match

    def link_whole(self, name: str, entry: FileEntry) -> bool:
        """Link a still file that was made again in memory, if an earlier checkpoint has it and it may be."""
        with self._lock:
            sources = self._sources = self._open() if self._sources is None else self._sources
        for source in reversed(sources):
            if source.manifest.files.get(name) == entry:
                is_whole = read_recipe(source.folder / name, entry, self.storage) is not None
                return is_whole and self._link(source, name, is_latest=source is sources[-1])
        return False

    def _open(self) -> list[_Earlier]:
        """The checkpoint before the latest, and the latest, as far as they can be read."""
        sources, name = list[_Earlier](), self._basis.latest
        with contextlib.suppress(*_UNREADABLE):
            while name is not None and len(sources) < 2:
                sources.insert(0, _Earlier(self._folder.parent / name, self.storage))
                name = sources[0].manifest.previous
        return sources

    def _link(self, source: _Earlier, name: str, is_latest: bool) -> bool:
        """Only a clone will do: the writer has the bytes in memory, which is a better source for a copy."""
        path = source.folder / name
        try:
            if name in source.manifest.spent or self.storage.exists(_retirement(self._folder, name)):
                return False
            # A save in a hurry leaves the second copy to a periodic checkpoint, unless none seems to come.
            if is_latest and self.storage.shared_for(path) > SECOND_COPY_SECONDS * (1 if self._basis.renew else 2):
                return False
            self.storage.clone(path, self._folder / name)
        except FileExistsError:  # another writer needs it too
            return True
        except OSError:
            return False
        return True
