"""The messages by which a rank gets a checkpoint's files out of the agents' memory, or says that it has not."""

from __future__ import annotations

from dataclasses import dataclass

from .messages import Message, Refused
from .peer_files import PeerShelves


@dataclass(frozen=True)
class Whereabouts(Message):
    """From the leader: which nodes hold which files of a checkpoint, its manifest among them."""

    checkpoint: str  # its name
    manifest_bytes: int
    shelves: PeerShelves


@dataclass(frozen=True)
class Borrow(Message):
    """From a worker, which waits for `Lent`."""

    number: int
    checkpoint: str
    file: str


@dataclass(frozen=True)
class Lent(Message):
    number: int
    held: bool  # whether the agent has the file. Its descriptor then comes with this
    elsewhere: Whereabouts | None = None  # only in the answer for a manifest


@dataclass(frozen=True)
class NotWhole(Refused):
    """From a worker: no tier has given it the right bytes of this checkpoint. Its state may be half restored."""

    checkpoint: str
