"""Each kind of hang gets its rank and its function, and a healthy job is left alone."""

import json
import os
import signal

import pytest
from support.launching import RunningLauncher, fault, in_turn, launch, train, training_arguments, write_script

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


@pytest.mark.slow
def test_ranks_that_go_on_once_a_stopped_one_is_woken_for_its_stack_may_finish_their_update(tmp_path):
    script = """
        import os, signal, time
        import torch, torch.distributed as dist
        from safelaunch.handlers import protect
        dist.init_process_group("gloo")
        guard = protect(state=(state := {"sum": torch.zeros(())}))
        for step in range(guard.step + 1, 6):
            stops = step == 3 and not guard.resumed
            if stops and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGSTOP)
            dist.barrier()
            with guard.updating():
                state["sum"] += step
                time.sleep(stops)  # an update that takes a while
            guard.commit()
        assert state["sum"] == 15
        dist.destroy_process_group()
    """
    flags = ["--nproc-per-node=2", "--run-dir=run", "--hang-timeout=5s"]
    report = launch(tmp_path, *flags, write_script(tmp_path, script)).succeeded().report()
    assert report["root_cause"]["message"].startswith("rank 1 is stopped by a signal")
    assert report["recovery"]["resume_step"] >= 2 and report["recovery"]["steps_lost"] == 0


def test_an_exception_that_waits_in_a_collective_is_the_root_cause_whatever_the_timeout(tmp_path, undisturbed):
    result = train(tmp_path, flags=["--hang-timeout=off"], faults=[fault("cleans_up", 1, 6)]).succeeded()
    assert result.finals() == undisturbed()
    cause = result.report()["root_cause"]
    assert (cause["rank"], cause["kind"], cause["message"]) == (1, "exception", "KeyError: 'behind the barrier'")
    assert result.stderr.count("KeyError: 'behind the barrier'") == 1


def test_the_groups_own_timeout_blames_the_rank_that_never_came(tmp_path):
    """Also when the last pulse of the rank that has timed out no longer shows it waiting."""
    script = """
        import datetime, time
        import torch.distributed as dist
        from safelaunch.handlers.control import link
        dist.init_process_group("gloo")
        group = dist.new_group(timeout=datetime.timedelta(seconds=3))
        def dawdle():
            time.sleep(1000)
        try:
            dawdle() if dist.get_rank() else dist.barrier(group)
        finally:
            link.current().pulse._take()
    """
    result = launch(
        tmp_path, "--nproc-per-node=2", "--run-dir=run", "--hang-timeout=off", write_script(tmp_path, script)
    )
    cause = result.report()["root_cause"]
    assert (cause["kind"], cause["rank"]) == ("hang", 1) and " in dawdle" in cause["traceback"]


def test_a_rank_with_a_collective_in_flight_waits_only_when_it_blocks_on_it(tmp_path):
    script = """
        import json, queue, threading
        import torch, torch.distributed as dist
        import torch.distributed._functional_collectives as functional
        from safelaunch.handlers.control import link
        from safelaunch.messages import Pulse

        dist.init_process_group("gloo")
        store, pulse, x = dist.distributed_c10d._get_default_store(), link.current().pulse, torch.ones(1)
        seen, stalls, send = {}, queue.SimpleQueue(), pulse._send

        def observe(name, then):
            "Notes where the rank is said to wait, in the second pulse of a standstill at one place."
            def spy(message, found=[]):
                send(message)
                found += [message.stack] if message.stack else []
                if len(found) >= 2 and found[-1] == found[-2]:
                    pulse._send, seen[name] = send, message.waiting_in
                    then()
            pulse._send = spy

        class Slow(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x.clone())
            backward = staticmethod(lambda context, x: stalls.get() or x)

        def in_a_thread():
            (thread := threading.Thread(target=dist.all_reduce, args=(x,))).start()
            return thread.join

        ways = {
            "work": lambda: dist.all_reduce(x, async_op=True).wait,
            "future": lambda: dist.all_reduce(x, async_op=True).get_future().wait,
            "functional": lambda: functional.all_reduce(x, "sum", dist.group.WORLD).wait,
            "irecv": lambda: dist.irecv(x, 1).wait,
            "thread": in_a_thread,
        }
        for name, begin in ways.items():
            if dist.get_rank() == 1:
                store.wait([name])
                dist.send(x, 0) if name == "irecv" else dist.all_reduce(x)
                continue
            wait = begin()
            if name == "work":
                observe("sleeps", lambda: stalls.put(None))
                stalls.get()
                observe("backward", lambda: stalls.put(None))
                Slow.apply(torch.ones(1, requires_grad=True)).backward()
            observe(name, lambda: store.set(name, ""))
            wait()
        if seen:
            print(json.dumps(seen))
    """
    result = launch(tmp_path, "--nproc-per-node=2", write_script(tmp_path, script)).succeeded()
    assert json.loads(result.stdout) == {
        **dict.fromkeys(("sleeps", "backward", "thread")),
        "work": "Work.wait",
        "future": "Future.wait",
        "functional": "a collective",
        "irecv": "Work.wait",
    }


@pytest.mark.slow
def test_a_hang_in_the_wait_for_an_asynchronous_collective(tmp_path):
    script = """
        import threading
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        def dawdle():
            threading.Event().wait()
        dawdle() if dist.get_rank() else dist.all_reduce(torch.ones(1), async_op=True).wait()
    """
    flags = ["--nproc-per-node=2", "--run-dir=run", "--hang-timeout=4s"]
    cause = launch(tmp_path, *flags, write_script(tmp_path, script)).report()["root_cause"]
    assert cause["message"].startswith("rank 1 is stuck; rank 0 waits in all_reduce")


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
    agent = "from safelaunch.launcher import cli; from safelaunch.launcher.diagnosis import hangs; "
    agent += "hangs.WARN_SECONDS, hangs.WARN_FACTOR = 8, 1; cli.main()"
    with RunningLauncher(
        tmp_path, ["-c", agent, "--nproc-per-node=2", write_script(tmp_path, HEALTHY + body)], "python"
    ) as job:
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
    with RunningLauncher(tmp_path, training_arguments(tmp_path, "epochs.py", faults=[fault("hang", 1, 6)])) as job:
        os.kill(int(job.await_output("\n").split()[1]), signal.SIGTERM)
        result = job.wait().succeeded()
    assert result.report()["root_cause"]["message"] == "killed by SIGTERM"
    assert result.finals() == undisturbed()
