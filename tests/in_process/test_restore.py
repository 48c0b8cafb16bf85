"""A restore is in place and total, and what cannot be restored is said at `protect`."""

import argparse
import collections
import copy
import dataclasses
import enum
import os
import random
import threading

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.in_process_job import InProcessJob
from torch import nn

from safelaunch import export
from safelaunch.errors import MisfitError
from safelaunch.handlers.control import remarks as remarks_module
from safelaunch.handlers.state import slow_state, trial
from safelaunch.messages import Write, WriteFailed

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

LARGE = 40_000


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.fixture
def remarks(monkeypatch):
    monkeypatch.setattr(remarks_module, "_remarks", set())
    return remarks_module._remarks


@pytest.fixture
def resume(tmp_path):
    """Changes one set of objects, saves it, and restores it into a second. Returns both, and the second's guard."""

    def run(make, change, before=lambda _: None):
        job, first, second = InProcessJob(tmp_path), make(), make()
        guard = job.protect(**first)
        change(argparse.Namespace(**first))
        guard.commit()
        run.saved = job.save()
        before(argparse.Namespace(**second))
        guard = InProcessJob(tmp_path, run.saved).protect(**second)
        return argparse.Namespace(**first), argparse.Namespace(**second), guard

    return run


@dataclasses.dataclass
class Meter:
    total: float = 0.0
    seen: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Frozen:
    number: int


class Slotted:
    __slots__ = ("count", "gone")

    def __init__(self):
        self.count, self.gone = 0, 1


class Locked:
    def __init__(self):
        self.lock, self.count = threading.Lock(), 0

    def __getstate__(self):
        return {**vars(self), "lock": None}


class Phase(enum.Enum):
    WARM, MAIN = 1, 2


def grow(tensor):
    tensor.data = torch.arange(7.0)


# How to make one, how to change it, and how to read it.
KINDS = {
    "dict": (lambda: {"a": 1, "b": 2, "c": 3}, lambda d: d.update(a=d.pop("a") + d.pop("b")), lambda d: [*d.items()]),
    "list": (list, lambda v: v.extend([1.5, {"a": 2}]), list),
    "numbers": (lambda: [1, 2, 3], lambda v: v.pop(0), list),
    "array": (lambda: np.zeros((2, 2)), lambda a: a.fill(3), np.ndarray.tolist),
    "deque": (lambda: collections.deque([0], 2), lambda d: d.extend([1, 2]), list),
    "set": (lambda: {1, 2}, lambda s: s.symmetric_difference_update({2, 3}), sorted),
    "bytearray": (bytearray, lambda b: b.extend(b"ab"), bytes),
    "Counter": (lambda: collections.Counter("ab"), lambda c: (c.update("aa"), c.pop("b")), dict),
    "defaultdict": (lambda: collections.defaultdict(list), lambda d: d["a"].append(1), dict),
    "dataclass": (Meter, lambda m: (m.seen.append(1), setattr(m, "total", 2.0)), repr),
    "Namespace": (lambda: argparse.Namespace(a=1, b=2), lambda n: (delattr(n, "a"), setattr(n, "c", 3)), repr),
    "Random": (lambda: random.Random(0), lambda r: r.gauss(0, 1), lambda r: r.gauss(0, 1)),
    "Generator": (lambda: np.random.default_rng(0), lambda r: r.random(), lambda r: r.random()),
    "RandomState": (lambda: np.random.RandomState(0), lambda r: r.randn(), lambda r: r.randn()),
    "torch.Generator": (torch.Generator, lambda g: torch.rand(1, generator=g), lambda g: g.get_state().tolist()),
    "tensor": (lambda: torch.zeros(2), lambda t: t.add_(1), torch.Tensor.tolist),
    "large tensor": (lambda: torch.zeros(LARGE), lambda t: t.add_(1), torch.Tensor.tolist),
    "grown tensor": (lambda: torch.zeros(0), grow, torch.Tensor.tolist),
    "Parameter": (lambda: nn.Parameter(torch.zeros(2)), lambda p: p.requires_grad_(False).add_(1), repr),
    "module": (lambda: nn.Linear(2, 2), lambda m: m.eval().reset_parameters(), lambda m: (m.training, m.bias.tolist())),
}
ONLY_WITHIN = {
    "slots": (Slotted, lambda s: (delattr(s, "gone"), setattr(s, "count", 2)), lambda s: (s.count, hasattr(s, "gone"))),
    "lock": (Locked, lambda k: setattr(k, "count", 2), lambda k: (k.count, k.lock.locked())),
}


@pytest.mark.parametrize("wrap", [None, lambda v: {"in": v}, lambda v: {"in": (0, [Meter(seen=[v])])}])
def test_every_kind_of_data_keeps_its_identity(resume, wrap):
    kinds, made = KINDS | ONLY_WITHIN if wrap else KINDS, []

    def make():
        made.append({name: new() for name, (new, _, _) in kinds.items()})
        return {name: wrap(value) if wrap else value for name, value in made[-1].items()}

    def change(_):
        for name, (_, alter, _) in kinds.items():
            alter(made[0][name])

    addresses = {}
    _, second, guard = resume(make, change, lambda _: addresses.update(before=made[1]["large tensor"].data_ptr()))
    guard.reapply()
    for name, (_, _, read) in kinds.items():
        assert read(made[1][name]) == read(made[0][name]), name
        if wrap:
            inner = getattr(second, name)["in"]
            assert (inner[1][0].seen[0] if isinstance(inner, tuple) else inner) is made[1][name], name
    assert made[1]["large tensor"].data_ptr() == addresses["before"]


def test_aliases_come_back_as_they_were_saved(resume):
    def make():
        return {"state": {"later": None, **dict.fromkeys("ab", torch.zeros(1)), "c": [], "d": []}}

    def change(o):
        o.state.update(b=torch.ones(1), d=o.state["c"], later={"same": o.state["c"]}, new=nn.Parameter(torch.ones(1)))
        o.state["c"].append(o.state["c"])

    held = {}
    _, second, _ = resume(make, change, lambda o: held.update(o.state))
    state = second.state
    assert state["a"] is held["a"] and (state["a"].item(), state["b"].item()) == (0, 1)
    assert state["c"] is state["d"] is state["later"]["same"] is state["c"][0] is held["c"]
    assert isinstance(state["new"], nn.Parameter) and state["new"].requires_grad


def test_constants_that_an_entry_once_named_are_not_overwritten(resume):
    jobs = []

    def make():
        jobs.append([{"lr": 1}, {"lr": 2}, {"lr": 3}])
        return {"state": {"phase": Phase.WARM, "best": Frozen(0), "todo": list(jobs[-1])}}

    def change(o):
        o.state.update(phase=Phase.MAIN, best=Frozen(1))
        o.state["todo"].pop(0)

    held = {}
    first, second, _ = resume(make, change, lambda o: held.update(o.state))
    assert second.state == first.state
    assert (Phase.WARM.value, held["best"], jobs[1]) == (1, Frozen(0), jobs[0])


def test_an_entry_that_was_replaced_is_filled_only_if_nothing_else_uses_it(resume):
    constants = []

    def make():
        constants.append({"stages": [Meter(1.0), Meter(2.0)], "data": torch.arange(6.0), "rows": np.arange(6)})
        stages, data, rows = constants[-1].values()
        return {"state": {"now": {"stage": stages[0]}, "batch": data[:2], "row": rows[:2], "mean": torch.zeros(LARGE)}}

    def change(o):
        stages, data, rows = constants[0].values()
        o.state.update(now={"stage": stages[1]}, batch=data[2:4], row=rows[2:4], mean=torch.ones(3))

    held = {}
    first, second, guard = resume(make, change, lambda o: held.update(o.state))
    guard.reapply()
    assert repr(second.state) == repr(first.state) and repr(constants[1]) == repr(constants[0])
    assert second.state["mean"] is held["mean"]


def train(model, optimizer, *more):
    optimizer.zero_grad()
    (model(torch.ones(2, 2)).square().sum() + sum(tensor.square().sum() for tensor in more)).backward()
    optimizer.step()


def test_objects_in_a_dict_stay_tied_to_each_other(resume):
    def make():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        optimizer = torch.optim.Adam(model.parameters())
        return {"state": {"model": model, "optimizer": optimizer, "active": model[0], "best": model, "views": None}}

    def change(o):
        model = o.state["model"]
        o.state.update(active=model[1], best=copy.deepcopy(model), views=model.state_dict(), bias=model[0].bias)
        train(model, o.state["optimizer"])

    first, second, _ = resume(make, change)
    model = second.state["model"]
    assert second.state["active"] is model[1] and second.state["bias"] is model[0].bias
    for objects in (first, second):
        train(objects.state["model"], objects.state["optimizer"])
    for name in ("model", "best"):
        assert_same(second.state[name].state_dict(), first.state[name].state_dict())
    assert_same(second.state["views"], model.state_dict())
    assert export.assemble(resume.saved).contents["state"]["model"].keys() == model.state_dict().keys()


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.total, self.parts, self.lock = 0, torch.zeros(()), [], None


def test_a_module_in_a_dict_keeps_what_its_state_dict_leaves_out(resume):
    def change(o):
        tally = o.state["meters"][0]
        tally.calls, tally.total, tally.lock = 3, tally.total + 2, threading.Lock()
        tally.parts.append(torch.ones(LARGE))

    first, second, guard = resume(lambda: {"state": {"meters": nn.ModuleList([Tally()])}}, change)
    guard.reapply()
    before, after = first.state["meters"][0], second.state["meters"][0]
    assert_same([after.calls, after.total, after.parts], [before.calls, before.total, before.parts])
    assert after.lock is None


class Settings(collections.UserDict):
    """As Hydra's are: one item has no value, and none may be set."""

    def __init__(self):
        self.data = {"rate": 1, "unset": None}

    def __getitem__(self, key):
        return self.data[key] or 1 / 0

    def __eq__(self, other):
        return self.data == other.data

    __setitem__ = __delitem__ = None


def test_settings_that_cannot_all_be_read_or_written_are_left_as_they_are(resume):
    held = {}
    _, second, _ = resume(lambda: {"state": {"settings": Settings()}}, lambda _: None, lambda o: held.update(o.state))
    assert second.state["settings"] is held["settings"]


class MasterWeights:
    def __init__(self):
        self.master, self.half = nn.Parameter(torch.zeros(2)), torch.zeros(2).half()

    def state_dict(self):
        return {"master": self.master.detach()}

    def load_state_dict(self, state):
        self.half.copy_(self.master.data.copy_(state["master"]))


def test_an_object_is_given_the_saved_values_of_weights_that_it_shares(resume):
    def make():
        return {"weights": (weights := MasterWeights()), "optimizer": torch.optim.SGD([weights.master])}

    assert resume(make, lambda o: o.weights.master.data.add_(1))[1].weights.half.tolist() == [1, 1]


class OwnState:
    count = 0

    def state_dict(self):
        return self

    def load_state_dict(self, other):
        self.count = other.count


def test_an_object_may_be_its_own_state_dict(resume):
    assert resume(lambda: {"thing": OwnState()}, lambda o: setattr(o.thing, "count", 3))[1].thing.count == 3


def test_an_optimizer_keeps_its_tensors_and_dictionaries_and_loses_the_rest(resume):
    def make():
        model = nn.Linear(2, 2)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), torch.tensor(0.1))}

    def change(o):
        o.model.bias.requires_grad_(False)
        o.optimizer.param_groups[0]["lr"].mul_(0.5)
        train(o.model, o.optimizer)
        o.optimizer.state["calls"] = 3

    def parts(o):
        entries, (group,) = o.optimizer.state[o.model.weight], o.optimizer.param_groups
        tensors = [entries["step"], entries["exp_avg"], group["lr"]]
        return [*map(id, (o.optimizer.state, o.optimizer.param_groups, entries, group, *tensors))], tensors

    held = []

    def warm_up(o):
        train(o.model, o.optimizer)
        train(o.model, o.optimizer)
        o.optimizer.state[o.model.weight]["stale"] = o.optimizer.param_groups[0]["stale"] = torch.ones(1)
        held.extend([parts(o), [tensor.data_ptr() for tensor in parts(o)[1]]])

    first, second, _ = resume(make, change, warm_up)
    assert parts(second)[0] == held[0][0] and [tensor.data_ptr() for tensor in parts(second)[1]] == held[1]
    assert_same(second.optimizer.state_dict()["state"][0], first.optimizer.state_dict()["state"][0])
    assert second.optimizer.param_groups[0].keys() == first.optimizer.param_groups[0].keys()
    assert second.optimizer.param_groups[0]["lr"] == 0.05
    assert second.model.bias not in second.optimizer.state and second.optimizer.state["calls"] == 3


@pytest.mark.parametrize("again", ["not", "the same", "those still frozen"])
def test_added_groups_loose_parameters_and_modes_come_back(resume, again):
    def make():
        model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Dropout(1.0), nn.Linear(2, 2))
        optimizer = torch.optim.Adam([*model[2].parameters(), nn.Parameter(torch.randn(2))])
        return {"model": model, "optimizer": optimizer, "late": nn.Parameter(torch.randn(2))}

    def step(o):
        train(o.model, o.optimizer, o.optimizer.param_groups[0]["params"][2], o.late)

    def change(o):
        o.model[1].eval()
        o.optimizer.add_param_group({"params": [*o.model[0].requires_grad_().parameters(), o.late], "lr": 0.3})
        step(o)

    first, second, guard = resume(make, change)
    if again != "not":
        given = (p for p in second.model[0].parameters() if again == "the same" or not p.requires_grad)
        second.optimizer.add_param_group({"params": given, "lr": 9})
    second.model.train()
    second.optimizer.add_param_group({"params": nn.Parameter(torch.ones(1))})
    guard.reapply()
    for objects in (first, second):
        step(objects)
    found = [[group["params"] for group in objects.optimizer.param_groups] for objects in (first, second)]
    assert_same(*found)
    second.optimizer.add_param_group({"params": nn.Parameter(torch.ones(1))})
    assert len(second.optimizer.param_groups) == 3


def test_a_parameter_that_protect_never_saw_is_named_when_it_is_added(resume, remarks):
    def make():
        return {"optimizer": torch.optim.SGD([nn.Parameter(torch.ones(1))])}

    with pytest.raises(MisfitError, match="a parameter that protect"):
        resume(make, lambda o: o.optimizer.add_param_group({"params": nn.Parameter(torch.ones(1))}))
    assert ["make the parameter before protect()" in text for text in remarks] == [True]


def test_buffers_of_a_module_that_was_not_passed_make_the_resume_inexact(tmp_path, remarks):
    job, model = InProcessJob(tmp_path), nn.BatchNorm1d(2)
    guard = job.protect(optimizer=(optimizer := torch.optim.SGD(model.parameters())))
    guard.commit()
    assert not job.plan().caveats
    train(model, optimizer)
    guard.commit()
    assert "was not protected" in job.plan().caveats[0]


def test_a_module_that_another_object_saves_is_stored_once_and_is_exact(tmp_path):
    job, model = InProcessJob(tmp_path), nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, LARGE, bias=False))
    owner = argparse.Namespace(state_dict=model.state_dict, load_state_dict=model.load_state_dict)
    guard = job.protect(owner=owner, optimizer=(optimizer := torch.optim.SGD(model.parameters())))
    train(model, optimizer)
    guard.commit()
    assert (job.plan().caveats, job.plan().nbytes) == ((), sum(p.nbytes for p in model.parameters()))


@pytest.mark.parametrize("size", [3, 1000, LARGE])
def test_buffers_come_back_however_they_changed(resume, size):
    def make():
        model = nn.Linear(2, 2)
        shared = torch.zeros(size)
        listed = {"unset": None, "empty": torch.empty(0), "shrunk": torch.zeros(size + 1), "one": shared}
        listed |= {
            "two": shared,
            "dropped": torch.ones(1),
            "cleared": torch.ones(1),
            "wide": torch.ones(1).expand(size),
        }
        for name, value in listed.items():
            model.register_buffer(name, value)
        for name, value in {"hidden": torch.zeros(size), "cache": None, "constant": torch.randn(size)}.items():
            model.register_buffer(name, value, persistent=False)
        return {"model": nn.Sequential(model)}

    def change(o):
        model = o.model[0]
        model.unset, model.cache, model.two, model.cleared = *torch.randn(3, size).unbind(), None
        model.empty.resize_(size).normal_()
        model.shrunk.resize_(size).normal_()
        model.hidden.add_(1)
        model.register_buffer("added", torch.randn(size))
        del model.dropped

    held = {}
    first, second, guard = resume(
        make, change, lambda o: held.update(o.model[0].named_buffers(), own=o.model[0].constant.clone())
    )
    guard.reapply()
    assert_same(second.model.state_dict(), first.model.state_dict())
    model = second.model[0]
    assert_same([model.hidden, model.cache, model.constant], [first.model[0].hidden, first.model[0].cache, held["own"]])
    assert all(getattr(model, name) is held[name] for name in ("empty", "shrunk", "one", "hidden"))
    assert model.cleared is None and not hasattr(model, "dropped")


def test_a_script_that_now_builds_another_buffer_is_refused(resume):
    sizes = iter([2, 3])
    with pytest.raises(MisfitError, match=r"model.running_mean is float32 \[2\] in the checkpoint"):
        resume(lambda: {"model": nn.BatchNorm1d(next(sizes), affine=False)}, lambda _: None)


@pytest.mark.parametrize("size", [3, LARGE])
def test_conjugate_and_negative_views_keep_their_values(resume, size):
    def views():
        return {"conjugate": torch.randn(size, dtype=torch.cfloat).conj(), "negative": torch.randn(size)._neg_view()}

    def make():
        model = nn.Module()
        model.weight = nn.Parameter(views()["conjugate"])
        for name, value in views().items():
            model.register_buffer(name, value)
        return {"model": model, "state": views()}

    def change(o):
        for tensor in (*o.model.state_dict().values(), *o.state.values()):
            tensor.mul_(2)

    first, second, _ = resume(make, change)
    assert_same([second.model.state_dict(), second.state], [first.model.state_dict(), first.state])
    stock = {key: torch.empty(size, dtype=value.dtype) for key, value in first.model.state_dict().items()}
    dcp.load({"model": stock}, checkpoint_id=resume.saved, no_dist=True)
    assert_same(stock, dict(first.model.state_dict()))


@pytest.mark.parametrize("size", [3, LARGE])
@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("spoil", [lambda t: t[1:].fill_(torch.inf), lambda t: t[0].fill_(torch.nan)])
def test_only_the_infinities_that_a_weight_began_with_are_saved(tmp_path, size, trained, spoil):
    job, model = InProcessJob(tmp_path), nn.Module()
    model.mask, model.average = (nn.Parameter(torch.zeros(size), requires_grad=trained) for _ in range(2))
    model.mask.data[0] = -torch.inf
    guard = job.protect(model=model)
    model.mask.data[1] += 1
    guard.commit()
    InProcessJob(tmp_path, job.save()).protect(model=copy.deepcopy(model))
    for name, parameter in model.named_parameters():
        spoil(parameter.data)
        guard.commit()
        outcome = guard.write(Write(str(tmp_path), name, guard.step, (f"model.{name}",)))
        assert outcome == WriteFailed(name, f"model.{name} is not finite", not_finite=True)


class NeedsArguments(Exception):
    def __init__(self, first, second):
        super().__init__(first)


class OnlySaves:
    def state_dict(self):
        return {"count": 1}


class Misreads(OnlySaves):
    def load_state_dict(self, state):
        self.count = state["counter"]


class Noisy(OnlySaves):
    loads = 0

    def __init__(self, path):
        self.path = path

    def load_state_dict(self, state):
        Noisy.loads += 1
        self.path.write_text("loaded")


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ({"error": NeedsArguments(1, 2)}, "can be pickled but not unpickled"),
        (OnlySaves(), "give it both"),
        (3, "keep it in a dict"),
        ((1, 2), "keep it in a dict"),
    ],
)
def test_what_cannot_be_restored_is_refused_at_protect(tmp_path, value, said):
    with pytest.raises(TypeError, match=f"`thing.*{said}"):
        InProcessJob(tmp_path).protect(thing=value)


def test_an_object_that_refuses_its_own_state_is_named_and_the_trial_leaves_no_trace(tmp_path, remarks):
    InProcessJob(tmp_path).protect(meter=Misreads(), noisy=Noisy(tmp_path / "file"))
    assert ["`meter` refuses its own state_dict()" in text and "KeyError" in text for text in remarks] == [True]
    assert not Noisy.loads and not (tmp_path / "file").exists()


def test_no_trial_is_made_of_known_large_or_shared_state(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("it forked"))
    monkeypatch.setattr(trial, "TRIAL_BYTES", 4 * LARGE)
    optimizer = torch.optim.Adam((model := nn.Linear(2, 2)).parameters())
    InProcessJob(tmp_path).protect(
        model=model,
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10),
        known={"arguments": argparse.Namespace(out=tmp_path), "rows": np.zeros(2)},
        large={"meter": Meter(), "table": torch.zeros(LARGE + 1)},
        shared={"meter": Meter(), "table": torch.zeros(LARGE).share_memory_()},
    )


@pytest.mark.parametrize(("slow_calls", "warned"), [(range(30), True), ([3, 4, 9, 15], False)])
def test_state_that_slows_every_commit_is_named_once(tmp_path, monkeypatch, remarks, slow_calls, warned):
    clock = argparse.Namespace(now=0.0, calls=0)
    monkeypatch.setattr(slow_state, "perf_counter", lambda: clock.now)

    class History(dict):
        def __iter__(self):
            clock.calls += 1
            clock.now += 0.1 * (clock.calls in slow_calls)
            return super().__iter__()

        keys = __iter__

    guard = InProcessJob(tmp_path).protect(model=nn.Linear(1, 1), history=History(), state={})
    for _ in range(20):
        guard.commit()
    assert ["`history`" in text for text in remarks] == [True] * warned
