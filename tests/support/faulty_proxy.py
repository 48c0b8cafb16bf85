"""Stands between clients and an S3 server, and spoils their requests: by a rule, by chance, or all of them."""

import collections
import contextlib
import http.client
import random
import socket
import struct
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from .network import DEADLINE

PASSING = ("500", "503", "reset", "lost", "lost as 500", "cut")
_CODES = {"403": "SignatureDoesNotMatch", "409": "ConditionalRequestConflict", "503": "SlowDown"}
IMPOSTORS = {
    "bare 404": (404, b"404 page not found"),
    "page": (200, b"<html><body>Back soon</body></html>"),
    "error as 200": (200, b"<Error><Code>InternalError</Code></Error>"),
    "endless": (200, b"<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>"),
}
_PIECE = 1 << 16


@dataclass(frozen=True)
class Request:
    method: str
    key: str  # with the bucket
    query: str
    headers: dict  # in lower case
    body: bytes

    @property
    def writes(self):
        return self.method not in ("GET", "HEAD")


class FaultyProxy:
    """Use it as `place.through(proxy)`. The faults:

    a status     the server hears nothing, and the reply echoes the request's headers, credentials and all
    an impostor  the server hears nothing, and the reply is one of IMPOSTORS
    reset        the server hears nothing
    lost         the server acts, and the connection is reset; `lost as 500` has an error in place of the reply
    cut          the reply ends halfway
    slow         the reply moves at `bytes_per_second`, and in an outage of this kind the request does too
    hang         the request is held until `heal`, and reaches the server then, even if its client has gone
    blind        the server is not told the request's conditions
    """

    def __init__(self, place, seed=0, rate=0.0, kinds=PASSING, address="127.0.0.1"):
        """`rate` is the chance of one of `kinds`. It and `rule` may be changed at any time."""
        self.rate, self.kinds, self.bytes_per_second = rate, kinds, 1 << 20
        self.rule = lambda request: None  # returns a fault or None, on the request's own thread, and may block
        self.struck = collections.Counter()
        self.requests = []  # the method, key and query of each
        self._place, self._random, self._outage = place, random.Random(seed), None
        self._changed, self._healings, self._busy = threading.Condition(), 0, 0
        self._server = _Server((address, 0), _Handler)
        self._server.proxy = self
        self.endpoint = f"http://{address}:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def outage(self, fault="reset"):
        """Every request meets this fault, until `heal`."""
        self._outage = fault

    @property
    def is_slow(self):
        return self._outage == "slow"

    def heal(self):
        with self._changed:
            self._outage, self._healings = None, self._healings + 1
            self._changed.notify_all()

    def once(self, fault, wanted):
        """The next request for which `wanted` holds meets this fault."""
        left = iter([fault])
        self.rule = lambda request: next(left, None) if wanted(request) else None

    def await_fault(self, fault, times=1):
        with self._changed:
            assert self._changed.wait_for(lambda: self.struck[fault] >= times, DEADLINE), f"no {fault}"

    def await_idle(self):
        with self._changed:
            assert self._changed.wait_for(lambda: not self._busy, DEADLINE)

    @contextlib.contextmanager
    def judging(self, request):
        ruled = self.rule(request)
        with self._changed:
            by_chance = self._random.choice(self.kinds) if self._random.random() < self.rate else None
            fault, healings = self._outage or ruled or by_chance, self._healings
            self.requests.append((request.method, request.key, request.query))
            self.struck.update([fault] if fault else [])
            self._busy += 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: fault != "hang" or self._healings > healings)
        try:
            yield fault
        finally:
            with self._changed:
                self._busy -= 1
                self._changed.notify_all()

    def forward(self, request, target, blind):
        headers = self._without_conditions(request, target) if blind else request.headers
        server = http.client.HTTPConnection(urlsplit(self._place.endpoint).netloc, timeout=DEADLINE)
        with contextlib.closing(server):
            server.request(request.method, target, request.body or None, headers)
            reply = server.getresponse()
            return reply.status, reply.getheaders(), reply.read()

    def _without_conditions(self, request, target):
        """They are signed, so the request is signed anew."""
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        kept = {name: value for name, value in request.headers.items() if not name.startswith("if-")}
        new = AWSRequest(request.method, self.endpoint + target, kept, request.body)
        S3SigV4Auth(Credentials(self._place.key, self._place.secret), "s3", "us-east-1").add_auth(new)
        return dict(new.headers)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.heal()
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def server_bind(self):
        """Without the base class's look-up of its own name."""
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self):
        with contextlib.suppress(OSError):  # the client has gone
            super().handle()

    def serve(self):
        proxy, (path, _, query) = self.server.proxy, self.path.partition("?")
        length, slow = int(self.headers.get("content-length", 0)), proxy.is_slow
        body = b"".join(self.rfile.read(size) for size in self._pace(length, slow))
        if len(body) < length:
            return self._reset()
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, unquote(path[1:]), unquote(query), headers, body)
        with proxy.judging(request) as fault:
            if fault == "reset":
                return self._reset()
            if fault in IMPOSTORS:
                return self._reply(IMPOSTORS[fault][0], [], IMPOSTORS[fault][1])
            if fault and fault.isdigit():
                return self._refuse(fault)
            status, headers, data = proxy.forward(request, self.path, fault == "blind")
        if fault == "lost":
            return self._reset()
        if fault == "lost as 500":
            return self._refuse("500")
        self._reply(status, headers, data, fault)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def _pace(self, length, slow):
        for start in range(0, length, step := _PIECE if slow else max(length, 1)):
            time.sleep(step / self.server.proxy.bytes_per_second * slow)
            yield min(step, length - start)

    def _reply(self, status, headers, data, fault=None):
        self.send_response_only(status)
        fields = {name.lower(): value for name, value in headers if name.lower() != "transfer-encoding"}
        for name, value in {"content-length": len(data), **fields}.items():
            self.send_header(name, value)
        self.end_headers()
        view = memoryview(b"" if self.command == "HEAD" else data[: len(data) // 2] if fault == "cut" else data)
        for size in self._pace(len(view), fault == "slow"):
            self.wfile.write(view[:size])
            view = view[size:]
        if fault == "cut":
            self._reset()

    def _refuse(self, status):
        code = _CODES.get(status, "InternalError")
        text = f"<Error><Code>{code}</Code><Message>{self.path} {self.headers}</Message></Error>"
        self._reply(int(status), [], text.encode())

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True

    def log_message(self, *arguments):
        pass
