"""Seeded histories of random faults. `python -m simulation --show SEED`, from `tests/`, prints one."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

from .faults import KINDS
from .job import play

LEAST_SEEDS, MOST_SEEDS = 36, 200  # it goes on until each kind has struck, whatever the timing of the leader is
FIRST_SEED = 100  # from which the rare ones come soonest
PROMISES = (
    *("root cause", "progress", "whole checkpoints", "fencing", "pruning", "one checkpoint"),
    *("no step lost", "no snapshot lost", "no checkpoint lost", "exactness", "final state"),
    *("no rescue lost", "no copied snapshot lost", "whole copies", "saved is saved", "recovery without storage"),
    *("written behind", "written before the end", "memory budget", "memory freed", "reads from a peer"),
    *("health", "only the sick are left out"),
)


def test_every_history_keeps_the_promises_and_each_fault_strikes_inside_a_recovery_and_outside():
    missing = {*PROMISES, *itertools.product((*KINDS, "one node", "codec"), (False, True))}
    for count, seed in enumerate(range(FIRST_SEED, FIRST_SEED + MOST_SEEDS), 1):
        job = play(seed)
        assert not job.truth.broken, f"seed {seed}: {job.truth.broken}"
        missing -= {
            *job.truth.checks,
            *job.truth.faults,
            ("one node", job.setup.most == 1),
            ("codec", job.setup.encodes),
        }
        if count >= LEAST_SEEDS and not missing:
            break
    assert not missing


def test_a_history_depends_on_its_seed_alone():
    seeds = [3, 4, 5, 6, 7]
    here = [line for seed in seeds for line in play(seed).truth.log]
    script = f"from simulation.job import play\nfor seed in {seeds}: print(*play(seed).truth.log, sep='\\n')"
    hashes = {"PYTHONHASHSEED": "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"}
    tests = Path(__file__).parent.parent
    there = subprocess.check_output([sys.executable, "-c", script], cwd=tests, env=os.environ | hashes, text=True)
    assert len(here) > 100 and there.splitlines() == "\n".join(here).splitlines()
