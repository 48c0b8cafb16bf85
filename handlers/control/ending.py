"""What a rank knows of the end of its attempt, and its waits for the agent on the way there."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

from safelaunch import messages as m


class AttemptEnd:
    def __init__(self, send: Callable[[m.Message], None]) -> None:
        self.failure_pending = False  # this rank has failed, or has been told that another has
        self.failed = False
        self.device_error: str | None = None  # after which no state of this rank is trusted
        self.release: m.Release | None = None
        self._send = send
        self._asking = False
        self._order = threading.RLock()  # of the script's own word and the error watch's
        self._answers: queue.SimpleQueue[m.Proceed] = queue.SimpleQueue()
        self._released = threading.Event()

    # For the script's threads.

    def fail(self, message: m.Failed | m.Refused) -> None:
        """Report this rank's first failure."""
        with self._order:
            if not self.failed:
                self.failed = self.failure_pending = True
                self._send(message)

    def ask(self, message: m.Finished | m.Interrupted) -> m.Proceed:
        """Wait until the agent has saved what it can."""
        if self.release is not None:
            return m.Proceed()
        with self._order:
            self._asking = True
            self._send(message)
        try:
            return self._answers.get()
        finally:
            self._asking = False

    def park(self) -> None:
        """Stay alive until the release, so that the state can be saved and the peers see no second error."""
        self._released.wait()

    @property
    def is_quiet(self) -> bool:
        """Whether the agent has released this rank, shown the error, and will kill it next."""
        return self.release is not None and self.release.quiet

    # For the error watch.

    def fail_aside(self, fault: m.Fault) -> bool:
        """Report a failure that the script has not met. Returns False if the script or the agent has the word.

        The rank does not count as `failed`, since its main thread will not park or run the exit handlers.
        """
        with self._order:
            if self.failed or self._asking or self.release is not None:
                return False
            self.failure_pending = True
            self._send(m.Failed(fault))
            return True

    def note_device_error(self, error: str) -> None:
        self.device_error = error

    # For the control thread.

    def note_failure(self) -> None:
        self.failure_pending = True

    def withdraw_failure(self) -> None:
        self.failure_pending = False

    def proceed(self, answer: m.Proceed) -> None:
        self._answers.put(answer)

    def let_go(self, release: m.Release, before_waking: Callable[[], None]) -> None:
        """End every wait, now and from now on."""
        self.release = release
        before_waking()
        self._released.set()
        self._answers.put(m.Proceed())
