"""The faults that are planted, and what must come of each."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from .machine import ROOT

RESCUE_SECONDS = 15  # on a GPU: a rescue that is stuck there fails its check, well before the deadline
# What the root cause must say, for each kind of fault.
CAUSES = {
    "exception": "^ValueError: planted",
    "kill": "SIGKILL",
    "segfault": "SIGSEGV",
    "network": "(?s)^NCCL error in process group.*NCCL's last warning:|gloo",
    "assert": "device-side assert",
    "unseen assert": "device-side assert",
    "hang": "^rank 1 is stuck; rank 0 waits in {way}",
    "memory": "^OutOfMemoryError: CUDA out of memory",
}


@dataclass(frozen=True)
class Check:
    name: str
    about: str
    run: Callable  # gets a Trial
    gpus: int = 0  # with fewer it does not apply
    seconds: float = 120


class Trial:
    """One check while it runs: its deadline, and what it has found."""

    def __init__(self, name, launches, deadline):
        self._name, self._launches, self._deadline = name, launches, deadline
        self.gpus = len(launches.machine.gpus)
        self.cuda = bool(self.gpus)
        self.problems, self.remarks, self.figures = [], [], {}
        self.judged, self.missed = True, False  # of a timing's targets
        self.warned = False

    def expect(self, holds, problem):
        """The check goes on, so that one run shows all that is wrong."""
        self.problems += [] if holds else [problem]
        return holds

    def launch(self, script, *arguments, part="", **options):
        job = self._launches.run(f"{self._name}/{part}", self._deadline, script, *arguments, **options)
        for line in job.said(""):
            if "starting workers cold" in line or line.startswith("warning"):
                # On a GPU that is how a fast path says that it gave up. On CPUs a busy machine can cause one.
                self.warned |= self.cuda or "cold" in line
                self.remarks.append(f"safelaunch: {line}")
        return job

    def undisturbed(self, script, **config):
        return self._launches.undisturbed(self._deadline, script, **config)


def fault(kind, rank, step, may_lose=0, **more):
    """It strikes in `step`, before the backward pass."""
    return {"kind": kind, "rank": rank, "step": step, "may_lose": may_lose, **more}


def judge_report(trial, attempt, planted, report):
    cause, recovery, kind = report["root_cause"], report["recovery"], planted["kind"]
    found = f"rank {cause['rank']}: {cause['message'][:300]}"
    # Both ends of a cut connection see it, and either may be first.
    right = re.search(CAUSES[kind].format(**planted), cause["message"]) and (
        cause["rank"] == planted["rank"] or kind == "network"
    )
    trial.expect(right, f"attempt {attempt}: planted `{kind}` on rank {planted['rank']}, but the root cause is {found}")
    if trial.expect(recovery is not None, f"attempt {attempt}: nothing was protected"):
        finished, step, why = planted["step"] - 1, recovery["resume_step"], "; ".join(recovery["notes"])
        kept = finished - planted["may_lose"] <= step <= finished
        trial.expect(kept, f"attempt {attempt}: step {finished} was finished, but the job went back to {step}: {why}")
        trial.expect(recovery["exact"], f"attempt {attempt}: the resume is not called exact: {why}")


def compare(trial, when, found, expected):
    parts = [part for part in found["state"] if found["state"][part] != expected["state"][part]]
    trial.expect(not parts, f"{when}, rank {found['rank']} differs from the undisturbed run in: {', '.join(parts)}")


def recovers(trial, faults, script="loop.py", flags=(), env=None, own=False, **config):
    """Each attempt has one of the faults. After each, and at the end, the state must be that of the undisturbed run."""
    expected = trial.undisturbed(script, **config)
    flags = [f"--max-restarts={len(faults)}", "--snapshot-every=off", *flags]
    flags += [f"--rescue-timeout={RESCUE_SECONDS}"] if trial.cuda else []
    job = trial.launch(script, flags=flags, env=env, faults=faults, own=own, **config)
    trial.expect(not job.stamps("not blocked"), "the main thread was not blocked, so this shows nothing")
    for attempt, planted in enumerate(faults):
        judge_report(trial, attempt, planted, job.report(attempt))
        if "assert" in planted["kind"]:
            rescued = job.said(f"rescued step {planted['step'] - 1} from 1 rank ")
            trial.expect(rescued, f"attempt {attempt}: the rescue was not by the sound rank alone")
        restored = job.stamps("restored", attempt=attempt + 1)
        trial.expect(len(restored) == 2, f"{len(restored)} of 2 ranks restored anything in attempt {attempt + 1}")
        for found in restored:
            then = expected.stamp("state", rank=found["rank"], step=found["step"])
            compare(trial, f"as attempt {attempt + 1} begins from step {found['step']}", found, then)
    for rank in range(2):
        compare(trial, "at the end", job.stamp("final", rank=rank), expected.stamp("final", rank=rank))
    return job


def barriers(trial):
    """With one GPU no device is the wrong one. But torch warns whenever a barrier is not told its device."""
    expected = trial.undisturbed("barriers.py")
    job = trial.launch("barriers.py")
    for rank in range(2):
        found, right = job.stamp("final", rank=rank), expected.stamp("final", rank=rank)
        trial.expect(found["total"] == right["total"] == 3, f"rank {rank} summed 1 and 2 to {found['total']}")
    trial.expect("using the device under current context" not in job.output, "torch had to guess a barrier's device")
    return job


def wrong_device(trial):
    for found in barriers(trial).stamps("final"):
        rank, current, contexts = found["rank"], found["current"], found["contexts"]
        problem = f"rank {rank} ended on device {current}, and has contexts on the devices {contexts}"
        trial.expect((current, contexts) == (rank, [rank]), problem)


def example(trial):
    """Its kernels are not deterministic on a GPU, so the resume's own check stands in for an undisturbed run."""
    arguments = f"--device={'cuda' if trial.cuda else 'cpu'}", "--fault=exception:0:5", "--steps=10"
    job = trial.launch(ROOT / "examples/train.py", *arguments, ranks=2 if trial.gpus > 1 else 1)
    recovery = job.report(0)["recovery"]
    trial.expect((recovery["resume_step"], recovery["check"]) == (4, "matched"), f"the recovery was {recovery}")
    trial.expect("done: 10 steps" in job.output, "it did not finish")


def recovery(name, about, *faults, gpus=0, seconds=120, **config):
    return Check(name, about, functools.partial(recovers, faults=faults, **config), gpus, seconds)


def blocked(way, about, one_connection):
    name = f"blocked-{way}{'-one-connection' * one_connection}"
    about = f"a rescue while the main thread is {about}{', with CUDA_DEVICE_MAX_CONNECTIONS=1' * one_connection}"
    env = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if one_connection else None
    gpus = int(one_connection or way != "barrier")
    return recovery(name, about, fault("exception", 1, 4, way=way), gpus=gpus, env=env, own=True)


_RAISES = fault("exception", 1, 4)
_CUT = fault("network", 1, 4, way="all_reduce")
_WAYS = {
    "barrier": "in a barrier",
    "item": "in item()",
    "cpu": "in cpu()",
    "synchronize": "in synchronize()",
    "empty-cache": "in empty_cache()",
    "launch-queue": "at a full launch queue",
}
# The longest come first, and those that share an undisturbed run do not start together.
CHECKS = [
    recovery("compile", "an exception under torch.compile", _RAISES, compile=True, seconds=200),
    recovery("save-on-error", "an exception under Lightning's OnExceptionCheckpoint", _RAISES, script="fit.py"),
    recovery("ddp", "an exception on each rank in turn, under DDP in bf16", _RAISES, fault("exception", 0, 6)),
    recovery(
        "fsdp2",
        "an exception, then a SIGKILL that only a snapshot outlives, under FSDP2 in bf16",
        _RAISES,
        fault("kill", 0, 9, may_lose=4),
        flags=["--snapshot-every=2steps"],
        fsdp=True,
    ),
    recovery("hook", "an exception under fp16 compression and a scaler", _RAISES, hook=True, own=True, seconds=200),
    recovery("graph", "an exception while a CUDA graph holds the optimizer's step", _RAISES, gpus=1, graph=True),
    recovery("gloo", "an exception with CUDA tensors on gloo", _RAISES, gpus=1, gloo=True),
    Check("barriers", "bare barriers, from two threads and through the store", barriers),
    Check("wrong-device", "a script that never chooses its GPU keeps off the other rank's", wrong_device, gpus=2),
    recovery("killed-peer", "a SIGKILL, then a segfault", fault("kill", 1, 4), fault("segfault", 0, 8)),
    recovery("network-error", "the ranks' connections are cut, and both live on", _CUT),
    recovery(
        "device-assert",
        "an index out of range on the GPU, which the script meets, and one that it sleeps through",
        fault("assert", 1, 4),
        fault("unseen assert", 0, 8),
        gpus=1,
    ),
    recovery(
        "device-assert-watchdog",
        "one for which NCCL's watchdog aborts the process",
        fault("unseen assert", 1, 4, collective=True),
        gpus=1,
        env={"TORCH_NCCL_RETHROW_CUDA_ERRORS": "1"},
    ),
    recovery(
        "hang",
        "a rank that stops after rounds of batch_isend_irecv",
        fault("hang", 1, 4, way="all_reduce"),
        fault("hang", 1, 8, way="batch_isend_irecv"),
        gpus=1,
        flags=["--hang-timeout=15s"],
    ),
    recovery("out-of-memory", "an allocation that the GPU cannot hold", fault("memory", 1, 4), gpus=1, own=True),
    Check("example", "examples/train.py, through an exception", example),
    *(blocked(way, about, one_connection) for one_connection in (False, True) for way, about in _WAYS.items()),
]
