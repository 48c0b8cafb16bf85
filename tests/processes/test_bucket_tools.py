"""The subcommands, forks and `exec`, with URLs."""

import dataclasses
import json
import os
import secrets
import signal

import pytest
import torch
from safetensors.torch import load_file
from support.faulty_proxy import FaultyProxy
from support.launching import (
    BIN,
    FIXTURES,
    SCRIPTS,
    RunningLauncher,
    fault,
    launch,
    train,
    training_arguments,
    write_script,
)

from safelaunch.errors import UsageError
from safelaunch.launcher import cli, options
from safelaunch.launcher.storage import opening
from safelaunch.launcher.storage.checkpoints import Checkpoints
from safelaunch.locations import location

EVERY = "--keep-every=4steps"


def upload(folder, place):
    client = place.client()
    for file in filter(os.path.isfile, folder.rglob("*")):
        client.put(str(file.relative_to(folder)), file.read_bytes())


def pruning_when_read(place, name, file):
    """A rule for the proxy: the checkpoint is pruned just before that file of it is first read."""
    folder = location(place.url) / "checkpoints" / name
    checkpoints, pruned = Checkpoints(folder.parent, print, opening.storage_for(folder)), []

    def rule(request):
        if request.key.endswith(f"{name}/{file}") and not pruned:
            pruned.append(checkpoints.discard(folder))

    return rule


def rows(directory, url, *flags):
    return json.loads(launch(directory, "checkpoints", url, "--json", *flags).succeeded().stdout)["checkpoints"]


@pytest.fixture
def copied(bucket):
    """A released run directory that a user has copied into a bucket. Returns its checkpoint's name."""
    upload(FIXTURES / "format-1", bucket)
    return next((FIXTURES / "format-1/checkpoints").iterdir()).name


MISTYPED = ["s3:/bucket/run", "S3:/bucket/run", "s3:bucket/run", "s3//bucket/run", "s3:///run", "s3://", "s3://b//run"]
MISTYPED += ["s3://b/../run", " s3://bucket/run", "https://host/bucket/run", "https:/host/run", "file:///tmp/run"]
MISTYPED += ["s3a://bucket/run", "s3://KEY:hunter2@bucket/run", "s3://bucket/run?token=hunter2", "s3://KEY:hun/ter2@b"]
MISTYPED += ["https://KEY:hunter2@host/run", "s3:/KEY:hunter2@bucket/run", "s3:\\\\bucket\\run"]


@pytest.mark.parametrize("text", MISTYPED)
def test_a_mistyped_url_is_refused_and_never_becomes_a_folder(text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(opening, "_bucket", lambda *_: pytest.fail("it was taken for a bucket"))
    said, run = "", str(FIXTURES / "format-1")
    for command in (["report", text], ["export", run, text], ["report", run, "--html", text]):
        assert cli.run(command) == 2
        said += capsys.readouterr().err
    for flag in ("--run-dir", "--resume-from"):
        with pytest.raises((UsageError, SystemExit)) as refusal:
            options.parse([f"{flag}={text}", __file__])
        said += str(refusal.value) + capsys.readouterr().err
    assert "ter2" not in said and "is not a run directory" not in said and not os.listdir(tmp_path)


def test_a_url_is_refused_as_the_output(tmp_path, capsys):
    assert cli.run(["export", str(FIXTURES / "format-1"), "s3://bucket/model.pt"]) == 2
    assert "must be a path on this machine" in capsys.readouterr().err
    with pytest.raises(UsageError, match="--log-dir must be a folder"):
        options.parse(["--log-dir=s3://bucket/logs", __file__])


@pytest.mark.slow
def test_a_run_under_an_odd_prefix_is_reported_listed_and_exported_without_a_write(tmp_path, bucket, undisturbed):
    place = dataclasses.replace(bucket, prefix=f"{bucket.prefix}/my run+é=1,a&b (2) [x] 100%25~*")
    typed = place.url.replace("s3:", "S3:") + "/"
    flags, faults = [f"--run-dir={typed}", EVERY, "--max-restarts=0"], [fault("exception", 1, 7, "backward")]
    assert train(tmp_path / "a", "spiky.py", flags=flags, faults=faults).status == 1
    assert train(tmp_path / "b", "spiky.py", flags=flags).succeeded().finals() == undisturbed("spiky.py")
    train(tmp_path / "folder", "spiky.py").succeeded()
    launch(tmp_path, "export", "folder/run", "expected.safetensors").succeeded()

    with FaultyProxy(bucket) as proxy:
        proxy.rule = lambda request: "403" if request.writes else None

        def read_only(*arguments):
            return launch(tmp_path, *arguments, env=bucket.through(proxy).env)

        report = json.loads(read_only("report", typed, "--json", "--html=page.html").succeeded().stdout)
        listed = json.loads(read_only("checkpoints", typed, "--json", "--verify").succeeded().stdout)["checkpoints"]
        read_only("export", typed, "newest.safetensors").succeeded()
        read_only("export", typed, "step.pt", "--step=8").succeeded()
        read_only("export", f"{typed}checkpoints/{listed[0]['name']}/", "named.pt", "--model-only").succeeded()
        assert not proxy.struck
        for command in (["checkpoints", typed, "--pin=8"], ["save", typed]):
            refused = read_only(*command)
            assert refused.status == 2 and bucket.secret not in refused.stderr, refused

    assert (report["run_dir"], report["live"], report["status"]) == (place.url, False, 0)
    assert [(found["attempt"], found["ending"]) for found in report["attempts"]] == [(0, "failed"), (1, "finished")]
    assert report["attempts"][0]["root_cause"]["message"] == "ValueError: planted at backward"
    assert {row["state"] for row in listed} == {"verified"} and {4, 8, 12, 16} <= {row["step"] for row in listed}
    assert torch.load(tmp_path / "step.pt")["step"] == 8
    for found in (load_file(tmp_path / "newest.safetensors"), torch.load(tmp_path / "named.pt")):
        torch.testing.assert_close(dict(found), load_file(tmp_path / "expected.safetensors"), rtol=0, atol=0)
    assert any(name.endswith("failures/attempt-0/rank-1.json") for name in bucket.names())
    assert f"but {place.url} is" in launch(tmp_path, "report", bucket.url).stderr


@pytest.mark.slow
def test_a_live_run_is_saved_and_pinned_and_a_killed_one_is_not_called_live(tmp_path, bucket):
    os.mkfifo(tmp_path / "go")
    arguments = training_arguments(tmp_path, "saving.py", 1, [f"--run-dir={bucket.url}"], hold=3)
    with RunningLauncher(tmp_path, arguments, env={"SAFELAUNCH_LEASE_SECONDS": "12"}) as job:
        job.await_output("holding")
        saved = launch(tmp_path, "save", bucket.url).succeeded().stdout.strip()
        (row,) = rows(tmp_path, bucket.url, "--pin=3")
        assert row["pinned"] and saved == f"{bucket.url}/checkpoints/{row['name']}"
        assert not rows(tmp_path, bucket.url, f"--unpin={saved}")[0]["pinned"]
        launch(tmp_path, "export", saved, "out.pt").succeeded()
        assert "The run is running" in launch(tmp_path, "report", bucket.url).succeeded().stdout
        job.process.send_signal(signal.SIGKILL)
    refused = launch(tmp_path, "save", bucket.url)
    assert refused.status == 1 and not bucket.names("requests"), refused
    assert "The run has no record of its end" in launch(tmp_path, "report", bucket.url).succeeded().stdout


@pytest.mark.slow
@pytest.mark.parametrize("command", ["export", "checkpoints", "fork"])
def test_a_checkpoint_that_is_pruned_under_a_reader_is_not_called_damaged(tmp_path, bucket, command):
    train(tmp_path / "a", "spiky.py", flags=[f"--run-dir={bucket.url}"]).succeeded()
    (row,), work = rows(tmp_path / "a", bucket.url), tmp_path / "work"
    with FaultyProxy(bucket) as proxy:
        proxy.rule, env = pruning_when_read(bucket, row["name"], "small.distcp"), bucket.through(proxy).env
        if command == "fork":
            result = train(work, "spiky.py", flags=[f"--resume-from={bucket.url}"], env=env)
        else:
            result = launch(work, command, bucket.url, "--verify" if command == "checkpoints" else "out.pt", env=env)
    assert result.status == {"export": 1, "checkpoints": 0, "fork": 2}[command], result
    assert command == "checkpoints" or "was pruned while it was being read" in result.stderr
    assert "damaged" not in result.stderr + result.stdout and not bucket.names("damaged")
    assert not list(work.glob("*out.pt*")) and not result.checkpoints()


@pytest.mark.slow
def test_a_run_that_was_copied_into_a_bucket_is_read_and_damage_is_found(tmp_path, bucket, copied):
    assert "1 attempt" in launch(tmp_path, "report", bucket.url).succeeded().stdout
    launch(tmp_path, "export", bucket.url, "whole.pt").succeeded()
    data = bucket.read(name := f"checkpoints/{copied}/__1_1.distcp")
    bucket.client().put(name, data[:-1] + bytes([data[-1] ^ 1]))
    for command in (["checkpoints", bucket.url, "--verify"], ["export", bucket.url, "out.pt"]):
        result = launch(tmp_path, *command)
        assert result.status == 1 and "__1_1.distcp does not match its checksum" in result.stdout + result.stderr
    assert not (tmp_path / "out.pt").exists()


@pytest.mark.slow
def test_forks_go_between_folders_and_buckets_and_across_buckets(tmp_path, bucket, bucket_server, undisturbed):
    calls, other = ["first", "second"], bucket_server.new_bucket(f"other-{secrets.token_hex(4)}")
    train(tmp_path / "0", "spiky.py", flags=[EVERY], calls=calls).succeeded()
    source = str(tmp_path / "0/run")
    targets = [bucket.url, f"{bucket.url}-2", f"s3://{other}", str(tmp_path / "4/run")]  # the third: a whole bucket
    for number, (target, step) in enumerate(zip(targets, (4, 8, 12, 12), strict=True), 1):
        name = next(row["name"] for row in rows(tmp_path, source) if row["step"] == step)  # of the second call
        flags = [f"--run-dir={target}", f"--resume-from={source}/checkpoints/{name}", EVERY, "--strict-resume"]
        result = train(tmp_path / str(number), "spiky.py", flags=flags, calls=calls).succeeded()
        assert result.notes("at") == [16, step] and result.finals() == undisturbed("spiky.py", calls=calls)
        source = target

    back = train(tmp_path / "5", "spiky.py", flags=[f"--run-dir={bucket.url}", "--resume-from=8"], calls=calls)
    assert back.succeeded().notes("at") == [16, 8] and back.finals() == undisturbed("spiky.py", calls=calls)
    absent = train(tmp_path / "6", "spiky.py", flags=[f"--resume-from={bucket.url}-none"])
    assert absent.status == 2 and f"{bucket.url}-none does not exist" in absent.stderr


@pytest.mark.slow
def test_exec_takes_a_url_for_one_job_and_says_what_to_do_for_several(tmp_path, bucket):
    job = ["torchrun", "--standalone", SCRIPTS / "saving.py", json.dumps({"out": str(tmp_path)})]
    env = {"PATH": f"{BIN}:{os.environ['PATH']}"}
    launch(tmp_path, "exec", "--run-dir", bucket.url, "--", *job, env=env).succeeded()
    refused = launch(tmp_path, "exec", "--run-dir", bucket.url, "--", "env", *job, env=env)
    assert refused.status == 2 and f"PET_RUN_DIR={bucket.url}" in refused.stderr
    again = launch(tmp_path, "exec", "--", "env", f"PET_RUN_DIR={bucket.url}", *job, env=env).succeeded()
    assert again.notes("at") == [0, 8] and not list(tmp_path.glob("s3*"))


@pytest.mark.slow
def test_an_agent_that_is_stopped_in_an_outage_ends_and_says_what_is_not_recorded(tmp_path, bucket):
    script = write_script(tmp_path, "import time\nprint('up', flush=True)\ntime.sleep(1000)")
    arguments = [f"--run-dir={bucket.url}", script]
    with FaultyProxy(bucket) as proxy, RunningLauncher(tmp_path, arguments, env=bucket.through(proxy).env) as job:
        job.await_output("up")
        proxy.outage("503")
        job.process.send_signal(signal.SIGTERM)
        result = job.wait()
    assert result.status == 143 and "last events and reports may not have reached" in result.stderr, result
