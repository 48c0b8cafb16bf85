"""Turns what obstore raises into errors of our own words.

obstore's text holds the request's URL and the server's reply, in which servers echo keys, tokens and signatures. It
is only searched here for phrases that we know, and no part of it is ever passed on.
"""

from __future__ import annotations

import errno
import re
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# By errno, the failures that waiting will not mend.
WRONG_SETTINGS = (errno.EACCES, errno.ENXIO, errno.EINVAL, errno.ENOKEY, errno.EOPNOTSUPP)

_CODES = {
    "NoSuchBucket": (errno.ENXIO, "there is no such bucket"),
    "ContainerNotFound": (errno.ENXIO, "there is no such container"),
    "InvalidBucketName": (errno.ENXIO, "the server does not take that for a bucket's name"),
    "InvalidAccessKeyId": (errno.EACCES, "the server does not know the access key"),
    "SignatureDoesNotMatch": (errno.EACCES, "the secret key is wrong"),
    "AuthenticationFailed": (errno.EACCES, "the server refuses the credentials"),
    "ExpiredToken": (errno.EACCES, "the session token has expired"),
    "InvalidToken": (errno.EACCES, "the session token is not valid"),
    "AuthorizationHeaderMalformed": (errno.EINVAL, "the server refuses the region or the key; check AWS_REGION"),
    "RequestTimeTooSkewed": (errno.ETIME, "this machine's clock is too far from the server's"),
    "RequestTimeout": (errno.ETIMEDOUT, "the server got tired of waiting for the request"),
    "Throttling": (errno.EIO, "the service that gives credentials asks for fewer requests"),
    "IDPCommunicationError": (errno.EIO, "the service that gives credentials cannot reach its identity provider"),
    "QuotaExceeded": (errno.EDQUOT, "the bucket is over its quota"),
    "EntityTooLarge": (errno.EFBIG, "the server takes no object or part of that size"),
}
_ABSENCES = ("NoSuchKey", "BlobNotFound", "NoSuchUpload")
NOT_THE_SERVER = "what answers there is not a bucket's server"  # such as a gateway whose backend is restarting
_STATUSES = {
    401: (errno.EACCES, "the server refuses the credentials"),
    403: (errno.EACCES, "the credentials do not permit that"),
    405: (errno.EOPNOTSUPP, "the server does not allow that request"),
    408: (errno.ETIMEDOUT, "the server got tired of waiting for the request"),
    416: (errno.ERANGE, "the object ends before that range"),
    429: (errno.EIO, "the server asks for fewer requests"),
    501: (errno.EOPNOTSUPP, "the server does not implement that request"),
    507: (errno.ENOSPC, "the server has no space left"),
}
_WITHOUT_STATUS = (
    ("redirect", errno.EINVAL, "the server redirects the request; set AWS_REGION to the bucket's region"),
    ("no ca certificates", errno.ENOPKG, "this machine has no CA certificates; install them, or set SSL_CERT_FILE"),
    ("certificate", errno.EINVAL, "the server's certificate is not trusted; AWS_CA_BUNDLE names one to trust"),
    ("corrupt message|invalidcontenttype", errno.EINVAL, "the server does not speak TLS; is its endpoint http://?"),
    ("invalid list response", errno.EIO, NOT_THE_SERVER),
    ("dns error", errno.EHOSTUNREACH, "the server's name does not resolve"),
    ("connection ?refused", errno.ECONNREFUSED, "the server refuses the connection"),
    ("timed ?out", errno.ETIMEDOUT, "the server does not answer"),
    ("unreachable|no route", errno.EHOSTUNREACH, "the server cannot be reached"),
    ("reset|broken ?pipe|incomplete|closed|eof", errno.EIO, "the connection broke"),
)
_ASKED_FOR_CREDENTIALS = r"/latest/(api/token|meta-data)|/computeMetadata/|/metadata/identity/"


class RequestError(OSError):
    """One try of a request has failed. A write may have been done all the same."""


class ConditionError(RequestError):
    """The object is not as a conditional write required, or another such write was under way."""


class BareNotFoundError(RequestError):
    """Status 404, with nothing to show that the bucket's server has sent it. The reply to a HEAD never has."""


def failure(kind: str, text: str) -> OSError:
    """Our error for one of obstore's, given its class's name and its text."""
    ours, _, reply = text.partition("status code: ")
    status = int(found[0]) if (found := re.match(r"\d{3}", reply)) else 0
    code = found[1] if (found := re.search(r"<Code>(\w+)</Code>", reply)) else None
    if re.search(_ASKED_FOR_CREDENTIALS, ours):
        if status in (408, 429) or status >= 500:
            return RequestError(errno.EIO, f"the service that gives credentials answers with status {status}")
        return RequestError(errno.ENOKEY, "the environment has no credentials, and this machine was given none")
    if code in _CODES:
        return RequestError(*_CODES[code])
    if kind in ("AlreadyExistsError", "PreconditionError"):
        return ConditionError(errno.EAGAIN, "another write to it was under way")
    if kind == "FileNotFoundError" and code in _ABSENCES:
        return FileNotFoundError(errno.ENOENT, "No such object")
    if kind == "FileNotFoundError" or status == 404:
        return BareNotFoundError(errno.EIO, f"{NOT_THE_SERVER} (status 404)")
    if status:
        number, why = _STATUSES.get(status, (errno.EINVAL if status < 500 and status != 409 else errno.EIO, ""))
        return RequestError(number, f"{why} (status {status})" if why else f"the server answers with status {status}")
    if kind in ("InvalidPathError", "ValueError", "PanicException"):
        return RequestError(errno.EINVAL, "obstore does not take that name or those settings")
    bare = re.sub(r"https?://\S+|Debug source:.*?kind", "", text, flags=re.DOTALL).lower()  # a name proves nothing
    known = ((number, why) for pattern, number, why in _WITHOUT_STATUS if re.search(pattern, bare))
    return RequestError(*next(known, (errno.EIO, f"the request failed with obstore's {kind}")))


def is_obstores(error: BaseException) -> bool:
    """A panic in its Rust code is no Exception."""
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"


def translated(call: Callable[[], T]) -> T:
    """Make a call of obstore's. The error is raised outside the handler, so that no traceback shows the first."""
    try:
        return call()
    except BaseException as error:
        if not is_obstores(error):
            raise
        ours = failure(type(error).__name__, str(error))
    raise ours
