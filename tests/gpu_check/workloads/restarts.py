"""GPT-2 on two ranks, one of which raises in each attempt but the last.

Under torchrun it saves a checkpoint of its own once, and loads that after each restart.
"""

import time

import common
import torch
import torch.distributed as dist
from gpt2 import Training
from rig import ATTEMPT, CONFIG, OURS, RANK, join_group, leave_group, mark, strike, synchronize

from safelaunch.handlers import protect

LESSON_SECONDS = 20


def reach(event):
    synchronize()
    mark(event)


mark("imported")
join_group()
training = Training()
reach("built")
training.wrap()
reach("wrapped")
training.guard = protect(**training.objects())  # does nothing under torchrun
if ATTEMPT and not OURS:
    for name, state in torch.load("state.pt", map_location="cpu", mmap=True).items():
        training.objects()[name].load_state_dict(state)
reach("restored")
mark("state", checksum=training.checksum().item())
training.step()
reach("stepped")
if CONFIG["restarts"] > ATTEMPT:
    if OURS:
        training.step()
    if OURS or not ATTEMPT:
        mark("saved", checksum=training.checksum().item())
    if not ATTEMPT and not OURS and not RANK:
        torch.save({name: value.state_dict() for name, value in training.objects().items()}, "state.pt")
    # A real job fails later than this one: when the template has learned, and the last rescue has been written.
    until = time.monotonic() + LESSON_SECONDS
    while OURS and time.monotonic() < until:
        if common.events("template_learned") and len(common.events("checkpoint")) >= ATTEMPT:
            break
        time.sleep(0.1)
    dist.barrier()
    if RANK:
        reach("fault")
        strike("exception")
leave_group()
