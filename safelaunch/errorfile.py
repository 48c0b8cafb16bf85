"""A child's traceback file, in the format of torch elastic's `ErrorHandler`."""

from __future__ import annotations

import json
import time
from dataclasses import dataclass
from pathlib import Path

from .files import replace_bytes
from .messages import Fault, Message

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Traceback(Message):
    """From a worker: write this file for it. A worker that waited for a stalled storage could not even be killed."""

    path: str
    fault: Fault


def write_if_missing(path: Path, fault: Fault) -> None:
    if not path.exists():
        write_error_file(path, fault)


def write_error_file(path: Path, fault: Fault) -> None:
    replace_bytes(path, error_file_text(fault))


def error_file_text(fault: Fault) -> bytes:
    extra = {"py_callstack": fault.traceback, "timestamp": str(int(time.time()))}
    message = {"message": fault.message, "errorCode": fault.exit_code, "extraInfo": extra}
    return json.dumps({"format_version": FORMAT_VERSION, "message": message}).encode()
