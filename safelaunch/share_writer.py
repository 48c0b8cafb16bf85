"""Puts one rank's share of a checkpoint into data files: what has changed into a new one, the rest into still files."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from . import still_files
from .messages import Ingredient, Piece, StillFile, Stored, Written
from .still_files import Heritage, Match
from .tensorfile import FileWriter

LEAST_STILL_BYTES = 1 << 18  # less is not worth a file and a sync
MOST_STILL_BYTES = 1 << 32  # unless one piece has more. S3 copies no object above 5 GiB in one request


class Item(NamedTuple):
    piece: Piece
    strides: tuple[int, ...]
    still: bool  # whether it seems not to have been changing. That only decides where it is looked for and put


Blocks = Callable[[Piece], Generator[memoryview, None, None]]


def write_share(
    path: Path, rank: int, items: Sequence[Item], blocks: Blocks, digest: Callable[[Piece], str], heritage: Heritage
) -> Written:
    """`digest` gives the XXH3-128 of all that `blocks` would give. It is asked for only of still pieces."""

    def take(item: Item) -> Match | None:
        return heritage.take(rank, item.piece, item.strides, digest(item.piece))

    return write_files(path, items, blocks, take, functools.partial(FileWriter, storage=heritage.storage))


def write_files(
    path: Path,
    items: Sequence[Item],
    blocks: Blocks,
    take: Callable[[Item], Match | None],
    create: Callable[[Path, int], FileWriter],
) -> Written:
    """`take` looks for a still piece in the files that the checkpoint can take over."""
    files: dict[str, StillFile] = {}
    numbers: dict[str, int] = {}
    stored: list[Stored] = []
    # What is proven to have lasted is kept apart from what only seems to, which may leave its file half useless.
    moving, unproven, proven = list[Item](), list[Item](), list[Item]()
    for item in items:
        piece, strides, still = item
        if not still:
            moving.append(item)
        elif (match := take(item)) is None:
            unproven.append(item)
        elif not match.linked:
            proven.append(item)
        else:
            chunk, name = match.chunk, match.chunk.file
            used = (files[name].used if name in files else 0) + chunk.data + chunk.nbytes - chunk.start
            files[name] = StillFile(name, match.file.size, match.file.checksum, used, match.file.table)
            number = numbers.setdefault(name, len(files))
            stored.append(Stored(piece.key, strides, chunk.start, chunk.data, number))
    for some in (proven, unproven):
        if _nbytes(some) < LEAST_STILL_BYTES:
            moving += some
            continue
        for batch in _batches(some):
            new = _write_still(create(path.with_name(still_files.new_name()), _nbytes(batch)), batch, blocks)
            files[new.file] = StillFile(new.file, new.size, new.checksum, new.size, new.table)
            stored += (dataclasses.replace(at, file=len(files)) for at in new.stored)
    with create(path, _nbytes(moving)) as file:
        for piece, strides, _ in moving:
            with contextlib.closing(blocks(piece)) as data:
                file.add_tensor(piece.key, piece.dtype, piece.sizes, strides, piece.nbytes, data)
        written = file.finish()
    return dataclasses.replace(written, stored=(*written.stored, *stored), still=tuple(files.values()))


def _nbytes(items: Sequence[Item]) -> int:
    return sum(item.piece.nbytes for item in items)


def _batches(items: Sequence[Item]) -> list[list[Item]]:
    batches, room = list[list[Item]](), -1
    for item in items:
        if item.piece.nbytes > room:
            batches.append([])
            room = MOST_STILL_BYTES
        batches[-1].append(item)
        room -= item.piece.nbytes
    return batches


def _write_still(file: FileWriter, items: Sequence[Item], blocks: Blocks) -> Written:
    """The labels are made from the bytes as they are written, so they are right whatever the source does meanwhile."""
    parts, digest = [], xxhash.xxh3_128()

    def digested(block: memoryview) -> memoryview:
        digest.update(block)
        return block

    with file:
        for piece, strides, _ in items:
            digest.reset()
            with contextlib.closing(blocks(piece)) as data:
                at = file.add_tensor(piece.key, piece.dtype, piece.sizes, strides, piece.nbytes, map(digested, data))
            label = still_files.label(piece, strides, at.start, digest.hexdigest())
            parts.append(Ingredient(still_files.place(piece), at.start, at.data, at.data + piece.nbytes, label))
        file.add(still_files.footer(parts))
        return file.finish()
