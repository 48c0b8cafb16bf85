"""Jobs on several hosts, FSDP2 on four above all, whose snapshots are copied from node to node."""

import itertools
import json
import os

import pytest
from support.director import DIRECTED, Director
from support.launching import fault, open_files, train
from support.multi_node_job import SAMPLES, SPARE, MultiNodeJob
from support.network import follow

pytestmark = pytest.mark.nodes

EVERY = 3
FLAGS = [f"--snapshot-every={EVERY}steps", "--max-restarts=99", "--rdzv-conf=last_call_timeout=60"]
STAGES = [("send label", "middle"), *(("send snapshot", stage) for stage in ("first", "middle", "last"))]


class SteppedJob(MultiNodeJob):
    """In each attempt the ranks stop in their second step, and then a step after each of two snapshots."""

    def __init__(self, directory, nnodes, sharded=True, **config):
        faults = [fault("ask", None, None, "early", attempt=None)]
        super().__init__(directory, nnodes, flags=FLAGS, sharded=sharded, step_seconds=0, faults=faults, **config)
        self.director = self.enter_context(Director(directory, self.output))
        self.attempt = self.began = 0
        self._stops = self._set_stops(0)

    def _set_stops(self, attempt):
        return [self.director.trap("early", every=True, attempt=attempt, step=n * EVERY + 2) for n in (0, 1, 2)]

    def add(self, *names):
        self.start(*names, env=DIRECTED)

    def add_spares(self, *names):
        """One that has yet to find the leader could take its place, and would not have heard what the heir said."""
        self.add(*names)
        for name in names:
            self.await_said(name, SPARE)

    def hosts(self, ranks=4):
        """By rank. The first leads, and each holds the copy of the one before."""
        return [self.host_of(rank, self.attempt) for rank in range(ranks)]

    def await_copy(self, snapshot):
        """Of the attempt's first or second snapshot, on all nodes."""
        log = self.run / f"events/{self.host_of(0, self.attempt)}.jsonl"
        wanted = {"event": "copied", "attempt": self.attempt, "step": self.began + snapshot * EVERY}.items()
        assert follow(log, lambda line: wanted <= json.loads(line).items()), self.output()

    def begin(self):
        self._stops[0].open()

    def go_on(self, ranks=4):
        """Train to the last stop."""
        self.begin()
        self.await_copy(1)
        self._stops[1].open()
        for rank in range(ranks):
            self.await_note(attempt=self.attempt, rank=rank, done=2 * EVERY + 1)

    def lose(self, *hosts, how="kill", opening=(), last=False):
        """Returns from which of the attempt's snapshots the next one begins, or 0 for none."""
        stops, self._stops = self._stops, [] if last else self._set_stops(self.attempt + 1)
        for host in hosts if how == "cut" or len(hosts) > 1 else ():  # all first, so that none stands in for another
            self.network.cut(host)
        for host in hosts if how == "kill" else ():
            self.kill(host)
        for trap in (*opening, *stops):
            trap.open()
        self.attempt, began = self.attempt + 1, self.began
        self.await_note(attempt=self.attempt, rank=0, done=1)
        for host in hosts if how == "cut" else ():
            self.kill(host)
        (self.began,) = {note["start"] for note in self.notes() if note["attempt"] == self.attempt and "start" in note}
        return (self.began - began) / EVERY

    def said(self):
        return self.agents[self.host_of(0, self.attempt)].stderr()

    def mirrors(self, host, kind="mirror"):
        """The buffers in which that agent keeps another node's snapshots: by default, their changing pieces."""
        return open_files(f"safelaunch-{kind}", self.agents[host].process.pid)


def final_weights(directory):
    notes = map(json.loads, (directory / "notes.jsonl").read_text().splitlines())
    (weights,) = {note["weights"] for note in notes if "weights" in note}
    return weights


def undisturbed_weights(directory, ranks, **config):
    directory.mkdir()
    train(directory, "elastic.py", ranks, samples=SAMPLES, step_seconds=0, **config).succeeded()
    return final_weights(directory)


def test_with_a_spare_no_loss_and_no_fault_in_a_copy_changes_a_bit(tmp_path):
    epochs, spares = 9, (f"spare{number}" for number in itertools.count())
    with SteppedJob(tmp_path / "job", 4, epochs=epochs) as job:
        job.add("a", "b", "c", "d")

        for rank in (2, 0):  # a follower and the leader, once the second snapshot has its copies
            hosts = job.hosts()
            job.add_spares(next(spares))
            job.go_on()
            job.await_copy(2)
            assert job.lose(hosts[rank]) == 2, job.output()
            source = f"from a snapshot, with {hosts[rank + 1]} standing in for {hosts[rank]}"
            assert f"step {job.began} {source}" in job.said(), job.output()

        # The node is lost as the second snapshot is on its way from it and to it. So the job needs its copy of the
        # first, in which a byte was flipped at the same stage.
        for number, ((where, stage), how) in enumerate(itertools.product(STAGES, ("kill", "cut"))):
            hosts, rank = job.hosts(), (0, 1, 3)[number % 3]
            job.add_spares(next(spares))
            flip = job.director.trap(where, stage=stage, host=hosts[rank])
            job.begin()
            flip.wait()
            again = job.director.trap("send label", stage="first", host=hosts[rank])
            flip.open("flip")
            again.wait()
            again.open()
            job.await_copy(1)
            traps = [job.director.trap(where, every=True, stage=stage, host=hosts[n]) for n in (rank, rank - 1)]
            job.go_on()
            for trap in traps:
                trap.wait()
            assert job.lose(hosts[rank], how=how, opening=traps) == 1, job.output()

        # The leader goes together with the holder of its copy, who is its first heir too.
        hosts, saved = job.hosts(), job.began
        job.add_spares(next(spares), next(spares))
        job.go_on()
        job.await_copy(2)
        job.await_said(hosts[0], f"saved step {saved} from")
        assert job.lose(*hosts[:2]) == 0, job.output()
        assert f"went with {hosts[0]}, and its copy with {hosts[1]}; " in job.said(), job.output()
        assert f"back to the checkpoint of step {saved}" in job.said()

        # A byte flips in the holder's memory.
        hosts = job.hosts()
        job.add_spares(next(spares))
        job.begin()
        job.await_copy(1)
        first = job.mirrors(hosts[2])
        job.go_on()
        job.await_copy(2)
        (second,) = job.mirrors(hosts[2]) - first
        with second.open("r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), bytes([memory.read(1)[0] ^ 1]), 0)
        assert job.lose(hosts[1], last=True) == 1, job.output()
        assert "the copy of rank 1's share does not match its checksum" in job.said()

        job.finish()
    assert final_weights(job.directory) == undisturbed_weights(tmp_path / "undisturbed", 4, sharded=True, epochs=epochs)
    assert all(job.report(attempt)["recovery"]["exact"] for attempt in range(job.attempt))


def test_without_a_spare_it_reshards_unless_the_holder_goes_too(tmp_path):
    with SteppedJob(tmp_path, "1:4", states=True) as job:
        job.add("a", "b", "c", "d")
        leader = job.hosts()[0]
        job.go_on()
        job.await_copy(2)
        assert job.lose(leader) == 2, job.output()

        leader, node, holder = job.hosts(3)
        job.await_said(leader, "saved step 6")
        job.go_on(3)
        job.await_copy(2)
        assert job.lose(node, holder, last=True) == 0, job.output()
        assert (
            f"a share of the snapshot of step 12 went with {node}, and its copy with {holder}; "
            "7 finished steps lost, back to the checkpoint of step 6"
        ) in job.said()
        job.finish()
        job.check_training(lost=1 + 7)
    assert {note["ranks"] for note in job.notes() if "done" in note} == {4, 3, 1}
    at_6 = [note for note in job.notes() if note.get("at") == 6]
    assert len(at_6) == 4 + 3 + 1 and len({note["state"] for note in at_6}) == 1


def test_a_stand_in_has_each_rank_of_the_lost_node_and_their_frozen_tensors(tmp_path):
    with SteppedJob(tmp_path, "1:2", states=True, frozen=True) as job:
        job.start("a", "b", flags=["--nproc-per-node=2"], env=DIRECTED)
        leader, _, holder, _ = job.hosts()
        job.go_on()
        job.await_copy(2)
        assert any(path.stat().st_blocks for path in job.mirrors(holder, "common-mirror"))
        assert job.lose(leader, last=True) == 2, job.output()
        job.finish()
        job.check_training(lost=1)
    at_6 = [note for note in job.notes() if note.get("at") == 6]
    assert len(at_6) == 4 + 2 and len({note["state"] for note in at_6}) == 1


def test_the_copied_record_of_a_lost_leader_makes_a_rescue_of_replicas_exact(tmp_path):
    """Its heir was never sent that record. The ranks have finished no step since the snapshot."""
    with SteppedJob(tmp_path / "job", 2, sharded=False, epochs=2) as job:
        stop = job.director.trap("early", every=True, attempt=0, step=EVERY + 1)
        job.add("a", "b")
        leader = job.hosts(2)[0]
        job.add_spares("c")
        job.begin()
        job.await_copy(1)
        assert job.lose(leader, opening=[stop], last=True) == 1
        assert f"step {EVERY} from 1 rank" in job.said(), job.output()
        job.finish()
    assert job.report(0)["recovery"]["exact"]
    assert final_weights(job.directory) == undisturbed_weights(tmp_path / "undisturbed", 2, epochs=2)
