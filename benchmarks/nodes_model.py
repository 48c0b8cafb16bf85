"""The workload of `nodes.py`: small DDP steps, each stamped."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from safelaunch.handlers import ResumableLoader, protect


def stamp(event):
    with open("stamps", "a") as file:
        file.write(f"{event} {time.monotonic()} {dist.get_world_size()} {os.uname().nodename} {dist.get_rank()}\n")


torch.set_num_threads(1)
dist.init_process_group("gloo")
torch.manual_seed(0)
data = TensorDataset(torch.randn(4096, 64), torch.randn(4096, 1))
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1)))
optimizer = torch.optim.AdamW(model.parameters())
loader = ResumableLoader(DataLoader(data, 8, sampler=DistributedSampler(data)))
guard = protect(model=model, optimizer=optimizer, loader=loader)  # does nothing under torchrun

event = "first"
while True:
    for x, y in loader:
        if os.path.exists(order := f"fail-{dist.get_rank()}"):
            os.remove(order)
            stamp("fault")
            raise ValueError("planted")
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        guard.commit()
        stamp(event)
        event = "step"
        time.sleep(float(sys.argv[1]))  # the hosts share two cores, which real ones would not
