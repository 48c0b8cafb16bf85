"""The parts of an export that no step changes: configurations, tokenizer, and the keys of the weights' files.

They are kept in the run directory for each call of `train`, and again whenever the script has changed them.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safelaunch.checkpoint import Folder, list_folders
from safelaunch.errors import UsageError
from safelaunch.export import whole_folder
from safelaunch.locations import BucketPath, location
from safelaunch.saved import Saved
from safelaunch.storage import Storage, names_in

from ...control import link, run_files
from ...control.remarks import remark
from . import model_files_adapter as adapter

LAYOUT = "safelaunch-layout.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class FolderLayout:
    left_out: list[str] = field(default_factory=list)  # of the model's keys
    adapters: dict[str, dict[str, str | None]] = field(default_factory=dict)  # as `adapter_keys` gives them
    callbacks: dict[str, Any] = field(default_factory=dict)  # `stateful_callbacks`, as training began
    fsdp: dict[str, Any] = field(default_factory=dict)  # as `fsdp_settings` gives them
    fingerprint: str = ""  # of the settings that the folder was written from
    after: list[int] = field(default_factory=list)  # `_order` of the newest checkpoint that it does not describe
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, folder: Path, storage: Storage) -> FolderLayout:
        return cls(**json.loads(storage.get(folder / LAYOUT)))


def _folder(run_directory: Path, call: int, number: int) -> Path:
    return run_directory / "transformers" / f"train-{call}-{number}"


def _kept(run_directory: Path, call: int, storage: Storage) -> list[Path]:
    """Oldest first."""
    folders = (_folder(run_directory, call, number) for number in itertools.count())
    return list(itertools.takewhile(lambda folder: storage.exists(folder / LAYOUT), folders))


def _order(checkpoint: Path) -> list[int]:
    folder = Folder.at(checkpoint)
    return [] if folder is None else [folder.attempt, folder.sequence]


def keep(trainer: Any, run_directory: Path, call: int) -> None:
    """Call it as training begins. Only rank 0 does anything, and it enters no collective."""
    if not trainer.is_world_process_zero():
        return
    try:
        model = adapter.bare_model(trainer)
        fingerprint = adapter.fingerprint(trainer, model)
        work = functools.partial(_keep, trainer, model, fingerprint, run_directory, call)
        run_files.see_to(_folder(run_directory, call, 0), fingerprint, work)
    except Exception as error:  # the script's own classes are saved here, and training does not depend on it
        remark(
            f"the model's configuration and tokenizer cannot be kept ({type(error).__name__}: {error}), so "
            "`safelaunch export` will give the weights and the training state without them"
        )


def _keep(trainer: Any, model: Any, fingerprint: str, run_directory: Path, call: int) -> None:
    kept = _kept(run_directory, call, storage := run_files.storage(run_directory))
    if kept and FolderLayout.read(kept[-1], storage).fingerprint == fingerprint:
        return
    agent = link.current()
    resumed = map(location, filter(None, agent.welcome.resume)) if agent is not None else ()  # perhaps only in memory
    saved = (folder.path for folder in list_folders(run_directory / "checkpoints", storage))
    layout = FolderLayout(
        left_out=adapter.keys_left_out(model),
        adapters=adapter.adapter_keys(trainer, model) if adapter.has_adapters(model) else {},
        callbacks=trainer.state.stateful_callbacks,
        fsdp=adapter.fsdp_settings(trainer),
        fingerprint=fingerprint,
        after=max(map(_order, (*resumed, *saved)), default=[]),
    )
    folder = _folder(run_directory, call, len(kept))
    with _uploaded(folder, storage) if isinstance(folder, BucketPath) else whole_folder(folder) as draft:
        adapter.write_descriptions(trainer, model, draft)
        (draft / LAYOUT).write_text(json.dumps(asdict(layout), default=str))


@contextlib.contextmanager
def _uploaded(folder: Path, storage: Storage) -> Iterator[Path]:
    """A local folder to fill. Its layout reaches the bucket last, and without that the rest does not count."""
    with tempfile.TemporaryDirectory(prefix="safelaunch-") as name:
        yield (draft := Path(name))
        for stale in list(_files_in(folder, storage)):  # of an upload that was cut short
            storage.delete(folder / stale)
        for file in (*_files_in(draft, run_files.storage(draft)), LAYOUT):
            storage.put(folder / file, (draft / file).read_bytes())


def _files_in(folder: Path, storage: Storage) -> Iterator[str]:
    """The relative paths of all but the layout."""
    for name in names_in(storage, folder):
        if name.endswith("/"):
            yield from (name + inner for inner in _files_in(folder / name, storage))
        elif name != LAYOUT:
            yield name


def copy(folder: Path, storage: Storage, target: Path) -> None:
    def fetch(file: str) -> None:
        (target / file).parent.mkdir(parents=True, exist_ok=True)
        with open(target / file, "wb") as output:
            output.writelines(storage.blocks(folder / file))

    storage.each(fetch, _files_in(folder, storage))


def find(saved: Saved) -> Path | None:
    """The files that a checkpoint was trained with. Those of a fork's first are in the run that it came from."""
    reader = saved.reader
    if (found := _beside(reader.folder, saved)) is None and reader.manifest.forked_from:
        with contextlib.suppress(OSError, UsageError):  # our keys need not open that run
            return _beside(location(reader.manifest.forked_from), saved)
    return found


def _beside(checkpoint: Path, saved: Saved) -> Path | None:
    storage, call = saved.reader.storages(checkpoint), saved.reader.manifest.call
    kept = _kept(checkpoint.parent.parent, call, storage) if checkpoint.parent.name == "checkpoints" else []
    return next((f for f in reversed(kept) if FolderLayout.read(f, storage).after < _order(checkpoint)), None)
