"""A power cut at every file operation of a run loses nothing that was reported as saved, and needs every sync."""

import ast
import functools
from pathlib import Path

import pytest
from support.launching import ROOT
from support.power_cut import Recorder, Remains, Sync
from support.run_life import Life, next_launch_flaw


def sync_sites():
    """Every line of the product that asks for a sync, by a name for it. `files.py` only passes them on.

    The `fdatasync` in the middle of a large file is not one: it paces the writer, so that the last sync is short.
    """
    sites = {}
    for path in sorted(path for top in ("safelaunch", "launcher", "handlers") for path in (ROOT / top).rglob("*.py")):
        if path.name != "files.py" and "sync" in (text := path.read_text()):
            for node in ast.walk(ast.parse(text)):
                called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
                if called in ("os.fsync", "sync_directory", "sync_tree"):
                    sites[f"{path.relative_to(ROOT)}:{node.lineno}"] = str(path), node.lineno
    return sites


SITES = sync_sites()


def live(recorder, path):
    life = Life(recorder, path)
    last = life.train()
    life.export(file := recorder.root / "out.pt")
    life.export_folder(recorder.root / "out", file)
    life.save_as_trainer(recorder.root / "checkpoint-5", file)
    return last


def live_as_fork(recorder, path, source):
    """The copy's files are hard links, and outlive the checkpoint that they came from."""
    life = Life(recorder, path)
    life.fork(source)
    life.checkpoints.discard(source.path)


class Cuts:
    def __init__(self, root):
        with Recorder(root, ignored=("events", ".safelaunch-lock")).recording() as self.recorder:
            live_as_fork(self.recorder, root / "fork", live(self.recorder, root / "new/run"))

    def flaws(self, skipping=None):
        return filter(None, (self.flaw(*cut) for cut in self.recorder.cuts(skipping)))

    @functools.cache  # noqa: B019
    def flaw(self, tree, reported):
        """What the next launch finds wrong."""
        return next_launch_flaw(Remains(tree), reported)


@pytest.fixture(scope="module")
def cuts(tmp_path_factory):
    return Cuts(tmp_path_factory.mktemp("disk").resolve())


def test_no_cut_loses_or_damages_anything(cuts):
    assert next(cuts.flaws(), None) is None
    assert cuts.flaw.cache_info().currsize > 300  # different trees


@pytest.mark.parametrize("site", SITES)
def test_without_this_sync_some_cut_does(cuts, site):
    file, line = SITES[site]
    synced = {event.site for event in cuts.recorder.trace if isinstance(event, Sync)}
    (found,) = [site for site in synced if (Path(site[0]).resolve(), site[1]) == (Path(file).resolve(), line)] or [None]
    assert found is not None, "the run's life never comes to it"
    assert next(cuts.flaws(skipping=found), None) is not None, "nothing needs it"
