"""Where a script's faults go, and what its disturbed run has shown. Both are pure."""

import random
from dataclasses import dataclass

EQUAL, SAID_SO, WRONG, INVALID = "equal", "said so", "WRONG", "INVALID"
VALID = "valid"  # of a script that ran only under torchrun
LEAST_EQUAL_SHARE = 0.9
# Another rank may be a step ahead of the first fault, and a resume does not go back over the points that it passed.
_STEPS_BETWEEN_FAULTS = 3
_REFUSED = 2


@dataclass(frozen=True)
class Plan:
    faults: dict[str, str]  # maps a point to "raise" or "kill"
    flags: tuple[str, ...]
    must_resume: bool  # clean ranks hold a finished step at the first fault, so starting again would lose it


@dataclass(frozen=True)
class Verdict:
    word: str
    detail: str = ""
    false_alarm: bool = False


def plan_faults(script, points):
    """Chooses among the `points` that the undisturbed run reached, so a right resume reaches every fault."""
    chooser = random.Random(f"faults {script.seed}")
    points = sorted({tuple(point) for point in points})
    if script.unprotected:  # a witness needs a living rank whose next step has reached the model
        points = [point for point in points if point[2] > 0 and point[3].startswith("before backward")]
    steps = sorted({point[1:3] for point in points})
    chosen = []
    for _ in range(1 if script.unprotected or chooser.random() < 0.6 else 2):
        if points:
            place = chooser.choice(sorted({_place(point) for point in points}))
            point = chooser.choice([point for point in points if _place(point) == place])
            chosen.append((point, "raise" if script.unprotected or chooser.random() < 0.65 else "kill"))
            later = steps[steps.index(point[1:3]) + _STEPS_BETWEEN_FAULTS :]
            points = [point for point in points if point[1:3] in later]
    # The default intervals go by the clock. Without any, a killed lone rank would only ever start again.
    every = f"{chooser.randint(2, 4)}steps"
    choices = [(f"--snapshot-every={every}",), ("--snapshot-every=off", f"--checkpoint-every={every}")]
    if all(kind == "raise" for _, kind in chosen):
        choices += [("--snapshot-every=off",)] * 2
    (_, _, step, place), kind = chosen[0]
    faults = {"rank {}, phase {}, step {}, {}".format(*point): kind for point, kind in chosen}
    return Plan(faults, chooser.choice(choices), kind == "raise" and step > 0 and place.startswith("before"))


def _place(point):
    return point[3].rstrip(" 0123456789")


def check_baseline(run):
    """Returns a verdict only if the undisturbed run is no ground for a comparison."""
    if run.status != 0:
        return Verdict(INVALID, f"under torchrun, {_ending(run)}")
    if not run.seen or any("NaN" in value for value in run.seen.values()):
        return Verdict(INVALID, "under torchrun it notes nothing, or a NaN")
    return None


def judge(baseline, run, plan):
    if run.status == _REFUSED:
        return Verdict(SAID_SO, _ending(run))
    if run.status != 0:
        return Verdict(WRONG, _ending(run))
    warning = next((line.strip() for line in run.output.splitlines() if "not exact" in line), "")
    for name in {**baseline.seen, **run.seen}:
        wanted, got = baseline.seen.get(name, "nothing"), run.seen.get(name, "nothing")
        if wanted != got:
            silent = Verdict(WRONG, f"{name}: wanted {wanted[:60]}, got {got[:60]}")
            return Verdict(SAID_SO, warning[:200]) if warning else silent
    if missed := [point for point in plan.faults if point not in run.fired]:
        return Verdict(INVALID, f"the fault at {missed[0]} never fired")
    if plan.must_resume and "resumed at step" not in run.output:
        return Verdict(WRONG, "it started again, though a finished step could have been saved")
    return Verdict(EQUAL, warning[:200], false_alarm=bool(warning))


def _ending(run):
    if run.status is None:
        return "it hangs"
    said = [line.strip() for line in run.output.splitlines() if line.strip()]
    errors = [line for line in said if "Error: " in line and "planted" not in line and "ChildFailed" not in line]
    last = (errors if run.status != _REFUSED and errors else said or [""])[-1]
    return f"status {run.status}: {last[:200]}"


def passes(verdicts):
    words = [verdict.word for verdict in verdicts]
    good = words.count(EQUAL) + words.count(VALID)
    return WRONG not in words and INVALID not in words and good >= LEAST_EQUAL_SHARE * len(words)
