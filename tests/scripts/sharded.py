"""One loop under each way of spreading state over ranks. The sizes divide unevenly."""

import torch
import torch.distributed as dist
from planted import CONFIG, RANK, digest, note, point
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from safelaunch.handlers import ResumableLoader, protect

layout = CONFIG["layout"]
dist.init_process_group("gloo")
world_size = dist.get_world_size()
torch.manual_seed(0)
data = TensorDataset(torch.arange(CONFIG.get("samples", 48)), torch.randn(CONFIG.get("samples", 48), 5))
model = nn.Sequential(nn.Linear(5, 14), nn.Dropout(0.2), nn.Linear(14, 7), nn.Tanh(), nn.Linear(7, 1))
replicas, replica = world_size, RANK

if layout in ("fsdp2", "hsdp"):
    shape, names = ((2, world_size // 2), ("replicate", "shard")) if layout == "hsdp" else ((world_size,), ("shard",))
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
elif layout == "tp":
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (world_size,)), plan)
    replicas, replica = 1, 0
elif layout == "fsdp1":
    model[2] = FullyShardedDataParallel(model[2], device_id=torch.device("cpu"), use_orig_params=True)
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
else:
    model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=world_size > 2)

if layout == "zero":
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.05)
else:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, foreach=False)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
loader = ResumableLoader(DataLoader(data, 2, sampler=DistributedSampler(data, replicas, replica)))
torch.manual_seed(replica + 1)
guard = protect(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)


def whole_state():
    if layout == "zero":
        optimizer.consolidate_state_dict()
        return [model.module, optimizer.state_dict()["state"] if RANK == 0 else None]
    return [getattr(model, "module", model) if layout == "ddp" else model, optimizer.state_dict()["state"]]


note(restored=digest(whole_state()))
while guard.step < CONFIG.get("steps", 10) and loader.epoch < CONFIG.get("epochs", 99):
    for indices, x in loader:
        step = guard.step + 1
        point("start", step)
        loss = (model(x) - x[:, :1]).square().mean()
        point("forward", step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        point("before_commit", step)
        note(samples=indices.tolist())  # once it has committed, a rank may be rescued and ended at any moment
        guard.commit()
        note(step=step)
        if step == CONFIG.get("steps", 10):
            break

note(final=digest(whole_state()), weights=digest(whole_state()[0]))
dist.barrier()
dist.destroy_process_group()
