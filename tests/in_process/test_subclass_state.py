"""What a subclass of Trainer changes as it trains is saved, and what it was built with is not."""

from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from safelaunch.handlers.integrations.transformers import subclass_state
from safelaunch.handlers.integrations.transformers.subclass_state import SubclassState


class Base:
    __module__ = "transformers.trainer"

    def __init__(self):
        self.model = self.model_wrapped = torch.nn.Linear(2, 2)
        self.args = self.optimizer = self.lr_scheduler = None
        self.current_flos = 0


class Meter:
    total = 0.0


class Tuner(Base):
    def __init__(self, beta):
        super().__init__()
        self.beta, self.tokens, self.meter, self.center = beta, 0, Meter(), torch.zeros(2)
        self.metrics = defaultdict(lambda: defaultdict(list))
        self.examples = list(range(100_000))
        self.teacher, self.head, self.criterion = torch.nn.Linear(2, 2), self.model, torch.nn.MSELoss()

    def step(self):
        self.current_flos += 1
        self.tokens += 5
        self.meter.total += 0.5
        self.center += 1
        self.metrics["train"]["accuracy"].append(0.25)
        self.latest = "made in training"


@pytest.fixture
def remarks(monkeypatch):
    made = []
    monkeypatch.setattr(subclass_state, "remark", made.append)
    return made


def test_changed_attributes_come_back_in_place_and_settings_stay_the_scripts(remarks):
    first, second = Tuner(beta=1), Tuner(beta=2)
    slots, meter = [SubclassState(first), SubclassState(second)], second.meter
    first.step()
    captured = slots[0].capture()
    assert set(captured) == {"tokens", "meter", "center", "metrics", "latest"}
    slots[1].reapply(SimpleNamespace(shared={"attributes": captured}))
    assert set(slots[1].capture()) == set(captured)
    second.step()
    assert (second.beta, second.tokens, meter.total, second.center.tolist()) == (2, 10, 1, [2, 2])
    assert second.metrics["train"] == {"accuracy": [0.25, 0.25]}
    assert second.metrics["eval"]["accuracy"] == []
    assert not remarks and slots[0].caveat() is None


def test_only_modules_with_tensors_of_their_own_are_protected():
    assert list(subclass_state.objects(Tuner(1))) == ["trainer.teacher"]


def test_a_change_that_cannot_be_saved_is_told_once_and_is_not_exact(remarks):
    tuner = Tuner(1)
    slot = SubclassState(tuner)
    for _ in range(2):
        tuner.examples.pop()
        slot.capture()
    assert len(remarks) == 1 and "Tuner changes `examples`" in remarks[0]
    assert "`examples`" in slot.caveat()
