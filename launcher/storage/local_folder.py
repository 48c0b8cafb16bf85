"""The folder that a node has for a run in a bucket: its logs, and whatever the script puts into SAFELAUNCH_RUN_DIR."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import tempfile
from pathlib import Path

from safelaunch.errors import MachineError
from safelaunch.locations import BucketPath

DEFAULT_PARENT = "safelaunch-runs"
_NAME_LENGTH = 80


def local_folder(run_dir: BucketPath) -> Path:
    """The same for each launch from this working directory or, if that cannot be written, a new temporary one."""
    words = re.sub(r"[^A-Za-z0-9._]+", "-", str(run_dir))[:_NAME_LENGTH]
    name = f"{words}-{hashlib.sha256(os.fsencode(str(run_dir))).hexdigest()[:8]}"
    with contextlib.suppress(OSError):
        (folder := Path(DEFAULT_PARENT, name).absolute()).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return folder
    try:
        return Path(tempfile.mkdtemp(prefix=f"safelaunch-{name}-"))
    except OSError as error:
        problem = f"neither ./{DEFAULT_PARENT} nor a temporary folder can be written, for this node's logs; set TMPDIR"
        raise MachineError(problem, error.errno) from error
