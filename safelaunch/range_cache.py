"""Reads ahead in objects that never change, for a storage whose every request is slow. Its readers share the bytes."""

from __future__ import annotations

import operator
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

CAPACITY_BYTES = 1 << 28
_LARGEST_SPAN, _SMALLEST_SPAN = 1 << 23, 1 << 18
_FURTHEST_AHEAD = 1 << 27
_GROWTH = 4  # a reader has this many times as much fetched ahead as it has read in a row
_GAP_BYTES = 1 << 18  # a reader that skips no more than this still reads in a row
_MOST_REQUESTS = 16  # for bytes that nobody waits for yet
_IDLE_SECONDS = 2.0
_START = operator.attrgetter("start")


@dataclass(eq=False)
class _Span:
    path: Path
    start: int
    end: int
    data: Future[bytes | memoryview] = field(default_factory=Future)
    used_at: float = field(default_factory=time.monotonic)
    passed_by: set[object] = field(default_factory=set)


class RangeCache:
    """Any thread may call. It keeps `capacity` bytes at most, beyond those that a reader is waiting for."""

    def __init__(
        self,
        get: Callable[[Path, int, int], bytes | memoryview],
        size: Callable[[Path], int],
        capacity: int = CAPACITY_BYTES,
        readers: int = 1,
    ) -> None:
        """Bytes that `readers` have gone past are freed at once."""
        self.get, self._size, self._capacity, self._readers = get, size, capacity, readers
        self._lock = threading.Lock()
        self._spans: dict[Path, list[_Span]] = {}
        self._sizes: dict[Path, int] = {}
        self._nbytes = self._requests = 0

    def read(self, reader: object, path: Path, start: int, length: int, run: int) -> memoryview:
        """Some of the bytes from `start` on, and none at the object's end. The reader has just read `run` in a row."""
        if run >= _SMALLEST_SPAN and path not in self._sizes:
            self._sizes[path] = self._size(path)
        with self._lock:
            ahead = min(_GROWTH * run, _FURTHEST_AHEAD, self._capacity // (2 * max(1, len(self._spans))))
            step = min(_LARGEST_SPAN, max(_SMALLEST_SPAN, ahead // _GROWTH))
            if (span := self._find(path, start)) is None:
                self._make_room(nbytes := min(_LARGEST_SPAN, max(length, min(step, run))), lambda _: True)
                span = self._fetch(path, start, start + nbytes)
            span.used_at = time.monotonic()
            if run:
                self._pass(reader, path, min(start + length, span.end))
                self._look_ahead(path, span.end, min(start + length + ahead, self._sizes.get(path, 0)), step)
        return memoryview(span.data.result())[start - span.start :][:length]

    def forget(self, path: Path | None = None) -> None:
        """Free what is kept of one object or, with None, all that has not been used for a while."""
        with self._lock:
            for span in [span for spans in self._spans.values() for span in spans]:
                if span.path == path or (path is None and _is_idle(span)):
                    self._drop(span)

    def _find(self, path: Path, position: int) -> _Span | None:
        return next((span for span in self._spans.get(path, ()) if span.start <= position < span.end), None)

    def _pass(self, reader: object, path: Path, position: int) -> None:
        for span in [span for span in self._spans.get(path, ()) if span.end <= position]:
            span.passed_by.add(reader)
            if len(span.passed_by) >= self._readers:
                self._drop(span)

    def _look_ahead(self, path: Path, position: int, limit: int, step: int) -> None:
        for known in sorted(self._spans.get(path, ()), key=_START):  # most are under way already
            if known.start <= position < known.end:
                position = known.end
        while position < limit and self._requests < _MOST_REQUESTS:
            if (span := self._find(path, position)) is None:
                if not self._make_room(step, lambda span: bool(span.passed_by) or _is_idle(span)):
                    return
                span = self._fetch(path, position, min(position + step, self._sizes[path]))
            position = span.end

    def _make_room(self, nbytes: int, may_go: Callable[[_Span], bool]) -> bool:
        if self._nbytes + nbytes > self._capacity:
            spans = (span for spans in self._spans.values() for span in spans if span.data.done() and may_go(span))
            for span in sorted(spans, key=lambda span: (not span.passed_by, span.used_at)):
                if self._nbytes + nbytes > self._capacity:
                    self._drop(span)
        return self._nbytes + nbytes <= self._capacity

    def _fetch(self, path: Path, start: int, end: int) -> _Span:
        spans = self._spans.setdefault(path, [])
        spans.append(span := _Span(path, start, min([end, *(other.start for other in spans if other.start > start)])))
        self._nbytes, self._requests = self._nbytes + span.end - start, self._requests + 1
        threading.Thread(target=self._fill, args=(span,), name="safelaunch-download", daemon=True).start()
        return span

    def _fill(self, span: _Span) -> None:
        try:
            span.data.set_result(self.get(span.path, span.start, span.end - span.start))
        except BaseException as error:
            with self._lock:
                self._drop(span)  # only those who wait for it now get the error
            span.data.set_exception(error)
        with self._lock:
            self._requests -= 1

    def _drop(self, span: _Span) -> None:
        if span in (spans := self._spans.get(span.path, [])):
            spans.remove(span)
            self._nbytes -= span.end - span.start
            if not spans:
                del self._spans[span.path]


def _is_idle(span: _Span) -> bool:
    return time.monotonic() - span.used_at > _IDLE_SECONDS


class CachedFile:
    """One reader's way through one object."""

    def __init__(self, cache: RangeCache, path: Path, reader: object = None) -> None:
        self._cache, self._path, self._reader = cache, path, reader
        self._recent: deque[range] = deque(maxlen=2)
        self._run = 0

    def read(self, position: int, length: int) -> list[memoryview]:
        """`length` bytes in all, or fewer if the object ends first."""
        if any(position in read for read in self._recent):  # they were wrong, and may have changed on their way
            return [memoryview(self._cache.get(self._path, position, length))]
        if not (self._recent and 0 <= position - self._recent[-1].stop <= _GAP_BYTES):
            self._run = 0
        parts, at, end = [], position, position + length
        while at < end and (part := self._cache.read(self._reader, self._path, at, end - at, self._run)):
            parts.append(part)
            at += len(part)
        self._recent.append(range(position, at))
        self._run += at - position
        return parts

    def read_into(self, memory: memoryview, position: int) -> int:
        filled = 0
        for part in self.read(position, len(memory)):
            memory[filled : filled + len(part)] = part
            filled += len(part)
        return filled

    def close(self) -> None:
        self._cache.forget(self._path)
