"""The memory cgroup's counters, under cgroup v1 and v2."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path


def _directories(root: Path) -> Iterator[Path]:
    """Where this process's memory cgroup may be, innermost first. In a container it is the mount itself."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
                inner = Path(path.lstrip("/"))
                yield from (mount / part for part in (inner, *inner.parents))


def oom_kills(root: Path = Path("/")) -> int:
    """How many processes the kernel has killed for memory in our cgroup. 0 if it cannot be read."""
    for directory in _directories(root):
        for name in ("memory.events", "memory.oom_control"):
            with contextlib.suppress(OSError):
                for line in (directory / name).read_text().splitlines():
                    if line.startswith("oom_kill "):
                        return int(line.split()[1])
    return 0
