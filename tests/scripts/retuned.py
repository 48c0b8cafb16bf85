"""A cosine schedule whose length and rate are arguments. It prints the rate of each step."""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

from safelaunch.handlers import ResumableLoader, protect

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int)
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--zero", action="store_true")
parser.add_argument("--hub-token")
args = parser.parse_args()
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
if args.zero:
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=args.lr)
else:
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
loader = ResumableLoader(DataLoader(torch.ones(20, 1)))
guard = protect(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)
# In which step rank 1 fails, for each attempt of the launch.
failing = [*os.environ.get("FAIL_IN", "").split(), *[0] * 9][int(os.environ["TORCHELASTIC_RESTART_COUNT"])]
for batch in loader:
    before = [parameter.item() for parameter in model.parameters()]
    loss = model(batch).sum()
    assert (dist.get_rank(), guard.step + 1) != (1, int(failing)), "planted"
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    if dist.get_rank() == 0:  # every gradient is 1, so each parameter has moved by the rate
        print(guard.step, *(old - new.item() for old, new in zip(before, model.parameters(), strict=True)))
    guard.commit()
    if guard.step == args.steps:
        break
