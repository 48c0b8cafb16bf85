"""The chaos soak: seeded faults of every kind, at moments that the clock decides.

.venv/bin/python tests/soak.py [--faults 504] [--nodes 3 1] [--seed 0] [--overlapping | --caching-mounts] [--hf]
"""

import argparse
import collections
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.multi_node_job import MultiNodeJob
from support.overlapping_soak import OverlappingSoak
from support.soaking import Soak

MODES = ("ddp", "fsdp2", "lightning")
HF_MODES = ("trainer", "lora", "zero", "accelerate")
FLAGS = [
    "--max-restarts=100000",
    "--hang-timeout=4",
    "--snapshot-every=3steps",
    "--checkpoint-every=20steps",
    "--keep-checkpoints=8",
]


def soak(directory, mode, nodes, faults, seed, caching=False, overlapping=False):
    """Returns counts of what was planted and checked."""
    ranks, directory = 3 if nodes > 1 or mode in ("ddp", "fsdp2") else 2, Path(directory)
    flags = [*FLAGS, f"--nproc-per-node={ranks // nodes}", *(["--local-addr=127.0.0.1"] if nodes == 1 else [])]
    script = "chaos_hf.py" if mode in HF_MODES else "chaos.py"
    backend = "etcd3" if nodes > 1 else "c10d"
    with MultiNodeJob(directory, nodes, backend, flags, script, caching=caching, mode=mode) as job:
        run = (OverlappingSoak if overlapping else Soak)(job, nodes, ranks, seed)
        for host in "abc"[:nodes]:
            run.start(host)
        for kind in run.draw(faults):
            run.strike(kind)
        run.rest()
        for agent in job.agents.values():
            agent.process.terminate()
        job.finish(143)
        run.check_root_causes()
        run.check_resumes()
        run.check_samples()
        return run.counts + collections.Counter({"caching mounts": len(job.mounted)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=504)
    parser.add_argument("--nodes", type=int, nargs="+", default=[3, 1], choices=[1, 3])
    parser.add_argument("--seed", type=int, default=0)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--overlapping", action="store_true", help="each fault strikes inside a recovery or a copy")
    form.add_argument("--caching-mounts", action="store_true", help="each host sees the run through its own bindfs")
    parser.add_argument("--hf", action="store_true", help="the Hugging Face jobs; needs requirements-hf.txt")
    arguments, root = parser.parse_args(), Path(tempfile.mkdtemp(prefix="safelaunch-soak-"))
    print(f"the runs are in {root}", flush=True)
    setups = [(mode, nodes) for nodes in arguments.nodes for mode in (HF_MODES if arguments.hf else MODES)]

    def one(mode, nodes):
        faults = -(-arguments.faults // len(setups))
        try:
            seed = f"{arguments.seed}/{mode}/{nodes}"
            counts = soak(
                root / f"{mode}-{nodes}", mode, nodes, faults, seed, arguments.caching_mounts, arguments.overlapping
            )
        except AssertionError as error:
            print(f"{mode} on {nodes} FAILED: {str(error)[-3000:]}", flush=True)
            raise
        print(f"{mode} on {nodes}: {dict(counts)}", flush=True)
        return counts

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(one, *setup) for setup in setups]
    print(dict(sum((future.result() for future in futures), collections.Counter())))
