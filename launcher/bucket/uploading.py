"""Uploads a stream in parallel parts. All uploads of a process share one bound on their memory."""

from __future__ import annotations

import collections
import contextlib
import errno
import threading
from collections.abc import AsyncIterator, Iterable, Iterator

from safelaunch.storage import SizedParts
from safelaunch.transfer import REPORT_SECONDS

from .objects import Objects, attributes, new_token
from .open_uploads import OpenUpload, OpenUploads
from .sending import Sending

MEMORY_BYTES = 384 << 20
PART_BYTES = 8 << 20
MOST_PARTS = 10_000
_LARGEST_PART = 4000 << 20  # Azure's limit, which is the lowest
_PARALLEL = 8
_UNCOUNTED_BYTES = 1 << 20  # a stream that ends within these does not wait for memory


def part_size(nbytes: int) -> int:
    """Enough for twice the expected size, which is 0 if unknown. obstore cannot change it during an upload."""
    if not nbytes:
        return 2 * PART_BYTES
    return min(PART_BYTES * max(1, -(-2 * nbytes // (MOST_PARTS * PART_BYTES))), _LARGEST_PART)


class Allowance:
    """Bytes of memory, handed out in the order of asking. Whoever asks for more than there is gets all of it."""

    def __init__(self, nbytes: int) -> None:
        self._total = self._free = nbytes
        self._waiting: collections.deque[object] = collections.deque()
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def taken(self, nbytes: int, sending: Sending) -> Iterator[None]:
        nbytes, ticket = min(nbytes, self._total), object()
        with self._changed:
            self._waiting.append(ticket)
        try:
            while not self._take(nbytes, ticket):
                sending.look()  # those ahead of us have deadlines of their own
        finally:
            with self._changed:
                self._waiting.remove(ticket)
                self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._free += nbytes
                self._changed.notify_all()

    def _take(self, nbytes: int, ticket: object) -> bool:
        with self._changed:
            granted = self._changed.wait_for(
                lambda: self._waiting[0] is ticket and self._free >= nbytes, REPORT_SECONDS
            )
            self._free -= nbytes * granted
            return granted


_MEMORY = Allowance(MEMORY_BYTES)


class Upload:
    """One object's bytes on their way, taken from `parts` on the caller's thread."""

    def __init__(self, objects: Objects, open_uploads: OpenUploads, key: str, parts: Iterable[bytes]) -> None:
        self._objects, self._open_uploads, self._key = objects, open_uploads, key
        self._part = part_size(parts.nbytes if isinstance(parts, SizedParts) else 0)
        self._parallel = max(1, min(_PARALLEL, MEMORY_BYTES // 3 // self._part - 2))
        self._source = self._pieces(parts)
        self._head: collections.deque[memoryview] = collections.deque()
        self._sending = Sending(objects.connection.ports)
        self._ours: list[OpenUpload] = []
        self._interruption: BaseException | None = None

    def _pieces(self, parts: Iterable[bytes]) -> Iterator[memoryview]:
        for part in parts:
            view = memoryview(bytes(part))  # which copies only a buffer that its owner could use again
            for start in range(0, len(view), PART_BYTES):
                yield view[start : start + PART_BYTES]

    def _ends_within(self, nbytes: int) -> bool:
        held = sum(map(len, self._head))
        while held <= nbytes:
            if (piece := next(self._source, None)) is None:
                return True
            self._head.append(piece)
            held += len(piece)
        return False

    @contextlib.contextmanager
    def begun(self) -> Iterator[bytes | None]:
        """Yields all the bytes if one request will do for them, or else None: then `send_in_parts` is to be called."""
        with contextlib.ExitStack() as memory:
            if not (is_short := self._ends_within(_UNCOUNTED_BYTES)):
                memory.enter_context(_MEMORY.taken((self._parallel + 2) * self._part, self._sending))
                is_short = self._ends_within(PART_BYTES)
            data = b"".join(self._head) if is_short else None
            yield data
            self._sending.note(len(data or b""))

    def send_in_parts(self) -> None:
        """It replaces what is there: obstore has no condition for it. After a failure no part is left, if possible."""
        patience = self._objects.patience.seconds
        token, store = new_token(), self._objects.connection.persistent(patience)
        settings = {"attributes": attributes(token), "chunk_size": self._part, "max_concurrency": self._parallel}
        self._objects.confirm()
        try:
            self._sending.run(
                lambda: store.put_async(self._key, self._feed(), use_multipart=True, **settings), patience
            )
        except BaseException as error:
            failed = self._interruption or error
        else:
            return
        self._open_uploads.abort(self._ours)
        if self._interruption is not None or not isinstance(failed, OSError) or failed.errno == errno.ECANCELED:
            raise failed
        with contextlib.suppress(OSError):  # only the last reply may have been lost
            if failed.errno != errno.ETIMEDOUT and (found := self._objects.look(self._key)) and found.token == token:
                return
        if isinstance(failed, FileNotFoundError):
            raise self._objects.error(errno.EIO, "the server no longer knows the upload", self._key)
        raise self._objects.error(failed.errno, failed.strerror, self._key)

    async def _feed(self) -> AsyncIterator[memoryview]:
        try:
            # obstore has begun the upload by now. If the object has another, we cannot tell which is ours.
            self._ours = found if len(found := self._open_uploads.of(self._key)) == 1 else []
            sent = 0
            while (piece := self._head.popleft() if self._head else next(self._source, None)) is not None:
                if (sent := sent + len(piece)) > MOST_PARTS * self._part:
                    raise self._objects.error(errno.EFBIG, f"it has more than {MOST_PARTS} parts", self._key)
                self._sending.note(len(piece))
                yield piece
            self._objects.confirm()
            self._sending.note(0)
        except Exception as error:
            self._interruption = error
            raise
