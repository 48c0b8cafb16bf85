"""Fault to first finished step, and launch to first step, beside torchrun."""

from statistics import median

from common import run, verdict

FAULTS, LAUNCHES = 7, 3


def last(stamps, event, attempt):
    return max(found["time"] for found in stamps if (found["event"], found["attempt"]) == (event, attempt))


def recovery(launcher, script="small_model.py"):
    _, stamps = run(launcher, 2, script, FAULTS, flags=[f"--max-restarts={FAULTS}"])
    if launcher == "safelaunch":  # the time counts only if the state came back
        assert max(found.get("step", 0) for found in stamps) == 9 * FAULTS + 1
    return median(last(stamps, "first_step", n + 1) - last(stamps, "fault", n) for n in range(FAULTS))


def start(launcher):
    runs = [run(launcher, 8, "small_model.py", 0) for _ in range(LAUNCHES)]
    return median(last(stamps, "first_step", 0) - began for began, stamps in runs)


if __name__ == "__main__":
    for name, measure, target in [
        ("fault to first step, 2 ranks", recovery, 10),
        ("launch to first step, 8 ranks", start, 2),
    ]:
        theirs, ours = measure("torchrun"), measure("safelaunch")
        ratio = theirs / ours
        print(
            f"{name}: torchrun {theirs:.2f} s, safelaunch {ours:.3f} s, "
            f"{ratio:.1f}x ({target}x {verdict(ratio >= target)})"
        )
