"""Keeps this process from removing a checkpoint's files while its manifest may still be on its way.

A request that creates an object cannot be called back. If it came after the removal, an empty checkpoint would count
as published.
"""

from __future__ import annotations

import contextlib
import errno
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from . import connection

LATE_SECONDS = 900.0  # S3 takes no request that was signed longer ago
_UNANSWERED = (errno.ECANCELED, errno.ETIMEDOUT)


class ManifestFence:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sending: Counter[Path] = Counter()
        self._unanswered_at: dict[Path, float] = {}
        self._closed: set[Path] = set()

    @contextlib.contextmanager
    def sending(self, manifest: Path) -> Iterator[None]:
        """Raises FileNotFoundError after `close`."""
        with self._lock:
            if manifest in self._closed:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(manifest.parent))
            self._sending[manifest] += 1
        began, is_answered = time.monotonic(), True
        try:
            yield
        except OSError as error:
            is_answered = error.errno not in _UNANSWERED
            raise
        finally:
            with self._lock:
                self._sending -= Counter([manifest])
                # A later try may have succeeded where an earlier one is still under way.
                if not is_answered or time.monotonic() - began >= connection.ANSWER_SECONDS:
                    self._unanswered_at[manifest] = time.monotonic()

    def close(self, manifest: Path) -> None:
        """None is sent from now on. Raises BlockingIOError if one may yet arrive."""
        with self._lock:
            if (
                self._sending[manifest]
                or time.monotonic() < self._unanswered_at.get(manifest, -math.inf) + LATE_SECONDS
            ):
                raise BlockingIOError(errno.EAGAIN, "its manifest may still be on its way", str(manifest.parent))
            self._closed.add(manifest)

    def reopen(self, manifest: Path) -> None:
        with self._lock:
            self._closed.discard(manifest)
