"""The rendezvous of a job on one node."""

from __future__ import annotations

import os
import socket
from datetime import timedelta

from torch.distributed import DistNetworkError, HashStore, TCPStore
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint
from torch.distributed.launcher.api import LaunchConfig

from safelaunch.errors import UsageError


class SingleNodeRendezvous(RendezvousHandler):
    """There is nobody to wait for, so all it does is give each attempt a store of its own.

    In a store that an earlier attempt has used, ranks would find the addresses of peers that are dead.
    """

    def __init__(self, config: LaunchConfig) -> None:
        self._backend, self._run_id = config.rdzv_backend, config.run_id
        self._store: TCPStore | None = None
        if self._backend == "static":
            try:
                self._address, self._port = parse_rendezvous_endpoint(config.rdzv_endpoint, -1)
            except ValueError as error:
                raise UsageError(str(error)) from error
            if self._port == -1:
                raise UsageError(f"the endpoint {config.rdzv_endpoint} needs a port")
        else:
            self._address, self._port = config.local_addr or socket.getfqdn(), 0

    @property
    def use_agent_store(self) -> bool:
        return self._backend == "static" or os.environ.get("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") != "1"

    def next_rendezvous(self) -> RendezvousInfo:
        self._store = None
        try:
            self._store = TCPStore(
                self._address, self._port, is_master=True, timeout=timedelta(seconds=30), wait_for_workers=False
            )
        except DistNetworkError as error:
            reason = str(error).splitlines()[0]
            raise UsageError(f"cannot serve the workers' store at {self._address}:{self._port}: {reason}") from error
        port = self._store.port
        if not self.use_agent_store:
            self._store = None  # rank 0 serves it, on the port that this one found free
        return RendezvousInfo(HashStore(), 0, 1, RendezvousStoreInfo(self._address, port))

    def get_backend(self) -> str:
        return self._backend

    def get_run_id(self) -> str:
        return self._run_id

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        """No other node could join anyway."""

    def num_nodes_waiting(self) -> int:
        return 0

    def shutdown(self) -> bool:
        self._store = None
        return True
