"""Takes another run's checkpoint into this run, which then needs nothing of the other."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from safelaunch import checkpoint as ckpt
from safelaunch.locations import BucketPath
from safelaunch.storage import SizedParts, Storage

from .checkpoints import Checkpoint, Checkpoints
from .selection import storage_of


def fork(checkpoints: Checkpoints, source: Checkpoint, attempt: int, go_on: Callable[[], bool]) -> Checkpoint:
    """Publish `source`, and the checkpoints of its earlier calls, as the first of `attempt`.

    Raises InterruptedError once `go_on` says no. After any error, nothing of the copy is left.
    """
    storage, made = checkpoints.storage, list[Path]()
    theirs = storage_of(checkpoints, source.path)
    lineage: list[str | None] = []
    try:
        for name in source.lineage:
            if name is None:
                lineage.append(None)
                continue
            original = source.path.with_name(name)
            with theirs.reading(original):
                manifest = ckpt.read_manifest(original, theirs)
                folder = checkpoints.new_folder(manifest.step, attempt, len(made) + 1)
                checkpoints.begin(folder)
                made.append(folder)
                copy = functools.partial(_copy, theirs, original, storage, folder, go_on)
                (theirs if isinstance(original, BucketPath) else storage).each(copy, manifest.files)
            manifest = dataclasses.replace(
                manifest, attempt=attempt, earlier=tuple(lineage), milestone=True, forked_from=str(original)
            )
            storage.publish(folder / ckpt.MANIFEST, ckpt.manifest_text(manifest).encode())
            lineage.append(folder.name)
    except BaseException:
        for folder in reversed(made):
            with contextlib.suppress(OSError):
                checkpoints.discard(folder)
        raise
    return Checkpoint(made[-1], manifest)


def _copy(theirs: Storage, original: Path, ours: Storage, folder: Path, go_on: Callable[[], bool], name: str) -> None:
    def parts() -> Iterator[bytes]:
        for block in theirs.blocks(original / name):
            if not go_on():
                raise InterruptedError
            yield bytes(block)

    if not go_on():
        raise InterruptedError
    if theirs is ours:
        ours.link(original / name, folder / name)
    else:
        ours.put_if_absent(folder / name, SizedParts(parts(), theirs.size(original / name)))
