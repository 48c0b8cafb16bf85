"""A Trainer's checkpoint-N is whole or absent, at whichever file operation its process is killed."""

import itertools
import os

import pytest

from safelaunch.handlers.integrations.transformers.whole_checkpoints import OutputFolder

NAME = "checkpoint-5"
OLD = {"weights": "old", "notes/mine": "the user's", "state": "old"}
NEW = {"weights": "new", "state": "new"}


class Killed(BaseException):
    pass


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def killed_at(operation, work):
    """Whether `work` came as far as that operation."""
    count = itertools.count()

    def deadly(original):
        def call(*args, **kwargs):
            if next(count) >= operation:
                raise Killed
            return original(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "link", "unlink", "rmdir", "mkdir"):
            patch.setattr(os, name, deadly(getattr(os, name)))
        try:
            work()
        except Killed:
            return True
    return False


def test_a_kill_while_a_checkpoint_is_replaced_loses_nothing(tmp_path):
    for operation in itertools.count():
        out = tmp_path / str(operation)
        folder, other = OutputFolder(out, "ours"), OutputFolder(out, "theirs").draft(NAME)
        for place, files in ((out / NAME, OLD), (folder.draft(NAME), NEW), (other, NEW)):
            fill(place, files)
        killed = killed_at(operation, lambda folder=folder: folder.publish(NAME))
        assert not (out / NAME).exists() or contents(out / NAME) in (OLD, OLD | NEW)
        folder.tidy()
        assert contents(out / NAME) in ((OLD, OLD | NEW) if killed else (OLD | NEW,))
        assert sorted(out.iterdir()) == [other, out / NAME]
        if not killed:
            break
    assert operation > 5


def test_a_kill_in_a_rotation_leaves_all_or_nothing(tmp_path):
    folder = OutputFolder(tmp_path, "ours")
    for operation in itertools.count():
        fill(tmp_path / NAME, OLD)
        killed = killed_at(operation, lambda: folder.remove(NAME))
        folder.tidy()
        assert contents(tmp_path) == ({} if operation else {f"{NAME}/{name}": text for name, text in OLD.items()})
        if not killed:
            break
    assert operation > 3


def test_of_two_nodes_that_share_the_folder_one_publishes(tmp_path):
    fill(OutputFolder(tmp_path, "ours").draft(NAME), NEW)
    for _ in range(2):
        OutputFolder(tmp_path, "ours").publish(NAME)
    assert os.listdir(tmp_path) == [NAME]
    assert contents(tmp_path / NAME) == NEW
