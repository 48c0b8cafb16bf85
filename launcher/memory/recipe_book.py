"""What a node knows of its newest checkpoints' still files, so that a rescue need not ask the storage."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path

from safelaunch.checkpoint import FileEntry
from safelaunch.messages import Piece, Recipe, Written
from safelaunch.still_files import SOURCES, place, read_recipe
from safelaunch.storage import Storage

_CHECKPOINTS = 3


class RecipeBook:
    """Any thread may call. It is only advice: a writer proves each recipe, and does without one that is missing."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: dict[str, dict[str, Recipe]] = {}  # by checkpoint, oldest first, and by file

    def learn(self, folder: Path, files: Mapping[str, FileEntry], storage: Storage = SOURCES) -> None:
        """Take in all the still files of a checkpoint on the storage, as every node does."""
        self._learn(folder, files, storage, common=True)

    def _learn(self, folder: Path, files: Mapping[str, FileEntry], storage: Storage, common: bool) -> None:
        for name, entry in files.items():
            with self._lock:
                recipe = next((found[name] for found in self._known.values() if name in found), None)
            if (recipe := recipe or read_recipe(folder / name, entry, storage)) is not None:
                with self._lock:
                    some = self._known.setdefault(folder.name, {})
                    some[name] = dataclasses.replace(recipe, common=True) if common else some.get(name, recipe)
                    if len(self._known) > _CHECKPOINTS:
                        del self._known[next(iter(self._known))]

    def learn_written(self, folder: Path, written: Written, storage: Storage) -> None:
        """Take in those that a writer on this node has used."""
        files = {found.file: FileEntry(found.size, found.checksum, found.table) for found in written.still}
        self._learn(folder, files, storage, common=False)

    def recipes(self, pieces: Iterable[Piece], alone: bool) -> tuple[Recipe, ...]:
        """Those that have one of `pieces`, best first. Two copies are used in turn, as by `Heritage`.

        `alone` says that no other node has writers.
        """
        with self._lock:
            known = {name: dict(some) for name, some in reversed(self._known.items())}
        latest, before, *older = (*known.values(), dict[str, Recipe](), dict[str, Recipe]())
        found = {name: recipe for name, recipe in sorted(before.items()) if name not in latest}
        for some in (latest, *older):
            found |= dict(sorted(some.items()))
        places = set(map(place, pieces)) if found else set()
        return tuple(
            dataclasses.replace(
                recipe,
                checkpoints=tuple(name for name in known if recipe.file in known[name]),
                common=alone or recipe.common,
            )
            for recipe in found.values()
            if any(part.place in places for part in recipe.ingredients)
        )
