"""Publishing: merge what the ranks wrote into one checkpoint, and create its manifest last."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from safelaunch import checkpoint as ckpt
from safelaunch.catalog import Catalog, RankFacts, Shard, Spot, catalog_lines, index_parts
from safelaunch.checkpoint import FileEntry, Manifest
from safelaunch.dcp_metadata import metadata_parts
from safelaunch.folder_storage import FILE_SYSTEM
from safelaunch.messages import StillFile, Witnessed
from safelaunch.storage import Storage
from safelaunch.tensorfile import contiguous_strides

from ..protocol.summaries import DataFile, SmallFile
from ..saving.copies import Copies
from ..saving.coverage import Plan
from ..saving.division import Division
from ..saving.listing import Table, parse_spots
from ..saving.shares import Share
from .small_files import SmallStates, write_file, write_small_file


class Contents(NamedTuple):
    """All that goes into a checkpoint, once its writers have finished."""

    plan: Plan
    shares: Sequence[Share]
    small: SmallStates
    manifest: Manifest  # lacks only its files
    broken_off: int  # as in `Progress`
    witnesses: Mapping[int, Witnessed]


def begin(folder: Path, storage: Storage = FILE_SYSTEM) -> None:
    """Make a checkpoint's folder, marked as unpublished, for its writers to fill."""
    storage.begin(folder / ckpt.MANIFEST)


def finish(folder: Path, contents: Contents, storage: Storage = FILE_SYSTEM, check_sizes: bool = True) -> Manifest:
    """Write the small state and the indexes, then publish the checkpoint. Returns the manifest with its files.

    A node's memory has only some of the data files, so their sizes cannot be checked there.
    """
    plan, shares, small, manifest, broken_off, witnesses = contents
    small_files = [write_small_file(storage, folder / ckpt.SMALL_STATE, small.unwritten), *small.files]
    files = {file.file: _entry(file) for file in small_files}
    files |= {share.written.file: _entry(share.written) for share in shares}
    used = Counter[str]()
    for still in (still for share in shares for still in share.written.still):
        files[still.file] = _entry(still)
        used[still.file] += still.used
    catalog = Catalog()
    _add_disjoint(catalog, plan.division, shares)
    _add_contested(catalog, plan, shares)
    _add_small(catalog, plan, small_files)  # last, since a buffer may be small on one rank and large on another
    sights = {}
    for rank, witness in witnesses.items():
        sights[rank], broken_off = witness.sight, broken_off | witness.broken_off
    facts = RankFacts.of(catalog.tensors, plan.donors, broken_off, sights)
    for name, parts in (
        (ckpt.CATALOG, catalog_lines(catalog, facts, sights, len(plan.records))),
        (ckpt.INDEX, index_parts(catalog, facts, sights)),
        (ckpt.DCP_METADATA, metadata_parts(catalog)),
    ):
        files[name] = write_file(storage, folder / name, parts, with_table=name == ckpt.CATALOG)
    sizes = storage.each(storage.size, (folder / name for name in files)) if check_sizes else ()
    for (name, entry), size in zip(files.items(), sizes, strict=check_sizes):
        if size != entry.size:
            raise OSError(f"{name} has {size} bytes here, and its writer wrote {entry.size}")

    spent = tuple(name for name, nbytes in used.items() if 2 * nbytes < files[name].size)
    manifest = dataclasses.replace(manifest, files=files, spent=spent)
    storage.publish(folder / ckpt.MANIFEST, ckpt.manifest_text(manifest).encode())
    return manifest


def _entry(file: DataFile | SmallFile | StillFile) -> FileEntry:
    return FileEntry(file.size, file.checksum, file.table)


def _add_small(catalog: Catalog, plan: Plan, files: Iterable[SmallFile]) -> None:
    """Of a small buffer that is in several files, the lowest rank's counts, and one of the step before any other."""
    found = [(tensor, file.file) for file in files for tensor in file.tensors]
    for tensor, file in sorted(found, key=lambda pair: (pair[0].rank in plan.donors, pair[0].rank)):
        if tensor.key not in catalog.tensors:
            shards = catalog.add_shards([Shard((0,) * len(tensor.shape), tensor.shape, file)])
            spot = Spot(shards, contiguous_strides(tensor.shape), tensor.start, tensor.data, tensor.nbytes)
            catalog.add(tensor.key, tensor.dtype, tensor.shape, spot)


def _add_disjoint(catalog: Catalog, division: Division, shares: Iterable[Share]) -> None:
    for table, rank in {holding.table: rank for rank, holding in division.by_rank.items()}.items():
        for group in (table.groups[number] for number in division.disjoint(rank)):
            for name in (name for member in group.members for name in (member.key, *member.aliases)):
                catalog.add(name, group.dtype, group.shape)  # an empty tensor is in no file
    alike: dict[tuple[Table, str], list[Share]] = defaultdict(list)
    for share in shares:
        alike[division.by_rank[share.written.rank].table, share.spots].append(share)
    for (table, text), some in alike.items():
        held = [(division.by_rank[share.written.rank].boxes, share) for share in some]
        for number, spots in parse_spots(text):
            group = table.groups[number]
            shards = {
                file: catalog.add_shards([Shard(*boxes[number][:2], share.file(file)) for boxes, share in held])
                for file in sorted({spot[4] for spot in spots})
            }
            for member, spot in zip(group.members, spots, strict=True):
                for name in (member.key, *member.aliases):
                    catalog.add(name, group.dtype, group.shape, Spot(shards[spot[4]], *spot[:4]))


def _add_contested(catalog: Catalog, plan: Plan, shares: Iterable[Share]) -> None:
    def add(copies: Copies, *spots: Spot) -> None:
        piece = copies.piece
        for name in (piece.key, *piece.aliases):
            for key in [name] if copies.common else [ckpt.rank_key(rank, name) for rank in copies.ranks]:
                catalog.add(key, piece.dtype, piece.shape, *spots)

    for copies in plan.copies:
        if not copies.piece.nbytes:  # an empty tensor, or an empty shard: nobody had anything to write
            add(copies)
    for share in shares:
        places = {stored.key: stored for stored in share.written.stored}
        for copies in share.copies:
            piece, at = copies.piece, places[copies.piece.key]
            shards = catalog.add_shards([Shard(piece.offsets, piece.sizes, share.file(at.file))])
            add(copies, Spot(shards, at.strides, at.start, at.data, piece.nbytes))
