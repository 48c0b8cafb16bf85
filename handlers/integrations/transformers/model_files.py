"""The parts of an export that no step changes: configurations, tokenizer, and the keys of the weights' files.

They are kept in the run directory for each call of `train`, and again whenever the script has changed them.
"""

from __future__ import annotations

import functools
import itertools
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safelaunch.checkpoint import Folder
from safelaunch.export import whole_folder
from safelaunch.saved import Saved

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
    def read(cls, folder: Path) -> FolderLayout:
        return cls(**json.loads((folder / LAYOUT).read_text()))


def _folder(run_directory: Path, call: int, number: int) -> Path:
    return run_directory / "transformers" / f"train-{call}-{number}"


def _kept(run_directory: Path, call: int) -> list[Path]:
    """Oldest first."""
    folders = (_folder(run_directory, call, number) for number in itertools.count())
    return list(itertools.takewhile(lambda folder: (folder / LAYOUT).exists(), folders))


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
    kept = _kept(run_directory, call)
    if kept and FolderLayout.read(kept[-1]).fingerprint == fingerprint:
        return
    agent = link.current()
    resumed = map(Path, filter(None, agent.welcome.resume)) if agent is not None else ()  # perhaps only in memory
    layout = FolderLayout(
        left_out=adapter.keys_left_out(model),
        adapters=adapter.adapter_keys(trainer, model) if adapter.has_adapters(model) else {},
        callbacks=trainer.state.stateful_callbacks,
        fsdp=adapter.fsdp_settings(trainer),
        fingerprint=fingerprint,
        after=max(map(_order, (*resumed, *run_directory.glob("checkpoints/*"))), default=[]),
    )
    with whole_folder(_folder(run_directory, call, len(kept))) as draft:
        adapter.write_descriptions(trainer, model, draft)
        (draft / LAYOUT).write_text(json.dumps(asdict(layout), default=str))


def find(saved: Saved) -> Path | None:
    """The files that a checkpoint was trained with. Those of a fork's first are in the run that it came from."""
    manifest = saved.reader.manifest
    for path in (saved.reader.folder, *([Path(manifest.forked_from)] if manifest.forked_from else [])):
        for folder in reversed(_kept(path.parent.parent, manifest.call) if path.parent.name == "checkpoints" else []):
            if FolderLayout.read(folder).after < _order(path):
                return folder
    return None
