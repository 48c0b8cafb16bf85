"""DDP over gloo, whose groups keep an error state as NCCL's do, on the driver in fake_cuda.c. Only the GPU is faked."""

import ctypes
import os
import signal
import threading
from types import SimpleNamespace

import torch
import torch.distributed as dist
from planted import CONFIG, RANK, digest, due, note
from torch._C._distributed_c10d import ErrorType

from safelaunch.handlers import protect

driver, nccl = (ctypes.CDLL(os.path.join(CONFIG["libraries"], name)) for name in ("libcuda.so.1", "libnccl.so.2"))
sticky = ctypes.c_int.in_dll(driver, "sticky")
state = SimpleNamespace(error=ErrorType.SUCCESS, wanted=0, looked=threading.Event())


def get_error(backend):
    state.wanted -= 1
    if state.wanted == 0:
        state.looked.set()
    return state.error


def await_looks(count):
    """Stand at one instruction until the watch has looked so often. Each look asks once for each type of device."""
    state.looked.clear()
    state.wanted = count * len(dist.group.WORLD._device_types)
    state.looked.wait()


def synchronize():
    threading.Event().wait()


def lose_the_network(error=ErrorType.COMM_ERROR):
    (ctypes.c_char * 256).in_dll(nccl, "warning").value = b"NET/IB: Got completion with error 12"
    state.error = error


def strike(kind):
    if kind in ("network", "timeout"):
        lose_the_network(ErrorType.TIMEOUT if kind == "timeout" else ErrorType.COMM_ERROR)
        dist.barrier() if kind == "timeout" else synchronize()
    elif kind == "blocks":
        synchronize()
    elif kind == "dies once told":  # so its peer's error is the first that the agent hears of
        from safelaunch.handlers import failure_pending

        while not failure_pending():
            os.sched_yield()
        os.kill(os.getpid(), signal.SIGKILL)
    elif kind == "assert":
        sticky.value = 710
        synchronize()
    elif kind == "abort":  # as the watchdog does when it meets the error first
        await_looks(2)
        sticky.value = 700
        threading.Thread(target=ctypes.CDLL("libstdc++.so.6")._ZSt9terminatev).start()
        synchronize()
    elif kind == "cublas":
        sticky.value = 710
        raise RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`")
    elif kind == "memory":
        sticky.value = 2
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    elif kind == "handles":
        try:
            raise dist.DistBackendError("NCCL error")
        except dist.DistBackendError:
            lose_the_network()
            await_looks(9)
            state.error = ErrorType.SUCCESS  # as in a new group


dist.ProcessGroupGloo.get_error = get_error
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(RANK + 1)
guard = protect(model=model, optimizer=optimizer) if CONFIG.get("protected", True) else None
for step in range(guard.step + 1 if guard else 1, 9):
    strike(due("last_batch", step))
    model(torch.randn(4, 256)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if guard:
        guard.commit()
    note(step=step)
    dist.barrier()
note(final=digest([model, optimizer]))
dist.destroy_process_group()
