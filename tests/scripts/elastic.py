"""Trains on however many ranks there are, until the file `finish` exists, and notes every sample that it uses."""

import os
import time

import torch
import torch.distributed as dist
from planted import ATTEMPT, CONFIG, RANK, break_writes, digest, point, shout
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from safelaunch.handlers import ResumableLoader, protect

break_writes()
torch.set_num_threads(1)
shout(pid=os.getpid(), words=list({"one", "two", "three", "four", "five", "six"}))
point("before_init")
dist.init_process_group("gloo")
ranks = dist.get_world_size()
torch.manual_seed(0)
data = TensorDataset(torch.arange(CONFIG["samples"]), torch.randn(CONFIG["samples"], 5))
bare = nn.Sequential(nn.Linear(5, 12), nn.Dropout(0.2), nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 1))
if CONFIG.get("frozen"):  # it is right in a later attempt only if it is restored
    bare.frozen = nn.Parameter(torch.randn(200, 100) + ATTEMPT, requires_grad=False)
if CONFIG.get("sharded"):
    model = fully_shard(bare, mesh=dist.device_mesh.init_device_mesh("cpu", (ranks,)))
else:
    model = nn.parallel.DistributedDataParallel(bare, find_unused_parameters=ranks > 2)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
loader = ResumableLoader(DataLoader(data, 3, sampler=DistributedSampler(data)))
own = {"table": torch.full((200, 100), float(RANK))} if CONFIG.get("per_rank") else None
torch.manual_seed(RANK + 1)
common = torch.Generator().manual_seed(0)
guard = protect(model=model, optimizer=optimizer, loader=loader, own=own, common=common)
shout(start=(start := guard.step))


def note_state():
    if CONFIG.get("states"):
        shout(at=guard.step, state=digest([bare, optimizer, common.get_state()]))


note_state()
for epoch in range(loader.epoch, CONFIG.get("epochs", 10**6)):
    for indices, x in loader:
        step = guard.step + 1
        shout(step=step, epoch=epoch, samples=indices.tolist())
        loss = (model(x) - x[:, :1]).square().mean()
        torch.rand(1, generator=common)
        point("forward", step)
        point("early", step - start)
        time.sleep(CONFIG.get("step_seconds", 0.03))  # a step's work, which leaves the cores to the other hosts
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        point("before_commit", step)
        guard.commit()
        note_state()
        shout(step=step, done=step - start, ranks=ranks)
    told = torch.tensor(float(os.path.exists("finish") and "epochs" not in CONFIG))
    dist.all_reduce(told)
    if told and epoch >= 1:
        break

shout(weights=digest([bare, common.get_state()]))
dist.barrier()
dist.destroy_process_group()
