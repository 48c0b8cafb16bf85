"""Going back and passing over batches must give the run that left them out."""

import itertools
import random

import pytest
import torch
from support.in_process_job import InProcessJob, InProcessRank
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from safelaunch import messages as m
from safelaunch.errors import UsageError
from safelaunch.handlers import ResumableLoader, protect
from safelaunch.handlers.control import remarks
from safelaunch.handlers.guard import AgentGuard
from safelaunch.handlers.resume.lineage import ProtectCall
from safelaunch.handlers.state.devices import Devices
from safelaunch.handlers.state.protected import make_slots

from .test_position import LOADERS, LOOPS, Reshuffling, Script, ahead, forever, in_bursts

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")


def numbers(size=10, **options):
    return ResumableLoader(DataLoader(torch.arange(float(size))[:, None], 2, **options))


@pytest.mark.parametrize(
    ("name", "used"),
    [("plain", 7), ("copies three ahead", 7), ("cycling_ahead", 7), ("windows", 12), ("one_helper", 7)],
)
def test_the_batches_that_commits_have_used_are_counted_from_the_attempts_start(tmp_path, name, used):
    def run(job, stop_at):
        script = Script(lambda: ResumableLoader(LOADERS["shuffled"]()), job.protect, stop_at)
        with pytest.raises(InterruptedError):
            LOOPS[name](script)
        return script.guard.batches_used

    assert run(InProcessJob(tmp_path), 7) == used
    head = run(job := InProcessJob(tmp_path), 2)
    assert head + run(InProcessJob(tmp_path, job.save()), 7) == used


def test_zipped_batches_count_once_and_those_of_a_validation_not_at_all(tmp_path):
    model, first, second, validation = nn.Linear(1, 1), numbers(14), numbers(), numbers(40)
    guard = InProcessJob(tmp_path).protect(model=model, loaders=[first, second, validation])
    for _ in range(2):
        assert [model(batch) for batch in validation]
        for one, other in zip(first, second, strict=False):
            model(one + other).sum().backward()
            guard.commit()
    assert (guard.batches_used, InProcessJob(tmp_path).protect(model=model).batches_used) == (10, None)


class Listening(InProcessJob):
    """A job that has gone back, and passes over `skip` batches."""

    def __init__(self, directory, checkpoint=None, skip=0, world_size=1):
        super().__init__(directory, checkpoint, world_size)
        self.skip = skip

    def protect(self, **objects):
        self.ranks.append(InProcessRank(self, len(self.ranks), self.checkpoint))
        call = ProtectCall(0, self.checkpoint, b"", self.skip)
        return AgentGuard(make_slots(objects), self.ranks[-1], call, Devices())

    def checks(self):
        return [(said.outcome, said.said) for rank in self.ranks for said in rank.said if isinstance(said, m.Checked)]


@pytest.fixture(autouse=True)
def warnings(monkeypatch):
    """A test must take out those that it expects."""
    monkeypatch.setattr(remarks, "_remarks", set())
    yield remarks._remarks
    assert not [text for text in remarks._remarks if "not exact" in text]


@pytest.fixture(autouse=True)
def workers_end_with_the_test(monkeypatch):
    """If the garbage collector ends them, it may close their queues first, and then torch waits 5 s for each."""
    made, make = [], DataLoader._get_iterator

    def make_and_keep(loader):
        made.append(iterator := make(loader))
        return iterator

    monkeypatch.setattr(DataLoader, "_get_iterator", make_and_keep)
    yield
    for iterator in made:
        getattr(iterator, "_shutdown_workers", lambda: None)()


class Unprotected:
    """The user's own loader, with none of our code in the way. Each whole pass with gradients is an epoch."""

    def __init__(self, loader):
        self.loader, self.sampler, self.epoch, self.index = loader, loader.sampler, 0, -1

    def __iter__(self):
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(self.epoch)
        return self.follow(iter(self.loader), torch.is_grad_enabled())

    def follow(self, batches, counts):
        for self.index, batch in enumerate(batches):
            yield batch
        self.epoch += counts


def unprotected(loaders):
    return lambda: [found if found._tracker.passes.seed_batches else Unprotected(found._loader) for found in loaders()]


def left_out_by_the_script(loaders, loop, left_out):
    def no_guard(model, optimizer, loaders, state):
        return protect(loaders=[found for found in loaders if isinstance(found, ResumableLoader)] or None)

    loop(run := Run(unprotected(loaders), no_guard, left_out))
    return run.outcome()


class Run:
    """A script whose loops say `continue` to the batches in `left_out`. It knows nothing of a skip."""

    def __init__(self, loaders, protect, left_out=(), stop_at=None):
        for seed in (torch.default_generator.manual_seed, random.seed):
            seed(0)
        self.model = nn.Sequential(nn.Dropout(0.2), nn.Linear(1, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-6)
        self.loaders, self.log, self.count = loaders(), [], itertools.count()
        self.loader, self.left_out, self.stop_at, self.commits = self.loaders[0], left_out, stop_at, 0
        state = {"log": self.log}
        self.guard = protect(model=self.model, optimizer=self.optimizer, loaders=self.loaders, state=state)

    def kept(self, batches):
        return batches if not self.left_out else (batch for batch in batches if self.keeps())

    def keeps(self):
        self.seen = next(self.count) + 1
        return self.seen - 1 not in self.left_out

    def backward(self, batch):
        self.log.append((batch.flatten().tolist(), torch.rand(1).item()))
        self.model(batch).sum().backward()

    def step(self, *batches):
        for batch in batches:
            self.backward(batch)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.commit()

    def commit(self):
        self.guard.commit()
        if self.guard.step == self.stop_at:
            raise InterruptedError

    def epochs(self):
        for epoch in range(self.loader.epoch, 5):
            yield epoch
            self.log.append(("end", epoch, random.random()))

    def outcome(self):
        return self.log, [parameter.tolist() for parameter in self.model.parameters()], self.guard.step


def plain(run):
    for epoch in run.epochs():
        for batch in run.loader:
            if run.keeps():
                assert run.loader.epoch == epoch
                run.log.append(run.loader.index)
                run.step(batch)


def through(wrapper):
    def loop(run):
        for _ in run.epochs():
            for batch in run.kept(wrapper(run.loader)):
                run.step(batch)

    return loop


def cycling(depth):
    def loop(run):
        batches = run.kept(ahead(forever(run.loader), depth))
        for _ in range(run.guard.step, 9):
            run.step(next(batches))

    return loop


def catching_the_end(run):
    batches = iter(run.loader)
    while run.guard.step < 9:
        try:
            batch = next(batches)
        except StopIteration:
            run.loader.sampler.set_epoch(run.loader.epoch)
            batches = iter(run.loader)
            batch = next(batches)
        if run.keeps():
            run.step(batch)


def accumulating(run):
    for _ in run.epochs():
        for batch in run.loader:
            if run.keeps():
                run.backward(batch)
                if run.loader.index in (1, 3, 4):
                    run.step()


def limited(run):
    for _ in run.epochs():
        for batch in run.loader:
            if not run.keeps():
                continue
            if run.loader.index >= 3:
                break
            run.step(batch)


def peeking_and_evaluating(run):
    first = next(iter(run.loader)).tolist()
    run.log[:] = run.log or [first]
    for _ in run.epochs():
        for batch in run.loader:
            if run.keeps():
                run.step(batch)
        with torch.no_grad():
            run.log.append([batch.tolist() for batch in run.loader])


def zipped(run):
    for _ in run.epochs():
        pairs = enumerate(zip(*run.loaders, strict=False))  # held until the next epoch's have been made
        for _, batches in pairs:
            if run.keeps():
                run.step(*batches)


def zipped_with_a_cycle(run):
    others = forever(run.loaders[1])
    for _ in run.epochs():
        for batches in zip(run.loader, others, strict=False):
            if run.keeps():
                run.step(*batches)


def validating(run):
    def validate():
        run.model.eval()
        run.log.append([run.model(batch).tolist() for batch in run.loaders[1]])
        run.model.train()

    if not run.guard.resumed:
        validate()
    for _ in run.epochs():
        for batch in run.loader:
            if run.keeps():
                run.step(batch)
        validate()


def stopped(directory, loaders, loop, job, step, **options):
    run = Run(loaders, job.protect, stop_at=step, **options)
    with pytest.raises(InterruptedError) as held:
        loop(run)
    saved = job.save(len(list(directory.glob("checkpoints/*"))) + 1)
    assert held.value
    return run, saved


def assert_equals_the_run_without_them(directory, loaders, loop, step, skip):
    """Go back to `step` and pass over `skip` batches. Then do it again, with a failure after the next step."""
    before, saved = stopped(directory, loaders, loop, Listening(directory), step) if step else (None, None)
    first = before.guard.batches_used if step else 0
    if loop is limited and step:  # it counts a batch that it does not use, at the end of each epoch
        first = before.seen
    expected = left_out_by_the_script(loaders, loop, range(first, first + skip))
    loop(run := Run(loaders, Listening(directory, saved, skip).protect))
    assert run.outcome() == expected, (step, skip)
    _, later = stopped(directory, loaders, loop, Listening(directory, saved, skip), step + 1)
    loop(run := Run(loaders, Listening(directory, later).protect))
    assert run.outcome() == expected, (step, skip, "resumed")


def distributed(size=10, ranks=1, rank=0, **options):
    data = torch.arange(float(size))[:, None]
    return ResumableLoader(DataLoader(data, 2, sampler=DistributedSampler(data, ranks, rank), **options))


def shuffled(*sizes):
    return lambda: [numbers(size, shuffle=True) for size in sizes]


# An epoch has 5 batches: from the start, mid-epoch and an epoch's end, to the same three, and over whole epochs.
SKIPS = [(0, 9), (2, 3), (3, 13)]
MORE_SKIPS = [(0, 2), (0, 4), (0, 5), (0, 11), (2, 1), (2, 2), (5, 4), (5, 10), (6, 1)]
SHAPES = {
    "plain": (shuffled(10), plain),
    "one ahead": (shuffled(10), through(ahead)),
    "three ahead": (shuffled(10), through(lambda loader: ahead(loader, 3))),
    "in bursts": (lambda: [distributed()], through(in_bursts)),
    "listed": (lambda: [distributed()], through(list)),
    "cycling": (shuffled(10), cycling(0)),
    "cycling ahead": (shuffled(10), cycling(2)),
    "catching the end": (lambda: [distributed()], catching_the_end),
    "accumulating": (shuffled(10), accumulating),
    "limited": (shuffled(10), limited),
    "peeking and evaluating": (shuffled(10), peeking_and_evaluating),
    "zipped": (shuffled(10, 10), zipped),
    "zipped with a longer one": (shuffled(10, 16), zipped),
    "zipped with a shorter one": (shuffled(16, 10), zipped),
    "zipped with a cycle": (lambda: [distributed(10), distributed(6)], zipped_with_a_cycle),
    "validating": (shuffled(10, 6), validating),
}


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize(
    "skips", [pytest.param(SKIPS, id="few"), pytest.param(MORE_SKIPS, id="more", marks=pytest.mark.slow)]
)
def test_each_loop(tmp_path, name, skips):
    for step, skip in skips:
        assert_equals_the_run_without_them(tmp_path, *SHAPES[name], step, skip)


class Quiet(Dataset):
    """Loading draws no numbers. It notes what it loads, and cannot load `broken`."""

    def __init__(self, broken=()):
        self.loaded, self.broken = [], broken

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.tensor([index / (index not in self.broken)])


KINDS = {
    **{name: LOADERS[name] for name in LOADERS if "sampler" not in name and name != "shuffled"},
    "sampler with state": lambda: DataLoader(Quiet(), 2, sampler=Reshuffling()),
    "no batches": lambda: DataLoader(Quiet(), None, sampler=Reshuffling()),
    "persistent workers": lambda: DataLoader(Quiet(), 2, shuffle=True, num_workers=1, persistent_workers=True),
}


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_loader(tmp_path, name):
    assert_equals_the_run_without_them(tmp_path, lambda: [ResumableLoader(KINDS[name]())], plain, step=2, skip=9)


def test_seeded_workers_give_each_later_batch_its_own_numbers(tmp_path):
    class Augmented(Quiet):
        def __getitem__(self, index):
            return index + torch.rand(1)

    def loaders():
        return [ResumableLoader(DataLoader(Augmented(), 1, shuffle=True, num_workers=2), seed_batches=True)]

    assert_equals_the_run_without_them(tmp_path, loaders, cycling(0), 2, 6)


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_that_cannot_be_loaded_can_be_passed_over(tmp_path, workers):
    data = Quiet(broken=range(8))
    run = Run(lambda: [ResumableLoader(DataLoader(data, 2, num_workers=workers))], Listening(tmp_path, skip=4).protect)
    assert [batch.flatten().tolist() for batch in run.loader] == [[8, 9]]
    assert data.loaded == ([] if workers else [8, 9])


def committing_after_each_epoch(run):
    for _ in range(run.loader.epoch, 5):
        for batch in run.loader:
            if run.keeps():
                run.step(batch)
        run.commit()


def test_a_commit_in_the_middle_of_a_skip_saves_the_rest_and_a_second_skip_adds_to_it(tmp_path):
    loaders, loop = shuffled(10), committing_after_each_epoch
    _, saved = stopped(tmp_path, loaders, loop, Listening(tmp_path), 3)
    _, owing = stopped(tmp_path, loaders, loop, Listening(tmp_path, saved, skip=9), 4)
    for more in (0, 2):
        loop(run := Run(loaders, Listening(tmp_path, owing, more).protect))
        assert run.outcome() == left_out_by_the_script(loaders, loop, range(3, 12 + more))


def test_loaders_that_take_turns_share_the_count(tmp_path):
    def loop(run):
        for _ in range(run.loaders[1].epoch, 3):
            for loader in run.loaders:
                for batch in loader:
                    if run.keeps():
                        run.step(batch)

    for skip in (2, 5, 7, 9):
        loop(run := Run(shuffled(10, 6), Listening(tmp_path, skip=skip).protect))
        assert run.outcome() == left_out_by_the_script(shuffled(10, 6), loop, range(skip)), skip


def test_another_world_size_passes_over_batches_of_the_new_deal(tmp_path):
    job = Listening(tmp_path, world_size=2)
    runs = [Run(lambda rank=rank: [distributed(20, 2, rank)], job.protect) for rank in range(2)]
    held = [iter(run.loader) for run in runs]
    for run, batches in zip(runs, held, strict=True):
        next(batches)
        run.step(torch.ones(1, 1))
    saved, loaders = job.save(), lambda: [distributed(20)]
    for skip in (3, 10):
        plain(expected := Run(loaders, Listening(tmp_path, saved).protect, left_out=range(skip)))
        plain(run := Run(loaders, Listening(tmp_path, saved, skip).protect))
        assert run.outcome() == expected.outcome()


def test_the_witness_is_not_asked_and_the_skip_is_told_once(tmp_path):
    job, loaders = Listening(tmp_path), shuffled(10)
    run = Run(loaders, job.protect)
    batches = iter(run.loader)
    run.step(next(batches))
    run.backward(next(batches))
    saved = job.save()
    plain(Run(loaders, (exact := Listening(tmp_path, saved)).protect))
    plain(Run(loaders, (skipping := Listening(tmp_path, saved, skip=7)).protect))
    said = "passed over 7 batches of `loaders.0`, from epoch 0, index 1 to epoch 1, index 2"
    assert exact.checks() == [("matched", "")]
    assert skipping.checks() == [("batches were passed over", ""), ("batches were passed over", said)]


def test_a_skip_is_refused_with_no_loader_or_with_one_that_only_evaluates(tmp_path):
    with pytest.raises(UsageError, match=r"cannot pass over 3 batches, since the script protects no loader\. Wrap"):
        Listening(tmp_path, skip=3).protect(model=nn.Linear(1, 1))

    def loop(run):
        while True:
            with torch.no_grad():
                assert list(run.loader)
            run.step(torch.ones(1))

    _, saved = stopped(tmp_path, shuffled(10), loop, Listening(tmp_path), 2)
    with pytest.raises(UsageError, match="only been used to evaluate"):
        Run(shuffled(10), Listening(tmp_path, saved, skip=3).protect)


def fetching_without_gradients(run):
    batches = iter(run.loader)
    with torch.no_grad():
        batch = next(batches)
    run.step(batch)


def taking_the_mean_first(run):
    assert sum(batch.sum() for batch in list(run.loader))
    plain(run)


def zipping_through_a_wrapper(run):
    for _ in run.epochs():
        for batches in zip(ahead(run.loader, 0), run.loaders[1], strict=False):
            run.step(*batches)


@pytest.mark.parametrize(
    ("loop", "skip", "said"),
    [
        (fetching_without_gradients, 2, "a step has used batches of `loaders.0` that were to be passed over"),
        (taking_the_mean_first, 2, "a pass over the loader that did not train has lost the skipped batches too"),
        (zipping_through_a_wrapper, 7, "may have passed over different numbers of batches"),
    ],
)
def test_what_cannot_be_followed_is_said(tmp_path, warnings, loop, skip, said):
    loop(Run(shuffled(10, 10), Listening(tmp_path, skip=skip).protect))
    assert any(said in text for text in warnings)
    warnings.clear()


def test_a_skip_beyond_the_end_of_the_training_is_said(tmp_path, warnings):
    plain(run := Run(shuffled(10), Listening(tmp_path, skip=30).protect))
    run.guard.detach()
    assert run.guard.step == 0 and "with 5 of its batches still to pass over" in warnings.pop()
