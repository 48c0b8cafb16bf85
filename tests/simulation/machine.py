"""One machine: the real agent's parts, wired as in `launcher/agent.py`, on simulated surroundings."""

import math
from collections import deque

from safelaunch import errors
from safelaunch.launcher.cluster.context import ClusterContext
from safelaunch.launcher.cluster.election import Election
from safelaunch.launcher.cluster.group import Group
from safelaunch.launcher.cluster.membership import Membership, UnreachableError
from safelaunch.launcher.cluster.settings import Endpoint, Settings
from safelaunch.launcher.console import Console
from safelaunch.launcher.leader.context import LeaderContext
from safelaunch.launcher.leader.leader import Leader
from safelaunch.launcher.metrics import Metrics
from safelaunch.launcher.node.local_node import LocalNode
from safelaunch.launcher.protocol.health import Health
from safelaunch.launcher.protocol.membership import Ledger, Node
from safelaunch.launcher.storage.checkpoints import Checkpoints

from .channel import SimulatedChannel
from .network import SimulatedNetwork, StoreClient
from .storage import UnreliableStorage
from .workers import SimulatedHost
from .world import Process, SimulatedClock


class Machine:
    def __init__(self, job, number):
        self.world, self.setup, self.truth, self.fabric = job.world, job.setup, job.truth, job.fabric
        ports = {"port": number, "data_port": number}
        self.node = Node(f"id{number}", f"host{number}", job.setup.ranks, secret=f"secret{number}", **ports)
        self.agent = Process(self.world)
        self.clock, self.channel = SimulatedClock(self.agent), SimulatedChannel(self)
        self.host, self.network, self.storage = SimulatedHost(self), SimulatedNetwork(self), UnreliableStorage(self)
        self.leads = self.has_led = self.vanished = False
        self.status, self.lines, self.reports = None, [], []
        self._job, self._console = job, Console(self._show)
        self._run = SimulatedRun(self, self._console.warn)
        self._local = LocalNode(self.clock, self.node, self.host, self._run, self._console, Metrics(self.clock.now))
        self._local.use_channel(self.channel)
        self._local.use_checks(self)
        self.sickness, self.lacks_space, self.check_seconds = None, False, 0.0
        self.passed_at = None
        self.clock.launch(self._supervise)

    @property
    def attempt(self):
        """The truth about the attempt whose workers it has, or None."""
        workers = self.host.workers
        return None if workers is None or workers.closed else workers.attempt

    def _show(self, text):
        if self.agent.alive:
            self.lines.append(text)
            self.truth.note(f"{self.node.host}: {text}")
            self.truth.note_line(self, text)
            if self.attempt is not None:
                self.attempt.note_line(self, text)

    def _supervise(self):
        try:
            status = self._work_alone() if self.setup.most == 1 else self._work_with_others()
        except errors.FatalError as error:
            status = error.status
            self._show(f"error: {error}")
        if self.attempt is not None:  # it leaves in the middle of one
            self.truth.note_trouble(self, math.inf)
        self._local.end_attempt()
        self.clock.until(lambda: self._run.is_idle, 0.5 if self.clock.signals else self.setup.rescue_timeout)
        self.status = status
        self.truth.note_exit(self)
        self.crash(silently=False)

    def _work_alone(self):
        self._local.found(self.node.id)
        return self._lead(Group(self.clock, Settings(), self.node, self._local))

    def _work_with_others(self):
        setup = self.setup
        settings = Settings(setup.least, setup.most, setup.node_seconds, join_seconds=120)
        election = Election(self.clock, StoreClient(self, self._job.store), "leader", self.node.id, setup.node_seconds)
        context = ClusterContext(self.clock, settings, self.node, {}, election, "the store", self._local)
        try:
            verdict = Membership(context, self.network, self._lead).run()
        except UnreachableError as error:
            raise errors.NodeError(str(error)) from error
        if verdict.text:
            self._show(verdict.text)
        return verdict.status

    def _lead(self, group):
        self.leads = self.has_led = True
        try:
            return Leader(LeaderContext(self.setup.flags, group, self._local), _WorkersStore()).lead()
        finally:
            self.leads = False

    def examine(self, then):
        def answer():
            if not self.clock.signals:
                self.passed_at = None if self.sickness and not self.lacks_space else self.world.now
                then(Health(self.sickness, lacks_space=self.lacks_space))

        self.truth.require("health", self.attempt is None, f"{self.node.host} is checked while it has workers")
        self.truth.note_moment("examine", self)
        self.clock.later(self.check_seconds + self.world.latency(0.002), answer)

    # Faults.

    def crash(self, silently):
        """A machine that goes `silently` closes no connection."""
        self.vanished, self.leads = silently, False
        self.agent.kill()
        self.truth.note_trouble(self, math.inf)
        if self.host.workers is not None:
            self.host.workers.kill(silently)
        for socket in self.network.sockets:
            socket.hang_up()
        self._job.note_end(self)

    def pause(self, seconds, with_workers):
        self.truth.note_trouble(self, seconds)
        ranks = self.host.workers.ranks.values() if with_workers and self.host.workers is not None else ()
        for process in (self.agent, *ranks):
            process.pause()
            self.world.after(seconds, process.resume)

    def signal(self, number, stop_seconds):
        """`stop_seconds` is what --shutdown-timeout leaves for saving."""
        self.clock.post(lambda: self.clock.signal(number, stop_seconds))


class _WorkersStore:
    shared = True

    def renew(self):
        return Endpoint("nowhere", 0)

    def close(self):
        pass


class SimulatedRun:
    """A node's `RunAccess` and `RunRecords`, with the real checkpoints. Events and reports stay in memory."""

    shared = True

    def __init__(self, machine, warn):
        self.run, self.path = self, machine.truth.run_dir
        self.checkpoints = Checkpoints(self.path / "checkpoints", warn, machine.storage)
        self.checkpoints.history._lock = _TaskLock(machine)
        self._machine, self._backlog = machine, deque()

    @property
    def is_idle(self):
        return not self._backlog

    def found(self, launch):
        found = Checkpoints(self.checkpoints.directory, lambda text: None)
        attempt = max([found.history.newest(), *self._machine.truth.attempts])
        return Ledger(launch, 0, str(self.path), attempt, protected=found.newest(verify=False) is not None)

    def join(self, ledger):
        pass

    def failures(self, attempt):
        return self.path / "failures" / f"attempt-{attempt}"

    def event(self, name, attempt, reason, **details):
        if name in ("signal", "regroup"):
            self._machine.host.workers.attempt.note_planned_end()

    def write_report(self, report, lines, disputed=False):
        self._machine.reports.append(report)

    def write_traceback(self, attempt, rank, fault):
        pass

    def later(self, work):
        self._backlog.append(work)
        if len(self._backlog) == 1:
            self._machine.clock.then(work, self._go_on)

    def _go_on(self, done):
        if not isinstance(done.exception(), OSError | None):
            raise done.exception()
        self._backlog.popleft()
        if self._backlog:
            self._machine.clock.then(self._backlog[0], self._go_on)


class _TaskLock:
    """Stands in for a lock that is held across calls of the storage, where a real one would stop the simulation."""

    def __init__(self, machine):
        self._machine, self._held = machine, False

    def __enter__(self):
        while self._held:
            assert not self._machine.clock.on_agents_thread, "a stalled storage would hold up the agent's thread"
            self._machine.agent.sleep(0.1)
        self._held = True

    def __exit__(self, *_):
        self._held = False
