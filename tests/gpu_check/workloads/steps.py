"""One rank times GPT-2's steps: with and without protection, or around snapshots."""

import json
import os
import time
from collections import Counter
from itertools import pairwise

import torch
from gpt2 import Training
from rig import ATTEMPT, CONFIG, CUDA, DEVICE, join_group, leave_group, mark, strike, synchronize
from torch.profiler import ProfilerActivity, profile

from safelaunch.handlers import protect

ROUNDS, STEPS_IN_ROUND, PROFILED_STEPS = (7, 16, 4) if CUDA else (2, 2, 1)


def mean_step(training, steps):
    training.step()  # so that the host is as far ahead as it gets
    ends = [now()]
    for _ in range(steps):
        training.step()
    return between([*ends, now()])[0] / steps


def now():
    """A time by the device's clock, which the host does not wait for."""
    if not CUDA:
        return time.perf_counter()
    (event := torch.cuda.Event(enable_timing=True)).record()
    return event


def between(times):
    synchronize()
    return [first.elapsed_time(second) / 1000 if CUDA else second - first for first, second in pairwise(times)]


def fit_batch(training):
    """Returns the batch size at which a step takes about as long as the target's."""
    size = 8 if CUDA else 1
    for _ in range(4 if CUDA else 0):
        training.set_batch(size)
        training.step()
        share = torch.cuda.max_memory_allocated() / torch.cuda.get_device_properties(DEVICE).total_memory
        size = max(1, round(size * min(CONFIG["step_seconds"] / mean_step(training, 3), 0.6 / share)))
    training.set_batch(size)
    return size


def waits(name, step):
    """How often each thread called the CUDA runtime or the driver to wait, by the profiler's trace."""
    with profile(activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if CUDA else [])]) as profiler:
        for _ in range(PROFILED_STEPS):
            step()
    profiler.export_chrome_trace(path := os.path.join(os.environ["TMPDIR"], f"{name}.json"))
    with open(path, errors="replace") as trace:
        calls = [e for e in json.load(trace, strict=False)["traceEvents"] if e.get("cat", "").startswith("cuda_")]
    return Counter((e["tid"], e["name"]) for e in calls if "Synchronize" in e["name"] or e["name"] == "cudaMemcpy")


def count_waits(plain, protected):
    """A step with one `item()` shows that waits can be seen, and what the trace calls this thread."""
    base, ours = waits("plain", plain.step), waits("protected", protected.step)
    planted = waits("planted", lambda: (plain.step(), plain.tokens[0, 0].item())) - base
    threads = {thread for thread, _ in planted}
    added = {name: n / PROFILED_STEPS for (thread, name), n in (ours - base).items() if thread in threads}
    mark("waits", planted=planted.total() / PROFILED_STEPS, added=added, plain=base.total() / PROFILED_STEPS)


def cost():
    """Two models take turns, so that both see the same clock rates."""
    plain, protected = Training().wrap(), Training().wrap()
    protected.set_batch(batch := fit_batch(plain))
    protected.guard = protect(**protected.objects())
    mean_step(protected, STEPS_IN_ROUND)
    for _ in range(ROUNDS):
        with torch.no_grad():  # the witness's hook stays on all modules until it has seen a protected one called
            protected.model.module(protected.tokens[:1])
        mark("round", batch=batch, plain=mean_step(plain, STEPS_IN_ROUND), ours=mean_step(protected, STEPS_IN_ROUND))
    count_waits(plain, protected)


def copy_seconds(tensors):
    """The fastest of three plain copies into pinned memory."""
    buffer = torch.empty(max(tensor.numel() for tensor in tensors), pin_memory=CUDA)
    times = [now()]
    for _ in range(3):
        for tensor in tensors:
            buffer[: tensor.numel()].copy_(tensor.view(-1), non_blocking=True)
        times.append(now())
    return min(between(times))


def snapshots():
    """It ends by a SIGKILL, so that the next attempt shows whether the last snapshot had every bit right."""
    training, every = Training().wrap(), CONFIG["every"]
    if not ATTEMPT:
        fit_batch(training)
    training.guard = guard = protect(**training.objects())
    if ATTEMPT:
        mark("restored", step=guard.step, checksum=training.checksum().item())
        return
    times = [now()]
    while guard.step < CONFIG["snapshots"] * every - 1:
        training.step()
        times.append(now())
    training.step()
    step, checksum = guard.step, training.checksum()
    for _ in range(every - 1):
        training.step()
    mark("saved", step=step, checksum=checksum.item())
    mark("copy", seconds=copy_seconds(training.tensors()), nbytes=sum(t.nbytes for t in training.tensors()))
    for number, seconds in enumerate(between(times), 1):
        mark("timed", step=number, seconds=seconds)
    strike("kill")


join_group()
snapshots() if "every" in CONFIG else cost()
leave_group()
