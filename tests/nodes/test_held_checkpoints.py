"""Faults at each stage of a held checkpoint's way: to another node, into a rank, and to the storage.

One job takes many faults, one after the other. Each begins with an exception, which makes a held checkpoint. The job
has three nodes and a spare, so it keeps its size and must end exactly as an undisturbed one does.
"""

import functools
import itertools

import pytest
from support.director import DIRECTED, Director
from support.launching import fault, train
from support.multi_node_job import SAMPLES, SPARE, MultiNodeJob, Notes

from safelaunch.checkpoint import verify

pytestmark = pytest.mark.nodes

EPOCHS, PORT = 4, 29600
STAGES = ("first", "middle", "last")  # the byte of a file that is next to move


@pytest.fixture(scope="module")
def undisturbed_weights(tmp_path_factory):
    def weights(sharded):
        directory = tmp_path_factory.mktemp("undisturbed")
        train(directory, "elastic.py", 3, samples=SAMPLES, epochs=EPOCHS, step_seconds=0, sharded=sharded).succeeded()
        return {note["weights"] for note in Notes(directory).notes() if "weights" in note}

    return functools.cache(weights)


class DirectedJob(MultiNodeJob):
    def __init__(self, directory, sharded, flags=()):
        flags = [f"--data-port={PORT}", "--max-restarts=100", *flags]
        faults = [fault("ask", None, None, where, attempt=None) for where in ("before_init", "forward")]
        super().__init__(directory, 3, flags=flags, epochs=EPOCHS, step_seconds=0, sharded=sharded, faults=faults)
        self.director = self.enter_context(Director(directory, self.output))
        self.step, self.attempt, self.leader = 0, None, None  # of the commit at which the ranks wait
        self._names, self._blamed, self._raising = (f"n{number}" for number in itertools.count()), None, None
        self._coming = None  # the next spare, and how often it will then have said that it is one

    def begin(self, spare=True):
        self._lay_trap()
        self.start(*itertools.islice(self._names, 3), env=DIRECTED)
        self.await_ranks()
        if spare:
            self.add_spare()

    def add_spare(self):
        self.start(name := next(self._names), env=DIRECTED)
        self._coming = name, 1

    def _heal(self, name):
        self._coming = name, self.agents[name].stderr().count(SPARE) + 1
        self.network.heal(name)

    def _lay_trap(self):
        """Never on the same host twice, or that one would be sent away."""
        blamed = self._blamed
        self._next = self.director.trap("forward", lambda point: point["host"] != blamed, step=self.step + 3)

    def await_ranks(self):
        """Until they have gone two steps beyond the last exception. Returns the steps that they have resumed from."""
        before, self._raising = self.attempt, self._next
        point = self._raising.wait()
        self.step, self.attempt, self._blamed = point["step"] - 1, point["attempt"], point["host"]
        self.leader = self.host_of(0, self.attempt)
        return {note["start"] for note in self.notes() if "start" in note and note["attempt"] > (before or 0)}

    def await_spare(self):
        """One that has yet to find the leader could take its place during the next fault."""
        if self._coming is not None:
            self.await_said(self._coming[0], SPARE, self._coming[1])

    def raise_exception(self):
        self.await_spare()
        self._lay_trap()
        self._raising.open("exception")

    def strike(self, how, name):
        """Returns what undoes it."""
        if how == "kill":
            self.kill(name)
            return self.add_spare
        if how == "cut":
            self.network.cut(name)
            return lambda: self._heal(name)
        if how == "block":
            self.network.block(name, PORT)
            return lambda: self.network.unblock(name, PORT)
        return lambda: None

    def host(self, point, calling=False):
        """The one on which a process has come to a trap, or the one that it is sending to."""
        if not calling:
            return point["host"]
        return next(name for name, host in list(self.network.hosts.items()) if host.address == point["caller"])

    def trap(self, where, stage, role, calling=False):
        """For the checkpoint of the present step, on a host that has this role now."""

        def has_role(point, leader=self.leader):
            return (self.host(point, calling) == leader) == (role == "leader")

        return self.director.trap(where, has_role, step=self.step, stage=stage)

    def check_saved(self, step):
        self.await_said(self.leader, f"saved step {step} from")
        (name,) = (name for name, found in self.checkpoints().items() if found["step"] == step)
        verify(self.run / "checkpoints" / name)

    def end(self, weights):
        """Every checkpoint that was published is whole, and the ranks end with these weights."""
        self.await_spare()  # or it would begin a launch of its own
        self._raising.open()
        self.finish()
        assert {note["weights"] for note in self.notes() if "weights" in note} == weights, self.output()
        for name in self.checkpoints():
            verify(self.run / "checkpoints" / name)


def rounds():
    """Each fault at each stage. The leader is struck at some stages, and another node at the others."""
    for number, stage in enumerate(STAGES):
        for other, how in enumerate(("flip", "kill", "cut")):
            yield stage, how, ("follower", "leader")[(number + other) % 2]


ON_THE_WIRE = [("middle", "block", "follower"), *rounds()]  # a block cuts the data port alone


def test_faults_as_a_held_file_is_copied(tmp_path, undisturbed_weights):
    """Under FSDP, so a node that is lost before its file has a copy takes the step along."""
    with DirectedJob(tmp_path, sharded=True) as job:
        job.begin()
        for stage, how, role in ON_THE_WIRE:
            step, said = job.step, len(job.agents[job.leader].stderr())
            receiver = stage == "middle" and how in ("kill", "cut")
            sending = job.trap("send", stage, role, receiver)
            job.raise_exception()
            undo = job.strike(how, job.host(sending.wait(), receiver))
            sending.open(how)
            starts = job.await_ranks()
            undo()
            if how in ("flip", "block"):
                job.await_said(job.leader, f"resumed at step {step},")
                text = job.agents[job.leader].stderr()[said:]
                assert ("--data-port" if how == "block" else "does not match its checksum") in text, text
                assert starts == {step} and text.index(f"saved step {step}") < text.index(f"resumed at step {step}"), (
                    text
                )
        job.end(undisturbed_weights(sharded=True))


def test_faults_as_a_rank_reads_from_another_node(tmp_path, undisturbed_weights):
    """Under DDP, so each rank needs every node's file. The storage has none of them meanwhile."""
    with DirectedJob(tmp_path, sharded=False) as job:
        job.begin()
        for stage, how, role in ON_THE_WIRE:
            step, attempt = job.step, job.attempt
            storing = job.director.trap("store", every=True, step=step)
            starting = job.director.trap("before_init", every=True)
            job.raise_exception()
            starting.wait()
            sending = job.trap("send", stage, role)
            training = job.director.trap("forward", every=True, step=step + 1)
            starting.open()
            undo = job.strike(how, holder := sending.wait()["host"])
            sending.open(how)
            training.open()
            if how in ("kill", "cut"):
                storing.open()
            assert job.await_ranks() == {step}, job.output()
            assert how in ("kill", "cut") or job.attempt == attempt + 1, job.output()
            if how == "flip":
                job.await_said(job.leader, f"came from the memory of {holder}, and were right when read again")
            storing.open()
            undo()
            job.check_saved(step)
        job.end(undisturbed_weights(sharded=False))


def test_faults_as_a_held_checkpoint_is_written_behind(tmp_path, undisturbed_weights):
    """Under FSDP with no snapshots, so the held checkpoint is all that the job has. No fault may cost it."""
    plan = [("recall" if how == "flip" else "store", stage, how, role) for stage, how, role in rounds()]
    plan += [("publish", stage, how, "leader") for stage in ("before", "after") for how in ("kill", "cut")]
    with DirectedJob(tmp_path, sharded=True) as job:
        job.begin(spare=False)
        storing = job.director.trap("store", every=True)
        job.raise_exception()
        storing.wait()
        job.add_spare()
        job.await_spare()
        assert "skipping the checkpoint" not in job.output()  # a newcomer does not take that folder for debris
        storing.open()
        job.await_ranks()
        job.check_saved(2)
        for where, stage, how, role in plan:
            step = job.step
            writing = job.trap(where, stage, role)
            training = job.director.trap("forward", every=True, step=step + 2)
            job.raise_exception()
            training.wait()
            undo = job.strike(how, writing.wait()["host"])
            training.open()
            if how == "flip":
                writing.open(how)
            assert job.await_ranks() == {step}, job.output()
            undo()
            writing.open()  # a node that was cut off goes on writing only now, when the others have taken over
            job.check_saved(step)
        job.end(undisturbed_weights(sharded=True))


@pytest.mark.parametrize("copies", [1, 0])
def test_a_job_whose_firewall_blocks_the_data_port_writes_first_and_says_so(tmp_path, undisturbed_weights, copies):
    """Without peer copies, the ranks are the first to find it out."""
    with DirectedJob(tmp_path, sharded=False, flags=[f"--peer-copies={copies}"]) as job:
        job.begin(spare=False)
        for name in job.agents:
            job.network.block(name, PORT)
        storing = job.director.trap("store", every=True)
        job.raise_exception()
        job.await_said(job.leader, "if a firewall blocks that port, set it with --data-port")
        storing.open()
        assert job.await_ranks() == {2}, job.output()
        job.raise_exception()
        assert job.await_ranks() == {4}, job.output()
        job.end(undisturbed_weights(sharded=False))
