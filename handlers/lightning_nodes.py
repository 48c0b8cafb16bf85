"""Gives Lightning the number of nodes that this attempt has, whatever the script states."""

from __future__ import annotations

import os

from . import lightning_adapter as adapter
from .importhooks import when_imported


def follow(nodes: int) -> None:
    first: list[tuple[object, ...]] = []

    def choose(devices: object, stated: int, strategy: object) -> int:
        """A script may also make a trainer for one device, as for a test on rank 0. That one stays as it is."""
        flags = devices, stated, strategy if isinstance(strategy, str) else type(strategy)
        one_device = stated == 1 and (devices in (1, "1") or (isinstance(devices, list) and len(devices) == 1))
        if one_device and os.environ.get("LOCAL_WORLD_SIZE") != "1":
            return stated
        first[:] = first or [flags]
        return nodes if flags == first[0] or not one_device else stated

    for name in adapter.CONNECTORS:
        when_imported(name, lambda module: adapter.choose_num_nodes(module, choose))
