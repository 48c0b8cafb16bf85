"""The memory cgroup's counters, under cgroup v1 and v2."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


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
            if (kills := _counters(directory / name).get("oom_kill")) is not None:
                return kills
    return 0


def free_memory(root: Path = Path("/")) -> int:
    """The bytes that can still be allocated, under every limit above this process. File cache counts as free."""
    free = _counters(root / "proc/meminfo").get("MemAvailable:", 1 << 50) * 1024
    for directory in _directories(root):
        for limit, usage, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # "max" is no number, and no limit
                left = int((directory / limit).read_text()) - int((directory / usage).read_text())
                stat = _counters(directory / "memory.stat")
                free = min(free, left + stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0))
    return max(free, 0)


def _counters(path: Path) -> dict[str, int]:
    try:
        return {line.split()[0]: int(line.split()[1]) for line in path.read_text().splitlines()}
    except (OSError, ValueError, IndexError):
        return {}
