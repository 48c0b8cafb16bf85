"""The share of time spent on steps that are kept, with a fault every 30 s, beside torchrun with its own checkpoints.

The faults are exceptions and SIGKILLs in turn. torchrun's script saves at Young's interval, from its measured cost.
"""

import math
import os
import signal
import sys
import time
from pathlib import Path
from statistics import median

from common import run, stamp, verdict

PERIOD, FAULTS, STEP_SECONDS = 30.0, 4, 0.05


def workload():
    import torch
    import torch.distributed as dist

    from safelaunch.handlers import protect

    attempt, ours = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), "SAFELAUNCH_RUN_DIR" in os.environ
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    guard = protect(model=model, optimizer=optimizer)  # does nothing under torchrun
    step, every = guard.step, None
    if not ours and os.path.exists("saved.pt"):
        step, every, weights, moments = torch.load("saved.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)

    def save():
        began = time.monotonic()
        if dist.get_rank() == 0:
            with open("saving.pt", "wb") as file:
                torch.save((step, every, model.state_dict(), optimizer.state_dict()), file)
                os.fsync(file.fileno())
            os.replace("saving.pt", "saved.pt")
        return time.monotonic() - began

    if not attempt and dist.get_rank() == 1:
        Path("began").write_text(str(time.monotonic()))
    dist.barrier()
    due = float(Path("began").read_text()) + PERIOD * (attempt + 1)
    while True:
        began = time.monotonic()
        if dist.get_rank() == 1 and began >= due:
            stamp("fault", attempt=attempt)
            if attempt % 2:
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("planted")
        model(torch.randn(16, 512)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(max(0.0, began + STEP_SECONDS - time.monotonic()))  # a device's work, which is the same for both
        guard.commit()
        step += 1
        if dist.get_rank() == 0:
            stamp("step", step=step, attempt=attempt)
        if attempt == FAULTS:
            break
        if not ours and every is None:
            dist.broadcast(cost := torch.tensor(median(save() for _ in range(5))), 0)
            every = max(1, round(math.sqrt(2 * cost.item() * PERIOD) / STEP_SECONDS))
            stamp("interval", steps=every)
        if not ours and step % every == 0:
            save()
    dist.barrier()
    dist.destroy_process_group()


def goodput(launcher):
    """From the first step to the first after the last fault. A step that is kept counts for its nominal time."""
    _, stamps = run(launcher, 2, "goodput.py", flags=[f"--max-restarts={FAULTS}"])
    steps = [found for found in stamps if found["event"] == "step"]
    seconds = steps[-1]["time"] - steps[0]["time"]
    interval = next((f", saving every {found['steps']} steps" for found in stamps if found["event"] == "interval"), "")
    print(f"{launcher}: {steps[-1]['step']} steps kept of {len(steps)} in {seconds:.1f} s{interval}", file=sys.stderr)
    return (steps[-1]["step"] - 1) * STEP_SECONDS / seconds


if __name__ == "__main__" and "RANK" in os.environ:
    workload()
elif __name__ == "__main__":
    theirs, ours = goodput("torchrun"), goodput("safelaunch")
    print(f"goodput: torchrun {theirs:.1%}, safelaunch {ours:.1%} (97% {verdict(ours >= 0.97)})")
