"""Where a cgroup counts its out-of-memory kills."""

import pytest
from support.launching import write_script

from safelaunch.launcher.node import cgroup


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/pod/a", "pod/a/memory.events"),
        ("0::/host/only", "memory.events"),
        ("4:memory:/a", "memory/a/memory.oom_control"),
    ],
)
def test_the_out_of_memory_counter_is_found(tmp_path, line, file):
    write_script(tmp_path, f"1:cpu:/\n{line}\n", "proc/self/cgroup")
    write_script(tmp_path, "oom_kill_disable 0\noom 9\noom_kill 3\n", f"sys/fs/cgroup/{file}")
    assert cgroup.oom_kills(tmp_path) == 3
