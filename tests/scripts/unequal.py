"""DDP with ranks that are not alike: a table that each edits, uneven inputs, or a rank that skips commits."""

import contextlib

import torch
import torch.distributed as dist
from planted import CONFIG, RANK, digest, note, point
from torch.distributed.algorithms.join import Join
from torch.utils.data import DataLoader

from safelaunch.handlers import ResumableLoader, protect

dist.init_process_group("gloo")
torch.manual_seed(0)
bare = torch.nn.Linear(8, 8)
model = torch.nn.parallel.DistributedDataParallel(bare)
optimizer = torch.optim.Adam(model.parameters(), 0.05)
state = {"table": torch.zeros(200_000)}  # too large for each commit to digest
torch.manual_seed(RANK + 1)
loader = ResumableLoader(DataLoader(torch.randn(6 + RANK * CONFIG.get("extra", 0), 8)))
guard = protect(model=bare, optimizer=optimizer, state=state, loader=loader)

for _ in range(loader.epoch, CONFIG.get("epochs", 2)):
    with Join([model]) if CONFIG.get("extra") else contextlib.nullcontext():
        for x in loader:
            step = guard.step + 1
            point("start", step)
            (model(x) - 1).square().mean().backward()
            if CONFIG.get("sends"):  # unlike collectives, these need not be as many on each rank
                dist.recv(torch.empty(1), 0) if RANK else [dist.send(torch.ones(1), to) for to in (1, 2)]
            optimizer.step()
            optimizer.zero_grad()
            if step >= CONFIG.get("edits_from", 99):
                state["table"].data[2 * step + RANK] += 1
            point("before_commit", step)
            if (RANK, loader.epoch, loader.index) != (1, 0, CONFIG.get("skips")):
                guard.commit()

note(final=digest([bare, optimizer, state["table"].nonzero()]))
