"""The commit: merge what the ranks wrote into one checkpoint, and rename its manifest into place."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from safelaunch import checkpoint as ckpt
from safelaunch import codec
from safelaunch.checkpoint import Chunk, FileEntry, Index, Manifest, TensorEntry
from safelaunch.dcp_format import dcp_metadata
from safelaunch.files import sync_directory, write_all
from safelaunch.messages import Written
from safelaunch.tensorfile import FileWriter, contiguous_strides

from .coverage import Plan
from .evidence import Copies
from .rescue import Share

SMALL_STATE = f"small{ckpt.DATA_SUFFIX}"


def begin(folder: Path) -> None:
    folder.mkdir(parents=True)
    (folder / ckpt.UNCOMMITTED).touch(exist_ok=False)
    # After a power cut, data files must not turn up without the mark that they were never committed.
    sync_directory(folder)


def finish(folder: Path, plan: Plan, shares: Sequence[Share], manifest: Manifest, broken_off: int) -> Manifest:
    """`manifest` lacks only its files."""
    tensors: dict[str, TensorEntry] = {}
    files = [_write_small_state(folder, plan, tensors)]
    for share in shares:
        assert share.written is not None
        files.append(share.written)
        places = {stored.key: stored for stored in share.written.stored}
        for copies in share.copies:
            piece, at = copies.piece, places[copies.piece.key]
            _add(
                tensors,
                copies,
                Chunk(piece.offsets, piece.sizes, at.strides, share.file, at.start, at.data, piece.nbytes),
            )
    index = Index(tensors, plan.donors, broken_off)
    files.append(_write(folder / ckpt.INDEX, codec.dumps(index).encode()))
    files.append(_write(folder / ckpt.DCP_METADATA, dcp_metadata(index)))
    for written in files:
        if (size := (folder / written.file).stat().st_size) != written.size:
            raise OSError(f"{written.file} has {size} bytes here, and its writer wrote {written.size}")

    manifest = dataclasses.replace(manifest, files={w.file: FileEntry(w.size, w.checksum) for w in files})
    descriptor = os.open(folder / ckpt.UNCOMMITTED, os.O_WRONLY)
    try:
        write_all(descriptor, ckpt.manifest_text(manifest).encode())
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    sync_directory(folder)
    os.rename(folder / ckpt.UNCOMMITTED, folder / ckpt.MANIFEST)
    for directory in (folder, folder.parent, folder.parent.parent):
        sync_directory(directory)
    return manifest


def _add(tensors: dict[str, TensorEntry], copies: Copies, chunk: Chunk | None) -> None:
    piece = copies.piece
    for name in (piece.key, *piece.aliases):
        for key in [name] if copies.common else [ckpt.rank_key(rank, name) for rank in copies.ranks]:
            chunks = tensors[key].chunks if key in tensors else ()
            tensors[key] = TensorEntry(piece.dtype, piece.shape, chunks if chunk is None else (*chunks, chunk))


def _write_small_state(folder: Path, plan: Plan, tensors: dict[str, TensorEntry]) -> Written:
    """Each rank's record, and the modules' small buffers once more as ordinary tensors, for other readers."""
    items: dict[str, tuple[str, tuple[int, ...], bytes]] = {}
    for rank, record in sorted(plan.records.items(), key=lambda item: (item[0] in plan.donors, item[0])):
        packed = record._replace(samples=b"").pack()
        items[ckpt.record_key(rank)] = "uint8", (len(packed),), packed
        for key, dtype, shape, data in record.small_tensors():
            items.setdefault(key, (dtype, shape, data))
    for copies in plan.copies:
        if not copies.piece.nbytes:  # an empty tensor, or an empty shard: nobody had anything to write
            _add(tensors, copies, None)
    with FileWriter(folder / SMALL_STATE) as file:
        for key, (dtype, shape, data) in items.items():
            file.add_tensor(key, dtype, shape, contiguous_strides(shape), len(data), [data])
        written = file.finish()
    for at, (key, (dtype, shape, data)) in zip(written.stored, items.items(), strict=True):
        chunk = Chunk((0,) * len(shape), shape, at.strides, SMALL_STATE, at.start, at.data, len(data))
        tensors[key] = TensorEntry(dtype, shape, (chunk,))
    return written


def _write(path: Path, data: bytes) -> Written:
    with FileWriter(path) as file:
        file.add(data)
        return file.finish()
