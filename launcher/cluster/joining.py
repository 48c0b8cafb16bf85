"""Sets this node up for a job of several, from the command line: its store, its address and its listener."""

from __future__ import annotations

import dataclasses
import functools
import socket
from collections.abc import Callable
from concurrent.futures import Future

from torch.distributed.launcher.api import LaunchConfig

from safelaunch import __version__
from safelaunch.errors import MachineError, UsageError
from safelaunch.text import say

from ..loop import Loop
from ..options import Options
from ..protocol.membership import Node
from . import addresses
from .election import Election
from .etcd_client import EtcdClient
from .etcd_store import EtcdKeyValue
from .keyvalue import KeyValue, StoreError
from .membership import UnreachableError
from .network import Network
from .settings import Settings, endpoints, static_endpoint
from .tcp_store import TcpKeyValue

_RESOLVE_SECONDS = 0.5
_YES, _NO = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n")


class Joining:
    """Making one checks the flags, and touches neither the network nor a file."""

    def __init__(self, options: Options, config: LaunchConfig) -> None:
        backend, conf = config.rdzv_backend, config.rdzv_configs
        self.settings = Settings.read(backend, config.min_nodes, config.max_nodes, conf, options.node_timeout)
        self.node_rank: int | None = conf["rank"] if backend == "static" else None
        self.tcp_store: TcpKeyValue | None = None
        self._options, self._config = options, config
        self._id = "none" if backend == "static" else config.run_id  # torchrun does not compare it there
        self._store: KeyValue
        if backend == "etcd3":
            client = EtcdClient(config.rdzv_endpoint, conf)
            self._endpoints, self._store = client.endpoints, EtcdKeyValue(client)
        else:
            self._endpoints = (
                endpoints(config.rdzv_endpoint, 29400)
                if backend == "c10d"
                else (static_endpoint(config.rdzv_endpoint),)
            )
            self._store = self.tcp_store = TcpKeyValue(
                self._endpoints[0], self._is_host(), addresses.is_loopback(config.local_addr or "")
            )
            self._check_tcp_store()
        self.store_name = f"{'etcd' if backend == 'etcd3' else 'the store'} at {', '.join(map(str, self._endpoints))}"
        self.identity = (
            f"{backend} job {self._id!r} on port {self._endpoints[0].port}"
            if self.tcp_store
            else f"etcd3 job {self._id!r}"
        )

    def _is_host(self) -> bool | None:
        if self.node_rank is not None:
            return self.node_rank == 0
        word = self._config.rdzv_configs.get("is_host")
        if word is not None and word.lower() not in (*_YES, *_NO):
            raise UsageError(f"--rdzv-conf: is_host={word} is neither true nor false")
        return None if word is None else word.lower() in _YES

    def _check_tcp_store(self) -> None:
        if len(self._endpoints) > 1:
            raise UsageError("only --rdzv-backend=etcd3 takes several endpoints")
        if self._endpoints[0].port == 0:
            raise UsageError("a job on several nodes needs an endpoint with a fixed port, so --standalone will not do")
        if self._config.rdzv_configs.get("store_type", "tcp") != "tcp":
            raise UsageError("--rdzv-conf: on several nodes, store_type must be tcp")
        if self.node_rank is not None and not 0 <= self.node_rank < self.settings.most:
            raise UsageError(f"--node-rank must be from 0 to {self.settings.most - 1}")

    def flags(self, run_dir: str | None) -> dict[str, str]:
        least, most = self.settings.least, self.settings.most
        return {
            "safelaunch's version": __version__,
            "--nnodes": f"{least}:{most}" if least < most else str(most),
            "--rdzv-id": self._id,
            "--run-dir": run_dir or "none",
            "--resume-from": "none" if self._options.resume_from is None else str(self._options.resume_from),
            "--skip-batches": str(self._options.skip_batches),
            "--node-timeout": f"{self.settings.node_seconds:g} s",
        }

    def connect(
        self, loop: Loop, node: Node, serve_data: Callable[[socket.socket], None]
    ) -> tuple[Node, Network, Election] | None:
        """Listen for other agents, and prepare the election. Returns None if a signal arrives first."""
        if (address := self._address(loop)) is None:
            return None
        listener = _listen(address, self._options.agent_port)
        serves = self.tcp_store is not None and self._serves(self.tcp_store)
        serve_data(data_listener := _listen(address, self._options.data_port))
        port, data_port = listener.getsockname()[1], data_listener.getsockname()[1]
        node = dataclasses.replace(
            node, address=address, port=port, data_port=data_port, node_rank=self.node_rank, serves_store=serves
        )
        # A `TCPStore` belongs to one job, so a node with another id is told so, and does not wait beside it.
        key = "safelaunch/leader" if self.tcp_store is not None else f"jobs/{self._config.run_id}/leader"
        seconds = self.settings.node_seconds
        return node, Network(loop, listener, seconds), Election(loop, self._store, key, node.id, seconds)

    def _serves(self, store: TcpKeyValue) -> bool:
        try:
            return store.try_to_serve()
        except StoreError as error:
            raise MachineError(
                f"cannot use {self.store_name}: {error}", getattr(error.__cause__, "errno", None)
            ) from error

    def _address(self, loop: Loop) -> str | None:
        """The address to give to peers. This may wait, since the store's name may not resolve until its pod is up."""
        deadline, said = loop.now() + self.settings.contact_seconds, False
        while self._config.local_addr is None and not loop.signals:
            asking = loop.start(functools.partial(addresses.advertised, self._endpoints))
            loop.until(functools.partial(_ends, loop, asking), deadline - loop.now())
            if asking.done() and (address := asking.result()) is not None:
                return address
            problem = f"{self.store_name} has no address that this node has a route to"
            if loop.now() >= deadline:
                raise UnreachableError(f"{problem}; gave up after {self.settings.contact_seconds:g} s")
            if not said and not loop.signals:
                said = True
                say(f"still trying: {problem}")
            loop.until(lambda: loop.signals, _RESOLVE_SECONDS)
        return None if loop.signals else self._config.local_addr


def _listen(address: str, port: int | None) -> socket.socket:
    try:
        return addresses.listen(address, port or 0)
    except OSError as error:
        raise MachineError(f"cannot listen on port {port or 0}: {error.strerror}", error.errno) from error


def _ends(loop: Loop, asking: Future[str | None]) -> bool:
    return asking.done() or bool(loop.signals)
