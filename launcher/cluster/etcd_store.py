"""The store of the `etcd3` backend. A value lapses with its lease."""

from __future__ import annotations

import base64
import math
from typing import Any

from .etcd_client import EtcdClient, encode


class EtcdKeyValue:
    def __init__(self, client: EtcdClient) -> None:
        self._client = client
        self._leases: dict[str, str] = {}

    def _name(self, key: str) -> str:
        return f"{self._client.prefix}/{key}"

    def _range(self, key: str) -> Any:
        return self._client.post("kv/range", {"key": encode(self._name(key))})

    def get(self, key: str) -> str | None:
        return _value(self._range(key))

    def compare_and_set(self, key: str, expected: str | None, value: str | None, seconds: float) -> str | None:
        name = encode(self._name(key))
        if value is None:
            change: dict[str, Any] = {"request_delete_range": {"key": name}}
        else:
            # Noted first, since a transaction that times out may have been applied.
            self._leases[key] = self._client.post("lease/grant", {"TTL": math.ceil(seconds)})["ID"]
            change = {"request_put": {"key": name, "value": encode(value), "lease": self._leases[key]}}
        test = (
            {"target": "VALUE", "value": encode(expected)} if expected else {"target": "CREATE", "create_revision": 0}
        )
        body = {
            "compare": [{"key": name, "result": "EQUAL", **test}],
            "success": [change],
            "failure": [{"request_range": {"key": name}}],
        }
        answer = self._client.post("kv/txn", body)
        return value if answer.get("succeeded") else _value(answer["responses"][0]["response_range"])

    def renew(self, key: str) -> bool:
        if key not in self._leases:
            return False
        # Refreshing a lease that has expired is no error. The answer only lacks its time.
        return int(self._client.post("lease/keepalive", {"ID": self._leases[key]})["result"].get("TTL", 0)) > 0

    def wait(self, key: str, known: str | None, seconds: float) -> None:
        if _value(answer := self._range(key)) == known:
            self._client.watch(self._name(key), int(answer["header"]["revision"]), seconds)


def _value(answer: Any) -> str | None:
    return base64.b64decode(answer["kvs"][0].get("value", "")).decode(errors="replace") if "kvs" in answer else None
