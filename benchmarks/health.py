"""What the health checks add to a small model's restart, against the same run without them."""

from statistics import median, quantiles

from common import last, run, verdict

FAULTS, ROUNDS, TARGET = 15, 4, 0.05
CASES = {
    "no checks": ["--no-builtin-checks"],
    "the built-in checks": [],
    "those and --health-check=true": ["--health-check=true"],
}


def restarts(flags):
    _, stamps = run("safelaunch", 2, "small_model.py", FAULTS, flags=[f"--max-restarts={FAULTS}", *flags])
    assert max(found.get("step", 0) for found in stamps) == 9 * FAULTS + 1  # the state came back each time
    return [last(stamps, "first_step", n + 1) - last(stamps, "fault", n) for n in range(FAULTS)]


if __name__ == "__main__":
    times = {name: [] for name in CASES}
    for _ in range(ROUNDS):  # in turn, since the machine's speed drifts
        for name, flags in CASES.items():
            times[name] += restarts(flags)
    for name, found in times.items():
        (low, middle, high), without = quantiles(found), median(times["no checks"])
        added = f"{1000 * (middle - without):+.0f} ms ({1000 * TARGET:.0f} ms {verdict(middle - without <= TARGET)})"
        print(f"{name}: {1000 * middle:.0f} ms, quartiles {1000 * low:.0f} to {1000 * high:.0f}; {added}")
