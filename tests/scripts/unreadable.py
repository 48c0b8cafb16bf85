"""Runs the script that the configuration names, with faults in its checkpoints' data. It catches whatever it can.

Rank 1's first `errors` reads fail, in a launch's first attempt. A planted fault flips a byte: at `holding` in what
the rank writes to its agent's memory, and at `memory` or `storage` in what it reads from there.
"""

import errno
import os
import runpy

from planted import ATTEMPT, CONFIG, RANK, due, note

from safelaunch import reading
from safelaunch.errors import DamagedError

left, preadv, write = CONFIG.get("errors", 0) if (ATTEMPT, RANK) == (0, 1) else 0, os.preadv, os.write


def tier_of(descriptor):
    """None for a file that is to be left alone."""
    path = os.readlink(f"/proc/self/fd/{descriptor}")
    return None if CONFIG["files"] not in path else "memory" if "safelaunch-held" in path else "storage"


def faulty_read(descriptor, buffers, position):
    global left
    if (tier := tier_of(descriptor)) and left > 0:
        left -= 1
        note(read_error=left)
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
    length = preadv(descriptor, buffers, position)
    if tier and due(tier):
        buffers[0][length // 2] ^= 1
    return length


def faulty_write(descriptor, data):
    if tier_of(descriptor) == "memory" and due("holding") and not os.fstat(descriptor).st_size:
        data = bytearray(data)
        data[len(data) // 2] ^= 1
    return write(descriptor, data)


os.preadv, os.write, reading.RETRY_SECONDS = faulty_read, faulty_write, 0.5
try:
    runpy.run_path(os.path.join(os.path.dirname(__file__), CONFIG["inner"]), run_name="__main__")
except (OSError, DamagedError) as error:
    note(caught=repr(error))
