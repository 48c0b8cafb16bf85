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
from safelaunch.reading import ABSENT
from safelaunch.storage import FILE_SYSTEM
from safelaunch.text import say, size, some

from ..meter import metered
from ..storage.checkpoints import Checkpoint, Checkpoints
from ..storage.selection import at_step

SAFETENSORS = ".safetensors"
TORCH_FILES = (".pt", ".pth", ".bin")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR|CHECKPOINT", help="a run, or the folder of one checkpoint")
    parser.add_argument("out", metavar="OUT", help=f"a new path. If it ends in {SAFETENSORS}, it gets the model alone")
    parser.add_argument("--step", type=int, metavar="N", help="default: the checkpoint that a launch would resume")
    parser.add_argument("--model-only", action="store_true", help="leave out the training state")
    parser.add_argument("--model", metavar="KEYWORD", help="--model-only, for this one of several protected modules")


def is_checkpoint(folder: Path) -> bool:
    """Whether it is a checkpoint's folder, whole or not, under any name."""
    try:
        names = FILE_SYSTEM.list(folder)
    except ABSENT:
        return False
    return ckpt.DCP_METADATA in names or ckpt.UNPUBLISHED in names or ckpt.Folder.at(folder.resolve()) is not None


def run(source: Path, out: Path, step: int | None, model_only: bool, keyword: str | None) -> int:
    if os.path.lexists(out):
        raise UsageError(f"{out} exists, and safelaunch does not overwrite it")
    sys.path.append(os.getcwd())  # pickled state may name the user's classes
    try:
        with _chosen(source, step) as chosen:
            _write(chosen, out, model_only or keyword is not None, keyword)
    except DamagedError as error:
        raise FatalError(f"the checkpoint is damaged: {error}") from error
    except StorageError:
        raise
    except OSError as error:
        raise FatalError(f"{error.filename or source} cannot be read: {error.strerror}") from error
    nbytes = sum(path.stat().st_size for path in (out, *out.rglob("*")) if path.is_file())
    say(f"wrote step {chosen.manifest.step} to {out} ({size(nbytes)})")
    return errors.FINISHED


@contextlib.contextmanager
def _chosen(source: Path, step: int | None) -> Iterator[Checkpoint]:
    """The checkpoint, verified, and safe from pruning."""
    if is_checkpoint(source):
        folder = source.resolve()
    else:
        checkpoints = Checkpoints(source / "checkpoints", lambda text: say(f"warning: {text}"))
        if step is None:
            with checkpoints.newest_held() as newest:
                if newest is None:
                    raise FatalError(f"{source} has no checkpoint")
                yield newest
            return
        found = at_step(checkpoints, step)
        if (attempt := checkpoints.history.passed_over_by(found)) is not None:
            say(f"warning: {found.name} was abandoned: attempt {attempt} went on from an earlier checkpoint")
        folder = found.path
    with FILE_SYSTEM.reading(folder):
        if not FILE_SYSTEM.exists(folder / ckpt.MANIFEST) and FILE_SYSTEM.exists(folder / ckpt.UNPUBLISHED):
            raise UsageError(f"{folder} is not a whole checkpoint: its save never finished")
        manifest, read = ckpt.read_manifest(folder), list[int]()
        if step not in (None, manifest.step):
            raise UsageError(f"{source} has no checkpoint of step {step}; it is the checkpoint of step {manifest.step}")
        with metered(f"checking step {manifest.step}", manifest.nbytes, lambda: sum(read)):
            ckpt.verify(folder, FILE_SYSTEM, read.append)
        yield Checkpoint(folder, manifest)


def _write(chosen: Checkpoint, out: Path, model_only: bool, keyword: str | None) -> None:
    from safelaunch import export  # it imports torch, which the other subcommands do without

    differing = list(CatalogReader(chosen.path, chosen.manifest).facts.differing)
    streams = out.suffix.lower() == SAFETENSORS
    try:
        if not streams and not model_only:
            whole = export.assemble(chosen.path)
            if not any(".flat." in key for key in differing):
                _warn_of_ranks(differing)
            elif not whole.merges_flat_state:
                say("warning: under FullyShardedDataParallel the file gets the weights, but not the optimizer's state")
            with _writing(out):
                whole.write(whole.contents, out)
            return
        with export.opened(chosen.path) as saved:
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
