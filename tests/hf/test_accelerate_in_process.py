"""Prepared objects in one process: other world sizes, skips, and what is refused."""

import inspect

import pytest
import torch
from in_process.test_skipping import Listening
from support.in_process_job import InProcessJob
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from safelaunch.errors import MisfitError, UsageError
from safelaunch.handlers import ResumableLoader, protect
from safelaunch.handlers.control import remarks

pytestmark = pytest.mark.hf

SAMPLES = 41


@pytest.fixture(autouse=True)
def warnings(monkeypatch):
    monkeypatch.setattr(remarks, "_remarks", set())
    return remarks._remarks


@pytest.fixture
def new_accelerator():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    yield lambda **options: Accelerator(cpu=True, **options)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(SAMPLES))


def shards(job, data=range(SAMPLES), shuffle=True, size=2, **options):
    """Each rank's guard and loader."""
    from accelerate.data_loader import prepare_data_loader

    found = []
    for rank in range(job.world_size):
        torch.manual_seed(0)
        loader = DataLoader(data, size, shuffle=shuffle)
        loader = ResumableLoader(prepare_data_loader(loader, None, job.world_size, rank, **options))
        found.append((job.protect(model=nn.Linear(1, 1), loader=loader), loader))
    return found


def take(ranks, steps=None):
    """The samples of the next steps, or of the rest of the epoch, and the iterators, which must stay in use."""
    seen, iterators = [], [iter(loader) for _, loader in ranks]
    for step, batches in enumerate(zip(*iterators, strict=True), 1):
        seen += torch.cat(batches).tolist()
        for guard, _ in ranks:
            guard.commit()
        if step == steps:
            break
    return seen, iterators


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((2, 3, 1, 2), {"use_seedable_sampler": True}),
        ((1, 2, 3), {"shuffle": False}),
        ((2, 4, 3), {}),
        ((2, 3, 3), {"split_batches": True, "size": 6}),
    ],
)
def test_the_rest_of_an_epoch_is_dealt_out_to_other_numbers_of_ranks(tmp_path, new_accelerator, sizes, options):
    new_accelerator()
    ranks = shards(job := InProcessJob(tmp_path / "first", None, sizes[0]), **options)
    take(ranks)  # so that the order is no longer the one that a new loader begins with
    seen, _held = take(ranks, 2)
    for number, size in enumerate(sizes[1:], 2):
        ranks = shards(job := InProcessJob(tmp_path / str(number), job.save(), size), **options)
        more, _held = take(ranks, None if number == len(sizes) else 2)
        seen += more
    assert sorted(seen) == list(range(SAMPLES))
    assert all(loader.end_of_dataloader and (loader.epoch, loader.iteration) == (2, 2) for _, loader in ranks)
    assert not [text for text in remarks._remarks if "not exact" in text]


@pytest.mark.parametrize(
    ("sizes", "options", "why"),
    [
        ((2, 1), {}, "use_seedable_sampler=True"),
        ((1, 2), {}, "use_seedable_sampler=True"),
        ((2, 3), {"data": Stream(), "shuffle": False}, "only at the same world size"),
    ],
)
def test_an_order_that_other_ranks_cannot_draw_is_refused(tmp_path, new_accelerator, sizes, options, why):
    new_accelerator()
    _held = take(shards(job := InProcessJob(tmp_path, None, sizes[0]), **options), 2)
    with pytest.raises(MisfitError, match=why):
        shards(InProcessJob(tmp_path, job.save(), sizes[1]), **options)


class Counted(Dataset):
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.loaded.append(index)
        return index


@pytest.mark.parametrize("skip", [0, 1, 3, 4, 9])
@pytest.mark.parametrize("streams", [False, True])
def test_a_skip_gives_the_run_that_left_the_batches_out(tmp_path, new_accelerator, streams, skip):
    class Shifting(IterableDataset):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(range(100 * self.epoch, 100 * self.epoch + 10))

    def run(job, stop_at=None):
        torch.manual_seed(0)
        accelerator, model, seen = new_accelerator(), nn.Linear(1, 1), []
        data, generator = Shifting() if streams else Counted(), torch.Generator().manual_seed(1)
        loader = ResumableLoader(accelerator.prepare(DataLoader(data, 2, shuffle=not streams, generator=generator)))
        guard = job.protect(model=model, loader=loader)
        for _ in range(loader.epoch, 4):
            for x in loader:
                model(x.float()[:, None]).sum().backward()
                seen.append((x.tolist(), accelerator.gradient_state.end_of_dataloader))
                guard.commit()
                if guard.step == stop_at:
                    return job.save()
        assert streams or data.loaded == [sample for batch, _ in seen for sample in batch]
        return seen

    wanted = run(InProcessJob(tmp_path))
    assert run(Listening(tmp_path, run(InProcessJob(tmp_path), 2), skip)) == wanted[2 + skip :]
    assert not remarks._remarks


@pytest.mark.parametrize("commits_inside", [False, True])
def test_a_pass_in_the_set_up_counts_once_among_accelerates_epochs(tmp_path, new_accelerator, commits_inside):
    from accelerate import DataLoaderConfiguration

    def run(job, stop_at=None):
        torch.manual_seed(0)
        accelerator = new_accelerator(dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True))
        model, loader = nn.Linear(1, 1), ResumableLoader(accelerator.prepare(DataLoader(range(6), 6, shuffle=True)))
        guard, seen = job.protect(model=model, loader=loader), []
        assert sum(x.sum() for x in loader) == 15
        while guard.step < 4:
            for x in loader:
                model(x.float()[:, None]).sum().backward()
                seen.append(x.tolist())
                if commits_inside:
                    guard.commit()
            if not commits_inside:
                guard.commit()
            if guard.step == stop_at:
                return job.save()
        return seen

    assert run(InProcessJob(tmp_path, run(InProcessJob(tmp_path), 2))) == run(InProcessJob(tmp_path))[2:]


def prepared(accelerator):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return dict(zip(("model", "optimizer", "scheduler"), accelerator.prepare(model, optimizer, scheduler), strict=True))


@pytest.mark.parametrize("stop_at", [2, 3, 5, 6])
def test_a_loop_that_commits_every_batch_resumes_at_the_end_of_a_window(tmp_path, new_accelerator, warnings, stop_at):
    def run(job, stop_at=None):
        torch.manual_seed(0)
        accelerator = new_accelerator(gradient_accumulation_steps=2)
        objects, loader = prepared(accelerator), ResumableLoader(accelerator.prepare(DataLoader(range(5), 1)))
        guard = (job.protect if job else protect)(**objects, loader=loader)
        began = guard.step
        for _ in range(loader.epoch, 2):
            for x in loader:
                with accelerator.accumulate():
                    accelerator.backward(objects["model"](x[:, None] * torch.rand(())).tanh().sum())
                    objects["optimizer"].step(), objects["scheduler"].step(), objects["optimizer"].zero_grad()
                guard.commit()
                if guard.step == stop_at:
                    assert not job.plan().caveats
                    return job.save()
        return began, guard.step, objects["model"].weight.item()

    began, *ended = run(InProcessJob(tmp_path, run(InProcessJob(tmp_path), stop_at)))
    assert (began, ended) == ({3: 2, 6: 5}.get(stop_at, stop_at), [10, run(None)[2]])
    assert not warnings


def test_an_update_inside_a_window_is_warned_of_and_not_called_exact(tmp_path, new_accelerator, warnings):
    accelerator, job = new_accelerator(gradient_accumulation_steps=2), InProcessJob(tmp_path)
    guard = job.protect(**prepared(accelerator))
    for exact in (False, True):
        with accelerator.accumulate(), guard.updating():
            guard.commit()
        assert (not job.plan().caveats) == exact
    assert ["if accelerator.sync_gradients" in text for text in warnings] == [True]


def test_a_checkpoint_from_before_accelerate_was_known_opens(tmp_path, new_accelerator):
    model, job = nn.Linear(1, 1), InProcessJob(tmp_path)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    guard = job.protect(model=model, optimizer=optimizer, scheduler=scheduler)
    optimizer.step(), scheduler.step(), guard.commit()
    objects = prepared(new_accelerator())
    assert InProcessJob(tmp_path, job.save()).protect(**objects).step == 1
    assert objects["scheduler"].get_last_lr() == [0.05] and torch.equal(objects["model"].weight, model.weight)


def test_loaders_that_would_resume_wrongly_are_refused(new_accelerator):
    accelerator = new_accelerator()
    loader = accelerator.prepare(DataLoader(range(8), 2))
    with pytest.raises(TypeError, match="wrap it in ResumableLoader"):
        protect(loader=loader)
    with pytest.raises(ValueError, match="skip_first_batches"):
        ResumableLoader(accelerator.skip_first_batches(loader, 1))
    protect(loader=(early := ResumableLoader(DataLoader(range(8), 2))))
    with pytest.raises(UsageError, match=r"call prepare\(\) first"):
        accelerator.prepare(early)


def test_a_wrapper_is_prepared_once(new_accelerator):
    accelerator, loader = new_accelerator(), ResumableLoader(DataLoader(range(8), 2))
    assert accelerator.prepare_data_loader(data_loader=loader) is loader
    assert accelerator.prepare(loader) is loader
    assert type(loader._loader).__name__ == "DataLoaderShard" and type(loader.base_dataloader) is DataLoader


def test_a_prepare_that_was_looked_up_before_our_patch_takes_a_wrapper_too(new_accelerator):
    accelerator = new_accelerator()
    loader = inspect.unwrap(type(accelerator).prepare)(accelerator, ResumableLoader(DataLoader(range(8), 2)))
    assert type(accelerator.prepare(loader)._loader).__name__ == "DataLoaderShard"
    assert type(loader.base_dataloader) is DataLoader and len(accelerator._dataloaders) == 1


def test_a_moved_name_gets_a_warning_and_the_script_runs(tmp_path, new_accelerator, warnings):
    accelerator = new_accelerator()
    objects, loader = prepared(accelerator), accelerator.prepare(DataLoader(range(8), 2))
    del loader.synchronized_generator, objects["optimizer"]._is_overflow
    loader.rng_types = None
    guard = (job := InProcessJob(tmp_path)).protect(**objects, loader=(loader := ResumableLoader(loader)))
    assert [(x.tolist(), guard.commit())[0] for x in loader] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert sorted(text.split()[6] for text in warnings) == [
        "AcceleratedOptimizer._is_overflow,",
        "DataLoaderShard.synchronized_generator,",
    ]
    assert all(name in " ".join(job.plan().caveats) for name in ("_is_overflow", "synchronized_generator"))
