"""The leader's waits and loops for snapshots and rescues, counted in lines of Python over a whole history."""

import sys
import threading
from collections import Counter
from pathlib import Path

import pytest

from safelaunch.launcher import saving
from safelaunch.launcher.saving.schedule import Interval

from .job import Setup, play

_FOLDER = str(Path(saving.__file__).parent)


def lines_run(layout, ranks):
    """By file. The ranks are on one node, which passes each message on by itself."""
    counts = Counter()

    def trace(frame, *_):
        if frame.f_code.co_filename.startswith(_FOLDER):
            counts[Path(frame.f_code.co_filename).name] += 1
            return trace
        return None

    before = sys.gettrace(), threading.gettrace()
    sys.settrace(trace)
    threading.settrace(trace)
    try:
        job = play(
            0, Setup(1, 1, ranks=ranks, layout=layout, steps=3, snapshot_every=Interval(steps=2)), lambda _: None
        )
    finally:
        sys.settrace(before[0])
        threading.settrace(before[1])
    assert job.truth.broken is None and job.truth.published
    return counts


@pytest.mark.parametrize("layout", ["sharded", "hybrid"])
def test_four_times_the_ranks_are_about_four_times_the_work(layout):
    few, many = lines_run(layout, 15), lines_run(layout, 60)
    assert {"periodic.py", "rescue.py", "digests.py", "coverage.py"} <= few.keys()
    # A wait for the slowest of more ranks sees a few more events. One that went through all ranks at each would be 16.
    assert {name: count / few[name] for name, count in many.items() if count > 6 * few[name]} == {}
