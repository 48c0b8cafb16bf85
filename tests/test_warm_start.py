"""A forked worker is as good as a fresh one, or else workers start cold."""

import json
import os
import sys

import pytest
from harness import launch, write_script

COLD = "starting workers cold, which is slower: "
PREAMBLE = "import json, os, sys\nwarm = 'torch' in sys.modules\n"
TELL = "\nos.write(1, (json.dumps([os.environ['RANK'], warm, facts]) + '\\n').encode())\n"


def run(directory, body, *flags, ranks=1, **options):
    script = write_script(directory, PREAMBLE + body + TELL)
    result = launch(directory, f"--nproc-per-node={ranks}", *flags, script, **options).succeeded()
    return result, [found[1:] for found in sorted(map(json.loads, result.stdout.splitlines()))]


def test_forked_ranks_have_their_own_random_numbers_and_rank(tmp_path):
    body = """
import random, numpy, torch, torchmetrics
from lightning.pytorch.utilities import rank_zero_only
facts = [torch.rand(1).item(), numpy.random.rand(), random.random(), rank_zero_only.rank,
         torchmetrics.utilities.prints.rank_zero_only.rank]
"""
    result, (first, second) = run(tmp_path, body, ranks=2)
    assert first[0] and second[0] and COLD not in result.stderr
    assert all(a != b for a, b in zip(first[1], second[1], strict=True))
    assert (first[1][3:], second[1][3:]) == ([0, 0], [1, 1])


def test_stdin_exit_handlers_threads_and_spawned_loader_workers(tmp_path):
    script = """
        import atexit, sys, threading
        warm = "torch" in sys.modules
        import torch

        class Squares(torch.utils.data.Dataset):
            def __len__(self): return 3
            def __getitem__(self, index): return index * index

        if __name__ == "__main__":
            atexit.register(print, "exit handler")
            threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
            loader = torch.utils.data.DataLoader(Squares(), 3, num_workers=1, multiprocessing_context="spawn")
            threaded = (torch.ones(300, 300) @ torch.ones(300, 300)).mean().item()
            print(warm, input(), next(iter(loader)).tolist(), threaded)
    """
    with open(write_script(tmp_path, "typed\n", "input.txt")) as stdin:
        result = launch(tmp_path, write_script(tmp_path, script), stdin=stdin).succeeded()
    assert result.stdout.splitlines() == ["True typed [0, 1, 4] 300.0", "thread", "exit handler"]


@pytest.mark.parametrize(
    "setting", ["os.environ['OMP_NUM_THREADS'] = '1'", "import settings", "os.environ['OMP_' + 'NUM_THREADS'] = '1'"]
)
def test_a_variable_that_the_script_sets_before_its_imports_counts(tmp_path, setting):
    write_script(tmp_path, "import os\nos.environ.update(OMP_NUM_THREADS='1')", "settings.py")
    result, ranks = run(
        tmp_path, f"{setting}\nimport torch\nfacts = torch.get_num_threads()", env={"OMP_NUM_THREADS": "2"}
    )
    assert ranks == [[False, 1]]
    assert result.stderr.count(COLD) == 1 and "OMP_NUM_THREADS" in result.stderr


def test_harmless_variables_and_the_users_modules_leave_the_start_warm(tmp_path):
    write_script(tmp_path, "import os\nPID = os.getpid()", "mine.py")
    body = """
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LOCAL_RANK"]
import torch, mine
os.environ["OMP_NUM_THREADS"] = "5"
facts = mine.PID == os.getpid()
"""
    assert run(tmp_path, body)[1] == [[True, True]]


@pytest.mark.parametrize(
    ("library", "reason"),
    [
        ("import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()", "started a thread"),
        ("import os; RANK = os.environ.get('RANK')", "library reads RANK when it is imported"),
        ("import sys, os; 'template' in ' '.join(sys.orig_argv) and os._exit(5)", "the template ended with status 5"),
    ],
    ids=["thread", "rank", "crash"],
)
def test_a_preloaded_module_that_fails_the_audit(tmp_path, library, reason):
    write_script(tmp_path, library, "site/library.py")
    body = "import library\nfacts = getattr(library, 'RANK', os.environ['RANK'])"
    result, ranks = run(tmp_path, body, "--preload=library", ranks=2, env={"PYTHONPATH": str(tmp_path / "site")})
    assert ranks == [[False, "0"], [False, "1"]]
    assert result.stderr.count(COLD) == 1 and reason in result.stderr


def test_the_scripts_own_module_is_not_hidden_by_a_preloaded_one(tmp_path):
    write_script(tmp_path, "OWN = True", "sympy.py")
    result, ranks = run(tmp_path, "import sympy, torch\nfacts = sympy.OWN")
    assert ranks == [[False, True]] and "its own `sympy`" in result.stderr


def test_python_exec_is_honoured(tmp_path):
    python = write_script(tmp_path, f'#!/bin/sh\nWRAPPED=yes exec {sys.executable} "$@"\n', "python")
    python.chmod(0o755)
    assert run(tmp_path, "facts = os.environ['WRAPPED']", env={"PYTHON_EXEC": os.fspath(python)})[1] == [[False, "yes"]]
