"""Puts one rank's share of a checkpoint into memory, where there is no earlier file to link.

An earlier still file is made again, byte for byte and under its name, from the pieces in it that have not changed. The
copy to the storage then finds that name there, and links it.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import os
import queue
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from . import still_files
from .checkpoint import Chunk, FileEntry
from .folder_storage import FILE_SYSTEM
from .free_memory import check_room, free_memory
from .memfiles import AgentMemory, MemoryFile
from .messages import Ingredient, Piece, Recipe, Written
from .share_writer import Blocks, Item, write_files
from .still_files import Match, for_saving, place
from .storage import Storage
from .tensorfile import MemoryWriter

# In all, for the former bytes of pieces that have changed. Without them, the rest of their file is stored once more.
PATIENCE_SECONDS = 2.0


def hold_share(
    path: Path,
    items: Sequence[Item],
    others: Sequence[Item],
    blocks: Blocks,
    digest: Callable[[Piece], str],
    recipes: Sequence[Recipe],
    memory: AgentMemory,
    storage: Storage = FILE_SYSTEM,
) -> Written:
    """As `write_share`. `others` are pieces that this process can read, and that are in other writers' shares.

    Writers that have the same pieces choose the same recipes. A file is made by the writer of its first piece in use.
    """
    own = {place(item.piece): item for item in items}
    at_hand, digest = {place(item.piece): item for item in others} | own, functools.cache(digest)
    candidates = [(recipe, _unchanged(recipe, at_hand, digest)) for recipe in recipes]
    # First those on which all writers must agree, and of each kind those that need no former bytes.
    candidates.sort(key=lambda pair: (not pair[0].common, len(pair[1]) < len(pair[0].ingredients)))
    matches, patience = dict[str, Match](), PATIENCE_SECONDS
    for recipe, unchanged in candidates:
        used = [part for part in unchanged if part.place not in matches and (recipe.common or part.place in own)]
        if 2 * sum(part.end - part.start for part in used) < recipe.ingredients[-1].end:
            continue
        changed, began = set(recipe.ingredients).difference(unchanged), time.monotonic()
        former = _former_bytes(path.parent, recipe, changed, memory, for_saving(storage), patience)
        patience -= time.monotonic() - began
        if former is not None:
            matches |= {part.place: _match(recipe, part, at_hand[part.place]) for part in used}
            if used[0].place in own:
                memory.take(path.parent.name, recipe.file, _make(path.parent, recipe, at_hand, former, blocks))
    items = [item._replace(still=item.still or name in matches) for name, item in own.items()]

    def create(path: Path, nbytes: int) -> MemoryWriter:
        return MemoryWriter(path, memory.take)

    return write_files(path, items, blocks, lambda item: matches.get(place(item.piece)), create)


def _unchanged(recipe: Recipe, at_hand: Mapping[str, Item], digest: Callable[[Piece], str]) -> list[Ingredient]:
    def is_unchanged(part: Ingredient) -> bool:
        piece, strides, _ = at_hand[part.place]
        return still_files.label(piece, strides, part.start, digest(piece)) == part.label

    return [part for part in recipe.ingredients if part.place in at_hand and is_unchanged(part)]


def _match(recipe: Recipe, part: Ingredient, item: Item) -> Match:
    piece, entry = item.piece, FileEntry(recipe.size, recipe.checksum, recipe.table)
    chunk = Chunk(piece.offsets, piece.sizes, item.strides, recipe.file, part.start, part.data, piece.nbytes)
    return Match(chunk, entry, linked=True)


def _former_bytes(
    folder: Path, recipe: Recipe, changed: Collection[Ingredient], memory: AgentMemory, storage: Storage, seconds: float
) -> dict[Ingredient, bytes] | None:
    """What the file has in the place of these pieces. None if neither memory nor the storage gives it in time."""

    def read(get: Callable[[int, int], bytes]) -> dict[Ingredient, bytes] | None:
        with contextlib.suppress(OSError):
            check_room(2 * sum(part.end - part.start for part in changed), free_memory())
            found = {part: get(part.start, part.end - part.start) for part in changed}
            if all(itertools.starmap(still_files.is_labelled, found.items())):
                return found
        return None

    def read_storage() -> None:
        paths = (folder.with_name(name) / recipe.file for name in recipe.checkpoints)
        answer.put(next(filter(None, (read(functools.partial(storage.get, path)) for path in paths)), None))

    if not changed:
        return {}
    held = next(filter(None, (memory.find(name, recipe.file) for name in recipe.checkpoints)), None)
    if held is not None and (found := read(lambda start, length: os.pread(held.descriptor, length, start))):
        return found
    answer: queue.SimpleQueue[dict[Ingredient, bytes] | None] = queue.SimpleQueue()
    if seconds > 0:
        threading.Thread(target=read_storage, name="safelaunch-former", daemon=True).start()
        with contextlib.suppress(queue.Empty):
            return answer.get(timeout=seconds)
    return None


def _make(
    folder: Path, recipe: Recipe, at_hand: Mapping[str, Item], former: Mapping[Ingredient, bytes], blocks: Blocks
) -> MemoryFile:
    made: list[MemoryFile] = []
    with MemoryWriter(folder / recipe.file, lambda _, __, file: made.append(file)) as file:
        for part in recipe.ingredients:
            if part in former:
                file.add(former[part])
            else:
                piece, strides, _ = at_hand[part.place]
                with contextlib.closing(blocks(piece)) as data:
                    file.add_tensor(piece.key, piece.dtype, piece.sizes, strides, piece.nbytes, data)
        file.add(still_files.footer(recipe.ingredients))
        written = file.finish()
    if (written.size, written.checksum, written.table) != (recipe.size, recipe.checksum, recipe.table):
        raise OSError(errno.EIO, "a tensor changed while it was being written")
    return made[0]
