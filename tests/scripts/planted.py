"""Plants faults in the test scripts, and records what they did. The configuration is JSON in the first argument."""

import ctypes
import fcntl
import glob
import hashlib
import json
import os
import signal
import sys
import time

CONFIG = json.loads(sys.argv[1]) if len(sys.argv) > 1 and sys.argv[1].startswith("{") else {}
RANK = int(os.environ.get("RANK", 0))
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def note(**fields):
    with open(os.path.join(CONFIG["out"], f"rank-{RANK}.jsonl"), "a") as file:
        file.write(json.dumps({"attempt": ATTEMPT, **fields}) + "\n")


def shout(**fields):
    """A note in the one file that all hosts share."""
    line = {"attempt": ATTEMPT, "rank": RANK, "host": os.uname().nodename, "time": time.time(), **fields}
    with open(os.path.join(CONFIG["out"], "notes.jsonl"), "a") as file:
        file.write(json.dumps(line) + "\n")


def due(where, step=None, rank=RANK):
    """The kind of the fault that is planted here, if any."""
    for fault in CONFIG.get("faults", []):
        here = fault["where"] == where and fault["step"] in (step, None)
        here = here and fault.get("host") in (None, os.uname().nodename)
        if here and fault["attempt"] in (ATTEMPT, None) and fault["rank"] in (rank, None):
            return fault["kind"]
    return None


def await_checkpoint(step):
    """Until the agent tells of it. Its manifest comes sooner, while the write still holds a snapshot's buffer."""

    def events():
        for log in glob.glob(os.path.join(CONFIG["out"], "run/events/*.jsonl")):
            with open(log) as file:
                yield from (json.loads(line) for line in file if line.endswith("\n"))

    while not any(event["event"] == "checkpoint" and event["step"] == step for event in events()):
        time.sleep(0.01)


def sleeps():
    time.sleep(1000)


def spins():
    while True:
        pass


def holds_the_gil():
    ctypes.PyDLL(None).pause()
    holds_the_gil()  # the signal that asks for the stack ends a pause


def is_stopped():
    os.kill(os.getpid(), signal.SIGSTOP)
    sleeps()


def saves_alone():
    sys.modules["torch.distributed"].barrier()


def eats_memory():
    eaten = []
    while True:
        eaten.append(b"x" * (1 << 26))


def leaves():
    sys.exit(0)


def cleans_up():
    try:
        raise KeyError("behind the barrier")
    finally:
        saves_alone()


STUCK = {how.__name__: how for how in (sleeps, spins, holds_the_gil, is_stopped, saves_alone, leaves, cleans_up)}


def point(where, step=None):
    kind = due(where, step)
    if kind == "ask":  # the test's director
        kind = sys.modules["sitecustomize"].ask(where, step=step, rank=RANK, attempt=ATTEMPT)
    if kind == "exception":
        raise ValueError(f"planted at {where}")
    if kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif kind == "segfault":
        ctypes.string_at(0)
    elif kind == "exit":
        sys.exit(3)
    elif kind == "hang":
        os.write(1, f"hanging {os.getpid()}\n".encode())
        sleeps()
    elif kind in STUCK:
        STUCK[kind]()
    elif kind == "wait":  # until the test opens the gate
        shout(waiting=True, pid=os.getpid())
        with open(os.path.join(CONFIG["out"], "gate")) as gate:
            fcntl.flock(gate, fcntl.LOCK_SH)
    elif kind == "eats_memory":  # only under a memory limit
        eats_memory()
    elif kind == "announce":
        print(f"reached {where}", flush=True)
    elif str(kind).startswith("awaits "):
        await_checkpoint(int(kind.split()[1]))


def meeting_point(where, step, **fields):
    """A point whose fault strikes only once all ranks have come to it, and the others have noted these fields."""
    if fields and not due(where, step):
        note(**fields)
    if any(due(where, step, rank) for rank in range(int(os.environ["WORLD_SIZE"]))):
        sys.modules["torch.distributed"].barrier()
    point(where, step)


def digest(value):
    """Equal only for states that are equal bit for bit."""
    if hasattr(value, "state_dict"):
        return digest(value.state_dict())
    if hasattr(value, "full_tensor"):
        return digest(value.full_tensor())
    if isinstance(value, dict):
        value = [(str(key), digest(item)) for key, item in sorted(value.items(), key=lambda pair: str(pair[0]))]
    elif isinstance(value, list | tuple):
        value = [digest(item) for item in value]
    elif hasattr(value, "tolist"):
        value = (str(value.dtype), value.tolist())
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def break_writes():
    """Plant the faults of the rescue and the restore, at the system calls that they make."""
    write, preadv = os.write, os.preadv

    def planted_write(descriptor, data):
        if ".distcp" in os.readlink(f"/proc/self/fd/{descriptor}"):
            if due("write") == "full":
                raise OSError(28, os.strerror(28))
            if due("write") == "stall":
                os.read(os.pipe()[0], 1)
            point("write")
        return write(descriptor, data)

    reads = iter(range(1 << 30))

    def planted_read(descriptor, *arguments):
        # After a data file's first block and its checksums, some tensors are in place and others are not.
        if "/__" in os.readlink(f"/proc/self/fd/{descriptor}") and next(reads) == 2:
            point("restore")
        return preadv(descriptor, *arguments)

    os.write, os.preadv = planted_write, planted_read
