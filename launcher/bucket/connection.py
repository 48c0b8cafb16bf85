"""Makes obstore's clients for one bucket, from the environment."""

from __future__ import annotations

import errno
import functools
import os
import re
import urllib.request
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, urlsplit

from safelaunch.errors import UsageError

from .aws_settings import aws_settings
from .replies import translated

ANSWER_SECONDS = 15.0  # for a small request's reply to begin, and for each further piece of it
PART_RETRIES = 15  # with their pauses, about as long as any other request is tried

_FOREVER = timedelta(days=365)
_NO_RETRIES = {"max_retries": 0}
_CLASSES = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}
_ENDPOINTS = {"gs": ("GOOGLE_BASE_URL",), "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT")}


class BucketConnection:
    """It makes no request. Raises UsageError."""

    def __init__(self, scheme: str, bucket: str) -> None:
        self.scheme, self.bucket, self.url = scheme, bucket, f"{scheme}://{bucket}"
        try:
            self.obstore: Any = import_module("obstore")
        except ImportError:
            raise UsageError(f"{self.url} is a bucket, which takes obstore: pip install 'safelaunch[cloud]'") from None
        self.certificates: str | None = None
        self._config: dict[str, Any] = {}
        self._persistent: dict[int, Any] = {}
        self._signer = functools.lru_cache(4)(self._make_signer)  # each new client asks for its credentials anew
        self._keywords: dict[str, Any] = {}
        self._options: dict[str, Any] = {"timeout": _FOREVER}
        endpoint = self._read_aws() if scheme == "s3" else next(filter(None, map(os.getenv, _ENDPOINTS[scheme])), None)
        self._endpoint = _parse_endpoint(endpoint) if endpoint else None
        if self._endpoint is not None and self._endpoint.scheme == "http":
            self._options["allow_http"] = True
        try:
            self.quick = self._store({}, {"read_timeout": timedelta(seconds=ANSWER_SECONDS)}, _NO_RETRIES)
        except OSError as error:
            if error.errno == errno.ENOPKG:  # it loads them even for plain http
                raise UsageError(f"obstore cannot reach {self.url}: {error.strerror}") from None
            prefix = {"s3": "AWS", "gs": "GOOGLE", "az": "AZURE"}[scheme]
            names = ", ".join(sorted(name for name in os.environ if name.startswith(f"{prefix}_"))) or "none is set"
            raise UsageError(
                f"obstore cannot reach {self.url} with these {prefix}_* variables, as one is wrong or missing ({names})"
            ) from None

    def _read_aws(self) -> str | None:
        settings = aws_settings(os.environ)
        self._keywords["credential_provider"], self.certificates = settings.provider, settings.certificates
        self._config["disable_bulk_delete"] = True  # some servers lack it, and we delete one object at a time
        if settings.region:
            if not re.fullmatch(r"[\w.-]+", settings.region, re.ASCII):
                raise UsageError("the AWS region has a space, a line break or another sign that no region's name has")
            self._config["region"] = settings.region
        if settings.endpoint:
            self._config |= _endpoint_config(settings.endpoint.rstrip("/"))
        if settings.certificates:
            try:
                self._options["root_certificate"] = Path(settings.certificates).read_bytes()
            except OSError as error:
                raise UsageError(f"cannot read the CA bundle {settings.certificates}: {error.strerror}") from None
        return settings.endpoint

    @property
    def server(self) -> str:
        """For messages."""
        return f"{self._endpoint.scheme}://{self._endpoint.netloc}" if self._endpoint else "its provider's endpoint"

    @functools.cached_property
    def ports(self) -> frozenset[int]:
        """Those that our connections may lead to."""
        found = {self._endpoint.port or (80 if self._endpoint.scheme == "http" else 443)} if self._endpoint else {443}
        for proxy in urllib.request.getproxies().values():
            if (port := proxy.rstrip("/").rpartition(":")[2]).isdecimal():
                found.add(int(port))
        return frozenset(found)

    @functools.cached_property
    def patient(self) -> Any:
        """For large bodies. obstore's timeouts would count the time that they take to send, so it has none."""
        return self._store({}, {}, _NO_RETRIES)

    def persistent(self, seconds: float) -> Any:
        """For multipart uploads, whose parts only obstore can try again: for at least about that long."""
        if (retries := PART_RETRIES + int(seconds)) not in self._persistent:  # its pauses average over a second
            self._persistent[retries] = self._retrying(retries)
        return self._persistent[retries]

    def _retrying(self, retries: int) -> Any:
        backoff = {"init_backoff": timedelta(seconds=0.05), "max_backoff": timedelta(seconds=2), "base": 3}
        return self._store({}, {}, {"max_retries": retries, "retry_timeout": _FOREVER, "backoff": backoff})

    def signed(self, method: str, lead: str, last: str) -> str:
        """A URL for an S3 request that obstore has no call for: the bucket's, then `lead`, a slash and `last`.

        obstore signs only an object's URL, but with any kind of credentials, which it does not give away. It makes
        that URL by appending the object's name to the endpoint, so the query can go into the endpoint.
        """
        store = self._signer(lead)
        return str(translated(lambda: self.obstore.sign(store, method, last, timedelta(minutes=15))))

    def _make_signer(self, lead: str) -> Any:
        hosted = str(self.quick.config.get("virtual_hosted_style_request")).lower() in ("true", "1", "yes", "on")
        if self._endpoint is not None:
            base = self._endpoint.geturl().rstrip("/") + ("" if hosted else f"/{self.bucket}")
        else:
            base = f"https://s3.{self._config.get('region', 'us-east-1')}.amazonaws.com/{self.bucket}"
        config = _endpoint_config(base + lead) | {"virtual_hosted_style_request": True}
        return self._store(config, {"timeout": timedelta(seconds=ANSWER_SECONDS)}, _NO_RETRIES)

    def _store(self, config: dict[str, Any], options: dict[str, Any], retries: dict[str, Any]) -> Any:
        return translated(
            lambda: getattr(self.obstore.store, _CLASSES[self.scheme])(
                self.bucket,
                config=self._config | config,
                client_options=self._options | options,
                retry_config=retries,
                **self._keywords,
            )
        )


def _endpoint_config(endpoint: str) -> dict[str, Any]:
    """obstore prefers the second, if the environment has it."""
    return dict.fromkeys(["endpoint", *["aws_endpoint_url_s3"] * ("AWS_ENDPOINT_URL_S3" in os.environ)], endpoint)


def _parse_endpoint(text: str) -> SplitResult:
    """The text is never repeated, since it may hold a password."""
    if any(sign in text for sign in "@?#"):
        raise UsageError("the bucket's endpoint has no user, password or query; keys go into their own variables")
    try:
        parts = urlsplit(text)
        is_plain = text.isascii() and text.isprintable() and not set(text) & set(' "<>\\^`{|}')
        if is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    except ValueError:
        pass
    raise UsageError("the bucket's endpoint must be a URL such as https://host or http://host:9000")
