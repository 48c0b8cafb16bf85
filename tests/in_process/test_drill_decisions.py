"""Where a drill plants its faults, and what it makes of its runs."""

import dataclasses

import pytest

from safelaunch.drill import IMPORTS, Entry, Part, PlantedFault, Step
from safelaunch.launcher.tools import comparison, drill_plan
from safelaunch.launcher.tools.comparison import References


def commits(steps, epoch_steps=4, validation_before=(), usual=0):
    return [
        Entry(
            "step",
            step,
            0,
            step,
            epoch=(step - 1) // epoch_steps,
            epoch_steps=epoch_steps,
            evaluations=usual + (step in validation_before),
            backward=True,
        )
        for step in range(1, steps + 1)
    ]


def spots(steps, cut_short=True):
    planned, missed = drill_plan.plan(steps, drill_plan.PLACES, "exception", cut_short)
    found = [(each.place, each.fault.after.number, each.fault.mid_step) for each in planned]
    return found, {each.place: each.reason for each in missed}


@pytest.mark.parametrize("teacher_passes", [0, 1])
def test_faults_fall_on_both_sides_of_an_edge_and_of_a_validation(teacher_passes):
    found, missed = spots(commits(10, validation_before={7}, usual=teacher_passes))
    edges = [("epoch", 4, False), ("epoch", 4, True), ("validation", 6, True), ("validation", 7, False)]
    assert found == [("mid-step", 3, True), *edges] and not missed


def test_the_steps_that_it_asks_for_reach_what_it_missed():
    missed = spots(commits(10, 30, {31}))[1]
    assert missed.keys() == {"epoch", "validation"} and all("--steps=62 " in reason for reason in missed.values())
    assert not spots(commits(62, 30, {31}))[1]
    assert "--steps" not in str(spots(commits(10, 30), cut_short=False)[1])


def test_no_fault_follows_the_last_step():
    assert max(step for _, step, _ in spots(commits(5, validation_before={5}))[0]) == 4


def test_faults_share_a_run_only_with_a_commit_between_them():
    first, same, later = (PlantedFault("exception", Step(0, n), mid) for n, mid in ((4, False), (4, True), (5, False)))
    assert drill_plan.share_runs([later, same, first]) == [[first, later], [same]]


def step(number, weight="w", timer="t"):
    parts = {"model.w": Part("model", weight, tensor=True, weight=True), "state.timer.s": Part("state", timer)}
    return Entry("step", 0, 0, number, parts)


def timed(*entries):
    return [dataclasses.replace(entry, time=float(number)) for number, entry in enumerate(entries)]


CALM = timed(*map(step, (1, 2, 3, 4)))
STRUCK = (step(1), step(2), Entry("fault", 0, 0, 2), Entry("start", 0, 0))


def judge(*after, baseline=CALM, ignored=()):
    (found,) = comparison.judge(
        [PlantedFault("exception", Step(0, 2))], References(baseline, CALM, ignored), timed(*after)
    )
    return found.verdict, found.weights_match, found.steps_lost


@pytest.mark.parametrize(
    ("resumed", "wanted"),
    [
        ([step(3), step(4)], ("exact", True, 0)),
        ([step(2), step(3), step(4)], ("exact", True, 1)),
        ([step(3), step(4, timer="other")], ("inexact", True, 0)),
        ([step(3), step(4, weight="other")], ("inexact", False, 0)),
        ([step(3)], ("inexact", False, 0)),
        ([step(4)], ("inexact", True, 0)),
        ([], ("inexact", False, None)),
        ([step(1), step(2), step(3), step(4)], ("failed", None, 2)),
    ],
)
def test_verdicts(resumed, wanted):
    assert judge(*STRUCK, *resumed) == wanted


def test_a_resume_that_matches_only_the_agents_own_run_is_not_exact():
    stock = timed(step(1), step(2), step(3), step(4, weight="other"))
    assert judge(*STRUCK, step(3), step(4), baseline=stock) == ("inexact", False, 0)


def test_a_library_from_another_file_is_a_change():
    stock, ours = ([*CALM, Entry("imports", 9, 0, 0, {"lib": Part(IMPORTS, file)})] for file in ("a.py", "b.py"))
    found = comparison.judge_launcher(References(stock, ours), ours)
    assert (found.verdict, found.detail) == ("inexact", "lib is imported from b.py, and under torchrun from a.py")


@pytest.mark.parametrize(("key", "known"), [("state", 1), ("timer", 1), ("state.timer.s", 1), ("state.tim", 0)])
def test_a_key_names_whole_pieces(key, known):
    ignored = comparison.named_by(key, CALM)
    assert ignored == ({"state.timer.s"} if known else set())
    assert judge(*STRUCK, step(3), step(4, timer="other"), ignored=ignored)[0] == ("exact" if known else "inexact")
