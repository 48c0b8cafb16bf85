"""Where the time of one recovery goes: `restart.py`'s small model on 2 ranks, phase by phase."""

from itertools import pairwise
from statistics import median

from common import last, run

FAULTS = 25
# Each phase, the stamp that ends it, and whether that is in the next attempt.
PHASES = [
    ("", "fault", 0),
    ("the root cause is shown, and all ranks have answered", "failure", 0),
    ("the census and the rescue", "rescued", 0),
    ("the workers end", "attempt_started", 1),
    ("fork and bootstrap", "started", 1),
    ("the script: init_process_group", "group", 1),
    ("the script: data, model and optimizer", "built", 1),
    ("restore", "restored", 1),
    ("the script: first step", "first_step", 1),
]

if __name__ == "__main__":
    _, stamps = run("safelaunch", 2, "small_model.py", FAULTS, flags=[f"--max-restarts={FAULTS}"])
    for (_, before, early), (name, event, late) in [*pairwise(PHASES), (PHASES[0], ("in all", *PHASES[-1][1:]))]:
        seconds = median(last(stamps, event, n + late) - last(stamps, before, n + early) for n in range(FAULTS - 1))
        print(f"{1000 * seconds:6.1f} ms  {name}")
