"""A frozen 1 GiB base with a 10 MiB adapter, on 2 ranks: the first checkpoint beside the later ones of the same run.

A periodic checkpoint's time is the stall for its snapshot plus the write. A rescue's runs from the failure until it is
held in memory. New bytes are those of the files that no earlier checkpoint has. An argument gives another base, in MiB.
"""

import os
import sys
import time
from pathlib import Path
from statistics import median

from common import await_checkpoints, events, run, stamp, verdict

RANKS, ROUNDS, TENSORS, EVERY = 2, 5, 64, 3
ADAPTER_BYTES = 10 << 20


def stamp_newest():
    event, failures = events("checkpoint")[-1], events("failure")
    files = [path.stat() for path in Path(os.environ["SAFELAUNCH_RUN_DIR"], "checkpoints", event["folder"]).iterdir()]
    seconds = events("rescued")[-1]["time"] - failures[-1]["time"] if failures else event["seconds"]
    stamp("saved", seconds=seconds, new=sum(file.st_size for file in files if file.st_nlink == 1))


def snapshot_memory():
    """Of this rank's buffers, as the kernel counts it."""
    blocks = Path("/proc/self/smaps").read_text().split("safelaunch-snapshot")[1:]
    return sum(int(block.split("Rss:")[1].split()[0]) * 1024 for block in blocks)


def workload(kind, layout, base_bytes):
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from safelaunch.handlers import protect

    class Part(torch.nn.Module):
        def __init__(self, nbytes):
            super().__init__()
            self.weights = torch.nn.ParameterList(torch.rand(nbytes // TENSORS // 4) for _ in range(TENSORS))

        def forward(self, x):
            return sum((x * weight).sum() for weight in self.weights)

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    # A step leaves the base out. A periodic checkpoint waits for the next step's inputs, and would time that step.
    base, model = Part(base_bytes).requires_grad_(False), Part(ADAPTER_BYTES)
    if layout == "FSDP2":
        for part in (base, model):
            fully_shard(part, mesh=init_device_mesh("cpu", (RANKS,)))
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    guard, first = protect(base=base, model=model, optimizer=optimizer), dist.get_rank() == 0
    if guard.resumed and first:
        await_checkpoints(guard.step // EVERY)
        stamp_newest()
    for step in range(guard.step + 1, EVERY * (ROUNDS + 1) + 2):
        model(torch.ones(1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if kind == "periodic" and step > 1 and step % EVERY == 1:
            await_checkpoints(step // EVERY)
            if first:
                stamp_newest()
        dist.barrier()
        began = time.monotonic()
        guard.commit()
        if step % EVERY == 0:
            stamp("stall", round=step // EVERY, seconds=time.monotonic() - began, memory=snapshot_memory())
            if kind == "rescue":
                dist.barrier()
                raise ValueError("planted")


def compare(what, values, unit, scale, least=None):
    first, later = values[0], median(values[1:])
    target = f" ({least}x {verdict(first / later >= least)})" if least else ""
    both = f"first {first / scale:.3f} {unit}, later {later / scale:.3f} {unit}"
    print(f"    {what}: {both}: {first / later:.1f}x{target}")


def measure(kind, layout, base_bytes):
    flags = ["--keep-checkpoints=99", f"--max-restarts={ROUNDS + 1}"]
    every = f"{EVERY}steps" if kind == "periodic" else "off"
    flags += [f"--checkpoint-every={every}", f"--snapshot-every={every}"]
    stamps = run("safelaunch", RANKS, "frozen_base.py", kind, layout, base_bytes, flags=flags)[1]
    saved = [found for found in stamps if found["event"] == "saved"]
    print(f"  {layout}, {kind}")
    if kind == "periodic":
        rounds = [[found for found in stamps if found.get("round") == n + 1] for n in range(ROUNDS + 1)]
        stalls = [max(found["seconds"] for found in ranks) for ranks in rounds]
        compare("stall", stalls, "s", 1)
        compare("stall and write", [a + b["seconds"] for a, b in zip(stalls, saved, strict=True)], "s", 1, 10)
        memory = sum(found["memory"] for found in rounds[-1]) / (base_bytes + ADAPTER_BYTES)
        print(f"    memory for both snapshots: {memory:.2f} of one copy")
    else:
        compare("failure to rescued", [found["seconds"] for found in saved], "s", 1, 10)
    compare("new bytes", [found["new"] for found in saved], "MiB", 2**20, 20)


if __name__ == "__main__":
    if "RANK" in os.environ:
        workload(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    else:
        mebibytes = int(sys.argv[1]) if sys.argv[1:] else 1024
        print(f"a frozen base of {mebibytes} MiB and an adapter of {ADAPTER_BYTES >> 20} MiB")
        for layout in ("DDP", "FSDP2"):
            for kind in ("periodic", "rescue"):
                measure(kind, layout, mebibytes << 20)
