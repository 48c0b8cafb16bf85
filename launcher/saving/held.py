"""A held checkpoint: one whose files are in the agents' memory. Who holds which, and giving each its peer copies."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future

from safelaunch.borrowing import Whereabouts
from safelaunch.checkpoint import MANIFEST, FileEntry, checksum
from safelaunch.messages import Message

from ..bulk.shelves import peer_shelves
from ..clock import Clock
from ..cluster.peers import Peer
from ..protocol.copying import FetchHeld, HeldFetched, WantedFile
from ..storage.checkpoints import Checkpoint
from .peer_copies import holders_among


class HeldCheckpoint:
    def __init__(self, checkpoint: Checkpoint, manifest: bytes, source: str, began: float) -> None:
        """`manifest` has that file's bytes, and `source` says for the user what the checkpoint was made from."""
        self.checkpoint, self.manifest, self.source, self.began = checkpoint, manifest, source, began
        self.name = checkpoint.path.name
        self.entries = {**checkpoint.manifest.files, MANIFEST: FileEntry(len(manifest), checksum([manifest]))}
        self._holders: dict[str, list[Peer]] = {file: [] for file in self.entries}
        self._whole: bool | None = None

    def add(self, peer: Peer, files: Iterable[str]) -> None:
        self._whole = None
        for file in files:
            if file in self._holders and peer not in self._holders[file]:
                self._holders[file].append(peer)

    def distrust(self, peer: Peer, file: str) -> None:
        """That node's copy of the file is damaged."""
        self._holders[file], self._whole = [other for other in self._holders[file] if other is not peer], None

    def note_loss(self) -> None:
        """Some node has been lost."""
        self._whole = None

    def holders(self, file: str) -> list[Peer]:
        """The nodes that have it and are not lost, the one that wrote it first."""
        return [peer for peer in self._holders[file] if peer.lost is None]

    @property
    def whole(self) -> bool:
        """Whether every file has a holder. It is cheap enough to ask after every event."""
        if self._whole is None:
            self._whole = all(map(self.holders, self.entries))
        return self._whole

    def is_on(self, peers: Collection[Peer]) -> bool:
        """Whether these nodes have every file between them."""
        able = set(peers)
        return all(not able.isdisjoint(self.holders(file)) for file in self.entries)

    def nbytes(self) -> Counter[Peer]:
        found: Counter[Peer] = Counter()
        for file, entry in self.entries.items():
            for peer in self.holders(file):
                found[peer] += entry.size
        return found

    def whereabouts(self, seconds: float) -> Whereabouts:
        """For the ranks, which give up on a node that sends nothing for this long."""
        holders = {file: [peer.node for peer in self.holders(file)] for file in self.entries}
        return Whereabouts(self.name, len(self.manifest), peer_shelves(self.name, holders, "", seconds))

    def by_first_holder(self, files: Iterable[str]) -> dict[Peer, dict[str, FileEntry]]:
        """It must be whole."""
        found: dict[Peer, dict[str, FileEntry]] = defaultdict(dict)
        for file in files:
            found[self.holders(file)[0]][file] = self.entries[file]
        return found


def keepers(peers: Iterable[Peer], copies: int) -> dict[Peer, list[Peer]]:
    """For each of these nodes that is not lost, those that are to have its copies."""
    return holders_among([peer for peer in peers if peer.lost is None], copies)


def spread(held: HeldCheckpoint, placement: Mapping[Peer, list[Peer]], clock: Clock) -> str | None:
    """Have each file of a whole checkpoint copied to its holder's keepers. Returns what went wrong."""
    wanted: dict[Peer, dict[Peer, Mapping[str, FileEntry]]] = defaultdict(dict)
    for source, files in held.by_first_holder(held.entries).items():
        for keeper in placement.get(source, ()):
            wanted[keeper][source] = files
    problems = list[str]()

    def note(keeper: Peer, names: list[str], call: Future[Message | None]) -> None:
        del wanted[keeper]
        if not isinstance(result := call.result(), HeldFetched):
            problems.append(f"{keeper.node.host} was lost")
            return
        held.add(keeper, (name for name in names if name not in result.missing))
        problems.extend(filter(None, [result.problem]))

    folder = str(held.checkpoint.path)
    for keeper, sources in list(wanted.items()):
        asked = [
            WantedFile(folder, name, entry, (source.node.id,))
            for source, some in sources.items()
            for name, entry in some.items()
        ]
        call = keeper.call(FetchHeld(tuple(asked), tuple(source.node for source in sources)))
        call.add_done_callback(functools.partial(note, keeper, [file.name for file in asked]))
    # A node answers when its bytes stop coming. A lost node's files may be with a keeper that has yet to answer.
    clock.until(lambda: not wanted or (problems and held.whole) or clock.hurried)
    return problems[0] if problems else "interrupted" if wanted else None
