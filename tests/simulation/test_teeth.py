"""With one of the leader's rules broken, the simulation must fail, and name the promise that the rule keeps."""

import dataclasses

import pytest

from safelaunch import checkpoint
from safelaunch.block_sums import SumTable
from safelaunch.errors import DamagedError
from safelaunch.launcher.bulk import held_copies
from safelaunch.launcher.bulk.interfaces import Span
from safelaunch.launcher.cluster.leadership import Leadership
from safelaunch.launcher.diagnosis import failures
from safelaunch.launcher.memory import storing
from safelaunch.launcher.memory.held_files import HeldFiles
from safelaunch.launcher.node.mirrors import SnapshotMirrors
from safelaunch.launcher.saving import budget, coverage, memory_tier, saver
from safelaunch.launcher.saving.backlog import Backlog
from safelaunch.launcher.saving.held_checkpoints import HeldCheckpoints
from safelaunch.launcher.saving.latest import LatestCheckpoint
from safelaunch.launcher.saving.peer_copies import PeerCopies
from safelaunch.launcher.saving.replicas import Comparison
from safelaunch.launcher.saving.schedule import Interval
from safelaunch.launcher.storage import pruning, retention
from safelaunch.launcher.storage.history import History, Past

from . import model
from .job import Setup, play
from .test_stages import after_a_failure, at, lost_with_its_copy_spoilt, signalled_while, stall

SEEDS = range(20)  # the search stops at the first that shows the fault


def late_checkpoint(job):
    """The leader freezes as it publishes its second checkpoint, and wakes when a spare has taken its place.

    That attempt then loses a step, so the one after it looks for the newest checkpoint.
    """
    faults, seconds = job.faults, job.world.random.uniform(18, 28)

    def freeze(leader):
        faults.plant("freeze", leader, seconds)
        faults.plant("newcomer")
        job.world.after(seconds + 2, lambda: faults.plant("SIGKILL", job.living()[-1]))

    faults.arm("publish", lambda _: faults.arm("publish", freeze))


def in_training(kind):
    return lambda job: job.world.after(job.world.random.uniform(6, 9), lambda: job.faults.plant(kind))


def failure_loop(job):
    """A rank is killed as the second periodic checkpoint is due, and from then on every attempt fails soon."""

    def fail(kind):
        job.faults.plant(kind)
        if len(job.truth.attempts) < 5:
            job.faults.arm("start", lambda _: job.world.after(3, lambda: fail("exception")))

    job.faults.arm("publish", lambda _: job.faults.arm("Assign", lambda _: fail("SIGKILL")))


def load_what_was_passed_over(patch):
    patch.setattr(Past, "passed_over_by", lambda self, folder: None)


def prune_behind_a_later_attempt(patch):
    patch.setattr(History, "superseded", lambda self: False)
    patch.setattr(pruning, "CUT_OFF", None)  # or its own late checkpoint would not count, and push none out


def count_rescues_as_periodic(patch):
    patch.setattr(retention, "_series", lambda found: ("periodic",))


def forget_that_one_was_due(patch):
    patch.setattr(LatestCheckpoint, "_periodic_is_due", lambda self, plan: False)


def forget_what_no_writer_holds(patch):
    def unheld_disjoint(ranks, division, writers):
        division.disjoint_bytes.update(dict.fromkeys(ranks.keys() - writers, 0))

    patch.setattr(coverage, "unheld_disjoint", unheld_disjoint)


def take_any_tensor_for_a_copy(patch):
    patch.setattr(Comparison, "proves", lambda *_: True)


def blame_the_first_to_fail(patch):
    patch.setattr(failures, "_could_be_a_peers_fault", lambda found: False)


def call_everything_exact(patch):
    def draft(self, plan, reason, original=LatestCheckpoint.draft):
        folder, manifest = original(self, plan, reason)
        return folder, dataclasses.replace(manifest, exact=True)

    patch.setattr(LatestCheckpoint, "draft", draft)


def rescue_nothing(patch):
    patch.setattr(LatestCheckpoint, "has", lambda self, call, serial: True)


def take_errors_for_damage(patch):
    def read_manifest(*arguments, original=checkpoint.read_manifest):
        try:
            return original(*arguments)
        except OSError as error:
            raise DamagedError(str(error)) from error

    patch.setattr(checkpoint, "read_manifest", read_manifest)


def unreadable_rescue(job):
    in_training("exception")(job)
    job.faults.arm("Release", lambda _: [job.faults.plant("read error", machine, 30) for machine in job.living()])


def make_no_copies(patch):
    patch.setattr(memory_tier, "spread", lambda *_: None)


def say_rescued_before_the_heirs_know(patch):
    def add(self, held):
        self._group.amend(held=(*self._group.ledger.held, held.name))

    patch.setattr(HeldCheckpoints, "add", add)


def call_a_rescue_saved(patch):
    patch.setattr(saver, "summary", lambda verb, *rest, original=saver.summary: original("saved", *rest))


def copy_unchecked(patch):
    patch.setattr(held_copies, "Span", lambda *fields: Span(*fields[:-1]))


def store_unchecked(patch):
    patch.setattr(storing, "_checked", lambda memory, path, entry: map(bytes, memory.blocks(path)))


def read_unchecked(patch):
    patch.setattr(SumTable, "wrong_blocks", lambda *_: [])


def stand_in_unchecked(patch):
    patch.setattr(SnapshotMirrors, "checking", lambda self, order, work: work)


def copy_no_snapshot(patch):
    patch.setattr(PeerCopies, "note_whole", lambda *_: None)


def end_the_workers_though_uncopied(patch):
    patch.setattr(memory_tier.MemoryTier, "write_if_uncopied", lambda self: None)


def wait_for_no_write(patch):
    patch.setattr(Backlog, "flush", lambda self, *_, **__: True)


def write_only_when_forced(patch):
    patch.setattr(Backlog, "go_on", lambda self, original=Backlog.go_on: self._turns and original(self))


def publish_unrecorded(patch):
    patch.setattr(History, "catch_up", lambda *_: True)


def claim_before_every_restart(patch):
    patch.setattr(Leadership, "open_attempt", lambda self, *_, original=Leadership.open_attempt: original(self))


def free_nothing(patch):
    patch.setattr(memory_tier.MemoryTier, "free", lambda self: None)


def hold_without_room(patch):
    patch.setattr(budget.MemoryBudget, "fits_rescue", lambda *_: True)
    patch.setattr(HeldFiles, "check_room", lambda *_: None)


def flipped_share(moment):
    """In a tensor of the leader's own data file."""

    def meddle(job, leader):
        def flip(_):
            name, memory = next(reversed(job.truth.made)), leader.host.held
            file = next(file for file in job.truth.tiers.files[name] if file.startswith("__0_"))
            data = job.truth.tiers.files[name][file]
            memory.replace(name, file, data[: len(data) // 4] + b"?" + data[len(data) // 4 + 1 :])
            job.truth.tiers.note_flip(name)

        job.faults.arm(moment, flip)

    return after_a_failure(meddle)


def late_write_behind(job, leader):
    """The only holder freezes as it publishes a rescue, and wakes when the others have started again without it."""

    def freeze(_):
        job.faults.plant("freeze", leader, 14)
        job.faults.plant("newcomer")
        job.world.after(16, lambda: job.faults.plant("SIGKILL", job.living()[-1]))

    job.faults.arm("store", lambda _: job.faults.arm("publish", freeze))


FAILURE, STALLED = after_a_failure(lambda *_: None), after_a_failure(lambda job, _: stall(job, 40))
REPLICATED = Setup(steps=8)
SHARDED = Setup(layout="sharded", steps=8)
LONG = Setup(layout="sharded", steps=45, checkpoint_every=Interval(steps=20))
LOOPING = Setup(1, 1, ranks=2, steps=35, checkpoint_every=Interval(steps=10))
THREE = Setup(3, 3, layout="sharded", steps=8)
COPIED = THREE.but(snapshot_every=Interval(steps=3))
CASES = [
    (make_no_copies, THREE, at("restore", "crash", "other"), "no rescue lost: "),
    (say_rescued_before_the_heirs_know, THREE, at("rescued", "silent loss"), "no rescue lost: "),
    (call_a_rescue_saved, SHARDED, FAILURE, "saved is saved: "),
    (copy_unchecked, THREE, flipped_share("hold"), "whole copies: "),
    (store_unchecked, THREE, flipped_share("rescued"), "whole checkpoints: .* is written behind"),
    (read_unchecked, THREE, flipped_share("rescued"), "whole checkpoints: .* is not that of step"),
    (stand_in_unchecked, COPIED, lost_with_its_copy_spoilt, "whole checkpoints: .* is not"),
    (copy_no_snapshot, COPIED.but(steps=12), in_training("crash"), "no copied snapshot lost: "),
    (end_the_workers_though_uncopied, THREE, at("hold", "cut channel"), "written first: "),
    (wait_for_no_write, THREE, signalled_while("slow storage"), "written before the end: "),
    (write_only_when_forced, SHARDED.but(steps=18), FAILURE, "written behind: "),
    (publish_unrecorded, SHARDED, FAILURE, "fencing: .* has no claim"),
    (load_what_was_passed_over, THREE.but(steps=20, peer_copies=0), after_a_failure(late_write_behind), "fencing: "),
    (claim_before_every_restart, SHARDED, STALLED, "recovery without storage: "),
    (free_nothing, COPIED.but(steps=18), FAILURE, "memory freed: "),
    (hold_without_room, SHARDED.but(room=model.STATE_BYTES // 2), FAILURE, "memory budget: "),
    (count_rescues_as_periodic, LOOPING, failure_loop, "periodic ones stay: .* the newest periodic"),
    (forget_that_one_was_due, LOOPING, failure_loop, "periodic ones stay: .* was due"),
    (load_what_was_passed_over, LONG, late_checkpoint, "fencing: attempt 2 loads"),
    (prune_behind_a_later_attempt, LONG, late_checkpoint, "pruning: .* which a restart would need"),
    (forget_what_no_writer_holds, SHARDED, in_training("SIGKILL"), "whole checkpoints: .* is partial"),
    (take_any_tensor_for_a_copy, Setup(layout="experts", steps=8), in_training("SIGKILL"), "whole checkpoints: "),
    (blame_the_first_to_fail, SHARDED, in_training("exception with clean-up"), "root cause: .*closed by peer"),
    (call_everything_exact, REPLICATED, in_training("crash"), "exactness: .* is called exact"),
    (rescue_nothing, REPLICATED, in_training("exception"), "no step lost: .* were clean"),
    (take_errors_for_damage, REPLICATED.but(room=0), unreadable_rescue, "only damage is damage: .*Stale file handle"),
]


@pytest.mark.parametrize(("break_rule", "setup", "plan", "finding"), CASES, ids=[case[0].__name__ for case in CASES])
def test_a_broken_rule_is_found(break_rule, setup, plan, finding):
    with pytest.MonkeyPatch.context() as patch:
        break_rule(patch)
        histories = (play(seed, setup, plan) for seed in SEEDS)
        job = next((found for found in histories if found.truth.broken), None)
    assert job is not None, "no history shows it"
    with pytest.raises(AssertionError, match=finding):
        raise job.truth.broken
    assert play(job.seed, setup, plan).truth.broken is None
