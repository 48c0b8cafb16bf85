"""The memory cgroup's counters, under cgroup v1 and v2."""

from __future__ import annotations

from pathlib import Path

from safelaunch.free_memory import cgroups, counters
from safelaunch.free_memory import free_memory as free_memory


def oom_kills(root: Path = Path("/")) -> int:
    """How many processes the kernel has killed for memory in our cgroup. 0 if it cannot be read."""
    for directory in cgroups(root):
        for name in ("memory.events", "memory.oom_control"):
            if (kills := counters(directory / name).get("oom_kill")) is not None:
                return kills
    return 0
