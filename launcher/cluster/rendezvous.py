"""The workers' store, and the leader's decisions in the form that torch's agent asks for."""

from __future__ import annotations

import os
import socket

from torch.distributed import HashStore, TCPStore
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousInfo, RendezvousStoreInfo
from torch.distributed.launcher.api import LaunchConfig

from safelaunch.errors import MachineError, NodeError

from ..protocol.orders import Start
from . import addresses, tcp_store
from .keyvalue import StoreError
from .settings import Endpoint, static_endpoint


class WorkerStore:
    """The workers' `TCPStore`. It is new for each attempt, or ranks would find dead peers in it."""

    def __init__(self, config: LaunchConfig, address: str | None, agents: tcp_store.TcpKeyValue | None = None) -> None:
        """`address` is None on one node. Under `static` on several, the workers share the store of the `agents`."""
        static = config.rdzv_backend == "static"
        self.shared = static or os.environ.get("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") != "1"
        self._alone, self._agents = address is None, agents if static else None
        self._store: TCPStore | None = None
        if static:
            self._endpoint = static_endpoint(config.rdzv_endpoint)
        else:
            self._endpoint = Endpoint(address or config.local_addr or socket.getfqdn(), 0)

    def close(self) -> None:
        self._store = None

    def renew(self) -> Endpoint:
        host, port = self._endpoint[:2]
        self._store = None
        try:
            if self._agents is not None:
                self._agents.start_afresh()
                return self._endpoint
            self._store = tcp_store.serve(
                next(iter(addresses.own_addresses(host)), host) if self._alone else host, port
            )
        except (OSError, RuntimeError, StoreError) as error:
            problem = f"cannot serve the workers' store at {self._endpoint}: {str(error).splitlines()[0]}"
            if self._alone:
                raise MachineError(problem, getattr(error, "errno", None)) from error
            raise NodeError(problem) from error  # the agents are listening at that address, so the flags are right
        port = self._store.port
        if not self.shared:
            self._store = None  # rank 0 serves it, on the port that this one found free
        return Endpoint(host, port)


class Placement(RendezvousHandler):
    """Answers torch's agent from the leader's `Start`, which has settled the rendezvous already."""

    def __init__(self, config: LaunchConfig, node: str) -> None:
        self.start: Start | None = None
        self._backend, self._run_id, self._node = config.rdzv_backend, config.run_id, node
        # Each node keeps its own name for the first.
        self._static_host = static_endpoint(config.rdzv_endpoint).host if self._backend == "static" else None

    def place(self, start: Start) -> None:
        self.start = start

    @property
    def use_agent_store(self) -> bool:
        return self.start is not None and self.start.shared_store

    def next_rendezvous(self) -> RendezvousInfo:
        assert self.start is not None
        nodes = [node.id for node in self.start.roster]
        where = RendezvousStoreInfo(self._static_host or self.start.store_address, self.start.store_port)
        return RendezvousInfo(HashStore(), nodes.index(self._node), len(nodes), where)

    def get_backend(self) -> str:
        return self._backend

    def get_run_id(self) -> str:
        return self._run_id

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        """Does nothing: a node that leaves never closes the job for the others."""

    def num_nodes_waiting(self) -> int:
        return 0

    def shutdown(self) -> bool:
        return True
