"""Many small requests at once, where each waits for a round trip."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from .locations import BucketPath

T = TypeVar("T")
R = TypeVar("R")

REQUESTS = 16
TRANSFERS = 4  # each is in parallel itself, and holds its parts in memory


def for_each(work: Callable[[T], R], items: Iterable[T], where: Path, at_once: int = REQUESTS) -> list[R]:
    """`map`, on several threads if `where` is in a bucket. An error is raised once nothing runs any more."""
    items = list(items)
    if not isinstance(where, BucketPath) or len(items) < 2:
        return list(map(work, items))
    pool, interrupted = ThreadPoolExecutor(at_once, "safelaunch-requests"), False
    try:
        return list(pool.map(work, items))
    except KeyboardInterrupt:
        interrupted = True
        raise
    finally:
        pool.shutdown(wait=not interrupted, cancel_futures=True)
