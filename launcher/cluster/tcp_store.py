"""The store of the `static` and `c10d` backends: torch's `TCPStore`, which one of the agents serves."""

from __future__ import annotations

import json
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import TypeVar

import torch
from torch.distributed import TCPStore

from ..loop import in_thread
from . import addresses
from .keyvalue import StoreError
from .settings import Endpoint

T = TypeVar("T")

_CALL_SECONDS = 3.0
_CONNECT_SECONDS = 30.0  # torch looks the address up in reverse, which a slow resolver can drag out
_POLL_SECONDS = 0.1  # a `TCPStore` can wait only for a key that is not there yet
_EMPTY = "null"


def serve(address: str, port: int) -> TCPStore:
    """Raises OSError."""
    listener = addresses.listen(address, port)
    bound, port = listener.getsockname()[:2]
    host = "127.0.0.1" if bound in ("::", "0.0.0.0") else bound
    timeout = timedelta(seconds=30)
    libuv = torch.__version__ >= "2.9"  # before that, only the older server is known to take a socket of ours
    return TCPStore(host, port, None, True, timeout, False, master_listen_fd=listener.detach(), use_libuv=libuv)


class TcpKeyValue:
    """A `TCPStore` has no leases, so a holder counts up a second key, which each reader times on its own clock."""

    def __init__(self, endpoint: Endpoint, is_host: bool | None, local_only: bool = True) -> None:
        """With `is_host` None, we serve the store if its name is ours and nobody else does.

        Unless `local_only`, `localhost` is only what this node calls the store, and it is served to the network.
        """
        self._listen_on = endpoint.host if local_only or not addresses.is_loopback(endpoint.host) else ""
        self._endpoint, self._is_host = endpoint, is_host
        self._lock = threading.RLock()
        self._store: TCPStore | None = None
        self._canary: socket.socket | None = None
        self._put: dict[str, str] = {}
        self._sightings: dict[str, tuple[tuple[str, int], float]] = {}
        self.serving = False

    def try_to_serve(self) -> bool:
        host, port = self._endpoint[:2]
        with self._lock:
            if self._store is None and (self._is_host or (self._is_host is None and addresses.own_addresses(host))):
                try:
                    self._store, self.serving = serve(self._listen_on, port), True
                except OSError as error:
                    if self._is_host:
                        raise StoreError(f"this node is to serve it, and cannot: {error.strerror}") from error
            return self.serving

    def _connect(self) -> TCPStore:
        host, port = self._endpoint[:2]
        # torch retries by itself and logs a native stack trace for every error, so a plain socket goes first.
        self._canary = socket.create_connection((host, port), _CALL_SECONDS)
        address, timeout = self._canary.getpeername()[0], timedelta(seconds=_CALL_SECONDS)
        return in_thread(lambda: TCPStore(address, port, timeout=timeout)).result(_CONNECT_SECONDS)

    def close(self) -> None:
        with self._lock:
            if self._canary is not None:
                self._canary.close()
            self._store, self._canary, self.serving = None, None, False

    def start_afresh(self) -> None:
        """Serve an empty store in the place of this one."""
        with self._lock:
            self.close()
            self.try_to_serve()

    def _call(self, work: Callable[[TCPStore], T]) -> T:
        """Make a request on a thread that can be left behind: torch waits for ever for a host that has vanished."""
        with self._lock:
            if self._canary is not None and _hung_up(self._canary):
                self.close()
            try:
                self.try_to_serve()
                self._store = self._store or self._connect()
                return work(self._store) if self.serving else in_thread(work, self._store).result(_CALL_SECONDS)
            except (OSError, RuntimeError, futures.TimeoutError) as error:
                if not self.serving:
                    self.close()
                text = getattr(error, "strerror", None) or str(error).partition("\n")[0]
                raise StoreError(text or "timed out") from None

    def _read(self, store: TCPStore, key: str) -> tuple[str, str | None]:
        """The entry as it is stored, and its value unless that has lapsed."""
        entry = store.compare_set(key, "", _EMPTY).decode()
        if entry == _EMPTY:
            return entry, None
        value, seconds, lease = json.loads(entry)
        sign, now = (entry, store.add(f"{key}/{lease}", 0)), time.monotonic()
        if key not in self._sightings or self._sightings[key][0] != sign:
            self._sightings[key] = sign, now
        return entry, value if now - self._sightings[key][1] < seconds else None

    def get(self, key: str) -> str | None:
        return self._call(lambda store: self._read(store, key)[1])

    def compare_and_set(self, key: str, expected: str | None, value: str | None, seconds: float) -> str | None:
        def work(store: TCPStore) -> str | None:
            entry, current = self._read(store, key)
            if current != expected:
                return current
            self._put[key] = _EMPTY if value is None else json.dumps([value, seconds, secrets.token_hex(4)])
            store.compare_set(key, entry, self._put[key])
            return self._read(store, key)[1]

        return self._call(work)

    def renew(self, key: str) -> bool:
        def work(store: TCPStore) -> bool:
            entry, value = self._read(store, key)
            if value is None or entry != self._put.get(key):
                return False
            store.add(f"{key}/{json.loads(entry)[2]}", 1)
            return True

        return self._call(work)

    def wait(self, key: str, known: str | None, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.get(key) == known and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def _hung_up(connection: socket.socket) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))
