"""Lightning calls this for every `Trainer` in the environment, so outside safelaunch it imports and adds nothing."""

from __future__ import annotations

import os
from typing import Any

from safelaunch.messages import AGENT_VARIABLE


def callbacks() -> list[Any]:
    if AGENT_VARIABLE not in os.environ:
        return []
    from . import capture

    if (agent := capture.attach()) is None or not agent.welcome.lightning:
        return []
    from .lightning_callback import SafeLaunchCallback

    return [SafeLaunchCallback()]
