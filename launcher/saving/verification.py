"""Has the nodes read a checkpoint's files, each its share, and decides from their word whether one is damaged."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from safelaunch.checkpoint import MISSING, FileEntry
from safelaunch.errors import NodeError
from safelaunch.messages import Message

from ..cluster.group import Group
from ..cluster.peers import Peer
from ..protocol.checks import CheckFiles, FilesChecked, StopChecking

_LOOKS = 8  # in one timeout. Looks are counted and not seconds, so a job that was suspended does not seem stalled
_REPORT_SECONDS = 0.5
_FILE_BYTES = 1 << 16  # what opening a file weighs as


def deal(files: Mapping[str, FileEntry], loads: Sequence[int]) -> list[dict[str, FileEntry]]:
    """A share for each node, given the bytes that each has yet to read. The largest file goes to the idlest first."""
    shares: list[dict[str, FileEntry]] = [{} for _ in loads]
    idlest = sorted((load, number) for number, load in enumerate(loads))
    for path, entry in sorted(files.items(), key=lambda item: -item[1].size):
        load, number = idlest[0]
        shares[number][path] = entry
        heapq.heapreplace(idlest, (load + entry.size + _FILE_BYTES, number))
    return shares


@dataclass
class _Checker:
    """A node, and what it still owes."""

    files: dict[str, FileEntry] = field(default_factory=dict)
    orders: set[int] = field(default_factory=set)
    quiet_looks: int = 0


class Verification:
    """A node that is lost, stalls or gets errors has its share given to the others.

    Passing over a checkpoint cannot be undone, so a flaw counts once a second node has found it, and one of the two is
    the leader. Only a leader with no other node to ask goes by its own reading.
    """

    def __init__(
        self, group: Group, peers: Sequence[Peer], timeout: float, numbers: Iterator[int], warn: Callable[[str], None]
    ) -> None:
        self.flaws: dict[str, str | None] = {}  # by path, for each file that is settled
        self.damaged: str | None = None  # the first of them that has a flaw
        self.nbytes = 0  # that have been read so far
        self.misreaders: dict[Peer, str] = {}  # each has read wrong bytes from this file, which is whole
        self._group, self._timeout, self._numbers, self._warn = group, timeout, numbers, warn
        self._checkers = {peer: _Checker() for peer in peers if peer.lost is None}
        self._files: Mapping[str, FileEntry] = {}
        self._undealt: list[str] = []
        self._suspects: dict[str, tuple[Peer, str]] = {}  # by path: who has found which flaw
        self._trouble = self._own_trouble = "no node is left to read it"
        self._over = False

    @property
    def able(self) -> list[Peer]:
        """The nodes that have not been given up."""
        return list(self._checkers)

    def run(self, files: Mapping[str, FileEntry], must_stop: Callable[[], bool]) -> None:
        """Returns once all are whole, one is damaged, or `must_stop` holds. Raises NodeError if no node can tell."""
        group, self._files, self._undealt = self._group, files, list(files)

        def is_over() -> bool:
            return self.damaged is not None or len(self.flaws) == len(files) or must_stop()

        group.clock.later(self._timeout / _LOOKS, self._look)
        try:
            with group.heard.subscribe(self._hear), group.lost.subscribe(self._give_up):
                while not is_over():
                    self._deal()
                    group.clock.until(lambda: self._undealt or is_over())
        finally:
            self._over = True
            for peer, checker in list(self._checkers.items()):
                if checker.files:
                    peer.send(StopChecking())

    def _deal(self) -> None:
        me, paths, self._undealt = self._group.me, self._undealt, []
        accusers = {path: self._suspects[path][0] for path in paths if path in self._suspects}
        own = [path for path, peer in accusers.items() if peer is me]
        others = [peer for peer in self._checkers if peer is not me]
        if own and not others:
            self._settle(own[0], self._suspects[own[0]][1])
            return
        if len(own) < len(accusers) and me not in self._checkers:
            raise NodeError(self._own_trouble)
        self._send([path for path, peer in accusers.items() if peer is not me], [me])
        self._send(own, others)
        self._send([path for path in paths if path not in accusers], self.able)

    def _send(self, paths: Sequence[str], peers: Sequence[Peer]) -> None:
        if not paths:
            return
        if not peers:
            raise NodeError(self._trouble)
        checkers = [self._checkers[peer] for peer in peers]
        loads = [sum(entry.size for entry in checker.files.values()) for checker in checkers]
        shares = deal({path: self._files[path] for path in paths}, loads)
        for peer, checker, share in zip(peers, checkers, shares, strict=True):
            if share:
                checker.orders.add(number := next(self._numbers))
                checker.files.update(share)
                peer.send(CheckFiles(number, share, min(_REPORT_SECONDS, self._timeout / _LOOKS)))

    def _hear(self, peer: Peer, news: Message) -> None:
        checker = self._checkers.get(peer)
        if not isinstance(news, FilesChecked) or checker is None or news.number not in checker.orders:
            return
        self.nbytes, checker.quiet_looks = self.nbytes + news.nbytes, 0
        for path, flaw in news.flaws.items():
            del checker.files[path]
            if flaw is not None and path not in self._suspects:
                self._suspects[path] = peer, flaw
                self._undealt.append(path)
            else:
                self._settle(path, flaw)
        if news.error is not None:
            self._give_up(peer, news.error)

    def _settle(self, path: str, flaw: str | None) -> None:
        self.flaws[path] = flaw
        if flaw is not None:
            self.damaged = self.damaged or path
        elif path in self._suspects and self._suspects[path][1] != MISSING:
            self.misreaders[self._suspects[path][0]] = path

    def _look(self) -> None:
        if self._over:
            return
        for peer, checker in list(self._checkers.items()):
            checker.quiet_looks = checker.quiet_looks + 1 if checker.files else 0
            if checker.quiet_looks > _LOOKS:
                path = next(iter(checker.files))
                self._give_up(peer, f"the storage gave nothing of {path} for the length of --rescue-timeout")
        self._group.clock.later(self._timeout / _LOOKS, self._look)

    def _give_up(self, peer: Peer, trouble: str | None = None) -> None:
        """With no `trouble`, the node is lost."""
        if (checker := self._checkers.pop(peer, None)) is None:
            return
        self._undealt += checker.files
        if trouble is not None:
            self._trouble = trouble
            if peer is self._group.me:
                self._own_trouble = trouble
            peer.send(StopChecking())
            if self._checkers:
                self._warn(f"on {peer.node.host}, {trouble}; other nodes verify its share")
