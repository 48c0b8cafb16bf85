"""The three figures that a GPU must reach. Each runs alone. On CPUs they are printed, and not judged."""

from itertools import pairwise
from statistics import mean, median

from common import last, verdict

from .checks import Check

STEP_SECONDS = 0.05
MOST_COST, MOST_WAITS, MOST_STALL, LEAST_SPEEDUP = 0.01, 1, 0.1, 3
# Each phase, the stamp that ends it, and whether that is in the next attempt.
PHASES = [
    ("", "fault", 0),
    ("the census and the rescue", "rescued", 0),
    ("ending the workers, starting new ones, imports", "imported", 1),
    ("the CUDA context", "context", 1),
    ("the group, and its first collective", "group", 1),
    ("building the model", "built", 1),
    ("wrapping in DDP, and the optimizer", "wrapped", 1),
    ("restoring", "restored", 1),
    ("the first step", "stepped", 1),
]


def judge(trial, figure, target, met):
    trial.judged = trial.cuda
    trial.missed |= trial.cuda and not met
    trial.remarks.append(f"{figure} (target {target}: {verdict(met) if trial.cuda else 'does not apply on CPUs'})")


def step_cost(trial):
    job = trial.launch("steps.py", ranks=1, flags=["--snapshot-every=off"], step_seconds=STEP_SECONDS)
    rounds, waits = job.stamps("round"), job.stamp("waits")
    step, each = median(found["plain"] for found in rounds), [found["ours"] - found["plain"] for found in rounds]
    added = median(each)
    trial.figures.update(step_seconds=step, added_seconds=added, added_in_each_round=each)
    spread = f"from {min(each) * 1e3:.2f} to {max(each) * 1e3:.2f} ms, {mean(each) * 1e3:.2f} on average"
    trial.remarks.append(f"a step takes {step * 1e3:.1f} ms at batch {rounds[0]['batch']}; the rounds add {spread}")
    figure = f"added to a step: {added * 1e3:.2f} ms, {added / STEP_SECONDS:.2%} of 50 ms"
    judge(trial, figure, f"at most {MOST_COST:.0%}", added <= MOST_COST * STEP_SECONDS)
    if not trial.cuda:
        trial.remarks.append("synchronisations: does not apply on CPUs")
    elif trial.expect(waits["planted"] == 1, f"the profiler counts {waits['planted']} waits for one item(), not 1"):
        count = sum(waits["added"].values())
        trial.figures.update(synchronisations=waits["added"], synchronisations_unprotected=waits["plain"])
        figure = f"synchronisations added to a step: {count:g} {waits['added']}"
        judge(trial, figure, f"at most {MOST_WAITS}", count <= MOST_WAITS)


def snapshot_stall(trial):
    every = 10
    config = {"every": every, "snapshots": 10 if trial.cuda else 5, "step_seconds": STEP_SECONDS}
    job = trial.launch("steps.py", ranks=1, flags=[f"--snapshot-every={every}steps"], **config)
    saved, restored = ({key: job.stamp(at)[key] for key in ("step", "checksum")} for at in ("saved", "restored"))
    # Only a GPU's steps are sure to be long enough for the agent to hear of a snapshot before the kill.
    if trial.cuda or saved["step"] == restored["step"]:
        trial.expect(saved == restored, f"the last snapshot was of {saved}, but the restart got {restored}")
    seconds = {found["step"]: found["seconds"] for found in job.stamps("timed")}
    # A stall falls on the snapshot's step, or on a later update that waits for the copy.
    usual = median(time for step, time in seconds.items() if step % every >= every // 2)
    starts = range(every, max(seconds), every)
    stalls = [sum(seconds[start + later] - usual for later in range(every // 2)) for start in starts]
    stall, copy = median(stalls[2:]), job.stamp("copy")
    trial.figures.update(stall_seconds=stall, each_stall=stalls, copy_seconds=copy["seconds"], nbytes=copy["nbytes"])
    trial.remarks.append(
        f"a plain copy of {copy['nbytes'] / 2**20:.0f} MiB takes {copy['seconds'] * 1e3:.1f} ms, and a step "
        f"{usual * 1e3:.1f} ms; the two snapshots that make the buffers stall for {stalls[0] * 1e3:.0f} and "
        f"{stalls[1] * 1e3:.0f} ms"
    )
    figure = f"a later one stalls for {stall * 1e3:.2f} ms, {stall / copy['seconds']:.2f} of the copy"
    judge(trial, figure, f"under {MOST_STALL}", stall < MOST_STALL * copy["seconds"])


def phases_of(trial, launcher, restarts):
    # torchrun's restarts fail if the workers share its store.
    env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} if launcher == "torchrun" else {"SAFELAUNCH_LEARN_AFTER": "0"}
    options = {"launcher": launcher, "flags": [f"--max-restarts={restarts}"], "env": env}
    job = trial.launch("restarts.py", part=launcher, restarts=restarts, **options)
    for attempt in range(1, restarts + 1):  # the time counts only if the state came back
        saved = job.stamp("saved", attempt=0 if launcher == "torchrun" else attempt - 1)["checksum"]
        back = [found["checksum"] for found in job.stamps("state", attempt=attempt)]
        trial.expect(back == [saved] * 2, f"under {launcher}, attempt {attempt} did not get the state back")
    stamps = job.stamps() + job.events()

    def seconds(first, second):
        (_, before, early), (_, event, late) = first, second
        return median(last(stamps, event, n + late) - last(stamps, before, n + early) for n in range(restarts))

    present = [phase for phase in PHASES if any(found["event"] == phase[1] for found in stamps)]
    each = {second[0]: seconds(first, second) for first, second in pairwise(present)}
    return each | {"until the state is back": seconds(PHASES[0], PHASES[-2])}


def recovery(trial):
    for launcher in ("safelaunch", "torchrun"):
        trial.figures[launcher] = phases_of(trial, launcher, 2 if trial.cuda else 1)
    ours, theirs = trial.figures.values()
    trial.remarks.append(f"{'seconds':48}{'torchrun':>10}{'safelaunch':>12}")
    for name in (*(phase[0] for phase in PHASES[1:]), "until the state is back"):
        cells = [f"{phases[name]:.2f}" if name in phases else "" for phases in (theirs, ours)]
        trial.remarks.append(f"{name:48}{cells[0]:>10}{cells[1]:>12}")
    trial.figures["speedup"] = ratio = theirs[name] / ours[name]
    judge(trial, f"the state is back {ratio:.1f} times sooner", f"at least {LEAST_SPEEDUP}", ratio >= LEAST_SPEEDUP)


TIMINGS = [
    Check("step-cost", "what protection adds to a step of GPT-2", step_cost, seconds=80),
    Check("snapshot-stall", "how long a snapshot of GPT-2 holds training up", snapshot_stall, seconds=70),
    Check("recovery", "from a fault until GPT-2 is back, beside torchrun", recovery, seconds=240),
]
