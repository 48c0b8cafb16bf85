"""Each kind of object that `protect` takes, saved and restored, and the checks on clean state."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.in_process_job import InProcessJob
from torch import nn

from safelaunch.errors import MisfitError
from safelaunch.handlers.control import remarks
from safelaunch.handlers.state import generators
from safelaunch.handlers.state.devices import Devices
from safelaunch.launcher.saving.coverage import Uncovered
from safelaunch.messages import Write

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


class Odd(nn.Module):
    """Tied, channels-last, lazy and empty parameters, a buffer that is reassigned, and extra state."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        self.norm, self.lazy = nn.BatchNorm2d(4), nn.LazyLinear(4)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.empty = nn.Parameter(torch.empty(0, 3))
        self.register_buffer("mean", torch.zeros(()))
        self.calls = 0

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, calls):
        self.calls = calls

    def forward(self, x):
        self.calls += 1
        self.mean = 0.9 * self.mean + x.mean() * self.calls
        return self.second(self.first(self.lazy(self.norm(self.conv(x)).flatten(1)))).square().mean()


class Average:
    def __init__(self):
        self.shadow = {"big": torch.zeros(300, 100).t(), "gaps": torch.zeros(300, 200)[:, ::2]}

    def state_dict(self):
        return self.shadow

    def load_state_dict(self, state):
        self.shadow = state


OPTIMIZERS = {
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, lr=torch.tensor(0.01)),
    "fused": lambda parameters: torch.optim.Adam(parameters, fused=True),
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9),
    "NAdam": torch.optim.NAdam,
    "LBFGS": lambda parameters: torch.optim.LBFGS([p for p in parameters if p.dim() != 4], 0.1, max_iter=2),
}


def build(optimizer_name, lazy=False):
    model = Odd()
    if not lazy:
        model(torch.randn(2, 3, 3, 3))
    optimizer = OPTIMIZERS[optimizer_name](model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "average": Average()}


def advance(guard, steps, model, optimizer, scheduler, average):
    def closure():
        model.zero_grad()
        loss = model(torch.randn(2, 3, 3, 3) * random.gauss(1, 0.1) * np.random.normal(1, 0.1))
        loss.backward()
        return loss

    for _ in range(steps):
        loss = optimizer.step(closure)
        scheduler.step()
        for tensor in average.shadow.values():
            tensor += loss.item() * torch.rand(tensor.shape)
        guard.commit()
    return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"], average.shadow])


@pytest.mark.parametrize(("optimizer", "lazy"), [*((name, False) for name in OPTIMIZERS), ("AdamW", True)])
def test_training_goes_on_as_if_never_stopped(tmp_path, optimizer, lazy):
    job, objects = InProcessJob(tmp_path), build(optimizer, lazy)
    guard = job.protect(**objects)
    advance(guard, 3, **objects)
    saved = job.save()
    expected = advance(guard, 2, **objects)

    objects = build(optimizer, lazy)
    guard = InProcessJob(tmp_path, saved).protect(**objects)
    assert (guard.step, guard.resumed) == (3, True)
    assert_same(advance(guard, 2, **objects), expected)
    assert objects["model"].first.weight is objects["model"].second.weight


def test_wrappers_do_not_change_the_keys_and_stock_dcp_reads_every_type(tmp_path):
    def make():
        model = nn.Sequential(
            nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        )
        for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.bool, torch.int64):
            values = (torch.randn(5) * 9).to(dtype)
            model.register_parameter(f"as_{str(dtype)[6:]}", nn.Parameter(values, requires_grad=False))
        model[1](torch.randn(4, 3))
        return model

    model, job = make(), InProcessJob(tmp_path)
    expected = model.state_dict()
    model[0] = torch.compile(model[0], backend="eager")
    job.protect(model=torch.compile(model, backend="eager")).commit()
    saved = job.save()

    ours, stock = make(), make().state_dict()
    InProcessJob(tmp_path, saved).protect(model=ours)
    dcp.load({"model": stock}, checkpoint_id=saved, no_dist=True)
    assert_same(ours.state_dict(), expected)
    assert_same(stock, expected)


def test_fp32_moments_of_bf16_weights_keep_their_precision(tmp_path):
    def make():
        model = nn.Linear(2, 2, dtype=torch.bfloat16)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}

    job, before, after = InProcessJob(tmp_path), make(), make()
    moment = before["optimizer"].state[before["model"].weight]["moment"] = torch.rand(2, 2)
    job.protect(**before).commit()
    InProcessJob(tmp_path, job.save()).protect(**after)
    assert_same(after["optimizer"].state[after["model"].weight]["moment"], moment)


def test_small_state_is_that_of_the_commit_and_not_the_live_one(tmp_path):
    job, objects = InProcessJob(tmp_path), build("AdamW")
    advance(job.protect(**objects), 1, **objects)
    rate, mean = objects["optimizer"].param_groups[0]["lr"].item(), objects["model"].norm.running_mean.clone()
    objects["scheduler"].step()
    objects["model"](torch.randn(2, 3, 3, 3))
    InProcessJob(tmp_path, job.save()).protect(**(restored := build("AdamW")))
    assert restored["optimizer"].param_groups[0]["lr"].item() == rate
    assert_same(restored["model"].norm.running_mean, mean)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda model, _: model.weight.detach()[0, 0].add_(1), "model.weight"),
        (lambda model, _: model.weight.data.mul_(0.5), "model.weight"),
        (lambda model, _: setattr(model.bias, "data", model.bias.data.clone()), "a tensor's memory"),
        (lambda model, optimizer: optimizer.state[model.bias]["exp_avg"].zero_(), "optimizer.state.1.exp_avg"),
        (lambda model, optimizer: optimizer.state[model.bias].update(exp_avg=torch.ones(50)), "optimizer"),
        (lambda model, _: model.register_parameter("new", nn.Parameter(torch.ones(1))), "model"),
    ],
    ids=[
        "one element",
        "through data",
        "pointer swap",
        "optimizer reset",
        "optimizer tensor replaced",
        "new parameter",
    ],
)
def test_a_change_after_the_commit_makes_the_rank_dirty_until_the_next(tmp_path, change, said):
    job, model = InProcessJob(tmp_path), nn.Linear(50, 50)
    optimizer = torch.optim.Adam(model.parameters())
    guard = job.protect(model=model, optimizer=optimizer)
    model(torch.randn(50)).sum().backward()
    optimizer.step()
    guard.commit()
    change(model, optimizer)
    assert job.plan() == Uncovered(f"no rank holds a clean new step: rank 0 had changed {said} since its last commit()")
    guard.commit()
    assert job.plan().step == 2


def test_a_closure_runs_before_the_gate(tmp_path):
    job, model = InProcessJob(tmp_path), nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    guard, seen = job.protect(model=model, optimizer=optimizer), []
    for call in (optimizer.step, lambda closure: optimizer.step(closure=closure)):
        call(lambda: seen.append(job.ranks[0].gate.updating))
        seen.append(job.ranks[0].gate.updating)
        guard.commit()
    assert seen == [False, True, False, True]


def test_a_compiled_optimizer_step_passes_the_gate(tmp_path):
    job, model = InProcessJob(tmp_path), nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    guard, step = (
        job.protect(model=model, optimizer=optimizer),
        torch.compile(lambda: optimizer.step(), backend="eager"),
    )
    for _ in range(3):
        model(torch.ones(1)).backward()
        step()
        assert job.ranks[0].gate.updating
        guard.commit()


def test_tensors_that_start_equal_and_part_later_are_not_copies(tmp_path):
    job, models = InProcessJob(tmp_path, world_size=2), [nn.Linear(50, 50)]
    models.append(copy.deepcopy(models[0]))
    guards = [job.protect(model=model) for model in models]

    def holders(steps):
        for guard in guards * steps:
            guard.commit()
        return {(copies.piece.key, copies.ranks) for copies in job.plan().copies}

    assert holders(2) == {("model.weight", (0, 1)), ("model.bias", (0, 1))}
    models[1].bias.data += 1  # the samples show this
    models[1].weight.data[0, 0] += 1  # and only a full digest shows this
    assert holders(1) == {(key, (rank,)) for key in ("model.weight", "model.bias") for rank in (0, 1)}

    again = InProcessJob(tmp_path, job.save(), world_size=2)
    for model in models:
        again.protect(model=(restored := nn.Linear(50, 50)))
        assert_same(restored.state_dict(), model.state_dict())


def test_misfits_are_named_and_nothing_is_changed(tmp_path):
    job, model = InProcessJob(tmp_path), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    job.protect(model=model, optimizer=torch.optim.SGD(model.parameters()), state={}).commit()
    other = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2).double(), nn.Linear(1, 1))
    before, saved = copy.deepcopy(other.state_dict()), job.save()
    with pytest.raises(MisfitError) as refusal:
        InProcessJob(tmp_path, saved).protect(
            model=other, optimizer=torch.optim.SGD(other.parameters()), ema=nn.Linear(1, 1)
        )
    for text in (
        "`state` is in the checkpoint but not protected now",
        "`ema` is protected now but not in the checkpoint",
        "model.0.bias is in the checkpoint but not in the script",
        "model.1.weight is float32 [2, 2] in the checkpoint and float64 [2, 2] in the script",
        "model.2.weight is not in the checkpoint",
        "optimizer has parameter groups of sizes [4] in the checkpoint and [5] in the script",
    ):
        assert text in str(refusal.value)
    assert_same(other.state_dict(), before)
    with pytest.raises(
        MisfitError, match=r"parameter 1 of optimizer is model.0.bias \[2\] in the checkpoint and model.1.bias"
    ):
        swapped = [model[0].weight, model[1].bias, model[1].weight, model[0].bias]
        InProcessJob(tmp_path, saved).protect(model=model, optimizer=torch.optim.SGD(swapped), state={})


def test_loading_other_weights_over_ours_gets_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(remarks, "_remarks", set())
    job, model = InProcessJob(tmp_path), nn.Linear(2, 2)
    job.protect(model=model).commit()
    guard = InProcessJob(tmp_path, job.save()).protect(model=model)
    model.load_state_dict(nn.Linear(2, 2).state_dict())
    guard.commit()
    assert ["changed model.weight after protect() had restored it" in text for text in remarks._remarks] == [True]


def test_state_that_cannot_be_pickled_fails_at_once(tmp_path):
    with pytest.raises(TypeError, match="the state of `state` cannot be pickled"):
        InProcessJob(tmp_path).protect(state={"callback": lambda: None})


def test_the_fast_copies_of_the_generators_agree_with_their_libraries():
    draws = [random.random, lambda: random.gauss(0, 1), np.random.rand, np.random.randn, lambda: torch.rand(1).item()]
    chooser = random.Random(0)
    for _ in range(300):
        chooser.choice(draws)()
        state = generators.global_state()
        expected = random.getstate(), repr(np.random.get_state()[1].tolist()), np.random.get_state()[2:]
        after = [draw() for draw in draws]
        generators.set_state(state)
        assert (random.getstate(), repr(np.random.get_state()[1].tolist()), np.random.get_state()[2:]) == expected
        assert [draw() for draw in draws] == after
        generators.set_state(state)


def test_a_dict_that_starts_as_a_view_of_the_weights_does_not_overwrite_them(tmp_path):
    job, model = InProcessJob(tmp_path), nn.Linear(2, 2)
    state = {"best": copy.deepcopy(model.state_dict())}
    nn.init.ones_(model.weight)
    job.protect(model=model, state=state).commit()
    again = nn.Linear(2, 2)
    InProcessJob(tmp_path, job.save()).protect(model=again, state=(restored := {"best": again.state_dict()}))
    assert_same([again.state_dict(), restored], [model.state_dict(), state])


@pytest.mark.parametrize("commits", [1, 3], ids=["as it is written", "as it is digested"])
def test_a_swap_that_is_undone_during_the_write_is_noticed(tmp_path, commits):
    job, model, devices = InProcessJob(tmp_path), nn.Linear(9, 9, bias=False), Devices()
    guard, memories = job.protect(devices, model=model), devices.memories
    for _ in range(commits):
        guard.commit()

    def swapped_meanwhile(tensor):
        devices.memories = memories
        model.weight.data.neg_()
        yield from memories(tensor)
        model.weight.data.neg_()

    devices.memories = swapped_meanwhile
    failure = guard.write(Write(str(tmp_path), "file", commits, ("model.weight",)))
    assert failure.reason == "model.weight changed while it was being written"
