"""From the agents' records of each other to what a caller needs on the binary channel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from safelaunch.bulk import Shelf, ticket_for
from safelaunch.peer_files import PeerShelves

from ..protocol.membership import Node


def shelf_on(node: Node, name: str) -> Shelf:
    return Shelf(name, node.host, node.address, node.data_port, ticket_for(node.secret, name.encode()).hex())


def peer_shelves(shelf: str, holders: Mapping[str, Sequence[Node]], me: str, seconds: float) -> PeerShelves:
    """For the workers of the node `me`, who learn no secret from it. `holders` is by the file's name."""
    nodes = {node.id: node for found in holders.values() for node in found if node.id != me}
    numbers = {name: number for number, name in enumerate(nodes)}
    files = {name: tuple(numbers[node.id] for node in found if node.id != me) for name, found in holders.items()}
    shelves = tuple(shelf_on(node, shelf) for node in nodes.values())
    return PeerShelves(shelves, {name: found for name, found in files.items() if found}, seconds)
