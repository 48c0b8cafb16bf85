"""Lightning calls this for every `Trainer` in the environment, so outside safelaunch it imports and adds nothing."""

from __future__ import annotations

import os
from typing import Any

from safelaunch import drill
from safelaunch.messages import AGENT_VARIABLE


def callbacks() -> list[Any]:
    # In this order, since under --no-python a drill begins only when the first has reached the agent.
    return [*_protecting(), *_rehearsing()]


def _protecting() -> list[Any]:
    if AGENT_VARIABLE not in os.environ:
        return []
    from .failure import capture

    if (agent := capture.attach()) is None or "lightning" in agent.welcome.frameworks_off:
        return []
    from .integrations.lightning.callback import SafeLaunchCallback

    return [SafeLaunchCallback()]


def _rehearsing() -> list[Any]:
    if drill.VARIABLE not in os.environ:
        return []
    from .integrations.lightning.rehearsal import DrillCallback

    return [DrillCallback()]
