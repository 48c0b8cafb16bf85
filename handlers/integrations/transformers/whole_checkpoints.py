"""Makes a `Trainer`'s `checkpoint-N` appear and go by a rename, so that no kill leaves a part of one."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from safelaunch.files import sync_directory, sync_tree

from ...control.remarks import remark


class OutputFolder:
    """A `Trainer`'s `output_dir`, and our temporary folders in it. `tag` tells them from those of another run."""

    def __init__(self, path: str | Path, tag: str) -> None:
        # `Trainer` pushes nothing to the Hub that begins with an underscore.
        self._path, self._prefix = Path(path), f"_safelaunch-{tag}-"

    def _aside(self, role: str, name: str) -> Path:
        return self._path / f"{self._prefix}{role}-{name}"

    def draft(self, name: str) -> Path:
        """Where the ranks write the checkpoint of that name."""
        return self._aside("draft", name)

    def tidy(self) -> None:
        """Remove what a kill has left. A checkpoint that was about to be replaced gets its name back."""
        for path in list(self._path.glob(f"{self._prefix}*")):
            role, _, name = path.name.removeprefix(self._prefix).partition("-")
            if role == "replaced" and not os.path.lexists(self._path / name):
                with contextlib.suppress(FileNotFoundError):  # another node was first
                    path.rename(self._path / name)
            else:
                shutil.rmtree(path, ignore_errors=True)

    def publish(self, name: str) -> None:
        """Give the draft its name. Each node calls this, and of those that share the folder one does it."""
        claimed, final = self._aside("claimed", name), self._path / name
        try:
            self.draft(name).rename(claimed)
        except FileNotFoundError:
            return
        sync_tree(claimed)
        if final.is_dir():
            _carry_over(final, claimed)
            final.rename(self._aside("replaced", name))
        claimed.rename(final)
        sync_directory(self._path)
        self._discard(self._aside("replaced", name), name)

    def remove(self, name: str) -> None:
        self._discard(self._path / name, name)

    def _discard(self, path: Path, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(path.rename(self._aside("removed", name)), ignore_errors=True)

    def can_rename(self) -> bool:
        """Some mounts of buckets cannot. Then the user is told."""
        probe = self._aside("probe", os.urandom(4).hex())
        probe.mkdir(parents=True)
        try:
            probe = probe.rename(probe.with_name(f"{probe.name}-renamed"))
        except OSError as error:
            remark(
                f"folders in {self._path} cannot be renamed ({error.strerror}), so Trainer writes its checkpoints in "
                "place, and a failure may leave a part of one"
            )
            return False
        finally:
            shutil.rmtree(probe, ignore_errors=True)
        return True


def _carry_over(old: Path, new: Path) -> None:
    """`Trainer` writes into a folder that exists, so whatever it does not write again stays."""
    for entry in old.iterdir():
        target, is_folder = new / entry.name, entry.is_dir() and not entry.is_symlink()
        if is_folder and (target.is_dir() or not os.path.lexists(target)):
            target.mkdir(exist_ok=True)
            _carry_over(entry, target)
        elif not os.path.lexists(target):
            try:
                os.link(entry, target, follow_symlinks=False)
            except OSError:
                shutil.copy2(entry, target, follow_symlinks=False)
