"""Stops a loop over each kind of prepared loader after each step, resumes it, and compares with Accelerate by itself.

The ranks share a real process group, and each keeps its own checkpoints, so one launch tries hundreds of resumes.
"""

import gc
import itertools
import os
import random
import sys
import tempfile
from pathlib import Path

import datasets
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from planted import CONFIG, RANK, note
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler

from safelaunch import messages as m
from safelaunch.handlers import ResumableLoader
from safelaunch.handlers.control import remarks

sys.path.append(str(Path(__file__).parents[1]))
from support.in_process_job import InProcessJob

SIZE, EPOCHS = 19, 3


class Noisy(Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return index + (torch.rand(()).item() + random.random()) / 4


class Stream(IterableDataset):
    """It counts its epochs, and shuffles with a generator of its own."""

    def __init__(self):
        self.passes, self.numbers = 0, random.Random(0)

    def __iter__(self):
        self.passes += 1
        left = list(range(SIZE))
        while left:
            yield left.pop(self.numbers.randrange(len(left))) + 100.0 * self.passes


class Counting(IterableDataset):
    """It keeps its place, and would give other samples if it were read again."""

    def __init__(self):
        self.next = self.given = 0

    def __iter__(self):
        while self.next < SIZE:
            self.next, self.given = self.next + 1, self.given + 1
            yield float(self.given)
        self.next = 0

    def state_dict(self):
        return {"next": self.next, "given": self.given}

    def load_state_dict(self, state):
        vars(self).update(state)


def streamed(shards, shuffle=True):
    stream = datasets.Dataset.from_dict({"x": list(map(float, range(SIZE)))}).to_iterable_dataset(shards)
    return stream.shuffle(seed=1, buffer_size=5) if shuffle else stream


def listed(**options):
    return lambda: DataLoader(list(range(SIZE)), 2, **{"shuffle": True, **options})


def batched(dataset, **options):
    return lambda: DataLoader(dataset(), 2, **options)


def sampled_in_batches():
    data = torch.arange(SIZE)
    return DataLoader(data, batch_size=None, sampler=BatchSampler(RandomSampler(data), 2, False))


OWN, STATEFUL = {"dispatch_batches": False}, {"use_stateful_dataloader": True}
WORKERS = {"num_workers": 1}
KINDS = {
    "shuffled": (listed(), {}),
    "sequential": (listed(shuffle=False), {}),
    "seedable": (listed(), {"use_seedable_sampler": True}),
    "drop_last": (listed(drop_last=True), {}),
    "split": (listed(), {"split_batches": True}),
    "uneven": (listed(), {"even_batches": False}),
    "noisy": (batched(Noisy, shuffle=True), {}),
    "sampled in batches": (sampled_in_batches, {}),
    "workers": (listed(**WORKERS), {}),
    "persistent workers": (listed(**WORKERS, persistent_workers=True), {}),
    "sharded stream": (batched(Stream), OWN),
    "dispatched stream": (batched(Stream), {}),
    "dispatched and split": (batched(Stream), {"split_batches": True}),
    "dispatched, drop_last": (batched(Stream, drop_last=True), {}),
    "dispatched list": (listed(), {"dispatch_batches": True}),
    "datasets, sharded by file": (batched(lambda: streamed(2)), OWN),
    "datasets, sharded by sample": (batched(lambda: streamed(1)), OWN),
    "datasets, dispatched": (batched(lambda: streamed(2)), {}),
    "datasets, workers": (batched(lambda: streamed(2), **WORKERS), {}),
    "stateful list": (listed(), STATEFUL),
    "stateful, noisy": (batched(Noisy, shuffle=True), STATEFUL),
    "stateful, workers": (listed(**WORKERS), STATEFUL),
    "stateful, dispatched": (batched(Counting), STATEFUL),
    "stateful, sharded": (batched(Counting), STATEFUL | OWN),
    "stateful datasets": (batched(lambda: streamed(2, shuffle=False)), STATEFUL | OWN),
    "stateful datasets, dispatched": (batched(lambda: streamed(2, shuffle=False)), STATEFUL),
    "stateful datasets, shuffled": (batched(lambda: streamed(2)), STATEFUL),
}


def run(kind, job=None, stop_at=None, wraps_first=False):
    """What each batch's step saw. With no job, safelaunch has no part in it."""
    make, options = KINDS[kind]
    torch.manual_seed(RANK * (not options.get("use_seedable_sampler")))
    random.seed(RANK)
    accelerator = Accelerator(
        cpu=True, gradient_accumulation_steps=2, dataloader_config=DataLoaderConfiguration(**options)
    )
    model, seen = torch.nn.Linear(1, 1), []
    loader = ResumableLoader(make()) if wraps_first else make()
    optimizer, loader = accelerator.prepare(torch.optim.SGD(model.parameters(), 1e-6), loader)
    if job is not None:
        loader = loader if wraps_first else ResumableLoader(loader)
        guard = job.protect(model=model, optimizer=optimizer, loader=loader)
    for _ in range(loader.epoch if job else 0, EPOCHS - ("workers" in kind)):  # forking them is slow
        for batch in loader:
            x = (batch["x"] if isinstance(batch, dict) else batch).float()
            with accelerator.accumulate():
                accelerator.backward(model(x[:, None] * torch.rand(())).sum())
                optimizer.step()
                optimizer.zero_grad()
            state = accelerator.gradient_state
            seen.append(
                (x.tolist(), model.weight.item(), state.sync_gradients, state.end_of_dataloader, state.remainder)
            )
            if job is not None and accelerator.sync_gradients:
                guard.commit()
                if guard.step == stop_at:
                    return seen, job.save()
    return seen, None


def problem(kind, folder):
    """Every rank goes through all runs, whatever it finds, since they hold collectives."""
    wanted, found, jobs = run(kind)[0], [], []
    if run(kind, InProcessJob(folder), wraps_first=True)[0] != wanted:
        found.append("with no fault")
    # One chain of resumes with a step each, and a whole run from the second step.
    seen, checkpoint = [], None
    for step in itertools.count(1):
        jobs.append(InProcessJob(folder / str(step), checkpoint))
        more, checkpoint = run(kind, jobs[-1], step)
        seen += more
        if step == 2 and seen + run(kind, InProcessJob(folder, checkpoint))[0] != wanted:
            found.append("from step 2 to the end")
        if checkpoint is None:
            break
    if seen != wanted:
        found.append(next(f"wanted {a}, got {b}" for a, b in itertools.zip_longest(wanted, seen) if a != b))
    found += [said.reason for job in jobs for said in job.ranks[0].said if isinstance(said, m.NotExact)]
    return {"steps": step - 1, "problems": found + sorted(remarks._remarks)}


torch.optim.SGD([torch.zeros(1)])  # for its imports
gc.freeze()  # as in a worker that the template has forked
os.fsync = lambda descriptor: None  # nothing here outlives the process
for kind in list(KINDS)[CONFIG["part"] :: CONFIG["parts"]]:
    remarks._remarks.clear()
    with tempfile.TemporaryDirectory(dir=CONFIG["out"]) as folder:
        note(kind=[kind, problem(kind, Path(folder))])
