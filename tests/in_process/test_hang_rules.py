"""When a job counts as hung, who is blamed, and who is a straggler."""

import pytest

from safelaunch.launcher.diagnosis import hangs
from safelaunch.launcher.diagnosis.hangs import Seen, Timeout, assess
from safelaunch.launcher.diagnosis.stragglers import Stragglers
from safelaunch.messages import Collective, Fault, Pulse


def waiting(name="all_reduce", number=7, timeout=1e9, **fields):
    return {"pulse": Pulse(0, 5, 9, name, collective=Collective(name, "0", number, "", timeout), **fields)}


def working(**fields):
    return {"pulse": Pulse(0, 5, 9, **fields)}


def ahead(timeout=1e9, number=7):
    return working(collective=Collective("all_reduce", "0", number, "", timeout))


IN_A_PAIR = {"pulse": Pulse(0, 5, 9, "all_reduce", collective=Collective("all_reduce", "1", 7, "", 600))}
IN_A_BARE_WAIT, ENDED = working(waiting_in="Work.wait"), {**working(), "ended": True}
AUTO, ERROR = Timeout(auto=True), Fault("exception", "KeyError", "")


@pytest.mark.parametrize(
    ("ranks", "timeout", "longest_pause", "warns_at", "ends_at"),
    [
        ([waiting(timeout=1800), working()], AUTO, 1, 60, 1800),
        ([waiting(timeout=4500), working()], AUTO, 1, 60, 4500),
        ([waiting(), working(loading=True)], AUTO, 200, 1000, 4000),
        ([waiting("send", 0), waiting("recv", 0, handling=ERROR)], AUTO, 1, 60, None),
        ([waiting(), working(in_long_section=True)], Timeout(5), 1, None, None),
        ([waiting(timeout=600), working(in_long_section=True)], Timeout(), 1, None, 600),
        ([waiting(), working()], Timeout(), 1, None, None),
        ([waiting(), working()], Timeout(30), 200, None, 30),
        ([waiting(), {**working(), "stopped": True, "silent": True}], AUTO, 1, None, 60),
        ([waiting(), {**working(), "ended": True}], AUTO, 200, None, 10),
        ([waiting(), waiting("barrier")], AUTO, 200, None, 10),
        ([waiting(timeout=600), waiting(timeout=600)], AUTO, 1, 60, 600),
        ([waiting(), waiting("barrier", handling=ERROR)], Timeout(), 1, None, 3),
        ([waiting(), waiting(handling=ERROR)], Timeout(), 1, None, None),
        ([working(), waiting("barrier", handling=ERROR)], Timeout(), 1, None, None),
        ([ahead(timeout=600), working(), ENDED], AUTO, 1, 60, 600),
        ([ahead(timeout=600, number=0), working()], AUTO, 1, 60, None),
        ([IN_A_PAIR, IN_A_PAIR, ENDED], AUTO, 1, 60, 600),
        ([IN_A_BARE_WAIT, IN_A_BARE_WAIT, ENDED], AUTO, 1, 60, None),
        ([IN_A_BARE_WAIT, ENDED], AUTO, 1, None, 10),
        ([waiting("send 0->1", 0), waiting("recv 1<-0", 0), ENDED], AUTO, 1, 60, None),
        ([waiting("batch_isend_irecv", 0, 600), waiting("batch_isend_irecv", 0, 600), ENDED], AUTO, 1, 60, 600),
        ([{**working(on_nccl=True), "silent": True}] * 2, AUTO, 1, 60, 960),
        ([{**working(on_nccl=True), "silent": True}, working(on_nccl=True)], AUTO, 1, 60, None),
        ([{**working(), "silent": True}] * 2, AUTO, 1, 60, None),
        ([working(), working()], AUTO, 1, 60, None),
        ([working(loading=True)], AUTO, 1, 60, 1800),
        ([{"pulse": Pulse(0, 1000, 4, trained=False)}], Timeout(5), 0, None, None),
    ],
)
def test_the_rule(ranks, timeout, longest_pause, warns_at, ends_at):
    first = {}
    for seconds in range(5000):
        seen = [Seen(rank, quiet_for=seconds, **fields) for rank, fields in enumerate(ranks)]
        if (finding := assess(seen, timeout, longest_pause)) is not None:
            first.setdefault(finding.fatal, seconds)
    assert (first.get(False), first.get(True)) == (warns_at, ends_at)


def test_a_rank_that_has_begun_the_collective_is_not_the_culprit():
    ranks = [Seen(0, quiet_for=9, **ahead()), Seen(1, quiet_for=5, **working())]
    assert assess(ranks, Timeout(5), 0).rank == 1


@pytest.mark.parametrize(
    ("others", "unheard_for", "culprit"),
    [
        ([waiting(), working()], 2, 2),
        ([waiting(), waiting("barrier")], 2, 2),
        ([waiting(), waiting()], 2, 0),
        ([waiting(), working()], 30, 0),  # its last pulse is from a collective that has ended since
    ],
)
def test_a_rank_that_falls_silent_as_it_waits_is_blamed_last(others, unheard_for, culprit):
    ranks = [Seen(0, quiet_for=30, silent=True, unheard_for=unheard_for, **waiting())]
    ranks += [Seen(rank, quiet_for=30, **fields) for rank, fields in enumerate(others, 1)]
    assert assess(ranks, Timeout(30), 0).rank == culprit


def test_progress_on_one_rank_is_progress():
    ranks = [Seen(0, quiet_for=0, **working()), Seen(1, quiet_for=hangs.LOADER_SECONDS, **waiting())]
    assert assess(ranks, Timeout(5), 0) is None


def test_ranks_that_take_turns_and_one_long_pause_are_no_stragglers():
    def found(late_at):
        stragglers = Stragglers()
        samples = [
            {r: Pulse(0, step, 0, None if r == late else "backward") for r in range(3)} for step, late in late_at
        ]
        return [result for pulses in samples if (result := stragglers.observe(pulses))]

    assert found([(step, 2) for step in range(12)]) == [(2, 1.0)]
    assert found([(step, step % 3) for step in range(48)]) == []
    assert found([(0, 0)] * 100 + [(step, None) for step in range(1, 48)]) == []
