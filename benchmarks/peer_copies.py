"""What peer copies cost at `--snapshot-every auto`: FSDP2 on two hosts in network namespaces, with a core each.

Two runs differ by more than 2% for no reason at all. So the cost of one copy is measured where copies are frequent, by
how much longer the steps after a snapshot take than the others of the same run, and is then set against their rate at
`auto`. The time for which a copy is under way is a second measure, which the cost cannot exceed by much.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path
from statistics import mean, median

from common import HERE, verdict

sys.path.append(str(HERE.parent / "tests"))
from support.launching import RunningLauncher
from support.network import VirtualNetwork

EVERY, DISTURBED = 6, 3  # steps from one snapshot to the next, and those of them that it may slow down
FREQUENT_STEPS, AUTO_SECONDS = 16 * EVERY, 60


def train(steps, seconds, every, copies):
    """Returns the time at which each step ended, from step 0, and the `copied` events."""
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=HERE, prefix=".scratch-")))
        network, agents = stack.enter_context(VirtualNetwork(directory / "network")), []
        network.publish("head", "a")
        flags = ["--nnodes=2", "--rdzv-endpoint=head:29500", "--run-dir=run", f"--peer-copies={copies}"]
        for rank, name in enumerate("ab"):
            arguments = [*flags, f"--node-rank={rank}", HERE / "peer_copies_model.py", steps, seconds]
            env = {"GLOO_SOCKET_IFNAME": "eth0", "PET_SNAPSHOT_EVERY": every}
            agent = RunningLauncher(directory, arguments, env=env, prefix=network.host(name).prefix)
            agents.append(stack.enter_context(agent))
        for agent in agents:
            agent.wait().succeeded()
        events = map(json.loads, (directory / "run/events/a.jsonl").read_text().splitlines())
        return json.loads((directory / "ends.json").read_text()), [e for e in events if e["event"] == "copied"]


def seconds_per_snapshot(copies):
    ends, _ = train(FREQUENT_STEPS, 0, f"{EVERY}steps", copies)
    excess = []
    for before in range(3 * EVERY - 1, len(ends) - EVERY, EVERY):  # the first two snapshots make their buffers
        quiet = (ends[before + EVERY] - ends[before + DISTURBED]) / (EVERY - DISTURBED)
        excess.append(ends[before + DISTURBED] - ends[before] - DISTURBED * quiet)
    return median(excess), mean(ends[n] - ends[n - 1] for n in range(2 * EVERY, len(ends)))


if __name__ == "__main__":
    (without, step), (with_copy, _) = seconds_per_snapshot(0), seconds_per_snapshot(1)
    _, events = train(0, AUTO_SECONDS, "auto", 1)
    if len(events) < 3:
        sys.exit(f"too few copies in {AUTO_SECONDS} s to tell their rate: {events}")
    first, last = events[0], events[-1]
    copies, seconds = last["snapshots"] - first["snapshots"], last["time"] - first["time"]
    cost, under_way = (with_copy - without) * copies / seconds, (last["seconds"] - first["seconds"]) / seconds
    print(f"48 MiB of state on each of 2 nodes, and steps of {1e3 * step:.0f} ms")
    print(f"a snapshot costs {1e3 * without:.0f} ms, and {1e3 * with_copy:.0f} ms with its peer copy")
    print(f"at auto there is a copy every {seconds / copies:.1f} s, and one is under way {under_way:.2%} of the time")
    print(f"peer copies cost {cost:.2%} of training time (2% {verdict(cost <= 0.02)})")
