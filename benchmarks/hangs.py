"""What progress tracking costs, what an idle agent uses, and how soon training goes on after a hang."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from common import HERE, command, run, stamp, verdict

STEP_SECONDS, TIMEOUT, IDLE_SECONDS, HANGS = 0.05, 3, 20, 3


def cpu_seconds(path):
    """From the scheduler's own count, which is finer than clock ticks."""
    return sum(int(task.read_text().split()[0]) for task in Path(path).glob("task/*/schedstat")) / 1e9


def tracking_workload():
    """The hooks' time on the training thread, and all the pulse thread's, as if each microsecond held up the step."""
    import threading

    import torch
    import torch.distributed as dist
    from torch.optim import optimizer as optimizers

    dist.init_process_group("gloo")
    optimizer, filler = torch.optim.SGD([torch.ones(1, requires_grad=True)]), torch.randn(256, 256)
    pulse = next(thread for thread in threading.enumerate() if thread.name == "safelaunch-pulse")
    clock, hooks = time.pthread_getcpuclockid(pulse.ident), []
    (hook,) = optimizers._global_optimizer_post_hooks.values()
    check = dist.distributed_c10d._rank_not_in_group

    def all_reduce():  # the name that the check looks for
        check(None)

    before = time.clock_gettime(clock)
    for _ in range(200):
        began = time.perf_counter()
        dist.all_reduce(torch.ones(1))
        optimizer.step()
        while time.perf_counter() - began < STEP_SECONDS:
            filler @ filler
        began = time.perf_counter()
        hook()
        all_reduce()
        hooks.append(time.perf_counter() - began)
    stamp("tracking", seconds=median(hooks) + (time.clock_gettime(clock) - before) / len(hooks))


def idle_workload():
    import torch
    import torch.distributed as dist

    from safelaunch.handlers import protect

    dist.init_process_group("gloo")
    guard = protect(model=torch.nn.Linear(64, 64))
    while True:
        dist.all_reduce(torch.ones(1))
        time.sleep(STEP_SECONDS)
        guard.commit()
        if guard.step == 40:
            stamp("steady")


def hang_workload():
    import torch
    import torch.distributed as dist

    from safelaunch.handlers import protect

    dist.init_process_group("gloo")
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    guard = protect(model=torch.nn.ParameterList([torch.ones(64, 64)]))
    for step in range(10 + attempt * 3):  # so that the hangs fall at different places between two pulses
        if step == 9 + attempt * 3 and attempt < HANGS and dist.get_rank() == 1:
            stamp("fault", attempt=attempt)
            signal.pause()
        dist.all_reduce(torch.ones(1))
        guard.commit()
        if step == 0:
            stamp("first_step", attempt=attempt)
        time.sleep(STEP_SECONDS)


def idle_share():
    with (
        tempfile.TemporaryDirectory(dir=HERE, prefix=".scratch-") as directory,
        subprocess.Popen(
            command("safelaunch", 8, "hangs.py", "idle"),
            cwd=directory,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as agent,
    ):
        next(line for line in agent.stdout if b"steady" in line)
        before = cpu_seconds(f"/proc/{agent.pid}")
        time.sleep(IDLE_SECONDS)
        share = (cpu_seconds(f"/proc/{agent.pid}") - before) / IDLE_SECONDS
        agent.terminate()
    return share


def main():
    from common import last

    share = median(found["seconds"] for found in run("safelaunch", 2, "hangs.py", "tracking")[1]) / STEP_SECONDS
    print(f"tracking: {share:.3%} of a 50 ms step (0.5% {verdict(share <= 0.005)})")
    share = idle_share()
    print(f"the agent of 8 training ranks: {share:.2%} of a core (1% {verdict(share < 0.01)})")
    stamps = run("safelaunch", 2, "hangs.py", "hang", flags=[f"--hang-timeout={TIMEOUT}"])[1]
    extra = max(last(stamps, "first_step", n + 1) - last(stamps, "fault", n) for n in range(HANGS)) - TIMEOUT
    print(f"hang to first step, the slowest of {HANGS}: the timeout plus {extra:.2f} s (2 s {verdict(extra <= 2)})")


if __name__ == "__main__":
    if "RANK" in os.environ:
        {"tracking": tracking_workload, "idle": idle_workload, "hang": hang_workload}[sys.argv[1]]()
    else:
        main()
