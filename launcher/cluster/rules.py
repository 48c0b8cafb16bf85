"""Who leads, who follows on, and who trains. Pure functions."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from ..protocol.membership import Claim, Node
from .settings import Settings

HEIRS = 4  # each keeps a copy of the evidence on every rank


def may_replace(holder: Claim | None, mine: Claim, launch: str | None, dead: Collection[str]) -> bool:
    """Whether `mine`, from a node of `launch`, may take the place of what the store holds.

    A node that has only just come gives way to one with workers, which may be in the middle of a rescue.
    """
    if holder is None or holder.node.id == mine.node.id:
        return True
    if holder.verdict is not None:
        return holder.verdict.launch != launch
    return holder.node.id in dead or (mine.established and not holder.established)


def heirs(roster: Sequence[Node]) -> tuple[Node, ...]:
    """Spread over the roster, since neighbours tend to share a switch and a power supply."""
    others = roster[1:]
    return tuple(others[:: max(1, len(others) // HEIRS)][:HEIRS])


def pick(candidates: Sequence[Node], settings: Settings, world_size: int | None) -> list[Node] | None:
    """The roster, from candidates in order of preference with the leader first. None if they are too few."""
    roster: list[Node] = []
    if candidates and candidates[0].node_rank is not None:
        by_rank = {node.node_rank: node for node in reversed(candidates)}
        roster = [by_rank[rank] for rank in range(settings.most) if rank in by_rank]
    else:
        ranks = 0
        for node in candidates:
            fits = world_size is None or not roster or ranks + node.ranks <= world_size
            if len(roster) < settings.most and fits:
                roster.append(node)
                ranks += node.ranks
    enough = len(roster) >= settings.least and world_size in (None, ranks_of(roster))
    return roster if enough else None


def ranks_of(roster: Sequence[Node]) -> int:
    return sum(node.ranks for node in roster)


def disagreement(ours: Mapping[str, str], theirs: Mapping[str, str], us: Node, them: Node) -> str | None:
    for name, value in ours.items():
        if theirs.get(name) != value:
            return f"the nodes disagree on {name}: {them.host} has {theirs.get(name)}, and {us.host} has {value}"
    return None
