"""Plays histories until enough faults have struck, or shows one. From `tests/`: python -m simulation --faults 10000"""

import argparse
import sys
import time
from collections import Counter

from safelaunch.text import table

from .faults import KINDS
from .job import play


def main():
    parser = argparse.ArgumentParser(prog="python -m simulation", description=__doc__)
    parser.add_argument("--faults", type=int, default=10_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--show", type=int, metavar="SEED", help="print this seed's history, and run no other")
    arguments = parser.parse_args()
    if arguments.show is not None:
        job = play(arguments.show)
        print(job.setup, *job.truth.log, sep="\n")
        return job.truth.broken is not None
    return run(arguments.first_seed, arguments.faults)


def run(first_seed, least_faults):
    faults, checks, totals, began = Counter(), Counter(), Counter(), time.process_time()
    while faults.total() < least_faults:
        job = play(first_seed + totals["histories"])
        truth = job.truth
        faults, checks = faults + truth.faults, checks + truth.checks
        totals.update(histories=1, broken=truth.broken is not None, attempts=len(truth.attempts))
        totals.update(checkpoints=len(truth.published), seconds=job.world.now)
        if truth.broken is not None:
            print(f"seed {job.seed}: {truth.broken}", flush=True)
    rows = [(kind, str(faults[kind, False] + faults[kind, True]), str(faults[kind, True])) for kind in KINDS]
    inside = sum(faults[kind, True] for kind in KINDS)
    print(table([("fault", "struck", "inside a recovery"), *rows, ("all", str(faults.total()), str(inside))]), "\n")
    print(table([("check", "made"), *((name, str(count)) for name, count in sorted(checks.items()))]), "\n")
    print(
        f"{totals['histories']} histories, {totals['attempts']} attempts, {totals['checkpoints']} checkpoints, "
        f"{totals['seconds'] / 3600:.1f} simulated hours, {time.process_time() - began:.0f} s of CPU time; "
        f"{totals['broken']} broke a promise"
    )
    return totals["broken"] > 0


if __name__ == "__main__":
    sys.exit(main())
