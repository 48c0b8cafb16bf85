"""A small protected loop. Put your own script in its place."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from safelaunch.handlers import ResumableLoader, protect

device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(0)
inputs = torch.randn(8192, 16)
data = TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1)).to(device))
optimizer = torch.optim.AdamW(model.parameters())
loader = ResumableLoader(DataLoader(data, 64, sampler=DistributedSampler(data)))
guard = protect(model=model, optimizer=optimizer, loader=loader)

for _ in range(loader.epoch, 20):
    for x, y in loader:
        loss = nn.functional.mse_loss(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        guard.commit()
        if guard.step % 100 == 0 and dist.get_rank() == 0:
            print(f"step {guard.step}: loss {loss.item():.3f}")
dist.barrier()
dist.destroy_process_group()
