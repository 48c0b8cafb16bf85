"""Wrote the sharded run directory in `fixtures/`. Its arithmetic is exact, so any machine gets the same numbers."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchdata.stateful_dataloader import StatefulDataLoader

from safelaunch.handlers import ResumableLoader, protect

dist.init_process_group("gloo")
for phase, steps in enumerate((2, int(sys.argv[1]))):
    model = torch.nn.Linear(2, 3, bias=False)
    torch.nn.init.constant_(model.weight, phase)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    loader = ResumableLoader(StatefulDataLoader(torch.arange(8.0).view(4, 2) + dist.get_rank()))
    guard = protect(model=model, optimizer=optimizer, loader=loader)
    while guard.step < steps:
        for batch in loader:
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            guard.commit()
            if guard.step == steps:
                break
    weight = model.weight.full_tensor()
    if dist.get_rank() == 1:
        print(weight.tolist())
dist.barrier()
dist.destroy_process_group()
