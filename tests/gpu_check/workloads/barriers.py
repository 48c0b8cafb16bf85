"""A script that never chooses its device, so that torch alone would put every rank's barrier on the first."""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from rig import BACKEND, CUDA, DEVICE, GPUS, OURS, RANK, leave_group, mark

from safelaunch.handlers import barrier

if CUDA and not OURS:  # the undisturbed run is of the script without its fault
    torch.cuda.set_device(DEVICE)
dist.init_process_group(BACKEND)
mark("first barrier")
dist.barrier()
total = torch.full((1,), RANK + 1.0, device=DEVICE)
dist.all_reduce(total)
if OURS:
    mark("barrier on a new thread")  # whose current device is the first again
    with ThreadPoolExecutor() as pool:
        pool.submit(dist.barrier).result()
mark("barrier through the store")
barrier()
mark(
    "final",
    total=total.item(),
    current=torch.cuda.current_device() if CUDA else None,
    contexts=[index for index in range(GPUS) if torch._C._cuda_hasPrimaryContext(index)],
)
leave_group()
