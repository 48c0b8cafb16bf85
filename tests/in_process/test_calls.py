"""A saved call of `protect`, or a fit, goes back only to the same call."""

import dataclasses
import time

import pytest
import torch
from torch.utils.data import DataLoader, Subset

from safelaunch.errors import UsageError
from safelaunch.handlers import protect
from safelaunch.handlers.resume.calls import Identity, SavedCall, changes, choose
from safelaunch.handlers.resume.identity import identify


def call(name=None, lr=1, fold=None, line=1, hint=None, todo=None):
    def given(key, value):
        return {} if value is None else {key: str(value)}

    return Identity(name, given("lr", lr), given("fold", fold), given("todo", todo), given("arg", hint), "", (line,))


FOLDS = [(call(fold=0), "finished"), (call(fold=1), "training")]
TRIALS = [(call(lr=1), "finished"), (call(lr=2), "training")]
REFUSED = "refused"


@pytest.mark.parametrize(
    ("saved", "now", "relaunched", "chosen"),
    [
        (FOLDS, call(fold=0), False, 0),
        (FOLDS, call(fold=1), False, 1),
        (FOLDS, call(fold=1, lr=5), True, 1),
        (FOLDS, call(fold=2), False, REFUSED),
        (FOLDS[:1], call(fold=1), False, None),
        (FOLDS[:1], call(fold=1), True, None),
        ([(call(fold=0), "unknown")], call(fold=1), False, None),
        (TRIALS, call(lr=2), False, 1),
        (TRIALS, call(lr=3), False, REFUSED),
        (TRIALS[:1], call(lr=2), False, None),
        # One call resumes, whatever has changed.
        ([(call(), "training")], call(lr=2), False, 0),
        ([(call(), "unknown")], call(lr=2), False, 0),
        ([(call(), "finished")], call(lr=2), True, 0),
        ([(call(), "training")], dataclasses.replace(call(lr=2, line=9), source="edited"), True, 0),
        ([(call(), "training")], call(line=2), False, 0),
        ([(call(), "unknown")], call(line=2), False, REFUSED),
        # A loop over what is left to do.
        ([(call(fold=0, lr=1), "finished"), (call(fold=1, lr=2), "training")], call(fold=0, lr=2), False, 1),
        ([(call(fold=0, todo=3), "finished")], call(fold=0, lr=2, todo=2), False, None),
        # Calls that look alike.
        ([(call(line=1), "finished"), (call(line=2), "training")], call(line=2), False, 1),
        ([(call(hint=0), "finished"), (call(hint=1), "training")], call(hint=1), False, 1),
        ([(call(), "finished"), (call(), "training")], call(), False, REFUSED),
        ([(call(), "finished"), (call(), "training")], call("call-2"), True, 1),
        ([(call("a"), "finished"), (call("b"), "training")], call("b", lr=9), False, 1),
        ([(call("a"), "training")], call("b"), False, None),
    ],
)
def test_the_choice(saved, now, relaunched, chosen):
    saved = [SavedCall(number, *found) for number, found in enumerate(saved)]
    if chosen == REFUSED:
        with pytest.raises(UsageError, match=r'Name each call.*answer to "call-1"'):
            choose(now, saved, saved, relaunched)
    else:
        assert choose(now, saved, saved, relaunched) == (None if chosen is None else saved[chosen])


def test_a_description_has_settings_and_data_and_no_stamps():
    def describe(rate=0.1, indices=(0, 1, 2), width=2):
        model = torch.nn.Linear(width, 1)
        model.started, model.folder = time.time(), f"runs/{time.time_ns()}"
        loader = DataLoader(Subset(torch.arange(9), list(indices)))
        return identify(None, {"model": model, "optimizer": torch.optim.SGD(model.parameters(), rate), "data": loader})

    first, *others = describe(), describe(), describe(rate=0.2), describe(indices=(0, 1, 3)), describe(width=3)
    assert [changes(first, other).partition(";")[0] for other in others] == [
        "",
        "optimizer.param_groups.0.lr was 0.1 and is 0.2",
        "the data of `data` changed",
        "the shapes of `model` changed",
    ]


def test_the_name_is_a_string_and_leaves_the_keyword_free():
    assert protect("fold-1", name={}).step == 0
    with pytest.raises(TypeError, match=r"not a Linear; did you mean protect\(model=model\)"):
        protect(torch.nn.Linear(1, 1))
