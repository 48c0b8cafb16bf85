"""Jobs whose bucket fails, is taken away, or is not what it should be."""

import contextlib
import dataclasses
import re
import shutil
import signal
import threading
import time

import pytest
from support.bucket_runs import SHORT_LEASE, assert_no_keys, download
from support.director import DIRECTED, Director
from support.faulty_proxy import FaultyProxy
from support.launching import (
    DEADLINE,
    RunningLauncher,
    await_exit,
    fault,
    free_port,
    in_turn,
    stopped,
    train,
    training_arguments,
    write_script,
)
from support.network import follow

from safelaunch.checkpoint import verify

from .test_still_files import LAYER, check_with_torch
from .test_write_behind import ASKING, fail, said

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

SCRIPT = "steps.py"
IMPATIENT = "from safelaunch import reading; reading.RETRY_SECONDS = 1"
NO_PATIENCE = "from safelaunch.launcher.node import run_access; run_access._PATIENCE = 0"
NO_ROOM = "from safelaunch.launcher.node import buffers; buffers.SnapshotBuffers.room = lambda self: 0"


def train_in(place, directory, script=SCRIPT, flags=(), **config):
    flags = [f"--run-dir={place.url}", *flags]
    return train(directory, script, flags=flags, env=place.env | SHORT_LEASE, **config)


def launcher(place, directory, flags=(), env=(), patch="", script=SCRIPT, **config):
    arguments = training_arguments(directory, script, flags=[f"--run-dir={place.url}", *flags], **config)
    agent = f"{patch}\nfrom safelaunch.launcher import cli; cli.main()"
    return RunningLauncher(directory, ["-c", agent, *arguments], "python", place.env | SHORT_LEASE | dict(env))


@contextlib.contextmanager
def directed(place, directory, flags=(), patch="", **config):
    """Rank 1 waits for the test in three steps."""
    with Director(directory, lambda: job.stderr()) as director:
        traps = {step: director.trap("forward", step=step) for step in (3, 6, 9)}
        with launcher(place, directory, flags, DIRECTED, patch, faults=[ASKING], **config) as job:
            yield job, traps


def await_said(job, text):
    assert follow(job.stderr_path, lambda line: text in line, seconds=DEADLINE), job.stderr()


def published(place, folder):
    """The steps of the checkpoints, each of which must be whole."""
    download(place, folder)
    return sorted(verify(path.parent).step for path in folder.glob("checkpoints/*/manifest.json"))


def test_a_machine_with_an_empty_disk_resumes_the_run(tmp_path, bucket, undisturbed):
    first = train_in(bucket, tmp_path / "first", steps=7, faults=[fault("kill", 1, 4, "forward")]).succeeded()
    second = train_in(bucket, tmp_path / "second").succeeded()
    assert (first.notes("at"), second.notes("at")) == ([0, 3], [7]) and second.finals() == undisturbed(SCRIPT)
    assert f"resumed at step 7, from {bucket.url}/checkpoints/step-000000007-" in second.stderr
    assert not list(tmp_path.rglob("*.distcp")) and not list(tmp_path.rglob("s3:*"))
    assert_no_keys(bucket, tmp_path, first.stdout, second.stdout)


@slow
@pytest.mark.fresh
@pytest.mark.parametrize("writable", [True, False])
def test_workers_have_a_local_folder_and_no_client(tmp_path, bucket, writable):
    text = """
        import os, sys
        from safelaunch.handlers import protect
        guard = protect(state={})
        mark = os.path.join(os.environ["SAFELAUNCH_RUN_DIR"], "mark")
        print(guard.step, os.path.exists(mark), "obstore" in sys.modules)
        open(mark, "w").close()
        guard.commit()
        assert guard.step > 1
    """
    if not writable:
        (tmp_path / "safelaunch-runs").touch()
    arguments, env = [f"--run-dir={bucket.url}", write_script(tmp_path, text)], {**bucket.env, "TMPDIR": str(tmp_path)}
    with RunningLauncher(tmp_path, arguments, env=env) as job:
        assert job.wait().succeeded().stdout.splitlines() == ["0 False False", "1 True False"]


@slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_a_frozen_base_is_uploaded_once(tmp_path, bucket, undisturbed, layout):
    config, uploaded = {"layout": layout, "steps": 9}, []
    faults = in_turn(fault("exception", 0, 6, "forward"), fault("exception", 1, 8, "forward"))

    def note(request):
        """The script waits for an event here, or two saves would overlap, and neither could build on the other."""
        uploaded.append(len(request.body) if ".distcp" in request.key else 0)
        for step in re.findall(rb'"folder": "step-(\d+)', request.body if "/events/" in request.key else b""):
            event = f'{{"event": "checkpoint", "step": {int(step)}}}\n'
            write_script(tmp_path, event, f"run/events/{int(step)}.jsonl")

    with FaultyProxy(bucket) as proxy:
        proxy.rule = note
        flags = ["--keep-every=2steps", "--keep-checkpoints=99"]
        train_in(bucket.through(proxy), tmp_path, "frozen.py", flags, faults=faults, every=2, **config).succeeded()
        result = train_in(bucket.through(proxy), tmp_path, "frozen.py", flags, layout=layout, steps=10).succeeded()
    assert result.notes("final")[0] == undisturbed("frozen.py", **config)[0]
    shutil.rmtree(result.run_dir)
    assert {2, 4, 6, 8, 9, 10} <= set(published(bucket, result.run_dir))
    check_with_torch(result)
    assert 4 * LAYER < sum(uploaded) < 5 * LAYER


@slow
def test_an_agent_that_is_killed_in_mid_upload_leaves_the_checkpoint_before(tmp_path, bucket, undisturbed):
    with FaultyProxy(bucket) as proxy, directed(bucket.through(proxy), tmp_path) as (job, traps):
        fail(traps[3])
        await_said(job, "saved step 2")
        proxy.once("hang", lambda request: request.writes and request.key.endswith(".distcp"))
        fail(traps[6])
        proxy.await_fault("hang")
        processes = job.processes()
        job.process.kill()
        await_exit(processes)
        proxy.heal()  # the object arrives after its writer's death
        proxy.await_idle()
    result = train_in(bucket, tmp_path).succeeded()
    assert "its save never finished" in result.stderr and result.notes("at")[-1] == 2
    assert result.finals() == undisturbed(SCRIPT)
    assert not [name for name in bucket.names() if "step-000000005" in name]


@slow
@pytest.mark.parametrize("patch", ["", NO_ROOM], ids=["through memory", "straight to the bucket"])
def test_nothing_is_lost_to_requests_that_fail(tmp_path, bucket, undisturbed, patch):
    """Every third request meets a 500, a 503, a reset or a lost reply, but none does so twice in a row."""
    faults = in_turn(fault("exception", 1, 4, "forward"), fault("kill", 0, 8, "forward"))
    with FaultyProxy(bucket) as proxy:
        spared, lock, kinds = set(), threading.Lock(), [kind for kind in proxy.kinds for kind in (kind, None, None)]

        def rule(request):
            with lock:
                kinds.append(kinds.pop(0))
                if (name := (request.method, request.key, request.query)) in spared or kinds[0] is None:
                    return spared.discard(name)
                spared.add(name)
                return kinds[0]

        proxy.rule, place, flags = rule, bucket.through(proxy), ["--keep-every=5steps"] * (not patch)
        for steps in (10, 12):
            with launcher(place, tmp_path, flags, patch=patch, steps=steps, faults=faults) as job:
                result = job.wait().succeeded()
                assert "not saved" not in result.stderr
    assert set(proxy.struck) == set(proxy.kinds)
    assert result.notes("at") == [0, 3, 7, 10] and result.finals() == undisturbed(SCRIPT)
    assert published(bucket, result.run_dir)[-2:] == [10, 12]
    assert result.report(1)["recovery"]["steps_lost"] == 0
    assert_no_keys(bucket, tmp_path)


@slow
def test_training_and_restarts_go_on_through_an_outage_of_two_minutes(tmp_path, bucket, undisturbed):
    """The bucket resets every connection, then answers 503, and then says nothing."""
    with FaultyProxy(bucket) as proxy, directed(bucket.through(proxy), tmp_path) as (job, traps):
        fail(traps[3])
        await_said(job, "saved step 2")
        traps[6].wait()
        proxy.outage("reset")
        time.sleep(40)  # the outage's length is the subject here
        proxy.outage("503")
        fail(traps[6])
        traps[9].wait()
        time.sleep(40)
        proxy.outage("hang")
        time.sleep(40)
        assert said(job) == [("rescued", 2), ("saved", 2), ("rescued", 5)] and "is durable yet" in job.stderr()
        proxy.heal()
        await_said(job, "saved step 5")
        traps[9].open()
        result = job.wait().succeeded()
    assert result.notes("at") == [0, 2, 5] and result.finals() == undisturbed(SCRIPT)
    assert published(bucket, result.run_dir)[-2:] == [5, 12]
    assert result.report(1)["root_cause"]["step"] == 6
    assert_no_keys(bucket, tmp_path)


@slow
@pytest.mark.parametrize("begins_with", ["manifest.json.partial", "partNumber=2"])
def test_a_last_save_and_a_restore_outlast_an_outage(tmp_path, bucket, undisturbed, begins_with):
    """It begins with that request, and lasts until other requests would have been given up."""
    patch = f"{IMPATIENT}; from safelaunch.launcher.bucket import connection; connection.PART_RETRIES = 1"
    config = {"script": "epochs.py", "ranks": 1, "width": 70_000}

    def launch(begins_with, **more):
        begun = threading.Event()

        def rule(request):
            if begins_with in f"{request.key}?{request.query}" and not begun.is_set():
                begun.set()
                proxy.outage("503")

        proxy.rule = rule
        with launcher(bucket.through(proxy), tmp_path, patch=patch, **config, **more) as job:
            assert begun.wait(DEADLINE), job.stderr()
            time.sleep(4)  # the outage's length is the subject here
            proxy.heal()
            return job.wait().succeeded()

    with FaultyProxy(bucket) as proxy:
        assert "saved step 4" in launch(begins_with, epochs=1).stderr
        result = launch("__0_0.distcp", epochs=2)
    assert result.notes("step") == list(range(1, 9)) and result.finals() == undisturbed(**config, epochs=2)


@slow
def test_a_node_that_cannot_read_the_checkpoint_leaves_and_passes_nothing_over(tmp_path, bucket, undisturbed):
    train_in(bucket, tmp_path, steps=7).succeeded()
    with FaultyProxy(bucket) as proxy:
        proxy.rule = lambda request: "500" if re.search(r"/__\d+_\d+\.distcp", request.key) else None
        usual_lease = dict.fromkeys(SHORT_LEASE)  # with no patience, a late renewal would fail a write
        with launcher(bucket.through(proxy), tmp_path, patch=f"{IMPATIENT}; {NO_PATIENCE}", env=usual_lease) as job:
            result = job.wait()
    assert result.status == 75 and "keeps failing to read" in result.stderr and "skipping" not in result.stderr, result
    assert_no_keys(bucket, tmp_path)
    result = train_in(bucket, tmp_path).succeeded()
    assert result.notes("at")[-1] == 7 and result.finals() == undisturbed(SCRIPT)


@slow
def test_a_prefix_that_is_deleted_under_a_job_gets_a_new_checkpoint(tmp_path, bucket, undisturbed):
    with directed(bucket, tmp_path) as (job, traps):
        fail(traps[3])
        await_said(job, "saved step 2")
        traps[6].wait()
        with stopped(job.process):
            bucket.client().delete(bucket.names())
        await_said(job, "has been deleted; saving another")
        traps[6].open()
        traps[9].open()
        result = job.wait().succeeded()
    assert "the job has taken it again" in result.stderr
    assert result.finals() == undisturbed(SCRIPT) and published(bucket, result.run_dir)[-1] == 12


@slow
def test_a_job_that_was_displaced_saves_beside_the_run(tmp_path, bucket, undisturbed):
    with directed(bucket, tmp_path) as (job, traps):
        traps[3].open()
        traps[6].wait()
        with stopped(job.process):
            train_in(bucket, tmp_path / "second", steps=2).succeeded()
            with launcher(bucket, tmp_path / "second", faults=[fault("hang", 1, 4, "forward")]) as second:
                second.await_output("hanging")
                before = bucket.names("checkpoints")
                job.process.send_signal(signal.SIGCONT)
                await_said(job, "has taken")
                traps[6].open()
                result = job.wait()
                assert bucket.names("checkpoints") == before
    (url,) = re.findall(r"launch again with --run-dir (\S+)", result.stderr)
    assert result.status == 143 and url.startswith(f"{bucket.url}.displaced-"), result
    aside = dataclasses.replace(bucket, prefix=url.split("/", 3)[3])
    resumed = train_in(aside, tmp_path).succeeded()
    assert resumed.notes("at")[-1] >= 5 and resumed.finals() == undisturbed(SCRIPT)


REFUSALS = {
    "missing bucket": "nowhere",
    "wrong keys": "the secret key is wrong",
    "missing extra": "safelaunch[cloud]",
    "blind server": "conditional",
}


@slow
@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("mistake", REFUSALS)
def test_a_bucket_that_will_not_do_is_refused_before_training(tmp_path, bucket, mistake, nodes):
    changes = {"missing bucket": {"bucket": "nowhere"}, "wrong keys": {"secret": bucket.secret[::-1]}}
    patch = "import sys; sys.modules['obstore'] = None" if mistake == "missing extra" else ""
    meeting = [f"--nnodes={nodes}", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    with FaultyProxy(bucket) as proxy, contextlib.ExitStack() as stack:
        proxy.outage("blind" if mistake == "blind server" else None)
        place = dataclasses.replace(bucket.through(proxy), **changes.get(mistake, {}))
        jobs = [stack.enter_context(launcher(place, tmp_path, meeting, patch=patch)) for _ in range(nodes)]
        for result in (job.wait() for job in jobs):
            (line,) = re.findall("(?m)^safelaunch: .*", result.stderr)
            assert result.status == 2 and REFUSALS[mistake] in line and "Traceback" not in result.stderr, result
            assert place.secret not in result.stderr and not result.notes("at")
    assert_no_keys(bucket, tmp_path)
