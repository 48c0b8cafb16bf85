"""A DDP loop that calls `guard.save` where the configuration says: `saves` has [where, step, rank or null, keep]."""

import os

import torch
import torch.distributed as dist
from planted import CONFIG, RANK, digest, note, point
from torch import nn

from safelaunch.handlers import protect


def saves(where):
    for place, step, rank, keep in CONFIG.get("saves", []):
        if (place, step) == (where, guard.step) and rank in (None, RANK):
            guard.save(keep=keep)
    point(where, guard.step)


if "RANK" in os.environ:
    dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
trained = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
optimizer = torch.optim.Adam(model.parameters())
torch.manual_seed(RANK + 1)
own = {"table": torch.zeros(200, 100)}
guard = protect(model=trained, optimizer=optimizer, own=own)
note(at=guard.step)
saves("start")
for _ in range(guard.step, CONFIG.get("steps", 8)):
    trained(torch.randn(4, 4)).square().mean().backward()
    optimizer.step()
    saves("update")
    optimizer.zero_grad()
    own["table"] += RANK + 1
    guard.commit()
    note(weights=[guard.step, digest(model)])
    saves("commit")
    if CONFIG.get("hold") == guard.step:  # as in a long validation
        print("holding", flush=True)
        if RANK == 0:
            open("go").close()
        dist.barrier()
saves("end")
note(final=digest([model, optimizer, own]))
if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
