"""Which checkpoints stay: the rules, the pruning that follows them, and pins."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import shutil
import stat
import threading
from collections import Counter

import pytest
from support.launching import FIXTURES

from safelaunch import checkpoint as ckpt
from safelaunch.errors import UsageError
from safelaunch.folder_storage import FILE_SYSTEM, FolderStorage
from safelaunch.launcher import cli
from safelaunch.launcher.loop import Loop
from safelaunch.launcher.protocol.turns import Turn
from safelaunch.launcher.storage.checkpoints import Checkpoint, Checkpoints
from safelaunch.launcher.storage.history import Beginning
from safelaunch.launcher.storage.pins import Pins
from safelaunch.launcher.storage.pruning import Sweep
from safelaunch.launcher.storage.retention import CUT_OFF, Candidate, retained

KINDS = {
    "p": {"reason": "periodic"},
    "f": {"reason": "failure"},
    "d": {"reason": "failure", "due": True},
    "r": {"reason": "requested"},
    "m": {"reason": "periodic", "milestone": True},
    "M": {"reason": "milestone", "milestone": True},
    "R": {"reason": "requested", "milestone": True},
    "!": {"reason": "failure", "pinned": True},
    "u": {"state": "unpublished"},
    "x": {"reason": "periodic", "state": "damaged"},
    "?": {"state": "unknown"},
    "c": {"reason": "periodic", "abandoned": CUT_OFF},
    "C": {"reason": "periodic", "abandoned": CUT_OFF, "milestone": True},
    "b": {"reason": "periodic", "abandoned": "flag"},
    "w": {"reason": "periodic", "abandoned": "rewind"},
    "n": {"reason": "failure", "abandoned": "nonfinite"},
    "W": {"reason": "periodic", "abandoned": "rewind", "milestone": True},
}


@pytest.mark.parametrize(
    ("saved", "left"),
    [
        ("pppp", "..pp"),
        ("pppffffff", ".pp....ff"),
        ("ppdfff", "ppd.ff"),
        ("ppdddfff", "pp.dd.ff"),
        ("pdffpp", "..ffpp"),
        ("prffff", "pr..ff"),
        ("pfrrrr", "pf..rr"),
        ("mpm!pppff", "m.m!.ppff"),
        ("pfrMMRR", "pfrMMRR"),
        ("ppuxx", "pp.xx"),
        ("pp?ppp", "pp?.pp"),
        ("ppcCcp", ".p.C.p"),
        ("ppbbbbp", ".pbbbbp"),
        ("ppwWwnnp", ".p.W.nnp"),
    ],
)
def test_the_rules(saved, left):
    """Oldest first, with --keep-checkpoints 2."""
    kept = retained(reversed([Candidate(str(n), **KINDS[kind]) for n, kind in enumerate(saved)]), keep=2)
    assert "".join(kind if str(n) in kept else "." for n, kind in enumerate(saved)) == left


def test_no_number_of_other_saves_changes_which_periodic_ones_stay():
    for kinds in itertools.product("pfdr", repeat=6):
        found = [Candidate(str(n), **KINDS[kind]) for n, kind in enumerate(kinds)]
        periodic, kept = [each.name for each in found if each.reason == "periodic"], retained(found, keep=2)
        assert [name for name in periodic if name in kept] == periodic[:2]


class Run:
    def __init__(self, directory, storage=FILE_SYSTEM):
        self.directory, self.attempt, self.sequence = directory, 0, 0
        self.checkpoints = Checkpoints(directory / "checkpoints", pytest.fail, storage)

    def save(self, step, reason="periodic", earlier=(), **fields):
        self.sequence += 1
        (folder := self.checkpoints.new_folder(step, self.attempt, self.sequence)).mkdir(parents=True)
        (folder / ckpt.SMALL_STATE).write_bytes(b"state")
        files = {ckpt.SMALL_STATE: ckpt.FileEntry(5, ckpt.checksum([b"state"]))}
        names = tuple(found.path.name for found in earlier)
        manifest = ckpt.Manifest(
            step, step, self.attempt, 1, reason, True, (), 0, len(names), names, "", files, **fields
        )
        (folder / ckpt.MANIFEST).write_text(ckpt.manifest_text(manifest))
        return Checkpoint(folder, manifest)

    def begin_from(self, found, cause=None):
        self.attempt += 1
        turn = cause and Turn(cause, self.attempt, found.path.name, found.manifest.step, 99, 0)
        assert self.checkpoints.history.claim(self.attempt)
        self.checkpoints.history.record(self.attempt, Beginning("launch", found.path.name, turn=turn))

    def prune(self, newest, keep=1):
        self.checkpoints.prune(newest, keep)
        return self.steps()

    def steps(self):
        return [folder.step for folder in reversed(ckpt.list_folders(self.checkpoints.directory))]

    def command(self, *flags):
        return cli.run(["checkpoints", str(self.directory), *map(str, flags)])


class Watched(FolderStorage):
    """Calls `before` with the name and the path of each operation. It has no locks, like mounts that share none."""

    def __init__(self, before):
        for name in ("get", "size", "list", "put_if_absent", "fill", "delete", "retract", "make_folder"):
            original = getattr(self, name)
            setattr(self, name, lambda path, *rest, n=name, o=original: (before(n, path), o(path, *rest))[1])

    def reading(self, folder):
        return contextlib.nullcontext()

    removing = reading


def test_what_a_pinned_checkpoint_builds_on_stays_with_it(tmp_path):
    run = Run(tmp_path)
    run.save(1)
    run.save(3, earlier=[run.save(2)])
    assert run.command("--pin", 3) == 0
    assert run.prune(newest := run.save(4)) == [2, 3, 4]
    assert run.command("--unpin", 3) == 0
    assert run.prune(newest) == [4] and not os.listdir(tmp_path / "pins")


def test_a_milestone_is_released_and_pinned_again_without_a_change_to_its_files(tmp_path):
    run = Run(tmp_path)
    folder = run.save(1, milestone=True).path
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}
    assert run.prune(run.save(2)) == [1, 2]
    assert run.command("--unpin", folder.name) == run.command("--pin", folder) == 0
    assert run.prune(run.save(3)) == [1, 3]
    assert {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()} == before
    assert run.command("--unpin", 1) == 0
    assert run.prune(run.save(4)) == [4]


def test_a_step_that_was_saved_again_is_unpinned_where_it_was_pinned(tmp_path):
    run = Run(tmp_path)
    start, _ = run.save(1), run.save(2)
    assert run.command("--pin", 2) == 0
    run.begin_from(start)
    assert run.prune(again := run.save(2)) == [2, 2]
    assert run.command("--unpin", 2) == 0
    assert run.prune(again) == [2]


@pytest.mark.parametrize("flag", ["--pin", "--unpin"])
@pytest.mark.parametrize("which", ["7", "step-000000007-a0n1x000000", "best", ""])
def test_a_checkpoint_that_does_not_exist(tmp_path, capfd, flag, which):
    run = Run(tmp_path)
    run.save(4), run.save(8)
    assert run.command(flag, which) == 2
    assert "it has steps 4, 8" in capfd.readouterr().err and not (tmp_path / "pins").exists()


def test_the_listing_says_what_is_kept_and_why_it_was_abandoned(tmp_path, capsys):
    run = Run(tmp_path)
    run.save(1, milestone=True)
    start = run.save(2)
    for step, cause in ((3, "flag"), (4, "rewind"), (5, None)):
        run.save(step)
        run.begin_from(start, cause)
    assert run.command("--pin", 2, "--json") == 0
    rows = json.loads(capsys.readouterr().out)["checkpoints"][::-1]
    assert [(row["state"], row["milestone"], row["pinned"], row["abandoned_by"]) for row in rows] == [
        ("committed", True, False, None),
        ("committed", False, True, None),
        *(("abandoned", False, False, cause) for cause in ("flag", "rewind", "cut off")),
    ]
    assert rows[2]["problem"] == "attempt 1 went on from an earlier one"
    run.command()
    lines = capsys.readouterr().out.splitlines()[::-1]
    assert all(map(str.__contains__, lines, ("milestone", "pinned", "for --resume-from", "for a Rewind")))
    assert run.prune(run.save(6)) == [1, 2, 3, 4, 6]


def test_a_run_of_the_release_is_pinned_and_pruned(tmp_path):
    run = Run(shutil.copytree(FIXTURES / "format-1-sharded", tmp_path / "run"))
    run.attempt = 1
    assert run.command("--pin", 2) == 0
    newest = [run.save(step, reason) for step in (4, 5) for reason in ("periodic", "failure")][-1]
    assert run.prune(newest) == [2, 4, 5, 5] and run.command("--verify") == 0


def test_an_error_at_any_operation_deletes_nothing_that_should_stay(tmp_path):
    for doomed in itertools.count():
        counter = itertools.count()

        def strike(name, path):
            if armed and next(counter) == doomed:  # noqa: B023
                raise OSError(errno.ESTALE, "planted")

        armed, run = False, Run(tmp_path / str(doomed), Watched(strike))
        run.save(1)
        run.save(3, earlier=[run.save(2)], milestone=True)
        start = run.save(5, earlier=[run.save(4)])
        Pins(run.directory, FILE_SYSTEM).pin(ckpt.Folder.at(start.path))
        run.save(6)
        run.begin_from(start, "flag")
        run.save(7)
        newest, armed = run.save(8), True
        try:
            run.prune(newest)
        except OSError as error:
            assert error.strerror == "planted"
        whole = {ckpt.verify(path.parent).step for path in run.directory.glob("checkpoints/*/manifest.json")}
        assert whole >= {2, 3, 4, 5, 6, 8}
        armed = False
        assert run.prune(newest) == [2, 3, 4, 5, 6, 8]
        if next(counter) <= doomed:
            break
    assert doomed > 30


def test_a_full_disk_does_not_stop_the_pruning(tmp_path):
    def refuse(name, path):
        if name in ("put_if_absent", "make_folder"):
            raise OSError(errno.ENOSPC, "planted")

    run = Run(tmp_path, Watched(refuse))
    run.save(1)
    assert run.prune(run.save(2)) == [2]


@pytest.mark.parametrize("inner", ["pin", "prune"])
def test_a_pin_that_succeeds_is_never_lost_even_without_locks(tmp_path, inner):
    """One of the two runs from start to end before each operation of the other in turn."""
    outcomes = set()
    for moment in itertools.count():
        run, counter, succeeded = Run(tmp_path / str(moment)), itertools.count(), []
        wanted, newest = run.save(2, earlier=[run.save(1)]), run.save(3)

        def pin(storage, run=run, wanted=wanted, succeeded=succeeded):
            with contextlib.suppress(UsageError):
                Pins(run.directory, storage).pin(ckpt.Folder.at(wanted.path))
                succeeded.append(True)

        def prune(storage, run=run, newest=newest):
            Run(run.directory, storage).prune(newest)

        first, second = (prune, pin) if inner == "pin" else (pin, prune)
        first(Watched(lambda *_: next(counter) == moment and second(Watched(lambda *_: None))))  # noqa: B023
        if next(counter) <= moment:
            break
        # One that was told that it may be too late can still have been in time.
        assert run.prune(newest) in ([[1, 2, 3]] if succeeded else [[1, 2, 3], [3]])
        outcomes.add(bool(succeeded))
    assert outcomes == {True, False}


def test_the_lock_is_one_that_nfs_passes_on_and_a_reader_needs_no_right_to_write(tmp_path, monkeypatch):
    def flock_as_on_nfs(descriptor, operation, original=fcntl.flock):
        writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        if operation & fcntl.LOCK_EX and not writable:
            raise OSError(errno.EBADF, "not open for writing")
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            original(descriptor, operation)

    def open_read_only(path, flags, *rest, original=os.open):
        if flags & (os.O_ACCMODE | os.O_CREAT):
            raise OSError(errno.EROFS, "read-only")
        return original(path, flags, *rest)

    monkeypatch.setattr(fcntl, "flock", flock_as_on_nfs)
    run = Run(tmp_path)
    read = run.save(2, earlier=[run.save(1)])
    with contextlib.ExitStack() as held:
        with monkeypatch.context() as patch:
            patch.setattr(os, "open", open_read_only)
            held.enter_context(FILE_SYSTEM.reading(read.path))
        assert run.prune(newest := run.save(3)) == [1, 2, 3]
    assert run.prune(newest) == [3]


def test_a_save_under_way_is_left_alone_until_its_attempt_is_over(tmp_path):
    run = Run(tmp_path)
    run.checkpoints.begin(run.checkpoints.new_folder(1, 0, 0))
    newest = run.save(2)
    run.checkpoints.pruner.sweep(Sweep(newest.path, newest.manifest, 1, saving=True))
    assert run.steps() == [1, 2] and run.prune(newest) == [2]


def test_each_manifest_is_read_once_and_a_later_sweep_costs_the_same_at_any_size(tmp_path):
    later = []
    for size in (10, 60):
        seen = Counter()
        run = Run(tmp_path / str(size), Watched(lambda *operation: seen.update([operation])))  # noqa: B023
        for step in range(size):
            run.begin_from(run.save(step, milestone=True))
        run.prune(run.save(size))
        before = seen.total()
        run.prune(run.save(size + 1))
        later.append(seen.total() - before)
        assert {times for (name, _), times in seen.items() if name == "get"} == {1}
    assert later[0] == later[1]


def test_sweeps_are_coalesced_and_can_be_stopped(tmp_path):
    entered, go, sweeps = threading.Event(), threading.Event(), []

    def hold(name, path):
        if (name, path.name) == ("list", "checkpoints"):
            sweeps.append(name)
        if name == "retract":
            entered.set()
            assert go.wait(60)

    run, loop = Run(tmp_path, Watched(hold)), Loop(None)
    pruner, saved = run.checkpoints.pruner, [run.save(step) for step in range(9)]

    def start(*some):
        for found in some:
            pruner.start(Sweep(found.path, found.manifest, 1), loop, pytest.fail)

    start(saved[4], saved[5])
    assert entered.wait(60)
    pruner.stop()
    go.set()
    assert loop.until(lambda: not pruner.busy, 60)
    assert run.steps() == [0, 1, 2, 4, 5, 6, 7, 8] and len(sweeps) == 1
    start(*saved[5:])
    assert loop.until(lambda: not pruner.busy, 60)
    assert run.steps() == [8] and len(sweeps) == 3
