"""A loop without epochs: counters in a dict, a hand-made update, an endless loader."""

import torch
import torch.distributed as dist
from planted import CONFIG, RANK, digest, note, point
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from safelaunch.handlers import ResumableLoader, protect


def forever(loader):
    while True:
        yield from loader


dist.init_process_group("gloo")
note(unseeded=[torch.rand(1).item(), hash("text")])
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
torch.manual_seed(RANK + 1)
data = TensorDataset(torch.randn(20, 4), torch.randn(20, 1))
loader = ResumableLoader(DataLoader(data, 4, shuffle=True))
noise = torch.Generator().manual_seed(RANK)
total = torch.zeros(())
state = {"seen": 0, "rate": 0.1, "loss": total, "best": {"value": float("inf")}, "table": torch.zeros(200, 100)}
if CONFIG.get("per_rank"):
    state["table"] += RANK
guard = protect(model=model, state=state, noise=noise, loader=loader, nothing=None)
note(resumed=guard.resumed, at=guard.step)

batches = forever(loader)
for step in range(guard.step + 1, CONFIG.get("steps", 12) + 1):
    state["rate"] *= 0.95  # before the step's batch, where a second restore would undo it
    x, y = next(batches)
    loss = nn.functional.mse_loss(model(x + torch.randn(4, generator=noise)), y)
    point("forward", step)
    loss.backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    with guard.updating(), torch.no_grad():
        for parameter in model.parameters():
            parameter -= state["rate"] * parameter.grad
            point("update", step)
        state["table"] += model[0].weight[0, 0]
    model.zero_grad()
    state["seen"] += len(x)
    total += loss.detach()
    state["best"]["value"] = min(state["best"]["value"], loss.item())
    guard.commit()
    note(step=step)

note(final=digest([model, state, total]))
dist.barrier()
dist.destroy_process_group()
