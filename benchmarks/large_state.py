"""A rescue, a periodic checkpoint's stall and a restore, with 1 GiB of state and a tenth of that, on 2 DDP-like ranks.

Each is timed beside its floor or its peer, by the same workers, on the same disk.
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path
from statistics import median

from common import await_checkpoints, run, stamp, verdict

ROUNDS, TENSORS, RANKS = 5, 64, 2


def timed(work):
    began = time.monotonic()
    work()
    return time.monotonic() - began


def peak_memory(reset=False):
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024


def make_model(nbytes):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    return torch.nn.ParameterList(torch.full((nbytes // TENSORS // 4,), float(n)) for n in range(TENSORS))


def change(model):
    """Or the tensors would be linked, and neither written nor copied."""
    for parameter in model:
        parameter.data.add_(1)


def recovery_workload(nbytes):
    """Each attempt restores, runs the floors, and fails."""
    import atexit

    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp

    from safelaunch import checkpoint
    from safelaunch.handlers import protect

    model, rank, found = make_model(nbytes), dist.get_rank(), {}
    dist.barrier()
    began = time.monotonic()
    guard = protect(model=model)
    found["restore"] = time.monotonic() - began
    events = next(Path(os.environ["SAFELAUNCH_RUN_DIR"], "events").iterdir())
    if guard.resumed:
        await_checkpoints(guard.step)
        folder = checkpoint.list_folders(Path(os.environ["SAFELAUNCH_RUN_DIR"], "checkpoints"))[0].path
        found["disk"] = sum(path.stat().st_size for path in folder.iterdir())
        dist.barrier()
        found["dcp_load"] = timed(lambda: dcp.load({"model": model.state_dict()}, checkpoint_id=folder))

    def plain_write():
        with open("plain", "wb", buffering=0) as file:
            for parameter in model:
                file.write(parameter.detach().numpy())
            os.fsync(file.fileno())

    dist.barrier()
    if rank == 0:
        found["plain_write"] = timed(plain_write)
        os.unlink("plain")
        os.sync()
    change(model)
    guard.commit()
    dist.barrier()
    before = peak_memory(reset=True)
    atexit.register(lambda: stamp("round", memory=peak_memory() - before, **found))
    if guard.step > ROUNDS:
        stamp("events", events=[json.loads(line) for line in events.read_text().splitlines()])
    else:
        raise ValueError("planted")


def stall_workload(nbytes):
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp

    from safelaunch.handlers import protect

    model, rank = make_model(nbytes), dist.get_rank()
    guard = protect(model=model)
    share = [parameter.detach() for parameter in list(model)[rank::RANKS]]
    copies = [torch.zeros_like(tensor) for tensor in share]
    events = next(Path(os.environ["SAFELAUNCH_RUN_DIR"], "events").iterdir())

    def together(work):
        dist.barrier()
        return timed(work)

    guard.commit()
    for round in range(ROUNDS + 1):
        change(model)
        found = {"memory_copy": together(lambda: [to.copy_(tensor) for to, tensor in zip(copies, share, strict=True)])}
        found["stall"] = together(guard.commit)  # an even step, which the interval falls on
        while events.read_text().count('"periodic"') <= round:
            time.sleep(0.05)
        guard.commit()
        pending = []
        found["async_save"] = together(lambda: pending.append(dcp.async_save(model.state_dict(), checkpoint_id="dcp")))  # noqa: B023
        pending[0].result()
        dist.barrier()
        shutil.rmtree("dcp", ignore_errors=True)
        if round:  # the first copy also makes the buffer's pages
            stamp("round", **found)


def middle(stamps, key):
    return median(found[key] for found in stamps if key in found)


def compare(name, ours, other_name, other, most):
    ratio = ours / other
    print(f"  {name} {ours:.3f} s, {other_name} {other:.3f} s: {ratio:.2f}x ({most}x {verdict(ratio <= most)})")


def measure(nbytes):
    print(f"{nbytes / 2**20:.0f} MiB of state")
    off = ["--snapshot-every=off", "--keep-checkpoints=1"]
    stamps = run("safelaunch", RANKS, "large_state.py", "recovery", nbytes, flags=[*off, f"--max-restarts={ROUNDS}"])[1]
    events = next(found["events"] for found in stamps if "events" in found)
    times = {(event["event"], event["attempt"]): event for event in events}
    for name, event in (("rescued", "rescued"), ("saved", "checkpoint")):
        seconds = median(times[event, n]["time"] - times["failure", n]["time"] for n in range(ROUNDS))
        compare(name, seconds, "plain write and fsync", middle(stamps, "plain_write"), 1.5)
    disk, memory = middle(stamps, "disk") / nbytes, max(found.get("memory", 0) for found in stamps) / 2**20
    print(f"  on disk: {disk:.4f} of one copy (1.05 {verdict(disk <= 1.05)})")
    print(f"  extra memory per worker: {memory:.0f} MiB (256 MiB {verdict(memory <= 256)})")
    restore = middle([found for found in stamps if "dcp_load" in found], "restore")
    compare("restore with checksums", restore, "dcp.load", middle(stamps, "dcp_load"), 1)

    stamps = run("safelaunch", RANKS, "large_state.py", "stall", nbytes, flags=[*off, "--checkpoint-every=2steps"])[1]
    compare("stall", middle(stamps, "stall"), "memory copy of the share", middle(stamps, "memory_copy"), 1.5)
    compare("stall", middle(stamps, "stall"), "dcp.async_save's", middle(stamps, "async_save"), 1)


if __name__ == "__main__":
    if "RANK" in os.environ:
        {"recovery": recovery_workload, "stall": stall_workload}[sys.argv[1]](int(sys.argv[2]))
    else:
        for nbytes in (2**30 // 10, 2**30):
            measure(nbytes)
