"""Real guards and checkpoints around loops of many shapes. Each is resumed from every step, and must go on alike."""

import collections
import gc
import itertools
import queue
import random
import threading
import traceback

import numpy as np
import pytest
import torch
from support.in_process_job import InProcessJob
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler
from torchdata.stateful_dataloader import StatefulDataLoader

from safelaunch.checkpoint import read_manifest
from safelaunch.handlers import ResumableLoader, protect
from safelaunch.handlers.control import remarks
from safelaunch.handlers.data import lookahead
from safelaunch.handlers.state import generators

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")

SIZE, EPOCHS = 10, 3


class Noisy(Dataset):
    def __init__(self):
        self.own = np.random.default_rng(0)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return torch.tensor([index + random.random() + self.own.random()])


class Stream(IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(torch.randperm(SIZE)[:, None] + 100.0 * self.passes)


class Reshuffling(Sampler):
    def __init__(self):
        self.order = list(range(SIZE))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class Counting(DataLoader):
    """It counts its epochs and batches, and drops some batches."""

    passes = served = 0

    def __iter__(self):
        self.passes += 1
        for number, batch in enumerate(super().__iter__()):
            if number != 1:
                self.served += 1
                yield batch + 100 * self.passes + 1000 * self.served


def hugging_face(kind):
    import datasets

    rows = datasets.Dataset.from_dict({"x": [[float(n)] for n in range(SIZE)]}).to_iterable_dataset(2)
    rows = rows.shuffle(seed=0, buffer_size=4) if "shuffled" in kind else rows
    loader = StatefulDataLoader if "stateful" in kind else DataLoader
    return loader(rows, 2, collate_fn=lambda batch: torch.tensor([row["x"] for row in batch]))


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 2, shuffle=True),
    "sampler with state": lambda: DataLoader(Noisy(), 2, sampler=Reshuffling()),
    "eager sampler": lambda: DataLoader(Noisy(), None, sampler=Reshuffling()),
    "subclass": lambda: Counting(torch.arange(10.0)[:, None], 2, shuffle=True),
    "stream": lambda: DataLoader(Stream(), 2),
    "stateful": lambda: StatefulDataLoader(Noisy(), 2, shuffle=True),
    "stateful stream": lambda: StatefulDataLoader(Stream(), 2),
    "hugging face": lambda: hugging_face("shuffled"),
    "stateful hugging face": lambda: hugging_face("stateful"),
    "stateful shuffled hugging face": lambda: hugging_face("stateful shuffled"),
}


def ahead(batches, depth=1, change=lambda batch: batch):
    held = collections.deque()
    for batch in batches:
        held.append(change(batch))
        if len(held) > depth:
            yield held.popleft()
    yield from held


def in_bursts(batches):
    batches = iter(batches)
    while burst := [batch for _, batch in zip(range(3), batches, strict=False)]:
        yield from burst


def on_a_thread(batches):
    ready = queue.Queue(2)

    def fetch():
        for batch in batches:
            ready.put(batch)
        ready.put(None)

    threading.Thread(target=fetch, daemon=True).start()
    while (batch := ready.get()) is not None:
        yield batch


def forever(loader):
    while True:
        yield from loader


class Script:
    def __init__(self, loader, protect, stop_at=None):
        for seed in (torch.default_generator.manual_seed, random.seed):
            seed(0)
        self.model = nn.Sequential(nn.Dropout(0.2), nn.Linear(1, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-9)
        self.loader, self.state, self.stop_at = loader(), {"seen": [], "epochs": 0}, stop_at
        loader = self.loader if isinstance(self.loader, ResumableLoader) else None
        self.guard = protect(model=self.model, optimizer=self.optimizer, loader=loader, state=self.state)

    def step(self, *batches):
        for batch in batches:
            self.state["seen"].append((batch.flatten().tolist(), torch.rand(1).item()))
            self.model(batch).sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.guard.commit()
        if self.guard.step == self.stop_at:
            raise InterruptedError

    def epochs(self):
        for epoch in range(getattr(self.loader, "epoch", 0), EPOCHS):
            self.state["epochs"] += 1
            yield epoch
            self.state["seen"].append(("end", epoch, random.random()))


def wrapped(wrapper):
    def loop(script):
        for _ in script.epochs():
            for batch in wrapper(script.loader):
                script.step(batch)

    return loop


def cycling_ahead(script):
    batches = ahead(forever(script.loader), 2)
    for _ in range(script.guard.step, 12):
        script.state["epochs"] += torch.rand(1).item()
        script.step(next(batches))


def windows(script):
    for _ in script.epochs():
        batches = iter(script.loader)
        while window := [batch for _, batch in zip(range(2), batches, strict=False)]:
            script.step(*window)


def windows_partly_altered(script):
    """As under an augmentation that is applied now and then, the model gets only some batches as they are."""
    for _ in script.epochs():
        for batch in script.loader:
            if script.loader.index in (0, 2):
                script.model(batch).sum().backward()
            else:
                script.step(batch * 3 + 1)


def skipping(script):
    for _ in script.epochs():
        for batch in script.loader:
            if script.loader.index not in (0, 3):
                script.step(batch)


def one_helper(script):
    def run(train):
        for batch in script.loader:
            script.step(batch) if train else script.model(batch)

    for _ in script.epochs():
        run(True)
        run(False)


def peeking_when_fresh(script):
    if not script.guard.resumed:
        next(iter(script.loader))
    batches = forever(script.loader)
    for _ in range(script.guard.step, 12):
        script.step(next(batches))


def evaluating_first(script):
    batches = forever(script.loader)
    for step in range(script.guard.step, 12):
        with torch.no_grad():
            script.state["seen"] += [batch.tolist() for batch in script.loader] if step % 4 == 0 else []
        script.step(next(batches))


def opened_by_the_first_step(script):
    batches = None
    for _ in range(script.guard.step, 5):
        script.state["epochs"] += 1
        batches = batches or iter(script.loader)
        script.step(next(batches))


def scaled_and_flushed(script):
    """The first step takes more batches than the second, and the model gets none of them as it is."""
    for _ in script.epochs():
        batches = []
        for batch in script.loader:
            batches.append(batch / 255)
            if script.loader.index in (2, 4):
                script.step(*batches)
                batches = []


def cycling_by_epoch(script):
    def by_epoch():
        for _ in itertools.count(script.loader.epoch):
            yield from script.loader

    batches = by_epoch()
    for step in range(script.guard.step, 9):
        script.state["epochs"] += random.random() if step % 4 == 0 else 0
        script.step(next(batches))


def peeking_first(script):
    next(iter(script.loader))
    batches = forever(script.loader)
    for _ in range(script.guard.step, 12):
        script.step(next(batches))


def one_commit_for_each_epoch(script):
    for _ in range(script.loader.epoch, EPOCHS):
        for batch in script.loader:
            script.state["seen"].append(batch.tolist())
            script.model(batch).sum().backward()
        assert [script.model(batch) for batch in script.loader]
        script.step()


LOOPS = {
    "plain": wrapped(iter),
    "one ahead": wrapped(ahead),
    "copies three ahead": wrapped(lambda loader: ahead(loader, 3, torch.clone)),
    "in bursts": wrapped(in_bursts),
    "listed": wrapped(list),
    **{
        loop.__name__: loop
        for loop in (
            *(cycling_ahead, windows, skipping, one_helper, peeking_when_fresh, evaluating_first),
            *(one_commit_for_each_epoch, scaled_and_flushed, peeking_first, cycling_by_epoch, windows_partly_altered),
        )
    },
}


def assert_resumes_from_every_step(directory, make, loop, in_doubt=(), first=1):
    def resumable():
        return ResumableLoader(make())

    loop(whole := Script(resumable, protect))
    assert whole.guard.step > 2
    for step in range(first, whole.guard.step):
        job = InProcessJob(directory)
        with pytest.raises(InterruptedError) as held:
            loop(Script(resumable, job.protect, stop_at=step))
        saved = job.save(step)
        assert held.value and read_manifest(saved).exact == (step not in in_doubt), step
        loop(resumed := Script(resumable, InProcessJob(directory, saved).protect))
        assert resumed.state == whole.state, step
    return whole.state


@pytest.fixture(autouse=True)
def no_false_alarm(monkeypatch):
    monkeypatch.setattr(remarks, "_remarks", set())
    yield
    assert not [text for text in remarks._remarks if "not exact" in text]


@pytest.mark.parametrize("name", LOOPS)
def test_each_loop(tmp_path, name):
    assert_resumes_from_every_step(tmp_path, LOADERS["shuffled"], LOOPS[name])


@pytest.mark.parametrize("name", ["copies three ahead", "windows_partly_altered"])
def test_inputs_on_a_gpu_are_matched_with_their_batches_only_at_the_commit(tmp_path, monkeypatch, name):
    class Arrival:
        def __init__(self, sample):
            self.source, self.target = sample.clone(), torch.full_like(sample, -1)

        def query(self):
            assert "commit" in [frame.name for frame in traceback.extract_stack()]
            self.target.copy_(self.source)
            asked.append(self)
            return True

    asked = []
    monkeypatch.setattr(lookahead, "_to_host", lambda sample: ((arrival := Arrival(sample)).target, arrival))
    assert_resumes_from_every_step(tmp_path, LOADERS["shuffled"], LOOPS[name])
    assert asked


def test_an_epoch_that_is_listed_after_an_empty_resumed_one_counts(tmp_path):
    data = torch.arange(6.0)[:, None]

    def make():
        return DataLoader(data, 2, sampler=DistributedSampler(data, 1, 0))

    assert_resumes_from_every_step(tmp_path, make, LOOPS["listed"])


def test_a_wrapper_that_changes_its_batches_is_followed_by_counting_and_says_what_is_unproven(tmp_path):
    loop = wrapped(lambda loader: ahead(loader, 2, lambda batch: batch * 3 + 1))
    # After one step, nothing shows whether a batch was read ahead or went into that step.
    assert_resumes_from_every_step(tmp_path, LOADERS["shuffled"], loop, in_doubt=[1])
    assert "may read from `loader` ahead of its commits" in remarks._remarks.pop()


def test_counting_goes_on_across_an_epochs_edge(tmp_path):
    def loop(script):
        batches = ahead(forever(script.loader), 4, lambda batch: batch * 3 + 1)
        for _ in range(script.guard.step, 8):
            script.step(next(batches))

    assert_resumes_from_every_step(tmp_path, LOADERS["shuffled"], loop, in_doubt=[1])
    assert "may read from `loader` ahead of its commits" in remarks._remarks.pop()


def test_what_a_step_changes_before_it_opens_the_loader_is_not_undone(tmp_path):
    assert_resumes_from_every_step(tmp_path, LOADERS["shuffled"], opened_by_the_first_step, first=2)


def test_a_protected_validation_loader_is_never_left_in_mid_pass(tmp_path):
    def train(job, stop_at=None):
        loader, validation = (ResumableLoader(LOADERS["shuffled"]()) for _ in range(2))
        guard, sizes = job.protect(model=(model := nn.Linear(1, 1)), loader=loader, validation=validation), []
        for _ in range(loader.epoch, 3):
            for batch in loader:
                model(batch).sum().backward()
                guard.commit()
                if guard.step == stop_at:
                    return job.save(stop_at)
            sizes.append(sum(map(len, validation)))
        return sizes

    for step in (6, 7, 12):
        assert set(train(InProcessJob(tmp_path, train(InProcessJob(tmp_path), step)))) == {SIZE}


@pytest.mark.parametrize("loop", ["plain", "one ahead"])
@pytest.mark.parametrize("name", LOADERS)
def test_each_loader_gives_what_it_does_without_us_and_resumes(tmp_path, name, loop):
    LOOPS[loop](unwrapped := Script(LOADERS[name], protect))
    assert assert_resumes_from_every_step(tmp_path, LOADERS[name], LOOPS[loop]) == unwrapped.state


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_litdata_shuffles_each_epoch_anew_and_resumes(tmp_path, workers):
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming.writer import BinaryWriter

    writer = BinaryWriter(str(tmp_path / "chunks"), chunk_size=2)
    for index in range(8):
        writer[index] = torch.tensor([float(index)])
    writer.done()
    writer.merge()

    def make():
        return StreamingDataLoader(
            StreamingDataset(str(tmp_path / "chunks"), shuffle=True),
            batch_size=2,
            num_workers=workers,
            persistent_workers=workers > 0,
        )

    LOOPS["plain"](unwrapped := Script(make, protect))
    assert assert_resumes_from_every_step(tmp_path, make, LOOPS["plain"]) == unwrapped.state
    batches = [entry[0] for entry in unwrapped.state["seen"]]
    assert batches[:4] != batches[5:9]


def test_a_second_phase_begins_a_new_epoch_though_the_first_is_not_run_again(tmp_path):
    def train(first):
        script = Script(lambda: ResumableLoader(LOADERS["subclass"]()), first.protect)
        for _, batch in zip(range(script.guard.step, 2), forever(script.loader), strict=False):
            script.step(batch)
        saved = first.save() if not script.guard.resumed else None
        InProcessJob(tmp_path).protect(loader=script.loader)
        return saved, script.loader.epoch, [batch.tolist() for batch in script.loader]

    saved, *whole = train(InProcessJob(tmp_path))
    assert list(train(InProcessJob(tmp_path, saved))[1:]) == whole


def test_a_wrapper_on_a_thread(tmp_path):
    assert_resumes_from_every_step(tmp_path, lambda: DataLoader(torch.arange(10.0)[:, None], 2), wrapped(on_a_thread))


def test_a_fetching_thread_never_reads_a_gradient(tmp_path):
    """torch crashes if one thread reads `.grad` while another replaces it."""
    readers = set()

    class Watched(nn.Parameter):
        @property
        def grad(self):
            readers.add(threading.current_thread())

    model, loader = nn.Module(), ResumableLoader(DataLoader(torch.arange(10.0)[:, None], 2))
    model.weight = Watched(torch.ones(1))
    guard = InProcessJob(tmp_path).protect(model=model, loader=loader)
    for _ in range(2):
        for _ in on_a_thread(loader):
            guard.commit()
    assert readers == {threading.current_thread()}


def test_no_collection_starts_while_a_generator_is_locked():
    """A finalizer could hand the GIL to a thread that then waits for the generator, and neither would go on."""
    inside, collections = [], []

    class Allocating(torch.Generator):
        def get_state(self):
            inside.extend([] for _ in range(2 * gc.get_threshold()[0]))
            assert not collections
            return super().get_state()

    generator = Allocating()
    gc.collect()
    gc.callbacks.append(lambda *event: collections.append(event))
    try:
        generators.generator_state(generator)
    finally:
        gc.callbacks.pop()
    assert inside and gc.isenabled()


def test_a_batch_in_hand_that_is_protected_is_not_read_again(tmp_path):
    def loop(script):
        batches = forever(script.loader)
        if not script.guard.resumed:
            script.state["next"] = next(batches)
        for _ in range(script.guard.step, 8):
            batch, script.state["next"] = script.state["next"], next(batches)
            script.step(batch)
        del script.state["next"]

    assert_resumes_from_every_step(tmp_path, LOADERS["shuffled"], loop)


class Flaky(Noisy):
    def __getitem__(self, index):
        assert index < 2
        return super().__getitem__(index)


def breaks(script):
    for batch in (batch for batch in script.loader):
        script.step(batch)
        break


def raises(script):
    for batch in (batch for batch in script.loader):
        script.step(batch)
        raise AssertionError


def raises_in_the_data(script):
    for batch in (batch for batch in script.loader):
        script.step(batch)


def raises_in_a_wrapper(script):
    def wrapper():
        for batch in script.loader:
            yield batch
            raise AssertionError

    for batch in wrapper():
        script.step(batch)


def raises_and_holds_the_iterator(script):
    script.step(next(batches := iter(script.loader)))
    raise AssertionError(len(batches))


@pytest.mark.parametrize(
    "loop", [breaks, raises, raises_in_the_data, raises_in_a_wrapper, raises_and_holds_the_iterator]
)
def test_only_a_break_ends_the_epoch_and_an_exception_does_not(tmp_path, loop):
    job = InProcessJob(tmp_path)
    script = Script(lambda: ResumableLoader(DataLoader(Flaky(), 2)), job.protect)
    try:
        loop(script)
    except AssertionError as error:
        if loop is raises_in_a_wrapper:  # the others hold also if the script catches the error
            script.guard.note_error(error)
    assert (script.guard.step, job.ranks[0].journal.progress().broken_off) == (1, loop is breaks)
