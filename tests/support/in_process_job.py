"""Real guards, journals and checkpoint files in one process, with the test in the agent's place."""

import dataclasses

from safelaunch import messages as m
from safelaunch.checkpoint import Folder, Manifest
from safelaunch.handlers.control.copier import Copier
from safelaunch.handlers.control.gate import Gate
from safelaunch.handlers.guard import AgentGuard
from safelaunch.handlers.state.devices import Devices
from safelaunch.handlers.state.protected import make_slots
from safelaunch.journal import Journal
from safelaunch.launcher.memory.held_files import HeldFiles
from safelaunch.launcher.node.inventories import NodeInventories, sum_up_files
from safelaunch.launcher.saving.coverage import Plan, Standing, choose, digests_wanted, share_out
from safelaunch.launcher.saving.evidence import Evidence
from safelaunch.launcher.saving.shares import Share
from safelaunch.launcher.saving.witnesses import Witnesses
from safelaunch.launcher.storage import publish
from safelaunch.launcher.storage.small_files import SmallStates, record_orders
from safelaunch.still_files import basis_of


class InProcessRank:
    """Stands where a worker's link to the agent would."""

    def __init__(self, job, rank, checkpoint):
        self.rank, self.world_size, self.evidence = rank, job.world_size, job.evidence
        self.inventories, self.welcome = job.inventories, m.Welcome(job.world_size, 0, "", ())
        self.memory = job.held
        self.witnesses, self.said = job.witnesses, []
        self.checkpoint, self.copier = checkpoint, Copier(self.send, ())
        self.journal, self.gate, self.holder = Journal.create(), Gate(), None

    def send(self, message):
        if isinstance(message, m.Inventory):
            self.evidence.add(self.inventories.describe([self.inventories.add(self.rank, message)]))
        elif isinstance(message, m.Witnessed):
            self.witnesses.add(self.rank, message)
        else:
            self.said.append(message)

    def is_newest(self, checkpoint):
        return True

    def hold(self, holder, serial, step):
        self.holder = holder
        self.gate.leave(serial)

    def extends(self, call):
        return False

    def checkpoint_for(self, call):
        return self.checkpoint

    def update_census(self):
        pass

    def stamps(self):
        return self.inventories.sum_up({self.rank: self.journal.records()}).stamped[0].stamps

    def standing(self):
        dirty = "was updating" if self.gate.position()[1] else self.holder.why_dirty()
        return Standing(
            self.stamps(),
            range(0) if dirty else range(self.holder.since, self.gate.serial + 1),
            dirty or "",
        )


class InProcessJob:
    def __init__(self, directory, checkpoint=None, world_size=1):
        self.directory, self.checkpoint, self.world_size = directory, checkpoint, world_size
        self.evidence, self.witnesses, self.ranks = Evidence(), Witnesses(), []
        self.inventories, self.held = NodeInventories(), HeldFiles(lambda: 1 << 40)
        self.latest, self.reason = checkpoint and checkpoint.name, "periodic"

    def protect(self, devices=None, **objects):
        """The guard of the next rank."""
        self.ranks.append(InProcessRank(self, len(self.ranks), self.checkpoint))
        return AgentGuard(make_slots(objects), self.ranks[-1], 0, devices or Devices())

    def plan(self, settles=True):
        """With `settles` it waits, as the agent does, for commits that a device has yet to finish."""
        for rank in self.ranks if settles else ():
            rank.holder.allow_settling()
        census = {rank.rank: dataclasses.replace(rank.standing(), asked=True) for rank in self.ranks}
        for rank, keys in digests_wanted(census, self.evidence).items():
            answer = self.ranks[rank].holder.write(m.Digest("", "digests", census[rank].clean[-1], keys))
            assert isinstance(answer, m.Written), answer
        return choose(census, self.evidence)

    def save(self, sequence=1):
        plan = self.plan()
        assert isinstance(plan, Plan), plan
        folder = Folder.new(self.directory / "checkpoints", plan.step, 0, sequence).path
        publish.begin(folder)
        publish.finish(folder, self.write(plan, folder))
        self.latest = folder.name
        return folder

    def write(self, plan, folder):
        """Have the ranks write their data files. Returns what there is to publish."""
        loads = {rank: plan.division.disjoint_bytes[rank] for rank in plan.writers}
        copies = share_out([c for c in plan.copies if c.piece.nbytes], loads)
        small = [
            (order, record)
            for order in record_orders(plan)
            for record in self.ranks[order.source].journal.records()
            if record.serial == order.serial
        ]
        manifest = Manifest(
            plan.step,
            plan.serial,
            0,
            len(self.ranks),
            self.reason,
            not plan.caveats,
            plan.caveats,
            0,
            0,
            (),
            "",
            {},
            lockstep=plan.lockstep,
            previous=self.latest,
        )
        writers = [rank for rank in sorted(loads) if loads[rank] or rank in copies]
        shares = [self._write(plan, folder, rank, copies.get(rank, []), basis_of(manifest)) for rank in writers]
        for rank in self.ranks:
            rank.holder.testify()
        return publish.Contents(plan, shares, SmallStates(small, ()), manifest, 0, self.witnesses.of(plan))

    def _write(self, plan, folder, rank, copies, basis):
        allotment = plan.division.allot(rank, (found.piece.key for found in copies))
        grouping = self.inventories.named(allotment)
        keys = tuple(piece.key for piece in grouping.select(allotment.groups, allotment.keys))
        written = self.ranks[rank].holder.write(m.Write(str(folder), f"__{rank}_0.distcp", plan.serial, keys, basis))
        assert isinstance(written, m.Written), written
        files = sum_up_files([(allotment, grouping, written)])
        return Share(files.files[0], files.spots[0], copies)
