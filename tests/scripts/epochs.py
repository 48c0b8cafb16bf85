"""A DDP loop over epochs with every source of state that a resume can get wrong."""

import contextlib
import copy
import random

import numpy as np
import torch
import torch.distributed as dist
from planted import CONFIG, RANK, break_writes, digest, due, note, point
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from safelaunch.handlers import ResumableLoader, protect

ACCUMULATE, STEPS_PER_EPOCH, BATCH = 2, 4, 4


class Samples(Dataset):
    def __init__(self, size):
        generator = torch.Generator().manual_seed(0)
        self.x, self.y = torch.randn(size, 8, generator=generator), torch.randn(size, 1, generator=generator)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info() and index == list(sampler)[-1]:
            point("loader")
        noise = torch.rand(8) + random.random() + np.random.rand() if CONFIG.get("augment") else 0
        return self.x[index] + 0.1 * noise, self.y[index]


class Interruptible(torch.optim.AdamW):
    def step(self):
        if due("optimizer", guard.step + 1):
            with torch.no_grad():
                next(model.parameters()).add_(1000.0)  # half an update
            point("optimizer", guard.step + 1)
        return super().step()


break_writes()
device = torch.device(CONFIG.get("device", "cpu"))
if device.type == "cuda":
    torch.cuda.set_device(RANK % torch.cuda.device_count())
point("before_init")
dist.init_process_group(CONFIG.get("backend", "gloo"))
world_size = dist.get_world_size()
torch.manual_seed(RANK)
np.random.seed(RANK)
random.seed(RANK)

width = CONFIG.get("width", 16)
bare = nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.3), nn.Linear(width, 1))
# Large, holding -inf, and rewritten by DDP in every forward pass.
bare.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(160))
model = nn.parallel.DistributedDataParallel(bare.to(device), find_unused_parameters=world_size > 2)
ema = copy.deepcopy(bare).requires_grad_(False)
optimizer = Interruptible(model.parameters(), lr=0.05)
per_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
per_epoch = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
counters = {"epochs_begun": 0, "epochs_ended": 0}

data = Samples(world_size * ACCUMULATE * STEPS_PER_EPOCH * BATCH)
sampler = DistributedSampler(data)
plain = DataLoader(data, BATCH, sampler=sampler, **CONFIG.get("loader", {}))
loader = plain if CONFIG.get("plain") else ResumableLoader(plain, seed_batches=CONFIG.get("seed_batches", False))
guard = protect(
    model=model,
    ema=ema,
    optimizer=optimizer,
    schedulers=[per_step, per_epoch],
    counters=counters,
    loader=None if CONFIG.get("plain") else loader,
)

for epoch in range(getattr(loader, "epoch", 0), CONFIG.get("epochs", 3)):
    if CONFIG.get("plain"):
        sampler.set_epoch(epoch)
    counters["epochs_begun"] += 1
    for index, (x, y) in enumerate(loader):
        last = (getattr(loader, "index", index) + 1) % ACCUMULATE == 0
        step = guard.step + 1
        with contextlib.nullcontext() if last else model.no_sync():
            scale = 1 + 0.1 * (np.random.randn() + random.gauss(0, 1))
            loss = nn.functional.mse_loss(model(x.to(device) * scale), y.to(device))
            point("last_batch" if last else "first_batch", step)
            loss.backward()
        if last:
            optimizer.step()
            optimizer.zero_grad()
            per_step.step()
            point("before_commit", step)
            with torch.no_grad():
                for average, parameter in zip(ema.parameters(), bare.parameters(), strict=True):
                    average.lerp_(parameter, 0.1)
                if due("poison", step):
                    bare[0].weight[0, 0] = float("nan")
            note(updated=step)  # once it has committed, a rank may be rescued and ended before its next note
            guard.commit()
            note(step=step)
            if due("swap", step):
                bare[0].weight.data.copy_(ema[0].weight)
                dist.barrier()
            point("after_commit", step)
    per_epoch.step()
    counters["epochs_ended"] += 1
    point("epoch_end", guard.step)

point("after_training")
note(final=digest([bare, ema, optimizer, counters, torch.rand(1), np.random.rand(), random.random()]))
dist.barrier()
dist.destroy_process_group()
