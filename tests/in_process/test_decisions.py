"""The pure decisions: root cause, restart policy, and the sharing of a rescue."""

import os
import signal

import pytest

from safelaunch.journal import SLOTS, Journal, Record
from safelaunch.launcher.diagnosis.failures import Failure, Symptoms, judge
from safelaunch.launcher.diagnosis.report import Report, completed
from safelaunch.launcher.leader.policy import Circumstances, RestartPolicy
from safelaunch.launcher.saving.copies import Copies
from safelaunch.launcher.saving.coverage import share_out
from safelaunch.messages import Fault, Piece
from safelaunch.text import name_ranks

OWN = Fault("exception", "ValueError: real", "")
PEER = Fault("exception", "RuntimeError: Connection closed by peer", "", from_peer=True)


@pytest.mark.parametrize(
    ("ranks", "root", "victims", "others", "certain"),
    [
        ([{"failed_at": 1, "fault": PEER}, {"failed_at": 2, "exit_code": -9}], 1, [0], [], True),
        ([{"failed_at": 2, "fault": OWN}, {"failed_at": 1, "fault": OWN}], 1, [], [0], True),
        ([{"failed_at": 1, "fault": PEER}, {"handling": OWN}], 1, [0], [], True),
        ([{"failed_at": 2, "fault": OWN}, {"handling": OWN}], 0, [], [], True),
        ([{"failed_at": 1, "exit_code": -signal.SIGABRT}, {"failed_at": 2, "fault": OWN}], 1, [0], [], True),
        ([{"failed_at": 1, "fault": PEER}, {"failed_at": 2, "exit_code": -signal.SIGABRT}], 1, [0], [], False),
        ([{"failed_at": 1, "fault": PEER}, {"exit_code": 0}], 0, [], [], False),
    ],
)
def test_root_cause(ranks, root, victims, others, certain):
    verdict = judge([Symptoms(rank, "host", 1, **fields) for rank, fields in enumerate(ranks)], out_of_memory=False)
    assert (verdict.root_cause.rank, verdict.certain) == (root, certain)
    assert ([f.rank for f in verdict.victims], [f.rank for f in verdict.others]) == (victims, others)


def failure(step, message="ValueError: x", rank=0):
    return Failure(rank, "host", "exception", message, "", step, 1)


@pytest.mark.parametrize(
    ("max_restarts", "protected", "saved", "seconds", "restarts"),
    [
        (None, False, 0, 1, 0),
        (None, True, 5, 1, 3),
        (None, True, 0, 9999, 3),
        (None, True, 1, 600, 10),
        (None, True, 1000, 1, 10),
        (4, True, 1000, 9999, 4),
        (4, False, 0, 1, 4),
        (0, True, 5, 1, 0),
    ],
)
def test_budget(max_restarts, protected, saved, seconds, restarts):
    policy = RestartPolicy(max_restarts)
    decisions = [policy.decide(failure(step), protected, saved, seconds).restart for step in range(10)]
    assert decisions == [True] * restarts + [False] * (10 - restarts)


@pytest.mark.parametrize(
    ("failures", "goes_on"),
    [
        ([failure(7, f"OSError: at 0x{n}f, pid {n}", rank=n) for n in range(3)], False),
        ([failure(7), failure(9), failure(7), failure(7)], False),
        ([failure(7), failure(7), failure(8)], True),
        ([failure(7), failure(7), failure(7, "KeyError: y")], True),
        ([failure(None)] * 3, True),
    ],
)
def test_identical_failures(failures, goes_on):
    policy = RestartPolicy(99)
    assert [policy.decide(f, True, 0, 0).restart for f in failures] == [True] * (len(failures) - 1) + [goes_on]


LOST = Failure(0, "host", "node_lost", "its node is lost", "", 7, 1)


@pytest.mark.parametrize(
    ("max_restarts", "history", "outcome"),
    [
        (None, [("a", 1), ("a", 2), ("a", 3), ("b", 4), ("c", 5)], "rrerr"),
        (None, [("a", 1), ("b", 2), ("a", 3), ("a", 4)], "rrrx"),
        (None, [("a", 1), ("a", 1), ("b", 1)], "rex"),  # a bug: the third try fails without that node too
        (None, [("", 1), ("", 2), ("", 3)], "rrr"),  # every node fails
        (1, [("a", 1), ("a", 1)], "rx"),
    ],
)
def test_a_node_that_is_always_to_blame_leaves(max_restarts, history, outcome):
    """Each failure meets a new policy, as under a new leader."""
    budget, seen = None, ""
    for node, step in history:
        policy = RestartPolicy(max_restarts, budget)
        decision = policy.decide(failure(step), True, 0, 0, Circumstances(node, node, dispensable=True))
        budget, seen = policy.budget_now(), seen + ("e" if decision.evict else "r" if decision.restart else "x")
    assert seen == outcome


@pytest.mark.parametrize(("in_training", "restarts"), [(True, [True, True, False]), (False, [True] * 3)])
def test_a_lost_node_spends_no_budget_unless_one_step_keeps_taking_it(in_training, restarts):
    policy, where = RestartPolicy(0), Circumstances(gone=True, in_training=in_training)
    assert [policy.decide(LOST, True, 0, 0, where).restart for _ in range(3)] == restarts


def test_replicas_share_the_bytes_of_one_copy():
    def copies(key, nbytes, ranks):
        return Copies(Piece(key, "uint8", (nbytes,), (0,), (nbytes,), nbytes, 1), ranks, True)

    shared = [copies(f"w{n}", 10, (0, 1, 2)) for n in range(6)]
    shares = share_out([*shared, copies("own", 20, (0,))], {0: 0, 1: 0})
    assert {rank: sum(c.piece.nbytes for c in share) for rank, share in shares.items()} == {0: 40, 1: 40}


def test_a_torn_record_is_dropped_and_the_ones_before_it_stay():
    journal = Journal.create()
    for step in range(1, 7):
        journal.append(Record(0, step, step, 1, 0.0, b"", b"own" * (9 - step), b"", b"[]", b"", b"").pack())
    os.pwrite(journal.descriptors[1 + 5 % SLOTS], b"torn", 30)
    assert [(record.step, len(record.own)) for record in journal.records()] == [(3, 18), (4, 15), (5, 12)]
    journal.close()


def test_ranks_are_named_in_spans():
    assert (name_ranks([3]), name_ranks([7, 0, 2, 3, 4, 5, 6])) == ("rank 3", "ranks 0, 2-7")


def test_a_partial_report_keeps_its_root_cause_and_gains_the_ranks_that_it_left_out():
    def failed(rank, kind):
        return Failure(rank, f"host{rank}", kind, "", "", 3, 1)

    part = Report(0, failed(1, "exception"), (), (), {2: "all_reduce"}, restarted=True)
    own = Report(0, failed(0, "node_lost"), (failed(2, "exception"),), (failed(1, "node_lost"),), {3: "barrier"})
    whole = completed(part, own)
    assert whole.failures == (failed(1, "exception"), failed(0, "node_lost")) and whole.restarted
    assert whole.waiting == {2: "all_reduce", 3: "barrier"}
