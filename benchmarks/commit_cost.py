"""What `commit()` and the gate add to a 50 ms step with 150 parameter tensors, as those tensors grow."""

import os
import random
import sys
import time
from statistics import median

from common import run, stamp, verdict

STEP_SECONDS, STEPS, TENSORS = 0.05, 150, 150


def workload(width):
    import numpy as np
    import torch
    from torch import nn
    from torch.utils.data import DataLoader

    from safelaunch.handlers import ResumableLoader, protect

    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(TENSORS // 2)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    loader = ResumableLoader(DataLoader(torch.randn(STEPS * 4, width), 4, shuffle=True))
    marks = []
    optimizer.register_step_pre_hook(lambda *_: marks.append(time.perf_counter()))
    guard = protect(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)
    optimizer.register_step_pre_hook(lambda *_: marks.append(time.perf_counter()))  # the gate's hook is between the two

    filler, costs, steps = torch.randn(256, 256), [], []
    for batch in loader:
        began = time.perf_counter()
        model(batch * np.random.rand() * random.random()).sum().backward()
        while time.perf_counter() - began < STEP_SECONDS - (steps[-1][1] if steps else 0):
            filler @ filler
        update = time.perf_counter()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        before = time.perf_counter()
        guard.commit()
        costs.append(time.perf_counter() - before + marks[-1] - marks[-2])
        steps.append((before - began, before - update))
    stamp("cost", seconds=median(costs), step=median(whole for whole, _ in steps))


if __name__ == "__main__":
    if "RANK" in os.environ:
        workload(int(sys.argv[1]))
    else:
        os.environ["OMP_NUM_THREADS"] = "1"
        for width in (16, 64, 256, 512):
            (found,) = run("safelaunch", 1, "commit_cost.py", width)[1]
            share = found["seconds"] / STEP_SECONDS
            print(
                f"{TENSORS // 2 * width * (width + 1) * 4 / 2**20:6.1f} MiB of parameters, "
                f"{found['step'] * 1e3:.0f} ms step: "
                f"{found['seconds'] * 1e3:.3f} ms, {share:.2%} of 50 ms (1% {verdict(share <= 0.01)})"
            )
