"""distilgpt2 with AdamW on 2 ranks: from a fault until its state is back, beside torchrun and the floor.

Name some of `torchrun`, `fast` and `throttled` to run only those. `--verbose` shows what each job printed.
"""

import os
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

from common import HERE, last, run, verdict

sys.path.insert(0, str(HERE.parent / "tests"))
from support.slow_storage import slow_storage

FAULTS = {"torchrun": 3, "fast": 5, "throttled": 3}
MEGABYTES_PER_SECOND = 20
# Each phase, the stamp that ends it, and whether that is in the next attempt.
PHASES = [
    ("", "fault", 0),
    ("the census and the rescue", "rescued", 0),
    ("ending the workers, starting new ones, the script's imports", "started", 1),
    ("init_process_group", "group", 1),
    ("from_pretrained", "loaded", 1),
    ("wrapping in DDP, and the optimizer", "built", 1),
    ("restoring", "restored", 1),
    ("the first step", "step 1", 1),
    ("the second step", "step 2", 1),
    ("the third step", "step 3", 1),
]


class Restarts:
    def __init__(self, case, launcher, *arguments, prefix=()):
        self.faults = FAULTS[case]
        flags = [f"--max-restarts={self.faults}", *([f"--run-dir={arguments[0]}"] if launcher == "safelaunch" else [])]
        # The job is ended once it has been measured: what it has left to write would take minutes on slow storage.
        self.stamps = run(
            launcher, 2, "real_model.py", self.faults, *arguments, flags=flags, prefix=prefix, until="done"
        )[1]
        for attempt in range(1, self.faults + 1):  # the time counts only if the state came back
            saved = self.values("saved", "summary", attempt - 1 if launcher == "safelaunch" else 0)
            assert self.values("state", "summary", attempt) == saved, f"{case} did not get its state back"

    def values(self, event, key, attempt):
        return [found[key] for found in self.stamps if (found["event"], found["attempt"]) == (event, attempt)]

    def each(self, first, second):
        (before, early), (event, late) = first, second
        return [last(self.stamps, event, n + late) - last(self.stamps, before, n + early) for n in range(self.faults)]

    def until(self, event):
        return median(self.each(("fault", 0), (event, 1)))

    def phases(self):
        present = [phase for phase in PHASES if self.values(phase[1], "time", phase[2])]
        return {second[0]: median(self.each(first[1:], second[1:])) for first, second in pairwise(present)}


def measure(case):
    with tempfile.TemporaryDirectory(dir=HERE, prefix=".scratch-") as directory:
        if case != "throttled":
            return Restarts(case, "torchrun" if case == "torchrun" else "safelaunch", directory, "floor")
        with slow_storage(Path(directory), MEGABYTES_PER_SECOND) as storage:
            return Restarts(case, "safelaunch", directory, prefix=storage.host.prefix)


def show(results):
    def row(name, cells):
        print(f"{name:62}" + "".join(f"{cell:>11}" for cell in cells))

    row("seconds", results)
    phases = [found.phases() for found in results.values()]
    for name, *_ in PHASES[1:]:
        row(name, (f"{own[name]:.2f}" if name in own else "" for own in phases))
    for name, event in (("the state is back", "restored"), ("the first step is finished", "step 1")):
        row(f"from the fault until {name}", (f"{found.until(event):.2f}" for found in results.values()))
    for case, found in results.items():
        print(f"{case}, each restart:", *(f"{seconds:.2f}" for seconds in found.each(("fault", 0), ("restored", 1))))


def judge(fast, torchrun=None, throttled=None):
    ours = fast.until("restored")
    out, back, set_up = (median(fast.values("floor", key, fast.faults)) for key in ("out", "back", "set_up"))
    set_up += fast.phases()["init_process_group"]
    ratio = ours / (out + back + set_up)
    print(f"floor: a copy out {out:.2f} s, a copy in {back:.2f} s, the script's warm set-up {set_up:.2f} s")
    print(f"until the state is back: {ratio:.2f} times the floor (1.3 {verdict(ratio <= 1.3)})")
    if torchrun is not None:
        ratio, stepped = torchrun.until("restored") / ours, torchrun.until("step 1") / fast.until("step 1")
        print(f"{ratio:.1f} times faster than torchrun (5 {verdict(ratio >= 5)}); until the first step, {stepped:.1f}")
    if throttled is not None:
        ratio = throttled.until("restored") / ours
        print(f"at {MEGABYTES_PER_SECOND} MB/s: {ratio:.2f} times as long (1.2 {verdict(ratio <= 1.2)})")


if __name__ == "__main__":
    from huggingface_hub import snapshot_download

    snapshot_download(
        "distilbert/distilgpt2", allow_patterns=["config.json", "generation_config.json", "*.safetensors"]
    )
    os.environ["HF_HUB_OFFLINE"] = "1"  # or each start would also time the hub
    results = {case: measure(case) for case in [case for case in FAULTS if case in sys.argv] or FAULTS}
    show(results)
    if "fast" in results:
        judge(**results)
