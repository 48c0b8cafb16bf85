"""torch's own dynamic rendezvous on etcd's v3 API, for stock torchrun. Our agents do not use it."""

from __future__ import annotations

import base64
import contextlib
import pickle
import secrets
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from torch.distributed import DistStoreError, Store
from torch.distributed.elastic.rendezvous import (
    RendezvousConnectionError,
    RendezvousHandler,
    RendezvousParameters,
    dynamic_rendezvous,
)

from .etcd_client import EtcdClient, encode
from .keyvalue import StoreError, StoreRefusedError

_LEASE_SECONDS = 7200  # after the last heartbeat, all of the job's keys go
_WATCH_SECONDS = 5.0
_RETRY_SECONDS = 0.5


def create_handler(parameters: RendezvousParameters) -> RendezvousHandler:
    backend = Backend(parameters)
    return dynamic_rendezvous.create_handler(EtcdStore(backend), backend, parameters)


def _unchanged(key: str, revision: object) -> dict[str, Any]:
    return {"key": encode(key), "result": "EQUAL", "target": "MOD", "mod_revision": revision or 0}


class Backend(dynamic_rendezvous.RendezvousBackend):
    def __init__(self, parameters: RendezvousParameters) -> None:
        self.client = EtcdClient(parameters.endpoint, parameters.config)
        self.key = f"{self.client.prefix}/torchrun/{parameters.run_id}"
        self.lease, self.born = "0", "0"
        self._patience = parameters.get_as_int("read_timeout", 60) or 0
        # A closed rendezvous is that of an earlier job with this id. The pickle is torch's, which loads it too.
        if (found := self.get_state()) is not None and pickle.loads(found[0]).closed:
            removal = {"request_delete_range": {"key": encode(self.key)}}
            self.post("kv/txn", {"compare": [_unchanged(self.key, found[1])], "success": [removal]})

    @property
    def name(self) -> str:
        return "etcd3"

    def post(self, path: str, body: dict[str, Any]) -> Any:
        """torchrun ends the job at the first error, so an election of etcd's must be waited out here."""
        deadline = time.monotonic() + self._patience
        while True:
            try:
                return self.client.post(path, body)
            except StoreError as error:
                if isinstance(error, StoreRefusedError) or time.monotonic() >= deadline:
                    raise RendezvousConnectionError(f"cannot use etcd: {error}") from None
            time.sleep(_RETRY_SECONDS)

    def put(self, key: str, value: str | bytes, lease: str | None = None) -> dict[str, Any]:
        return {"request_put": {"key": encode(key), "value": encode(value), "lease": lease or self.lease}}

    def get_state(self) -> tuple[bytes, Any] | None:
        return self._note(self.post("kv/range", {"key": encode(self.key)}))

    def set_state(self, state: bytes, token: Any = None) -> tuple[bytes, Any, bool] | None:
        if token:
            self.post("lease/keepalive", {"ID": self.lease})
        lease = self.lease if token else self.post("lease/grant", {"TTL": _LEASE_SECONDS})["ID"]
        read = {"request_range": {"key": encode(self.key)}}
        write = self.put(self.key, state, lease)
        answer = self.post(
            "kv/txn", {"compare": [_unchanged(self.key, token)], "success": [write, read], "failure": [read]}
        )
        found = self._note(answer["responses"][-1]["response_range"])
        return None if found is None else (*found, bool(answer.get("succeeded")))

    def _note(self, answer: Any) -> tuple[bytes, Any] | None:
        if "kvs" not in answer:
            return None
        entry = answer["kvs"][0]
        self.lease, self.born = entry["lease"], entry["create_revision"]
        return base64.b64decode(entry["value"]), entry["mod_revision"]


class EtcdStore(Store):
    """What torchrun's agents use to hand out ranks and for their last barrier."""

    timeout: timedelta

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend = backend

    def _name(self, key: str) -> str:
        return f"{self._backend.key}/{self._backend.born}/{key}"  # apart from an earlier job's with this id

    def _range(self, key: str) -> Any:
        return self._backend.post("kv/range", {"key": encode(self._name(key))})

    def set(self, key: str, value: str | bytes) -> None:
        self._backend.post("kv/txn", {"success": [self._backend.put(self._name(key), value)]})

    def get(self, key: str) -> bytes:
        return self._await(key, time.monotonic() + self.timeout.total_seconds())

    def add(self, key: str, value: int) -> int:
        """The receipt tells a request that was applied and then repeated from one that lost a race."""
        receipt, put = f"{key}/{secrets.token_hex(8)}", self._backend.put
        while "kvs" not in (answer := self._range(receipt)):
            entry = self._range(key).get("kvs", [{}])[0]
            total = str(int(base64.b64decode(entry.get("value", "")) or 0) + value)
            writes = [put(self._name(key), total), put(self._name(receipt), total)]
            test = _unchanged(self._name(key), entry.get("mod_revision"))
            self._backend.post("kv/txn", {"compare": [test], "success": writes})
        return int(base64.b64decode(answer["kvs"][0]["value"]))

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        deadline = time.monotonic() + (timeout or self.timeout).total_seconds()
        for key in keys:
            self._await(key, deadline)

    def check(self, keys: Sequence[str]) -> bool:
        return all("kvs" in self._range(key) for key in keys)

    def _await(self, key: str, deadline: float) -> bytes:
        while "kvs" not in (answer := self._range(key)):
            if (left := deadline - time.monotonic()) <= 0:
                raise DistStoreError(f"timed out waiting for {key}")
            with contextlib.suppress(StoreError):
                after = int(answer["header"]["revision"])
                self._backend.client.watch(self._name(key), after, min(left, _WATCH_SECONDS))
        return base64.b64decode(answer["kvs"][0].get("value", ""))
