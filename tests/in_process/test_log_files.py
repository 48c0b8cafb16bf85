"""A restart's log folders, on a storage that answers and on one that does not."""

import os
import threading
from types import SimpleNamespace

import pytest
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, LogsDest, Std

from safelaunch.launcher.loop import Loop
from safelaunch.launcher.node import log_files


def variables(restarts):
    return {n: {"TORCHELASTIC_RUN_ID": "job", "TORCHELASTIC_RESTART_COUNT": str(restarts)} for n in range(2)}


def started(specs, backlog):
    access = SimpleNamespace(config=SimpleNamespace(logs_specs=specs), run=SimpleNamespace(later=backlog.append))
    (files := log_files.LogFiles(Loop(None), access)).make(variables(0))
    return files


@pytest.mark.parametrize("shown", [None, {1}])
def test_without_redirects_a_restart_names_torchs_files_before_their_folders_exist(tmp_path, shown):
    specs, backlog = DefaultLogsSpecs(str(tmp_path), local_ranks_filter=shown), []
    ours = started(specs, backlog).make(given := variables(3))
    assert not list(tmp_path.glob("*/attempt_3"))
    backlog.pop()()
    assert all(os.path.isdir(os.path.dirname(path)) for path in ours.error_files.values())
    torchs = specs.reify(expected := variables(3))
    assert (given, ours.error_files, ours.stdouts) == (expected, torchs.error_files, torchs.stdouts)


def test_redirected_output_goes_to_the_console_if_the_storage_does_not_answer(tmp_path, monkeypatch, capfd):
    specs, gate = DefaultLogsSpecs(str(tmp_path), redirects=Std.ALL), threading.Event()
    files = started(specs, [])
    assert os.path.isdir(os.path.dirname(files.make(variables(1)).stdouts[1]))
    monkeypatch.setattr(log_files, "RESTART_SECONDS", 0.01)
    monkeypatch.setattr(specs, "reify", lambda _: gate.wait())
    assert files.make(variables(2)) == LogsDest()
    gate.set()
    assert "(the storage did not answer in time); output goes to the console" in capfd.readouterr().err
