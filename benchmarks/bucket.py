"""A job's save to a bucket and its load from one, at 1 GiB, each beside obstore's own transfer of as many bytes.

The server is SeaweedFS on loopback. Arguments choose between `sharded` and `replicated` state.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from common import HERE, command, stamp
from large_state import RANKS, TENSORS, change, compare, timed

NBYTES, ROUNDS = 1 << 30, 3
RANGE_BYTES, PARALLEL = 8 << 20, 12
FLAGS = ["--snapshot-every=off", "--keep-checkpoints=99", "--checkpoint-every=2steps"]


def workload(layout):
    """Restores, and then makes a periodic checkpoint each time that the file `go-N` appears."""
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    from safelaunch.handlers import protect

    dist.init_process_group("gloo")
    holders = RANKS if layout == "sharded" else 1
    tensors = [torch.rand(NBYTES // TENSORS // 4 // holders, generator=torch.manual_seed(n)) for n in range(TENSORS)]
    if layout == "sharded":
        mesh = init_device_mesh("cpu", (RANKS,))
        tensors = [DTensor.from_local(tensor, mesh, [Shard(0)]) for tensor in tensors]

    class Model(torch.nn.Module):
        def forward(self, batch):
            return batch

    model = Model()
    model.weights = torch.nn.ParameterList(tensors)
    dist.barrier()
    began = time.monotonic()
    guard = protect(model=model)
    stamp("load", seconds=time.monotonic() - began, step=guard.step)
    while True:
        while not Path(f"go-{guard.step // 2}").exists():
            time.sleep(0.1)
        guard.commit()
        change(model.weights)
        dist.barrier()
        stamp("save", began=time.time(), seconds=timed(guard.commit))
        model(torch.zeros(1))  # a checkpoint waits for the next step to begin, which is its witness


@contextlib.contextmanager
def job(run_dir, layout):
    """It is killed at the end, so that it saves no more."""
    line = command("safelaunch", RANKS, "bucket.py", layout, flags=[*FLAGS, f"--run-dir={run_dir}"])
    with tempfile.TemporaryDirectory(dir=HERE, prefix=".scratch-") as directory:
        process = subprocess.Popen(line, cwd=directory, stdout=subprocess.PIPE)
        stamps = (json.loads(said[6:]) for said in process.stdout if said.startswith(b"stamp "))
        try:
            yield Path(directory), lambda: [next(stamps) for _ in range(RANKS)]
        finally:
            process.kill()
            process.communicate()


def save(directory, hear, number, read_events):
    """The seconds from the commit until the checkpoint is published, and those of the commit."""
    os.sync()
    (directory / f"go-{number}").touch()
    commits = hear()
    while len(saved := [line for line in read_events() if '"event": "checkpoint"' in line]) <= number:
        time.sleep(0.25)
    ended = max(json.loads(line)["time"] for line in saved)
    return ended - min(found["began"] for found in commits), max(found["seconds"] for found in commits)


def events_of(place):
    return lambda: [line for name in place.names("events") for line in place.read(name).decode().splitlines()]


def transfers(server, layout):
    place, data = server.place(), [os.urandom(1 << 20) * (NBYTES // RANKS >> 20) for _ in range(RANKS)]
    client, found = (
        place.client(timeout="10m"),
        {name: [] for name in ("save", "put", "load", "get", "stall", "folder")},
    )

    def put(number):
        with ThreadPoolExecutor(RANKS) as pool:
            list(pool.map(lambda rank: client.put(f"peer/{number}-{rank}", data[rank]), range(RANKS)))

    def get(number):
        ranges = [(f"peer/{number}-{rank}", at) for rank in range(RANKS) for at in range(0, len(data[0]), RANGE_BYTES)]
        with ThreadPoolExecutor(PARALLEL) as pool:
            return list(pool.map(lambda pair: client.get_range(pair[0], start=pair[1], length=RANGE_BYTES), ranges))

    with job(place.url, layout) as on_bucket, job("run", layout) as on_folder:

        def in_folder():
            return [line for log in on_folder[0].glob("run/events/*") for line in log.read_text().splitlines()]

        on_bucket[1](), on_folder[1]()
        for number in range(ROUNDS + 1):
            (seconds, stall), (_, other) = (
                save(*on_bucket, number, events_of(place)),
                save(*on_folder, number, in_folder),
            )
            if number:  # the first checkpoint also makes its buffer's pages
                os.sync()
                peer = timed(lambda: put(number - 1))  # noqa: B023
                for name, value in (("save", seconds), ("stall", stall), ("folder", other), ("put", peer)):
                    found[name].append(value)
    os.sync()
    for number in range(ROUNDS):
        client.delete(".safelaunch-lock")  # of the killed job, which saves waiting for it
        with job(place.url, layout) as (_, hear):
            loads = hear()
            assert all(load["step"] == 2 * ROUNDS + 2 for load in loads)
            found["load"].append(max(load["seconds"] for load in loads))
            found["get"].append(timed(lambda: get(number)))  # noqa: B023
    print(layout, {name: [round(seconds, 3) for seconds in times] for name, times in found.items()})
    compare("save", median(found["save"]), "obstore's put", median(found["put"]), 1.3)
    compare("load", median(found["load"]), "obstore's ranged gets", median(found["get"]), 1.3)
    compare("stall", median(found["stall"]), "with a folder", median(found["folder"]), 1)


def main():
    sys.path.insert(0, str(HERE.parent / "tests"))
    from support.buckets import BucketServer

    for part in [name for name in sys.argv[1:] if not name.startswith("-")] or ("sharded", "replicated"):
        with BucketServer() as server:
            for name, value in server.place().env.items():
                os.environ.pop(name) if value is None else os.environ.update({name: value})
            transfers(server, part)


if __name__ == "__main__":
    workload(sys.argv[1]) if "RANK" in os.environ else main()
