"""All that the leader's parts get from outside: its clock, its nodes, its storage and its settings."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..clock import Clock
from ..cluster.group import Group
from ..console import Console
from ..diagnosis.hangs import Timeout
from ..node.interfaces import RunRecords
from ..node.local_node import LocalNode
from ..protocol.membership import Ledger
from ..saving.schedule import Interval
from ..storage.checkpoints import Checkpoints


@dataclass(frozen=True)
class LeaderSettings:
    """The flags that the leader goes by, under their own names."""

    max_restarts: int | None = None
    checkpoint_every: Interval = field(default_factory=Interval)
    snapshot_every: Interval = field(default_factory=Interval)
    keep_checkpoints: int = 3
    rescue_timeout: float = 300.0
    hang_timeout: Timeout = field(default_factory=Timeout)
    shutdown_timeout: float = 30.0
    replace_on_oom: bool = False
    command: tuple[str, ...] = ()  # as `Options.command` has it
    named_run_dir: bool = True  # whether --run-dir was given
    bootstrap: bool = True  # whether workers talk to their agents, which a binary's do not
    alone: bool = False  # the job has no other node
    keep_every: Interval = field(default_factory=Interval)
    resume_from: int | str | None = None
    skip_batches: int = 0
    take_new_settings: bool = False
    on_nonfinite: str = "warn"
    request_seconds: float | None = 1.0  # between two looks for `safelaunch save`, if there are any
    checks_health: bool = False
    peer_copies: int = 1  # at most: a job has no more than it has other nodes, and room


@dataclass(frozen=True)
class LeaderContext:
    settings: LeaderSettings
    group: Group
    node: LocalNode

    @property
    def clock(self) -> Clock:
        return self.node.clock

    @property
    def console(self) -> Console:
        return self.node.console

    @property
    def ledger(self) -> Ledger:
        return self.group.ledger

    @property
    def run(self) -> RunRecords:
        """It can change before the first attempt, when a node comes with the ledger of a launch that has begun."""
        return self.node.access.run

    @property
    def checkpoints(self) -> Checkpoints:
        return self.run.checkpoints
