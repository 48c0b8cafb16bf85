"""What the leader and the nodes say to each other about held files. A node needs no attempt to obey these."""

from __future__ import annotations

from dataclasses import dataclass

from safelaunch.checkpoint import FileEntry
from safelaunch.messages import Basis, Message


@dataclass(frozen=True)
class ListHeld(Message):
    """A request. The result is a `HeldListing`."""


@dataclass(frozen=True)
class HeldListing(Message):
    folders: dict[str, tuple[str, ...]]  # by a checkpoint's name, those of its files that the node holds
    manifests: dict[str, str]  # by the same, the text of each manifest that is among them


@dataclass(frozen=True)
class StoreFiles(Message):
    """A request to copy held files into a folder that has been begun on the storage. The result is a `FilesStored`.

    The node sends `Moved` for as long as the copy moves. Any holders may be asked, any number of times and at once: a
    file gets its name only when it is whole, synced and true to its entry.
    """

    folder: str  # a path
    files: dict[str, FileEntry]
    basis: Basis  # where a still file of the same name may be, to be linked and not written


@dataclass(frozen=True)
class FilesStored(Message):
    """All of the files are on the storage, unless this says otherwise."""

    flaws: dict[str, str]  # by file: what is wrong with this node's copy, as the end of a sentence
    problem: str | None = None  # of the storage. The node has copied no further


@dataclass(frozen=True)
class DropHeld(Message):
    """Free a checkpoint's files, give up their copying, and take no more of them from a late writer."""

    folder: str  # a path or a name
    keep: tuple[str, ...] = ()  # but for these, which are all that its manifest lists
