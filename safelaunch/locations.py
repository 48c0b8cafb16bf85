"""Where a run's objects are: at a `Path`, or at a `BucketPath`, which the file system refuses."""

from __future__ import annotations

import re
from pathlib import Path, PosixPath, PurePath
from typing import Any, NoReturn

from .errors import UsageError

SCHEMES = ("s3", "gs", "az")
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_MISTYPED = re.compile(rf"\s*(({'|'.join(SCHEMES)})(:|//)|(https?|file):/)|.*://", re.IGNORECASE | re.DOTALL)
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")


class MisplacedError(RuntimeError):
    """A bug: a location was given to the wrong kind of storage. It is no OSError, so it cannot pass for absence."""


class BucketPath(PosixPath):
    """A bucket's object or prefix. It is joined and taken apart as any path, and its text is its URL."""

    @property
    def scheme(self) -> str:
        return self.parts[0].removesuffix(":")

    @property
    def bucket(self) -> str:
        return self.parts[1]

    @property
    def key(self) -> str:
        return "/".join(self.parts[2:])

    def __str__(self) -> str:
        return re.sub(r"^(\w+:)/+", r"\1//", super().__str__())

    def is_absolute(self) -> bool:
        return True

    def absolute(self) -> BucketPath:
        return self

    def resolve(self, strict: bool = False) -> BucketPath:
        return self

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise MisplacedError(f"{self} is in a bucket, and was taken for a file")

    # Every call of the system asks for the first. In later Pythons the others go by the text.
    __fspath__ = glob = rglob = iterdir = walk = _refuse


def location(text: str) -> Path:
    """The inverse of `str`, for a location that has been in a message, a manifest or a variable."""
    return BucketPath(text) if text.startswith(tuple(f"{scheme}://" for scheme in SCHEMES)) else Path(text)


def is_url(text: str) -> bool:
    return _URL.fullmatch(text) is not None


def parse_location(text: str) -> Path:
    """What a user has typed. A folder stays as relative as it was. Raises UsageError for a URL that will not do."""
    if (match := _URL.fullmatch(text)) is None:
        if _MISTYPED.match(text) or _has_lost_a_slash(Path(text)):
            raise UsageError("that is nearly a URL; write a bucket's as s3://bucket/run, with two slashes and no space")
        return Path(text)
    scheme, (bucket, *names) = match[1].lower(), match[2].removesuffix("/").split("/")
    if re.search(r"[@?#]", match[2]):  # the text is not repeated, since it may hold a key
        raise UsageError("a bucket's URL has no @, ? or #; keys and settings come from the environment")
    if scheme not in SCHEMES:
        raise UsageError(f"{text} is neither a folder nor a URL that begins with s3://, gs:// or az://")
    if not _BUCKET.fullmatch(bucket):
        raise UsageError(f"{text} names no bucket; write {scheme}://bucket/run")
    if any(name in ("", ".", "..") or not name.isprintable() for name in names):
        raise UsageError(f"{text!r} has a part that is empty, is only dots, or cannot be printed")
    return BucketPath(f"{scheme}://{bucket}", *names)


def require_local(path: Path) -> Path:
    """Raises MisplacedError for a bucket's location, also for one that `Path(text)` has made a relative path of."""
    if isinstance(path, BucketPath) or _has_lost_a_slash(path):
        raise MisplacedError(f"{path} is in a bucket, and was taken for a file")
    return path


def _has_lost_a_slash(path: PurePath) -> bool:
    return str(path).startswith(_LEADS)


_LEADS = tuple(f"{scheme}:/" for scheme in SCHEMES)
