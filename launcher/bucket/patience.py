"""For how long a failing request is tried again.

A job waits for longer than a save may stand still. To it an outage is a stall: training goes on, and a last save or
a restore goes on when the bucket does.
"""

from __future__ import annotations

import errno
import math
import time
from collections.abc import Callable

from safelaunch import reading
from safelaunch.text import say
from safelaunch.transfer import REPORT_SECONDS, note_moved

from .replies import WRONG_SETTINGS

# The server has answered these, or the lock is no longer ours.
_NO_OUTAGE = (*WRONG_SETTINGS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBUSY, errno.ESHUTDOWN, errno.ECANCELED)


class Patience:
    def __init__(self, seconds: float = 0) -> None:
        """No request is given less than RETRY_SECONDS."""
        self.seconds, self._said_at = seconds, -math.inf

    def goes_on(self, error: OSError, since: float) -> bool:
        """Whether to try a request again that has been failing since that time."""
        if (waited := (now := time.monotonic()) - since) < reading.RETRY_SECONDS:
            return True
        if waited >= self.seconds or error.errno in _NO_OUTAGE:
            return False
        if now - self._said_at >= self.seconds:
            self._said_at = now
            say(f"warning: the bucket keeps failing: {error.strerror}; whatever needs it waits, and training goes on")
        return True

    def insisting(self, confirm: Callable[[], None]) -> Callable[[], None]:
        """The lock cannot be renewed in an outage either."""

        def insist() -> None:
            since = time.monotonic()
            while True:
                try:
                    return confirm()
                except OSError as error:
                    if error.errno in _NO_OUTAGE or not self.goes_on(error, since):
                        raise
                note_moved(0)  # which raises if the transfer has been given up
                time.sleep(REPORT_SECONDS)

        return insist
