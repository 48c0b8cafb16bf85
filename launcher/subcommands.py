"""`safelaunch checkpoints`, `export` and `report`. All work on a live run too."""

from __future__ import annotations

import argparse
import json
import os
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path

from safelaunch import checkpoint as ckpt
from safelaunch import codec, errors
from safelaunch.errors import FatalError, UsageError
from safelaunch.files import replace_text
from safelaunch.text import say, size, some, table

from .store import Store
from .tools import html_report, listing, run_report

LISTING_VERSION = 1


def run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="safelaunch")
    commands = parser.add_subparsers(dest="command", required=True)
    checkpoints = commands.add_parser("checkpoints", description="List a run's checkpoints, newest first.")
    checkpoints.add_argument("run_dir", metavar="RUN_DIR")
    checkpoints.add_argument("--verify", action="store_true", help="read every byte; exit with 1 if any is damaged")
    checkpoints.add_argument("--json", action="store_true")
    export = commands.add_parser("export", description="Write the newest usable checkpoint as one ordinary file.")
    export.add_argument("run_dir", metavar="RUN_DIR")
    export.add_argument("out", metavar="OUT", help="a file that does not exist yet")
    report = commands.add_parser("report", description="Show a run's attempts and failures, and where its time went.")
    report.add_argument("run_dir", metavar="RUN_DIR")
    report.add_argument("--json", action="store_true")
    report.add_argument("--html", metavar="FILE", type=Path, help="write it as one page too")
    arguments = parser.parse_args(argv)
    directory = Path(arguments.run_dir)
    if not any((directory / name).is_dir() for name in ("checkpoints", "events")):
        inner = sorted(path.parent for path in directory.glob("*/events"))
        raise UsageError(f"{directory} is not a run directory" + (f", but {inner[-1]} is" if inner else ""))
    if arguments.command == "report":
        return _report(directory, arguments.json, arguments.html)
    if arguments.command == "export":
        return _export(directory / "checkpoints", Path(arguments.out))
    return _list(directory / "checkpoints", arguments.verify, arguments.json)


def _list(directory: Path, verify: bool, as_json: bool) -> int:
    rows = listing.rows(directory, verify)
    if as_json:
        print(json.dumps({"format_version": LISTING_VERSION, "checkpoints": json.loads(codec.dumps(rows))}, indent=1))
    elif not rows:
        print("no checkpoints")
    else:
        print(table(listing.table_rows(rows)))
    return errors.TRAINING_FAILED if verify and any(row.state == "damaged" for row in rows) else errors.FINISHED


def _report(directory: Path, as_json: bool, page: Path | None) -> int:
    try:
        found = run_report.gather(directory)
    except OSError as error:
        raise UsageError(f"{error.filename or directory} cannot be read: {error.strerror}") from error
    if page is not None:
        try:
            if os.path.lexists(page) and not _is_our_page(page):
                raise UsageError(f"{page} exists and is not a report of ours, and safelaunch does not overwrite it")
            page.parent.stat()
            replace_text(page, html_report.as_html(found))
        except OSError as error:
            raise UsageError(f"{page} cannot be written: {error.strerror}") from error
        say(f"wrote {page}")
    print(codec.dumps(found, indent=1) if as_json else run_report.as_text(found))
    return errors.FINISHED


def _is_our_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, errors="replace") as file:
        return file.read(len(html_report.HEAD)) == html_report.HEAD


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
