"""`safelaunch export`: one checkpoint as one ordinary file or folder."""

from __future__ import annotations

import argparse
import contextlib
import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from safelaunch import checkpoint as ckpt
from safelaunch import errors
from safelaunch.catalog import CatalogReader
from safelaunch.errors import DamagedError, FatalError, StorageError, UsageError
from safelaunch.locations import BucketPath
from safelaunch.reading import ABSENT
from safelaunch.text import say, size, some
from safelaunch.tiers import CheckpointFiles, StorageTier

from ..meter import metered
from ..storage.checkpoints import Checkpoint, Checkpoints
from ..storage.opening import storage_for
from ..storage.selection import at_step, is_pruned, pruned_text

SAFETENSORS = ".safetensors"
TORCH_FILES = (".pt", ".pth", ".bin")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR|CHECKPOINT", help="a run or one checkpoint, by path or URL")
    parser.add_argument("out", metavar="OUT", help=f"a new path. If it ends in {SAFETENSORS}, it gets the model alone")
    parser.add_argument("--step", type=int, metavar="N", help="default: the checkpoint that a launch would resume")
    parser.add_argument("--model-only", action="store_true", help="leave out the training state")
    parser.add_argument("--model", metavar="KEYWORD", help="--model-only, for this one of several protected modules")


def is_checkpoint(folder: Path) -> bool:
    """Whether it is a checkpoint's folder, whole or not, under any name."""
    try:
        names = storage_for(folder).list(folder)
    except ABSENT:  # in a bucket, that is all that a pruned one leaves
        return isinstance(folder, BucketPath) and ckpt.Folder.at(folder) is not None
    return ckpt.DCP_METADATA in names or ckpt.UNPUBLISHED in names or ckpt.Folder.at(folder.resolve()) is not None


def run(source: Path, out: Path, step: int | None, model_only: bool, keyword: str | None) -> int:
    if os.path.lexists(out):
        raise UsageError(f"{out} exists, and safelaunch does not overwrite it")
    sys.path.append(os.getcwd())  # pickled state may name the user's classes
    try:
        with _chosen(source, step) as chosen, _telling_pruning_from_damage(chosen.path):
            _write(chosen, out, model_only or keyword is not None, keyword)
    except DamagedError as error:
        raise FatalError(f"the checkpoint is damaged: {error}; --step chooses another of a run's") from error
    except StorageError:
        raise
    except OSError as error:
        raise FatalError(f"{error.filename or source} cannot be read: {error.strerror}") from error
    nbytes = sum(path.stat().st_size for path in (out, *out.rglob("*")) if path.is_file())
    say(f"wrote step {chosen.manifest.step} to {out} ({size(nbytes)})")
    return errors.FINISHED


@contextlib.contextmanager
def _chosen(source: Path, step: int | None) -> Iterator[Checkpoint]:
    """The checkpoint. In a folder it is verified, and safe from pruning.

    A bucket has no such lock, and would be read twice. There each byte is checked as the export reads it.
    """
    storage, is_bucket = storage_for(source), isinstance(source, BucketPath)
    if is_checkpoint(source):
        folder = source.resolve()
    else:
        checkpoints = Checkpoints(source / "checkpoints", lambda text: say(f"warning: {text}"), storage)
        if step is None and not is_bucket:
            with checkpoints.newest_held() as newest:
                if newest is None:
                    raise FatalError(f"{source} has no checkpoint")
                yield newest
            return
        if step is None:
            if (newest := checkpoints.newest(verify=False, busy=True)) is None:
                raise FatalError(f"{source} has no checkpoint")
            folder = newest.path
        else:
            found = at_step(checkpoints, step)
            if (attempt := checkpoints.history.passed_over_by(found)) is not None:
                say(f"warning: {found.name} was abandoned: attempt {attempt} went on from an earlier checkpoint")
            folder = found.path
    with storage.reading(folder):
        if not storage.exists(folder / ckpt.MANIFEST):
            if storage.exists(folder / ckpt.UNPUBLISHED):
                raise UsageError(f"{folder} is not a whole checkpoint: its save never finished")
            if is_bucket and is_pruned(folder, storage):
                raise UsageError(f"{folder} does not exist; it may have been pruned")
        with _telling_pruning_from_damage(folder):
            manifest, read = ckpt.read_manifest(folder, storage), list[int]()
            if step not in (None, manifest.step):
                raise UsageError(
                    f"{source} has no checkpoint of step {step}; it is the checkpoint of step {manifest.step}"
                )
            if not (is_bucket and manifest.has_block_sums):
                with metered(f"checking step {manifest.step}", manifest.nbytes, lambda: sum(read)):
                    ckpt.verify(folder, storage, read.append)
        yield Checkpoint(folder, manifest)


@contextlib.contextmanager
def _telling_pruning_from_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except DamagedError:
        if is_pruned(folder, storage_for(folder)):
            raise FatalError(f"nothing is written: {pruned_text(folder)}") from None
        raise


def _write(chosen: Checkpoint, out: Path, model_only: bool, keyword: str | None) -> None:
    from safelaunch import export  # it imports torch, which the other subcommands do without

    files = CheckpointFiles(chosen.path, [StorageTier(chosen.path, storage_for(chosen.path))])
    differing = list(CatalogReader(chosen.path, chosen.manifest, files).facts.differing)
    files.close()
    streams = out.suffix.lower() == SAFETENSORS
    try:
        if not streams and not model_only:
            whole = export.assemble(chosen.path, storage_for)
            if not any(".flat." in key for key in differing):
                _warn_of_ranks(differing)
            elif not whole.merges_flat_state:
                say("warning: under FullyShardedDataParallel the file gets the weights, but not the optimizer's state")
            with _writing(out):
                whole.write(whole.contents, out)
            return
        with export.opened(chosen.path, storage_for) as saved:
            model = export.choose_model(saved, keyword)
            _warn_of_ranks([key for key in differing if key.startswith(f"{model.name}.") and ".flat." not in key])
            if streams:
                with _writing(out):
                    export.save_safetensors(model.lazy_state(saved), chosen.manifest.step, out)
            elif keyword is None and out.suffix.lower() not in TORCH_FILES and (own := export.assemble_model(saved)):
                with _writing(out):
                    own.write(own.contents, out)
            else:
                state = model.state(saved)
                with _writing(out):
                    export.save_file(state, out)
    except (ImportError, AttributeError, pickle.UnpicklingError) as error:
        raise UsageError(f"the state holds an object whose class cannot be imported from here: {error}") from error


def _warn_of_ranks(keys: Sequence[str]) -> None:
    if keys:
        say(f"warning: {some(keys)} differ by rank in a way that safelaunch cannot merge; the file gets rank 0's")


@contextlib.contextmanager
def _writing(out: Path) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise UsageError(f"{out} cannot be written: {error.strerror}") from error
