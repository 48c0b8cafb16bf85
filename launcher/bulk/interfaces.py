"""What a node's logic needs of the binary channel.

A node only ever fetches. So it decides how much memory it spends and how fast the bytes come, and no caller can make
it store anything.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..protocol.membership import Node


class Blob(Protocol):
    """A memfd, which stays open for as long as this object is referred to."""

    @property
    def descriptor(self) -> int: ...

    @property
    def nbytes(self) -> int: ...


# From a shelf and a name to the blob. A shelf is a checkpoint's folder name, or the like for a snapshot.
Finder = Callable[[str, str], Blob | None]


@dataclass(frozen=True)
class Span:
    """A range of another node's blob, and the place in one of ours that it goes to."""

    name: str
    offset: int
    nbytes: int
    into: Blob  # it has its size already
    at: int
    checksum: str | None = None  # as in a manifest. If it is not known, the other node computes it from its memory


class BulkChannel(Protocol):
    def serve(self, find: Finder) -> None:
        """Let other nodes read what `find` returns. It is called on other threads, and must not wait.

        It is called again after a range's last byte, and the read fails if it then returns nothing. So a blob may be
        overwritten once `find` has stopped returning it under that shelf and name.
        """

    def fetch(self, node: Node, shelf: str, spans: Sequence[Span]) -> Sequence[str]:
        """Copy and check these ranges. It waits, so it is work for `Clock.start`, and it reports to `note_moved`.

        Returns their checksums. Raises FetchError, also if no byte has come for the node timeout. The spans' places
        then hold anything.
        """
