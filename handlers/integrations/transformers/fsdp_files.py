"""The files from which a `Trainer` under FSDP resumes. Accelerate's format names each parameter's optimizer state."""

from __future__ import annotations

import json
import math
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from safelaunch.export import save_file
from safelaunch.reader import Reader
from safelaunch.saved import Saved, flat_parts, load_plain

from .model_files import FolderLayout
from .model_files_adapter import bare_key


def write(saved: Saved, layout: FolderLayout, folder: Path) -> None:
    optimizer = _named_optimizer(saved, layout.fsdp["flat"])
    weights = {bare_key(key): value for key, value in saved.host_state("model").items()}
    if layout.adapters and layout.fsdp["version"] == 2 and not layout.fsdp["sharded"]:
        weights = {name: weights[name] for group in optimizer["param_groups"] for name in group["params"]}
    elif layout.adapters:
        weights = {key: weights[str(source)] for key, source in layout.adapters[layout.fsdp["adapter"]].items()}
    if layout.fsdp["sharded"]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that there is no process group
            dcp.save({"model": weights}, checkpoint_id=folder / "pytorch_model_fsdp_0", no_dist=True)
            dcp.save({"optimizer": optimizer}, checkpoint_id=folder / "optimizer_0", no_dist=True)
    else:
        save_file(weights, folder / "pytorch_model_fsdp.bin")
        save_file(optimizer, folder / "optimizer.bin")


def _named_optimizer(saved: Saved, flat_names: dict[str, str]) -> dict[str, Any]:
    """`flat_names` has the first member of each flat parameter that the optimizer was given whole."""
    outline = load_plain(saved.shared["optimizer"][0][2])
    names = [bare_key(str(name)).removeprefix("model.") for group in outline for name, _ in group]
    whole = saved.host_state("optimizer")
    members = {number: {name: whole["state"].get(number)} for number, name in enumerate(names)}
    if saved.kinds["model"] == "flat module":
        members |= _joined_shards(saved, names, flat_names)
    groups = [
        {**group, "params": [name for number in group["params"] for name in members[number]]}
        for group in whole["param_groups"]
    ]
    state = {name: entries for found in members.values() for name, entries in found.items() if entries}
    return {"state": state, "param_groups": groups}


def _joined_shards(saved: Saved, names: list[str], flat_names: dict[str, str]) -> dict[int, dict[str, Any]]:
    """Under the first FSDP each rank has state for its stretch of a parameter, and none if that is empty."""
    flats = json.loads(flat_parts(saved.shared["model"])[0])["flat"]
    homes = {name: (flat, shape) for flat in flats for name, shape in flat["parts"]}
    states = {}
    for rank in {rank for flat in flats for rank in flat["ranks"]}:
        states[rank] = Saved.read(Reader(saved.reader.files, rank), rank).host_state("optimizer")["state"]
    members: dict[int, dict[str, Any]] = {}
    for number, name in enumerate(names):
        if (first := flat_names.get(name, name)) not in homes:  # FSDP ignores it
            continue
        flat, shape = homes[first]
        shards = [entries for rank in flat["ranks"] if (entries := states[rank].get(number))]
        parts = flat["parts"] if name in flat_names else [(name, shape)]
        members[number] = {part: {} for part, _ in parts}
        for key, value in shards[0].items() if shards else ():
            is_sharded, end = isinstance(value, torch.Tensor) and value.dim() > 0, 0
            joined = torch.cat([entries[key].flatten() for entries in shards]) if is_sharded else value
            for part, shape in parts:
                start, end = end, end + math.prod(shape)
                members[number][part][key] = joined[start:end].view(shape).clone() if is_sharded else value
        members[number].pop(None, None)  # type: ignore[call-overload]  # padding
    return members
