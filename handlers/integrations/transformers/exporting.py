"""Turns a checkpoint of a protected `Trainer` into the folder that it would have saved. It imports no transformers."""

from __future__ import annotations

import array
import functools
import json
import pickle
import random
import struct
from pathlib import Path
from typing import Any

import torch

from safelaunch.errors import UsageError
from safelaunch.export import choose_model, has_whole_optimizers, opened, save_file, save_safetensors, whole_folder
from safelaunch.frameworks import Export
from safelaunch.reader import Storages
from safelaunch.saved import GLOBAL_GENERATORS, Saved
from safelaunch.tensors import from_bytes
from safelaunch.text import say, some

from ..accelerate import accelerator_state
from . import fsdp_files, model_files
from .callback_state import CALLBACKS
from .model_files_adapter import bare_key
from .progress import PROGRESS, TrainerProgress, saved_place, trainer_state


def export(saved: Saved, resumable: bool) -> Export | None:
    if saved.kinds.get(PROGRESS) != TrainerProgress.kind:
        return None
    write = functools.partial(_write, storages=saved.reader.storages, resumable=resumable)
    return Export(saved.reader.folder, write, merges_flat_state=model_files.find(saved) is not None)


def _write(checkpoint: Path, out: Path, storages: Storages, resumable: bool) -> None:
    with opened(checkpoint, storages) as saved, whole_folder(out) as folder:
        layout = model_files.FolderLayout()
        if (constants := model_files.find(saved)) is None:
            say(
                "warning: the folder gets no configuration and no tokenizer, and any adapter is among all the weights: "
                "what is needed for those is not in a checkpoint but in its run's `transformers/`"
            )
        else:
            layout = model_files.FolderLayout.read(constants, storages(constants))
            model_files.copy(constants, storages(constants), folder)
        _write_weights(saved, layout, folder)
        if resumable:
            _write_training_state(saved, layout, folder)


def _write_weights(saved: Saved, layout: model_files.FolderLayout, folder: Path) -> None:
    """The keys are those in memory. `from_pretrained` takes them too, and `Trainer` resumes no others."""
    state = {bare_key(key): value for key, value in choose_model(saved, "model").lazy_state(saved).items()}
    step = saved.reader.manifest.step
    for inner, keys in layout.adapters.items():
        if not keys:
            raise UsageError("PEFT named no weight of the adapter; an OUT that ends in .safetensors gets all weights")
        if absent := [key for key, source in keys.items() if source not in state]:
            raise UsageError(
                f"PEFT computes {some(absent)} from the live model, so this adapter cannot be exported; an OUT that "
                "ends in .safetensors gets the model's whole state dict"
            )
        weights = {key: state[source] for key, source in keys.items() if source is not None}
        save_safetensors(weights, step, folder / inner / "adapter_model.safetensors")
    if not layout.adapters:
        weights = {key: value for key, value in state.items() if key not in layout.left_out}
        save_safetensors(weights, step, folder / "model.safetensors")


def _write_training_state(saved: Saved, layout: model_files.FolderLayout, folder: Path) -> None:
    fields = {**trainer_state(saved), "stateful_callbacks": _callback_states(saved, layout)}
    (folder / "trainer_state.json").write_text(json.dumps(fields, indent=2, default=_as_json) + "\n")
    if layout.fsdp:
        fsdp_files.write(saved, layout, folder)
    elif saved.kinds.get("optimizer") == "optimizer" and has_whole_optimizers(saved):
        save_file(saved.host_state("optimizer"), folder / "optimizer.pt")
    else:  # without an optimizer's file, `Trainer` does not read the scheduler's
        say("warning: a Trainer that resumes from this folder starts a new optimizer, and its schedule from the start")
    if (place := saved_place(saved)).is_irregular:
        say(
            "warning: the run has changed its world size or skipped batches, and Trainer works out its place in the "
            "data from the step alone, so one that resumes from this folder repeats or leaves out some samples"
        )
    if "best" in place.ending:
        say("warning: the weights are those of the best model, which Trainer had loaded; the rest is of the last step")
    if "scheduler" in saved.kinds:
        save_file(saved.host_state("scheduler"), folder / "scheduler.pt")
    for accelerator in saved.shared.get(accelerator_state.NAME, ())[:1]:
        if accelerator["scaler"]:
            save_file(accelerator["scaler"], folder / "scaler.pt")
    size = saved.reader.manifest.world_size
    for rank in range(size):
        state = pickle.loads(saved.reader.record(rank).own).get(GLOBAL_GENERATORS, {})
        if "numpy" in state:  # else the rank went with its node, and `Trainer` does without the file
            save_file(_rng_state(state, size), folder / ("rng_state.pth" if size == 1 else f"rng_state_{rank}.pth"))


def _callback_states(saved: Saved, layout: model_files.FolderLayout) -> dict[str, Any]:
    """`Trainer` cannot save unless each callback that exports a state has an entry."""
    states = {"TrainerControl": {"args": {}, "attributes": {}}, **layout.callbacks}
    now = saved.host_state(CALLBACKS)
    for kind, entries in states.items():
        for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
            name, attributes = kind if number == 1 else f"{kind}#{number}", entry.get("attributes", {})
            values = {**now["attributes"].get(name, {}), **now["exported"].get(name, {})}
            whole = {key for key in values if f"{name}.{key}" not in now["sealed"]}
            attributes.update((key, values[key]) for key in whole & attributes.keys())
    return states


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _rng_state(state: dict[str, Any], world_size: int) -> dict[str, Any]:
    import numpy

    def tensor(data: bytes) -> torch.Tensor:
        return from_bytes(data, "uint8", (len(data),))

    words, spare = state["python"]
    found = {"python": (random.Random.VERSION, struct.unpack("625I", words), spare), "cpu": tensor(state["torch"])}
    found["numpy"] = state["numpy"]
    if not isinstance(state["numpy"], dict):
        *key, position = array.array("I", state["numpy"][0])
        found["numpy"] = ("MT19937", numpy.array(key, dtype=numpy.uint32), position, *state["numpy"][1:])
    for device in {"cuda", "xpu"} & state.keys():
        found[device] = list(map(tensor, state[device])) if world_size > 1 else tensor(state[device][0])
    return found
