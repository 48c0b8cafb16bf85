"""The host's work in a commit on the path for a GPU, for more and more tensors. Host tensors stand in."""

import sys
import time
from pathlib import Path
from statistics import median

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.in_process_job import InProcessJob
from support.simulated_device import Simulated

from safelaunch.handlers.state import devices, gathering

STEPS = 60


class Prompt(Simulated):
    """Its reads run at once, with none of the simulation's own cost, and their time is noted."""

    seconds = 0.0

    def copy_to_host(self, host, source):
        host.copy_(source)

    def fetch(self, source):
        began = time.thread_time()
        target = devices.Devices.fetch(self, source)
        self.seconds += time.thread_time() - began
        return target


def measure(tensors):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(tensors // 2)))
    optimizer, gpu = torch.optim.AdamW(model.parameters(), fused=True), Prompt()
    guard = InProcessJob(None).protect(gpu, model=model, optimizer=optimizer)
    model(torch.ones(8)).sum().backward()
    reads, commits = [], []
    for _ in range(STEPS):
        optimizer.step()
        gpu.seconds, began = 0.0, time.thread_time()
        guard.commit()
        commits.append(time.thread_time() - began)
        reads.append(gpu.seconds)
    guard.detach()
    return median(reads) * 1e3, median(commits) * 1e3


if __name__ == "__main__":
    torch.set_num_threads(1)
    for way, plain_reads in (("by a table", gathering.PLAIN_READS), ("by torch.cat", STEPS)):
        gathering.PLAIN_READS = plain_reads
        for tensors in (150, 1500):
            reads, commit = measure(tensors)
            print(f"{tensors:5} parameter tensors, {way}: samples {reads:.3f} ms, commit() {commit:.3f} ms")
