"""The workload of `peer_copies.py`: FSDP2 steps that keep the cores busy, for at least this many steps and seconds."""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from safelaunch.handlers import protect

torch.set_num_threads(1)
dist.init_process_group("gloo")
torch.manual_seed(0)
mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
model = fully_shard(nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8))), mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())
guard = protect(model=model, optimizer=optimizer)

x, ends, over = torch.randn(64, 1024), [time.time()], torch.zeros(())
while not over:
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    guard.commit()
    ends.append(time.time())
    dist.all_reduce(over.fill_(guard.step >= int(sys.argv[1]) and ends[-1] - ends[0] >= float(sys.argv[2])))

if dist.get_rank() == 0:
    Path("ends.json").write_text(json.dumps(ends))
dist.destroy_process_group()
