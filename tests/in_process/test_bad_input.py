"""Each mistake gets one clear message and status 2, and changes nothing."""

import os

import pytest
from support.launching import write_script

from safelaunch.launcher import cli


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("", "name a script to run"),
        ("missing.py", "the script missing.py does not exist"),
        ("-m missing", "there is no module named missing"),
        ("--no-python missing", "missing is not an executable program"),
        ("--no-python -m ok.py", "cannot be used together"),
        ("--bogus ok.py", "unrecognized arguments: --bogus"),
        ("--max-restarts", "expected one argument"),
        ("--max-restarts=few ok.py", "invalid int value: 'few'"),
        ("--max-restarts=-1 ok.py", "cannot be negative"),
        ("--nproc-per-node=many ok.py", "Unsupported nproc_per_node value: many"),
        ("--nproc-per-node=0 ok.py", "must be above 0"),
        ("--tee=9 ok.py", "9 does not match"),
        ("--rescue-timeout=soon ok.py", "'soon' is not a duration"),
        ("--checkpoint-every=500 ok.py", "'500' is not an interval; write it with its unit"),
        ("--peer-copies=-1 ok.py", "'-1' is not a whole number"),
        ("--snapshot-every=0steps ok.py", "'0steps' is not an interval"),
        ("report nowhere", "nowhere is not a run directory"),
        ("drill", "name a script to run"),
        ("drill --faults=meteor ok.py", "'meteor' is not one of exception"),
        ("drill --steps=4 --fault-step=4 ok.py", "--fault-step must be below --steps"),
        ("drill --nnodes=2 ok.py", "a drill runs on one node"),
        ("checkpoints nowhere", "nowhere is not a run directory"),
        ("--hang-timeout=never ok.py", "'never' is not a duration"),
        pytest.param(f"--rescue-timeout={'9' * 400} ok.py", "is not a duration of at most", id="400 digits"),
        ("--hang-timeout=99999999999999h ok.py", "is not a duration of at most"),
        ("--checkpoint-every=99999999999999h ok.py", "is not a duration of at most"),
        ("--snapshot-every=99999999999999999999steps ok.py", "is more than 1,000,000,000,000 steps"),
        ("--monitor-interval=1e400 ok.py", "is not a duration of at most"),
        ("--monitor-interval=nan ok.py", "is not a duration of at most"),
        ("--shutdown-timeout=99999999999999 ok.py", "is not a duration of at most"),
        ("--rdzv-conf=join_timeout=1e30 ok.py", "is not a duration of at most"),
        ("--metrics-port=70000 ok.py", "'70000' is not a port"),
        ("--keep-checkpoints=0 ok.py", "'0' is not a whole number of 1 or more"),
        ("--preload=missing ok.py", "'missing' is not an installed module"),
        ("--signals-to-handle=SIGNOPE ok.py", "SIGNOPE is not a signal"),
        ("--rdzv-backend=zookeeper ok.py", "'zookeeper' is not one of"),
        ("--nnodes=3:2 ok.py", "is not N or MIN:MAX"),
        ("--nnodes=2 --node-rank=2 ok.py", "--node-rank must be from 0 to 1"),
        ("--nnodes=2 --standalone ok.py", "needs an endpoint with a fixed port"),
        ("--nnodes=2 --rdzv-backend=etcd-v2 ok.py", "etcd3 is the one for etcd"),
        ("--nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=localhost:1,localhost:2 ok.py", "takes several endpoints"),
        ("--nnodes=2 --rdzv-backend=c10d --rdzv-conf=join_timeout=soon ok.py", "is not a number of seconds"),
        ("--node-timeout=1 ok.py", "is below 2 s"),
        ("--rdzv-backend=etcd3 --rdzv-endpoint=localhost:port ok.py", "is not HOST, HOST:PORT or [IPV6]:PORT"),
        ("--rdzv-backend=etcd3 --rdzv-endpoint=me:secret@localhost ok.py", "must hold no user or password"),
        ("--rdzv-backend=etcd3 --rdzv-conf=user=me,password=secret ok.py", "must hold no password"),
        ("--rdzv-backend=etcd3 --rdzv-conf=user=me ok.py", "needs both user=NAME and a password"),
        ("--rdzv-backend=etcd3 --rdzv-conf=ca_cert=missing ok.py", "ca_cert=missing is not a file"),
        ("--run-dir=ftp://host/run ok.py", "is neither a folder nor a URL"),
        ("--run-dir=ok.py/run ok.py", "the run directory ok.py/run cannot be written"),
    ],
)
def test_bad_usage(tmp_path, monkeypatch, capsys, arguments, said):
    monkeypatch.chdir(tmp_path)
    write_script(tmp_path, "", "ok.py")
    assert cli.run(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("safelaunch: error: ") and said in line and "secret" not in line
    assert os.listdir(tmp_path) == ["ok.py"]
