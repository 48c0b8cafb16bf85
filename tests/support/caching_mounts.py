"""One folder as several clients of a file server see it: each host has its own FUSE mount, with its own caches."""

import contextlib
import os
import select
import subprocess

from .network import DEADLINE, need

SECONDS = 3  # for which a host believes a size, a name, or that a name is missing


@contextlib.contextmanager
def caching_mount(host, folder, seconds=SECONDS, flags=()):
    """Mounts `folder` over itself, in the host's own mount namespace. Nothing outside that sees it. Yields bindfs."""
    need("bindfs")
    caches = ",".join(f"{kind}_timeout={seconds}" for kind in ("attr", "entry", "negative"))
    options = ["-f", "--no-allow-other", "--multithreaded", "--enable-lock-forwarding", "-o", caches, *flags]
    with (
        open(f"/proc/{host.keeper.pid}/mounts") as mounts,
        subprocess.Popen([*host.prefix, "bindfs", *options, folder, folder]) as daemon,
    ):
        try:
            changes = select.poll()
            changes.register(mounts, select.POLLPRI)
            changes.register(ended := os.pidfd_open(daemon.pid), select.POLLIN)
            try:
                while f" {folder} fuse" not in mounts.read():
                    assert changes.poll(1000 * DEADLINE) and daemon.poll() is None, f"bindfs cannot mount {folder}"
                    mounts.seek(0)
            finally:
                os.close(ended)
            yield daemon
        finally:
            daemon.kill()  # the mount goes with the namespace
