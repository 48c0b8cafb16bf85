"""Wrote the run directories in `fixtures/`. Its arithmetic is exact, so any machine gets the same numbers."""

import os
import random
import sys

import torch
from torch.utils.data import DataLoader

from safelaunch.handlers import ResumableLoader, protect

rank = int(os.environ["RANK"])
random.seed(rank)
model = torch.nn.Linear(2, 1, bias=False)
model.register_buffer("count", torch.zeros(()))
torch.nn.init.ones_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
loader = ResumableLoader(DataLoader(torch.arange(8.0).view(4, 2) + rank))
state = {"drawn": []}
guard = protect(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader, state=state)
while guard.step < int(sys.argv[1]):
    for batch in loader:
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        model.count += 1
        state["drawn"].append(random.random())
        guard.commit()
        if guard.step == int(sys.argv[1]):
            break
if rank == 1:
    print(model.weight.tolist(), model.count.item(), state, loader.epoch)
