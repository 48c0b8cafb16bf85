"""Turns a checkpoint of a protected fit into the file that Lightning would have saved."""

from __future__ import annotations

import io
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from safelaunch.export import has_whole_optimizers, save_file
from safelaunch.frameworks import Export
from safelaunch.locations import BucketPath
from safelaunch.reading import ABSENT
from safelaunch.saved import Saved
from safelaunch.text import say
from safelaunch.weights import ModelSource

from ...control import run_files

TRAIN_DATA = "train data"  # the kind of the slot that only a fit has


def export(saved: Saved) -> Export | None:
    if saved.kinds.get("data") != TRAIN_DATA:
        return None
    if not read_constants(saved):
        say("warning: the file gets no hyperparameters, which are not in a checkpoint but in its run's `lightning/`")
    return Export(contents(saved), save_file)


def models(saved: Saved) -> dict[str, ModelSource] | None:
    """The LightningModule, and the average of its weights if `WeightAveraging` keeps one. Both load into the first."""
    if saved.kinds.get("data") != TRAIN_DATA:
        return None
    averages = [name for name in saved.kinds if name.startswith("averages.")]
    found = {"average" if len(averages) == 1 else name: ModelSource(name, True, "module.") for name in averages}
    return {"model": ModelSource("model", as_named=True), **found}


def contents(saved: Saved, weights_only: bool = False) -> dict[str, Any]:
    def all_of(prefix: str) -> list[Any]:
        return [saved.host_state(name, as_named=True) for name in saved.kinds if name.startswith(prefix)]

    progress, manifest = saved.host_state("trainer"), saved.reader.manifest
    result = read_constants(saved)
    result.update(saved.host_state("hooks"))
    result.update(
        epoch=progress["epoch"], global_step=manifest.step, state_dict=saved.host_state("model", as_named=True)
    )
    result["pytorch-lightning_version"] = progress["version"]
    result["loops"] = {**result.get("loops", {}), "fit_loop": progress["counters"]}
    if weights_only or not has_whole_optimizers(saved):
        del result["callbacks"]
        return result
    result.update(optimizer_states=all_of("optimizers."), lr_schedulers=saved.host_state("schedulers"))
    for average in all_of("averages.")[:1]:  # as WeightAveraging lays it out
        inner = OrderedDict((key[7:], value) for key, value in average.items() if key.startswith("module."))
        rest = {key: value for key, value in average.items() if not key.startswith("module.")}
        result.update(current_model_state=result["state_dict"], state_dict=inner, averaging_state=rest)
    return result


def read_constants(saved: Saved) -> dict[str, Any]:
    """Empty for a checkpoint that has been copied out of its run."""
    parent = saved.reader.folder.parent
    path = _constants_path(parent.parent, saved.reader.manifest.call)
    try:
        data = saved.reader.storages(path).get(path) if parent.name == "checkpoints" else b""
    except ABSENT:
        return {}
    return dict(torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)) if data else {}


def _constants_path(run_directory: Path, call: int) -> Path:
    return run_directory / "lightning" / f"fit-{call}.pt"


def save_constants(run_directory: Path, call: int, constants: dict[str, Any]) -> None:
    """The parts of a Lightning checkpoint that no step changes, hyperparameters above all. They are kept once."""
    path = _constants_path(run_directory, call)
    storage = run_files.storage(path)

    def save() -> None:
        if isinstance(path, BucketPath):
            torch.save(constants, data := io.BytesIO())
            storage.put(path, data.getvalue())
        else:
            save_file(constants, path)

    run_files.see_to(path, "saved", lambda: None if storage.exists(path) else save())
