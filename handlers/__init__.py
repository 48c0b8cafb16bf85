"""What a training script uses. Importing this package does not import torch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .guard import Guard, protect
    from .lightning_callback import SafeLaunchCallback
    from .link import failure_pending, long_section
    from .loader import ResumableLoader
    from .store_barrier import barrier

__all__ = ["Guard", "ResumableLoader", "SafeLaunchCallback", "barrier", "failure_pending", "long_section", "protect"]

_HOMES = {
    "Guard": "guard",
    "protect": "guard",
    "failure_pending": "link",
    "long_section": "link",
    "ResumableLoader": "loader",
    "barrier": "store_barrier",
    "SafeLaunchCallback": "lightning_callback",
}


def __getattr__(name: str) -> Any:
    # A cold worker passes through here before its script has set the variables that torch reads at import.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
