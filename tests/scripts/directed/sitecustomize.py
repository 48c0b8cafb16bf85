"""Has each process of a job ask the test what to do as it moves a checkpoint's bytes. See support/director.py."""

import json
import os
import re
import socket
import sys

_sendfile, _pread, _write, _rename = os.sendfile, os.pread, os.write, os.rename
_OUT = os.getcwd()


def ask(where, **details):
    """The fault that is to happen here, if any. It waits for as long as the test likes."""
    if reading := sys.modules.get("safelaunch.peer_files"):
        reading.QUICK_SECONDS = 60  # a holder that waits for the test must not give way before the node timeout
    with socket.socket(socket.AF_UNIX) as line, line.makefile("rb") as answers:
        line.connect(os.path.relpath(os.path.join(_OUT, "director")))
        line.sendall(json.dumps({"where": where, "host": os.uname().nodename, **details}).encode() + b"\n")
        return json.loads(answers.readline())


def _path(descriptor):
    return os.readlink(f"/proc/self/fd/{descriptor}")


def _step_of(path, parent, file="__"):
    """The step of the checkpoint in `parent` that the file belongs to. By default it must be a rank's data file."""
    return (match := re.search(rf"{parent}/step-(\d+)-\w+/{file}", os.fspath(path))) and int(match[1])


def _stages(nbytes):
    """Three parts of a range, which begin with its first, its middle and its last byte."""
    return ("first", 0, nbytes // 2), ("middle", nbytes // 2, nbytes - 1), ("last", nbytes - 1, nbytes)


def _flipped(data):
    return bytes([data[0] ^ 1]) + data[1:]


def _point_of_sending(path):
    if _step_of(path, "safelaunch-held"):
        return "send"
    return next((f"send {kind}" for kind in ("label", "snapshot") if f"safelaunch-{kind}" in path), None)


def sendfile(target, source, offset, nbytes):
    if (where := _point_of_sending(_path(source))) is None or nbytes < 4:
        return _sendfile(target, source, offset, nbytes)
    with socket.socket(fileno=os.dup(target)) as connection:
        caller, step = connection.getpeername()[0], _step_of(_path(source), "safelaunch-held")
    for stage, start, end in _stages(nbytes):
        try:
            if ask(where, step=step, stage=stage, caller=caller) == "flip":
                sent = _write(target, _flipped(_pread(source, end - start, offset + start)))
            else:
                sent = _sendfile(target, source, offset + start, end - start)
        except BlockingIOError:
            if not start:
                raise
            sent = 0
        if start + sent < end:
            return start + sent
    return nbytes


def pread(source, nbytes, offset):
    data = _pread(source, nbytes, offset)
    if not (step := _step_of(_path(source), "safelaunch-held")) or len(data) < 4:
        return data
    parts = [(ask("recall", step=step, stage=stage), data[start:end]) for stage, start, end in _stages(len(data))]
    return b"".join(_flipped(part) if fault == "flip" else part for fault, part in parts)


def write(target, data):
    if not (step := _step_of(_path(target), "checkpoints")) or len(data) < 4:
        return _write(target, data)
    for stage, start, end in _stages(len(data)):
        ask("store", step=step, stage=stage)
        assert _write(target, data[start:end]) == end - start
    return len(data)


def rename(source, target, **options):
    step = _step_of(target, "checkpoints", "manifest.json$")
    if step:
        ask("publish", step=step, stage="before")
    _rename(source, target, **options)
    if step:
        ask("publish", step=step, stage="after")


os.sendfile, os.pread, os.write, os.rename = sendfile, pread, write, rename
