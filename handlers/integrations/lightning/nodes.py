"""Gives Lightning the number of nodes that this attempt has, whatever the script states."""

from __future__ import annotations

import os

from ...startup.importhooks import when_imported
from . import lightning_adapter as adapter


def follow_node_count(nodes: int) -> None:
    first: list[tuple[object, ...]] = []

    def choose(one_device: bool, stated: int, strategy: object) -> int | None:
        """A script may also make a trainer for one device, as for a test on rank 0. That one stays as it is."""
        flags = one_device, stated, strategy if isinstance(strategy, str) else type(strategy)
        local = one_device and stated == 1
        if local and os.environ.get("LOCAL_WORLD_SIZE") != "1":
            return None
        first[:] = first or [flags]
        return nodes if flags == first[0] or not local else None

    for name in adapter.CONNECTORS:
        when_imported(name, lambda module: adapter.choose_num_nodes(module, choose))
