"""Fault to first finished step, and launch to first step, beside torchrun and NVIDIA's ft_launcher."""

import json
import os
import sys
import tempfile
from statistics import median

from common import HERE, last, run, verdict

PEERS, LAUNCHES = ("torchrun", "ft_launcher"), 3
# Ranks, script, its arguments, and how many faults the peers get. Ours are cheap, so they get at least 7.
CASES = {
    "small model, 2 ranks": (2, "small_model.py", (), 7),
    "small model, 8 ranks": (8, "small_model.py", (), 3),
    "Lightning, 2 ranks": (2, "lightning_model.py", (), 5),
    "torch.compile, 2 ranks": (2, "small_model.py", ("compile",), 3),
}


def recovery(launcher, ranks=2, script="small_model.py", arguments=(), faults=7):
    faults = max(faults, 7) if launcher == "safelaunch" else faults
    _, stamps = run(launcher, ranks, script, faults, *arguments, flags=[f"--max-restarts={faults}"])
    if launcher == "safelaunch":  # the time counts only if the state came back, and nothing was compiled again
        assert max(found.get("step", 0) for found in stamps) == 9 * faults + 1
        assert not any(found.get("compiled") for found in stamps if found["attempt"])
    return median(last(stamps, "first_step", n + 1) - last(stamps, "fault", n) for n in range(faults))


def start(launcher):
    runs = [run(launcher, 8, "small_model.py", 0) for _ in range(LAUNCHES)]
    return median(last(stamps, "first_step", 0) - began for began, stamps in runs)


def plot(results):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 3.8), layout="constrained")
    for offset, (launcher, colour) in enumerate(zip((*PEERS, "safelaunch"), ("#999", "#bbb", "#0072b2"), strict=True)):
        seconds = [found[launcher] for found in results.values()]
        bars = axes.barh(
            [n + 0.28 * (offset - 1) for n in range(len(seconds))], seconds, 0.26, color=colour, label=launcher
        )
        axes.bar_label(bars, [f"{value:.2f} s" for value in seconds], padding=3, fontsize=8)
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel="seconds from a fault to the next finished step, on 2 CPU cores")
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(HERE.parent / "docs/recovery.png", dpi=110)


if __name__ == "__main__":
    results = {}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # empty for us, who go first, and filled for the peers
        for name, case in CASES.items():
            found = results[name] = {launcher: recovery(launcher, *case) for launcher in ("safelaunch", *PEERS)}
            ratio = min(found[peer] for peer in PEERS) / found["safelaunch"]
            target = f" (60x {verdict(ratio >= 60)})" if len(results) == 1 else ""
            print(f"{name}: {json.dumps({key: round(value, 3) for key, value in found.items()})}, {ratio:.1f}x{target}")
    theirs, ours = start("torchrun"), start("safelaunch")
    ratio = theirs / ours
    print(f"launch, 8 ranks: torchrun {theirs:.2f} s, safelaunch {ours:.2f} s, {ratio:.1f}x (2x {verdict(ratio >= 2)})")
    if "--plot" in sys.argv:
        plot(results)
