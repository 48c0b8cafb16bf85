"""`ResumableLoader` against a plain `DataLoader`, stopped and restored at every batch."""

import pickle
import random
from unittest.mock import Mock

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    get_worker_info,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from safelaunch.errors import MisfitError
from safelaunch.handlers import ResumableLoader, protect
from safelaunch.handlers.control import remarks as remarks_module
from safelaunch.handlers.data.loader import LoaderSlot
from safelaunch.handlers.state import generators
from safelaunch.saved import Saved

SIZE, EPOCHS = 12, 3


class Numbers(Dataset):
    def __init__(self):
        self.loads = torch.zeros(SIZE, dtype=torch.int64).share_memory_()

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.loads[index] += 1
        return index


def seeded():
    return torch.Generator().manual_seed(5)


LOADERS = {
    "sequential": lambda data: DataLoader(data, 5),
    "shuffled": lambda data: DataLoader(data, 4, shuffle=True),
    "own generator": lambda data: DataLoader(data, 4, shuffle=True, generator=seeded()),
    "with replacement": lambda data: DataLoader(data, 4, sampler=RandomSampler(data, True, generator=seeded())),
    "distributed": lambda data: DataLoader(data, 2, sampler=DistributedSampler(data, 2, 1)),
    "batch sampler": lambda data: DataLoader(data, batch_sampler=BatchSampler(DistributedSampler(data, 2, 0), 2, True)),
    "unbatched": lambda data: DataLoader(data, None, sampler=RandomSampler(data, num_samples=3)),
    "workers": lambda data: DataLoader(data, 4, shuffle=True, num_workers=1),
    "persistent": lambda data: DataLoader(data, 4, shuffle=True, num_workers=2, persistent_workers=True),
}


@pytest.fixture
def remarks(monkeypatch):
    monkeypatch.setattr(remarks_module, "_remarks", set())
    return remarks_module._remarks


class Run:
    """A loader and its slot, with the record of each commit, as a guard would keep them."""

    def __init__(self, plain, record=None, resized=False):
        self.loader = ResumableLoader(plain)
        self.slot, self.records = LoaderSlot("loader", self.loader), []
        if record is not None:
            shared, own, random_state = pickle.loads(record)
            self.slot.restore(Saved(None, {}, {"loader": shared}, {"loader": own}, {}, resized))
            self.slot.report_to(Mock(epoch_resumed=lambda: generators.set_state(random_state)))
            generators.set_state(random_state)

    def commit(self):
        self.slot.commit()
        self.records.append(pickle.dumps((self.slot.capture(), self.slot.capture_own(), generators.global_state())))

    def train(self, peek=False):
        seen = []
        if peek:
            assert next(iter(self.loader)) is not None
        for epoch in range(self.loader.epoch, EPOCHS):
            for batch in self.loader:
                seen.append((epoch, self.loader.index, torch.as_tensor(batch).tolist(), torch.rand(1).item()))
                self.commit()
        return seen


@pytest.mark.parametrize("name", LOADERS)
def test_it_yields_what_the_plain_loader_does_and_resumes_from_every_batch(name, remarks):
    torch.manual_seed(0)
    plain, expected = LOADERS[name](Numbers()), []
    for epoch in range(EPOCHS):
        for sampler in (plain.sampler, getattr(plain.batch_sampler, "sampler", None)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        expected += [(epoch, i, torch.as_tensor(batch).tolist(), torch.rand(1).item()) for i, batch in enumerate(plain)]

    torch.manual_seed(0)
    whole = Run(LOADERS[name](Numbers()))
    assert whole.train() == expected
    for done, record in enumerate(whole.records, 1):
        data = Numbers()
        assert Run(LOADERS[name](data), record).train() == expected[done:]
        assert data.loads.sum() == sum(torch.as_tensor(batch).numel() for _, _, batch, _ in expected[done:])
    assert not remarks


@pytest.mark.parametrize("name", ["shuffled", "persistent"])
def test_a_peek_consumes_nothing_even_when_the_epoch_has_no_batch_left(name):
    whole = Run(LOADERS[name](Numbers()))
    expected = whole.train(peek=True)
    assert sorted(index for _, _, batch, _ in expected[:3] for index in batch) == list(range(SIZE))
    for done in (1, 3, 4):
        assert Run(LOADERS[name](Numbers()), whole.records[done - 1]).train(peek=True) == expected[done:]


@pytest.mark.parametrize("name", ["sequential", "persistent"])
def test_a_peek_inside_the_loop_leaves_the_loop_alone(name):
    run, seen = Run(LOADERS[name](Numbers())), []
    for batch in run.loader:
        if seen:
            next(iter(run.loader))
        seen += batch.tolist()
        run.commit()
        assert (run.loader.epoch, run.loader.index) == (0, len(run.records) - 1)
    assert sorted(seen) == list(range(SIZE))
    assert run.loader.epoch == 1


def test_it_stands_in_for_the_loader_without_the_launcher():
    plain = DataLoader(Numbers(), 5)
    loader = ResumableLoader(plain)
    guard = protect(loader=loader)
    assert (len(loader), loader.batch_size, loader.dataset) == (3, 5, plain.dataset)
    loader.collate_fn = sum
    assert plain.collate_fn is sum
    for _ in loader:
        guard.commit()
        break
    assert (guard.step, guard.resumed, loader.epoch) == (1, False, 1)
    assert (list(loader), loader.epoch) == ([10, 35, 21], 1)  # a pass that feeds no step is no epoch
    assert list(pickle.loads(pickle.dumps(loader))) == [10, 35, 21]
    unprotected = ResumableLoader(plain)
    assert (list(unprotected), unprotected.epoch) == ([10, 35, 21], 1)


def test_the_scripts_own_set_epoch_wins():
    sampler = DistributedSampler(Numbers(), 1, 0)
    loader = ResumableLoader(DataLoader(Numbers(), 4, sampler=sampler))
    sampler.set_epoch(100)
    for _ in range(2):
        list(loader)
        assert sampler.epoch == 100
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler)


def test_a_sampler_that_does_not_repeat_is_noticed(remarks):
    whole = Run(DataLoader(Numbers(), 4))
    whole.train()
    Run(DataLoader(Numbers(), 3), whole.records[0]).train()
    assert ["did not repeat its order" in text for text in remarks] == [True]


def test_what_cannot_be_protected_is_named():
    with pytest.raises(TypeError, match="needs a torch DataLoader, not a list"):
        ResumableLoader([1, 2])
    with pytest.raises(TypeError, match=r"`data` is a DataLoader.*wrap it in ResumableLoader"):
        protect(data=DataLoader(Numbers()))
    with pytest.raises(TypeError, match=r"`step` is a int.*keep it in a dict"):
        protect(step=0)


def evaluating(run, seen):
    for epoch in range(run.loader.epoch, EPOCHS):
        for batch in run.loader:
            seen.append((epoch, batch.tolist()))
            run.commit()
        assert sum(map(len, run.loader)) == SIZE


def zipped(run, seen):
    for epoch in range(run.loader.epoch, EPOCHS):
        # The counter ends first, so the loader is never exhausted.
        for _, batch in zip(range(3 - len(seen) % 3 if seen and seen[-1][0] == epoch else 3), run.loader, strict=False):
            seen.append((epoch, batch.tolist()))
            run.commit()


def on_demand(run, seen):
    batches = iter(())
    while len(seen) < 9:
        noise = torch.rand(1).item()
        try:
            batch = next(batches)
        except StopIteration:
            batches = iter(run.loader)
            if (batch := next(batches, None)) is None:
                batch = next(batches := iter(run.loader))
        seen.append((noise, batch.tolist()))
        run.commit()


def sampling_in_the_first_step(run, seen):
    for epoch in range(run.loader.epoch, EPOCHS):
        for batch in run.loader:
            if not seen:
                next(iter(run.loader))
            seen.append((epoch, batch.tolist()))
            run.commit()


def one_batch_of_each_epoch(run, seen):
    while len(seen) < 4:
        seen.append(next(iter(run.loader)).tolist())
        run.commit()


@pytest.mark.parametrize("loop", [evaluating, zipped, on_demand, sampling_in_the_first_step, one_batch_of_each_epoch])
def test_loops_of_other_shapes_resume_from_every_step(loop):
    whole, expected = Run(LOADERS["shuffled"](Numbers())), []
    loop(whole, expected)
    assert len(expected) == (4 if loop is one_batch_of_each_epoch else 9)
    for done, record in enumerate(whole.records, 1):
        seen = expected[:done]
        loop(Run(LOADERS["shuffled"](Numbers()), record), seen)
        assert seen == expected, done


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        for index in range(worker.id if worker else 0, SIZE, worker.num_workers if worker else 1):
            yield index + round(torch.rand(1).item(), 3)


STREAMS = {
    "iterable": lambda: DataLoader(Stream(), 4),
    "iterable with workers": lambda: DataLoader(Stream(), 3, num_workers=2),
    "stateful": lambda: StatefulDataLoader(Numbers(), 4, shuffle=True),
    "stateful with workers": lambda: StatefulDataLoader(Numbers(), 4, shuffle=True, num_workers=1),
}


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("name", STREAMS)
def test_iterable_and_stateful_loaders_resume_at_the_same_size_only(name):
    torch.manual_seed(0)
    whole = Run(STREAMS[name]())
    expected = whole.train()
    for done in (1, 3, 4, 7):
        torch.manual_seed(0)
        assert Run(STREAMS[name](), whole.records[done - 1]).train() == expected[done:]
    with pytest.raises(MisfitError, match="resumes only at the same world size"):
        Run(STREAMS[name](), whole.records[0], resized=True)


def test_the_rest_of_an_epoch_is_dealt_out_once_through_any_changes_of_size(remarks):
    for seed in range(60):
        chooser = random.Random(seed)
        size, batch, seen, record = chooser.randint(40, 70), chooser.randint(2, 4), [], None
        for turn in range(3):
            ranks, steps = chooser.randint(1, 4), []
            for rank in range(ranks):
                loader = DataLoader(range(size), batch, sampler=DistributedSampler(range(size), ranks, rank))
                run = Run(loader, record, resized=True)
                for indices in run.loader:
                    seen += indices.tolist()
                    run.commit()
                    if turn < 2:
                        break
                steps.append(len(run.records))
            assert len(set(steps)) == 1, seed
            record = run.records[-1]
        assert sorted(seen) == list(range(size)), seed
        assert run.loader.epoch == 1


def test_a_loader_that_cannot_be_dealt_out_is_refused_in_mid_epoch_only(remarks):
    whole = Run(LOADERS["shuffled"](Numbers()))
    whole.train()
    with pytest.raises(MisfitError, match="only a loader with a DistributedSampler"):
        Run(LOADERS["shuffled"](Numbers()), whole.records[0], resized=True)
    assert [found[0] for found in Run(LOADERS["shuffled"](Numbers()), whole.records[2], resized=True).train()] == [
        1
    ] * 3 + [2] * 3
