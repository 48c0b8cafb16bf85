"""Offers `etcd3` to stock torchrun. torch loads this while it is being imported, so it imports nothing itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def creator() -> Callable[[Any], Any]:
    def create(parameters: Any) -> Any:
        from .torchrun_etcd import create_handler

        return create_handler(parameters)

    return create
