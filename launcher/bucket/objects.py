"""Requests for single objects, repeated until their outcome is known.

A write that gets no reply may have been done, or may be done much later. So each is conditional on the version that
it replaces, which makes a late one harmless, and carries a token, by which it is recognised when it is read back.
"""

from __future__ import annotations

import errno
import random
import secrets
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from safelaunch import checkpoint as ckpt
from safelaunch.errors import StorageError
from safelaunch.transfer import note_moved

from .connection import BucketConnection
from .patience import Patience
from .replies import NOT_THE_SERVER, WRONG_SETTINGS, BareNotFoundError, ConditionError, RequestError, translated
from .sending import Sending

T = TypeVar("T")

LOCK = ".safelaunch-lock"  # every run's directory has it
SMALL_BYTES = 1 << 16  # a body that is sent at once on any link
_TOKEN = "safelaunch"  # the name of an object's metadata field
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 2.0
_TRIES_IF_REFUSED = 3
_PAGE = 1000  # names in one reply
_RELISTINGS = 2
_PIECE_BYTES = 1 << 20
_COPY_RATE = 10 << 20  # bytes a second: a copy within the server shows no movement, so it is given this much time


@dataclass(frozen=True)
class ObjectVersion:
    e_tag: str | None
    version: str | None
    size: int
    token: str | None

    @property
    def condition(self) -> dict[str, str]:
        return {name: value for name, value in (("e_tag", self.e_tag), ("version", self.version)) if value}


@dataclass
class Experience:
    """What this process knows of a bucket, by which it judges later replies."""

    has_answered: bool = False
    runs: set[str] = field(default_factory=set)  # the keys of run directories
    given_up: deque[str] = field(default_factory=lambda: deque(maxlen=4096))  # tokens of writes that may yet arrive


def new_token() -> str:
    return secrets.token_hex(16)


def attributes(token: str) -> dict[str, str]:
    return {_TOKEN: token}


class Objects:
    """By key. Every failure is an OSError that names the object's URL."""

    def __init__(
        self,
        connection: BucketConnection,
        experience: Experience,
        confirm: Callable[[], None] = lambda: None,
        patience: Patience | None = None,
    ) -> None:
        """`confirm` is called before each try of a write, and may raise."""
        self.connection, self.confirm, self.patience = connection, confirm, patience or Patience()
        self.experience = experience

    def error(self, number: int | None, why: str | None, key: str) -> OSError:
        return OSError(number, why, f"{self.connection.url}/{key}")

    def _persist(self, key: str, request: Callable[[], T], reads: bool, progress: Callable[[], int] = int) -> T:
        """Try for as long as the patience lasts, counted from the first failure since `progress` last changed."""
        tries, since, pause, reached = 0, 0.0, _FIRST_PAUSE, -1
        while True:
            try:
                result = request()
            except FileNotFoundError as error:
                raise self.error(error.errno, error.strerror, key) from None
            except RequestError as error:
                if error.errno == errno.ENOKEY and self.experience.has_answered:
                    error = RequestError(errno.EIO, "the service that gives credentials has stopped doing so")
                if reached != (reached := progress()):
                    tries, since, pause = 0, time.monotonic(), _FIRST_PAUSE
                tries += 1
                is_final = error.errno in WRONG_SETTINGS and tries >= _TRIES_IF_REFUSED
                if is_final or not self.patience.goes_on(error, since):
                    kind = StorageError if reads else OSError
                    raise kind(error.errno, error.strerror, f"{self.connection.url}/{key}") from None
            else:
                self.experience.has_answered = True
                return result
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
            note_moved(0)  # which raises if the transfer has been given up
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _open(self, key: str, **options: Any) -> tuple[Any, ObjectVersion]:
        reply = translated(lambda: self.connection.quick.get(key, options=options))
        meta = reply.meta
        if meta["e_tag"] == '""':  # SeaweedFS has folders, and serves one as an empty object
            raise FileNotFoundError(errno.ENOENT, "No such object")
        if meta["e_tag"] is None:
            raise RequestError(errno.EIO, NOT_THE_SERVER)
        return reply, ObjectVersion(meta["e_tag"], meta["version"], meta["size"], reply.attributes.get(_TOKEN))

    def _look(self, key: str) -> ObjectVersion | None:
        try:
            try:
                return self._open(key, head=True)[1]
            except BareNotFoundError:
                return self._open(key)[1]
        except FileNotFoundError:
            return None

    def look(self, key: str) -> ObjectVersion | None:
        return self._persist(key, lambda: self._look(key), reads=True)

    def fetch(self, key: str, start: int, end: int | None, take: Callable[[int, bytes], None]) -> ObjectVersion | None:
        """Give `take` each piece of a range, with its offset in that. None if the object ends before the range.

        A broken reply is continued. If the object has been replaced by then, the offsets begin again at 0.
        """
        done, furthest, version = 0, 0, None

        def request() -> ObjectVersion | None:
            nonlocal done, furthest, version
            at = start + done
            span = {"range": (at, end)} if end is not None else {"range": {"offset": at}} if at else {}
            try:
                reply, found = self._open(key, **span)
            except RequestError as error:
                # Servers differ in how they refuse a range beyond the end.
                if not span or (now := self._look(key)) is None or now.size > at:
                    raise
                if done and now != version:
                    done = 0
                    raise error
                return version if done else None
            if done and found != version:
                done = 0
                raise RequestError(errno.EAGAIN, "it keeps being replaced")
            version, pieces = found, translated(lambda: reply.stream(_PIECE_BYTES))
            wanted = min(found.size, found.size if end is None else end) - start
            while done < wanted:
                if (piece := translated(lambda: next(pieces, None))) is None:
                    raise RequestError(errno.EIO, "the reply ended early")
                take(done, piece)
                done += len(piece)
                furthest = max(furthest, done)
            translated(lambda: next(pieces, None))  # only a reply that was read to its end leaves its connection open
            return found

        return self._persist(key, request, reads=True, progress=lambda: furthest)

    def read(self, key: str, start: int = 0, end: int | None = None) -> tuple[bytes, ObjectVersion | None]:
        pieces: list[bytes] = []

        def take(offset: int, piece: bytes) -> None:
            if not offset:
                pieces.clear()
            pieces.append(piece)

        found = self.fetch(key, start, end, take)
        return b"".join(pieces) if found is not None and found.size > start else b"", found

    def view(self, key: str, start: int, end: int) -> memoryview | None:
        """One try at a range, into memory of obstore's and without the interpreter's lock. None if that fails."""
        try:
            reply, found = self._open(key, range=(start, end))
            data = memoryview(translated(lambda: reply.bytes()))
        except OSError:
            return None
        return data if len(data) == min(end, found.size) - start else None

    def list(self, prefix: str) -> dict[str, datetime | None]:
        """The names directly below `prefix`, with the server's time of each object. A folder's ends with a slash.

        obstore takes almost any reply with status 200 for an empty last page. So a listing that may end in one never
        decides alone. It is believed in the end, since some servers go on showing a folder that has been emptied.
        """

        def request() -> dict[str, datetime | None]:
            names = self._list(prefix)
            for _ in range(_RELISTINGS):
                if len(names) % _PAGE or (not names and self._is_surely_empty(prefix)):
                    break
                names = max(self._list(prefix), names, key=len)
            return names

        return self._persist(prefix, request, reads=True)

    def _list(self, prefix: str) -> dict[str, datetime | None]:
        found, lead = translated(lambda: self.connection.quick.list_with_delimiter(prefix or None)), len(prefix)
        names = {meta["path"][lead:].lstrip("/"): meta["last_modified"] for meta in found["objects"]}
        names |= {folder[lead:].strip("/") + "/": None for folder in found["common_prefixes"]}
        return {name: time for name, time in names.items() if name.strip("/")}  # consoles mark a folder so

    def _is_surely_empty(self, prefix: str) -> bool:
        """For a folder that has just been listed as empty. Raises RequestError if listings are shown to be wrong."""
        folder = Path(prefix)
        if ckpt.Folder.at(folder) is not None:
            witness = folder / ckpt.MANIFEST
        else:
            runs = (run for run in (folder, *folder.parents) if "/".join(run.parts) in self.experience.runs)
            if (run := next(runs, None)) is None:
                return False
            if run != folder and (names := self._list("/".join(run.parts))):
                return f"{folder.relative_to(run).parts[0]}/" not in names and bool(len(names) % _PAGE)
            witness = run / LOCK
        if self._look(str(witness)) is not None:
            raise RequestError(errno.EIO, "the server lists a folder as empty, and it is not")
        return True

    def put(self, key: str, data: bytes) -> None:
        """It gives way only to another's write that may have come after ours. Our own late one cannot have."""
        self.replace(key, data, self.look(key), insists=True)

    def replace(self, key: str, data: bytes, old: ObjectVersion | None, insists: bool = False) -> ObjectVersion | None:
        """Write the object if it is still `old`, or absent for None. Returns None if someone else has changed it."""
        token, is_repeated, unanswered = new_token(), False, 0

        def send() -> ObjectVersion:
            self.confirm()
            mode = "create" if old is None else old.condition
            keywords = {"mode": mode, "attributes": attributes(token), "use_multipart": False}
            connection, sending = self.connection, Sending(self.connection.ports)
            if len(data) <= SMALL_BYTES:
                reply = translated(lambda: connection.quick.put(key, data, **keywords))
            else:
                reply = sending.run(lambda: connection.patient.put_async(key, data, **keywords))
            return ObjectVersion(reply["e_tag"], reply["version"], len(data), token)

        def request() -> ObjectVersion | None:
            nonlocal is_repeated, unanswered, old
            if not is_repeated or (now := self._look(key)) == old:
                is_repeated, unanswered = True, unanswered + 1
                try:
                    return send()
                except (ConditionError, FileNotFoundError) as error:
                    unanswered -= 1
                    if (now := self._look(key)) == old:  # as after a 409, if the other write has failed too
                        raise RequestError(errno.EIO, error.strerror) from None
            if now is not None and now.token == token:
                return now
            if insists and (not unanswered or now is None or now.token in self.experience.given_up):
                old = now
                raise RequestError(errno.EAGAIN, "it keeps being replaced")
            return None

        try:
            return self._persist(key, request, reads=False)
        except OSError:
            self.experience.given_up.append(token)
            raise

    def delete(self, key: str, old: ObjectVersion) -> None:
        """No try but the first is made without seeing that the object is still `old`."""
        is_repeated = False

        def request() -> None:
            nonlocal is_repeated
            if not is_repeated or self._look(key) == old:
                is_repeated = True
                self.confirm()
                translated(lambda: self.connection.quick.delete(key))

        try:
            self._persist(key, request, reads=False)
        except FileNotFoundError:
            return

    def copy(self, source: str, target: str, nbytes: int) -> None:
        def request() -> None:
            self.confirm()
            store = self.connection.patient
            Sending(()).run(lambda: store.copy_async(source, target), nbytes / _COPY_RATE)
            if (found := self._look(target)) is None or found.size != nbytes:  # a failed copy can have status 200
                raise RequestError(errno.EIO, "the server's copy is not whole")

        self._persist(target, request, reads=False)
