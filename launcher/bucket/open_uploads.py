"""Lists and aborts S3's multipart uploads, which obstore has no call for. Their parts cost money until then.

Nothing here raises, or tries for long: what is missed now is found by a later sweep.
"""

from __future__ import annotations

import http.client
import ssl
import urllib.error
import urllib.request
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import quote
from xml.etree import ElementTree

from safelaunch.text import say

from .connection import BucketConnection

_SECONDS, _TRIES = 5.0, 3
_IGNORED = "&x-safelaunch="  # takes the end of a signed URL. S3 ignores parameters that begin with x-


@dataclass(frozen=True)
class OpenUpload:
    key: str
    id: str


class OpenUploads:
    def __init__(self, connection: BucketConnection) -> None:
        self._connection = connection
        self._is_possible = connection.scheme == "s3"
        self._opener: urllib.request.OpenerDirector | None = None

    def below(self, prefix: str) -> list[OpenUpload]:
        """The first 1,000 or so in a folder, at any depth."""
        return self._starting_with(prefix, f"{prefix}/")

    def of(self, key: str) -> list[OpenUpload]:
        return [upload for upload in self._starting_with(key, key) if upload.key == key]

    def _starting_with(self, asked: str, prefix: str) -> list[OpenUpload]:
        top, _, rest = asked.partition("/")
        lead = f"?uploads=&prefix={quote(top)}{'' if rest else _IGNORED}"
        try:
            root = ElementTree.fromstring(self._request("GET", lead, rest or "list"))
        except ElementTree.ParseError:
            return []
        found = (
            OpenUpload(upload.findtext("{*}Key", ""), upload.findtext("{*}UploadId", ""))
            for upload in root.iterfind("{*}Upload")
        )
        return [upload for upload in found if upload.id and upload.key.startswith(prefix)]

    def abort(self, uploads: Iterable[OpenUpload]) -> None:
        for upload in uploads:
            self._request("DELETE", f"/{quote(upload.key)}?uploadId={quote(upload.id, safe='')}{_IGNORED}", "abort")

    def _request(self, method: str, lead: str, last: str) -> bytes:
        for _ in range(_TRIES * self._is_possible):
            try:
                request = urllib.request.Request(self._connection.signed(method, lead, last), method=method)
                with self._open().open(request, timeout=_SECONDS) as reply:
                    return bytes(reply.read())
            except urllib.error.HTTPError as error:
                error.close()
                if error.code in (403, 405, 501):
                    self._give_up(error.code)
                if error.code < 500 or not self._is_possible:
                    break
            except (OSError, ValueError, http.client.HTTPException) as error:
                if isinstance(getattr(error, "reason", error), TimeoutError):
                    break
        return b""

    def _open(self) -> urllib.request.OpenerDirector:
        if self._opener is None:
            opener = urllib.request.OpenerDirector()  # which follows no redirect, since the URL holds a token
            opener.add_handler(urllib.request.ProxyHandler())
            opener.add_handler(urllib.request.HTTPHandler())
            if not self._connection.server.startswith("http://"):
                context = ssl.create_default_context()
                if self._connection.certificates:
                    context.load_verify_locations(self._connection.certificates)
                opener.add_handler(urllib.request.HTTPSHandler(context=context))
            opener.add_handler(urllib.request.HTTPErrorProcessor())
            opener.add_handler(urllib.request.HTTPDefaultErrorHandler())
            self._opener = opener
        return self._opener

    def _give_up(self, status: int) -> None:
        if self._is_possible:
            self._is_possible = False
            say(
                f"warning: {self._connection.url} does not let safelaunch list or abort unfinished uploads (status "
                f"{status}), so those of a killed node stay; permit that, or give the bucket a lifecycle rule"
            )
