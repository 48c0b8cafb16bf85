"""Creates an "NCCL" group on a fake accelerator, and prints each rank's device and its barrier's."""

import json
import os
import sys
import threading

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",")
local = threading.local()
barriers, allocated = [], set()

# The driver's side. safelaunch's own wrappers stay on top.
torch.cuda.is_available = torch.cuda.is_initialized = lambda: True
torch.cuda.device_count = lambda: len(visible)
torch.cuda.current_device = lambda: getattr(local, "device", 0)
torch.cuda.memory_allocated = lambda index: index in allocated
torch._C._cuda_setDevice = lambda index: setattr(local, "device", index)

make_group, get_backend, enter_barrier = c10d._new_process_group_helper, dist.get_backend, dist.ProcessGroup.barrier
c10d._new_process_group_helper = lambda size, rank, ranks, _, *a, **k: make_group(size, rank, ranks, "gloo", *a, **k)
dist.get_backend = lambda group=None: backend
dist.ProcessGroup.barrier = lambda self, opts: barriers.append(list(opts.device_ids)) or enter_barrier(self, opts=opts)

how, rank = sys.argv[1:][int(os.environ["TORCHELASTIC_RESTART_COUNT"])], int(os.environ["RANK"])
backend = "gloo" if how == "gloo" else "nccl"
if how == "before":
    torch.cuda.set_device(2 - rank)
if how == "tensors":
    allocated.add(3 - rank)
dist.init_process_group(backend)
if how == "after":
    torch.cuda.set_device(2 - rank)
dist.barrier()
thread = threading.Thread(target=dist.barrier)
thread.start()
thread.join()
dist.barrier(device_ids=[0])
os.write(1, (json.dumps([how, rank, visible[torch.cuda.current_device()], barriers]) + "\n").encode())
enter_barrier(dist.group.WORLD).wait()
sys.exit(how != sys.argv[-1])
