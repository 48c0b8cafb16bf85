"""A loop that can meet bad batches, ask to go back, or leave batches out by itself. Batches are numbered from 1."""

import torch
import torch.distributed as dist
from planted import CONFIG, RANK, digest, due, note, point
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from safelaunch.handlers import ResumableLoader, Rewind, protect

BATCHES, ACCUMULATE = 8, CONFIG.get("accumulate", 1)


def train(name):
    torch.manual_seed(0)
    bare = nn.Sequential(nn.Linear(8, CONFIG.get("width", 16)), nn.Dropout(0.2), nn.Linear(CONFIG.get("width", 16), 1))
    bare.unused = nn.Parameter(torch.zeros(500, 100), requires_grad=False)
    model = fully_shard(bare) if CONFIG.get("sharded") else nn.parallel.DistributedDataParallel(bare)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    data = TensorDataset(*(torch.randn(4 * BATCHES * dist.get_world_size(), width) for width in (8, 1)))
    loader = ResumableLoader(DataLoader(data, 4, sampler=DistributedSampler(data)))
    guard = protect(name, model=model, optimizer=optimizer, loader=None if CONFIG.get("no_loader") else loader)
    note(at=guard.step)
    dist.barrier()  # or a fault in the first step could end a rank that has yet to make that note
    pending, troubled = 0, name == names[-1]
    for epoch in range(loader.epoch, 2):
        for x, y in loader:
            number = epoch * BATCHES + loader.index + 1
            if troubled and number in CONFIG.get("leave_out", ()):
                continue
            loss = nn.functional.mse_loss(model(x), y)
            bad = troubled and RANK == 1 and number in CONFIG.get("bad", ())
            if bad and "rewind" in CONFIG:
                raise Rewind(**CONFIG["rewind"])
            if bad or due("loss", guard.step + 1) or number in CONFIG.get("nan", ()):
                loss = loss * float("nan")
            point("backward", guard.step + 1)
            loss.backward()
            if (pending := (pending + 1) % ACCUMULATE) == 0:
                optimizer.step()
                optimizer.zero_grad()
                if due("unsampled", guard.step + 1):
                    bare.unused.data[3, 3] = float("inf")
                guard.commit()
                if troubled and due("rewind", guard.step):
                    raise Rewind(**CONFIG["rewind"])
    return digest([bare, optimizer])


dist.init_process_group("gloo")
names = CONFIG.get("calls", [None])
note(final=[train(name) for name in names])
dist.barrier()
dist.destroy_process_group()
