"""What `safelaunch exec` adds to its command's environment for the jobs, and how a job takes that out again."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from pathlib import Path

import xxhash

from safelaunch import codec
from safelaunch.frameworks import framework_packages

VARIABLE = "SAFELAUNCH_EXEC"
SITE = str(Path(__file__).absolute().parent / "site")
_SHIMS_SITE = SITE + "/"  # spelled apart from the entry that stands for an unset PYTHONPATH

# A script may overwrite PYTHONPATH. This puts our entry back, and runs the program that the PATH has without us.
_SHIM = """#!/bin/sh
set -f
IFS=:
for entry in $PATH; do
    if [ -x "${{entry:-.}}/{name}" ] && [ ! -d "${{entry:-.}}/{name}" ] && [ ! "${{entry:-.}}" -ef {folder} ]; then
        PYTHONPATH={site}${{PYTHONPATH:+:$PYTHONPATH}} exec "${{entry:-.}}/{name}" "$@"
    fi
done
echo "{name}: not found" >&2
exit 127
"""


@dataclass(frozen=True)
class ExecOrders:
    id: str  # of this run of `safelaunch exec`, and of its socket
    python: str
    entry: str  # the code that starts a job
    flags: tuple[str, ...]  # they win over the command's
    run_dir: str | None
    spare_run_dir: str | None  # for a job of one node, if none is named
    one_job: bool  # the command is itself a launcher
    directory: str
    variables: dict[str, str]  # a digest of each that the command begins with
    had_python_path: bool
    shims: str | None

    @property
    def address(self) -> str:
        return f"\0safelaunch-exec-{self.id}"

    def added_to(self, environment: Mapping[str, str]) -> dict[str, str]:
        paths = [SITE, environment["PYTHONPATH"]] if self.had_python_path else [SITE]
        added = {VARIABLE: codec.dumps(self), "PYTHONPATH": os.pathsep.join(paths)}
        if self.shims is not None:
            added["PATH"] = os.pathsep.join([self.shims, environment.get("PATH", os.defpath)])
        return {**environment, **added}

    @classmethod
    def take_from(cls, environment: MutableMapping[str, str]) -> ExecOrders:
        """Leaves the variables as they would be without `safelaunch exec`."""
        orders = codec.decode(cls, json.loads(environment.pop(VARIABLE)))
        if "PATH" in environment:
            environment["PATH"] = os.pathsep.join(e for e in environment["PATH"].split(os.pathsep) if e != orders.shims)
        entries = [entry for entry in environment.pop("PYTHONPATH", "").split(os.pathsep) if entry != _SHIMS_SITE]
        # With none set before, `PYTHONPATH=$PYTHONPATH:src` has an empty entry, which is the working directory.
        entries = ["" if entry == SITE else entry for entry in entries if entry != SITE or not orders.had_python_path]
        if path := os.pathsep.join(entries):
            environment["PYTHONPATH"] = path
        return orders


def digest(value: str | bytes) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(value))


def launchers() -> list[str]:
    """The commands that may start a job themselves."""
    return ["torchrun", *sorted(framework_packages())]


@contextlib.contextmanager
def shims() -> Iterator[str | None]:
    """A folder for the PATH, or None if there is nowhere to write it. It goes with this process, however that ends."""
    try:
        folder = tempfile.mkdtemp(prefix="safelaunch-exec-")
    except OSError:
        yield None
        return
    remover = ["/bin/sh", "-c", 'read -r _; command -p rm -rf -- "$0"', folder]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(remover, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True):
        for name in filter(shutil.which, launchers()):
            with contextlib.suppress(OSError):  # on a full disk, one that is not whole stays unexecutable
                shim = Path(folder, name)
                shim.write_text(_SHIM.format(folder=shlex.quote(folder), name=name, site=shlex.quote(_SHIMS_SITE)))
                shim.chmod(0o700)
        yield folder
