"""How a job of several nodes is configured, from torchrun's flags and `--rdzv-conf`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from safelaunch.errors import UsageError

NODE_SECONDS = 8.0
_ENDPOINT = re.compile(r"(?:(https?)://)?(?:\[([0-9A-Fa-f:.%\w-]+)\]|([\w.-]+))(?::(\d{1,5}))?/?")


class Endpoint(NamedTuple):
    host: str
    port: int
    scheme: str | None = None

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Settings:
    least: int = 1
    most: int = 1
    node_seconds: float = NODE_SECONDS  # of silence, after which a node is lost and a leader's claim lapses
    join_seconds: float = 600.0  # for enough nodes, or for the leader or the store to come back
    last_call_seconds: float = 5.0  # for more nodes, once there are enough
    contact_seconds: float = 60.0  # for the store's first answer

    @property
    def elastic(self) -> bool:
        return self.least < self.most

    @classmethod
    def read(cls, backend: str, least: int, most: int, conf: Mapping[str, Any], node_seconds: float) -> Settings:
        # `static` has one limit for all its waits, and the store's host may be the last node to start.
        static = _seconds(conf, "timeout", 900.0) if backend == "static" else None
        join = _seconds(conf, "join_timeout", static or cls.join_seconds)
        contact = _seconds(conf, "read_timeout", join if static or "join_timeout" in conf else cls.contact_seconds)
        last_call = _seconds(conf, "last_call_timeout", cls.last_call_seconds)
        return cls(most if static else least, most, node_seconds, join, last_call, contact)


def _seconds(conf: Mapping[str, Any], key: str, default: float) -> float:
    try:
        value = float(conf.get(key, default))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise UsageError(f"--rdzv-conf: {key}={conf[key]} is not a number of seconds")
    return value


def static_endpoint(text: str) -> Endpoint:
    """torch joins `--master-addr` and the port without brackets, whatever the address."""
    host, _, port = text.rpartition(":")
    (found,) = endpoints(f"[{host}]:{port}" if ":" in host and "[" not in host else text, 0)[:1]
    if not port.isdecimal():
        raise UsageError(f"the endpoint {text} needs a port")
    return found


def endpoints(text: str, default_port: int) -> tuple[Endpoint, ...]:
    if "@" in text:  # and it is not repeated here
        raise UsageError("--rdzv-endpoint must hold no user or password, since any user can read a command line")
    found = []
    for part in [part.strip() for part in text.split(",") if part.strip()] or ["localhost"]:
        if (match := _ENDPOINT.fullmatch(part)) is None or not 0 <= int(match[4] or default_port) < 65536:
            raise UsageError(f"--rdzv-endpoint: {part!r} is not HOST, HOST:PORT or [IPV6]:PORT")
        found.append(Endpoint(match[2] or match[3], int(match[4] or default_port), match[1]))
    return tuple(found)
