"""Takes another run's checkpoint into this run, which then needs nothing of the other."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path

from safelaunch import checkpoint as ckpt

from .checkpoints import Checkpoint, Checkpoints


def fork(checkpoints: Checkpoints, source: Checkpoint, attempt: int, go_on: Callable[[], bool]) -> Checkpoint:
    """Publish `source`, and the checkpoints of its earlier calls, as the first of `attempt`.

    Raises InterruptedError once `go_on` says no. After any error, nothing of the copy is left.
    """
    storage, made = checkpoints.storage, list[Path]()
    lineage: list[str | None] = []
    try:
        for name in source.lineage:
            if name is None:
                lineage.append(None)
                continue
            original = source.path.with_name(name)
            with storage.reading(original):
                manifest = ckpt.read_manifest(original, storage)
                folder = checkpoints.new_folder(manifest.step, attempt, len(made) + 1)
                checkpoints.begin(folder)
                made.append(folder)
                for file in manifest.files:
                    if not go_on():
                        raise InterruptedError
                    storage.link(original / file, folder / file)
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
