"""A loop with one mistake, which the first argument names."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from safelaunch.handlers import ResumableLoader, protect

mistake = sys.argv[1]
dist.init_process_group("gloo")
data = TensorDataset(torch.randn(96, 8), torch.randn(96, 1))  # unseeded, as the launcher allows
bare = nn.Sequential(nn.Linear(8, 300), nn.Dropout(), nn.Linear(300, 300), nn.Linear(300, 1))
model = nn.parallel.DistributedDataParallel(bare, bucket_cap_mb=0.01)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1000)
loader = DataLoader(data, 4, sampler=DistributedSampler(data))
objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "notes": {"process": os.getpid()}}
objects["loader"] = loader = loader if mistake == "loader" else ResumableLoader(loader)
guard = protect(**{name: value for name, value in objects.items() if name != mistake})

steps = 0
while True:
    for x, y in loader:
        noise = int.from_bytes(os.urandom(2), "big") / 65536 if mistake == "chance" else 0
        nn.functional.mse_loss(model(x + noise), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        steps += 1
        if mistake == "decay" or (mistake == "late" and guard.step >= 7):
            optimizer.param_groups[0]["lr"] = 0.001 / steps
        if mistake != "commit":
            guard.commit()
