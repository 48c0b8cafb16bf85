"""Fault to first finished step with 1 GiB of state on 2 ranks, beside its floor: a write, a read and the set-up."""

import os
import sys
import time
from statistics import median

from common import run, stamp, verdict
from restart import last

FAULTS, TENSORS = 5, 32


def workload():
    import torch
    import torch.distributed as dist

    from safelaunch.handlers import protect

    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    stamp("started", attempt=attempt)
    dist.init_process_group("gloo")
    model = torch.nn.ParameterList(torch.full((2**30 // TENSORS // 4,), float(n)) for n in range(TENSORS))
    stamp("built", attempt=attempt)
    guard = protect(model=model)
    stamp("restored", attempt=attempt)
    with guard.updating(), torch.no_grad():
        for parameter in model:
            parameter.add_(1)
    dist.barrier()
    stamp("updated", attempt=attempt)
    guard.commit()
    stamp("first_step", attempt=attempt)
    assert model[3][7] == 3 + guard.step == 4 + attempt

    # The floors, by the same workers on the same disk. One rank writes one copy, and then both read it.
    dist.barrier()
    began, memory = time.monotonic(), [parameter.detach().numpy() for parameter in model]
    if dist.get_rank() == 0:
        with open("plain", "wb", buffering=0) as file:
            for array in memory:
                file.write(array)
            os.fsync(file.fileno())
    dist.barrier()
    written = time.monotonic()
    with open("plain", "rb", buffering=0) as file:
        for array in memory:
            file.readinto(array)
    dist.barrier()
    stamp("floor", attempt=attempt, write=written - began, read=time.monotonic() - written)
    if dist.get_rank() == 0:
        os.unlink("plain")
        os.sync()
    dist.barrier()
    if attempt < FAULTS and dist.get_rank() == 1:
        stamp("fault", attempt=attempt)
        raise ValueError("planted")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__" and "RANK" in os.environ:
    workload()
elif __name__ == "__main__":
    _, stamps = run(
        "safelaunch", 2, sys.argv[0].rpartition("/")[2], flags=[f"--max-restarts={FAULTS}", "--snapshot-every=off"]
    )

    def between(first, second, shift=0):
        return median(last(stamps, second, n + 1) - last(stamps, first, n + 1 - shift) for n in range(FAULTS))

    write, read = (median(found[key] for found in stamps if key in found) for key in ("write", "read"))
    own, total = between("started", "built") + between("restored", "updated"), between("fault", "first_step", 1)
    ratio = total / (write + read + own)
    print(f"floor: write {write:.2f} s, read {read:.2f} s, the script's set-up and step {own:.2f} s")
    print(f"recovery {total:.2f} s: {ratio:.2f}x (1.5x {verdict(ratio <= 1.5)})")
