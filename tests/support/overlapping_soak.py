"""The soak with faults that strike while the job's state is on its way: to another node, a rank or the storage."""

import contextlib
import time

from .director import DIRECTED, Director
from .slow_storage import slow_storage
from .soaking import WEIGHTS, WORKER_FAULTS, Soak

ON_ONE_NODE = ("in the write behind", "in a stall", "in the restart")
BETWEEN_NODES = (
    *("node in the write behind", "node in a rescue's copy"),
    *("node in a snapshot's copy", "node in the recovery"),
)
_STAGES = ("first", "middle", "last")


class OverlappingSoak(Soak):
    """Each host sees the run directory through a mount that can stall, and its processes ask a director."""

    def __init__(self, job, nodes, ranks, seed):
        super().__init__(job, nodes, ranks, seed)
        self._director, self._mounts = job.enter_context(Director(job.directory, job.output)), {}

    def start(self, host):
        if host not in self._mounts:
            mount = slow_storage(self.job.run, hosts=[self.job.network.host(host)])
            self._mounts[host] = self.job.enter_context(mount)
        self.job.start(host, env=DIRECTED)

    def draw(self, faults):
        """Each kind comes once before any comes again."""
        kinds = ON_ONE_NODE + (BETWEEN_NODES if self.nodes > 1 else ())
        return [kind for _ in range(faults) for kind in self.random.sample(kinds, len(kinds))][:faults]

    def strike(self, kind):
        self.rest()
        self.counts[kind] += 1
        {
            "in the write behind": lambda: self._in_the_write(self._worker_fault(*["agent"] * (self.nodes == 1))),
            "node in the write behind": lambda: self._in_the_write(self._node_fault("partition")),
            "in a stall": self._in_a_stall,
            "in the restart": self._in_the_restart,
            "node in a rescue's copy": self._in_a_rescues_copy,
            "node in a snapshot's copy": self._in_a_snapshots_copy,
            "node in the recovery": self._in_the_recovery,
        }[kind]()

    def _worker_fault(self, *others):
        kinds = [*WORKER_FAULTS, *others]
        return self.random.choices(kinds, [WEIGHTS[kind] for kind in kinds])[0]

    def _node_fault(self, *others):
        return self.random.choice(("agent", "node", *others))

    def _trap(self, where):
        return self._director.trap(where, every=True, stage=self.random.choice(_STAGES))

    def _go_beyond_the_storage(self):
        """No more is being published. A restart from a stored checkpoint would have nothing to write behind."""
        done = max(self.noted("done")) + 7  # two snapshots later
        self.await_note(lambda note: note["attempt"] == self.attempt and note.get("done") == done)
        time.sleep(self.random.uniform(0, 0.3))

    def _fail_twice(self, second, meanwhile=lambda: None):
        """The second fault comes when the job trains from a checkpoint that is only in memory."""
        self._go_beyond_the_storage()
        self.plant(self._worker_fault())
        self.settle()
        assert self.workers[0]["loads"] not in self.job.checkpoints(), self.job.output()
        self.plant(second, meanwhile=meanwhile)

    def _in_the_write(self, second):
        """A worker's fault is recovered without the write. Other nodes than before may have to wait for it."""
        writing = self._trap("store")
        self._fail_twice(second, (lambda: None) if second in WORKER_FAULTS else writing.open)
        self.settle()
        writing.open()

    def _in_a_stall(self):
        with contextlib.ExitStack() as stack:
            for host in self.job.agents:
                stack.enter_context(self._mounts[host].stalled())
            self._fail_twice(self._worker_fault())
            self.settle()

    def _in_the_restart(self):
        """A new worker is killed as it sets up or restores."""
        self.plant(self._worker_fault())
        rank = self.random.randrange(self.ranks)
        worker = self.await_note(lambda note: note["attempt"] > self.attempt and note["rank"] == rank and "pid" in note)
        time.sleep(self.random.uniform(0, 0.2))
        self.signal(worker, "kill")

    def _lose_a_recovering_node(self, meanwhile=lambda: None):
        """The recovery may take the loss in, or the next attempt may fail of it."""
        rank, before = self.random.randrange(self.ranks), self.attempt
        self.plant(self._node_fault(), rank, meanwhile)
        self.causes[before + 1].append((rank, "node_lost", ""))
        self.may_not_fail.add(before + 1)

    def _in_a_rescues_copy(self):
        writing, sending = self._trap("store"), self._trap("send")
        self._go_beyond_the_storage()
        self.plant("exception")
        sending.wait()
        self._lose_a_recovering_node(lambda: (sending.open(), writing.open()))

    def _in_a_snapshots_copy(self):
        """An earlier snapshot has its copies, so the job must resume from that or a later one."""
        self.await_state(self.copied_step, "no snapshot is copied")
        sending = self._trap("send snapshot")
        sending.wait()
        self.plant(self._node_fault("partition"), meanwhile=sending.open)

    def _in_the_recovery(self):
        self.plant(self.random.choice(("exception", "kill")))
        time.sleep(self.random.expovariate(5))
        self._lose_a_recovering_node()
