"""Checks this checkout of safelaunch on a GPU, and times it. Nothing is installed, and no network is needed.

It needs torch, NumPy, Lightning, transformers and xxhash in the Python that runs it. The exit status is 0 if all that
applies has passed and met its target, 1 if not, and 2 if nothing could run.
"""

import argparse
import dataclasses
import fnmatch
import json
import os
import signal
import sys
import tempfile
import textwrap
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from .checks import CHECKS, Trial
from .jobs import CheckError, DeadlineError, Launches
from .machine import UnfitError, prepare
from .timings import TIMINGS

GPU_SECONDS = 460  # so that it ends within 8 minutes, the last clean-up included
CPU_PATIENCE = 4  # times as long: CI's machines are slow and shared, and only a hang should come near a deadline
TIMINGS_SHARE = 0.4  # of the time limit is kept for them
LEAST_SECONDS = 2  # with less time left, a check is not begun
GOOD = ("passed", "not judged", "does not apply")


@dataclasses.dataclass
class Outcome:
    name: str
    about: str
    status: str  # one of GOOD, or: failed, warned, missed, timed out, not run
    seconds: float = 0.0
    problems: list[str] = dataclasses.field(default_factory=list)
    remarks: list[str] = dataclasses.field(default_factory=list)
    figures: dict = dataclasses.field(default_factory=dict)

    def __str__(self):
        status = self.status if self.status in GOOD else self.status.upper()
        details = "".join(f"\n{textwrap.indent(text, ' ' * 6)}" for text in (*self.problems, *self.remarks))
        return f"{status:15}{self.seconds:4.0f} s  {self.name}: {self.about}{details}"


def perform(check, launches, end, patience):
    began, gpus = time.monotonic(), len(launches.machine.gpus)
    if gpus < check.gpus:
        need = "a GPU" if check.gpus == 1 else f"{check.gpus} GPUs"
        return Outcome(check.name, f"it needs {need}", "does not apply")
    if end - began < LEAST_SECONDS:
        return Outcome(check.name, "no time was left; see --only and --time-limit", "not run")
    trial, status = Trial(check.name, launches, min(end, began + check.seconds * patience)), "failed"
    try:
        check.run(trial)
    except CheckError as error:
        status = "timed out" if isinstance(error, DeadlineError) else status
        trial.problems.append(str(error))
    except Exception:
        trial.problems.append(f"a fault in the check itself:\n{traceback.format_exc()}")
    else:
        if trial.problems:
            trial.problems.append(f"see {launches.out / check.name}")
        elif trial.warned:
            status = "warned"
        else:
            status = "missed" if trial.missed else "passed" if trial.judged else "not judged"
    seconds = time.monotonic() - began
    return Outcome(check.name, check.about, status, seconds, trial.problems, trial.remarks, trial.figures)


def run_all(launches, checks, timings, at_once, end, patience=1):
    """Runs the checks side by side, then each timing alone. Prints each outcome, and adds it to results.json."""
    outcomes, machine = [], launches.machine

    def record(outcome):
        outcomes.append(outcome)
        results = {
            "format_version": 1,
            "gpus": machine.gpus,
            "versions": machine.versions,
            "complete": len(outcomes) == len(checks) + len(timings),
            "checks": list(map(dataclasses.asdict, outcomes)),
        }
        (launches.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
        print(outcome, flush=True)

    checks_end = end - (end - time.monotonic()) * TIMINGS_SHARE * len(timings) / len(TIMINGS)
    checks = sorted(checks, key=lambda check: check.gpus <= len(machine.gpus))  # those that do not apply first
    with ThreadPoolExecutor(at_once) as pool:
        try:
            for done in as_completed([pool.submit(perform, check, launches, checks_end, patience) for check in checks]):
                record(done.result())
            for timing in timings:
                record(pool.submit(perform, timing, launches, end, patience).result())
        finally:
            launches.stop()
    return outcomes


def positive(text):
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def parse(argv):
    known = [check.name for check in (*CHECKS, *TIMINGS)]
    listing = "".join(f"\n  {check.name:36}{check.about}" for check in (*CHECKS, *TIMINGS))
    parser = argparse.ArgumentParser(
        "gpu-check", None, __doc__, f"checks:{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, cores = parser.add_argument, len(os.sched_getaffinity(0))
    add("--cpu", action="store_true", help="try this script itself, on gloo with small models")
    add("--only", metavar="NAMES", default="*", help="some checks, such as ddp,'blocked-*'")
    add("--out", metavar="DIR", type=Path, help="a new or empty folder for the results (gpu-check-results/TIME)")
    add("--wheels", metavar="DIR", type=Path, help="a folder with the wheels of what this Python lacks")
    add("--jobs", metavar="N", type=positive, default=min(6, max(2, cores // 3)), help="checks at once (%(default)s)")
    add("--time-limit", metavar="SECONDS", type=positive, help=f"for the whole run ({GPU_SECONDS} on a GPU)")
    options = parser.parse_args(argv)
    chosen = {pattern: fnmatch.filter(known, pattern) for pattern in options.only.split(",")}
    if unknown := [pattern for pattern, names in chosen.items() if not names]:
        parser.error(f"--only: no check is named {unknown[0]!r}; --help lists them")
    options.only = {name for names in chosen.values() for name in names}
    options.out = (options.out or Path("gpu-check-results", time.strftime("%Y%m%d-%H%M%S"))).absolute()
    if options.out.exists() and (not options.out.is_dir() or any(options.out.iterdir())):
        parser.error(f"--out: {options.out} is not an empty folder")
    return options


def main(argv=None):
    options, began = parse(argv), time.monotonic()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    patience = CPU_PATIENCE if options.cpu else 1
    end = began + (options.time_limit or GPU_SECONDS * patience)
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        try:
            machine = prepare(Path(scratch), options.cpu, options.wheels)
            options.out.mkdir(parents=True, exist_ok=True)
        except (UnfitError, OSError) as error:
            print(f"gpu-check: {error}", file=sys.stderr)
            return 2
        print(", ".join(f"{name} {version}" for name, version in machine.versions.items()))
        where = " and ".join(machine.gpus[:2]) or "CPUs with gloo, which shows nothing about a GPU"
        print(f"two ranks on {'one ' * (len(machine.gpus) == 1)}{where}\n", flush=True)
        checks, timings = ([check for check in some if check.name in options.only] for some in (CHECKS, TIMINGS))
        outcomes = run_all(Launches(machine, options.out), checks, timings, options.jobs, end, patience)
    counts = Counter(outcome.status for outcome in outcomes)
    print(f"\nafter {time.monotonic() - began:.0f} s:", ", ".join(f"{status}: {n}" for status, n in counts.items()))
    print(f"results.json and each job's output are in {options.out}")
    if bad := [outcome.name for outcome in outcomes if outcome.status not in GOOD]:
        print(f"to run again what did not pass: --only {','.join(bad)}")
        return 1
    return 0 if counts["does not apply"] < len(outcomes) else 2
