"""The workload of `restart.py`: rank 1 raises in the tenth step of each of the first FAULTS attempts."""

import os
import sys

import torch
import torch.distributed as dist
from common import stamp, stamp_events
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from safelaunch.handlers import ResumableLoader, protect

faults, attempt = int(sys.argv[1]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
stamp("started", attempt=attempt)
dist.init_process_group("gloo")
stamp("group", attempt=attempt)
torch.manual_seed(0)
data = TensorDataset(torch.randn(4096, 64), torch.randn(4096, 1))
model = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1))
)
if "compile" in sys.argv:
    model = torch.compile(model)
optimizer = torch.optim.AdamW(model.parameters())
loader = ResumableLoader(DataLoader(data, 8, sampler=DistributedSampler(data)))
stamp("built", attempt=attempt)
guard = protect(model=model, optimizer=optimizer, loader=loader)  # does nothing under torchrun
stamp("restored", attempt=attempt)

for step, (x, y) in zip(range(1, 11), loader, strict=False):
    if step == 10 and attempt < faults and dist.get_rank() == 1:
        stamp("fault", attempt=attempt)
        raise ValueError("planted")
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()
    guard.commit()
    if step == 1:
        stamp("first_step", attempt=attempt, step=guard.step, compiled=counters["inductor"]["fxgraph_cache_miss"])
if "SAFELAUNCH_RUN_DIR" in os.environ and attempt == faults:
    stamp_events()
dist.barrier()
dist.destroy_process_group()
