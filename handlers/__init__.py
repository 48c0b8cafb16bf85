"""What a training script uses. Importing this package does not import torch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .control.link import failure_pending, long_section
    from .data.loader import ResumableLoader
    from .failure.rewind import Rewind
    from .guard import Guard, protect
    from .integrations.lightning.callback import SafeLaunchCallback
    from .store_barrier import barrier

__all__ = [
    "Guard",
    "ResumableLoader",
    "Rewind",
    "SafeLaunchCallback",
    "barrier",
    "failure_pending",
    "long_section",
    "protect",
]

_HOMES = {
    "Guard": "guard",
    "protect": "guard",
    "failure_pending": "control.link",
    "long_section": "control.link",
    "ResumableLoader": "data.loader",
    "Rewind": "failure.rewind",
    "barrier": "store_barrier",
    "SafeLaunchCallback": "integrations.lightning.callback",
}


def __getattr__(name: str) -> Any:
    # A cold worker passes through here before its script has set the variables that torch reads at import.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "ResumableLoader":
        from safelaunch.frameworks import frameworks

        for framework in frameworks():
            framework.expect_loaders()
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
