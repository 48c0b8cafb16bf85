"""Turns a checkpoint into one ordinary file, which opens without safelaunch."""

from __future__ import annotations

import os
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from .files import sync_directory
from .reader import Reader
from .saved import Saved


def assemble(checkpoint: Path, *, weights_only: bool = False) -> dict[str, Any]:
    """A Lightning checkpoint if a `Trainer` was protected. Otherwise each object's state under its keyword."""
    with Reader(checkpoint, 0) as reader:
        saved = Saved.read(reader, 0)
        # The optimizer state of flat parameters has no meaning apart from the ranks that hold it.
        flat = "flat module" in saved.kinds.values()
        if saved.kinds.get("data") == "train data":
            return _lightning(saved, weights_only or flat)
        state: dict[str, Any] = {"step": reader.manifest.step}
        for name, kind in saved.kinds.items():
            if kind in ("module", "flat module", "stateful") or (kind == "optimizer" and not flat):
                state[name] = saved.host_state(name)
        return state


def _lightning(saved: Saved, weights_only: bool) -> dict[str, Any]:
    def all_of(prefix: str) -> list[Any]:
        return [saved.host_state(name, as_named=True) for name in saved.kinds if name.startswith(prefix)]

    progress, manifest = saved.host_state("trainer"), saved.reader.manifest
    path = _constants_path(saved.reader.folder.parent.parent, manifest.call)
    result: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=False) if path.exists() else {}
    result.update(saved.host_state("hooks"))
    result.update(
        epoch=progress["epoch"], global_step=manifest.step, state_dict=saved.host_state("model", as_named=True)
    )
    result["pytorch-lightning_version"] = progress["version"]
    result["loops"] = {**result.get("loops", {}), "fit_loop": progress["counters"]}
    if weights_only:
        del result["callbacks"]
        return result
    result.update(optimizer_states=all_of("optimizers."), lr_schedulers=saved.host_state("schedulers"))
    for average in all_of("averages.")[:1]:  # as WeightAveraging lays it out
        inner = OrderedDict((key[7:], value) for key, value in average.items() if key.startswith("module."))
        rest = {key: value for key, value in average.items() if not key.startswith("module.")}
        result.update(current_model_state=result["state_dict"], state_dict=inner, averaging_state=rest)
    return result


def _constants_path(run_directory: Path, call: int) -> Path:
    return run_directory / "lightning" / f"fit-{call}.pt"


def save_constants(run_directory: Path, call: int, constants: dict[str, Any]) -> None:
    """The parts of a Lightning checkpoint that no step changes, hyperparameters above all. They are kept once."""
    if not (path := _constants_path(run_directory, call)).exists():
        save_file(constants, path)


def save_file(state: dict[str, Any], path: Path) -> None:
    """`torch.save`, whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with open(temporary, "xb") as file:
            try:
                torch.save(state, file)
            except RuntimeError as error:  # torch's zip writer hides the cause of a failed write behind its own error
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_directory(path.parent)
