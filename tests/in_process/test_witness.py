"""A resume checks itself against what the step after the saved commit had seen."""

import copy
import pickle
import random

import pytest
import torch
from support.in_process_job import InProcessJob
from torch import nn

from safelaunch import messages as m
from safelaunch.handlers.control import remarks


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1)

    def forward(self, *, batch):
        return self.layer(batch["x"])


@pytest.fixture
def findings(monkeypatch):
    monkeypatch.setattr(remarks, "_remarks", set())
    return remarks._remarks


def resume(directory, before, after, model=lambda: nn.Linear(2, 1)):
    """`before` is what follows the saved commit, and `after` what follows the resume. Returns the check's outcomes."""
    job, first, second = InProcessJob(directory), model(), model()
    job.protect(model=first).commit()
    before(first)
    again = InProcessJob(directory, job.save())
    guard = again.protect(model=second)
    after(second)
    guard.commit()
    return [message.outcome for message in again.ranks[0].said if isinstance(message, m.Checked)]


def step(model):
    model(torch.randn(2)).backward()


def evaluate_then_step(model):
    with torch.no_grad():
        model(torch.ones(2))
    step(model)


def try_out_then_step(model):
    model(torch.ones(2))
    step(model)


def overwrite_the_input(model):
    model(x := torch.randn(2)).backward()
    x.zero_()


@pytest.mark.parametrize(
    ("before", "after"),
    [(step, step), (evaluate_then_step, step), (step, try_out_then_step), (overwrite_the_input, step)],
)
def test_the_same_step_matches(tmp_path, findings, before, after):
    assert (resume(tmp_path, before, after), findings) == (["matched"], set())


@pytest.mark.parametrize(
    ("after", "said"),
    [
        (lambda model: model(torch.randn(2) + 1), "other values in input 0 (float32 [2])"),
        (lambda model: model(torch.randn(2)[None]), "other inputs (float32 [1, 2], for float32 [2])"),
        (lambda model: (random.random(), step(model)), "another state of the generator of Python"),
    ],
)
def test_a_difference_is_named(tmp_path, findings, after, said):
    assert resume(tmp_path, step, after) == []
    assert findings == {f"the resume is not exact: step 2 on rank 0 got {said}"}


def test_a_batch_too_many_is_not_taken_for_a_try(tmp_path, findings):
    resume(tmp_path, step, lambda model: (model(torch.ones(2)).backward(), step(model)))
    assert len(findings) == 1


def test_keyword_arguments_count(tmp_path, findings):
    def call(label):
        return lambda model: model(batch={"x": torch.ones(2), "y": torch.tensor(label)})

    resume(tmp_path, call(1), call(2), Keywords)
    assert ["other values in input 1" in text for text in findings] == [True]


def test_without_a_witness_it_says_so(tmp_path, findings):
    assert (resume(tmp_path, lambda model: None, step), findings) == (["no witness"], set())


@pytest.mark.filterwarnings("error:Using `torch.compile")
def test_watching_changes_neither_the_module_nor_its_compilation(tmp_path):
    graphs = []
    model = nn.Linear(2, 1)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    vars(model).pop("_compile_kwargs", None)  # Lightning, once another test has imported it, leaves the lambda there
    guard = InProcessJob(tmp_path).protect(model=compiled)
    for _ in range(3):
        assert b"safelaunch" not in pickle.dumps(copy.deepcopy(model))
        step(compiled)
        guard.commit()
    assert len(graphs) == 1


def test_a_batch_drawn_ahead_is_noticed_without_a_witness(tmp_path, findings):
    def train(job, steps):
        guard = job.protect(model=(model := nn.Linear(2, 1)))
        x = torch.randn(2)
        for _ in range(steps):
            model(x).backward()
            x = torch.randn(2)
            guard.commit()

    train(job := InProcessJob(tmp_path), 3)
    assert not findings
    train(InProcessJob(tmp_path, job.save()), 1)
    assert ["drew as it set up" in text for text in findings] == [True]
