"""Each kind of hang gets its rank and its function, and a healthy job is left alone."""

import os
import signal

import pytest
from harness import Job, fault, in_turn, launch, train, training_arguments, write_script

from safelaunch.launcher import hangs
from safelaunch.launcher.hangs import Seen, Timeout, assess
from safelaunch.launcher.stragglers import Stragglers
from safelaunch.messages import Collective, Fault, Pulse

SAID = {
    "sleeps": "rank 1 is stuck; ranks 0, 2 wait in all_reduce",
    "spins": "rank 1 is stuck",
    "holds_the_gil": "rank 1 does not answer, and probably holds the GIL",
    "is_stopped": "rank 1 is stopped by a signal",
    "saves_alone": "rank 1 waits in barrier, which does not match the others; ranks 0, 2 wait in all_reduce",
    "leaves": "rank 1 exited with status 0",
}


def test_each_hang_names_its_culprit_and_resumes_exactly(tmp_path, undisturbed):
    config = {"ranks": 3, "loader": {"num_workers": 1}}
    faults = [fault(kind, 1, step) for step, kind in enumerate(SAID, 2)]
    faults = in_turn(*faults, fault("sleeps", 2, where="before_init"), fault("sleeps", 0, where="loader"))
    result = train(tmp_path, flags=["--hang-timeout=4s", "--max-restarts=9"], faults=faults, **config).succeeded()

    assert result.finals() == undisturbed(**config)
    causes = [result.report(attempt)["root_cause"] for attempt in range(len(faults))]
    for cause, planted in zip(causes, faults, strict=True):
        assert (cause["kind"], cause["rank"]) == ("hang", planted["rank"]), cause
        culprit = cause["traceback"].split("\nrank")[0]
        assert planted["kind"] == "leaves" or f" in {planted['kind']}\n" in culprit + "\n", cause
    assert [cause["message"].startswith(said) for cause, said in zip(causes, SAID.values(), strict=False)] == [True] * 6
    assert causes[0]["traceback"].count("ranks 0, 2:\n") == 1
    assert "ranks 0-1 wait in init_process_group" in causes[-2]["message"]
    assert "waits for a loader worker" in causes[-1]["message"] and " in __getitem__" in causes[-1]["traceback"]
    assert all(result.report(attempt)["recovery"]["steps_lost"] == 0 for attempt in range(len(faults)))


def test_an_exception_that_waits_in_a_collective_is_the_root_cause_whatever_the_timeout(tmp_path, undisturbed):
    result = train(tmp_path, flags=["--hang-timeout=off"], faults=[fault("cleans_up", 1, 6)]).succeeded()
    assert result.finals() == undisturbed()
    cause = result.report()["root_cause"]
    assert (cause["rank"], cause["kind"], cause["message"]) == (1, "exception", "KeyError: 'behind the barrier'")
    assert result.stderr.count("KeyError: 'behind the barrier'") == 1


def test_the_groups_own_timeout_blames_the_rank_that_never_came(tmp_path):
    script = """
        import datetime, time
        import torch.distributed as dist
        dist.init_process_group("gloo")
        group = dist.new_group(timeout=datetime.timedelta(seconds=3))
        def dawdle():
            time.sleep(1000)
        dawdle() if dist.get_rank() else dist.barrier(group)
    """
    result = launch(
        tmp_path, "--nproc-per-node=2", "--run-dir=run", "--hang-timeout=off", write_script(tmp_path, script)
    )
    cause = result.report()["root_cause"]
    assert (cause["kind"], cause["rank"]) == ("hang", 1) and " in dawdle" in cause["traceback"]


HEALTHY = """
    import time
    import torch
    import torch.distributed as dist
    from safelaunch.handlers import long_section
    dist.init_process_group("gloo")
    rank, optimizer = dist.get_rank(), torch.optim.SGD([torch.ones(1, requires_grad=True)])

    def step(seconds=0.0):
        time.sleep(seconds)
        dist.all_reduce(torch.ones(1))
        optimizer.step()
"""


@pytest.mark.slow
def test_a_slow_and_uneven_run_is_never_killed_under_auto(tmp_path):
    body = """
    step(2.5 * rank)  # a slow first step
    for number in range(4):
        step(0.3 * ((number + rank) % 3))
    time.sleep(2)  # a validation with no collective
    def saves():
        time.sleep(14)
    if rank == 0:
        saves()
    try:
        if rank == 1:
            raise MemoryError("caught")
        step()
    except MemoryError:
        step()  # rank 0 ends at once after this, while the agent's last news is that rank 1 has waited for 14 s
    """
    # Only the warning is brought forward. Every time after which a job is killed is the real one.
    agent = "from safelaunch.launcher import cli, hangs; hangs.WARN_SECONDS, hangs.WARN_FACTOR = 8, 1; cli.main()"
    with Job(tmp_path, ["-c", agent, "--nproc-per-node=2", write_script(tmp_path, HEALTHY + body)], "python") as job:
        result = job.wait().succeeded()
    assert result.stderr.count("It may only be slow, so the job goes on") == 1
    assert "rank 0 is stuck; rank 1 waits in all_reduce" in result.stderr and " in saves" in result.stderr


@pytest.mark.slow
def test_a_long_section_a_long_evaluation_and_a_straggler(tmp_path):
    body = """
    step()
    if rank == 0:
        with long_section():
            time.sleep(5)
    for _ in torch.utils.data.DataLoader(range(10), num_workers=1, collate_fn=lambda _: time.sleep(0.5)):
        pass  # batches are progress too
    for _ in range(16):
        step(0.55 * rank)
    """
    script = write_script(tmp_path, HEALTHY + body)
    result = launch(tmp_path, "--nproc-per-node=2", "--hang-timeout=3s", script).succeeded()
    assert result.stderr.count("is a straggler") == 1 and "rank 1 is a straggler" in result.stderr


@pytest.mark.slow
def test_a_protected_worker_that_alone_gets_sigterm_dies_of_it(tmp_path, undisturbed):
    with Job(tmp_path, training_arguments(tmp_path, "epochs.py", faults=[fault("hang", 1, 6)])) as job:
        os.kill(int(job.await_output("\n").split()[1]), signal.SIGTERM)
        result = job.wait().succeeded()
    assert result.report()["root_cause"]["message"] == "killed by SIGTERM"
    assert result.finals() == undisturbed()


def waiting(name="all_reduce", number=7, timeout=1e9, **fields):
    return {"pulse": Pulse(0, 5, 9, name, collective=Collective(name, "0", number, "", timeout), **fields)}


def working(**fields):
    return {"pulse": Pulse(0, 5, 9, **fields)}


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
