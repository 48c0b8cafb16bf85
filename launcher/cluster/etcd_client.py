"""Requests to etcd's v3 API, with what `etcd3gw` leaves to its user: failover, passwords and a watch that ends."""

from __future__ import annotations

import base64
import errno
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safelaunch.errors import MachineError, UsageError

from .keyvalue import StoreError, StoreRefusedError
from .settings import endpoints

PASSWORD_VARIABLE = "SAFELAUNCH_ETCD_PASSWORD"
_CALL_SECONDS = 2.0
_LOGIN_SECONDS = 10.0  # checking a password is slow on purpose
_STALE_LOGIN = ("invalid auth token", "revision of auth store is old", "revision in header is old")
_REFUSALS = {
    "CERTIFICATE_VERIFY_FAILED": "its certificate is not one that ca_cert vouches for under that name",
    "ALERT_(BAD_CERTIFICATE|UNKNOWN_CA|CERTIFICATE_)": "it does not accept our certificate (ssl_cert, ssl_cert_key)",
    "WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE": "it does not speak TLS; leave out protocol=https",
    "HTTP request to an HTTPS server": "it speaks TLS; add protocol=https",
    "authentication failed": "the user or the password is wrong",
    "user name is empty": f"it wants a login; give user=NAME, and password_file=PATH or {PASSWORD_VARIABLE}",
    "authentication is not enabled": "it has no logins; leave out user=",
    "permission denied": "the user may not write below key_prefix",
    "CommonName of client": "with logins on, it takes no client certificate that has a Common Name",
}


def encode(data: str | bytes) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


def _file(conf: Mapping[str, Any], *keys: str) -> str | None:
    """torch's two etcd backends spell these differently, and we take both."""
    for key in keys:
        if key in conf:
            if not os.path.isfile(conf[key]) or not os.access(conf[key], os.R_OK):
                code = None if os.path.exists(conf[key]) else errno.ENOENT
                raise MachineError(f"--rdzv-conf: {key}={conf[key]} is not a file that can be read", code, conf[key])
            return str(conf[key])
    return None


def _login(conf: Mapping[str, Any]) -> dict[str, str] | None:
    if "password" in conf or ":" in conf.get("user", ""):
        raise UsageError(
            f"--rdzv-conf must hold no password, since any user can read a command line; "
            f"give password_file=PATH, or set {PASSWORD_VARIABLE}"
        )
    password = os.environ.pop(PASSWORD_VARIABLE, None)  # the workers must not inherit it
    if (path := _file(conf, "password_file")) is not None:
        password = Path(path).read_text(encoding="utf-8-sig", errors="replace").rstrip("\r\n")
    if ("user" in conf) != bool(password):
        raise UsageError(f"a login to etcd needs both user=NAME and a password (password_file, {PASSWORD_VARIABLE})")
    return {"name": conf["user"], "password": password} if password else None


class EtcdClient:
    def __init__(self, endpoint_list: str, conf: Mapping[str, Any]) -> None:
        try:
            import requests
            from etcd3gw.client import Etcd3Client
            from etcd3gw.exceptions import Etcd3Exception
        except ImportError as error:
            raise UsageError("--rdzv-backend=etcd3 needs etcd3gw: install safelaunch with its `etcd` extra") from error
        self._errors = (Etcd3Exception, OSError, ValueError)
        self.endpoints = endpoints(endpoint_list, 2379)
        self.prefix = str(conf.get("key_prefix", "/safelaunch")).rstrip("/")
        authority = _file(conf, "ca_cert", "cacert")
        certificate, key = _file(conf, "ssl_cert", "cert"), _file(conf, "ssl_cert_key", "key")
        protocol = conf.get("protocol", "https" if authority or certificate else "http")
        if protocol not in ("http", "https"):
            raise UsageError(f"--rdzv-conf: protocol={protocol} is neither http nor https")
        self._login = _login(conf)
        self._session = session = requests.Session()
        session.trust_env = False  # or REQUESTS_CA_BUNDLE would override ca_cert, and a proxy would see the password
        session.verify = authority or os.environ.get("REQUESTS_CA_BUNDLE") or True
        session.cert = (certificate, key) if certificate and key else certificate
        self._members = [
            Etcd3Client(host, port, scheme or protocol, timeout=_CALL_SECONDS, api_path="/v3/", session=session)
            for host, port, scheme in self.endpoints
        ]
        self._current = 0

    def post(self, path: str, body: Mapping[str, Any]) -> Any:
        """To the member that last answered, and then to each other. So a request may be applied twice."""
        problems, first = [], self._current
        for offset in range(len(self._members)):
            number = (first + offset) % len(self._members)
            try:
                answer = self._post(self._members[number], path, body)
            except self._errors as error:
                problems.append(_explain(error))
            else:
                self._current = number
                return answer
        raise next((problem for problem in problems if isinstance(problem, StoreRefusedError)), problems[0])

    def _post(self, member: Any, path: str, body: Mapping[str, Any]) -> Any:
        if self._login is None or "Authorization" in self._session.headers:
            try:
                return _checked(member.post(member.get_url(path), json=body))
            except self._errors as error:
                if self._login is None or not any(text in _text(error) for text in _STALE_LOGIN):
                    raise
        self._session.headers.pop("Authorization", None)
        answer = self._session.post(
            member.get_url("auth/authenticate"), json=self._login, timeout=(_CALL_SECONDS, _LOGIN_SECONDS)
        )
        if not answer.ok:
            raise ValueError(answer.text)
        self._session.headers["Authorization"] = answer.json().get("token", "")
        return _checked(member.post(member.get_url(path), json=body))

    def watch(self, key: str, after: int, seconds: float) -> None:
        """Return when the key changes after that revision, after `seconds`, or when the member goes away."""
        member = self._members[self._current]
        body: Any = {"create_request": {"key": encode(key), "start_revision": after + 1}}
        try:
            with self._session.post(
                member.get_url("watch"), json=body, stream=True, timeout=(_CALL_SECONDS, seconds)
            ) as answer:
                for line in answer.iter_lines(chunk_size=1):
                    if line and (result := _checked(json.loads(line))["result"]).keys() & {"events", "canceled"}:
                        if "events" not in result and "compact_revision" not in result:
                            raise StoreError(str(result.get("cancel_reason", "the watch was cancelled")))
                        return
        except self._errors as error:
            if "timed out" not in _text(error):
                raise _explain(error) from error


def _checked(answer: Any) -> Any:
    """A streamed call reports its errors with status 200."""
    if not isinstance(answer, dict) or not answer.keys() & {"header", "result"}:
        raise ValueError(json.dumps(answer))
    return answer


def _text(error: Exception) -> str:
    return str(getattr(error, "detail_text", None) or error)


def _explain(error: Exception) -> StoreError:
    text = _text(error)
    for pattern, meaning in _REFUSALS.items():
        if re.search(pattern, text):
            return StoreRefusedError(meaning)
    if "timed out" in text:
        return StoreError("timed out")
    found = re.search(r'\[Errno -?\d+\] ([^\'")]+)|"message": ?"([^"]+)"', text)
    return StoreError((found[1] or found[2]) if found else " ".join(text.split())[:200])
