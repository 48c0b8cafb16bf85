"""What a node of a job of several is and knows, whoever leads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..clock import Clock
from ..protocol.membership import Claim, Node, Verdict
from .election import Bid, Election
from .service import NodeService
from .settings import Settings


class LostLeaders:
    """The leaders and heirs that this node could not reach."""

    def __init__(self) -> None:
        self.last_heard_at: float | None = None  # of the last leader that was lost
        self.dead: frozenset[str] = frozenset()  # those that are known to have ended
        self._lost: set[str] = set()

    def __contains__(self, node: str) -> bool:
        return node in self._lost

    def lose(self, node: str, last_heard_at: float | None = None) -> None:
        self._lost.add(node)
        if last_heard_at is not None:
            self.last_heard_at = last_heard_at

    def note_death(self, node: str) -> None:
        self._lost.add(node)
        self.dead |= {node}

    def find(self, node: str) -> None:
        self._lost.discard(node)

    def begin_attempt(self) -> None:
        """Those that are not known to be dead may only have been out of reach, and can be called again."""
        self._lost = set(self.dead)


@dataclass(frozen=True)
class ClusterContext:
    clock: Clock
    settings: Settings
    me: Node
    flags: Mapping[str, str]  # what all nodes must agree on
    election: Election
    store_name: str
    service: NodeService
    has_leases: bool = True  # or else a claim lapses only for a node that has been watching it
    named_run_dir: bool = True  # whether --run-dir was given
    lost: LostLeaders = field(default_factory=LostLeaders)

    def bid(self, established: bool, verdict: Verdict | None = None) -> Bid:
        """Under `static`, only the node that has rank 0 leads, and the others bid only to see who does."""
        claim, ledger = None if self.me.node_rank else Claim(self.me, established, verdict), self.service.ledger
        return Bid(claim, ledger.launch if ledger else None, self.lost.dead)

    def verdict(self) -> Verdict | None:
        """How our launch has ended, if the store says that it has."""
        election, ledger = self.election, self.service.ledger
        verdict = election.holder.verdict if election.known and election.holder else None
        return verdict if verdict and ledger and verdict.launch == ledger.launch else None
