"""Which nodes keep copies of what a node holds."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ..protocol.membership import Node


def copy_holders(nodes: Sequence[Node], copies: int) -> dict[str, tuple[Node, ...]]:
    """For each node's id, the `copies` others that hold its copies, or all others if there are fewer.

    They are the next ones in a ring. A host that has the bytes already is taken only when no other is left.
    """
    by_host: dict[str, list[Node]] = {}
    for node in nodes:
        by_host.setdefault(node.host, []).append(node)
    hosts, holders = list(by_host.values()), {}
    for here, neighbours in enumerate(hosts):
        for place, node in enumerate(neighbours):
            # Each round visits every host once, and this node's own host last.
            visits = (
                (turn, (here + ahead) % len(hosts)) for turn in itertools.count() for ahead in range(1, len(hosts) + 1)
            )
            others = (
                hosts[host][(place + turn + (host == here)) % len(hosts[host])]
                for turn, host in visits
                if turn + (host == here) < len(hosts[host])
            )
            holders[node.id] = tuple(itertools.islice(others, min(copies, len(nodes) - 1)))
    return holders
