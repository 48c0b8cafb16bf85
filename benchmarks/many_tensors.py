"""30,000 small parameters with AdamW's state, on one rank: a save and a restore, beside torch.save and dcp.save.

All are timed in the same run, on the same disk, and all saves are synced. An argument gives another number of them.
"""

import os
import sys
import time
from pathlib import Path

from common import await_checkpoints, events, run, stamp

ELEMENTS = 6


def timed(work):
    began = time.monotonic()
    work()
    return time.monotonic() - began


def bytes_in(folder):
    return sum(path.stat().st_size for path in Path(folder).iterdir())


def workload(count):
    """The first attempt makes a step and fails. The second restores it, and runs the peers."""
    import torch
    import torch.distributed.checkpoint as dcp

    from safelaunch.handlers import protect

    model = torch.nn.ParameterList(torch.randn(ELEMENTS) for _ in range(count))
    optimizer, began = torch.optim.AdamW(model.parameters()), time.monotonic()
    guard = protect(model=model, optimizer=optimizer)
    restoring = time.monotonic() - began
    if not guard.resumed:
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        guard.commit()
        raise ValueError("planted")

    run_dir = Path(os.environ["SAFELAUNCH_RUN_DIR"])
    await_checkpoints(1)
    (folder,) = run_dir.glob("checkpoints/step-*")
    saving = events("rescued")[0]["time"] - events("failure")[0]["time"]
    files = {path.name: path.stat().st_size for path in folder.iterdir()}
    stamp("safelaunch", save=saving, load=restoring, nbytes=bytes_in(folder), files=files)

    def state():
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    def torch_save():
        with open("whole.pt", "wb") as file:
            torch.save(state(), file)
            file.flush()
            os.fsync(file.fileno())

    def torch_load():
        found = torch.load("whole.pt")
        model.load_state_dict(found["model"])
        optimizer.load_state_dict(found["optimizer"])

    stamp("torch.save", save=timed(torch_save), load=timed(torch_load), nbytes=os.path.getsize("whole.pt"))
    saving = timed(lambda: dcp.save(state(), checkpoint_id="dcp"))
    stamp("dcp.save", save=saving, load=timed(lambda: dcp.load(state(), checkpoint_id="dcp")), nbytes=bytes_in("dcp"))


def main(count):
    flags = ["--snapshot-every=off", "--max-restarts=1", "--hang-timeout=off"]
    print(f"{count:,} parameters, {4 * count:,} tensors, {count * (12 * ELEMENTS + 4) / 1e6:.1f} MB of data")
    for found in run("safelaunch", 1, "many_tensors.py", count, flags=flags)[1]:
        times = f"save {found['save']:6.2f} s, restore {found['load']:6.2f} s"
        print(f"  {found['event']:<11} {times}, {found['nbytes'] / 2**20:6.1f} MiB")
        for name, nbytes in sorted(found.get("files", {}).items()):
            print(f"    {name:<16}{nbytes / 2**20:6.1f} MiB")


if __name__ == "__main__":
    (workload if "RANK" in os.environ else main)(int(sys.argv[1]) if sys.argv[1:] else 30_000)
