"""Whether the console's last line is unfinished, as a progress bar leaves it.

Workers write to the console directly, and a pipe or a terminal cannot be read back. So each process notes how its last
write ended, in one byte of the agent's memory.
"""

from __future__ import annotations

import contextlib
import os
import stat
import struct
from collections.abc import Callable
from typing import Any

_STDERR = 2
_LAYOUT = struct.Struct("<?2Q")  # whether the line is unfinished, and the device and inode of the console


class Cursor:
    def __init__(self, descriptor: int, is_open: Callable[[int], bool] = lambda _: True) -> None:
        self.descriptor, self._is_open = descriptor, is_open

    def follow(self, stream: Any) -> None:
        """Note the end of each write to `stream`, if it leads to the agent's stderr."""
        with contextlib.suppress(OSError, ValueError, AttributeError):
            found, original = os.fstat(stream.fileno()), stream.write
            if _LAYOUT.unpack(os.pread(self.descriptor, _LAYOUT.size, 0))[1:] != (found.st_dev, found.st_ino):
                return

            def write(text: str) -> Any:
                written = original(text)
                if text:
                    self.note(not text.endswith("\n"))
                return written

            stream.write = write

    def note(self, unfinished: bool) -> None:
        if self._is_open(self.descriptor):
            os.pwrite(self.descriptor, b"\1" if unfinished else b"\0", 0)

    def is_mid_line(self) -> bool:
        # A file can be read back, which also covers native code and programs that are not Python.
        with contextlib.suppress(OSError):
            if stat.S_ISREG((found := os.fstat(_STDERR)).st_mode):
                with open(f"/proc/self/fd/{_STDERR}", "rb", buffering=0) as file:
                    return os.pread(file.fileno(), 1, max(0, found.st_size - 1)) not in (b"", b"\n")
        return self._is_open(self.descriptor) and os.pread(self.descriptor, 1, 0) == b"\1"


current: Cursor | None = None


def own(*streams: Any) -> Cursor:
    """In the agent: the cursor of its stderr, made on first use. `streams` are those that `--tee` copies to."""
    global current
    if current is None:
        descriptor, console = os.memfd_create("safelaunch-cursor"), (0, 0)
        with contextlib.suppress(OSError):
            console = (found := os.fstat(_STDERR)).st_dev, found.st_ino
        os.write(descriptor, _LAYOUT.pack(False, *console))
        current = Cursor(descriptor)
        for stream in streams:
            current.follow(stream)
    return current
