"""A plain loop in mixed precision. Nothing in it waits for the device, unless it is the undisturbed run."""

import time

import torch
import torch.distributed as dist
from rig import (
    CONFIG,
    CUDA,
    DEVICE,
    OURS,
    RANK,
    digest,
    join_group,
    leave_group,
    mark,
    network,
    point,
    samples,
    state_of,
)
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from safelaunch.handlers import ResumableLoader, protect

BATCH, EPOCHS, STEPS_IN_EPOCH = 8, 2, 5
fsdp, hook, graphed = (bool(CONFIG.get(name)) for name in ("fsdp", "hook", "graph"))

join_group()
torch.manual_seed(0)
# Under a hook each bucket blocks the next stream of torch's pool, which has 32.
model = bare = network(layers=40 if hook else 2).to(DEVICE)
if fsdp:
    mesh, policy = init_device_mesh(DEVICE.type, (2,)), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model[1] = torch.nn.Identity()  # BatchNorm's buffers would stay in another type than its weights
    for module in (model[3], model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
else:
    model = DistributedDataParallel(model, bucket_cap_mb=0.01 if hook else None)
if hook:
    model.register_comm_hook(dist.group.WORLD, fp16_compress_hook)
if CONFIG.get("compile"):
    model = torch.compile(model, backend="inductor" if CUDA else "eager")

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, capturable=graphed, fused=hook or None)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.0 if graphed else 0.9)  # a graph keeps its rate
scaler = torch.amp.GradScaler(DEVICE.type, init_scale=8.0, growth_interval=3, enabled=hook)
precision = torch.autocast(DEVICE.type, torch.float16 if hook and CUDA else torch.bfloat16, enabled=not fsdp)
data = samples(2 * BATCH * STEPS_IN_EPOCH)
loader = ResumableLoader(DataLoader(data, BATCH, sampler=DistributedSampler(data), pin_memory=CUDA))
# No other rank has this, so no step can be rescued without this one. On a GPU it is larger than the staging memory.
own = {"tensor": torch.zeros(10 << 20 if CUDA else 1 << 15, device=DEVICE)} if CONFIG.get("own", True) else {}
torch.manual_seed(RANK + 1)
guard = protect(model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler, loader=loader, own=own)
graph = None


def mark_state(event):
    others = {f"own {name}": digest([tensor]) for name, tensor in own.items()}
    others |= {"rate": optimizer.param_groups[0]["lr"], "scale": scaler.get_scale()}
    mark(event, step=guard.step, state=state_of(bare, optimizer, **others))


def update():
    """A graph is captured after each attempt's first update, and replayed for all the later ones."""
    global graph
    if graph is not None:
        graph.replay()
        return
    scaler.step(optimizer)
    scaler.update()
    if graphed:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            optimizer.step()
            time.sleep(4 if OURS and not guard.resumed else 0)  # safelaunch's own threads must not break the capture


if guard.resumed:
    mark_state("restored")
for _ in range(loader.epoch, EPOCHS):
    for x, y in loader:
        with precision:
            prediction = model(x.to(DEVICE, non_blocking=True))
        loss = (prediction.float() - y.to(DEVICE, non_blocking=True)).square().mean()
        point(guard.step + 1)
        scaler.scale(loss).backward()
        update()
        optimizer.zero_grad(set_to_none=not graphed)
        scheduler.step()
        for tensor in own.values():
            tensor.add_(RANK + 1)
        guard.commit()
        if OURS:
            mark(f"step {guard.step}")
        else:
            mark_state("state")
mark_state("final")
leave_group()
