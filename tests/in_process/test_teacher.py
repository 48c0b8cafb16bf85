"""When the template gets a lesson, and when there are standbys."""

import math
from types import SimpleNamespace

import pytest

from safelaunch.errors import UsageError
from safelaunch.launcher.node.teacher import Teacher, standby_delay
from safelaunch.lessons import AFTER_VARIABLE, Imported, Learn


@pytest.mark.parametrize(("after", "delays"), [("", [10, 0]), ("2.5", [2.5, 0]), ("never", [math.inf] * 2)])
def test_the_variable_puts_off_lessons_and_standbys_or_turns_both_off(monkeypatch, after, delays):
    monkeypatch.setenv(AFTER_VARIABLE, after)
    assert [standby_delay(restarts) for restarts in range(2)] == delays

    timers, lessons = [], []
    teacher = Teacher(SimpleNamespace(now=float, later=lambda *timer: timers.append(timer)), lessons.append, list)
    teacher.hear(0, 2, Imported({"alike": "1", "unlike": "2", "on_one_rank": "3"}, ("RANK",)))
    teacher.hear(1, 2, Imported({"alike": "1", "unlike": "4"}, ()))
    assert not timers
    teacher.expect_restart()
    assert [seconds for seconds, _ in timers] == ([] if after == "never" else delays[:1])
    for _, begin in timers:
        begin()
        assert lessons == [Learn({"alike": "1"}, ("RANK",))]


@pytest.mark.parametrize("after", ["-1", "nan", "soon"])
def test_a_bad_value_is_refused(monkeypatch, after):
    monkeypatch.setenv(AFTER_VARIABLE, after)
    with pytest.raises(UsageError, match="a number of seconds or `never`"):
        standby_delay(1)
