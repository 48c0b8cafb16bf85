"""What the witness adds to a 50 ms step: the time up to the model's own code, in steps with its hook and without."""

import os
import time
from statistics import median

from common import run, stamp, verdict

STEP_SECONDS, STEPS = 0.05, 400


def workload():
    import numpy as np
    import torch
    from torch import nn

    from safelaunch.handlers import protect, torch_adapter

    class Model(nn.Sequential):
        def forward(self, x, mask):
            marks.append(time.perf_counter())
            return super().forward(x * mask)

    model, marks = Model(*(nn.Linear(256, 256) for _ in range(75))), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    guard = protect(model=model, optimizer=optimizer)
    committed, arming = guard._observer.committed, []

    def timed(*arguments):
        began = time.perf_counter()
        committed(*arguments)
        arming.append(time.perf_counter() - began)

    guard._observer.committed = timed
    filler, calls = torch.randn(256, 256), ([], [])
    for step in range(STEPS):
        if step % 2:
            torch_adapter.before_any_module(None)
        x, mask = torch.randn(4, 256) * np.random.rand(), torch.ones(4, 1)
        began = time.perf_counter()
        model(x, mask=mask).sum().backward()
        calls[step % 2].append(marks[-1] - began)
        while time.perf_counter() - began < STEP_SECONDS / 2:
            filler @ filler
        optimizer.step()
        optimizer.zero_grad()
        guard.commit()
    stamp("cost", call=median(calls[0]) - median(calls[1]), commit=median(arming))


if __name__ == "__main__":
    if "RANK" in os.environ:
        workload()
    else:
        os.environ["OMP_NUM_THREADS"] = "1"
        (found,) = run("safelaunch", 1, "witness_cost.py")[1]
        share = (found["call"] + found["commit"]) / STEP_SECONDS
        print(
            f"{found['call'] * 1e6:.0f} us at the call and {found['commit'] * 1e6:.0f} us at the commit: "
            f"{share:.3%} of 50 ms (0.2% {verdict(share <= 0.002)})"
        )
