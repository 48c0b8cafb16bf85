"""What an agent tells its user."""

from __future__ import annotations

from collections.abc import Callable

from safelaunch import text as wording

from .topic import Topic


class Console:
    def __init__(self, write: Callable[[str], None] = wording.say) -> None:
        self.announced: Topic[[str]] = Topic()  # a leader passes these on to the other nodes
        self.last_error: str | None = None
        self._write = write
        self._shown: set[str] = set()
        self._warned: set[str] = set()

    def say(self, text: str) -> None:
        """Print on this node alone."""
        self._write(text)

    def announce(self, text: str) -> None:
        """Print here and, if this node leads, on all others."""
        self.announced.emit(text)
        self.show(text)

    def warn(self, text: str, topic: str | None = None) -> None:
        """Announce a warning, once for each topic, which is the text itself unless that varies."""
        if not self.has_warned(topic or text):
            self._warned.add(topic or text)
            self.announce(f"warning: {text}")

    def has_warned(self, topic: str) -> bool:
        return topic in self._warned

    def show(self, text: str) -> None:
        """Show a leader's announcement. An heir finds the same traceback as the last leader, and it is shown once."""
        if text not in self._shown:
            self._write(text)
        if text.startswith("error: "):
            self.last_error = text
        if "\n" in text:
            self._shown.add(text)

    def begin_attempt(self) -> None:
        self._shown = set()
