"""What membership and leadership need of the node that they run on. They know nothing else of workers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from safelaunch.errors import NodeError
from safelaunch.messages import Message

from ..protocol.membership import Ledger
from ..protocol.orders import Start
from ..storage.history import History
from ..topic import Topic


class StrayLeaderError(NodeError):
    """The leader lacks the mount that has the run, and would begin it anew."""


class NodeService(Protocol):
    @property
    def ledger(self) -> Ledger | None:
        """The node's one copy. None until it has founded or joined a launch."""

    @property
    def history(self) -> History: ...

    @property
    def running(self) -> Start | None:
        """The attempt whose workers it has."""

    @property
    def busy(self) -> bool:
        """Whether leaving now would take something from that attempt."""

    @property
    def to_leader(self) -> Topic[[Message]]:
        """What it has to say unasked, to whichever node leads."""

    def found(self, launch: str) -> None:
        """Begin a new launch, with a ledger of its own."""

    def adopt(self, ledger: Ledger) -> None:
        """Replace the ledger. Raises UsageError or NodeError if this node cannot take part in that launch."""

    def warm_up(self) -> None:
        """Wait until workers can start at once."""

    def obey(self, message: Message, reply: Callable[[Message], None]) -> None: ...

    def end_attempt(self) -> None:
        """End the workers, if there are any."""

    def note(self, event: str, text: str) -> None:
        """Tell this node's user, and record it."""
