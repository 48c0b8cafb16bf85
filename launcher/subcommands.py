"""`safelaunch checkpoints` and `safelaunch export`. Both work on a live run too."""

from __future__ import annotations

import argparse
import json
import os
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from safelaunch import checkpoint as ckpt
from safelaunch import codec, errors
from safelaunch.errors import DamagedError, FatalError, UsageError
from safelaunch.text import say, size, some

from .store import Store, reading

LISTING_VERSION = 1


@dataclass(frozen=True)
class Row:
    name: str
    step: int
    attempt: int
    state: str  # "committed", "verified", "uncommitted" or "damaged"
    problem: str | None = None
    world_size: int | None = None
    reason: str | None = None
    exact: bool | None = None
    bytes: int | None = None
    created: str | None = None


def run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="safelaunch")
    commands = parser.add_subparsers(dest="command", required=True)
    listing = commands.add_parser("checkpoints", description="List a run's checkpoints, newest first.")
    listing.add_argument("run_dir", metavar="RUN_DIR")
    listing.add_argument("--verify", action="store_true", help="read every byte; exit with 1 if any is damaged")
    listing.add_argument("--json", action="store_true")
    export = commands.add_parser("export", description="Write the newest usable checkpoint as one ordinary file.")
    export.add_argument("run_dir", metavar="RUN_DIR")
    export.add_argument("out", metavar="OUT", help="a file that does not exist yet")
    arguments = parser.parse_args(argv)
    directory = Path(arguments.run_dir)
    if not any((directory / name).is_dir() for name in ("checkpoints", "events")):
        raise UsageError(f"{directory} is not a run directory")
    if arguments.command == "export":
        return _export(directory / "checkpoints", Path(arguments.out))
    return _list(directory / "checkpoints", arguments.verify, arguments.json)


def _describe(folder: ckpt.Folder, verify: bool) -> Row | None:
    head = folder.name, folder.step, folder.attempt
    try:
        with reading(folder.path):
            if folder.never_committed():
                return Row(*head, "uncommitted", "its save has not finished")
            found = ckpt.verify(folder.path) if verify else ckpt.read_manifest(folder.path)
    except FileNotFoundError:  # pruned since it was listed
        return None
    except DamagedError as error:
        return Row(*head, "damaged", str(error))
    state = "verified" if verify else "committed"
    return Row(*head, state, None, found.world_size, found.reason, found.exact, found.nbytes, found.created)


def _list(directory: Path, verify: bool, as_json: bool) -> int:
    rows = [row for folder in ckpt.list_folders(directory) if (row := _describe(folder, verify)) is not None]
    if as_json:
        print(json.dumps({"format_version": LISTING_VERSION, "checkpoints": json.loads(codec.dumps(rows))}, indent=1))
    elif not rows:
        print("no checkpoints")
    else:
        table = [("name", "step", "attempt", "ranks", "size", "reason", "exact", "state")]
        for row in rows:
            details = ("-",) * 4
            if row.bytes is not None:
                details = str(row.world_size), size(row.bytes), str(row.reason), "yes" if row.exact else "no"
            state = f"{row.state}: {row.problem}" if row.problem else row.state
            table.append((row.name, str(row.step), str(row.attempt), *details, state))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for line in table:
            print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
    return errors.TRAINING_FAILED if verify and any(row.state == "damaged" for row in rows) else errors.FINISHED


def _export(directory: Path, out: Path) -> int:
    from safelaunch.export import assemble, save_file

    if os.path.lexists(out):
        raise UsageError(f"{out} exists, and safelaunch does not overwrite it")
    sys.path.append(os.getcwd())  # pickled state may name the user's classes
    with Store(directory, lambda text: say(f"warning: {text}")).newest_held() as newest:
        if newest is None:
            raise FatalError(f"{directory.parent} has no checkpoint")
        own = sorted({key.partition("/")[2] for key in ckpt.read_index(newest.path).tensors if ckpt.is_rank_key(key)})
        if any(".flat." in key for key in own):
            say("warning: under FullyShardedDataParallel the file gets the weights, but not the optimizer's state")
        elif own:
            say(f"warning: {some(own)} differ by rank in a way that safelaunch cannot merge; the file gets rank 0's")
        try:
            state = assemble(newest.path)
        except (ImportError, AttributeError, pickle.UnpicklingError) as error:
            raise UsageError(f"the state holds an object whose class cannot be imported from here: {error}") from error
    try:
        save_file(state, out)
    except OSError as error:
        raise UsageError(f"{out} cannot be written: {error.strerror}") from error
    say(f"wrote step {newest.manifest.step} to {out} ({size(out.stat().st_size)})")
    return errors.FINISHED
