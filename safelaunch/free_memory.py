"""How much memory is free under the cgroups' limits, v1 and v2. The kernel refuses no page of a memfd, but kills."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

from .text import size

_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
_SPARED_BYTES = 1 << 26  # for all else that the node's processes allocate meanwhile


def cgroups(root: Path) -> Iterator[Path]:
    """Where this process's memory cgroup may be, innermost first. In a container it is the mount itself."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
                inner = Path(path.lstrip("/"))
                yield from (mount / part for part in (inner, *inner.parents))


def free_memory(root: Path = Path("/")) -> int:
    """The bytes that can still be allocated, under every limit above this process. File cache counts as free."""
    free = counters(root / "proc/meminfo").get("MemAvailable:", 1 << 50) * 1024
    for directory in cgroups(root):
        for limit, usage, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # "max" is no number, and no limit
                left = int((directory / limit).read_text()) - int((directory / usage).read_text())
                stat = counters(directory / "memory.stat")
                free = min(free, left + stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0))
    return max(free, 0)


def counters(path: Path) -> dict[str, int]:
    try:
        return {line.split()[0]: int(line.split()[1]) for line in path.read_text().splitlines()}
    except (OSError, ValueError, IndexError):
        return {}


def check_room(nbytes: int, free: int) -> int:
    """Raises OSError unless `nbytes` more can be held in what is `free`. Returns how many can."""
    if nbytes > (room := max(0, free - _SPARED_BYTES)):
        raise OSError(errno.ENOMEM, f"it needs {size(nbytes)} of memory, and {size(room)} is free")
    return room
