"""What the workloads share: the device, the faults, and the stamps for the driver. The first argument is JSON."""

import contextlib
import faulthandler
import hashlib
import json
import os
import signal
import socket
import sys
import time

import common
import torch
import torch.distributed as dist

CONFIG = json.loads(sys.argv[1])
RANK, ATTEMPT = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
OURS, CUDA = "SAFELAUNCH_RUN_DIR" in os.environ, CONFIG["cuda"]
GPUS = torch.cuda.device_count() if CUDA else 0
DEVICES = [torch.device("cuda", rank % GPUS) if CUDA else torch.device("cpu") for rank in range(2)]
DEVICE = DEVICES[RANK]
BACKEND = "nccl" if CUDA and not CONFIG.get("gloo") else "gloo"
FAULT = dict(enumerate(CONFIG.get("faults", ()))).get(ATTEMPT, {})

# NCCL refuses two ranks on one GPU unless it takes them for two hosts, which then talk over sockets.
if GPUS == 1 or FAULT.get("kind") == "network":
    os.environ["NCCL_HOSTID"] = f"host-of-rank-{RANK}"
    os.environ["NCCL_MNNVL_ENABLE"] = "0"


def mark(event, **fields):
    common.stamp(event, rank=RANK, attempt=ATTEMPT, **fields)


def dump_stacks_in(seconds):
    """Every thread's, into a file beside the output. It needs no GIL."""
    descriptor = os.open(f"stacks-{RANK}.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    faulthandler.dump_traceback_later(max(seconds, 0.1), file=descriptor)


mark("started")
dump_stacks_in(CONFIG["deadline"] - time.monotonic() - 2)


def join_group():
    if CUDA:
        torch.cuda.set_device(DEVICE)
        torch.zeros(1, device=DEVICE)
    mark("context")
    dist.init_process_group(BACKEND)
    dist.all_reduce(torch.zeros(1, device=DEVICE))  # NCCL connects at the first collective
    synchronize()
    mark("group")


def leave_group():
    dist.barrier()
    mark("done")
    dist.destroy_process_group()


def synchronize():
    if CUDA:
        torch.cuda.synchronize()


def digest(tensors):
    """Of this rank's part of each."""
    total = hashlib.sha256()
    for tensor in tensors:
        tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        total.update(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes())
    return total.hexdigest()[:12]


def state_of(model, optimizer, **others):
    """A digest for each part of the state, so that a difference can be named."""
    states = [optimizer.state.get(parameter, {}) for parameter in model.parameters()]
    return {
        "weights": digest(model.parameters()),
        "optimizer": digest(state[key] for state in states for key in sorted(state)),
        "buffers": digest(model.buffers()),
        "host generator": digest([torch.get_rng_state()]),
        **({"device generator": digest([torch.cuda.get_rng_state(DEVICE)])} if CUDA else {}),
        **others,
    }


def network(layers=2, width=64):
    """Only deterministic kernels, with buffers and with random numbers from the device."""
    nn = torch.nn
    hidden = [nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width)) for _ in range(layers)]
    return nn.Sequential(nn.Linear(16, width), nn.BatchNorm1d(width), nn.Dropout(0.1), *hidden, nn.Linear(width, 1))


def samples(count):
    generator = torch.Generator().manual_seed(1)
    return torch.utils.data.TensorDataset(*(torch.randn(count, width, generator=generator) for width in (16, 1)))


def empty_the_cache(_):
    torch.cuda.empty_cache()


def fill_the_launch_queue(tensor):
    for _ in range(50_000):  # the queue takes about a thousand
        tensor.add_(1)


# The calls in which a main thread can be stuck, when its stream waits for a collective.
WAYS = {
    "barrier": lambda _: dist.barrier(),
    "item": torch.Tensor.item,
    "cpu": torch.Tensor.cpu,
    "synchronize": lambda _: synchronize(),
    "empty-cache": empty_the_cache,
    "launch-queue": fill_the_launch_queue,
}


def exchange(tensor):
    pair = (dist.isend, tensor), (dist.irecv, torch.empty_like(tensor))
    for work in dist.batch_isend_irecv([dist.P2POp(call, part, 1 - RANK) for call, part in pair]):
        work.wait()


def block(way):
    """Never returns, since the other rank does not join this collective."""
    tensor = torch.zeros(1, device=DEVICE).add_(1)  # loading a kernel later could itself wait for the device
    torch.empty(1 << 28, dtype=torch.uint8, device=DEVICE)  # leaves the cache something to free
    synchronize()
    if CUDA and FAULT["kind"] == "exception":
        dump_stacks_in(5)  # by when a rescue that works has ended, and a census has not yet given this rank up
    mark(f"blocking in {way}")
    open(f"arrived-{ATTEMPT}", "w").close()
    (exchange if way == "batch_isend_irecv" else dist.all_reduce)(tensor)
    WAYS.get(way, WAYS["synchronize"])(tensor)
    mark("not blocked")


def cut_connections():
    """Shuts down this process's own TCP connections but the store's, as a failed link would. It stays alive."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(name))) as own:
                    if own.family != socket.AF_UNIX and own.getpeername()[1] != int(os.environ["MASTER_PORT"]):
                        own.shutdown(socket.SHUT_RDWR)


def strike(kind):
    if kind == "exception":
        raise ValueError("planted")
    if kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif kind == "segfault":
        signal.raise_signal(signal.SIGSEGV)
    elif kind == "network":
        cut_connections()
    elif "assert" in kind:
        tensor, index = torch.zeros(1, device=DEVICE), torch.zeros(1, dtype=torch.long, device=DEVICE)
        tensor[index], index.add_(7)  # loads the kernel, and leaves memory for its result in the cache
        torch.cuda._sleep(1 << 29)  # cycles, so that the host has gone on by the time that the next kernel fails
        tensor[index]
        if FAULT.get("collective"):  # the watchdog looks at the device only while one is pending
            dist.all_reduce(tensor, async_op=True)
    elif kind == "memory":  # refused outright, so the checks beside this one keep theirs
        torch.empty(2 * torch.cuda.get_device_properties(DEVICE).total_memory, dtype=torch.uint8, device=DEVICE)
    if kind in ("network", "unseen assert", "hang"):  # so that only safelaunch can notice
        time.sleep(1000)


def point(step):
    """Between the forward and the backward pass. The fault strikes once the other rank has gone on to wait for this."""
    if FAULT.get("kind") == "hang":  # finished batches must not count as pending
        exchange(torch.zeros(1, device=DEVICE))
    if FAULT.get("step") != step:
        return
    if FAULT["rank"] == RANK:
        while not os.path.exists(f"arrived-{ATTEMPT}"):
            time.sleep(0.01)
        time.sleep(1 if CUDA else 0)  # nothing tells when the other is inside the driver
        mark("fault")
        strike(FAULT["kind"])
    elif "way" in FAULT:
        block(FAULT["way"])
    else:
        open(f"arrived-{ATTEMPT}", "w").close()
