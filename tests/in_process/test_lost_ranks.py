"""What is saved and restored for a rank whose records went with its node."""

import pytest
import torch
from support.in_process_job import InProcessJob
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from safelaunch.errors import MisfitError
from safelaunch.handlers import ResumableLoader
from safelaunch.launcher.saving.coverage import Standing, Uncovered


def train(job, objects, steps=2):
    guards = [job.protect(**found) for found in objects]
    for _ in range(steps):
        for guard, found in zip(guards, objects, strict=True):
            for generator in (value for value in found.values() if isinstance(value, torch.Generator)):
                torch.rand(1, generator=generator)
            guard.commit()


def lose(job, rank):
    job.ranks[rank].standing = lambda: Standing((), range(0), "was gone", lost=True)


def model(value=1.0):
    return nn.ParameterList([torch.full((4,), value)])


def test_generators_that_were_in_step_stay_so_and_rank_zeros_extras_are_left_out(tmp_path):
    def objects(rank):
        generators = {"common": torch.Generator().manual_seed(7), "own": torch.Generator().manual_seed(rank)}
        return {"model": model(), **generators, "tracker": None if rank else {"best": 1}}

    job, before = InProcessJob(tmp_path, world_size=2), [objects(0), objects(1)]
    train(job, before)
    lose(job, 1)
    resumed, after = InProcessJob(tmp_path, job.save(), world_size=2), [objects(0), objects(1)]
    assert [resumed.protect(**found).step for found in after] == [2, 2]
    assert all(torch.equal(found["common"].get_state(), before[0]["common"].get_state()) for found in after)
    assert not torch.equal(after[1]["own"].get_state(), after[0]["own"].get_state())


@pytest.mark.parametrize(
    ("objects", "said"),
    [
        (lambda rank: {"model": model(float(rank))}, "no clean rank holds model.0"),
        (lambda rank: {"loader": ResumableLoader(StatefulDataLoader(range(9)))}, "in the data at step 2 went with"),
        (lambda rank: {"model": model(), "loader": ResumableLoader(DataLoader(range(9)))}, None),
    ],
)
def test_a_step_is_saved_only_if_the_others_can_stand_in(tmp_path, objects, said):
    job = InProcessJob(tmp_path, world_size=2)
    train(job, [objects(0), objects(1)])
    lose(job, 1)
    plan = job.plan()
    assert said in plan.reason if said else (plan.step, plan.resizable, len(plan.caveats)) == (2, False, 1)


def test_a_renamed_object_is_refused_though_every_rank_stands_in(tmp_path):
    job = InProcessJob(tmp_path, world_size=2)
    train(job, [{"model": model()}, {"model": model()}])
    lose(job, 0)
    with pytest.raises(MisfitError, match="`model` is in the checkpoint but not protected now"):
        InProcessJob(tmp_path, job.save()).protect(net=model())


def test_once_the_survivors_have_parted_a_lost_rank_is_nobodys_copy(tmp_path):
    job, models = InProcessJob(tmp_path, world_size=3), [model() for _ in range(3)]
    guards = [job.protect(model=found) for found in models]
    for step in range(2):
        for rank, guard in enumerate(guards):
            with guard.updating(), torch.no_grad():
                models[rank][0].add_(step * rank)
            guard.commit()
    lose(job, 2)
    assert isinstance(job.plan(), Uncovered)
