"""`safelaunch checkpoints`, `export`, `report` and `save`. All work on a live run too."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Sequence
from pathlib import Path

from safelaunch import codec, errors
from safelaunch.errors import StorageError, UsageError
from safelaunch.files import replace_text
from safelaunch.locations import BucketPath, is_url, parse_location
from safelaunch.storage import Storage, names_in
from safelaunch.text import say, table

from .storage.opening import check_readable, open_location
from .tools import export, html_report, listing, pinning, run_report, save

LISTING_VERSION = 1
_SIGNS_OF_A_RUN = {"checkpoints/", "events/", ".safelaunch-lock"}  # a bucket has only the last until its first event
_SEARCHED = 16  # folders of a bucket, for a run inside one that is none


def run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="safelaunch")
    commands = parser.add_subparsers(dest="command", required=True)
    checkpoints = commands.add_parser("checkpoints", description="List a run's checkpoints, newest first.")
    checkpoints.add_argument("run_dir", metavar="RUN_DIR")
    checkpoints.add_argument("--verify", action="store_true", help="read every byte; exit with 1 if any is damaged")
    checkpoints.add_argument("--json", action="store_true")
    pins = checkpoints.add_mutually_exclusive_group()
    pins.add_argument("--pin", metavar="STEP|NAME", help="keep this checkpoint for good")
    pins.add_argument("--unpin", metavar="STEP|NAME", help="let it be pruned again, also if it is a milestone")
    export.add_arguments(commands.add_parser("export", description="Write a checkpoint as one ordinary file."))
    report = commands.add_parser("report", description="Show a run's attempts and failures, and where its time went.")
    report.add_argument("run_dir", metavar="RUN_DIR")
    report.add_argument("--json", action="store_true")
    report.add_argument("--html", metavar="FILE", help="write it as one page too")
    save.add_arguments(commands.add_parser("save", description="Make a live job checkpoint now, and wait for it."))
    arguments = parser.parse_args(argv)
    out = local_path(arguments.out) if arguments.command == "export" else None
    page = local_path(arguments.html) if arguments.command == "report" and arguments.html is not None else None
    directory, storage = open_location(arguments.run_dir)
    check_readable(directory, storage)
    if arguments.command != "export" or not export.is_checkpoint(directory):
        _check_run_dir(directory, storage)
    if out is not None:
        return export.run(directory, out, arguments.step, arguments.model_only, arguments.model)
    if arguments.command == "save":
        return save.run(directory, arguments.keep, arguments.timeout)
    if arguments.command == "report":
        return _report(directory, arguments.json, page)
    if (which := arguments.unpin if arguments.pin is None else arguments.pin) is not None:
        pinning.change(directory, which, pin=arguments.pin is not None)
        if not arguments.verify and not arguments.json:
            return errors.FINISHED
    return _list(directory / "checkpoints", arguments.verify, arguments.json)


def local_path(text: str) -> Path:
    if is_url(text):
        raise UsageError("the output must be a path on this machine, not a URL; write it here, and upload it")
    return parse_location(text)


def _check_run_dir(directory: Path, storage: Storage) -> None:
    if not _SIGNS_OF_A_RUN.isdisjoint(names := names_in(storage, directory)):
        return
    if isinstance(directory, BucketPath):
        folders = list[Path](directory / name for name in sorted(names) if name.endswith("/"))[-_SEARCHED:]
        listings = storage.each(lambda folder: names_in(storage, folder), folders)
        inner = [folder for folder, found in zip(folders, listings, strict=True) if "events/" in found]
    else:
        inner = sorted(path.parent for path in directory.glob("*/events"))
    raise UsageError(f"{directory} is not a run directory" + (f", but {inner[-1]} is" if inner else ""))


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
    except StorageError:
        raise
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
