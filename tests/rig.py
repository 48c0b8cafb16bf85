"""Real guards, journals and checkpoint files in one process, with the test in the agent's place."""

from safelaunch import messages as m
from safelaunch.checkpoint import Folder, Manifest
from safelaunch.handlers.copier import Copier
from safelaunch.handlers.devices import Devices
from safelaunch.handlers.gate import Gate
from safelaunch.handlers.guard import AgentGuard
from safelaunch.handlers.state import make_slots
from safelaunch.journal import Journal
from safelaunch.launcher import commit
from safelaunch.launcher.coverage import Plan, Standing, choose, share_out
from safelaunch.launcher.evidence import Evidence
from safelaunch.launcher.rescue import Share


class Rank:
    """Stands where a worker's link to the agent would."""

    def __init__(self, rig, rank, checkpoint):
        self.rank, self.world_size, self.evidence = rank, rig.world_size, rig.evidence
        self.checkpoint, self.copier = checkpoint, Copier(self.send, ())
        self.journal, self.gate, self.holder = Journal.create(), Gate(), None

    def send(self, message):
        self.evidence.add(self.rank, message)

    def hold(self, holder, serial, step):
        self.holder = holder
        self.gate.leave(serial)

    def extends(self, call):
        return False

    def checkpoint_for(self, call):
        return self.checkpoint

    def update_census(self):
        pass

    def standing(self):
        dirty = "was updating" if self.gate.updating else self.holder.why_dirty()
        return Standing(
            tuple(self.journal.records()),
            range(0) if dirty else range(self.holder.since, self.gate.serial + 1),
            dirty or "",
        )


class Rig:
    def __init__(self, directory, checkpoint=None, world_size=1):
        self.directory, self.checkpoint, self.world_size = directory, checkpoint, world_size
        self.evidence, self.ranks = Evidence(), []

    def protect(self, devices=None, **objects):
        """The guard of the next rank."""
        self.ranks.append(Rank(self, len(self.ranks), self.checkpoint))
        return AgentGuard(make_slots(objects), self.ranks[-1], 0, devices or Devices())

    def plan(self):
        return choose({rank.rank: rank.standing() for rank in self.ranks}, self.evidence)

    def save(self, sequence=1):
        plan = self.plan()
        assert isinstance(plan, Plan), plan
        folder = Folder.new(self.directory / "checkpoints", plan.step, 0, sequence).path
        commit.begin(folder)
        shares = []
        for rank, copies in share_out([c for c in plan.copies if c.piece.nbytes], plan.writers).items():
            order = m.Write(str(folder), f"__{rank}_0.distcp", plan.serial, tuple(c.piece.key for c in copies))
            written = self.ranks[rank].holder.write(order)
            assert isinstance(written, m.Written), written
            shares.append(Share(rank, order.file, copies, 0.0, written))
        manifest = Manifest(
            plan.step,
            plan.serial,
            0,
            len(self.ranks),
            "test",
            not plan.caveats,
            plan.caveats,
            0,
            0,
            (),
            "",
            {},
            lockstep=plan.lockstep,
        )
        commit.finish(folder, plan, shares, manifest, 0)
        return folder
