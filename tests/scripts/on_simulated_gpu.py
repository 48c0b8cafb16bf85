"""Two ranks with a tensor each, on simulated GPUs. With `edit`, rank 1 changes its own under one snapshot's copy."""

import os
import sys
import threading

import torch
import torch.distributed as dist
from planted import ATTEMPT, CONFIG, RANK, digest, note, point

sys.path.append(os.path.dirname(os.path.dirname(__file__)))
from support.pinning_device import Pinning
from support.simulated_device import Blocked

from safelaunch.handlers import guard as guards
from safelaunch.handlers import protect
from safelaunch.handlers.control import link

dist.init_process_group("gloo")
gpu, state = Pinning(), {"table": torch.arange(50_000.0) + RANK}
guards.Devices = lambda: gpu
guard = protect(state=state)
note(at=guard.step)
copier = link.current().protection.copier
for step in range(guard.step + 1, 11):
    dist.barrier()
    point("forward", step)
    with guard.updating():
        gpu.launch(lambda step=step: state["table"].mul_(0.5).add_(step))
    gpu.before_side_copy = lambda step=step: note(copy=[ATTEMPT, step, threading.current_thread().name])
    if is_edited := (RANK, ATTEMPT, step) == (1, 0, CONFIG.get("edit")):
        gpu.before_side_copy = held = Blocked()
    guard.commit()
    if is_edited:
        state["table"].data[0] += 1024
        held.ended.set()
    assert copier._has_landed(60)
    if is_edited:
        state["table"].data[0] -= 1024
gpu.synchronize()
note(final=digest(state))
dist.barrier()
dist.destroy_process_group()
