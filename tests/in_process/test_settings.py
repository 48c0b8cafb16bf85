"""A resume says which settings differ from its checkpoint's, and can take the new ones with the progress kept."""

import argparse
import collections
import dataclasses
import functools
import math
import queue
import time

import numpy
import pytest
import torch
from support.in_process_job import InProcessJob, InProcessRank
from torch.optim import lr_scheduler as lrs
from torch.optim.swa_utils import SWALR
from torch.utils.data import DataLoader

from safelaunch import command_line
from safelaunch import messages as m
from safelaunch.errors import UsageError
from safelaunch.handlers import ResumableLoader, guard
from safelaunch.handlers.resume import calls
from safelaunch.handlers.resume.identity import identify
from safelaunch.handlers.resume.lineage import ProtectCall
from safelaunch.handlers.settings.review import Surroundings
from safelaunch.handlers.state.devices import Devices
from safelaunch.handlers.state.protected import make_slots
from safelaunch.launcher.diagnosis.report import Recovery, with_check
from safelaunch.launcher.leader.changed_settings import describe
from safelaunch.settings import SettingsChanged

pytestmark = pytest.mark.filterwarnings("ignore:.*(epoch parameter|lr_scheduler.step)")


class Launch:
    """One start of a script with two groups, after the launch `before`."""

    def __init__(self, before, schedule=None, lr=0.1, take=False, kind=torch.optim.AdamW, more=None, **options):
        torch.manual_seed(0)
        command, tensor, number = options.pop("command", ()), options.pop("tensor", False), options.pop("rank", 0)
        self.model = torch.nn.Linear(2, 1)
        rates = [torch.tensor(rate) if tensor else rate for rate in (lr, lr / 4)]
        groups = [{"params": [p], "lr": rate} for p, rate in zip(self.model.parameters(), rates, strict=True)]
        self.optimizer = kind(groups, **options)
        made = schedule(self.optimizer) if schedule else []
        self.schedulers = made if isinstance(made, list) else [made]
        objects = {"model": self.model, "optimizer": self.optimizer, **(more or {})}
        objects |= {f"scheduler{n or ''}": scheduler for n, scheduler in enumerate(self.schedulers)}
        self.identity = dataclasses.replace(identify(None, objects), rounds={})  # the tests' loops are not the script's
        resumes = isinstance(before, Launch)
        self.directory = before.directory if resumes else before
        checkpoint, then = (before.checkpoint, before.identity) if resumes else (None, self.identity)
        differences = calls.differences(then, self.identity) if then else ()
        self.job = InProcessJob(self.directory, checkpoint, world_size=number + 1)
        self.job.ranks.append(rank := InProcessRank(self.job, number, checkpoint))
        surroundings = Surroundings(command, take, then.features if then else {}, differences)
        self.guard = guard.AgentGuard(
            make_slots(objects), rank, ProtectCall(0, checkpoint, b"", surroundings=surroundings), Devices()
        )
        self.said, self.rates = rank.said, []

    @property
    def changes(self):
        found = [change for said in self.said if isinstance(said, SettingsChanged) for change in said.changes]
        return {change.name: (change.old, change.new, change.verdict) for change in found}

    def step_all(self):
        for scheduler in self.schedulers:
            scheduler.step(*[1.0] * isinstance(scheduler, lrs.ReduceLROnPlateau))

    def train(self, until, after=step_all, inputs=1.0):
        self.guard.reapply()  # as at a resumed loader's first batch
        while self.guard.step < until:
            self.model(torch.full((2,), inputs)).sum().backward()
            groups = self.optimizer.param_groups
            self.rates.append([(float(g["lr"]), g.get("betas"), g.get("momentum"), g["weight_decay"]) for g in groups])
            self.optimizer.step()
            self.optimizer.zero_grad()
            after(self)
            self.guard.commit()
        return self

    def save(self):
        self.checkpoint = self.job.save()
        self.guard.detach()
        return self

    @property
    def lr(self):
        return float(self.optimizer.param_groups[0]["lr"])


def linear_decay(step, *, total):
    return max(0.0, 1 - step / total)


def closure(total):
    return lambda step: 1 / (1 + step / total)


class Decay:
    def __init__(self, total):
        self.total = total

    def __call__(self, step):
        return 1 / (1 + step / self.total)


def sequential(optimizer, n):
    parts = [lrs.LinearLR(optimizer, 0.1, total_iters=n // 3), lrs.CosineAnnealingLR(optimizer, n, 1e-3)]
    return lrs.SequentialLR(optimizer, parts, [n // 3])


SCHEDULES = {
    "LambdaLR": lambda o, n: lrs.LambdaLR(o, closure(n)),
    "LambdaLR of a partial": lambda o, n: lrs.LambdaLR(o, functools.partial(linear_decay, total=n)),
    "LambdaLR of an object": lambda o, n: lrs.LambdaLR(o, Decay(n)),
    "MultiplicativeLR": lambda o, n: lrs.MultiplicativeLR(o, lambda _: 1 - 1 / n),
    "StepLR": lambda o, n: lrs.StepLR(o, n // 3, 0.5),
    "MultiStepLR": lambda o, n: lrs.MultiStepLR(o, [n // 3, n // 2]),
    "ConstantLR": lambda o, n: lrs.ConstantLR(o, 0.5, n // 2),
    "LinearLR": lambda o, n: lrs.LinearLR(o, 1 / n, total_iters=n),
    "ExponentialLR": lambda o, n: lrs.ExponentialLR(o, 1 - 1 / n),
    "PolynomialLR": lambda o, n: lrs.PolynomialLR(o, n, 2),
    "CosineAnnealingLR": lambda o, n: lrs.CosineAnnealingLR(o, n),
    "CosineAnnealingWarmRestarts": lambda o, n: lrs.CosineAnnealingWarmRestarts(o, n // 3, 2),
    "CyclicLR": lambda o, n: lrs.CyclicLR(o, o.param_groups[0]["lr"], 0.9, n // 2, mode="triangular2"),
    "OneCycleLR": lambda o, n: lrs.OneCycleLR(o, o.param_groups[0]["lr"], total_steps=n + 5),
    "SequentialLR": sequential,
    "ChainedScheduler": lambda o, n: lrs.ChainedScheduler([lrs.ConstantLR(o, 0.5, n), lrs.ExponentialLR(o, 0.9)]),
    "SWALR": lambda o, n: SWALR(o, 0.01, n),
    "two side by side": lambda o, n: [lrs.ExponentialLR(o, 0.9), lrs.StepLR(o, n // 3, 0.5)],
}
WITH_FUNCTIONS = "LambdaLR", "LambdaLR of a partial", "MultiplicativeLR"


def of(name, length):
    return lambda optimizer: SCHEDULES[name](optimizer, length)


def plateau(optimizer, **options):
    return lrs.ReduceLROnPlateau(optimizer, **{"factor": 0.5, "patience": 1, **options})


@pytest.fixture
def unrecorded(monkeypatch):
    """Trains as the release did, whose commits recorded no settings. Later ones had `described` the call."""

    def train(launch, until, described=False, **options):
        launch.identity = launch.identity if described else None
        with monkeypatch.context() as patch:
            patch.setattr(guard, "SETTINGS", "nothing")
            return launch.train(until, **options).save()

    return train


def test_every_scheduler_of_torch_is_among_them():
    assert set(lrs.__all__) - set(SCHEDULES) == {"LRScheduler", "ReduceLROnPlateau"}


@pytest.mark.parametrize("recorded", [True, False], ids=["recorded", "released"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_the_rates_are_those_of_a_run_that_had_the_new_schedule_from_its_start(tmp_path, unrecorded, name, recorded):
    first = Launch(tmp_path, of(name, 6))
    first = first.train(6).save() if recorded else unrecorded(first, 6)
    for take in (False, True):
        assert not Launch(first, of(name, 6), take=take).changes
    for new in ({}, {"lr": 0.3, "weight_decay": 0.2}):
        wanted = Launch(tmp_path, of(name, 15), **new).train(12).rates
        second = Launch(first, of(name, 15), take=True, **new)
        moments = [launch.optimizer.state_dict()["state"] for launch in (first, second)]
        torch.testing.assert_close(*moments, rtol=0, atol=0)
        assert second.schedulers[-1].get_last_lr() == [rate[0] for rate in wanted[6]]
        assert second.train(9).save().rates == wanted[6:9] and second.changes
    # A later checkpoint has nothing left to take, and nothing to go back to.
    for take in (False, True):
        third = Launch(second, of(name, 15), take=take, **new)
        assert third.train(12).rates == wanted[9:] and not third.changes


@pytest.mark.parametrize("name", [name for name in SCHEDULES if name not in WITH_FUNCTIONS])
def test_without_the_flag_the_old_schedule_goes_on_and_can_be_replaced_later(tmp_path, name):
    old, new = (Launch(tmp_path, of(name, n), lr).train(8).rates for n, lr in ((6, 0.1), (15, 0.3)))
    second = Launch(Launch(tmp_path, of(name, 6)).train(3).save(), of(name, 15), 0.3).train(5).save()
    assert second.rates == old[3:5] and {verdict for *_, verdict in second.changes.values()} == {"kept"}
    assert Launch(second, of(name, 15), 0.3).changes == second.changes
    assert not Launch(second, of(name, 6)).changes
    assert Launch(second, of(name, 15), 0.3, take=True).train(8).rates == new[5:]


def test_the_message(tmp_path):
    def launch(before, length, lr, take=False):
        more = {"loader": ResumableLoader(DataLoader(range(length), batch_size=length // 4))}
        command = "train.py", "--seed", "1", "--steps", str(length)
        return Launch(before, of("CosineAnnealingLR", length), lr, take, more=more, command=command)

    first = launch(tmp_path, 4, 0.1).train(4).save()
    (kept,), (taken,) = (
        [said for said in launch(first, 10, 0.1, take).said if isinstance(said, SettingsChanged)]
        for take in (False, True)
    )
    assert describe(kept.step, kept.changes).splitlines() == [
        "settings differ from those that step 4 was trained with",
        "  the old values stay in force; add --take-new-settings to train on with the new ones:",
        "    scheduler.T_max was 4 and is 10",
        "  the new values are in force, since a checkpoint does not restore them; to undo that, change them back:",
        "    the command line was `... --steps 4` and is `... --steps 10`",
        "    loader.batch_size was 1 and is 2",
        "    the number of samples in `loader` was 4 and is 10",
        "    the number of batches in `loader` was 4 and is 5",
        "    the data of `loader` changed",
    ]
    assert "    optimizer.param_groups.0.lr at this step was 0 and is 0.0654508" in describe(4, taken.changes)


@pytest.mark.parametrize("name", ["LambdaLR", "LambdaLR of a partial"])
def test_a_captured_length_is_in_force_without_the_flag_and_is_said_to_be(tmp_path, name):
    second = Launch(Launch(tmp_path, of(name, 6)).train(4).save(), of(name, 15))
    assert second.changes == {"scheduler.lr_lambdas.total": ("6", "15", "script")}
    assert second.train(7).save().rates[1:] == Launch(tmp_path, of(name, 15)).train(7).rates[5:]
    assert not Launch(second, of(name, 15)).changes


def test_a_function_is_followed_into_the_arguments_that_it_reads_and_is_not_called(tmp_path):
    def schedule(steps, other):
        arguments = argparse.Namespace(steps=steps, other=other)
        return lambda o: lrs.LambdaLR(o, lambda step: asked.put(step) or 1 / arguments.steps)

    asked = queue.SimpleQueue()
    first = Launch(tmp_path, schedule(2, 0)).train(1).save()
    assert Launch(first, schedule(3, 1)).changes == {"scheduler.lr_lambdas.arguments.steps": ("2", "3", "script")}
    assert asked.qsize() == 6  # by torch, for two groups: as each scheduler is made, and in the one step
    assert any("code" in name for name in Launch(first, lambda o: lrs.LambdaLR(o, lambda step: 0.5)).changes)


def test_another_kind_of_schedule_is_run_to_the_step(tmp_path):
    first = Launch(tmp_path, of("StepLR", 6)).train(5).save()
    for name in ("LambdaLR", "SequentialLR"):
        assert Launch(first, of(name, 9), take=True).train(8).rates == Launch(tmp_path, of(name, 9)).train(8).rates[5:]


@pytest.mark.parametrize("recorded", [True, False], ids=["recorded", "described"])
def test_reductions_on_plateaus_are_kept(tmp_path, unrecorded, recorded):
    first = Launch(tmp_path, plateau)
    first = first.train(6).save() if recorded else unrecorded(first, 6, described=True)
    assert first.lr == 0.025 and not Launch(first, plateau).changes and not Launch(first, plateau, take=True).changes
    assert Launch(first, plateau, 0.3).lr == 0.025
    second = Launch(first, functools.partial(plateau, factor=0.1), 0.3, take=True)
    assert second.schedulers[0].get_last_lr() == [0.075, 0.075 / 4] and second.schedulers[0].num_bad_epochs == 1
    assert second.train(7).save().lr == pytest.approx(0.0075)
    assert Launch(second, functools.partial(plateau, factor=0.1), 0.3, take=True).lr == second.lr
    assert Launch(first, functools.partial(plateau, min_lr=0.005), 0.01, take=True).lr == 0.005


def test_a_plateau_of_the_release_takes_a_new_rate_only_where_its_reductions_can_be_told(tmp_path, unrecorded):
    assert Launch(unrecorded(Launch(tmp_path, plateau), 2), plateau, 0.3, take=True).lr == 0.3
    first = unrecorded(Launch(tmp_path, plateau), 6)
    assert not Launch(first, plateau, take=True).changes
    second = Launch(first, functools.partial(plateau, patience=4), take=True)
    assert (second.lr, second.schedulers[0].patience) == (0.025, 4)
    with pytest.raises(UsageError, match="did not record its first learning rate"):
        Launch(first, plateau, 0.3, take=True)
    assert Launch(Launch(first, plateau, 0.3).train(7).save(), plateau, 0.3, take=True).lr == 0.15


def test_values_of_the_release_that_may_be_progress_stay_and_that_is_said(tmp_path, unrecorded):
    def more(clip, interval):
        return {"state": {"tokens": 0, "clip": clip}, "scaler": torch.amp.GradScaler("cpu", growth_interval=interval)}

    old, new = more(1, 100), more(2, 50)
    first = unrecorded(Launch(tmp_path, more=old), 2, after=lambda _: old["state"].update(tokens=7))
    told = Launch(first, more=new, take=True).changes
    assert told == {"state.clip": ("1", "2", "progress"), "scaler.growth_interval": ("100", "50", "taken")}
    assert new["state"] == {"tokens": 7, "clip": 1}


def test_reductions_are_kept_beside_a_schedule(tmp_path):
    def both(gamma):
        return lambda optimizer: [lrs.ExponentialLR(optimizer, gamma), plateau(optimizer)]

    second = Launch(Launch(tmp_path, both(0.9)).train(6).save(), both(0.8), 0.3, take=True)
    assert second.train(9).lr == pytest.approx(Launch(tmp_path, both(0.8), 0.3).train(9).lr, rel=1e-12)


def test_a_warm_up_that_the_script_steps_before_another_scheduler(tmp_path):
    def schedule(warm, length):
        return lambda o: [lrs.LinearLR(o, 0.1, total_iters=warm), lrs.CosineAnnealingLR(o, length, 1e-3)]

    def either(launch):
        launch.schedulers[launch.guard.step >= 2].step()

    first = Launch(tmp_path, schedule(2, 6)).train(6, either).save()
    wanted = Launch(tmp_path, schedule(2, 12), 0.3).train(9, either).rates
    assert Launch(first, schedule(2, 12), 0.3, take=True).train(9, either).rates == wanted[6:]
    with pytest.raises(UsageError, match="steps it only at times"):
        Launch(first, schedule(4, 6), take=True)


def test_a_rate_that_the_script_sets_or_halves_by_hand(tmp_path):
    def halve(launch):
        launch.optimizer.param_groups[0]["lr"] /= 2
        launch.optimizer.param_groups[0]["weight_decay"] += 1

    first = Launch(tmp_path, weight_decay=0.0).train(3, halve).save()
    assert not Launch(first, weight_decay=0.0).changes
    (told,) = (said for said in Launch(first, lr=0.4, weight_decay=0.0).said if isinstance(said, SettingsChanged))
    assert "the script had set it to 0.0125, and a value that it sets again is in force" in str(told.changes[0])
    second = Launch(first, lr=0.4, weight_decay=0.5, take=True)
    assert second.train(4, halve).rates == [[(0.05, (0.9, 0.999), None, 3.0), (0.1, (0.9, 0.999), None, 0.5)]]
    assert second.changes["optimizer.param_groups.0.weight_decay"] == ("0.0", "0.5", "progress")


def test_a_scheduler_that_is_made_after_protect_starts_from_the_new_rate(tmp_path):
    first = Launch(tmp_path)
    first.schedulers = [lrs.LambdaLR(first.optimizer, closure(4))]
    second = Launch(first.train(4).save(), lr=0.2, take=True)
    lrs.LambdaLR(second.optimizer, closure(4), last_epoch=3)
    assert second.lr == 0.1


def test_a_guess_at_an_unrecorded_rate_is_dropped_once_the_script_is_seen_to_set_it(tmp_path, unrecorded):
    def by_hand(launch):
        launch.optimizer.param_groups[0]["lr"] = 1 / (20 + launch.guard.step)

    second = Launch(unrecorded(Launch(tmp_path), 2, after=by_hand))
    assert list(second.changes) == ["optimizer.param_groups.0.lr"]
    assert not Launch(second.train(3, by_hand).save()).changes


def test_a_rate_that_the_release_ignored_is_still_taken(tmp_path, unrecorded):
    first = unrecorded(Launch(tmp_path), 2)
    first.identity = Launch(tmp_path, lr=0.3).identity  # it had been relaunched with that
    second = Launch(first, lr=0.3).train(3).save()
    assert second.lr == 0.1 and Launch(second, lr=0.3).changes == second.changes != {}
    assert Launch(first, lr=0.3, take=True).lr == Launch(second, lr=0.3, take=True).lr == 0.3


@pytest.mark.parametrize("schedule", [None, plateau, of("CosineAnnealingLR", 9)])
def test_a_tensor_rate_keeps_its_identity(tmp_path, schedule):
    options = {"tensor": True, "foreach": False}
    first, rates = Launch(tmp_path, schedule, **options).train(4).save(), []

    def note(optimizer):
        rates.extend(group["lr"] for group in optimizer.param_groups)
        return schedule(optimizer) if schedule else []

    second = Launch(first, note, 0.4, take=True, **options).train(7)
    assert second.rates == Launch(tmp_path, schedule, 0.4, **options).train(7).rates[4:]
    assert all(group["lr"] is rate for group, rate in zip(second.optimizer.param_groups, rates, strict=True))


def test_plain_values_and_the_scaler(tmp_path):
    def more(clip, interval, start, **added):
        state = {"tokens": start, "began": time.time(), "id": f"run-{time.time_ns()}", "sizes": [clip], **added}
        scaler = torch.amp.GradScaler("cpu", 2.0 ** (8 + start), growth_interval=interval)
        return {"state": state, "args": argparse.Namespace(clip=clip, api_key=f"key{clip}"), "scaler": scaler}

    def count(launch):
        old["state"]["tokens"] += 5
        old["scaler"].scale(torch.ones(()))
        old["scaler"].update(4.0)

    first = Launch(tmp_path, more=(old := more(1, 100, 0))).train(2, count).save()
    assert not Launch(first, more=more(1, 100, 0)).changes
    kept, new = more(2, 50, 1, added=True), more(2, 50, 1, added=True)
    Launch(first, more=kept).train(3)
    assert kept["state"] == old["state"] and kept["args"] == old["args"] and kept["scaler"].get_growth_interval() == 100
    second = Launch(first, more=new, take=True).train(3).save()
    assert second.changes == {
        "state.tokens": ("0", "1", "progress"),
        "state.sizes": ("[1]", "[2]", "taken"),
        "state.added": ("absent", "True", "taken"),
        "args.clip": ("1", "2", "taken"),
        "args.api_key": ("<hidden>", "<hidden>", "taken"),
        "scaler.scale": ("256.0", "512.0", "progress"),
        "scaler.growth_interval": ("100", "50", "taken"),
    }
    assert new["state"] == {**old["state"], "sizes": [2], "added": True} and new["args"].clip == 2
    assert (new["scaler"].get_scale(), new["scaler"].get_growth_interval()) == (4.0, 50)
    assert not Launch(second, more=more(2, 50, 1, added=True)).changes


def test_a_script_that_loads_its_own_checkpoint_first_has_changed_nothing(tmp_path):
    first = Launch(tmp_path, of("SequentialLR", 9)).train(2)
    own = first.optimizer.state_dict()["param_groups"], first.schedulers[0].state_dict()

    def loading(length):
        def schedule(optimizer):
            scheduler = sequential(optimizer, length)
            optimizer.load_state_dict({"state": {}, "param_groups": own[0]})
            scheduler.load_state_dict(own[1])
            return scheduler

        return schedule

    first.train(5).save()
    assert not Launch(first, loading(9)).changes and not Launch(first, loading(9), take=True).changes


class OwnScheduler:
    def __init__(self, optimizer, length):
        self.optimizer, self.length = optimizer, length

    def step(self):
        pass

    def state_dict(self):
        return {"length": self.length}

    def load_state_dict(self, state):
        self.length = state["length"]


def fractions(launch):
    launch.schedulers[0].step(launch.guard.step / 4)


@pytest.mark.parametrize(
    ("old", "after", "new", "reason"),
    [
        ({}, None, {"amsgrad": True}, "needs other state"),
        ({"kind": torch.optim.RMSprop}, None, {"kind": torch.optim.RMSprop, "momentum": 0.9}, "needs other state"),
        ({"kind": torch.optim.SGD}, None, {}, "that of SGD"),
        ({"schedule": plateau}, None, {"schedule": functools.partial(plateau, mode="max")}, "other mode"),
        ({"schedule": plateau}, None, {"schedule": of("StepLR", 6)}, "says nothing of the new"),
        ({"schedule": lambda o: OwnScheduler(o, 4)}, None, {"schedule": lambda o: OwnScheduler(o, 9)}, "no torch"),
        (
            {"schedule": of("CosineAnnealingWarmRestarts", 6)},
            fractions,
            {"schedule": of("CosineAnnealingWarmRestarts", 9)},
            "passes it an epoch",
        ),
        (
            {"schedule": lambda o: [lrs.CosineAnnealingLR(o, 4), plateau(o)]},
            None,
            {"schedule": lambda o: [lrs.CosineAnnealingLR(o, 9), plateau(o)]},
            "is at 0",
        ),
    ],
)
def test_what_cannot_be_done_right_is_refused(tmp_path, old, after, new, reason):
    first = Launch(tmp_path, **old).train(4, after or Launch.step_all).save()
    with pytest.raises(UsageError, match=f"--take-new-settings cannot be applied.*{reason}"):
        Launch(first, take=True, **new)
    assert Launch(first, take=True, **old, weight_decay=0.3).optimizer.param_groups[1]["weight_decay"] == 0.3


@pytest.mark.parametrize(
    ("new", "inputs", "alarm", "outcome"),
    [
        ({"lr": 0.2, "take": True}, 1.0, False, "matched"),
        ({"lr": 0.2, "take": True}, 2.0, True, None),
        ({"command": ("b",), "take": True}, 2.0, False, "the settings changed"),
        ({"command": ("b",)}, 2.0, True, None),
        ({"take": True}, 2.0, True, None),
    ],
)
def test_the_witness_excuses_only_what_the_user_asked_for(tmp_path, monkeypatch, new, inputs, alarm, outcome):
    first, alarms = Launch(tmp_path, command=("a",)).train(2), []
    first.model(torch.ones(2))
    monkeypatch.setattr("safelaunch.handlers.resume.resume_check.not_exact", lambda *a, **k: alarms.append(a))
    second = Launch(first.save(), **{"command": ("a",), **new}).train(3, inputs=inputs)
    checks = [said for said in second.said if isinstance(said, m.Checked)]
    assert bool(alarms) == alarm and (outcome is None or checks[-1].outcome == outcome)
    recovery = functools.reduce(with_check, checks, Recovery(2, 2, 0, "", True, ()))
    assert alarm or (recovery.exact, recovery.check) == (False, "the settings changed")


@pytest.mark.parametrize(
    "words",
    [
        ["--hf-token", "S3CRET"],
        ["--api_key=S3CRET and more"],
        ["--db.password", "-S3CRET"],
        ["+logger.wandbApiKey=S3CRET"],
        ["--data", "https://me:S3CRET@example.invalid/x"],
        ["--data", "https://example.invalid/x?a=1&X-Amz-Signature=S3CRET&b=2"],
        ['{"lr": 1, "auth": {"token": "S3CRET \\" S3CRET"}}'],
        ["--header", "Authorization: Bearer S3CRET"],
        ["hf_S3CRET" + "a" * 30],
    ],
)
def test_secrets_are_not_recorded(words):
    assert "S3CRET" not in " ".join(found := command_line.recorded(["train.py", *words, "--lr", "1"]))
    assert found[-2:] == ("--lr", "1") and "<hidden>" in " ".join(found)


def test_other_text_stays_as_it_is_and_is_bounded():
    words = ("train.py", "--max-tokens", "007", "--pad_token", "<pad>", "--tokenizer=a b", "1e-3", "\udcff\n$(x)", "")
    assert command_line.recorded(words) == words
    first, second = (command_line.recorded([f"file-{n}" for n in range(count)]) for count in (9000, 9001))
    assert first != second and len(" ".join(first)) < 9000
    old, new = command_line.differences(*(["x", "{" + "a" * 500 + str(n) + "}"] for n in (1, 2)))
    assert old.endswith("a1}'`") and new.endswith("a2}'`") and len(old) < 80


def test_a_commit_carries_little(tmp_path):
    more = {"table": {"words": {str(n): math.pi * n for n in range(5000)}}}
    assert len(Launch(tmp_path, of("SequentialLR", 9), more=more).guard._settings.record) < 1500


def test_odd_values_are_no_settings_and_stop_nothing(tmp_path):
    def more(clip):
        return {"state": {"type": numpy.dtype("f4"), "seen": collections.Counter({"a": 10**12, 1: 0.5}), "clip": clip}}

    assert list(Launch(Launch(tmp_path, more=more(1)).train(1).save(), more=more(2)).changes) == ["state.clip"]


def test_a_rank_that_stands_on_another_s_record_takes_the_same_rate_and_says_nothing(tmp_path):
    first = Launch(tmp_path, of("ExponentialLR", 6)).train(3).save()
    old, new = (Launch(first, of("ExponentialLR", 9), take=True, rank=rank) for rank in (0, 1))
    assert old.lr == new.lr != first.lr and old.changes and not new.changes
