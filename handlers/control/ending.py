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
        self.release: m.Release | None = None
        self._send = send
        self._answers: queue.SimpleQueue[m.Proceed] = queue.SimpleQueue()
        self._released = threading.Event()

    # For the script's threads.

    def fail(self, message: m.Failed | m.Refused) -> None:
        """Report this rank's first failure."""
        if not self.failed:
            self.failed = self.failure_pending = True
            self._send(message)

    def ask(self, message: m.Finished | m.Interrupted) -> m.Proceed:
        """Wait until the agent has saved what it can."""
        if self.release is not None:
            return m.Proceed()
        self._send(message)
        return self._answers.get()

    def park(self) -> None:
        """Stay alive until the release, so that the state can be saved and the peers see no second error."""
        self._released.wait()

    @property
    def is_quiet(self) -> bool:
        """Whether the agent has released this rank, shown the error, and will kill it next."""
        return self.release is not None and self.release.quiet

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
