"""Turns a checkpoint into one ordinary file, which opens without safelaunch."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch

from . import safetensors_file
from .errors import UsageError
from .files import sync_directory, sync_tree
from .frameworks import Export, frameworks
from .reader import Reader, Storages, only_folders
from .saved import Saved
from .stretches import stretches_of
from .text import say, some
from .weights import MODULE_KINDS, LazyTensor, ModelSource


@contextlib.contextmanager
def opened(checkpoint: Path, storages: Storages = only_folders) -> Iterator[Saved]:
    with Reader(checkpoint, 0, storages) as reader:
        yield Saved.read(reader, 0)


def assemble(checkpoint: Path, storages: Storages = only_folders) -> Export:
    """In its framework's format, if a framework trained. Otherwise a file of each object's state under its keyword."""
    with opened(checkpoint, storages) as saved:
        if _has_stretches(saved):
            say("warning: the export gets the whole weights, but not the state of an optimizer that flattens them")
        if (export := next(filter(None, (framework.export(saved) for framework in frameworks())), None)) is not None:
            return export
        state: dict[str, Any] = {"step": saved.reader.manifest.step}
        for name, kind in saved.kinds.items():
            if kind in (*MODULE_KINDS, "stateful") or (kind == "optimizer" and has_whole_optimizers(saved)):
                state[name] = saved.host_state(name)
        return Export(state, save_file)


def assemble_model(saved: Saved) -> Export | None:
    """The model alone, if its framework has a format for that."""
    return next(filter(None, (framework.export_model(saved) for framework in frameworks())), None)


def choose_model(saved: Saved, keyword: str | None) -> ModelSource:
    """Raises UsageError unless the keyword names a model, or there is only one."""
    models = next(filter(None, (framework.models(saved) for framework in frameworks())), None)
    models = models or {name: ModelSource(name) for name, kind in saved.kinds.items() if kind in MODULE_KINDS}
    if not models:
        raise UsageError(f"the checkpoint has no module, only {some(list(saved.kinds), 20)}; export it to a torch file")
    if keyword is None and len(models) > 1:
        raise UsageError(f"the checkpoint has several models: {', '.join(models)}; choose one with --model KEYWORD")
    if keyword is not None and keyword not in models:
        raise UsageError(f"the checkpoint has no model named {keyword!r}; it has {', '.join(models)}")
    return models[next(iter(models)) if keyword is None else keyword]


def has_whole_optimizers(saved: Saved) -> bool:
    """The optimizer state of flat parameters has no meaning apart from the ranks that hold it."""
    return "flat module" not in saved.kinds.values() and not _has_stretches(saved)


def _has_stretches(saved: Saved) -> bool:
    return any(stretches_of(saved.shared[name]) for name, kind in saved.kinds.items() if kind == "module")


def save_file(state: dict[str, Any], path: Path) -> None:
    """`torch.save`, whole or not at all."""
    with _whole_file(path) as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # torch's zip writer hides the cause of a failed write behind its own error
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def save_safetensors(state: Mapping[str, Any], step: int, path: Path) -> None:
    tensors = {key: value for key, value in state.items() if isinstance(value, LazyTensor | torch.Tensor)}
    with _whole_file(path) as file:
        safetensors_file.write(file, tensors, {"format": "pt", "step": str(step)})
    if others := [key for key in state if key not in tensors]:
        say(f"warning: safetensors holds only tensors, so {some(others)} is left out; load it with strict=False")


@contextlib.contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """A new folder to fill, which gets its name when the block has ended well."""
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    temporary.mkdir(parents=True)
    try:
        yield temporary
        sync_tree(temporary)
        temporary.rename(path)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
    sync_directory(path.parent)


@contextlib.contextmanager
def _whole_file(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with open(temporary, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_directory(path.parent)
