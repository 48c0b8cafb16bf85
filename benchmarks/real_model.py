"""The workload of `real_restart.py`: distilgpt2 with AdamW under DDP. Rank 1 raises in the first FAULTS attempts.

Under torchrun it saves a checkpoint of its own once, and loads that after each restart.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import await_lesson, stamp, stamp_events
from transformers import AutoModelForCausalLM

from safelaunch.handlers import long_section, protect

STEPS = 3  # of an attempt
faults, attempt = int(sys.argv[1]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
ours = "SAFELAUNCH_RUN_DIR" in os.environ


def mark(event, **fields):
    stamp(event, attempt=attempt, cpu=time.process_time(), **fields)


def set_up(mark):
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    mark("loaded")
    model = torch.nn.parallel.DistributedDataParallel(model)
    return model, torch.optim.AdamW(model.parameters())


def state_of(model, optimizer):
    moments = [state[name] for state in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    return [tensor.detach() for tensor in (*model.parameters(), *moments)]


def summary(model, optimizer):
    return sum(tensor.view(-1)[::4099].double().sum().item() for tensor in state_of(model, optimizer))


def timed(work):
    dist.barrier()
    began, result = time.monotonic(), work()
    dist.barrier()
    return time.monotonic() - began, result


def measure_floor(model, optimizer):
    """The ranks copy the state out between them, and each copies all of it in, to where a new process would want it."""
    state = state_of(model, optimizer)
    share = [tensor.view(-1).chunk(dist.get_world_size())[dist.get_rank()] for tensor in state]
    weights = len(list(model.parameters()))
    out = timed(lambda: [tensor.clone() for tensor in share])[0]
    set_up_again, (other, _) = timed(lambda: set_up(lambda _: None))
    pairs = zip(other.parameters(), state, strict=False)
    back = timed(lambda: [to.data.copy_(tensor) for to, tensor in pairs] + [t.clone() for t in state[weights:]])[0]
    mark("floor", out=out, back=back, set_up=set_up_again)


mark("started")
dist.init_process_group("gloo")
mark("group")
model, optimizer = set_up(mark)
mark("built")
guard = protect(model=model, optimizer=optimizer)  # does nothing under torchrun
if attempt and not ours:
    saved = torch.load(Path(sys.argv[2], "state.pt"), mmap=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
mark("restored")
mark("state", summary=summary(model, optimizer))

for step in range(1, STEPS + 1):
    tokens = torch.randint(50257, (1, 16), generator=torch.Generator().manual_seed(2 * step + dist.get_rank()))
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    guard.commit()
    mark(f"step {step}")
    if not ours:
        break

if not attempt and ours:
    with long_section():
        await_lesson()
if not attempt and not ours and dist.get_rank() == 0:
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, Path(sys.argv[2], "state.pt"))
if ours or not attempt:
    mark("saved", summary=summary(model, optimizer))
dist.barrier()
if attempt < faults and dist.get_rank() == 1:
    mark("fault")
    raise ValueError("planted")
if ours and attempt == faults:
    for _ in range(3 * ("floor" in sys.argv)):
        measure_floor(model, optimizer)
    stamp_events()
dist.barrier()
mark("done")
dist.destroy_process_group()
