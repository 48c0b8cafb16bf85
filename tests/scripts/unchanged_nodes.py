"""A script that knows nothing of safelaunch, and whose last rank raises."""

import torch.distributed as dist

dist.init_process_group("gloo")
if dist.get_rank() == dist.get_world_size() - 1:
    raise KeyError("on the last rank")
dist.barrier()
