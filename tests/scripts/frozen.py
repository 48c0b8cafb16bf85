"""An adapter on a frozen base, whose rows can be edited behind torch's back."""

import hashlib
from collections import OrderedDict

import torch
import torch.distributed as dist
from planted import CONFIG, await_checkpoint, note, point
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from safelaunch.handlers import protect

dist.init_process_group("gloo")
torch.manual_seed(0)
base = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))).requires_grad_(False)
model = nn.Sequential(OrderedDict(base=base, adapter=nn.Linear(512, 2)))
if CONFIG["layout"] == "fsdp2":
    wrapped = fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
else:
    wrapped = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
guard = protect(model=model, optimizer=optimizer)


def digests():
    whole = {key: t.full_tensor() if hasattr(t, "full_tensor") else t for key, t in model.state_dict().items()}
    return {key: hashlib.sha256(tensor.numpy()).hexdigest() for key, tensor in whole.items()}


began = guard.step
for step in range(began + 1, CONFIG["steps"] + 1):
    loss = wrapped(torch.randn(2, 512, generator=torch.Generator().manual_seed(step))).square().mean()
    if step - 1 > began and "every" in CONFIG and (step - 1) % CONFIG["every"] == 0:
        await_checkpoint(step - 1)  # or a slow disk would have the next checkpoint left out
    point("forward", step)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step in CONFIG.get("sly", ()):
        weight = model.state_dict()["base.1.weight"]
        (weight.to_local() if hasattr(weight, "to_local") else weight).detach().numpy()[3, 5] += 1
    guard.commit()
    note(state=[step, digests()])
note(final=digests())
dist.barrier()
dist.destroy_process_group()
